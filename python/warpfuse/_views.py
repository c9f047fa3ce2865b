"""Refuses the programs whose result in NumPy would depend on a view's sharing its base's memory.

An Expr is a value, so an assignment changes only the one that it names. Each that NumPy would make
a view knows its elements, and learns of assignments to them through the others. To read an element
that has missed an assignment raises.
"""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from . import _core, _creation, _elementwise, _manipulation, _reductions
from ._core import DType, Error, Expr, ops
from ._layouts import Axis, Layout, covers, overlap, reshaped, row_major

MISSED = (
    "the array has missed an assignment to another that shares its memory in NumPy, but not in "
    "Warpfuse, where a slice, reshape or transpose is a temporary copy. Assign to the array itself "
    "(a[1:-1] += 1, or a[i, j] = v for a[i][j] = v), put the part back (a[1:-1] = part), take the "
    "part after the assignment, or ask for a copy (part = a[1:-1].copy())"
)
SUPERSEDED = (
    "a value with no axes was updated in place under another name, which NumPy's scalars would not "
    "see and other arrays would: write s = s + 1 for s += 1"
)


@dataclasses.dataclass
class Base:
    views: "weakref.WeakSet[View]" = dataclasses.field(default_factory=weakref.WeakSet)
    indices: list[Expr] = dataclasses.field(default_factory=list)  # whose nodes the layouts name


class View:
    """Lives as long as its Expr."""

    complaint = MISSED

    def __init__(self, base: Base, layout: Layout, missed: Sequence[Layout] = ()) -> None:
        self.base, self.layout = base, layout
        self.missed = [region for region in missed if overlap(region, layout)]
        base.views.add(self)

    def select(self, index: Any) -> tuple[Layout, bool]:
        """The elements, and whether those are exact: an array may name any on its axes."""
        entries = [plain(entry) for entry in (index if isinstance(index, tuple) else (index,))]
        offset, chosen, exact = self.layout.offset, self.layout.chosen, True
        rest, axes = list(self.layout.axes), list[Axis]()
        skipped = len(rest) - sum(map(axes_taken, entries))
        for entry in entries:
            if entry is None:
                axes.append(Axis(1, 0))
            elif isinstance(entry, (int, slice)):
                length, stride = rest.pop(0)
                places = range(length)[entry]
                if isinstance(places, range):
                    axes.append(Axis(len(places), stride * places.step))
                offset += stride * (places.start if isinstance(places, range) else places)
            elif entry is not ... and entry.ndim == 0 and entry.dtype is not DType.bool:
                self.base.indices.append(entry)
                chosen |= {(entry._node, rest.pop(0))}
            else:
                exact &= entry is ...
                axes += [rest.pop(0) for _ in range(skipped if entry is ... else axes_taken(entry))]
        return Layout(offset, (*axes, *rest), chosen), exact

    def check(self, index: Any = ...) -> None:
        if self.missed:
            raise Error(self.complaint)

    def check_inside(self, index: Any) -> None:
        if any(overlap(region, self.select(index)[0]) for region in self.missed):
            raise Error(self.complaint)

    def check_outside(self, index: Any) -> None:
        if self.missed and self.missed_outside(*self.select(index)):
            raise Error(self.complaint)

    def missed_outside(self, layout: Layout, exact: bool) -> list[Layout]:
        if exact and covers(layout, self.layout):
            return []
        return [region for region in self.missed if not (exact and covers(layout, region))]

    def assign(self, index: Any, source: "View | None" = None) -> None:
        if any(length > 1 and stride == 0 for length, stride in self.layout.axes):
            # NumPy cannot assign to a broadcast, so this one becomes an array of its own.
            self.check()
            self.base.views.discard(self)
            self.base, self.layout = Base(), row_major([axis.length for axis in self.layout.axes])
            self.base.views.add(self)
        layout, exact = self.select(index)
        self.missed = self.missed_outside(layout, exact)
        if exact and source and source.base is self.base and source.layout == layout:
            return  # a part that is put back changes nothing in NumPy
        for view in self.base.views:
            if view is not self and overlap(view.layout, layout):
                view.missed.append(layout)


def plain(entry: Any) -> Any:
    """None, an ellipsis, a slice, an int or an Expr."""
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if isinstance(entry, Expr):
        return entry._unchecked()
    if hasattr(entry, "__index__") and not isinstance(entry, bool) and not _core.is_array(entry):
        return operator.index(entry)
    return ops.asarray(entry, None)


def axes_taken(entry: Any) -> int:
    if isinstance(entry, Expr) and entry.dtype is DType.bool:
        return entry.ndim
    return 0 if entry is None or entry is ... else 1


def view_of(x: Expr) -> View:
    if x._view is None:
        x._view = View(Base(), row_major(x.shape))
    view: View = x._view
    return view


def derived(x: Expr, result: Expr, layout: Layout | None) -> Expr:
    """`result`, as a view of `x`. With no layout it is a copy, which has read all of `x`."""
    view = view_of(x)
    if layout is None or x.ndim == 0:  # NumPy's scalars have no views
        view.check()
    else:
        result._view = View(view.base, layout, view.missed)
    return result


# Expr's members.


def get_item(x: Expr, index: Any) -> Expr:
    result, view = x._get(index), view_of(x)
    layout, exact = view.select(index)
    entries = index if isinstance(index, tuple) else (index,)
    if exact and (result.ndim or any(entry is ... for entry in entries)):
        return derived(x, result, layout)
    view.check_inside(index)
    return result


def set_item(x: Expr, index: Any, values: Any) -> None:
    x._set(index, values)
    if x._view is not None:
        x._view.assign(index, values._view if isinstance(values, Expr) else None)


def successor(x: Expr) -> Expr:
    """What `x += y` gives when x has no axes. Its other names can no longer be read."""
    result = x._unchecked()
    result._view, x._view = view_of(x), View(Base(), row_major(()), [row_major(())])
    x._view.complaint = SUPERSEDED
    return result


def transposed(x: Expr) -> Expr:
    layout = view_of(x).layout
    return derived(x, x._transposed(), layout.with_axes(layout.axes[::-1]))


# The layouts of what the operations give. Each takes their arguments after the array's layout and
# the result, so those are valid.


def same_order(layout: Layout, result: Expr, /, *args: Any, **kwargs: Any) -> Layout | None:
    return None if kwargs.get("copy") else reshaped(layout, result.shape)


def permuted(layout: Layout, result: Expr, /, axes: Sequence[int]) -> Layout:
    return layout.with_axes(layout.axes[axis] for axis in axes)


def last_two_swapped(layout: Layout, result: Expr, /) -> Layout:
    return permuted(layout, result, [*range(result.ndim - 2), -1, -2])


def axis_list(axes: Any, rank: int) -> list[int]:
    return [axis % rank for axis in (axes if isinstance(axes, Sequence) else [axes])]


def moved(layout: Layout, result: Expr, source: Any, destination: Any, /) -> Layout:
    sources, destinations = axis_list(source, result.ndim), axis_list(destination, result.ndim)
    order = [axis for axis in range(result.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return permuted(layout, result, order)


def flipped(layout: Layout, result: Expr, /, axis: Any = None) -> Layout:
    offset, axes = layout.offset, list(layout.axes)
    for i in range(result.ndim) if axis is None else axis_list(axis, result.ndim):
        length, stride = axes[i]
        offset, axes[i] = offset + (length - 1) * stride, Axis(length, -stride)
    return Layout(offset, tuple(axes), layout.chosen)


def broadcast(layout: Layout, result: Expr, /, shape: Any = None) -> Layout:
    axes = [Axis(1, 0)] * (result.ndim - len(layout.axes)) + list(layout.axes)
    pairs = zip(axes, result.shape, strict=True)
    return layout.with_axes(axis if axis.length == n else Axis(n, 0) for axis, n in pairs)


# What the operations do inside a trace. Each takes the operation's own function first.


def rearrange(layout_of: Any, function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Expr):
        return function(x, *args, **kwargs)
    result = function(x._unchecked(), *args, **kwargs)
    layout = layout_of(view_of(x).layout, result, *args, **kwargs)
    return derived(x, result, layout if result.dtype is x.dtype else None)


def astype(function: Any, /, *args: Any, copy: bool = True, **kwargs: Any) -> Any:
    return rearrange(same_order, function, *args, copy=copy, **kwargs)


def like(function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(x._unchecked() if isinstance(x, Expr) else x, *args, **kwargs)


def broadcast_arrays(function: Any, /, *arrays: Any) -> Any:
    return tuple(
        derived(x, result, broadcast(view_of(x).layout, result)) if isinstance(x, Expr) else result
        for x, result in zip(arrays, function(*arrays), strict=True)
    )


def unstack(function: Any, x: Any, /, axis: int = 0) -> Any:
    parts = like(function, x, axis)
    if not isinstance(x, Expr) or x.ndim == 1:
        return function(x, axis)
    view, before = view_of(x), (slice(None),) * (axis % x.ndim)
    return tuple(derived(x, part, view.select((*before, i))[0]) for i, part in enumerate(parts))


def diff(function: Any, x: Any, /, **kwargs: Any) -> Any:
    if kwargs.get("n") == 0 and kwargs.keys() <= {"axis", "n"}:
        return rearrange(same_order, function, x, **kwargs)
    return function(x, **kwargs)


def einsum(function: Any, subscripts: str, /, *operands: Any) -> Any:
    """Of one array, with no sum, it gives a transpose or a diagonal."""
    result = function(subscripts, *operands)
    if len(operands) != 1 or not isinstance(x := operands[0], Expr):
        return result
    given, arrow, wanted = subscripts.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        wanted = "".join(sorted(label for label in given if given.count(label) == 1))
    unnamed = "".join(map(chr, range(x.ndim - len(given) + 1)))
    given, wanted = given.replace(".", unnamed), wanted.replace(".", unnamed)
    if set(given) != set(wanted):
        return result
    layout, strides = view_of(x).layout, dict.fromkeys(wanted, 0)
    for label, axis in zip(given, layout.axes, strict=True):
        strides[label] += axis.stride
    return derived(x, result, layout.with_axes(map(Axis, result.shape, strides.values())))


def install() -> None:
    """A call inside a trace goes to a function's `_inlined`, with the caller's own Exprs."""
    layouts: dict[Any, Callable[..., Layout | None]] = {
        _creation.asarray: same_order,
        _creation.from_dlpack: same_order,
        _elementwise.real: same_order,
        _manipulation.broadcast_to: broadcast,
        _manipulation.expand_dims: same_order,
        _manipulation.flip: flipped,
        _manipulation.matrix_transpose: last_two_swapped,
        _manipulation.moveaxis: moved,
        _manipulation.permute_dims: permuted,
        _manipulation.reshape: same_order,
        _manipulation.squeeze: same_order,
    }
    rules: dict[Any, Callable[..., Any]] = {
        **{operation: functools.partial(rearrange, of) for operation, of in layouts.items()},
        _creation.astype: astype,
        _creation.empty_like: like,
        _creation.full_like: like,
        _creation.ones_like: like,
        _creation.zeros_like: like,
        _manipulation.broadcast_arrays: broadcast_arrays,
        _manipulation.unstack: unstack,
        _reductions.diff: diff,
        _reductions.einsum: einsum,
    }
    for operation, rule in rules.items():
        operation._inlined = functools.partial(rule, operation.__wrapped__)
