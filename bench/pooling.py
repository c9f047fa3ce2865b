"""Depthwise convolutions and pooling in bfloat16, beside a copy and PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import memory_bound
import warpfuse as wf
from table import Cells, Row, Settings, verdict
from workload import Array, Formula, Workload


def depthwise(last: bool, x: Any, weight: Any) -> Any:
    options: dict[str, Any] = {"padding": weight.shape[-1] // 2, "groups": weight.shape[0]}
    if isinstance(x, wf.Expr):
        return wf.nn.conv2d(x, weight, channels_last=last, **options)
    return as_nchw(last, partial(functional.conv2d, weight=weight, **options), x)


def causal(last: bool, x: Any, weight: Any, bias: Any) -> Any:
    options: dict[str, Any] = {"padding": 3, "groups": weight.shape[0]}
    if isinstance(x, wf.Expr):
        y = wf.nn.conv1d(x, weight, bias, channels_last=last, **options)
        return wf.nn.silu(y[:, :-3] if last else y[..., :-3])
    return as_nchw(
        last, lambda x: functional.silu(functional.conv1d(x, weight, bias, **options)[..., :-3]), x
    )


def max_pool(x: Any) -> Any:
    if isinstance(x, wf.Expr):
        return wf.nn.max_pool2d(x, 3, 2, 1, channels_last=True)
    return as_nchw(True, lambda x: functional.max_pool2d(x, 3, 2, 1), x)


def as_nchw(last: bool, function: Callable[[Any], Any], x: Any) -> Any:
    return function(x.movedim(-1, 1)).movedim(1, -1) if last else function(x)


def pulled_back(function: Formula, x: Any, cotangent: Any) -> tuple[Any, Any]:
    """The result and the gradient. Only a tiny cotangent has to be cut to fit."""
    vjp: Any = wf.vjp if isinstance(x, wf.Expr) else torch.func.vjp
    y, pull_back = vjp(function, x)
    return y, pull_back(cotangent[tuple(map(slice, y.shape))])[0]


def peers_gradient(last: bool, which: int, x: Any, cotangent: Any, weight: Any) -> Any:
    """With no forward pass."""
    images = (y.movedim(-1, 1) if last else y for y in (cotangent, x))
    settings = None, [1, 1], [1, 1], [1, 1], False, [0, 0], len(weight)
    wanted = [which == 0, which == 1, False]
    found = torch.ops.aten.convolution_backward(*images, weight, *settings, wanted)[which]
    return found.movedim(1, -1) if last and which == 0 else found


def input_gradient(last: bool, cotangent: Any, weight: Any) -> Any:
    """It reads no input, so the cotangent stands in for that."""
    if not isinstance(weight, wf.Expr):
        return peers_gradient(last, 0, cotangent, cotangent, weight)
    return pulled_back(lambda x: depthwise(last, x, weight), cotangent, cotangent)[1]


def weight_gradient(last: bool, x: Any, cotangent: Any, weight: Any) -> Any:
    if not isinstance(weight, wf.Expr):
        return peers_gradient(last, 1, x, cotangent, weight)
    return pulled_back(partial(depthwise, last, x), weight, cotangent)[1]


def measure(workload: Workload, target: float | None, settings: Settings) -> Cells:
    found = memory_bound.measure(workload, None, settings)
    detail = f"{found['Of copy']} of a copy"
    if target is not None:
        detail += f"; reaches {target}: {verdict(float(found['Of copy']) >= target)}"
    return {key: found[key] for key in ("µs", "× peer") if key in found} | {"Detail": detail}


def row(label: str, formula: Formula, *shapes: list[int], target: float | None = None) -> Row:
    workload = Workload(label, formula, formula, list(map(Array, shapes)))
    return Row(workload.name, partial(measure, workload, target), workload)


def rows_for(last: bool) -> list[Row]:
    layout = f"channels {'last' if last else 'first'}"
    x, weight = [64, 28, 28, 256] if last else [64, 256, 28, 28], [256, 1, 3, 3]
    tokens = [8, 4096, 4096], [4096, 1, 4], [4096]
    return [
        row(f"depthwise 3×3, {layout}", partial(depthwise, last), x, weight, target=0.8),
        row(f"its input's gradient, {layout}", partial(input_gradient, last), x, weight),
        row(f"its weight's gradient, {layout}", partial(weight_gradient, last), x, x, weight),
        row(f"causal depthwise 4, SiLU, {layout}", partial(causal, last), *tokens, target=0.85),
    ]


STEM, POOLED = [64, 112, 112, 64], [64, 56, 56, 64]
ROWS = [
    *rows_for(last=True),
    *rows_for(last=False),
    row("depthwise 7×7, channels last", partial(depthwise, True), [64, 56, 56, 96], [96, 1, 7, 7]),
    row("max pool 3×3 by 2, channels last", max_pool, STEM),
    row("that pool and its gradient", partial(pulled_back, max_pool), STEM, POOLED),
]
