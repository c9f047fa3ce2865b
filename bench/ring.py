"""Ring attention's kernels, one rank after another on one GPU, beside the single kernel."""

from functools import partial
from statistics import mean, median
from typing import Any

import torch

import warpfuse as wf
from table import Cells, Row, Settings, verdict
from timing import ROUNDS, quiet

MOST_WORK, MOST_IMBALANCE = 1.15, 1.10


def kernel_seconds(function: wf.Jitted, arrays: list[torch.Tensor]) -> float:
    report = (function.profile if arrays[0].is_cuda else function.explain)(*arrays)
    return sum(step.seconds for step in report.steps if step.bound != "link")


def measure(ranks: int, tokens: int, has_target: bool, settings: Settings) -> Cells:
    def ring(group: wf.dist.Group, q: Any, k: Any, v: Any) -> Any:
        return wf.dist.ring_attention(q, k, v, group, wf.masks.causal())

    torch.manual_seed(0)
    shape = (3, 1, 16, 16 * ranks if settings.tiny else tokens, 128)
    whole = list(torch.randn(shape, dtype=torch.bfloat16, device=settings.device))
    jobs = [(wf.jit(lambda q, k, v: wf.attention(q, k, v, wf.masks.causal())), whole)]
    for rank in range(ranks):
        group = wf.dist.Group.spec(rank, ranks)
        jobs.append((wf.jit(partial(ring, group)), [wf.dist.shard(x, group, 2) for x in whole]))
    for job in jobs:
        kernel_seconds(*job)  # which compiles
    with quiet():
        rounds = [[kernel_seconds(*job) for job in jobs] for _ in range(ROUNDS)]
    single, *each = map(median, zip(*rounds, strict=True))

    work, imbalance = sum(each) / single, max(each) / mean(each)
    cells = {
        "Single kernel, µs": f"{single * 1e6:.0f}",
        "All ranks, µs": f"{sum(each) * 1e6:.0f}",
        "Over single": f"{work:.3f}",
        "Busiest over mean": f"{imbalance:.3f}",
    }
    if has_target:
        cells["Target"] = f"{MOST_WORK:.2f} and {MOST_IMBALANCE:.2f}"
        cells["Holds"] = verdict(work <= MOST_WORK and imbalance <= MOST_IMBALANCE)
    return cells


def row(ranks: int, tokens: int, has_target: bool = False) -> Row:
    return Row(
        f"causal ring of {ranks}, 1×16×{tokens}×128",
        partial(measure, ranks, tokens, has_target),
    )


ROWS = [row(4, 65536, has_target=True), row(8, 65536)]
