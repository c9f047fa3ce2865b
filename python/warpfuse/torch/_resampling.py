"""Maps in which each result is a weighted sum of a few neighbours, and upsampling.

PyTorch's rules upsample by a gather, whose own gradient would add atomically.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

import warpfuse as wf

from .._core import Expr
from ._lowering import cast
from ._operators import define, empty_image, needs_aten

# Up to this many terms are one kernel. More are a reduction along each axis in turn.
MAX_TERMS = 16


@dataclasses.dataclass
class Band:
    """Along one axis, each result reads `width` elements from its `first` on."""

    first: Expr
    width: int
    weight: Callable[[Expr, Expr], Any]  # of a result and an element


def along_last(vectors: Sequence[Any]) -> list[Any]:
    """Gives each of the vectors one of the last axes."""
    return [
        x[(..., *[None] * (len(vectors) - 1 - axis))] if isinstance(x, Expr) else x
        for axis, x in enumerate(vectors)
    ]


def repeated(x: Expr, counts: Sequence[int]) -> Any:
    """Each element, along the last axes."""
    outer, pairs = x.shape[: -len(counts)], list(zip(x.shape[-len(counts) :], counts, strict=True))
    spread = x[(..., *[slice(None), None] * len(counts))]
    spread = wf.broadcast_to(spread, [*outer, *itertools.chain(*pairs)])
    return spread.reshape([*outer, *map(math.prod, pairs)])


def weighted(values: Any, weight: Any) -> Any:
    """An infinity outside the band must not count."""
    return wf.where(weight != 0, values * weight, 0)


def banded(x: Expr, bands: Sequence[Band]) -> Any:
    """Along the last axes."""

    def weight(band: Band, length: int, result: Expr, at: Expr) -> Any:
        return wf.where((at >= 0) & (at < length), band.weight(result, at), 0)

    x = cast(x, wf.result_type(x.dtype, wf.float32))
    lengths = x.shape[-len(bands) :]
    if math.prod(band.width for band in bands) > MAX_TERMS:
        for axis, band, length in zip(range(-len(bands), 0), bands, lengths, strict=True):
            at = band.first[:, None] + wf.arange(band.width)
            weights = weight(band, length, wf.arange(len(at))[:, None], at)
            terms = wf.take(x, at, axis, mode="clip")
            x = wf.sum(weighted(terms, weights[(..., *[None] * (-1 - axis))]), axis)
        return x
    results = along_last([wf.arange(len(band.first)) for band in bands])
    firsts = along_last([band.first for band in bands])
    terms = []
    for steps in itertools.product(*(range(band.width) for band in bands)):
        at = list(map(operator.add, firsts, steps))
        weights = functools.reduce(operator.mul, map(weight, bands, lengths, results, at))
        terms.append(weighted(x.at[(..., *at)].get(mode="clip"), weights))
    return functools.reduce(operator.add, terms)


def nearest_band(length: int, count: int, scale: float, shift: float) -> Band:
    """The source of each result is found in float32, as in the forward pass."""

    def is_source(element: Expr, result: Expr) -> Any:
        source = cast((cast(result, wf.float32) + shift) * scale, wf.int64)
        return cast(wf.minimum(source, length - 1) == element, wf.float32)

    first = cast(wf.floor(wf.arange(length, dtype=wf.float64) / scale - shift - 0.01), wf.int64)
    return Band(first, math.ceil(1 / scale) + 2, is_source)


def linear_band(length: int, count: int, scale: float, shift: float) -> Band:
    def hat(element: Expr, result: Expr) -> Any:
        source = wf.clip((result + shift) * scale - shift, 0, length - 1)
        return wf.maximum(1 - abs(source - element), 0)

    if scale == 0:
        return Band(wf.zeros(length, wf.int64), count, hat)
    before = (wf.arange(length, dtype=wf.float64) - 1 + shift) / scale - shift
    return Band(cast(wf.floor(before), wf.int64) + 1, math.ceil(2 / scale), hat)


def upsample_backward(cotangent: Expr, lengths: Any, factors: Any, mode: str) -> Any:
    counts = cotangent.shape[-len(lengths) :]
    sizes = list(zip(lengths, counts, factors, strict=True))
    scales = [1 / factor if factor else length / count for length, count, factor in sizes]
    if mode == "corners":
        scales = [(length - 1) / (count - 1) if count > 1 else 0 for length, count, _ in sizes]
    shift = 0.5 if mode in ("linear", "nearest-exact") else 0.0
    if not mode.startswith("nearest"):
        return banded(cotangent, list(map(linear_band, lengths, counts, scales, [shift] * 3)))
    repeats = [count // length for length, count, _ in sizes]
    is_whole = all(
        n * scale == 1 and n * length == count
        for n, scale, (length, count, _) in zip(repeats, scales, sizes, strict=True)
    )
    if not is_whole or math.prod(repeats) > MAX_TERMS:
        return banded(cotangent, list(map(nearest_band, lengths, counts, scales, [shift] * 3)))
    phases = itertools.product(*([slice(i, None, n) for i in range(n)] for n in repeats))
    return functools.reduce(operator.add, (cotangent[(..., *phase)] for phase in phases))


repeat = define(
    "upsample",
    "(Tensor x, int[] factors) -> Tensor",
    repeated,
    lambda x, factors: empty_image(x, list(map(operator.mul, x.shape[2:], factors))),
)
gradient = define(
    "upsample_backward",
    "(Tensor cotangent, SymInt[] lengths, float[] factors, str mode) -> Tensor",
    lambda cotangent, *args: cast(upsample_backward(cotangent, *args), cotangent.dtype),
    lambda cotangent, lengths, *_: empty_image(cotangent, lengths),
)


class Upsample(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, kernel: Any, mode: str, *settings: Any) -> Any:
        ctx.settings = x.shape[2:], settings[-1] or [0.0] * (x.ndim - 2), mode
        ctx.others = [None] * (2 + len(settings))
        return kernel(x, *settings)

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return gradient(cotangent, *ctx.settings), *ctx.others


def by_repeating(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Whole factors of nearest upsampling need no gather."""

    def apply(x: Any, counts: Any, factors: Any) -> Any:
        sizes = [*x.shape[2:], *(counts or ())]
        found = factors
        if not factors and counts and all(isinstance(n, int) and n > 0 for n in sizes):
            found = list(map(operator.truediv, counts, sizes))
        is_whole = found and all(isinstance(f, float) and f >= 1 and f % 1 == 0 for f in found)
        if needs_aten(x) or not is_whole or len(found) != x.ndim - 2:
            return kernel(x, counts, factors)
        return repeat(x, list(map(int, found)))

    return apply


def with_our_gradient(kernel: Callable[..., Any], mode: str) -> Callable[..., Any]:
    def apply(x: Any, *settings: Any) -> Any:
        if needs_aten(x) or not x.requires_grad or not x.is_floating_point():
            return kernel(x, *settings)
        aligns_corners = mode == "linear" and settings[1]
        return Upsample.apply(x, kernel, "corners" if aligns_corners else mode, *settings)

    return apply
