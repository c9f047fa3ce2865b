"""Typical convolutional layers in bfloat16, beside cuDNN. They have no target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import warpfuse as wf
from backward_passes import check_close
from table import Cells, Row, Settings
from timing import race
from workload import Array

conv2d = wf.jit(wf.nn.conv2d)


@dataclass(frozen=True)
class Layer:
    """Square images and kernels, with no bias, and as many channels out as in."""

    images: int
    channels: int
    side: int
    taps: int
    channels_last: bool
    depthwise: bool = False
    backward: bool = False

    @property
    def name(self) -> str:
        kind = (
            f"{self.taps}×{self.taps}{' depthwise' * self.depthwise}{' backward' * self.backward}"
        )
        shape = f"{self.images}×{self.channels}×{self.side}×{self.side}"
        return f"conv2d {kind}, {shape}, channels {'last' if self.channels_last else 'first'}"

    def inputs(self, settings: Settings) -> list[torch.Tensor]:
        """The input, the weight and a cotangent: PyTorch's shapes, in the layer's memory format."""
        torch.manual_seed(0)
        image = Array([self.images, self.channels, self.side, self.side])
        weight = Array([self.channels, 1 if self.depthwise else self.channels, *[self.taps] * 2])
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return [x.make(settings).contiguous(memory_format=layout) for x in (image, weight, image)]


def measure(layer: Layer, settings: Settings) -> Cells:
    x, weight, cotangent = layer.inputs(settings)
    theirs = partial(
        functional.conv2d, padding=layer.taps // 2, groups=len(weight) // weight.shape[1]
    )
    options = {**theirs.keywords, "channels_last": layer.channels_last}
    axis = -1 if layer.channels_last else 1

    def contender(
        forward: Callable[[], Any], operands: list[torch.Tensor], flow: torch.Tensor
    ) -> Callable[[], Any]:
        if not layer.backward:
            return lambda: (forward(),)
        return partial(torch.autograd.grad, forward(), operands, flow, retain_graph=True)

    own, peers, wide = (
        [each.detach().requires_grad_(layer.backward) for each in operands]
        for operands in ((x.movedim(1, axis), weight), (x, weight), (x.double(), weight.double()))
    )
    ours = contender(partial(conv2d, *own, **options), own, cotangent.movedim(1, axis))
    peer = contender(partial(theirs, *peers), peers, cotangent)
    images, *rest = ours()
    expected = contender(partial(theirs, *wide), wide, cotangent.double())()
    for i, pair in enumerate(zip([images.movedim(axis, 1), *rest], expected, strict=True)):
        check_close(f"result {i}", *pair)

    contenders = {"ours": ours, "cuDNN": peer} if x.is_cuda and settings.peers else {"ours": ours}
    seconds = race(contenders, settings.timer)
    flops = 2 * x.numel() * weight[0].numel() * (2 if layer.backward else 1)
    report = conv2d.explain(*own, **options, target=None if x.is_cuda else "h100")
    workspace = (report.backward or report).workspace_bytes
    rates = ", ".join(f"{name} {flops / time / 1e12:.3g}" for name, time in seconds.items())
    cells = {"µs": f"{seconds['ours'] * 1e6:.0f}"}
    if "cuDNN" in seconds:
        cells["× peer"] = f"{seconds['cuDNN'] / seconds['ours']:.3f}"
    return cells | {"Detail": f"TFLOP/s: {rates}; {workspace / 2**20:.0f} MiB of workspace"}


LAYERS = [
    Layer(32, 256, 28, 3, channels_last=False),
    Layer(64, 512, 14, 3, channels_last=True),
    Layer(64, 512, 14, 3, channels_last=True, backward=True),
    Layer(64, 256, 28, 3, channels_last=True, depthwise=True),
]
ROWS = [Row(layer.name, partial(measure, layer)) for layer in LAYERS]
