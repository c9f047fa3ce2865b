"""Attention one step away from the usual: written out, with no softmax, with dropout, or wide."""

import math
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import warpfuse as wf
from backward_passes import check_close
from runner import roomy
from table import LEAST_OF_PEER, Cells, Row, Settings
from timing import Contender, race
from training import by_time
from workload import Array, Workload


def written_out(q: Any, k: Any, v: Any) -> Any:
    position = wf.arange(q.shape[2])
    scores = q @ k.mT / math.sqrt(q.shape[3])
    return wf.nn.softmax(wf.where(position[:, None] >= position, scores, -math.inf)) @ v


def latent(q: Any, cache: Any) -> Any:
    """The heads are the rows of one product."""
    scores = q[:, :, 0] @ cache[:, 0].mT / math.sqrt(q.shape[3])
    return (scores.softmax(-1) @ cache[:, 0, :, :512])[:, :, None]


@roomy()
def check(workload: Workload, inputs: list[Any], result: Any) -> None:
    right = workload.theirs(*(x.float() for x in inputs))
    check_close("the result", *(x.reshape(-1, x.shape[-1]) for x in (result, right)))


def forward(workload: Workload, target: float, beside: Any, settings: Settings) -> Cells:
    inputs = workload.inputs(settings)
    contenders = workload.contenders(inputs, settings)
    check(workload, inputs, contenders["warpfuse"]())
    if beside:
        contenders = {"warpfuse": contenders["warpfuse"], "`attention`": partial(beside, *inputs)}
    return by_time(race(contenders, settings.timer), target)


def with_dropout(settings: Settings) -> Cells:
    *inputs, cotangent = (Array([16, 12, 1024, 64]).make(settings) for _ in range(4))
    q, k, v = (x.requires_grad_() for x in inputs)
    ours = wf.jit(lambda q, k, v: wf.attention(q, k, v, dropout=0.1))
    # Each result for values of 1 is a sum of weights that were kept, over 0.9.
    mean = ours(q * 0, k, torch.ones_like(v)).float().mean().item()
    if abs(mean - 1) > 0.05:
        raise ValueError(f"the weights add up to {mean}")

    def both_passes(attend: Any) -> Contender:
        return lambda: torch.autograd.grad(attend(q, k, v), (q, k, v), cotangent)

    contenders = {"warpfuse": both_passes(ours)}
    if "eager" in settings.peers:
        contenders["eager"] = both_passes(partial(sdpa, dropout_p=0.1))
    return by_time(race(contenders, settings.timer), 1)


def row(workload: Workload, target: float, beside: Any = None) -> Row:
    return Row(workload.name, partial(forward, workload, target, beside), workload)


QKV = [Array([2, 16, 4096, 128])] * 3
ROWS = [
    row(
        Workload("causal, written out", written_out, partial(sdpa, is_causal=True), QKV),
        LEAST_OF_PEER,
        wf.jit(lambda q, k, v: wf.attention(q, k, v, wf.masks.causal())),
    ),
    row(
        Workload(
            "`sigmoid(q @ k.mT * c - 8) @ v`",
            lambda q, k, v: wf.nn.sigmoid(q @ k.mT * 0.09 - 8) @ v,
            lambda q, k, v: torch.sigmoid(q @ k.mT * 0.09 - 8) @ v,
            QKV,
        ),
        2.3,
    ),
    row(
        Workload(
            "`relu(x @ a.mT) @ b.mT`, 128 to 512 to 128",
            lambda x, a, b: wf.nn.relu(x @ a.mT) @ b.mT,
            lambda x, a, b: torch.relu(x @ a.mT) @ b.mT,
            [Array([2**21, 128]), Array([512, 128]), Array([128, 512])],
        ),
        2.3,
    ),
    Row("dropout 0.1, both passes, 16×12×1024×64", with_dropout),
    row(
        Workload(
            "latent decode of 4,096 keys",
            lambda q, cache: wf.attention(q, cache, cache[..., :512]),
            latent,
            [Array([64, 128, 1, 576]), Array([64, 1, 4096, 576])],
        ),
        1.6,
    ),
    *(
        row(Workload("unmasked", wf.attention, sdpa, [Array(shape)] * 3), 1)
        for shape in ([8, 4, 4096, 512], [16, 2, 512, 1024])
    ),
    row(
        Workload("unmasked", wf.attention, sdpa, [Array([4, 8, 4096, 64], torch.float32)] * 3), 1.5
    ),
]
