"""Seeded random programs: Python source for `wf.jit`, arguments in memory, and expected results.

Each line is run on the oracle as it is written, and kept only if its result is well determined.
"""

import re
from dataclasses import dataclass

import numpy as np

import bounds
import oracle
from bounds import NARROW_FLOATS, Bounds, Undecided, require
from random_lines import MAX_ELEMENTS, Writer

BEYOND_NUMPY = [bounds.bfloat16, bounds.float8_e4m3fn, bounds.float8_e5m2]


@dataclass
class Layout:
    """Where an array lies in one of the program's buffers, in elements."""

    buffer: int
    dtype: np.dtype
    shape: tuple
    strides: tuple
    offset: int

    def view(self, buffers):
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, buffers[self.buffer], self.offset * size, strides)

    def end(self):
        reach = (max(0, (n - 1) * s) for n, s in zip(self.shape, self.strides, strict=True))
        return self.offset + sum(reach) + 1

    def __str__(self):
        return (
            f"{self.dtype}{list(self.shape)}, strides {list(self.strides)}, "
            f"at element {self.offset} of buffer {self.buffer}"
        )


@dataclass
class Program:
    seed: int
    source: str  # defines program(scale, x0, x1, ...)
    scale: float
    buffers: list  # of bytes, all 0xFF (NaN, as a float) outside the inputs
    inputs: list
    out: list | None
    expected: list

    def __str__(self):
        lines = [f"seed {self.seed}", self.source, f"scale: {self.scale}"]
        lines += [f"x{i}: {layout}" for i, layout in enumerate(self.inputs)]
        lines += [f"out[{i}]: {layout}" for i, layout in enumerate(self.out or [])]
        return "\n".join(lines)


class Generator(Writer):
    """Picks the lines, and lays out the arrays."""

    def try_line(self):
        last = next(reversed(self.lines.values()), "")
        is_opaque = re.match(r"wf.(cumulative|sort|argsort|top_k|iterate|scan|checkpoint)", last)
        weights = {
            self.write_unary: 5,
            self.write_binary: 7,
            self.write_promotion: 1,
            self.write_division: 2,
            self.write_comparison: 1,
            self.write_where: 2,
            self.write_cast: 3,
            self.write_positions: 1,
            self.write_cancellation: 3,
            self.write_edge: 2,
            self.write_sliver: 20 if is_opaque else 1,
            self.write_slice: 4,
            self.write_permute: 3,
            self.write_reshape: 3,
            self.write_rearrangement: 3,
            self.write_join: 2,
            self.write_pad: 1,
            self.write_gather: 2,
            self.write_scatter: 2,
            self.write_reduction: 7,
            self.write_chain: 6,
            self.write_scan: 3,
            self.write_sort: 3,
            self.write_loop: 3,
            self.write_matmul: 2,
            self.write_layer: 1000 if self.starts_with_layer and not self.lines else 2,
        }
        (write,) = self.random.choices(list(weights), list(weights.values()))
        names = list(self.lines) or ["x0"]
        # Mostly a chain, but one that branches, and does not dwell on single numbers.
        chain = self.chance(0.75 if self.values[names[-1]].size > 1 else 0.2)
        x = names[-1] if chain else self.pick(["x0", *names])
        before = dict(self.values)
        try:
            text = write(x, self.values[x])
            scope = {"wf": oracle.namespace, "scale": self.scale, **self.values}
            text, result = text if isinstance(text, tuple) else (text, eval(text, scope))
            require(result.size <= MAX_ELEMENTS and result.ndim <= 6 and is_informative(result))
        except Undecided:
            self.values = before
            return
        name = f"v{len(self.lines)}"
        self.lines[name], self.values[name] = text, result

    def may_reverse(self):
        """On the GPU, only CuPy has negative strides, and only PyTorch has every type."""
        return not any(value.dtype in BEYOND_NUMPY for value in self.values.values())

    def layout(self, buffer, value, may_broadcast):
        """Row-major half the time; else any mix of transposed, sliced, reversed and misaligned."""
        odd = self.chance(0.5)
        order = list(range(value.ndim))
        if odd and self.chance(0.5):
            self.random.shuffle(order)
        strides, step = [0] * value.ndim, 1
        offset = self.pick([0, 0, 1, 2, 3, 4, 8]) if odd else 0
        for axis in reversed(order):
            n = value.shape[axis]
            if may_broadcast and n > 1 and np.all(value.low == value.low.take([0], axis)):
                continue
            step *= self.pick([2, 3]) if odd and self.chance(0.12) else 1
            strides[axis] = step
            if odd and n and self.may_reverse() and self.chance(0.15):
                strides[axis], offset = -step, offset + (n - 1) * step
            step *= max(n, 1) + (self.pick([1, 3, 8]) if odd and self.chance(0.25) else 0)
        return Layout(buffer, value.dtype, value.shape, tuple(strides), offset)

    def out_layouts(self, inputs, expected):
        """Each output gets a buffer of its own, or shares one with an input of its type."""
        layouts, free = [], list(inputs)
        for value in expected:
            layout = self.layout(len(inputs) + len(layouts), value, may_broadcast=False)
            hosts = [host for host in free if host.dtype == value.dtype]
            if hosts and self.chance(0.6):
                host = self.pick([host for host in hosts if host.shape == value.shape] or hosts)
                free.remove(host)
                in_place = host.shape == value.shape and 0 not in host.strides and self.chance(0.7)
                layout = host if in_place else layout
                layout.buffer = host.buffer
            layouts.append(layout)
        return layouts

    def program(self):
        bounds.settings.fast = self.floats[1] in NARROW_FLOATS
        if self.starts_with_layer:
            m, k = self.pick([1, 5, 33, 64, 130, 257]), self.pick([8, 13, 64, 72, 200])
            self.input((*self.pick([(), (), (2,)]), m, k), self.floats[1])
        else:
            self.input(self.shape(), self.dtype())
        line_count = self.pick([1, 2, 3, 4, 5, 6, 8, 10, 14])
        while len(self.lines) < line_count:
            self.try_line()

        # Every line counts: a value is returned if no later line names it, and now and then anyway.
        used = {word for text in self.lines.values() for word in re.findall(r"\bv\d+", text)}
        returned = [name for name in self.lines if name not in used or self.chance(0.12)]
        expected = [bounds.rounded(self.values[name]) for name in returned]
        arrays = {name: value for name, value in self.values.items() if name not in self.lines}
        source = [f"def program(scale, {', '.join(arrays)}):"]
        for name, text in self.lines.items():
            value = self.values[name]
            source.append(f"    {name} = {text}  # {value.dtype}{list(value.shape)}")
        source.append(f"    return ({', '.join(returned)},)")

        inputs = [self.layout(i, x, may_broadcast=True) for i, x in enumerate(arrays.values())]
        out = self.out_layouts(inputs, expected) if self.chance(0.3) else None
        sizes = [64] * (len(inputs) + len(out or []))
        for layout in inputs + (out or []):
            sizes[layout.buffer] = max(sizes[layout.buffer], (layout.end() + 8) * 8)
        buffers = [np.full(size, 0xFF, np.uint8) for size in sizes]
        for layout, value in zip(inputs, arrays.values(), strict=True):
            layout.view(buffers)[...] = value.low.astype(value.dtype)
        return Program(self.seed, "\n".join(source), self.scale, buffers, inputs, out, expected)


def is_informative(value: Bounds):
    """Whether a wrong result would show: mostly finite, and known to within a few roundings."""
    finite = value.is_finite
    if not value.is_float or not value.size:
        return True
    limit = 0.3 if value.dtype.itemsize == 1 else 0.08 if bounds.settings.fast else 0.003
    width = np.sum(value.high[finite] - value.low[finite])
    return finite.mean() >= 0.5 and width <= limit * np.sum(value.magnitude[finite]) + 1e-30


def generate(seed):
    with np.errstate(all="ignore"):
        return Generator(seed).program()
