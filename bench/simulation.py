"""Stencils, alone and in time loops, beside a copy and inductor."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.nn import functional

import warpfuse as wf
from lattices import lattice_step, star
from table import LEAST_OF_PEER, Cells, Row, Settings, verdict
from timing import Contender, race
from workload import PEERS, Array, Formula, Workload

TORCH_MODES = {"constant": "constant", "wrap": "circular", "reflect": "reflect"}


@dataclass(frozen=True)
class Simulation:
    step: Workload
    count: int = 1
    of_copy: float | None = None
    of_peer: float | None = None

    @property
    def has_peer(self) -> bool:
        return self.of_copy is not None or self.of_peer is not None

    def ours(self, state: Any, *others: Any) -> Any:
        return wf.iterate(lambda u: self.step.ours(u, *others), state, self.count)

    def repeated(self, step: Formula, state: Any, *others: Any) -> Any:
        for _ in range(self.count):
            state = step(state, *others)
        return state

    def measure(self, settings: Settings) -> Cells:
        inputs = self.step.inputs(settings)
        inputs[0] = 1 + inputs[0] / 8  # a density is positive
        ours = wf.jit(self.ours if self.count > 1 else self.step.ours)
        reference = partial(self.repeated, self.step.theirs)
        Workload("", ours, reference, []).check(inputs, ours(*inputs))
        steps = ours.explain(*inputs).steps

        moved = inputs[0].nbytes + sum(x.nbytes for x in inputs)
        source = torch.randn(moved // 8, device=settings.device)
        contenders: dict[str, Contender] = {
            "ours": partial(ours, *inputs),
            "copy": partial(torch.empty_like(source).copy_, source),
        }
        if self.has_peer and "inductor" in settings.peers:
            theirs = PEERS["inductor"](self.step.theirs)
            contenders["peer"] = partial(self.repeated, theirs, *inputs)
        seconds = race(contenders, settings.timer)

        of_copy = self.count * seconds["copy"] / seconds["ours"]
        cells = {"µs": f"{seconds['ours'] * 1e6:.0f}", "Of copy": f"{of_copy:.3f}"}
        holds = of_copy >= (self.of_copy or 0)
        if "peer" in seconds:
            of_peer = seconds["peer"] / seconds["ours"]
            cells["× peer"] = f"{of_peer:.3f}"
            holds &= of_peer >= (self.of_peer or LEAST_OF_PEER)
        if self.of_copy:
            cells |= {"Target": f"{self.of_copy:.2f} of copy", "Holds": verdict(holds)}
        elif "peer" in seconds:
            cells |= {"Target": f"{self.of_peer:.2f} × peer", "Holds": verdict(holds)}
        return cells | {"Kernels": str(sum(step.runs for step in steps))}

    def row(self) -> Row:
        return Row(
            self.step.name + (f", {self.count} steps" if self.count > 1 else ""),
            self.measure,
            self.step,
        )


def heat(mode: Literal["constant", "wrap", "reflect"], *shape: int, reach: int = 1) -> Workload:
    def theirs(u: Any) -> Any:
        return star(functional.pad(u[None], [reach] * 2 * u.ndim, TORCH_MODES[mode])[0], reach)

    return Workload(
        f"{2 * reach * len(shape) + 1}-point heat, `pad` {mode}",
        lambda u: star(wf.pad(u, reach, mode=mode), reach),
        theirs,
        [Array(shape, torch.float32)],
    )


def fixed_heat(*shape: int) -> Workload:
    def step(u: Any) -> Any:
        following = 1 * u
        following[1:-1, 1:-1, 1:-1] = star(u)
        return following

    def ours(u: Any) -> Any:
        return u.at[1:-1, 1:-1, 1:-1].set(star(u))

    return Workload("7-point heat, fixed edges", ours, step, [Array(shape, torch.float32)])


def lattice(*shape: int) -> Workload:
    def step(xp: Any, f: Any, material: Any) -> Any:
        return lattice_step(xp, f, material == 0)

    arrays = [Array([19, *shape], torch.float32, keeps_first=True), Array(shape, torch.uint8, 10)]
    return Workload("D3Q19 with bounce-back", partial(step, wf), partial(step, torch), arrays)


def seismic_misfit(speed: Any, wavelet: Any, source: Any) -> Any:
    def step(state: Any, force: Any) -> Any:
        before, u = state
        near = sum(wf.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        after = 2 * u - before + speed * (near - 4 * u) + force * source
        return (u, after), after[0, wf.arange(64) * len(u) // 64]

    still = wf.zeros_like(speed)
    return wf.sum(wf.scan(step, (still, still), wavelet)[1] ** 2)


def wave_gradient(settings: Settings) -> Cells:
    """Beside its own forward pass. No peer can keep so many steps."""
    side, count = (32, 40) if settings.tiny else (1024, 10_000)
    speed = 0.2 + torch.rand(side, side, device=settings.device) / 100
    source = torch.zeros_like(speed)
    source[side // 4, side // 2] = 1
    inputs = speed, torch.randn(count, device=settings.device), source
    forward, both = wf.jit(seismic_misfit), wf.jit(wf.value_and_grad(seismic_misfit))
    torch.testing.assert_close(both(*inputs)[0], forward(*inputs), rtol=1e-3, atol=0)
    contenders = {"forward": partial(forward, *inputs), "both": partial(both, *inputs)}
    seconds = race(contenders, settings.timer)
    ratio, report = seconds["both"] / seconds["forward"], both.explain(*inputs)
    return {
        "µs": f"{seconds['both'] * 1e6:.0f}",
        "Unit": "× forward",
        "Warpfuse": f"{ratio:.2f}, in {report.workspace_bytes / 1e9:.2f} GB",
        "Target": "5, in 2 GB",
        "Holds": verdict(ratio <= 5 and report.workspace_bytes < 2e9),
    }


WAVE_GRADIENT = Row("the gradient of 10,000 wave steps, float32, 1024×1024", wave_gradient)
CUBE = (512, 512, 512)
ROWS = [
    each.row()
    for each in [
        Simulation(fixed_heat(*CUBE), of_copy=0.9),
        Simulation(heat("constant", *CUBE), of_copy=0.9),
        Simulation(fixed_heat(*CUBE), 24, of_peer=1.8),
        Simulation(heat("constant", *CUBE), 24, of_peer=1.8),
        Simulation(lattice(256, 256, 256), of_copy=0.85),
        Simulation(heat("wrap", *CUBE), 24),
        Simulation(heat("reflect", *CUBE), 24),
        Simulation(heat("reflect", 511, 513, 511)),
        Simulation(heat("constant", *CUBE, reach=4)),
        Simulation(heat("wrap", 8192, 16384)),
        Simulation(heat("wrap", 8192, 16384), 21),
        Simulation(heat("wrap", 2**27)),
    ]
]
