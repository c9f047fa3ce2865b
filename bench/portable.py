"""The kernels of GPUs other than Hopper, beside peers that are held to the same instructions."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

import attentions as a
import products
import warpfuse as wf
from backward_passes import AttentionBackward
from runner import CORES
from table import Cells, Row, Settings, verdict
from timing import Contender, quiet, race

# By name, ours first: a call, and the FLOPs or bytes that it stands for.
Entries = dict[str, tuple[Contender, float]]


def portably(run: Contender) -> Contender:
    def call() -> object:
        with wf.options(portable=True):
            return run()

    return call


def with_eager_only(settings: Settings) -> Settings:
    return replace(settings, peers=[p for p in settings.peers if p == "eager"], libraries=())


def checked(attention: a.Attention, settings: Settings) -> tuple[list[torch.Tensor], Contender]:
    inputs = attention.inputs(settings)
    ours = portably(attention.our_call(inputs))
    attention.check(inputs, ours())
    return inputs, ours


def beside_flash(ours: Contender, peers: dict[str, Contender], flops: float) -> Entries:
    flash = {"FlashAttention-2": (peers["Flash"], flops)} if "Flash" in peers else {}
    return {"warpfuse": (ours, flops), **flash}


def forward(attention: a.Attention, settings: Settings) -> Entries:
    inputs, ours = checked(attention, settings)
    peers = attention.contenders(inputs, with_eager_only(settings))
    return beside_flash(ours, peers, attention.flops(inputs))


def backward(attention: a.Attention, settings: Settings) -> Entries:
    work = AttentionBackward(attention)
    inputs = work.inputs(settings)
    with wf.options(portable=True):  # a backward pass has the options of its forward pass
        contenders = work.contenders(inputs, with_eager_only(settings))
    ours = contenders["warpfuse"]
    work.check(inputs, ours())
    return beside_flash(ours, contenders, 2.5 * attention.flops(inputs[:-1]))


def variant(attention: a.Attention, settings: Settings) -> Entries:
    inputs, ours = checked(attention, settings)
    batch, _, length, size = attention.shape
    plain, qkv = a.prefill(a.CAUSAL, length, size, batch), inputs[:3]
    return {
        "warpfuse": (ours, attention.flops(inputs)),
        "our causal kernel": (portably(plain.our_call(qkv)), plain.flops(qkv)),
    }


def decode(attention: a.Attention, settings: Settings) -> Entries:
    inputs = attention.inputs(settings)
    call, read = attention.our_call(inputs), attention.cache_bytes(inputs, "warpfuse")
    attention.check(inputs, portably(call)())
    return {"warpfuse": (portably(call), read), "our Hopper kernel": (call, read)}


def by_triton_template(product: products.Product, inputs: list[torch.Tensor]) -> Contender:
    """The settings outlast the call, in a process that is this row's alone."""
    from torch._inductor import config

    os.environ["DISABLE_MMA_V3"] = "1"  # Triton then emits mma.sync
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(CORES)
    config.compile_threads, config.worker_start_method = CORES, "subprocess"
    config.max_autotune_gemm_backends = "TRITON"
    compiled = torch.compile(product.theirs, mode="max-autotune-no-cudagraphs", dynamic=False)
    with quiet():  # since it times its candidates
        compiled(*inputs)
    return partial(compiled, *inputs)


def epilogue(product: products.Product, settings: Settings) -> Entries:
    inputs = product.inputs(settings)
    ours = portably(partial(wf.jit(product.ours), *inputs))
    product.check(inputs, ours())
    flops = 2 * inputs[0].numel() * len(inputs[1])
    entries: Entries = {"warpfuse": (ours, flops)}
    if "inductor" in settings.peers and inputs[0].is_cuda:
        entries["inductor's Triton template"] = by_triton_template(product, inputs), flops
    return entries


def measure(
    enter: Callable[[Settings], Entries], target: float | None, unit: str, settings: Settings
) -> Cells:
    entries = enter(settings)
    seconds = race({name: run for name, (run, _) in entries.items()}, settings.timer)
    rates = {name: work / seconds[name] / 1e12 for name, (_, work) in entries.items()}
    digits, ours = 2 if unit == "TB/s" else 0, rates.pop("warpfuse")
    cells = {
        "µs": f"{seconds['warpfuse'] * 1e6:.0f}",
        "Unit": unit,
        "Warpfuse": f"{ours:.{digits}f}",
    }
    for name, rate in rates.items():
        cells |= {"Beside": name, "Its rate": f"{rate:.{digits}f}", "Ratio": f"{ours / rate:.3f}"}
        if target is not None:
            cells |= {"Target": f"{target:.2f}", "Holds": verdict(ours / rate >= target)}
    return cells


def row(
    name: str, enter: Callable[[Settings], Entries], target: float | None, unit: str = "TFLOP/s"
) -> Row:
    return Row(name, partial(measure, enter, target, unit))


CAUSAL = [a.prefill(a.CAUSAL, 4096, size) for size in (64, 128)]
VARIANTS = [
    (a.prefill(each, 8192, 128), None if each is a.SOFT_CAP else 0.85)
    for each in (a.ALIBI, a.SOFT_CAP, a.WINDOW, a.DOCUMENTS)
]
PAGED = a.decode(64, 8192, slots=16)
GELU = products.bias_gelu(8192, 8192, 8192)
ROWS = [
    *(row(each.name, partial(forward, each), 1) for each in CAUSAL),
    *(row(f"backward, {each.name}", partial(backward, each), 0.9) for each in CAUSAL),
    *(row(each.name, partial(variant, each), target) for each, target in VARIANTS),
    row(PAGED.name, partial(decode, PAGED), 0.9, "TB/s"),
    row(GELU.name, partial(epilogue, GELU), 1),
]
