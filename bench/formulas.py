"""The memory-bound operators, each as a user would write it in Warpfuse and in PyTorch."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import bfloat16, float32, int64
from torch.nn import functional

import kernel_libraries
import warpfuse as wf
from workload import Array, Formula, Workload


def same_in_both(label: str, formula: Formula, *arrays: Array) -> Workload:
    return Workload(label, formula, formula, arrays)


def product(length: int, dtype: torch.dtype) -> Workload:
    return same_in_both("`a * b`", lambda a, b: a * b, *[Array([length], dtype)] * 2)


def swiglu(*shape: int) -> Workload:
    return Workload(
        "`silu(g) * u`",
        lambda g, u: wf.nn.silu(g) * u,
        lambda g, u: functional.silu(g) * u,
        [Array(shape)] * 2,
    )


def bias_gelu(rows: int, width: int) -> Workload:
    return Workload(
        "`gelu(x + bias)`",
        lambda x, bias: wf.nn.gelu(x + bias),
        lambda x, bias: functional.gelu(x + bias),
        [Array([rows, width]), Array([width])],
    )


def cast(*shape: int) -> Workload:
    return Workload(
        "cast to bfloat16",
        lambda x: wf.astype(x, wf.bfloat16),
        lambda x: x.to(bfloat16),
        [Array(shape, float32)],
    )


def rotary(batch: int, length: int, width: int) -> Workload:
    def rotate(xp: Any, x: Any, cos: Any, sin: Any) -> Any:
        half = x.shape[-1] // 2
        return x * cos + xp.concat([-x[..., half:], x[..., :half]], axis=-1) * sin

    return Workload(
        "rotary embedding",
        lambda *arrays: rotate(wf, *arrays),
        lambda *arrays: rotate(torch, *arrays),
        [Array([batch, length, width]), *[Array([length, width])] * 2],
    )


def residual_rms_norm(rows: int, width: int) -> Workload:
    def ours(x: Any, residual: Any, weight: Any) -> Any:
        h = x + residual
        return h, wf.nn.rms_norm(h, weight, eps=1e-6)

    def theirs(x: Any, residual: Any, weight: Any) -> Any:
        h = x + residual
        return h, functional.rms_norm(h, weight.shape, weight, eps=1e-6)

    arrays = [Array([rows, width]), Array([rows, width]), Array([width])]
    by_library = {"QuACK": kernel_libraries.residual_rms_norm}
    return Workload("residual add + RMS norm", ours, theirs, arrays, by_library=by_library)


def layer_norm(rows: int, width: int, dtype: torch.dtype = bfloat16) -> Workload:
    return Workload(
        "layer norm",
        lambda x, weight, bias: wf.nn.layer_norm(x, weight, bias),
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        [Array([rows, width], dtype), Array([width], dtype), Array([width], dtype)],
    )


def softmax(*shape: int, dtype: torch.dtype = bfloat16, axis: int = -1) -> Workload:
    return Workload(
        "softmax" if axis == -1 else f"softmax over axis {axis}",
        lambda x: wf.nn.softmax(x, axis=axis),
        lambda x: functional.softmax(x, dim=axis),
        [Array(shape, dtype)],
        by_library={"QuACK": kernel_libraries.softmax} if axis == -1 else {},
    )


def capped_softmax(*shape: int) -> Workload:
    def ours(x: Any) -> Any:
        scores = 30 * wf.tanh(x / 30)
        weights = wf.exp(scores - wf.max(scores, axis=-1, keepdims=True))
        return weights / wf.sum(weights, axis=-1, keepdims=True)

    return Workload(
        "soft-capped softmax, by hand",
        ours,
        lambda x: functional.softmax(30 * torch.tanh(x / 30), dim=-1),
        [Array(shape)],
    )


def cross_entropy(rows: int, classes: int, reduction: Literal["mean", "none"] = "mean") -> Workload:
    return Workload(
        "cross entropy" if reduction == "mean" else f"cross entropy, reduction {reduction}",
        lambda logits, target: wf.nn.cross_entropy(logits, target, reduction=reduction),
        lambda logits, target: functional.cross_entropy(logits, target, reduction=reduction),
        [Array([rows, classes]), Array([rows], int64, below=classes)],
        by_library={"QuACK": partial(kernel_libraries.cross_entropy, reduction=reduction)},
    )


def reduction(
    label: str, name: str, axis: Any, *shape: int, dtype: torch.dtype = bfloat16
) -> Workload:
    return Workload(
        label,
        lambda x: getattr(wf, name)(x, axis=axis),
        lambda x: getattr(torch, name)(x, dim=axis),
        [Array(shape, dtype)],
    )


def permute(
    label: str, axes: Sequence[int], *shape: int, dtype: torch.dtype = bfloat16
) -> Workload:
    return Workload(
        label,
        lambda x: wf.permute_dims(x, axes),
        lambda x: x.permute(axes).contiguous(),
        [Array(shape, dtype)],
    )


def gather_rows(rows: int, width: int) -> Workload:
    """As many rows as the table has, so that it reads as many bytes as it writes."""
    arrays = Array([rows, width]), Array([rows], int64, below=rows)
    return same_in_both("`table[rows]`", lambda table, rows: table[rows], *arrays)
