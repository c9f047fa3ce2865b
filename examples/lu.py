"""Solves a dense float64 system by blocked LU with partial pivoting, and checks it as HPL does.

    python examples/lu.py [--size 24576] [--block 8192] [--bits 53]

Most of the work is in the updates of the trailing matrix, which are Warpfuse's products. On Hopper,
large ones run on the int8 tensor cores. PyTorch factors the panels and solves with triangles.
"""

import argparse
from typing import Any

import torch
from torch.linalg import lu_factor, solve_triangular

import warpfuse as wf

HPL_LIMIT = 16


@wf.jit
def updated(trailing: Any, lower: Any, upper: Any, bits: int | None) -> Any:
    return trailing - wf.matmul(lower, upper, precision=bits)


def permutation(pivots: torch.Tensor, rows: int) -> list[int]:
    """LAPACK's swaps, which count from 1, as the order in which they leave the rows."""
    order = list(range(rows))
    for row, other in enumerate(pivots.tolist()):
        order[row], order[other - 1] = order[other - 1], order[row]
    return order


def solve(a: torch.Tensor, b: torch.Tensor, block: int, bits: int | None = None) -> torch.Tensor:
    """With `b` as one more column, elimination also solves with the lower triangle."""
    n = len(a)
    work = torch.cat([a, b[:, None]], 1)
    for first in range(0, n, block):
        end = min(first + block, n)
        panel, pivots = lu_factor(work[first:, first:end])
        work[first:, first:end] = panel
        right = work[first:, end:]
        right[:] = right[permutation(pivots, n - first)]
        corner, lower = panel.split([end - first, n - end])
        upper, trailing = right.split([end - first, n - end])
        upper[:] = solve_triangular(corner, upper, upper=False, unitriangular=True)
        updated(trailing, lower, upper, bits, out=trailing)
    x: torch.Tensor = solve_triangular(work[:, :n], work[:, n:], upper=True)
    return x[:, 0]


def hpl_residual(a: torch.Tensor, x: torch.Tensor, b: torch.Tensor) -> float:
    scale = a.abs().sum(1).max() * x.abs().max() + b.abs().max()
    return float((a @ x - b).abs().max() / (2**-53 * scale * len(a)))


def random_system(size: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    both = torch.rand(size + 1, size, dtype=torch.float64, device=device) - 0.5
    return both[:size], both[size]


def main() -> int:
    device, size = ("cuda", 24576) if torch.cuda.is_available() else ("cpu", 1536)
    parser = argparse.ArgumentParser(description="Solves a random dense system by blocked LU.")
    parser.add_argument("--size", type=int, default=size)
    parser.add_argument("--block", type=int, default=size // 3)
    parser.add_argument(
        "--bits", type=int, choices=range(1, 54), metavar="1..53", help="of mantissa in the updates"
    )
    arguments = parser.parse_args()
    if min(arguments.size, arguments.block) < 1:
        parser.error("--size and --block must be positive")

    a, b = random_system(arguments.size, device)
    residual = hpl_residual(a, solve(a, b, arguments.block, arguments.bits), b)
    passed = residual < HPL_LIMIT
    print(f"scaled residual {residual:.3g}, limit {HPL_LIMIT}: {'passed' if passed else 'FAILED'}")
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
