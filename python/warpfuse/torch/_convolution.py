"""What Warpfuse takes of convolutions: the bias, and those that are a product or a few shifts."""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

import warpfuse as wf

from .._core import Error, Expr
from ._lowering import with_node
from ._support import axes_by_stride, example, inverse_of

aten = torch.ops.aten
FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default
MAX_SHIFTS = 8


class Convolution(NamedTuple):
    """The arguments that both passes have, with traced values for tensors."""

    x: Any
    weight: Any
    bias: Any
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    @staticmethod
    def of(node: Node) -> "Convolution":
        args = node.args if node.target is FORWARD else (*node.args[1:3], None, *node.args[4:10])
        return Convolution(*torch.fx.map_arg(args, lambda source: example(source.meta["val"])))

    @property
    def size(self) -> list[int]:
        return [example(n) for n in self.weight.shape[2:]]

    @property
    def is_narrow(self) -> bool:
        return self.weight.dtype in (torch.float16, torch.bfloat16)

    @property
    def has_tensor_cores(self) -> bool:
        may_round = torch.backends.cudnn.conv.fp32_precision == "tf32"
        return self.is_narrow or (self.weight.dtype == torch.float32 and may_round)

    @property
    def is_plain(self) -> bool:
        is_static = all(isinstance(n, int) for n in self.weight.shape)
        is_real = self.weight.is_floating_point() and 0 not in map(example, self.x.shape)
        return is_static and is_real and self.bias is None and not self.transposed

    @property
    def is_product(self) -> bool:
        """Whether its windows tile the image."""
        is_tiled = self.size == list(self.stride) and not any(self.padding) and self.groups == 1
        return self.is_plain and is_tiled and max(self.dilation) == 1 and self.has_tensor_cores

    def has_whole_vectors(self, axis: int) -> bool:
        return bool(self.weight.shape[axis] * self.weight.itemsize % 16 == 0)

    @property
    def embeds_patches(self) -> bool:
        """cuDNN is slow on an image's few channels. With more, it saves us copying the patches."""
        return self.is_product and max(self.size) > 1 and not self.has_whole_vectors(1)

    @property
    def mixes_channels(self) -> bool:
        is_aligned = self.has_whole_vectors(0) and self.has_whole_vectors(1)
        axes = [axis for axis in axes_by_stride(self.x) if axis]
        is_rows = axes == [1] or (is_aligned and axes[-1:] == [1])
        return self.is_product and max(self.size) == 1 and is_rows

    @property
    def is_filter(self) -> bool:
        """Short, along a sequence, and of each channel by itself."""
        is_short = self.is_plain and len(self.size) == 1 and self.size[0] <= MAX_SHIFTS
        return is_short and self.weight.shape[:2] == (self.groups, 1) and self.stride[0] == 1

    @property
    def is_ours(self) -> bool:
        return self.is_filter or self.embeds_patches or self.mixes_channels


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


class Patches:
    """A convolution as a product, with a row for each window."""

    def __init__(self, traced: Convolution, x: Expr) -> None:
        self.size, self.lengths = traced.size, x.shape[2:]
        self.counts = list(map(operator.floordiv, self.lengths, self.size))
        self.precision = None if traced.is_narrow else "tf32"
        pairs = zip(self.counts, self.size, strict=True)
        self.split = [*x.shape[:2], *(n for pair in pairs for n in pair)]
        # A row follows the image's memory.
        spatial = list(range(2, x.ndim))
        is_last = axes_by_stride(traced.x)[-1:] == [1]
        self.within = [*spatial, 1] if is_last else [1, *spatial]
        self.order = [0, *(2 * i - 2 for i in spatial), *(2 * i - 1 for i in self.within)]

    def rows(self, x: Expr) -> Any:
        covered = x[(..., *map(slice, map(operator.mul, self.counts, self.size)))]
        tiles = wf.permute_dims(covered.reshape(self.split), self.order)
        return tiles.reshape(len(x) * math.prod(self.counts), -1)

    def matrix(self, weight: Expr) -> Any:
        return wf.permute_dims(weight, [0, *self.within]).reshape(len(weight), -1)

    def forward(self, x: Expr, weight: Expr) -> Any:
        y = wf.matmul(self.rows(x), self.matrix(weight).mT, precision=self.precision)
        return wf.moveaxis(y.reshape(len(x), *self.counts, len(weight)), -1, 1)

    def backward(self, cotangent: Expr, x: Expr, weight: Expr) -> tuple[Any, Any]:
        def unflattened(rows: Any, shape: Any, order: list[int]) -> Any:
            return wf.permute_dims(rows.reshape([shape[i] for i in order]), inverse_of(order))

        g = wf.moveaxis(cotangent, 1, -1).reshape(-1, len(weight))
        of_rows = wf.matmul(g, self.matrix(weight), precision=self.precision)
        of_matrix = wf.matmul(g.mT, self.rows(x), precision=self.precision)
        covered = [*x.shape[:2], *map(operator.mul, self.counts, self.size)]
        of_x = unflattened(of_rows, self.split, self.order).reshape(covered)
        rest = [(0, n - used) for n, used in zip(x.shape, covered, strict=True)]
        return wf.pad(of_x, rest), unflattened(of_matrix, weight.shape, [0, *self.within])


class Filter:
    """A convolution as a sum of shifted sequences."""

    def __init__(self, traced: Convolution, x: Expr) -> None:
        self.padding, self.dilation = traced.padding[0], traced.dilation[0]
        self.reach = (traced.size[0] - 1) * self.dilation

    def shifted(self, x: Expr, margin: int) -> list[Any]:
        padded = wf.pad(x, [(0, 0), (0, 0), (max(margin, 0),) * 2])
        first, count = max(-margin, 0), x.shape[2] + 2 * margin - self.reach
        starts = range(first, first + self.reach + 1, self.dilation)
        return [padded[..., start : start + count] for start in starts]

    def mixed(self, shifted: list[Any], weight: Expr) -> Any:
        return functools.reduce(operator.add, (x * weight[..., i] for i, x in enumerate(shifted)))

    def forward(self, x: Expr, weight: Expr) -> Any:
        return self.mixed(self.shifted(x, self.padding), weight)

    def backward(self, cotangent: Expr, x: Expr, weight: Expr) -> tuple[Any, Any]:
        shifted = self.shifted(cotangent, self.reach - self.padding)[::-1]
        sums = [wf.sum(g * x, (0, 2))[:, None] for g in shifted]
        return self.mixed(shifted, weight), wf.stack(sums, -1)


def method_for(node: Node, x: Expr) -> Patches | Filter:
    traced = Convolution.of(node)
    if not traced.is_ours:
        raise Error("cuDNN is faster")
    return Filter(traced, x) if traced.is_filter else Patches(traced, x)


@with_node("convolution.default")
def forward(node: Node, x: Expr, weight: Expr, *settings: Any) -> Any:
    return method_for(node, x).forward(x, weight)


@with_node("convolution_backward.default")
def backward(node: Node, cotangent: Expr, x: Expr, weight: Expr, *settings: Any) -> Any:
    return *method_for(node, x).backward(cotangent, x, weight), None
