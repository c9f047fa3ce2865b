"""Lowerings of the views that are stated in strides, and of their scatters."""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

import warpfuse as wf

from .._core import Error, Expr
from ._indexing import along, updated
from ._lowering import cast, lowers, with_node
from ._support import axis_order, inverse_of, is_dense, is_view, order_of


def order_of_memory(node: Any, offset: int | None) -> list[int]:
    """Of the operand's axes, if the operand is all of the memory that the node may reach."""
    base = node.args[0]
    if not is_dense(base.meta["val"]):
        raise Error("its operand has gaps in memory")
    order = axis_order(base.meta["val"]) or list(range(base.meta["val"].ndim))
    while is_view(base):
        base = base.args[0]
    if offset is not None and base.op == "placeholder":
        raise Error("its offset counts from the start of the caller's memory")
    return order


def positions(room: int, size: Sequence[int], stride: Sequence[int], offset: int) -> Any:
    steps = [wf.arange(n) * step for n, step in zip(size, stride, strict=True)]
    last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    if 0 not in size and last >= room:
        raise Error("it reaches past its operand")
    return sum(wf.meshgrid(*steps, indexing="ij") if steps else [], wf.asarray(offset))


def dense_order(size: Sequence[int], stride: Sequence[int]) -> list[int] | None:
    """Of the view's axes, if it is one run of memory."""
    order = order_of(size, stride) or list(range(len(size)))
    inner = [math.prod(size[axis] for axis in order[i + 1 :]) for i in range(len(order))]
    is_run = all(size[axis] == 1 or stride[axis] == n for axis, n in zip(order, inner, strict=True))
    return order if is_run else None


@with_node("as_strided.default")
def as_strided(node: Node, x: Expr, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    memory = wf.permute_dims(x, order_of_memory(node, storage_offset)).reshape(x.size)
    at, start = positions(x.size, size, stride, storage_offset or 0), storage_offset or 0
    if (order := dense_order(size, stride)) is None:
        return memory[at]
    run = memory[start : start + at.size].reshape([size[axis] for axis in order])
    return wf.permute_dims(run, inverse_of(order))


@with_node("as_strided_scatter.default")
def as_strided_scatter(
    node: Node, x: Expr, part: Expr, size: Any, stride: Any, storage_offset: Any = None
) -> Any:
    outer = order_of_memory(node, storage_offset)
    memory = wf.permute_dims(x, outer).reshape(x.size)
    at, start = positions(x.size, size, stride, storage_offset or 0), storage_offset or 0
    if (order := dense_order(size, stride)) is None:
        memory = updated(memory.at[at], part, accumulate=False)
    else:
        run = wf.permute_dims(cast(part, x.dtype), order).reshape(at.size)
        memory = wf.concat([memory[:start], run, memory[start + at.size :]])
    return wf.permute_dims(memory.reshape([x.shape[axis] for axis in outer]), inverse_of(outer))


@lowers("unfold.default")
def unfold(x: Expr, dim: int, size: int, step: int) -> Any:
    if x.ndim == 0:
        return x[None][:size]
    dim %= x.ndim
    count = (x.shape[dim] - size) // step + 1
    if step == size:
        tiles = x[along(x, dim, slice(count * size))]
        windows = tiles.reshape([*x.shape[:dim], count, size, *x.shape[dim + 1 :]])
    else:
        windows = wf.take(x, wf.arange(count)[:, None] * step + wf.arange(size), dim, mode="clip")
    return wf.moveaxis(windows, dim + 1, -1)


@lowers("diagonal.default")
def diagonal(x: Expr, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    matrices = wf.moveaxis(x, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    at = wf.arange(min(matrices.shape[-2:]))
    return matrices[..., at, at]


@lowers("diagonal_scatter.default")
def diagonal_scatter(x: Expr, part: Expr, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    if part.size == 0:
        return x
    matrices = wf.moveaxis(x, (dim1, dim2), (-2, -1))
    row, column = wf.arange(matrices.shape[-2])[:, None], wf.arange(matrices.shape[-1])
    values = wf.take(cast(part, x.dtype), row if offset >= 0 else column[None], -1, mode="clip")
    return wf.moveaxis(wf.where(column - row == offset, values, matrices), (-2, -1), (dim1, dim2))
