"""Batch and group norms, with all that belongs to a channel folded into one factor and one term.

With the channels last, each element of a pack has a channel of its own, so every vector that a
kernel looks up costs as much as the image. PyTorch's rules have up to five.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

Rule = Callable[..., Any]


def is_narrow(x: Any) -> bool:
    """Folding lets the mean cancel late, which costs digits that only a wider type has."""
    return x.dtype in (torch.float16, torch.bfloat16)


def widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def by_channel(vector: Any, x: Any) -> Any:
    return widened(vector).reshape(-1, *[1] * (x.ndim - 2))


def normalized(x: Any, mean: Any, rstd: Any, weight: Any, bias: Any) -> Any:
    factor = rstd if weight is None else rstd * weight
    if not is_narrow(x):
        y = (x - mean) * factor
        return (y if bias is None else y + bias).to(x.dtype)
    term = -mean * factor if bias is None else bias - mean * factor
    return (x.float() * factor + term).to(x.dtype)


def folded_batch_norm(rule: Rule) -> Rule:
    """PyTorch's rule still gives the statistics. Its own image is dead code."""

    def apply(x: Any, weight: Any, bias: Any, mean: Any, var: Any, *settings: Any) -> Any:
        results = rule(x, weight, bias, mean, var, *settings)
        *is_training, _, eps = settings
        if statically_known_true(x.numel() == 0):
            return results
        if any(is_training):
            axes = [0, *range(2, x.ndim)]
            var, mean = torch.var_mean(widened(x), axes, correction=0, keepdim=True)
        vectors = mean, torch.rsqrt(widened(var) + eps), weight, bias
        return normalized(x, *(v if v is None else by_channel(v, x) for v in vectors)), *results[1:]

    return apply


def folded_batch_norm_backward(rule: Rule) -> Rule:
    def apply(cotangent: Any, x: Any, weight: Any, *rest: Any) -> Any:
        _, _, mean, rstd, is_training, _, (_, of_weight, of_bias) = rest
        if not is_narrow(x) or not is_training:
            return rule(cotangent, x, weight, *rest)
        axes, count = [0, *range(2, x.ndim)], x.numel() // x.shape[1]
        g, wide, mean, rstd = cotangent.float(), x.float(), mean.float(), rstd.float()
        total = g.sum(axes)
        along = (g * (wide - by_channel(mean, x))).sum(axes) * rstd
        a = rstd if weight is None else rstd * weight
        b = a * rstd * along / -count
        c = a * total / -count - b * mean
        gradient = g * by_channel(a, x) + (wide * by_channel(b, x) + by_channel(c, x))
        dtype = (x if weight is None else weight).dtype
        learned = along.to(dtype) if of_weight else None, total.to(dtype) if of_bias else None
        return gradient.to(x.dtype), *learned

    return apply


def native_group_norm_backward(
    cotangent: Any, x: Any, mean: Any, rstd: Any, weight: Any, *settings: Any
) -> Any:
    batch, channels, size, groups, wanted = settings
    split = batch, groups, channels // groups
    g, rows = (widened(y.reshape(*split, size)) for y in (cotangent, x))
    mean, rstd = (widened(y)[..., None] for y in (mean, rstd))
    total = g.sum(3)
    along = ((g * rows).sum(3) - total * mean) * rstd
    a = rstd.expand(split) if weight is None else rstd * weight.reshape(split[1:])
    # With an entry for each channel, a pack of an image need not end where a group does.
    b, c = ((a * y).sum(2, keepdim=True) / (-size * split[2]) for y in (along, total))
    b = b * rstd + torch.zeros_like(total)
    gradient = g * a[..., None] + (rows * b[..., None] + (c - b * mean)[..., None])
    dtype = (x if weight is None else weight).dtype
    learned = (y.sum(0).reshape(channels).to(dtype) for y in (along, total))
    results = gradient.to(x.dtype).reshape(x.shape), *learned
    return tuple(y if is_wanted else None for y, is_wanted in zip(results, wanted, strict=True))


def native_group_norm(
    x: Any, weight: Any, bias: Any, batch: int, channels: int, size: int, groups: int, eps: float
) -> Any:
    split = groups, channels // groups
    rows = x.reshape(batch, *split, size)
    var, mean = torch.var_mean(widened(rows), [2, 3], correction=0, keepdim=True)
    rstd = torch.rsqrt(var + eps)
    vectors = [v if v is None else v.reshape(*split, 1) for v in (weight, bias)]
    y = normalized(rows, mean, rstd, *vectors).reshape(x.shape)
    statistics = (s.reshape(batch, groups).to(x.dtype) for s in (mean, rstd))
    return y.contiguous(memory_format=suggest_memory_format(x)), *statistics
