"""Stencils that are the same array math in Warpfuse, NumPy and PyTorch."""

import itertools
from typing import Any

# D3Q19: rest, and the moves to a face or an edge. A velocity's opposite is as far from the end.
VELOCITIES = [c for c in itertools.product((-1, 0, 1), repeat=3) if sum(map(abs, c)) < 3]


def star(u: Any, reach: int = 1) -> Any:
    """A step of the heat equation, at the points that have all their neighbours."""

    def moved(axis: int, by: int) -> Any:
        starts = [reach + by * (each == axis) for each in range(u.ndim)]
        return u[tuple(slice(s, s + n - 2 * reach) for s, n in zip(starts, u.shape, strict=True))]

    first, *others = (moved(a, by) for a in range(u.ndim) for by in range(-reach, reach + 1) if by)
    centre, count = moved(0, 0), 1 + len(others)
    return centre + 0.6 / count * (sum(others, first) - count * centre)


def signed_sum(signs: Any, terms: Any) -> Any:
    chosen = [term if sign > 0 else -term for sign, term in zip(signs, terms, strict=True) if sign]
    return sum(chosen[1:], chosen[0]) if chosen else 0.0


def lattice_step(xp: Any, f: Any, solid: Any, rate: float = 1.2) -> Any:
    """Streams and then collides (BGK). A solid cell sends back what comes to it."""
    came = [xp.roll(f[q], c, (0, 1, 2)) for q, c in enumerate(VELOCITIES)]
    density = sum(came[1:], came[0])
    u = [signed_sum(signs, came) / density for signs in zip(*VELOCITIES, strict=True)]
    at_rest = 1 - 1.5 * (u[0] * u[0] + u[1] * u[1] + u[2] * u[2])
    leaving = []
    for q, c in enumerate(VELOCITIES):
        along, weight = signed_sum(c, u), (1 / 3, 1 / 18, 1 / 36)[sum(map(abs, c))]
        settled = weight * density * (at_rest + along * (3 + 4.5 * along))
        leaving.append(xp.where(solid, came[-1 - q], came[q] + rate * (settled - came[q])))
    return xp.stack(leaving)
