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

from torch._decomp.decompositions import upsample_compute_output_size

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


def tables(band: Band, length: int) -> tuple[Any, Any]:
    """The places and weights, with a row for each step across the band."""
    at = band.first + wf.arange(band.width)[:, None]
    weights = band.weight(wf.arange(len(band.first)), at)
    inside = wf.clip(at, 0, length - 1)
    return cast(inside, wf.int32), wf.where(inside == at, weights, 0)


def banded(x: Expr, bands: Sequence[Band], max_terms: int = MAX_TERMS) -> Any:
    """Along the last axes."""
    lengths, wide = x.shape[-len(bands) :], wf.result_type(x.dtype, wf.float32)
    places, weights = zip(*map(tables, bands, lengths), strict=True)
    if math.prod(band.width for band in bands) > max_terms:
        x = cast(x, wide)
        for axis, at, weight in zip(range(-len(bands), 0), places, weights, strict=True):
            terms = wf.take(x, at, axis, mode="clip")
            x = wf.sum(weighted(terms, weight[(..., *[None] * (-1 - axis))]), axis - 1)
        return x
    # What lies outside the band is not read, and each axis has its own weights.
    read = [wf.where(w != 0, at, n) for at, w, n in zip(places, weights, lengths, strict=True)]

    def total(*steps: int) -> Any:
        if (axis := len(steps)) == len(bands):
            at = along_last(list(map(operator.getitem, read, steps)))
            return cast(x.at[(..., *at)].get(mode="fill", fill_value=0), wide)
        factors = weights[axis][(..., *[None] * (len(bands) - 1 - axis))]
        terms = (total(*steps, step) * factors[step] for step in range(bands[axis].width))
        return functools.reduce(operator.add, terms)

    return total()


def nearest(result: Expr, length: int, scale: float, shift: float) -> Any:
    """PyTorch finds it in float32, whatever the image's type."""
    return wf.minimum(cast((cast(result, wf.float32) + shift) * scale, wf.int32), length - 1)


def transposed_nearest_band(length: int, count: int, scale: float, shift: float) -> Band:
    def is_source(element: Expr, result: Expr) -> Any:
        return wf.where(nearest(result, length, scale, shift) == element, 1.0, 0.0)

    first = cast(wf.floor(wf.arange(length, dtype=wf.float64) / scale - shift - 0.01), wf.int64)
    return Band(first, math.ceil(1 / scale) + 2, is_source)


def source_of(result: Expr, length: int, scale: float, shift: float) -> Any:
    return wf.clip((result + shift) * scale - shift, 0, length - 1)


def hat(result: Expr, element: Expr, *geometry: Any) -> Any:
    return wf.maximum(1 - abs(source_of(result, *geometry) - element), 0)


def linear_band(length: int, count: int, scale: float, shift: float) -> Band:
    first = cast(source_of(wf.arange(count), length, scale, shift), wf.int64)
    return Band(first, 2, lambda result, element: hat(result, element, length, scale, shift))


def transposed_linear_band(length: int, count: int, scale: float, shift: float) -> Band:
    def weight(element: Expr, result: Expr) -> Any:
        return hat(result, element, length, scale, shift)

    if scale == 0:
        return Band(wf.zeros(length, wf.int64), count, weight)
    before = (wf.arange(length, dtype=wf.float64) - 1 + shift) / scale - shift
    return Band(cast(wf.floor(before), wf.int64) + 1, math.ceil(2 / scale), weight)


def geometry(lengths: Any, counts: Any, factors: Any, mode: str) -> list[Any]:
    """For each axis: its length before and after, and the scale and shift of a result's source."""

    def scale(length: int, count: int, factor: float) -> float:
        if mode == "corners":
            return (length - 1) / (count - 1) if count > 1 else 0
        return 1 / factor if factor else length / count

    shift = 0.5 if mode in ("linear", "nearest-exact") else 0.0
    return [(*axis[:2], scale(*axis), shift) for axis in zip(lengths, counts, factors, strict=True)]


def whole_factors(axes: list[Any]) -> list[int] | None:
    is_whole = all(
        count % length == 0 and count // length * scale == 1 for length, count, scale, _ in axes
    )
    return [count // length for length, count, *_ in axes] if is_whole else None


def upsample(x: Expr, counts: Any, factors: Any, mode: str) -> Any:
    axes = geometry(x.shape[2:], counts, factors, mode)
    if not mode.startswith("nearest"):
        return cast(banded(x, list(itertools.starmap(linear_band, axes))), x.dtype)
    if repeats := whole_factors(axes):
        return repeated(x, repeats)
    at = along_last([nearest(wf.arange(count), length, *rest) for length, count, *rest in axes])
    return x.at[(..., *at)].get(mode="clip")


def upsample_backward(cotangent: Expr, lengths: Any, factors: Any, mode: str) -> Any:
    axes = geometry(lengths, cotangent.shape[2:], factors, mode)
    repeats = whole_factors(axes)
    if mode.startswith("nearest") and repeats and math.prod(repeats) <= MAX_TERMS:
        phases = itertools.product(*([slice(i, None, n) for i in range(n)] for n in repeats))
        return functools.reduce(operator.add, (cotangent[(..., *phase)] for phase in phases))
    band = transposed_nearest_band if mode.startswith("nearest") else transposed_linear_band
    return cast(banded(cotangent, list(itertools.starmap(band, axes))), cotangent.dtype)


resized, resized_back = (
    define(
        lowering.__name__,
        "(Tensor x, SymInt[] size, float[] factors, str mode) -> Tensor",
        lowering,
        lambda x, size, *_: empty_image(x, size),
    )
    for lowering in (upsample, upsample_backward)
)


def save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.settings = inputs[0].shape[2:], *inputs[2:]


resized.register_autograd(
    lambda ctx, cotangent: (resized_back(cotangent, *ctx.settings), None, None, None),
    setup_context=save,
)


def factors_in_effect(x: Any, counts: Any, factors: Any, mode: str) -> list[float]:
    """PyTorch's kernels ignore a factor, such as 1.05, that rounds to a simple ratio of lengths."""
    axes = list(zip(x.shape[2:], counts, factors, strict=True))

    def gives(ratio: int, length: Any, count: Any, factor: Any) -> bool:
        return bool(ratio < factor < ratio + 1 and count == ratio * length)

    if not x.is_cpu:
        keeps_all = all(axis[2] == 1 or gives(1, *axis) for axis in axes)
        return [0.0 if keeps_all else float(factor) for factor in factors]
    ratios = [] if mode.startswith("nearest") else [1]
    if mode == "nearest" and any(factor % 1 for factor in factors) and x.ndim > 3:
        # Only the kernel for channels last does, which also takes small images.
        is_last = x.stride(1) == 1 and x.shape[1] > 3
        ratios = [1, 2] if is_last or (x.ndim == 4 and sum(counts) <= 128) else []
    return [0.0 if any(gives(n, *axis) for n in ratios) else float(axis[2]) for axis in axes]


def as_ours(kernel: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """In place of the kernel that PyTorch traces for `interpolate`."""

    def apply(x: Any, counts: Any, *settings: Any) -> Any:
        *aligns_corners, factors = settings
        if needs_aten(x) or not x.is_floating_point():
            return kernel(x, counts, *settings)
        counts = upsample_compute_output_size(x.shape, counts, factors)
        factors = factors_in_effect(x, counts, factors or [0] * len(counts), mode)
        return resized(x, counts, factors, "corners" if any(aligns_corners) else mode)

    return apply
