"""The error of a matrix product, against exact sums."""

import itertools
import math

import torch


def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two parts of 26 bits each, whose products float64 holds exactly (Veltkamp's split)."""
    large = x * (2**27 + 1)
    high = large - (large - x)
    return high, x - high


def errors(a: torch.Tensor, b: torch.Tensor, result: torch.Tensor, side: int = 8) -> torch.Tensor:
    """Of side × side elements of `a @ b`, each over the sum of its terms' magnitudes."""
    found = []
    for down, across in itertools.product(range(side), repeat=2):
        i, j = down * 37 % a.shape[0], across * 101 % b.shape[1]
        row, column = a[i].double().cpu(), b[:, j].double().cpu()
        terms = torch.cat([x * y for x in halves(row) for y in halves(column)]).tolist()
        error = math.fsum([*terms, -result[i, j].item()])
        found.append(abs(error) / (row * column).abs().sum().item())
    return torch.tensor(found, dtype=torch.float64)
