"""Neural-network functions, as in torch.nn.functional.

Each is a short composition of array math, so a variant written by hand runs exactly as fast.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from ._closures import higher_order_operation, put_together
from ._core import Expr, ops
from ._jit import Array, constant_operation, operation
from ._manipulation import Axes

__all__ = [
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "cross_entropy", "dropout", "gelu", "layer_norm", "linear", "linear_cross_entropy",
    "log_softmax", "logsumexp", "moe", "relu", "rms_norm", "rope", "sigmoid", "silu", "softmax",
    "softplus",
]  # fmt: skip
__all__ += [
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "group_norm", "max_pool1d",
    "max_pool2d", "max_pool3d",
]  # fmt: skip


@operation
def relu(x: Array) -> Array:
    return ops.relu(x)


@operation
def sigmoid(x: Array) -> Array:
    return ops.sigmoid(x)


@operation
def silu(x: Array) -> Array:
    return ops.silu(x)


@operation
def gelu(x: Array, approximate: Literal["none", "tanh"] = "none") -> Array:
    return ops.gelu(x, approximate)


@operation
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    """log(1 + exp(beta x)) / beta, or x where beta x is above `threshold`."""
    return ops.softplus(x, beta, threshold)


@operation
def softmax(x: Array, axis: Axes | None = -1) -> Array:
    return ops.softmax(x, axis)


@operation
def log_softmax(x: Array, axis: Axes | None = -1) -> Array:
    return ops.log_softmax(x, axis)


@operation
def logsumexp(x: Array, axis: Axes | None = -1, keepdims: bool = False) -> Array:
    return ops.logsumexp(x, axis, keepdims)


@operation
def rms_norm(x: Array, weight: Array = None, eps: float = 1e-6) -> Array:
    """Over as many trailing axes as `weight` has, or else over the last."""
    return ops.rms_norm(x, weight, eps)


@operation
def layer_norm(x: Array, weight: Array = None, bias: Array = None, eps: float = 1e-5) -> Array:
    """Over as many trailing axes as `weight` has, or else over the last."""
    return ops.layer_norm(x, weight, bias, eps)


@operation
def linear(x: Array, weight: Array, bias: Array = None) -> Array:
    """`x @ weight.mT + bias`."""
    return ops.linear(x, weight, bias)


@operation
def conv1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | Literal["same", "valid"] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
    chunk_size: int | None = None,
) -> Array:
    """As `conv2d`, for an `input` of [batch, channels, length]."""
    options = stride, padding, dilation, groups, channels_last, chunk_size
    return ops.conv1d(input, weight, bias, options)


@operation
def conv2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | Literal["same", "valid"] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
    chunk_size: int | None = None,
) -> Array:
    """`input` is [batch, channels, height, width], with or without the batch.

    With `channels_last`, it and the result are [batch, height, width, channels]. `weight` is always
    [outputs, channels / groups, height, width]. Where patches are stored, those of `chunk_size`
    pixels exist at once.
    """
    options = stride, padding, dilation, groups, channels_last, chunk_size
    return ops.conv2d(input, weight, bias, options)


@operation
def conv3d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | Literal["same", "valid"] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
    chunk_size: int | None = None,
) -> Array:
    """As `conv2d`, for an `input` of [batch, channels, depth, height, width]."""
    options = stride, padding, dilation, groups, channels_last, chunk_size
    return ops.conv3d(input, weight, bias, options)


@operation
def conv_transpose1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
    *,
    channels_last: bool = False,
    chunk_size: int | None = None,
) -> Array:
    """The transpose of `conv1d`. `weight` is [channels, outputs / groups, length]."""
    options = stride, padding, output_padding, groups, dilation, channels_last, chunk_size
    return ops.conv_transpose1d(input, weight, bias, options)


@operation
def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
    *,
    channels_last: bool = False,
    chunk_size: int | None = None,
) -> Array:
    """The transpose of `conv2d`. `weight` is [channels, outputs / groups, height, width]."""
    options = stride, padding, output_padding, groups, dilation, channels_last, chunk_size
    return ops.conv_transpose2d(input, weight, bias, options)


@operation
def conv_transpose3d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
    *,
    channels_last: bool = False,
    chunk_size: int | None = None,
) -> Array:
    """The transpose of `conv3d`. `weight` is [channels, outputs / groups, depth, height, width]."""
    options = stride, padding, output_padding, groups, dilation, channels_last, chunk_size
    return ops.conv_transpose3d(input, weight, bias, options)


@operation
def cross_entropy(
    logits: Array,
    target: Array,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Array:
    """`logits` is [classes] or [batch, classes, ...]; `target` has a class for each position."""
    return ops.cross_entropy(logits, target, ignore_index, reduction)


@higher_order_operation
def linear_cross_entropy(
    x: Array,
    weight: Array,
    target: Array,
    logits: Callable[[Expr], Expr] | None = None,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    return_lse: bool = False,
    chunk_size: int | None = None,
) -> Array:
    """`cross_entropy(x @ weight.mT, target)` in float32, without the logits of all the tokens.

    `x` is [..., width] and `target` [...]. `logits` changes the float32 logits, [tokens, classes],
    of `chunk_size` tokens at a time. With `return_lse`, the result is a pair, whose second is the
    log-sum-exp of each token's logits.
    """
    loss = ops.linear_cross_entropy_with_lse if return_lse else ops.linear_cross_entropy
    return loss(x, weight, target, (put_together(logits), ignore_index, reduction, chunk_size))


@higher_order_operation
def moe(
    x: Array,
    router_logits: Array,
    gate: Array,
    up: Array,
    down: Array,
    top_k: int,
    normalize: bool = True,
    activation: Callable[[Expr], Expr] | None = None,
) -> Array:
    """A mixture of experts: `down(activation(gate(x)) * up(x))` from a token's `top_k` likeliest.

    `x` is [..., width] and `router_logits` [..., experts]. `gate` and `up` are [experts, hidden,
    width] and `down` is [experts, width, hidden]; each may be the pair that `quantize` gives. With
    `normalize`, a token's weights sum to 1. The default activation is `silu`.
    """
    options = normalize, silu if activation is None else put_together(activation)
    return ops.moe(x, router_logits, gate, up, down, top_k, options)


@constant_operation  # so that p is checked
def dropout(
    x: Array, p: float = 0.5, training: bool = True, *, seed: Array = None, counter: Array = None
) -> Array:
    """With no seed, each run draws a new mask."""
    return ops.dropout(x, p, training, seed, counter)


@operation
def rope(
    x: Array, positions: Array = None, base: float = 10000.0, interleaved: bool = False
) -> Array:
    """Rotary position embedding of the last axis.

    `positions` broadcasts against the other axes, and by default counts along the one before the
    last. Pair i is elements (i, i + dim / 2), or (2i, 2i + 1) if `interleaved`.
    """
    return ops.rope(x, positions, base, interleaved)


@operation
def max_pool1d(
    input: Array,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
) -> Array:
    """As `max_pool2d`, for an `input` of [batch, channels, length]."""
    options = stride, padding, dilation, ceil_mode, channels_last
    both = ops.max_pool1d_with_indices(input, kernel_size, options)
    return both if return_indices else both[0]


@operation
def max_pool2d(
    input: Array,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
) -> Array:
    """`input` is [batch, channels, height, width], with or without the batch.

    The stride is by default the kernel's size. With `return_indices`, the result is a pair, whose
    second is the row-major position of each maximum among the pixels of its image.
    """
    options = stride, padding, dilation, ceil_mode, channels_last
    both = ops.max_pool2d_with_indices(input, kernel_size, options)
    return both if return_indices else both[0]


@operation
def max_pool3d(
    input: Array,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_last: bool = False,
) -> Array:
    """As `max_pool2d`, for an `input` of [batch, channels, depth, height, width]."""
    options = stride, padding, dilation, ceil_mode, channels_last
    both = ops.max_pool3d_with_indices(input, kernel_size, options)
    return both if return_indices else both[0]


@operation
def avg_pool1d(
    input: Array,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
) -> Array:
    """`input` is [batch, channels, length], with or without the batch."""
    options = stride, padding, ceil_mode, count_include_pad, divisor_override, channels_last
    return ops.avg_pool1d(input, kernel_size, options)


@operation
def avg_pool2d(
    input: Array,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
) -> Array:
    """`input` is [batch, channels, height, width], with or without the batch."""
    options = stride, padding, ceil_mode, count_include_pad, divisor_override, channels_last
    return ops.avg_pool2d(input, kernel_size, options)


@operation
def avg_pool3d(
    input: Array,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_last: bool = False,
) -> Array:
    """`input` is [batch, channels, depth, height, width], with or without the batch."""
    options = stride, padding, ceil_mode, count_include_pad, divisor_override, channels_last
    return ops.avg_pool3d(input, kernel_size, options)


@operation
def group_norm(
    input: Array,
    num_groups: int,
    weight: Array = None,
    bias: Array = None,
    eps: float = 1e-5,
    *,
    channels_last: bool = False,
) -> Array:
    """`input` is [batch, channels, ...]. The result has its type."""
    return ops.group_norm(input, num_groups, weight, bias, eps, channels_last)


@operation
def batch_norm(
    input: Array,
    running_mean: Array,
    running_var: Array,
    weight: Array = None,
    bias: Array = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    channels_last: bool = False,
    return_running: bool = False,
) -> Array:
    """`input` is [batch, channels, ...]. The result has its type.

    Nothing is updated in place. With `return_running`, the next running mean and variance follow
    the result. Without it, those must be None in training.
    """
    norm = ops.batch_norm_with_running if return_running else ops.batch_norm
    options = training, momentum, eps, channels_last
    return norm(input, running_mean, running_var, weight, bias, options)
