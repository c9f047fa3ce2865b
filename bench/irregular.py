"""Running sums, sorting and packing, beside PyTorch's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import warpfuse as wf
from table import LEAST_OF_PEER, Cells, Row, Settings, verdict
from timing import race
from workload import Array, Formula


@dataclass(frozen=True)
class Operation:
    name: str
    ours: Formula
    theirs: Formula
    is_right: Callable[[torch.Tensor, Any], bool]  # given the input and our result
    note: str = ""


def sums_are_right(x: torch.Tensor, found: torch.Tensor) -> bool:
    exact = x.cumsum(-1, dtype=torch.float64)
    return bool((found - exact).abs_().max() <= 1e-4 * exact.abs().max())


def starts_the_sort(x: torch.Tensor, found: Any) -> bool:
    expected = x.sort(descending=True, stable=True)
    pairs = zip(found, expected, strict=True)
    return all(torch.equal(ours, theirs[..., : ours.shape[-1]]) for ours, theirs in pairs)


def is_packed(x: torch.Tensor, found: Any) -> bool:
    values, count = found
    return torch.equal(values[:count], x[x > 0]) and not values[count:].any()


CUMULATIVE_SUM = Operation(
    "cumulative sum", lambda x: wf.cumulative_sum(x, -1), lambda x: x.cumsum(-1), sums_are_right
)
SORT = Operation(
    "sort with indices",
    lambda x: (wf.sort(x, descending=True), wf.argsort(x, descending=True)),
    lambda x: x.sort(descending=True, stable=True),
    starts_the_sort,
)
COMPRESS = Operation(
    "compress", lambda x: wf.compress(x > 0, x), lambda x: x[x > 0], is_packed, "; the peer waits"
)


def top(k: int) -> Operation:
    return Operation(
        f"top {k}",
        lambda x: wf.top_k(x, min(k, x.shape[-1])),  # tiny rows are shorter
        lambda x: x.topk(min(k, x.shape[-1])),
        starts_the_sort,
    )


def measure(
    operation: Operation, shape: list[int], target: float | None, settings: Settings
) -> Cells:
    torch.manual_seed(0)
    x = Array(shape, torch.float32).make(settings)
    ours = wf.jit(operation.ours)
    if not operation.is_right(x, ours(x)):
        raise ValueError("the result is wrong")
    contenders = {"ours": partial(ours, x)}
    if settings.peers:
        contenders["peer"] = partial(operation.theirs, x)
    seconds = race(contenders, settings.timer)
    cells = {"µs": f"{seconds['ours'] * 1e6:.0f}", "× peer": "", "Target": "", "Holds": ""}
    if "peer" in seconds:
        of_peer = seconds["peer"] / seconds["ours"]
        cells["× peer"] = f"{of_peer:.3f}"
        if target is not None:
            cells |= {"Target": f"{target:.2f}", "Holds": verdict(of_peer >= target)}
    rate = x.numel() / seconds["ours"] / 1e9
    return cells | {"Detail": f"{rate:.1f} G elements/s{operation.note}"}


def row(operation: Operation, *shape: int, target: float | None = None) -> Row:
    name = f"{operation.name}, float32, {'×'.join(map(str, shape))}"
    job = partial(measure, operation, list(shape), target)
    return Row(name, job)


ROWS = [
    row(CUMULATIVE_SUM, 2**28, target=LEAST_OF_PEER),
    row(CUMULATIVE_SUM, 64, 128256),
    row(CUMULATIVE_SUM, 65536, 128),
    row(SORT, 2**24),
    row(SORT, 64, 128256),
    row(SORT, 4096, 2048),
    row(SORT, 65536, 128),
    row(top(50), 64, 128256),
    row(top(8), 65536, 128),
    row(COMPRESS, 2**26),
]
