"""Which elements a NumPy view has, as positions in its row-major base."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MAX_TRIES = 10_000  # after which two layouts count as overlapping


class Axis(NamedTuple):
    length: int
    stride: int


class Layout(NamedTuple):
    offset: int
    axes: tuple[Axis, ...]
    # Axes on which an integer that is known only at run time, named by its node, chose a place.
    chosen: frozenset[tuple[int, Axis]] = frozenset()

    def with_axes(self, axes: Iterable[Axis]) -> "Layout":
        return self._replace(axes=tuple(axes))


def row_major(shape: Sequence[int]) -> Layout:
    return Layout(0, tuple(Axis(n, math.prod(shape[i + 1 :])) for i, n in enumerate(shape)))


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that give the same positions in the same order."""
    runs: list[Axis] = []
    for length, stride in axes:
        if runs and runs[-1].stride == length * stride:
            runs[-1] = Axis(runs[-1].length * length, stride)
        elif length != 1:
            runs.append(Axis(length, stride))
    return runs


def reshaped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """None where no strides give this shape, so that NumPy copies."""
    if 0 in shape:
        return None
    runs, axes = merged(layout.axes)[::-1], []
    for length in shape:
        if length == 1:
            axes.append(Axis(1, 0))
            continue
        if runs[-1].length % length:
            return None
        whole, stride = runs.pop()
        axes.append(Axis(length, stride * (whole // length)))
        if whole > length:
            runs.append(Axis(whole // length, stride))
    return layout.with_axes(axes)


def ascending(offset: int, axes: Iterable[Axis]) -> tuple[int, list[Axis]]:
    """The same positions, from the lowest, with positive strides and the longest stride first."""
    moving = [axis for axis in axes if axis.length > 1 and axis.stride]
    offset += sum((length - 1) * stride for length, stride in moving if stride < 0)
    return offset, sorted((Axis(n, abs(s)) for n, s in moving), key=lambda axis: -axis.stride)


def overlap(a: Layout, b: Layout) -> bool:
    """Whether they may share an element: whether steps along their axes can close their gap."""
    if any(axis.length == 0 for axis in a.axes + b.axes):
        return False
    ours = [*a.axes, *(axis for _, axis in a.chosen - b.chosen)]
    theirs = [*b.axes, *(axis for _, axis in b.chosen - a.chosen)]
    lowest, axes = ascending(a.offset - b.offset, ours + [Axis(n, -s) for n, s in theirs])
    steps: dict[int, int] = {}  # the most, by stride
    for length, stride in axes:
        steps[stride] = steps.get(stride, 0) + length - 1
    strides = list(steps)
    reach = [sum(s * steps[s] for s in strides[i:]) for i in range(len(strides) + 1)]
    if any(-lowest % math.gcd(*strides[:i]) > reach[i] for i in range(1, len(reach))):
        return False
    pending = [(0, -lowest)]
    for _ in range(MAX_TRIES):
        if not pending:
            return False
        i, gap = pending.pop()
        if gap == 0:
            return True
        if i < len(strides):
            stride = strides[i]
            fewest = max(0, -((reach[i + 1] - gap) // stride))
            counts = range(fewest, min(steps[stride], gap // stride) + 1)
            pending += ((i + 1, gap - count * stride) for count in counts[:MAX_TRIES])
    return True


def covers(outer: Layout, inner: Layout) -> bool:
    """Whether `outer` surely has every element of `inner`."""
    if not outer.chosen <= inner.chosen or any(axis.length == 0 for axis in outer.axes):
        return False
    origin, axes = ascending(outer.offset, outer.axes)
    axes = merged(axes)

    def coordinates(position: int) -> list[int]:
        """The last is what remains, which is zero for an element of `outer`."""
        found, rest = [], position - origin
        for axis in axes:
            count, rest = divmod(rest, axis.stride)
            found.append(count)
        return [*found, rest]

    # Coordinates change linearly along each axis of `inner`, so its corners bound them.
    start, moves = ascending(
        inner.offset, [*inner.axes, *(a for _, a in inner.chosen - outer.chosen)]
    )
    first = coordinates(start)
    lows, highs = list(first), list(first)
    for length, stride in moves:
        for i, moved in enumerate(coordinates(start + stride)):
            (highs if moved > first[i] else lows)[i] += (length - 1) * (moved - first[i])
    lengths = [*(axis.length for axis in axes), 1]
    return min(lows) >= 0 and all(high < n for high, n in zip(highs, lengths, strict=True))
