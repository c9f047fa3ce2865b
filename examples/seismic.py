"""Recovers the speed of sound in a square of rock from seismograms: full-waveform inversion.

    python examples/seismic.py [--cells 256] [--steps 5000] [--rounds 40]

Four sources fire, one on each side, and receivers all round record the waves. The gradient of the
misfit goes back through every time step, and keeps only a few hundred of them at once.
"""

import argparse
from typing import Any

import torch

import warpfuse as wf

# The square has side 1, and its rock a speed of 1 but for one fast lens.
DURATION, FREQUENCY, RIM = 1.4, 4.0, 0.15


def grid(cells: int) -> tuple[Any, Any]:
    along = (wf.arange(cells) + 0.5) / cells
    return along[:, None], along[None, :]


def bump(cells: int, x: Any, y: Any, width: float) -> Any:
    rows, columns = grid(cells)
    return wf.exp(-((rows - x) ** 2 + (columns - y) ** 2) / (2 * width**2))


def neighbours(u: Any) -> Any:
    return sum(wf.roll(u, shift, axis) for shift in (1, -1) for axis in (-2, -1))


@wf.jit
def seismograms(speed: Any, steps: int) -> Any:
    """[steps, sources, receivers]"""
    cells, dt = speed.shape[0], DURATION / steps
    places = (RIM, 0.5), (1 - RIM, 0.5), (0.5, RIM), (0.5, 1 - RIM)
    sources = wf.stack([bump(cells, x, y, 0.02) for x, y in places])
    phase = (wf.pi * (FREQUENCY * dt * wf.arange(steps) - 1)) ** 2
    ricker = 1000 * (1 - 2 * phase) * wf.exp(-phase)
    # The rim soaks up what would come round again.
    rows, columns = grid(cells)
    depth = wf.maximum(wf.maximum(abs(rows - 0.5), abs(columns - 0.5)) - (0.5 - RIM), 0) / RIM
    kept, stiffness = wf.exp(-60 * dt * depth**2), (speed * cells) ** 2
    near, far = round(RIM * cells), cells - 1 - round(RIM * cells)

    def step(state: Any, force: Any) -> Any:
        u, rate = state
        rate = kept * rate + dt * (stiffness * (neighbours(u) - 4 * u) + force * sources)
        u = u + dt * rate
        sides = [u[:, at, near:far] for at in (near, far)] + [u[:, near:far, near]]
        return (u, rate), wf.concat([*sides, u[:, near:far, far]], axis=1)

    still = wf.zeros(sources.shape, dtype=speed.dtype)
    return wf.scan(step, (still, still), ricker)[1]


@wf.jit
def improved(speed: Any, momentum: Any, observed: Any) -> Any:
    """One step of descent with momentum, along a smoothed gradient of fixed length."""

    def misfit(speed: Any) -> Any:
        error = seismograms(speed, observed.shape[0]) - observed
        return wf.sum(error**2) / wf.sum(observed**2)

    value, slope = wf.value_and_grad(misfit)(speed)
    slope = wf.iterate(lambda s: (4 * s + neighbours(s)) / 8, slope, speed.size // 200)
    momentum = 0.6 * momentum + slope / wf.max(abs(slope))
    return value, speed - 0.03 * wf.sqrt(value) * momentum, momentum


@wf.jit
def with_lens(speed: Any) -> Any:
    return speed + 0.08 * bump(speed.shape[0], 0.45, 0.55, 0.1)


def invert(cells: int, steps: int, rounds: int, device: str) -> float:
    """The share of the first guess's error that is left."""
    speed = torch.ones(cells, cells, device=device)
    truth, momentum = with_lens(speed), torch.zeros_like(speed)
    observed = seismograms(truth, steps)
    for number in range(rounds):
        misfit, speed, momentum = improved(speed, momentum, observed)
        print(f"round {number}: misfit {misfit:.2e}")
    return float((speed - truth).norm() / (1 - truth).norm())


def main() -> int:
    device, cells, steps = ("cuda", 256, 5000) if torch.cuda.is_available() else ("cpu", 40, 200)
    parser = argparse.ArgumentParser(description="Recovers a velocity model from seismograms.")
    parser.add_argument("--cells", type=int, default=cells, help="along each side")
    parser.add_argument("--steps", type=int, default=steps, help="of time in each simulation")
    parser.add_argument("--rounds", type=int, default=40, help="of descent")
    arguments = parser.parse_args()
    if arguments.cells < 24 or arguments.steps < 3 * arguments.cells:
        parser.error("the waves need at least 24 cells, and 3 steps for each cell to be stable")

    left = invert(arguments.cells, arguments.steps, arguments.rounds, device)
    print(f"on {device}, {left:.0%} of the first guess's error is left")
    return int(not left < 0.5)


if __name__ == "__main__":
    raise SystemExit(main())
