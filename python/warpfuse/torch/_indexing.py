"""Lowerings of views, joins, gathers, scatters and searches."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

import warpfuse as wf

from .._core import Error, Expr
from ._lowering import cast, is_float, lowers, type_of, with_node
from ._orders import memory_order, permuted, place_of, reshaped, restored
from ._support import example

# A GPU makes this many in about the time that cutting a plan costs.
MAX_COMPARISONS = 1 << 25
# One kernel has this many column sums.
MAX_SUMMED_ROWS = 8


def along(x: Expr, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


with_node("view.default")(lambda node, x, shape: reshaped(x, shape, memory_order(node.args[0])))
lowers("permute")(wf.permute_dims)
lowers("unsqueeze")(wf.expand_dims)
lowers("flip")(lambda x, dims: wf.flip(x, dims) if x.ndim else x)


@lowers("squeeze.dims squeeze.dim")
def squeeze(x: Expr, dims: Any) -> Any:
    axes = [dims] if isinstance(dims, int) else dims
    return wf.squeeze(x, [axis for axis in axes if x.ndim and x.shape[axis] == 1])


@lowers("expand")
def expand(x: Expr, size: Sequence[int], implicit: bool = False) -> Any:
    shape = [x.shape[axis - len(size)] if n == -1 else n for axis, n in enumerate(size)]
    return wf.broadcast_to(x, shape)


@lowers("slice.Tensor")
def slice_(x: Expr, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Expr:
    return x[along(x, dim, slice(start, end, step))]


@lowers("select.int")
def select(x: Expr, dim: int, index: int) -> Expr:
    return x[along(x, dim, index)]


@lowers("split_with_sizes")
def split(x: Expr, sizes: Sequence[int], dim: int = 0) -> list[Expr]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [slice_(x, dim, start, end) for start, end in ends]


@with_node("cat.default")
def cat(node: Node, arrays: Sequence[Expr], dim: int = 0) -> Any:
    # PyTorch lets an empty vector stand among arrays of any shape.
    order = memory_order(node)
    real = [cast(permuted(x, order), type_of(node)) for x in arrays if x.shape != (0,)]
    return restored(wf.concat(real, place_of(dim, order)), order) if real else arrays[0]


@lowers("constant_pad_nd")
def pad(x: Expr, widths: Sequence[int], value: Any = 0, mode: Any = "constant") -> Any:
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * x.ndim][: x.ndim][::-1]
    grown = [(max(before, 0), max(after, 0)) for before, after in pairs]
    kept = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)
    return wf.pad(x, grown, mode, constant_values=cast(value, x.dtype))[kept] if x.ndim else x


def padded_along(x: Expr, dim: int, before: int, after: int) -> Any:
    return wf.pad(x, [(before, after) if axis == dim else (0, 0) for axis in range(x.ndim)])


def pad_backward(cotangent: Expr, x: Expr, widths: Sequence[int], mode: str) -> Any:
    """Folds each margin back onto the elements that it repeats."""
    total = pad(cotangent, [max(-width, 0) for width in widths])
    for dim, width in zip(range(x.ndim)[::-1], widths[::2], strict=False):
        length, before = x.shape[dim], max(width, 0)
        margins = slice_(total, dim, 0, before), slice_(total, dim, before + length)
        total = slice_(total, dim, before, before + length)
        for margin, is_first in zip(margins, (True, False), strict=True):
            if margin.shape[dim]:
                gap = int(mode == "reflect")
                fold = wf.flip(margin, dim) if gap else wf.sum(margin, dim, keepdims=True)
                rest = length - gap - fold.shape[dim]
                total = total + padded_along(fold, dim, *((gap, rest) if is_first else (rest, gap)))
    return total


for name, mode in ("reflection", "reflect"), ("replication", "edge"):
    for rank in 1, 2, 3:
        lowers(f"{name}_pad{rank}d.default")(partial(pad, mode=mode))
        lowers(f"{name}_pad{rank}d_backward.default")(partial(pad_backward, mode=mode))


def interleaved(x: Expr, part: Expr, dim: int, first: int, step: int) -> Any:
    """With `part` at every `step`-th place from `first` on."""
    length, before = x.shape[dim], first // step
    runs = -(-length // step)

    def spread(y: Expr) -> Expr:
        whole = padded_along(y, dim, before, runs - before - y.shape[dim])
        return slice_(wf.repeat(whole, step, dim), dim, 0, length)

    lengths = [n if axis == dim else 1 for axis, n in enumerate(part.shape)]
    phase = wf.tile(wf.arange(step) == first % step, (runs,))[:length]
    chosen = spread(wf.ones(lengths, wf.bool)) & phase[(..., *[None] * (x.ndim - 1 - dim))]
    return wf.where(chosen, spread(part), x)


@with_node("slice_scatter")
def slice_scatter(
    node: Node, x: Expr, part: Expr, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    # A join fuses with what follows, but a scatter can update an input in place.
    if node.all_input_nodes[0].op == "placeholder":
        return x.at[along(x, dim, slice(start, end, step))].set(part)
    first, _, _ = slice(start, end).indices(x.shape[dim])
    if step != 1:
        return interleaved(x, cast(part, x.dtype), dim % x.ndim, first, step)
    after = slice_(x, dim, first + part.shape[dim])
    return wf.concat([slice_(x, dim, 0, first), cast(part, x.dtype), after], dim)


@with_node("select_scatter")
def select_scatter(node: Node, x: Expr, part: Expr, dim: int, index: int) -> Any:
    return slice_scatter(node, x, wf.expand_dims(part, dim), dim, index, index + 1 or None)


def from_start(index: Expr, length: int) -> Any:
    """For the operations in which a negative index is an error, and does not count from the end."""
    return wf.where(index < 0, cast(index, wf.int64) - length, index)


def subscript(indices: Sequence[Expr | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype == wf.uint8 for index in indices):
        raise Error("a mask of uint8 is not supported")
    return tuple(slice(None) if index is None else index for index in indices)


def updated(place: Any, values: Any, accumulate: bool) -> Any:
    # Which of several values for one place wins is left open, unless PyTorch is deterministic.
    unique = not torch.are_deterministic_algorithms_enabled()
    return place.add(values) if accumulate else place.set(values, unique_indices=unique)


@lowers("index.Tensor _unsafe_index.Tensor")
def index(x: Expr, indices: Sequence[Expr | None]) -> Expr:
    return x[subscript(indices)]


@lowers("index_put _unsafe_index_put")
def index_put(x: Expr, indices: Any, values: Expr, accumulate: bool = False) -> Any:
    return updated(x.at[subscript(indices)], values, accumulate)


@lowers("embedding")
def embedding(table: Expr, index: Expr, *for_the_gradient: Any) -> Expr:
    return table[from_start(index, len(table))]


@lowers("embedding_dense_backward.default")
def embedding_backward(
    cotangent: Expr, index: Expr, rows: int, padding: int, averages: bool
) -> Any:
    """Atomics on one row queue, as for the padding's, or in a table of token types."""
    index = cast(index.reshape(index.size), wf.int64)
    terms = cast(cotangent, wf.result_type(cotangent.dtype, wf.float32))
    terms = terms.reshape(index.size, cotangent.shape[-1])
    if averages:
        terms = terms / wf.zeros(rows, wf.int32).at[index].add(1)[index, None]
    index = wf.where(index == padding, -1, index)
    if 0 < rows <= MAX_SUMMED_ROWS:
        return wf.stack([wf.sum(wf.where(index[:, None] == i, terms, 0), 0) for i in range(rows)])
    return wf.zeros((rows, terms.shape[1]), terms.dtype).at[index].add(terms, mode="drop")


@lowers("index_select")
def index_select(x: Expr, dim: int, index: Expr) -> Expr:
    rows = x if x.ndim else x[None]
    picked = rows[along(rows, dim, from_start(index.reshape(index.size), rows.shape[dim]))]
    return picked if x.ndim else picked.reshape(())


def at_least_1d(*arrays: Expr) -> list[Expr]:
    return [x if x.ndim else x[None] for x in arrays]


@lowers("gather.default")
def gather(x: Expr, dim: int, index: Expr, sparse_grad: bool = False) -> Any:
    if index.size == 0:
        return wf.zeros(index.shape, x.dtype)
    source, places = at_least_1d(x, index)
    corner = [slice(None if i == dim % source.ndim else n) for i, n in enumerate(places.shape)]
    picked = wf.take_along_axis(source[tuple(corner)], from_start(places, source.shape[dim]), dim)
    return picked.reshape(index.shape)


def scatter(x: Expr, dim: int, index: Expr, values: Any, accumulate: bool) -> Any:
    if index.size == 0:
        return x
    target, places = at_least_1d(x, index)
    where = list(wf.meshgrid(*map(wf.arange, places.shape), indexing="ij"))
    where[dim] = from_start(places, target.shape[dim])
    values = cast(values, x.dtype)
    values = values[tuple(map(slice, places.shape))] if values.ndim else values
    return updated(target.at[tuple(where)], values, accumulate).reshape(x.shape)


lowers("scatter.src scatter.value")(partial(scatter, accumulate=False))
lowers("scatter_add.default")(partial(scatter, accumulate=True))


@lowers("scatter_reduce.two")
def scatter_reduce(
    x: Expr, dim: int, index: Expr, values: Expr, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce not in ("sum", "mean") or x.dtype == wf.bool:
        raise Error("Warpfuse's scatters only set and add numbers")
    counts = scatter(wf.zeros(x.shape, wf.int32), dim, index, 1, accumulate=True)
    start = x if include_self else wf.where(counts > 0, 0, x)
    total = scatter(start, dim, index, values, accumulate=True)
    if reduce == "sum":
        return total
    counts = wf.maximum(counts + int(include_self), 1)
    return total / counts if is_float(x.dtype) else total // counts


@lowers("searchsorted.Tensor")
def searchsorted(
    ordered: Expr, x: Expr, *, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Any:
    common = wf.result_type(ordered.dtype, x.dtype)
    side = side or ("right" if right else "left")
    # In PyTorch, NaN goes after all else, even NaN.
    found = wf.searchsorted(cast(ordered, common), cast(x, common), side, sorter)
    return wf.where(wf.isnan(x), len(ordered), found)


lowers("bucketize.Tensor")(lambda x, ordered, **settings: searchsorted(ordered, x, **settings))


@with_node("histc.default")
def histc(node: Node, x: Expr, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    """Each bin counts its own, as for the experts of a router. Atomics on so few would queue."""
    if example(node.args[0].meta["val"].numel()) * bins > MAX_COMPARISONS:
        raise Error("it has too many values to compare each with every bin")
    if isinstance(min, Expr) or isinstance(max, Expr) or not min < max:
        raise Error("its range is not known in advance")
    values = x.reshape(x.size)
    if is_float(x.dtype):
        values = cast(values, wf.result_type(x.dtype, wf.float32))
        places = cast((values - min) * bins / (max - min), wf.int32)
    else:
        values, min, max = cast(values, wf.int64), int(min), int(max)
        places = (values - min) * bins // (max - min)
    places = wf.where((values >= min) & (values <= max), wf.minimum(places, bins - 1), -1)
    return wf.count_nonzero(cast(places, wf.int32) == wf.arange(bins)[:, None], 1)
