"""One formula, in Warpfuse and in PyTorch, with its inputs and the check of its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

import warpfuse as wf
from kernel_libraries import that_work
from runner import roomy
from table import Settings
from timing import Contender

Formula = Callable[..., Any]

PEERS: dict[str, Callable[[Formula], Formula]] = {
    "eager": lambda formula: formula,
    "inductor": lambda formula: torch.compile(formula, dynamic=False, fullgraph=True),
}


@dataclass(frozen=True)
class Array:
    """Standard normal values, or indices into an axis of length `below`."""

    shape: Sequence[int]
    dtype: torch.dtype = torch.bfloat16
    below: int | None = None
    keeps_first: bool = False  # a tiny one has the whole first axis

    def make(self, settings: Settings) -> torch.Tensor:
        def length(n: int) -> int:
            return min(n, 8 + n % 5) if settings.tiny else n

        shape = [length(n) for n in self.shape]
        if self.keeps_first:
            shape[0] = self.shape[0]
        if self.below is None:
            return torch.randn(shape, dtype=self.dtype, device=settings.device)
        return torch.randint(length(self.below), shape, dtype=self.dtype, device=settings.device)


@dataclass(frozen=True)
class Workload:
    label: str
    ours: Formula
    theirs: Formula
    arrays: Sequence[Array]
    by_library: Mapping[str, Formula] = field(default_factory=dict, kw_only=True)

    @property
    def shape(self) -> Sequence[int]:
        return self.arrays[0].shape

    @property
    def name(self) -> str:
        first = self.arrays[0]
        dtype = "" if first.dtype == torch.bfloat16 else f", {first.dtype}".replace("torch.", "")
        return f"{self.label}{dtype}, {'×'.join(map(str, self.shape))}"

    def inputs(self, settings: Settings) -> list[torch.Tensor]:
        torch.manual_seed(0)
        return [array.make(settings) for array in self.arrays]

    def contenders(self, inputs: list[torch.Tensor], settings: Settings) -> dict[str, Contender]:
        functions = {name: PEERS[name](self.theirs) for name in settings.peers}
        functions |= {name: f for name, f in self.by_library.items() if name in settings.libraries}
        functions = {"warpfuse": wf.jit(self.ours), **functions}
        return that_work({name: partial(function, *inputs) for name, function in functions.items()})

    @roomy()
    def check(self, inputs: list[torch.Tensor], result: Any) -> None:
        """Compares every element with PyTorch's formula in float64."""
        wf.synchronize()
        expected = self.theirs(*(x.double() if x.is_floating_point() else x for x in inputs))
        for ours, right in zip(as_tuple(result), as_tuple(expected), strict=True):
            if ours.shape != right.shape or not ours.is_contiguous():
                raise ValueError(f"got {ours.shape}, strides {ours.stride()}, for {right.shape}")
            # Two units in the last place, and one of a typical element for those near zero.
            unit = max(torch.finfo(ours.dtype).eps, 1e-5) if ours.is_floating_point() else 0
            right = right.double()
            typical = right.norm() / right.numel() ** 0.5
            wrong = ~torch.isclose(ours.double(), right, rtol=2 * unit, atol=unit * typical.item())
            if wrong.any():
                first = wrong.flatten().byte().argmax().item()
                raise ValueError(
                    f"{wrong.sum()} of {wrong.numel()} elements are wrong; number {first} is "
                    f"{ours.flatten()[first].item()}, not {right.flatten()[first].item()}"
                )


def as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)
