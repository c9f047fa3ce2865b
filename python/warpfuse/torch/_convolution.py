"""What Warpfuse takes of convolutions."""

from typing import Any

import torch

aten = torch.ops.aten


def convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    """PyTorch adds the bias in a pass of its own. Here it joins the kernel that follows."""
    if bias is None or bias.dtype != x.dtype:
        return NotImplemented
    y = aten.convolution(x, weight, None, *settings)
    return y + bias.reshape(-1, *[1] * (y.ndim - 2))


def convolution_backward(cotangent: Any, x: Any, weight: Any, _: Any, *settings: Any) -> Any:
    """The bias's gradient joins the kernel that makes the cotangent."""
    *settings, (of_x, of_weight, of_bias) = settings  # type: ignore[assignment]
    if not of_bias:
        return NotImplemented
    total = cotangent.sum([0, *range(2, cotangent.ndim)])
    if not of_x and not of_weight:
        return None, None, total
    wanted = [of_x, of_weight, False]
    return *aten.convolution_backward(cotangent, x, weight, None, *settings, wanted)[:2], total
