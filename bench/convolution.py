"""Dense convolutional layers in bfloat16, beside cuDNN."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.nn import functional

import warpfuse as wf
from backward_passes import check_close
from table import Cells, Row, Settings, verdict
from timing import race
from workload import Array

Work = Literal["", "input gradient", "weight gradient", "with bias and SiLU"]
PASSES: tuple[Work, ...] = ("", "input gradient", "weight gradient")


@dataclass(frozen=True)
class Layer:
    """Square images and kernels, with as many channels out as in."""

    images: int
    channels: int
    side: int
    taps: int
    channels_last: bool
    work: Work = ""
    target: float | None = None

    @property
    def name(self) -> str:
        kind = f"{self.taps}×{self.taps} {self.work}".strip()
        shape = f"{self.images}×{self.channels}×{self.side}×{self.side}"
        return f"conv2d {kind}, {shape}, channels {'last' if self.channels_last else 'first'}"

    def inputs(self, settings: Settings) -> list[torch.Tensor]:
        """The input, the weight, and a bias or a cotangent, in the layer's memory format."""
        torch.manual_seed(0)
        image = Array([self.images, self.channels, self.side, self.side])
        weight = Array([self.channels, self.channels, self.taps, self.taps])
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        x, w, g = (
            a.make(settings).contiguous(memory_format=layout) for a in (image, weight, image)
        )
        return [x, w, g if "gradient" in self.work else Array([self.channels]).make(settings)]

    def ours(self, x: Any, weight: Any, other: Any) -> Any:
        """It takes and gives PyTorch's shapes."""
        conv = partial(wf.nn.conv2d, padding=self.taps // 2)
        if "gradient" in self.work:
            return wf.vjp(conv, x, weight)[1](other)[self.work == "weight gradient"]
        return wf.nn.silu(conv(x, weight, other)) if self.work else conv(x, weight)

    def theirs(self, x: torch.Tensor, weight: torch.Tensor, other: torch.Tensor) -> Any:
        padding = [self.taps // 2] * 2
        if "gradient" in self.work:
            wanted = [self.work == "input gradient", self.work == "weight gradient", False]
            return torch.ops.aten.convolution_backward(
                other, x, weight, None, [1, 1], padding, [1, 1], False, [0, 0], 1, wanted
            )[wanted.index(True)]
        conv = partial(functional.conv2d, x, weight, padding=padding)
        return functional.silu(conv(other)) if self.work else conv()


def measure(layer: Layer, settings: Settings) -> Cells:
    inputs = layer.inputs(settings)
    expected = layer.theirs(*(x.double() for x in inputs))
    out = torch.empty_like(inputs[layer.work == "weight gradient"])
    jitted = wf.jit(layer.ours)
    contenders: dict[str, Callable[[], Any]] = {"ours": partial(jitted, *inputs, out=out)}
    contenders["ours"]()
    check_close("the result", out, expected)

    peer = "inductor" if layer.work == "with bias and SiLU" else "cuDNN"
    if out.is_cuda and settings.peers:
        theirs = torch.compile(layer.theirs) if peer == "inductor" else layer.theirs
        contenders[peer] = partial(theirs, *inputs)
    seconds = race(contenders, settings.timer)
    flops = 2 * inputs[0].numel() * inputs[1][0].numel()
    report = jitted.explain(*inputs, out=out, target=None if out.is_cuda else "h100")
    rates = ", ".join(f"{name} {flops / time / 1e12:.3g}" for name, time in seconds.items())
    cells = {"µs": f"{seconds['ours'] * 1e6:.0f}"}
    if peer in seconds:
        of_peer = seconds[peer] / seconds["ours"]
        cells["× peer"] = f"{of_peer:.3f}"
        if layer.target is not None:
            cells |= {"Target": f"{layer.target:.2f}", "Holds": verdict(of_peer >= layer.target)}
    workspace = report.workspace_bytes / 2**20
    return cells | {"Detail": f"TFLOP/s: {rates}; {workspace:.0f} MiB of workspace"}


DENSE = [(256, 128, 28), (64, 512, 14)]
LAYERS = [
    *(Layer(*shape, 3, True, work, target=0.9) for shape in DENSE for work in PASSES),
    *(Layer(*shape, 3, False, "with bias and SiLU", target=1.3) for shape in DENSE),
]
ROWS = [Row(layer.name, partial(measure, layer)) for layer in LAYERS]
