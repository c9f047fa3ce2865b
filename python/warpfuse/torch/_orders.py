"""Array math with the axes in their order in memory.

The planner chooses how stored arrays lie, but it fuses by comparing row-major positions. So work on
an image with its channels last is stated on [batch, height, width, channels], and the permutations
between two operations cancel.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

import warpfuse as wf

from .._core import Expr
from ._lowering import Lowering, cast, type_of, with_node
from ._support import axes_by_stride, axis_order, example, inverse_of


def memory_order(node: Any) -> list[int] | None:
    """The order of a node's axes, if another than its last is the innermost."""
    traced = node.meta["val"]
    axes = [axis for axis in axes_by_stride(traced) if example(traced.stride(axis))]
    is_turned = axes and axes[-1] != max(axes) and len(axes) == len(axes_by_stride(traced))
    return axis_order(traced) if is_turned else None


def permuted(x: Any, order: list[int] | None) -> Any:
    """An operand that is broadcast gains the axes that it lacks."""
    if order is None or not isinstance(x, Expr) or x.ndim == 0:
        return x
    return wf.permute_dims(x[(None,) * (len(order) - x.ndim)], order)


def restored(x: Any, order: list[int] | None) -> Any:
    return permuted(x, order and inverse_of(order))


def place_of(axis: int, order: list[int] | None) -> int:
    return axis if order is None else order.index(axis % len(order))


def pointwise(names: str) -> Callable[[Lowering], Lowering]:
    """As `with_node`, for a lowering to which all axes are alike."""

    def add(lowering: Lowering) -> Lowering:
        @with_node(names)
        def apply(node: Node, /, *args: Any, **kwargs: Any) -> Any:
            order = memory_order(node)
            result = lowering(node, *(permuted(x, order) for x in args), **kwargs)
            return restored(cast(result, type_of(node)), order)

        return lowering

    return add


def extents(shape: Sequence[int]) -> list[tuple[int, int]]:
    """Each axis's row-major stride, and that times its length."""
    return [(math.prod(shape[i + 1 :]), math.prod(shape[i:])) for i in range(len(shape))]


def reshaped(x: Expr, shape: Sequence[int], order: list[int] | None) -> Any:
    """Where the new axes only split and merge neighbours in memory, that is all that happens."""
    plain = wf.reshape(x, shape)
    if order is None or x.size <= 1:
        return plain
    old = [extents(x.shape)[axis] for axis in order if x.shape[axis] > 1]
    runs = old[:1]
    for (above, _), (low, high) in itertools.pairwise(old):
        top = runs.pop()[1] if above == high else high
        runs.append((low, top))
    homes = [
        next((i for i, run in enumerate(runs) if run[0] <= low and high <= run[1]), None)
        for low, high in extents(plain.shape)
    ]
    if None in homes:
        return plain
    new = sorted(range(plain.ndim), key=lambda axis: homes[axis] or 0)
    return restored(wf.reshape(permuted(x, order), [plain.shape[axis] for axis in new]), new)
