"""ATen's pooling and its gradients, as the array math of src/nn/pooling.cpp."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._meta_registrations import pooling_output_shape
from torch.fx import Graph, Node

import warpfuse as wf

from .._core import Error, Expr, ops
from ._editing import add_call, become, shape_of
from ._lowering import is_float, lowers, with_node
from ._operators import define, empty_image
from ._resampling import MAX_TERMS, Band, banded

aten = torch.ops.aten
# Larger windows are reductions. Where those overlap or are padded, some stay with PyTorch.
MAX_TAPS = 32


class Windows(NamedTuple):
    """Along one axis."""

    length: int
    number: int
    size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def depth(self) -> int:
        """How many may cover one element."""
        return (self.size - 1) * self.dilation // self.stride + 1

    @property
    def are_tiles(self) -> bool:
        fits = self.number * self.size <= self.length
        return self.size == self.stride and not self.padding and fits


def per_axis(rank: int, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1) -> Any:
    """ATen lets one number stand for all axes."""
    lists = ([x] if isinstance(x, int) else x for x in (size, stride or size, padding, dilation))
    return [list(x) * (rank // len(x)) for x in lists]


def windows_of(lengths: Any, counts: Any, *settings: Any) -> list[Windows]:
    rank = len(settings[0])
    return list(map(Windows, lengths[-rank:], counts[-rank:], *settings))


def windows_over(x: Any, is_ceiled: bool, *settings: Any) -> list[Windows]:
    def count(length: Any, *window: int) -> Any:
        size, stride, padding, dilation = window
        return pooling_output_shape(length, size, padding, stride, dilation, is_ceiled)

    return windows_of(x.shape, list(map(count, x.shape[-len(settings[0]) :], *settings)), *settings)


def has_few_taps(sizes: Sequence[int]) -> bool:
    return math.prod(sizes) <= MAX_TAPS


# Maxima. An offset numbers the places in a window, and usually fits a byte.


def offset_type(axes: list[Windows]) -> Any:
    return torch.uint8 if math.prod(w.depth * w.stride for w in axes) <= 256 else torch.int32


def takes_maxima(is_ceiled: bool, size: Any, stride: Any, padding: Any, dilation: Any) -> bool:
    are_tiles = size == stride and not any(padding) and max(dilation) == 1 and not is_ceiled
    return are_tiles or has_few_taps(size)


def max_pool(x: Expr, is_ceiled: bool, *settings: Any) -> Any:
    if not takes_maxima(is_ceiled, *settings):
        raise Error(f"its windows have over {MAX_TAPS} elements, and overlap or are padded")
    return ops.pool_maxima(x, windows_over(x, is_ceiled, *settings))


def max_pool_backward(cotangent: Expr, offsets: Expr, lengths: Any, *settings: Any) -> Any:
    axes = windows_of(lengths, cotangent.shape, *settings)
    return ops.pool_maxima_gradient(cotangent, offsets, axes)


def empty_maxima(x: Any, is_ceiled: bool, *settings: Any) -> Any:
    axes = windows_over(x, is_ceiled, *settings)
    counts = [w.number for w in axes]
    return empty_image(x, counts), empty_image(x, counts, offset_type(axes))


SETTINGS = "int[] size, int[] stride, int[] padding, int[] dilation"
define(
    "max_pool",
    f"(Tensor x, bool is_ceiled, {SETTINGS}) -> (Tensor, Tensor)",
    max_pool,
    empty_maxima,
)
define(
    "max_pool_backward",
    f"(Tensor cotangent, Tensor offsets, SymInt[] lengths, {SETTINGS}) -> Tensor",
    max_pool_backward,
    lambda cotangent, offsets, lengths, *settings: empty_image(cotangent, lengths),
)


def rank_of(node: Node) -> int:
    return 3 if "pool3d" in str(node.target) else 2


@with_node("max_pool2d_with_indices.default max_pool3d_with_indices.default")
def max_pool_with_indices(node: Node, x: Expr, *args: Any) -> Any:
    settings = per_axis(rank_of(node), *args[:4])
    axes = windows_over(x, any(args[4:]), *settings)
    values, offsets = max_pool(x, any(args[4:]), *settings)
    return values, ops.pool_indices(offsets, axes)


# Means.


def shares(axes: list[Windows], counts_padding: bool = True, divisor: int | None = None) -> Any:
    return ops.pool_shares(axes, counts_padding, divisor or None)


def require_floats(x: Expr) -> None:
    if not is_float(x.dtype):
        raise Error("it averages integers")


def mean_pool(x: Expr, axes: list[Windows], share: Any) -> Any:
    require_floats(x)
    if has_few_taps([w.size for w in axes]) or all(w.are_tiles for w in axes):
        return ops.pool_means(x, axes, share)
    starts = (wf.arange(w.number) * w.stride - w.padding for w in axes)
    bands = [Band(first, w.size, lambda *_: 1.0) for first, w in zip(starts, axes, strict=True)]
    return banded(x, bands) * share


def mean_pool_backward(cotangent: Expr, axes: list[Windows], share: Any) -> Any:
    if not has_few_taps([w.depth for w in axes]):
        raise Error(f"over {MAX_TAPS} windows cover an element")
    return ops.pool_means_gradient(cotangent, axes, share)


@with_node("avg_pool2d.default avg_pool3d.default")
def avg_pool(node: Node, x: Expr, *args: Any) -> Any:
    axes = windows_over(x, any(args[3:4]), *per_axis(rank_of(node), *args[:3]))
    return mean_pool(x, axes, shares(axes, *args[4:]))


@with_node("avg_pool2d_backward.default avg_pool3d_backward.default")
def avg_pool_backward(node: Node, cotangent: Expr, x: Expr, *args: Any) -> Any:
    axes = windows_of(x.shape, cotangent.shape, *per_axis(rank_of(node), *args[:3]))
    return mean_pool_backward(cotangent, axes, shares(axes, *args[4:]))


# Adaptive windows: number i reaches from i * length / count to (i + 1) * length / count, outwards.


def even_windows(lengths: Sequence[int], counts: Sequence[int]) -> list[Windows] | None:
    if 0 in counts:
        raise Error("it has no windows")
    pairs = list(zip(lengths[-len(counts) :], counts, strict=True))
    even = [Windows(length, count, length // count, length // count) for length, count in pairs]
    return None if any(length % count for length, count in pairs) else even


def adaptive_share(length: int, count: int, window: Expr, element: Expr) -> Any:
    start, end = window * length // count, -(-(window + 1) * length // count)
    return wf.where((start <= element) & (element < end), 1 / (end - start), 0)


def adaptive_band(length: int, count: int) -> Band:
    width = -(-(length + count - math.gcd(length, count)) // count)
    share = functools.partial(adaptive_share, length, count)
    return Band(wf.arange(count) * length // count, width, share)


@lowers("_adaptive_avg_pool2d.default _adaptive_avg_pool3d.default")
def adaptive_avg_pool(x: Expr, counts: Sequence[int]) -> Any:
    require_floats(x)
    if axes := even_windows(x.shape, counts):
        return mean_pool(x, axes, shares(axes))
    bands = list(map(adaptive_band, x.shape[-len(counts) :], counts))
    # Up to 6 by 6, one pass is faster than two. The weights of a longer side would spill.
    return banded(x, bands, 36 if all(band.width <= 6 for band in bands) else MAX_TERMS)


@with_node("_adaptive_avg_pool2d_backward.default _adaptive_avg_pool3d_backward.default")
def adaptive_avg_pool_backward(node: Node, cotangent: Expr, x: Expr) -> Any:
    def band(length: int, count: int) -> Band:
        def share(element: Expr, window: Expr) -> Any:
            return adaptive_share(length, count, window, element)

        return Band(wf.arange(length) * count // length, -(-count // length) + 1, share)

    counts = cotangent.shape[-rank_of(node) :]
    if axes := even_windows(x.shape, counts):
        return mean_pool_backward(cotangent, axes, shares(axes))
    return banded(cotangent, list(map(band, x.shape[-len(counts) :], counts)))


def even_sizes(x: Any, counts: Sequence[Any]) -> list[int] | None:
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    is_known = all(isinstance(n, int) and n > 0 for pair in pairs for n in pair)
    is_even = is_known and not any(length % count for length, count in pairs)
    return [length // count for length, count in pairs] if is_even else None


def adaptive_max_rules(rank: int) -> dict[Any, Callable[..., Any]]:
    """Where the windows are all alike, it is plain pooling."""

    def forward(x: Any, counts: Sequence[Any]) -> Any:
        sizes = even_sizes(x, counts)
        pool = getattr(aten, f"max_pool{rank}d_with_indices")
        return pool(x, sizes) if sizes else NotImplemented

    def backward(cotangent: Any, x: Any, indices: Any) -> Any:
        sizes = even_sizes(x, cotangent.shape[-rank:])
        pool = getattr(aten, f"max_pool{rank}d_with_indices_backward")
        return (
            pool(cotangent, x, *per_axis(rank, sizes), False, indices) if sizes else NotImplemented
        )

    name = f"adaptive_max_pool{rank}d"
    return {
        getattr(aten, name).default: forward,
        getattr(aten, f"{name}_backward").default: backward,
    }


# What the backward pass keeps. ATen's gradients take the whole input for its shape, and indices
# of eight bytes.

MAXIMA = {
    aten.max_pool2d_with_indices_backward.default: aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices_backward.default: aten.max_pool3d_with_indices.default,
}
LINEAR = (
    *(aten.avg_pool2d_backward.default, aten._adaptive_avg_pool2d_backward.default),
    *(aten.avg_pool3d_backward.default, aten._adaptive_avg_pool3d_backward.default),
    *(getattr(aten, f"reflection_pad{rank}d_backward").default for rank in (1, 2, 3)),
    *(getattr(aten, f"replication_pad{rank}d_backward").default for rank in (1, 2, 3)),
)


def keep_offsets(backward: Node) -> None:
    cotangent, x, *args, is_ceiled, indices = backward.args
    while indices.target is aten.alias.default:
        indices = indices.args[0]
    forward = indices.args[0] if indices.target is operator.getitem else None
    if forward is None or forward.target is not MAXIMA[backward.target]:
        return
    rank = rank_of(forward)
    settings = per_axis(rank, *args)
    if settings != per_axis(rank, *forward.args[1:5]) or not takes_maxima(is_ceiled, *settings):
        return
    ours, lengths = torch.ops.warpfuse, shape_of(x, backward)[-rank:]
    pooled = add_call(forward, ours.max_pool.default, forward.args[0], is_ceiled, *settings)
    offsets = add_call(forward, operator.getitem, pooled, 1)
    for user in list(forward.users):
        if user.args[1] == 0:
            user.update_arg(0, pooled)
    become(backward, ours.max_pool_backward.default, cotangent, offsets, lengths, *settings)


def keep_less_of_pooling(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target in MAXIMA:
            keep_offsets(node)
        elif node.target in LINEAR:
            like = {"dtype": node.meta["val"].dtype, "device": node.meta["val"].device}
            nothing = add_call(node, aten.scalar_tensor.default, 0, **like)
            shape = shape_of(node.args[1], node)
            node.update_arg(1, add_call(node, aten.expand.default, nothing, shape))
