"""Warpfuse's basic array math on intervals, in NumPy's float64. `oracle.py` builds the rest on it.

Each element holds the least and the greatest value that a correct implementation may give it,
however the graph is fused and in whatever order it is summed. An exact result stays a point, and
integers and booleans are always points. An operation whose result the intervals cannot pin down
(a comparison of two that overlap, say) raises `Undecided`, and the generator picks another.
"""

import itertools
import math
import operator
from types import SimpleNamespace

import ml_dtypes
import numpy as np

bool_, int8, uint8, int32, int64 = map(np.dtype, ["bool", "int8", "uint8", "int32", "int64"])
float16, float32, float64 = map(np.dtype, ["float16", "float32", "float64"])
bfloat16 = np.dtype(ml_dtypes.bfloat16)
float8_e4m3fn = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2 = np.dtype(ml_dtypes.float8_e5m2)

INTEGERS = [int8, uint8, int32, int64]
NARROW_FLOATS = [float8_e4m3fn, float8_e5m2, float16, bfloat16]
FLOATS = [*NARROW_FLOATS, float32, float64]

# The CUDA programming guide bounds the functions used here by 4 ulp; one more is NumPy's own.
FUNCTION_ULPS = 5
# A quotient may be a product with a reciprocal.
DIVISION_ULPS = 2
# What a fast instruction may cost, in float32 ulp: 1/256 of a float16 ulp.
FAST_ULPS = 32

# Whether the program has narrow floats, and so may use fast instructions. The generator sets it.
settings = SimpleNamespace(fast=False)


class Undecided(Exception):
    """The operation has no single right answer for these operands."""


def require(condition):
    if not np.all(condition):
        raise Undecided


def round_to(x, dtype):
    """Rounds float64 values to `dtype`'s precision, once, to nearest even."""
    x, info = np.asarray(x, float64), ml_dtypes.finfo(dtype)
    exponent = np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant
    return np.ldexp(np.rint(np.ldexp(x, -exponent)), exponent)


def compute_type(dtype):
    return float32 if dtype in NARROW_FLOATS else dtype


class Bounds:
    __array_ufunc__ = None

    def __init__(self, low, high, dtype):
        self.dtype = dtype
        self.is_float = dtype in FLOATS
        held = float64 if self.is_float else dtype
        self.low, self.high = np.asarray(low).astype(held), np.asarray(high).astype(held)
        self.shape, self.ndim, self.size = self.low.shape, self.low.ndim, self.low.size
        self.is_point = (self.low == self.high) | (np.isnan(self.low) & np.isnan(self.high))
        if not self.is_float:
            require(self.is_point)
            return
        # Infinities and NaN must be certain, and nothing may overflow or saturate.
        special = self.is_point & (np.isnan(self.low) if dtype.itemsize == 1 else ~self.is_finite)
        require(special | (self.magnitude <= min(float(ml_dtypes.finfo(dtype).max), 1e30)))

    @property
    def is_finite(self):
        return np.isfinite(self.low)

    @property
    def magnitude(self):
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def has_zero(self):
        return (self.low <= 0) & (self.high >= 0)

    @property
    def mT(self):
        return moved(np.matrix_transpose)(self)

    @property
    def at(self):
        return At(self)

    def __getitem__(self, index):
        return Bounds(self.low[plain(index)], self.high[plain(index)], self.dtype)


def exact(values, dtype):
    return Bounds(values, values, dtype)


def plain(index):
    if isinstance(index, tuple):
        return tuple(map(plain, index))
    return index.low if isinstance(index, Bounds) else index


def computed(low, high, dtype, ulps=0):
    """A result that is off by up to `ulps`, and may or may not have been rounded since."""
    if dtype not in FLOATS:
        return Bounds(low, high, dtype)
    info = np.finfo(compute_type(dtype))
    if np.any(ulps):
        if settings.fast and dtype != float64:
            ulps = np.where(ulps > 0, ulps + FAST_ULPS, 0)
        low, high = widen(low, high, ulps * float(info.eps), np.sign(ulps) * float(info.tiny))
    for step in compute_type(dtype), dtype:
        low, high = np.minimum(low, round_to(low, step)), np.maximum(high, round_to(high, step))
    return Bounds(low, high, dtype)


def widen(low, high, relative, absolute):
    def margin(x):
        return np.where(np.isfinite(x), np.abs(x) * relative + absolute, 0)

    return low - margin(low), high + margin(high)


def rounded(x):
    """`x` where it is certain to be rounded: stored, cast, compared or fed to a product."""
    if not x.is_float:
        return x
    return Bounds(round_to(x.low, x.dtype), round_to(x.high, x.dtype), x.dtype)


def promote(*operands):
    """The array API's promotions, which are all that the generator asks for."""
    dtypes = {x.dtype for x in operands if isinstance(x, Bounds)}
    if dtypes <= set(FLOATS):
        dtype = next(t for t in reversed(FLOATS) if t in dtypes)
    else:
        dtype = np.result_type(*dtypes)
    return [
        Bounds(x.low, x.high, dtype) if isinstance(x, Bounds) else computed(x, x, dtype)
        for x in operands
    ]


def astype(x, dtype):
    if dtype == bool_:
        return x if x.dtype == bool_ else x != 0
    if dtype in FLOATS:
        low, high = x.low.astype(float64), x.high.astype(float64)
        return rounded(computed(low, high, dtype))
    if x.is_float:
        require((x.low >= np.iinfo(dtype).min) & (x.high < np.iinfo(dtype).max))
    return Bounds(x.low, x.high, dtype)


# Elementwise operations. Each is monotonic between its breakpoints, so the ends give its range.


def span(candidates):
    """The least and the greatest of some arrays, which must agree on where NaN is."""
    stacked = np.stack(np.broadcast_arrays(*candidates))
    require(np.isnan(stacked).any(0) == np.isnan(stacked).all(0))
    return stacked.min(0), stacked.max(0)


def corners(function, a, b):
    return span([function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)])


def unary(function, ulps=FUNCTION_ULPS, pole=False):
    def apply(x):
        require(~(x.has_zero & pole))
        return computed(*span([function(x.low), function(x.high)]), x.dtype, ulps)

    return apply


def binary(function):
    def apply(a, b):
        a, b = promote(a, b)
        return computed(*corners(function, a, b), a.dtype)

    return apply


def multiply(a, b):
    a, b = promote(a, b)
    if a.dtype != float64:
        return binary(np.multiply)(a, b)
    # A fused multiply-add keeps bits of the product that float64 has dropped here.
    short_a, short_b = (x.is_point & (round_to(x.low, float32) == x.low) for x in (a, b))
    return computed(*corners(np.multiply, a, b), float64, np.where(short_a & short_b, 0, 1))


def divide(a, b):
    a, b = promote(a, b)
    require(~b.has_zero)
    return computed(*corners(np.divide, a, b), a.dtype, DIVISION_ULPS)


def integer_division(function):
    def apply(a, b):
        a, b = promote(a, b)
        require(~b.has_zero)
        return binary(function)(a, b)

    return apply


def comparison(function):
    def apply(a, b):
        a, b = map(rounded, promote(a, b))
        require((a.is_point & b.is_point) | ~((a.low <= b.high) & (b.low <= a.high)))
        return exact(function(a.low, b.low), bool_)

    return apply


def absolute(x):
    if not x.is_float:
        return exact(np.abs(x.low), x.dtype)
    least = np.where(x.has_zero, 0, np.minimum(np.abs(x.low), np.abs(x.high)))
    return Bounds(least, x.magnitude, x.dtype)


def wave(function):
    """sin or cos: the slope is at most 1, and the error is absolute."""

    def apply(x):
        require(x.magnitude < 100)
        slack = x.high - x.low + (FAST_ULPS * settings.fast) * 2.0**-23 * (1 + x.magnitude)
        return computed(function(x.low) - slack, function(x.low) + slack, x.dtype, FUNCTION_ULPS)

    return apply


def exp(x):
    # The fast form rounds x log2(e), which the exponential magnifies.
    magnified = np.where(x.is_finite, np.minimum(x.magnitude, 128), 0) * settings.fast
    return computed(np.exp(x.low), np.exp(x.high), x.dtype, FUNCTION_ULPS + 2 * magnified)


def logarithm(function):
    def apply(x):
        require(~x.has_zero | x.is_point)
        # The fast form's error near 1 is absolute.
        slack = 2.0**-21 * settings.fast
        return computed(*widen(function(x.low), function(x.high), 0, slack), x.dtype, FUNCTION_ULPS)

    return apply


def where(condition, a, b):
    a, b = promote(a, b)
    ends = (reversed(x.shape) for x in (condition, a, b))
    require([len({*lengths} - {1}) <= 1 for lengths in itertools.zip_longest(*ends, fillvalue=1)])
    return Bounds(
        np.where(condition.low, a.low, b.low), np.where(condition.low, a.high, b.high), a.dtype
    )


def square(x):
    return multiply(absolute(x), absolute(x))


def power(x, exponent):
    """Small whole exponents: by products, or by pow()."""
    base = absolute(x) if exponent % 2 == 0 else x
    return unary(lambda values: values**exponent, FUNCTION_ULPS * x.is_float)(base)


maximum, minimum = binary(np.maximum), binary(np.minimum)
log, log2 = logarithm(np.log), logarithm(np.log2)
sqrt = unary(np.sqrt)
rsqrt = unary(lambda x: 1 / np.sqrt(x), pole=True)
tanh = unary(np.tanh)
erf = unary(np.vectorize(math.erf, otypes=[float]))

for name, function in {
    "add": binary(np.add),
    "sub": binary(np.subtract),
    "mul": multiply,
    "truediv": divide,
    "floordiv": integer_division(np.floor_divide),
    "mod": integer_division(np.remainder),
    "and": binary(np.bitwise_and),
    "or": binary(np.bitwise_or),
    "xor": binary(np.bitwise_xor),
    "lshift": binary(np.left_shift),
    "rshift": binary(np.right_shift),
}.items():
    setattr(Bounds, f"__{name}__", function)
    setattr(Bounds, f"__r{name}__", lambda b, a, function=function: function(a, b))
for name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(Bounds, f"__{name}__", comparison(getattr(operator, name)))
Bounds.__neg__ = unary(np.negative, 0)
Bounds.__invert__ = unary(np.invert, 0)
Bounds.__pow__ = power


# Operations that only move or select elements.


def moved(function):
    def apply(x, *args, **kwargs):
        args = plain(args)
        return Bounds(function(x.low, *args, **kwargs), function(x.high, *args, **kwargs), x.dtype)

    return apply


def joined(function):
    def apply(arrays, axis):
        low, high = (
            function([x.low for x in arrays], axis),
            function([x.high for x in arrays], axis),
        )
        return Bounds(low, high, arrays[0].dtype)

    return apply


class At:
    """`x.at[:, ..., indices]`: whole axes, then one array of indices (or a slice, to set)."""

    def __init__(self, array, index=()):
        self.array, self.index = array, index

    def __getitem__(self, index):
        return At(self.array, plain(index if isinstance(index, tuple) else (index,)))

    def with_spare_slot(self, mode, fill):
        """Sends the indices that `mode` ignores to one more slot, which holds `fill`."""
        *whole, indices = self.index
        length = self.array.shape[len(whole)]
        indices = np.where(indices < 0, indices + length if mode == "raise" else length, indices)
        widths = [(0, int(axis == len(whole))) for axis in range(self.array.ndim)]
        padded = moved(np.pad)(self.array, widths, constant_values=fill)
        return padded, (*whole, np.minimum(indices, length)), (*whole, slice(length))

    def get(self, mode, fill_value):
        padded, index, _ = self.with_spare_slot(mode, fill_value)
        return padded[index]

    def set(self, values, mode="raise"):
        if isinstance(self.index[-1], slice):
            result = Bounds(self.array.low, self.array.high, values.dtype)
            result.low[self.index], result.high[self.index] = values.low, values.high
            return result[...]
        result, index, kept = self.with_spare_slot(mode, 0)
        result.low[index], result.high[index] = values.low, values.high
        return result[kept]

    def add(self, values, mode="raise"):
        padded, index, kept = self.with_spare_slot(mode, 0)

        def total(part):
            sums = np.array(part(padded))
            np.add.at(sums, index, part(values))
            return sums[kept]

        return summed(total, values.dtype, terms=1 + index[-1].size)


# Sums.


def summed(total, dtype, terms):
    """Bounds a sum taken in any order. `total(part)` adds up `part` of the terms."""
    if dtype not in FLOATS:
        return exact(total(lambda x: x.low), dtype)
    mass = total(lambda x: np.where(x.is_finite, x.magnitude, 0))
    # Multiples of 2^-8 with a total under 2^16 add up exactly, even in float32.
    inexact = total(lambda x: 1.0 * ~(x.is_point & (np.rint(x.low * 256) == x.low * 256)))
    inexact = (inexact > 0) | (mass >= 2**16)
    # n roundings at worst, but long sums stay within a few sqrt(n). A one-pass sum of
    # exponentials also rescales, and in float64 NumPy's own sum is no better than ours.
    roundings = min(terms, 8 * math.sqrt(terms)) * (2 if dtype == float64 else 1) + 16
    slack = inexact * mass * roundings * float(np.finfo(compute_type(dtype)).eps) / 2
    low, high = total(lambda x: x.low), total(lambda x: x.high)
    return computed(*widen(low, high, 0, slack), dtype)


def reduced_count(x, axis):
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis)
    return math.prod(x.shape[a] for a in axes)


def sum_(x, axis=None, keepdims=False):
    x = x if x.is_float else astype(x, int64)
    return summed(
        lambda part: np.sum(part(x), axis, keepdims=keepdims), x.dtype, reduced_count(x, axis)
    )


def prod(x, axis=None, keepdims=False):
    if not x.is_float:
        return exact(np.prod(x.low.astype(int64), axis, keepdims=keepdims), int64)
    # No partial product may leave float32's range, in any order.
    require(~x.has_zero & (np.sum(np.abs(np.log2(x.magnitude)), axis, keepdims=True) < 90))
    sign = np.prod(np.sign(x.low), axis, keepdims=keepdims)
    size = absolute(x)
    ends = [sign * np.prod(end, axis, keepdims=keepdims) for end in (size.low, size.high)]
    return computed(*span(ends), x.dtype, reduced_count(x, axis))


def max_(x, axis=None, keepdims=False):
    require(reduced_count(x, axis) > 0)
    return moved(np.max)(x, axis, keepdims=keepdims)


def min_(x, axis=None, keepdims=False):
    require(reduced_count(x, axis) > 0)
    return moved(np.min)(x, axis, keepdims=keepdims)


def arg_extremum(function):
    def apply(x, axis=None, keepdims=False):
        require(reduced_count(x, axis) > 0)
        x = rounded(x)
        worst, best = (x.low, x.high) if function is np.argmax else (x.high, x.low)
        if axis is None:
            winner = np.arange(x.size).reshape(x.shape) == function(worst)
        else:
            positions = np.indices(x.shape, sparse=True)[axis]
            winner = positions == function(worst, axis, keepdims=True)
        # The winner at its worst must still beat the others at their best.
        result = function(np.where(winner, worst, best), axis, keepdims=keepdims)
        return Bounds(function(worst, axis, keepdims=keepdims), result, int64)

    return apply


def truth(function):
    return lambda x, **axes: exact(function(astype(x, bool_).low, **axes), bool_)


def matmul(a, b):
    # A dot product is fed to no tensor core, so it need not round its operands.
    is_dot = (a.ndim == 1 or a.shape[-2] == 1) and (b.ndim == 1 or b.shape[-1] == 1)
    feed = (lambda x: x) if is_dot else rounded
    a, b = map(feed, promote(a, b))
    if not a.is_float:
        return exact(a.low @ b.low, a.dtype)
    require(a.is_finite.all() and b.is_finite.all())
    (a_middle, a_radius), (b_middle, b_radius) = (
        ((x.low + x.high) / 2, (x.high - x.low) / 2) for x in (a, b)
    )
    mass = a.magnitude @ b.magnitude
    slack = a_radius @ b.magnitude + a.magnitude @ b_radius
    on_grid = all(np.all(x.is_point & (np.rint(x.low * 16) == x.low * 16)) for x in (a, b))
    # Tensor cores truncate, so each term may cost a whole ulp.
    roundings = np.where(on_grid & (mass < 2**14), 0, a.shape[-1] + 2)
    slack = slack + mass * roundings * float(np.finfo(compute_type(a.dtype)).eps)
    middle = a_middle @ b_middle
    return computed(middle - slack, middle + slack, a.dtype)


Bounds.__matmul__ = matmul
