"""Lowerings of elementwise operations, new arrays, reductions and products."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

import warpfuse as wf

from .._core import DType, Error, Expr
from ._lowering import cast, is_float, is_narrow_float, lowers, type_of, with_node
from ._orders import memory_order, permuted, place_of, pointwise, restored

aten = torch.ops.aten

# Elementwise operations.


def keeps_digits(node: Node, position: int) -> bool:
    """Whether eager's 16-bit kernel takes a scalar there as a float32. Most round it first."""
    name = node.target.overloadpacket.__name__
    if name in ("add", "sub"):
        return not node.meta["val"].is_cpu
    return name == "mul" or (name in ("div", "floor_divide") and position == 1)


def promoted(node: Node, operands: Sequence[Any], dtype: DType) -> list[Any]:
    """The first arguments, as PyTorch hands them to a kernel that gives `dtype`."""

    def promote(position: int, x: Any) -> Any:
        if x is None:
            return None
        source = node.args[position] if position < len(node.args) else None
        traced = source.meta["val"] if isinstance(source, Node) else None
        if not is_narrow_float(dtype) or not keeps_digits(node, position):
            return cast(x, dtype)
        if not isinstance(traced, torch.Tensor):
            return x if isinstance(x, Expr) else float(x)
        is_scalar = x.ndim == 0 and traced.is_cpu
        return cast(x, wf.float32 if is_scalar and x.dtype != dtype else dtype)

    return [promote(*pair) for pair in enumerate(operands)]


def arithmetic(names: str, function: Callable[..., Any], operands: int = 2) -> None:
    @pointwise(names)
    def lowering(node: Node, *args: Any, **kwargs: Any) -> Any:
        return function(*promoted(node, args[:operands], type_of(node)), *args[operands:], **kwargs)


def of_same_kind(node: Node) -> Any:
    """What promotes as the node does. A traced value belongs to the thread that is tracing."""
    traced = node.meta["val"]
    if isinstance(traced, torch.Tensor):
        return torch.empty([1] * traced.ndim, dtype=traced.dtype, device="meta")
    return traced.node.pytype() if hasattr(traced, "node") else traced


def comparison(name: str, function: Callable[..., Any]) -> None:
    @pointwise(name)
    def lowering(node: Node, *args: Any) -> Any:
        common = torch.result_type(*map_arg(node.args, of_same_kind))
        return function(*(cast(x, common) for x in args))


def predicate(name: str) -> None:
    pointwise(name)(lambda node, *args: getattr(wf, name)(*args))


def scaled(x: Any, factor: Any) -> Any:
    return x if not isinstance(factor, Expr) and factor == 1 else x * factor


@pointwise("add sub")
def add(node: Node, x: Any, y: Any, alpha: Any = 1) -> Any:
    x, y, factor = promoted(node, (x, y, alpha), type_of(node))
    if isinstance(alpha, Expr) or alpha != 1:
        y = y & factor if type_of(node) == wf.bool else y * factor
    if node.target.overloadpacket is aten.sub:
        return x - y
    return x | y if type_of(node) == wf.bool else x + y


def fmod(x: Any, y: Any) -> Any:
    """The remainder with the sign of `x`."""
    if is_float(wf.result_type(x, y)):
        return wf.copysign(abs(x) % abs(y), x)
    floored = x % y
    return wf.where((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)


def divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode != "trunc":
        return x // y if rounding_mode else x / y
    return wf.trunc(x / y) if is_float(wf.result_type(x, y)) else (x - fmod(x, y)) // y


SAME_NAMES = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor ceil copysign cos cosh erf exp expm1 floor floor_divide hypot
    log log10 log1p log2 logaddexp maximum minimum nextafter reciprocal remainder
    rsqrt sin sinh sqrt tan tanh trunc
"""
for name in SAME_NAMES.split():
    arithmetic(name, getattr(wf, name))
for name in ("isinf", "isnan", "signbit"):
    predicate(name)
for name in ("logical_and", "logical_not", "logical_or", "logical_xor"):
    predicate(name)
for name in ("eq", "ge", "gt", "le", "lt", "ne"):
    comparison(name, getattr(operator, name))
for name in ("relu", "sigmoid", "silu"):
    arithmetic(name, getattr(wf.nn, name))
arithmetic("gelu", wf.nn.gelu, 1)
arithmetic("mul", wf.multiply)
arithmetic("div", divide)
arithmetic("fmod", fmod)
arithmetic("exp2", lambda x: 2.0**x)
arithmetic("fmax", lambda x, y: wf.where(wf.isnan(y) | (x > y), x, y))
arithmetic("fmin", lambda x, y: wf.where(wf.isnan(y) | (x < y), x, y))
arithmetic("neg", wf.negative)
arithmetic("bitwise_not", wf.bitwise_invert)
arithmetic("sign", lambda x: x if x.dtype == wf.bool else wf.where(wf.isnan(x), 0, wf.sign(x)))
arithmetic("__lshift__", operator.lshift)
arithmetic("__rshift__", operator.rshift)
arithmetic("round.default", wf.round)


@pointwise("pow")
def power(node: Node, x: Any, y: Any) -> Any:
    base, exponent = promoted(node, (x, y), type_of(node))
    if is_float(base.dtype) and not isinstance(y, Expr):
        # A plain number may be cheaper, and every type holds the halves up to 4.
        is_exact = not is_narrow_float(base.dtype) or (y % 0.5 == 0 and abs(y) <= 4)
        exponent = float(y) if is_exact else exponent
    return wf.pow(base, exponent)


@pointwise("clamp")
def clamp(node: Node, x: Any, min: Any = None, max: Any = None) -> Any:
    x, low, high = promoted(node, (x, min, max), type_of(node))
    x = x if low is None else wf.maximum(x, low)
    return x if high is None else wf.minimum(x, high)


@pointwise("where.self")
def where(node: Node, condition: Expr, x: Any, y: Any) -> Any:
    return wf.where(cast(condition, wf.bool), cast(x, type_of(node)), cast(y, type_of(node)))


@pointwise("alias clone lift_fresh_copy _to_copy prims::convert_element_type")
def identity(node: Node, x: Expr, dtype: Any = None) -> Expr:
    return x


lowers("detach")(wf.stop_gradient)


@lowers("copy.default copy_.default")
def copy(target: Expr, source: Expr, non_blocking: bool = False) -> Any:
    return wf.broadcast_to(source, target.shape)


# New arrays.


@with_node("full")
def full(node: Node, shape: Sequence[int], value: Any, dtype: Any = None) -> Any:
    return wf.full(shape, cast(value, type_of(node)))


@with_node("full_like")
def full_like(node: Node, x: Expr, value: Any, dtype: Any = None) -> Any:
    return full(node, x.shape, value)


@with_node("scalar_tensor")
def scalar_tensor(node: Node, value: Any, dtype: Any = None) -> Any:
    return full(node, (), value)


@with_node("empty.memory_format empty_strided empty_permuted")
def empty(node: Node, shape: Sequence[int], *strides: Any, dtype: Any = None) -> Any:
    return full(node, shape, 0)


@with_node("new_empty_strided")
def new_empty(node: Node, x: Expr, shape: Sequence[int], strides: Any, dtype: Any = None) -> Any:
    return empty(node, shape)


@with_node("arange.start_step")
def arange(node: Node, start: Any, end: Any, step: Any = 1, dtype: Any = None) -> Any:
    if not is_float(type_of(node)):
        if not all(isinstance(bound, int) for bound in (start, end, step)):
            raise Error("its result is of integers, and its bounds are not")
        return wf.arange(start, end, step)
    return start + step * wf.arange(math.ceil((end - start) / step), dtype=wf.float64)


for name, draw in ("rand", wf.random.uniform), ("randn", wf.random.normal):
    with_node(f"{name}.default")(lambda n, shape, dtype=None, draw=draw: draw(shape, type_of(n)))
    pointwise(f"{name}_like.default")(lambda n, x, dtype=None, draw=draw: draw(x.shape, type_of(n)))


# Reductions.


def axes_of(x: Expr, dim: int | Sequence[int] | None) -> tuple[int, ...] | None:
    """In PyTorch, a scalar has an axis 0, and no axes means all."""
    axes = (dim,) if isinstance(dim, int) else tuple(dim or ())
    return axes if axes and x.ndim else None


def reduced(node: Node, function: Callable[..., Any], x: Expr, dim: Any, keepdim: bool) -> Any:
    order = memory_order(node.args[0])
    axes = axes_of(x, dim) or tuple(range(x.ndim))
    result = function(permuted(x, order), tuple(place_of(i, order) for i in axes), keepdims=True)
    return wf.squeeze(restored(result, order), () if keepdim else axes)


def reduction(names: str, function: Callable[..., Any]) -> None:
    @with_node(names)
    def lowering(node: Node, x: Expr, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
        def apply(x: Expr, *args: Any, **kwargs: Any) -> Any:
            return function(cast(x, type_of(node)), *args, **kwargs)

        return reduced(node, apply, x, dim, keepdim)


reduction("sum", wf.sum)
reduction("prod", wf.prod)
reduction("mean", wf.mean)
reduction("amax max.default", wf.max)
reduction("amin min.default", wf.min)
lowers("argmax")(lambda x, dim=None, keepdim=False: wf.argmax(x, axes_of(x, dim), keepdims=keepdim))
lowers("argmin")(lambda x, dim=None, keepdim=False: wf.argmin(x, axes_of(x, dim), keepdims=keepdim))


@lowers("any")
def any_(x: Expr, dim: Any = None, keepdim: bool = False) -> Any:
    return x != 0 if dim == [] else wf.any(x, axes_of(x, dim), keepdims=keepdim)


@lowers("max.dim")
def max_along(x: Expr, dim: int, keepdim: bool = False) -> Any:
    return [f(x, axes_of(x, dim), keepdims=keepdim) for f in (wf.max, wf.argmax)]


@lowers("min.dim")
def min_along(x: Expr, dim: int, keepdim: bool = False) -> Any:
    return [f(x, axes_of(x, dim), keepdims=keepdim) for f in (wf.min, wf.argmin)]


@with_node("var.correction")
def var(
    node: Node, x: Expr, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    correction = 1 if correction is None else correction
    return reduced(node, partial(wf.var, correction=correction), x, dim, keepdim)


@with_node("var_mean.correction")
def var_mean(
    node: Node, x: Expr, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    mean = reduced(node, wf.mean, x, dim, keepdim)
    return var(node, x, dim, correction=correction, keepdim=keepdim), mean


# Running sums and sorting. In PyTorch, a scalar has an axis 0.


def cumulative(name: str, function: Callable[..., Any]) -> None:
    @with_node(name)
    def lowering(node: Node, x: Expr, dim: int, dtype: Any = None) -> Any:
        return function(cast(x, type_of(node)), dim).reshape(x.shape)


cumulative("cumsum", wf.cumulative_sum)
cumulative("cumprod", wf.cumulative_prod)


def holds_bytes(node: Any) -> bool:
    """Whether it is the places that `topk` chose among a few, as a router's experts are."""
    while node.target in (aten.view.default, aten.clone.default, aten.alias.default):
        node = node.args[0]
    if node.target is not operator.getitem or node.args[0].target is not aten.topk.default:
        return False
    x, _, dim, *_ = (*tuple(node.args[0].args), -1)
    length = x.meta["val"].shape[dim] if x.meta["val"].ndim else 1
    return node.args[1] == 1 and isinstance(length, int) and length <= 256


@with_node("sort.default sort.stable")
def sort_narrowly(node: Node, x: Expr, *args: Any, **kwargs: Any) -> Any:
    """A radix sort makes a pass for each byte of its keys."""
    return sort(cast(x, wf.uint8) if holds_bytes(node.args[0]) else x, *args, **kwargs)


def sort(x: Expr, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    if x.ndim == 0:
        return x, wf.zeros(())
    return [f(x, dim, descending=descending) for f in (wf.sort, wf.argsort)]


@lowers("topk.default")
def topk(x: Expr, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if x.ndim == 0:
        return sort(x)
    if largest:
        return wf.top_k(x, k, dim)
    return [wf.moveaxis(wf.moveaxis(y, dim, 0)[:k], 0, dim) for y in sort(x, dim)]


# Products.

lowers("mm.default bmm.default")(wf.matmul)


@lowers("addmm.default baddbmm.default")
def addmm(bias: Expr, a: Expr, b: Expr, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not is_float(a.dtype):
        alpha, beta = int(alpha), int(beta)
    product = scaled(a @ b, alpha)
    return product if beta == 0 else product + scaled(bias, beta)  # zero ignores even NaN
