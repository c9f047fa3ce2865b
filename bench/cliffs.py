"""Plain jobs with an unlucky shape or spelling, on which a compiler is apt to be slow."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

import formulas as f
import precision
import products
import warpfuse as wf
from lattices import star
from table import LEAST_OF_PEER, Cells, Row, Settings, verdict
from timing import host_time, race
from training import against_copy, against_peers, by_time
from workload import Array, Workload, as_tuple


def beside_copy(workload: Workload, target: float) -> Row:
    def measure(settings: Settings) -> Cells:
        inputs = workload.inputs(settings)
        contenders = workload.contenders(inputs, settings)
        outputs = as_tuple(contenders["warpfuse"]())
        workload.check(inputs, outputs)
        return against_copy(
            contenders, sum(x.nbytes for x in (*inputs, *outputs)), target, settings
        )

    return Row(workload.name, measure, workload)


def beside_peers(workload: Workload, target: float) -> Row:
    def measure(settings: Settings) -> Cells:
        inputs = workload.inputs(settings)
        contenders = workload.contenders(inputs, settings)
        workload.check(inputs, contenders["warpfuse"]())
        return by_time(race(contenders, settings.timer), target)

    return Row(workload.name, measure, workload)


def refused(dtype: torch.dtype, settings: Settings) -> Cells:
    job = precision.wide(dtype, 8192, settings, refused=True)
    return against_peers({"warpfuse": job.ours, "cuBLAS": job.peer}, job.flops, 0.95, settings)


def warm_call(settings: Settings) -> Cells:
    workload = f.swiglu(8, 128)
    inputs = workload.inputs(settings)
    calls = {
        backend: partial(torch.compile(workload.theirs, backend=backend, dynamic=False), *inputs)
        for backend in ["warpfuse", *({"inductor"} & {*settings.peers})]
    }
    workload.check(inputs, calls["warpfuse"]())
    return by_time(race(calls, host_time), 1)


def chunked_loss(tokens: int, classes: int, width: int, settings: Settings) -> Cells:
    """The workspace of the weights' gradient. Nothing runs."""

    def loss(w: Any, x: Any, target: Any, chunks: int) -> Any:
        size = tokens // chunks
        parts = (slice(start, start + size) for start in range(0, tokens, size))
        return sum(wf.nn.cross_entropy(x[p] @ w.mT, target[p], reduction="sum") for p in parts)

    w, x = (wf.spec((rows, width), wf.bfloat16) for rows in (classes, tokens))
    explain = partial(wf.grad(loss).explain, w, x, wf.spec(tokens, wf.int64), target="h200")
    chunked, whole = explain(32).workspace_bytes, explain(1).workspace_bytes
    return {
        "Unit": "GB",
        "Warpfuse": f"{chunked / 1e9:.2f}",
        "Peers": f"one chunk {whole / 1e9:.2f}",
        "Target": "less than in one",
        "Holds": verdict(chunked < whole),
    }


def updates_in_a_loop(count: int, side: int) -> Workload:
    def ours(u: Any) -> Any:
        for _ in range(count):
            u = u.at[1:-1, 1:-1].set(star(u))
        return u

    def theirs(u: Any) -> Any:
        u = u.clone()
        for _ in range(count):
            u[1:-1, 1:-1] = star(u)
        return u

    label = f"a Python loop of {count} `u[1:-1, 1:-1] = …`"
    return Workload(label, ours, theirs, [Array([side, side], torch.float32)])


BY_VECTOR = f.same_in_both(
    "a matrix by a vector", lambda a, x: a @ x, Array([2048, 2**20]), Array([2**20])
)
ELU = Workload(
    "ELU", lambda x: wf.where(x > 0, x, wf.expm1(x)), functional.elu, [Array([65536, 4096])]
)
ROWS = [
    beside_peers(BY_VECTOR, LEAST_OF_PEER),
    beside_copy(f.permute("NCHW to NHWC", (0, 2, 3, 1), 512, 96, 57, 57), 0.85),
    beside_copy(ELU, 0.9),
    beside_copy(f.bias_gelu(65536, 3072), 0.9),
    beside_copy(f.capped_softmax(32768, 4096), 0.75),
    beside_peers(products.plain(8192, 50257, 768), 1),
    beside_peers(products.plain(16384, 30522, 768), 1),
    beside_peers(products.plain(4099, 4099, 4099), 1),
    Row("float32, refused by the guard, 8192×8192×8192", partial(refused, torch.float32)),
    Row("float64, refused by the guard, 8192×8192×8192", partial(refused, torch.float64)),
    beside_peers(updates_in_a_loop(32, 4096), 1),
    Row(
        "a loss's gradient in 32 chunks, 16384×151936×4096",
        partial(chunked_loss, 16384, 151936, 4096),
    ),
    Row("host time of a warm one-kernel `torch.compile` call", warm_call),
]
