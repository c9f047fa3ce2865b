"""Attention: as fast as the fixed kernels, and still so with another mask or score."""

from functools import partial

import attentions as a
from attentions import Attention
from kernel_libraries import FLEX_ON_FA4
from table import LEAST_OF_PEER, Cells, Row, Settings, verdict
from timing import race


def measure(attention: Attention, target: float | None, settings: Settings) -> Cells:
    inputs = attention.inputs(settings)
    contenders = attention.contenders(inputs, settings)
    attention.check(inputs, contenders["warpfuse"]())
    q = inputs[0]
    seconds = race(contenders, settings.timer)

    if q.shape[2] == 1:
        unit = "TB/s"
        read = partial(attention.cache_bytes, inputs)
        rates = {name: f"{read(name) / t / 1e12:.2f}" for name, t in seconds.items()}
    else:
        unit, flops = "TFLOP/s", attention.flops(inputs)
        rates = {name: f"{flops / t / 1e12:.0f}" for name, t in seconds.items()}
    ours = seconds.pop("warpfuse")
    cells = {"µs": f"{ours * 1e6:.0f}", "Unit": unit, "Warpfuse": rates["warpfuse"]}
    if not seconds:
        return cells
    of_peer = min(seconds.values()) / ours
    peers = ["cuDNN", "Flash", "Flex", *["FA4", FLEX_ON_FA4] * ("FA4" in settings.libraries)]
    cells |= {peer: rates.get(peer, "") for peer in peers}
    cells["× peer"] = f"{of_peer:.3f}"
    if target is None:
        return cells
    return cells | {
        "Target": f"{target:.2f}",
        "Holds": verdict(of_peer >= target),
    }


def row(attention: Attention, target: float | None) -> Row:
    job = partial(measure, attention, target)
    return Row(attention.name, job, attention)


ROWS = [
    *(row(a.prefill(a.CAUSAL, 8192, size), 1) for size in (64, 128, 256)),
    row(a.prefill(a.CAUSAL, 1024, 128), 1),
    row(a.prefill(a.CAUSAL, 3000, 96), 1),
    row(a.prefill(a.UNMASKED, 8192, 128), 1),
    *(row(a.prefill(v, 8192, 128), 1.05) for v in (a.ALIBI, a.SOFT_CAP, a.WINDOW, a.DOCUMENTS)),
    row(a.decode(64, 8192), LEAST_OF_PEER),
    row(a.decode(1, 131072), LEAST_OF_PEER),
    row(a.decode(64, 8192, slots=16), 0.9),
    row(a.decode(1, 131072, slots=16), 0.9),
    row(a.decode(64, 8192, slots=16, fp8=True), None),
]
