"""The lines of random programs: each is Python source for one operation or a few."""

import math
import random

import ml_dtypes
import numpy as np

import bounds
from bounds import FLOATS, INTEGERS, bool_, int32, int64, require

HALF_FLOATS = [bounds.float16, bounds.bfloat16]
MAX_ELEMENTS = 150_000
LENGTHS = [1, 1, 2, 3, 3, 4, 5, 7, 8, 8, 13, 16, 24, 31, 32, 33, 64, 65, 96, 128, 257]
LONG_LENGTHS = [1000, 1024, 2049, 4096, 5003, 8200, 20_000, 40_001]
# Positive wherever their argument is.
TERMS = ["{0}", "{0} * {0}", "{0} * 0.1", "{0} * scale * scale", "{0} / 3", "7 / {0}"]
TERMS += ["{0} * 0.3 + 0.7", "wf.sqrt({0})", "wf.rsqrt({0})", "wf.exp({0} * -0.1)"]
TERMS += ["wf.tanh({0})", "wf.log({0} + 1)", "wf.nn.silu({0})"]
# Formulas of two equal such terms, and their exact values.
CANCELLATIONS = [
    ("{0} - {1}", 0),
    ("{0} / {1}", 1),
    ("wf.sqrt({0} - {1})", 0),
    ("wf.sqrt(1 - {0} / {1})", 0),
    ("wf.acos({0} / {1})", 0),
    ("wf.sign({0} - {1})", 0),
    ("wf.floor({0} / {1})", 1),
    ("({0} - {1}) * 1e6 + 1", 1),
    ("{0} == {1}", True),
    ("{0} - {1} == 0", True),
    ("{0} * 4 / {1} - 4 >= 0", True),
    ("{0} / {1} < 1", False),
]
# Where each function's domain ends, and which way is inward.
EDGES = {
    **dict.fromkeys(["log", "log2", "rsqrt", "sqrt"], ((0, 1),)),
    **dict.fromkeys(["acos", "asin", "atanh"], ((-1, 1), (1, -1))),
    "acosh": ((1, 1),),
    "log1p": ((-1, 1),),
}


class Writer:
    """Each `write_` method gives the source of an expression that uses the value named `x`.

    One that knows more than intervals can show gives a pair: the source, and its bounds.
    """

    def __init__(self, seed):
        self.seed = seed
        self.random = random.Random(seed)
        self.numpy = np.random.default_rng(seed)
        self.pick = self.random.choice
        self.floats = [bounds.float32, self.pick(FLOATS + HALF_FLOATS)]
        self.starts_with_layer = self.chance(0.2)  # which chance alone would rarely reach
        if self.starts_with_layer:
            self.floats[1] = self.pick(HALF_FLOATS)
        self.scale = self.pick([0.5, -2.0, 0.3, 1.7])
        self.values = {}  # by name: inputs are x0, x1, ... and results v0, v1, ...
        self.lines = {}

    def chance(self, probability):
        return self.random.random() < probability

    def dtype(self):
        if self.chance(0.7):
            return self.floats[self.chance(0.7)]
        return self.pick([bool_, *INTEGERS])

    def length(self):
        return 0 if self.chance(0.03) else self.pick(LENGTHS)

    def shape(self):
        while True:
            shape = [self.length() for _ in range(self.pick([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 5]))]
            if shape and self.chance(0.4):
                shape[self.pick([0, -1, -1, len(shape) // 2])] = self.pick(LONG_LENGTHS)
            if math.prod(shape) <= MAX_ELEMENTS:
                return tuple(shape)

    # Operands.

    def add_input(self, data, dtype, may_repeat=True):
        name = f"x{len(self.values) - len(self.lines)}"
        # Repeated along an axis, the array may later get a stride of zero.
        if may_repeat and data.size and data.ndim and self.chance(0.12):
            data = np.broadcast_to(data.take([0], self.random.randrange(data.ndim)), data.shape)
        self.values[name] = bounds.exact(data, dtype)
        return name

    def input(self, shape, dtype):
        require(math.prod(shape) <= MAX_ELEMENTS)
        if dtype == bool_:
            return self.add_input(self.numpy.random(shape) < self.pick([0.02, 0.5, 0.98]), dtype)
        if dtype in INTEGERS:
            info, reach = np.iinfo(dtype), self.pick([4, 100, 100, 2**40])
            data = self.numpy.integers(max(info.min, -reach), min(info.max, reach), shape)
            return self.add_input(data, dtype)
        data = np.array(self.numpy.standard_normal(shape) * self.pick([0.5, 1, 1, 3]))
        if self.chance(0.4):  # sums of these are exact, and ties are common
            data = np.rint(data * 4) / 4
        if data.size > 8 and self.chance(0.06):
            special = np.nan if dtype.itemsize == 1 else self.pick([np.nan, np.inf, -np.inf])
            data.flat[self.random.randrange(data.size)] = special
        return self.add_input(bounds.round_to(data, dtype), dtype)

    def indices(self, shape, low, high):
        require(low < high and math.prod(shape) <= MAX_ELEMENTS)
        return self.add_input(self.numpy.integers(low, high, shape), self.pick([int32, int64]))

    def partner(self, value, dtype=None):
        """An array that broadcasts against `value`: one met before, if any fits, or a new one."""
        dtype = dtype or value.dtype

        def fits(shape):
            pairs = zip(reversed(shape), reversed(value.shape), strict=False)
            return all(1 in pair or pair[0] == pair[1] for pair in pairs)

        known = [name for name, other in self.values.items() if fits(other.shape)]
        if self.chance(0.55):
            name = self.pick(known)
            other = self.values[name]
            require(math.prod(np.broadcast_shapes(other.shape, value.shape)) <= MAX_ELEMENTS)
            return name if other.dtype == dtype else f"wf.astype({name}, wf.{dtype})"
        shape = value.shape
        if self.chance(0.5):
            shape = [1 if self.chance(0.4) else n for n in shape[self.pick([0, 0, 1, 2]) :]]
        return self.input(tuple(shape), dtype)

    def operand(self, value):
        if value.dtype == bool_ or self.chance(0.75):
            return self.partner(value)
        if value.is_float:
            return self.pick(["scale", "scale", "0", "1", "-1", "2", "0.5", "-1.5", "0.1"])
        return self.pick(["0", "1", "2", "3", "7", "100"])

    def axis(self, value):
        require(value.ndim > 0)
        return self.pick([-1, *range(-value.ndim, value.ndim)])

    def axes(self, value):
        if value.ndim == 0 or self.chance(0.15):
            return None
        if self.chance(0.65):
            return self.axis(value)
        return tuple(self.random.sample(range(value.ndim), self.random.randint(1, value.ndim)))

    # Elementwise operations.

    def write_unary(self, x, value):
        if value.dtype == bool_:
            return f"~{x}"
        if not value.is_float:
            return self.pick(["-{}", "~{}", "wf.abs({})", "wf.sign({})", "{} ** 2"]).format(x)
        functions = "abs asinh atan ceil cos erf exp expm1 floor isnan round sign sin sinh square"
        functions += " tanh trunc nn.relu nn.sigmoid nn.silu"
        positive = "log log1p log2 rsqrt sqrt"
        return self.pick(
            [f"wf.{name}({x})" for name in functions.split()]
            + [f"wf.{name}(wf.abs({x}) + 0.25)" for name in positive.split()]
            + [f"-{x}", f"{x} ** 2", f"{x} ** 3", f"wf.clip({x}, -1, 0.5)"]
        )

    def write_binary(self, x, value):
        if value.dtype == bool_:
            return f"{x} {self.pick('&|^')} {self.partner(value)}"
        forms = ["{} + {}", "{} - {}", "{} * {}"] * 2 + ["wf.maximum({}, {})", "wf.minimum({}, {})"]
        forms += ["{} / {}"] if value.is_float else ["{} & {}", "{} | {}", "{} ^ {}"]
        return self.pick(forms).format(*self.random.sample([x, self.operand(value)], 2))

    def write_promotion(self, x, value):
        require(value.dtype != bool_)
        wider = self.pick([bounds.float32, bounds.float64] if value.is_float else [int32, int64])
        return f"{x} {self.pick('+-*')} {self.partner(value, wider)}"

    def write_division(self, x, value):
        require(value.dtype != bool_)
        if value.is_float:
            return f"{x} / (wf.abs({self.partner(value)}) + 0.5)"
        if self.chance(0.3):
            return f"{x} {self.pick(['<<', '>>'])} {self.random.randrange(7)}"
        divisors = [1, 2, 3, 7, 16, 100] + ([] if value.dtype == bounds.uint8 else [-1, -2, -5])
        divisor = self.pick(divisors) if self.chance(0.7) else f"({self.partner(value)} | 1)"
        return f"{x} {self.pick(['//', '%'])} {divisor}"

    def write_comparison(self, x, value):
        relations = ["==", "!="] + ([] if value.dtype == bool_ else ["<", "<=", ">", ">="] * 2)
        return f"{x} {self.pick(relations)} {self.operand(value)}"

    def write_where(self, x, value):
        condition = self.pick([self.write_comparison, lambda *_: self.partner(value, bool_)])
        choices = self.random.sample([x, self.operand(value)], 2)
        return f"wf.where({condition(x, value)}, {choices[0]}, {choices[1]})"

    def write_cast(self, x, value):
        return f"wf.astype({x}, wf.{self.dtype()})"

    def write_positions(self, x, value):
        require(value.ndim > 0 and value.dtype != bool_)
        axis = self.random.randrange(value.ndim)
        positions = f"wf.arange({value.shape[axis]}, dtype=wf.{self.pick([int32, int64])})"
        positions += f"[:{', None' * (value.ndim - 1 - axis)}]"
        pattern = f"({positions} - {self.pick([0, 3])}) // {self.pick([1, 2, 3])} % 5"
        return f"{x} + wf.astype({pattern}, wf.{value.dtype})"

    # Exact results.

    def write_cancellation(self, x, value):
        """Float32 arithmetic, operation by operation, gives these for equal `a` and `c`."""
        dtype, last = self.pick(self.floats), self.floats[1]
        require(dtype.itemsize > 1)
        data = self.numpy.uniform(0.25, 4, value.shape) * self.pick([1, 1, 3, 12])
        data = bounds.round_to(data, dtype)
        a = self.add_input(data, dtype)
        c = self.add_input(self.values[a].low, dtype, may_repeat=False)
        term, (form, answer) = self.pick(TERMS), self.pick(CANCELLATIONS)
        text = form.format(f"({term.format(a)})", f"({term.format(c)})")
        if isinstance(answer, bool):
            return text, bounds.exact(np.full(value.shape, answer), bool_)
        return f"wf.astype({text}, wf.{last})", bounds.exact(np.full(value.shape, answer), last)

    def write_edge(self, x, value):
        """A function on the edge of its domain, just inside, and just outside."""
        dtype = self.pick(self.floats)
        require(dtype.itemsize > 1)
        name, edges = self.pick(list(EDGES.items()))
        eps = float(ml_dtypes.finfo(dtype).eps)
        points = [edge + inward * eps * n for edge, inward in edges for n in (0, -1, 1, 1, 2, 64)]
        edge = self.add_input(self.numpy.choice(points, value.shape), dtype)
        if name != "rsqrt":
            return f"wf.{name}({edge})"
        # The oracle's own avoids the pole, since it does not follow the sign of a computed zero.
        return f"wf.rsqrt({edge})", bounds.unary(lambda y: 1 / np.sqrt(y))(self.values[edge])

    # Views and joins.

    def write_sliver(self, x, value):
        """Makes an axis of length 0 or 1, or needs a slice of that length on its way."""
        axis = self.axis(value) % value.ndim
        whole, widths = ":, " * axis, [(int(a == axis), 0) for a in range(value.ndim)]
        return self.pick(
            [f"{x}[{whole}{part}]" for part in (":0", "5:2", ":1", "-1:")]
            + [f"wf.roll({x}, {n}, axis={axis})" for n in (0, value.shape[axis])]
            + [f"wf.diff({x}, axis={axis})", f"wf.diff({x}[{whole}:1], axis={axis})"]
            + [f"wf.concat([{x}[{whole}:0], {x}], axis={axis})"]
            + [f"wf.pad({x}, {widths}, mode='edge')"] * (value.size > 0)
        )

    def write_slice(self, x, value):
        def entry(n):
            if n > 0 and self.chance(0.1):
                return str(self.random.randrange(-n, n))
            if self.chance(0.4):
                return self.pick([":", ":", ":", "None, :"])
            ends = [self.pick(["", "", 1, 2, 8, n // 2]), self.pick(["", "", -1, -3, n - n // 3])]
            step = self.pick([1, 1, 1, 2, 3, -1, -2])
            text = "{}:{}:{}".format(*(ends if step > 0 else ends[::-1]), step)
            require(n == 0 or eval(f"range({n})[{text}]") or self.chance(0.05))
            return text

        return f"{x}[{', '.join(map(entry, value.shape)) or 'None'}]"

    def write_permute(self, x, value):
        require(value.ndim > 1)
        return f"wf.permute_dims({x}, {tuple(self.random.sample(range(value.ndim), value.ndim))})"

    def write_reshape(self, x, value):
        shape = list(value.shape) or [1]
        if self.chance(0.3):
            shape = [value.size]
        elif len(shape) > 1 and self.chance(0.6):
            axis = self.random.randrange(len(shape) - 1)
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        for _ in range(self.pick([0, 1, 1, 2])):
            axis = self.random.randrange(len(shape))
            factor = self.pick([d for d in range(2, 66) if shape[axis] % d == 0] or [1])
            shape[axis : axis + 1] = self.random.sample([factor, shape[axis] // factor], 2)
        require(tuple(shape) != value.shape and value.size == math.prod(shape))
        return f"wf.reshape({x}, {tuple(shape)})"

    def write_rearrangement(self, x, value):
        axis = self.axis(value)
        stretched = tuple(self.pick([1, 3, 8]) if n == 1 else n for n in (1, *value.shape))
        return self.pick(
            [
                f"wf.flip({x}, axis={self.axes(value)})",
                f"wf.roll({x}, {self.random.randint(-9, 9)}, axis={self.axes(value)})",
                f"wf.roll({x}, {self.pick([1, -1, 8, 1001])}, axis={axis})",
                f"wf.broadcast_to({x}, {stretched})",
                f"wf.repeat({x}, {self.pick([2, 3])}, axis={axis})",
                f"wf.tile({x}, {self.pick([(2,), (3, 1)])})",
                f"wf.{self.pick(['tril', 'triu'])}({x if value.ndim > 1 else x + '[None]'}, k=1)",
            ]
        )

    def write_join(self, x, value):
        axis, function = self.axis(value), self.pick(["concat", "concat", "stack"])
        parts = [x]
        for _ in range(self.pick([1, 1, 2, 3])):
            shape = list(value.shape)
            if function == "concat" and self.chance(0.6):
                shape[axis] = self.length()
            known = [
                name
                for name, other in self.values.items()
                if (other.shape, other.dtype) == (tuple(shape), value.dtype)
            ]
            reuse = known and self.chance(0.7)
            parts.append(self.pick(known) if reuse else self.input(tuple(shape), value.dtype))
        self.random.shuffle(parts)
        return f"wf.{function}([{', '.join(parts)}], axis={axis})"

    def write_pad(self, x, value):
        require(value.ndim > 0)
        widths = tuple((self.pick([0, 0, 1, 2, 8]), self.pick([0, 0, 1, 3])) for _ in value.shape)
        if value.size and self.chance(0.3):
            return f"wf.pad({x}, {widths}, mode={self.pick(['edge', 'reflect', 'wrap'])!r})"
        fill = self.pick([False, True] if value.dtype == bool_ else [0, 1, 3])
        return f"wf.pad({x}, {widths}, constant_values={fill})"

    # Gathers and scatters.

    def write_gather(self, x, value):
        axis = self.axis(value) % value.ndim
        n, count, whole = value.shape[axis], self.length(), ":, " * axis
        require(n > 0 and value.size // n * count * 3 <= MAX_ELEMENTS)
        match self.random.randrange(5):
            case 0:
                return f"wf.take({x}, {self.indices((count,), -n, n)}, axis={axis})"
            case 1:
                shape = (*value.shape[:axis], count, *value.shape[axis + 1 :])
                return f"wf.take_along_axis({x}, {self.indices(shape, -n, n)}, axis={axis})"
            case 2:
                fill = True if value.dtype == bool_ else 3
                indices = self.indices((count,), -2, n + 2)
                return f"{x}.at[{whole}{indices}].get(mode='fill', fill_value={fill})"
            case 3 if axis + 1 < value.ndim:
                columns = self.indices((count,), 0, value.shape[axis + 1])
                return f"{x}[{whole}{self.indices((3, 1), -n, n)}, {columns}]"
            case _:
                return f"{x}[{whole}({self.indices((3, count), -99, 99)} * 7) % {n}]"

    def write_scatter(self, x, value):
        axis = self.axis(value) % value.ndim
        n, count = value.shape[axis], self.length()
        if self.chance(0.2):
            index = f"{':, ' * axis}{self.pick(['1:', '::2', ':-1', '2:9'])}"
            part = eval(f"value[{index}]")
            return f"{x}.at[{index}].set({self.input(part.shape, value.dtype)})"
        mode = self.pick(["raise", "drop"])
        indices = self.indices((count,), *((-n, n) if mode == "raise" else (-2, n + 2)))
        updates = self.input((*value.shape[:axis], count, *value.shape[axis + 1 :]), value.dtype)
        update = "set" if value.dtype == bool_ else self.pick(["set", "add"])
        return f"{x}.at[{':, ' * axis}{indices}].{update}({updates}, mode={mode!r})"

    # Reductions and products.

    def write_reduction(self, x, value):
        names = "all any count_nonzero prod sum sum sum sum"
        names += "" if value.dtype == bool_ else " max max min argmax argmax argmin"
        names += " mean mean var std" if value.is_float else ""
        name, axes = self.pick(names.split()), self.axes(value)
        if name.startswith("arg") and isinstance(axes, tuple):
            axes = axes[0]
        return f"wf.{name}({x}, axis={axes}, keepdims={self.chance(0.6)})"

    def write_chain(self, x, value):
        require(value.is_float and value.size)
        axis = self.axis(value)
        along = f"axis={axis}, keepdims=True"
        match self.random.randrange(8):
            case 0:
                return f"wf.nn.{self.pick(['softmax', 'log_softmax'])}({x}, axis={axis})"
            case 1:
                mask = self.partner(value, bool_)
                return f"wf.nn.softmax(wf.where({mask}, {x}, -float('inf')), axis={axis})"
            case 2:
                return f"wf.nn.logsumexp({x}, axis={axis}, keepdims={self.chance(0.5)})"
            case 3:
                return f"(e := wf.exp({x} - wf.max({x}, {along}))) / wf.sum(e, {along})"
            case 4:
                return f"wf.nn.rms_norm({x}, {self.input(value.shape[-1:], value.dtype)})"
            case 5:
                weight, bias = (self.input(value.shape[-1:], value.dtype) for _ in range(2))
                return f"wf.nn.layer_norm({x}, {weight}, {bias})"
            case 6:
                return f"({x} - wf.mean({x}, {along})) * wf.rsqrt(wf.var({x}, {along}) + 0.125)"
            case _:
                return f"{x} / (wf.max(wf.abs({x}), {along}) + 1) - wf.min({x}, {along})"

    def write_matmul(self, x, value):
        require(value.ndim > 0 and value.dtype != bool_)
        k, n = value.shape[-1], self.length()
        require(math.prod(value.shape[:-1]) * n <= MAX_ELEMENTS)
        batch = self.pick([(), value.shape[:-2], tuple(1 for _ in value.shape[:-2])])
        match self.random.randrange(5):
            case 0:
                return f"{x} @ {self.input((k,), value.dtype)}"
            case 1 if value.ndim > 1 and value.size * value.shape[-2] <= 10 * MAX_ELEMENTS:
                return f"{x} @ {x}.mT"
            case 2:
                return f"{x} @ {self.input((*batch, n, k), value.dtype)}.mT"
            case _:
                return f"{x} @ {self.input((*batch, k, n), value.dtype)}"

    def write_layer(self, x, value):
        """A 16-bit product with the kind of epilogue that fuses into it."""
        require(value.ndim > 1 and value.dtype in HALF_FLOATS)
        shape = (*value.shape[:-1], self.pick([8, 33, 64, 96, 200, 257]))
        require(0 < math.prod(shape) <= MAX_ELEMENTS)
        k, n, transposed = value.shape[-1], shape[-1], self.chance(0.6)

        def product():
            w = self.input((n, k) if transposed else (k, n), value.dtype)
            return f"({x} @ {w}{'.mT' * transposed})"

        def term():
            return self.input(self.pick([shape, (n,), (shape[-2], 1)]), value.dtype)

        match self.random.randrange(5):
            case 0:
                return f"{product()} * {term()} + {term()}"
            case 1:
                return f"wf.nn.{self.pick(['relu', 'silu'])}({product()}) * {product()}"
            case 2:
                name = self.pick(["sum", "max", "argmin", "nn.logsumexp"])
                along = f"axis={self.pick([-1, -1, -2])}, keepdims={self.chance(0.5)}"
                return f"wf.{name}({product()} - {term()}, {along})"
            case 3:
                picks = self.indices((*shape[:-1], 1), -n, n)
                return f"wf.take_along_axis({product()} * scale, {picks}, axis=-1)"
            case _:
                return f"wf.nn.relu({product()} + {term()}).mT"

    # Scans, sorts and loops.

    def write_scan(self, x, value):
        name, axis = self.pick(["sum", "sum", "prod"]), self.axis(value)
        return f"wf.cumulative_{name}({x}, axis={axis}, include_initial={self.chance(0.3)})"

    def write_sort(self, x, value):
        axis = self.axis(value)
        if self.chance(0.3):
            k = min(self.pick([0, 1, 2, 5, 40]), value.shape[axis])
            return f"wf.top_k({x}, {k}, axis={axis})[{self.pick([0, 1])}]"
        name = self.pick(["sort", "argsort"])
        return f"wf.{name}({x}, axis={axis}, descending={self.chance(0.4)})"

    def write_loop(self, x, value):
        other, count = self.input(value.shape, value.dtype), self.pick([0, 1, 2, 3, 4, 7, 11])
        join = "^" if value.dtype == bool_ else self.pick("+-")
        steps = ["u"] + (["wf.tanh(u)", "u * 0.5", "u * scale * 0.25"] if value.is_float else [])
        if value.size and value.ndim:
            axis, mode = self.axis(value) % value.ndim, self.pick(["constant", "edge", "wrap"])
            widths = [(int(a == axis),) * 2 for a in range(value.ndim)]
            padded = f"wf.pad(u, {widths}, mode={mode!r})[{':, ' * axis}"
            stencil = f"({padded}2:] {join} {padded}:-2])"
            steps += [stencil + " * 0.25" * value.is_float, f"wf.roll(u, 1, axis={axis})"]
            steps += [f"wf.sort(u, axis={axis}, descending=False)"]
            steps += [f"wf.minimum(u, wf.max(wf.flip(u), axis={axis}, keepdims=True))"]
        step = f"{self.pick(steps)} {join} {other}"
        match self.random.randrange(6):
            case 0:
                step = f"(s[1], s[0] {join} s[1])"
                return f"wf.iterate(lambda s: {step}, ({x}, {other}), {count})[{self.pick([0, 1])}]"
            case 1:
                step += f" {join} wf.astype(n % 3, wf.{value.dtype})"
                return f"wf.iterate(lambda u, n: {step}, {x}, {count}, with_number=True)"
            case 2:
                step = f"({step}, {self.pick(['u', 'wf.sum(u)'])})"
                return f"wf.iterate(lambda u: {step}, {x}, {count}, has_records=True)[1]"
            case 3:
                step = f"wf.iterate(lambda u: {step}, u, {self.pick([1, 2, 3])})"
            case 4 if count < 2:
                return f"wf.checkpoint(lambda u: {step})({x})"
            case 4 if value.size and value.ndim:
                step = f"(u {join} row, u)"
                return f"wf.scan(lambda u, row: {step}, {other}[0], {x}, reverse={count > 3})[1]"
        return f"wf.iterate(lambda u: {step}, {x}, {count})"
