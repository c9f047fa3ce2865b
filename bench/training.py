"""Backward passes that nobody wrote by hand, and an optimizer written as array math."""

from functools import partial
from itertools import count
from typing import Any

import torch

import attentions as a
import formulas
import warpfuse as wf
from backward_passes import AttentionBackward, Backward, linear_cross_entropy
from table import LEAST_OF_PEER, Cells, Row, Settings, verdict
from timing import Contender, host_time, peak_bytes, race
from workload import Array

GPT2_BLOCK = [
    [768], [768], [768, 2304], [2304], [768, 768], [768],
    [768], [768], [768, 3072], [3072], [3072, 768], [768],
]  # fmt: skip
GPT2_SHAPES = [[50257, 768], [1024, 768], *GPT2_BLOCK * 12, [768], [768]]
RATE, BETA1, BETA2, EPS, DECAY = 1e-3, 0.9, 0.999, 1e-8, 0.1


def against_peers(
    contenders: dict[str, Contender], flops: float, target: float, settings: Settings
) -> Cells:
    seconds = race(contenders, settings.timer)
    rates = {name: f"{flops / time / 1e12:.0f}" for name, time in seconds.items()}
    cells, of_peer = compared(seconds, "TFLOP/s", rates)
    holds = "" if of_peer is None else verdict(of_peer >= target)
    return cells | {"Target": f"{target:.2f} × peer", "Holds": holds}


def against_copy(
    contenders: dict[str, Contender], least_bytes: int, target: float, settings: Settings
) -> Cells:
    source = torch.randn(least_bytes // 8, device=settings.device)
    seconds = race(
        {**contenders, "copy": partial(torch.empty_like(source).copy_, source)}, settings.timer
    )
    copy = seconds.pop("copy")
    rates = {name: f"{copy / time:.3f}" for name, time in seconds.items()}
    cells, of_peer = compared(seconds, "of copy", rates)
    holds = copy / seconds["warpfuse"] >= target and (of_peer is None or of_peer >= LEAST_OF_PEER)
    return cells | {"Target": f"{target:.2f} of copy", "Holds": verdict(holds)}


def by_time(seconds: dict[str, float], target: float) -> Cells:
    cells, of_peer = compared(seconds, "µs", {who: f"{t * 1e6:.1f}" for who, t in seconds.items()})
    holds = "" if of_peer is None else verdict(of_peer >= target)
    return cells | {"Target": f"{target:.2f} × peer", "Holds": holds}


def compared(seconds: dict[str, float], unit: str, rates: Cells) -> tuple[Cells, float | None]:
    """The cells that every row has, and the fastest peer's time over ours."""
    peers = [name for name in seconds if name != "warpfuse"]
    of_peer = min((seconds[peer] / seconds["warpfuse"] for peer in peers), default=None)
    return {
        "µs": f"{seconds['warpfuse'] * 1e6:.0f}",
        "Unit": unit,
        "Warpfuse": rates["warpfuse"],
        "Peers": ", ".join(f"{peer} {rates[peer]}" for peer in peers),
        "× peer": "" if of_peer is None else f"{of_peer:.3f}",
    }, of_peer


def checked(backward: Backward, settings: Settings) -> tuple[list[Any], dict[str, Contender]]:
    inputs = backward.inputs(settings)
    contenders = backward.contenders(inputs, settings)
    backward.check(inputs, contenders["warpfuse"]())
    return inputs, contenders


def measure_attention(backward: AttentionBackward, target: float, settings: Settings) -> Cells:
    inputs, contenders = checked(backward, settings)
    return against_peers(contenders, 2.5 * backward.forward.flops(inputs[:-1]), target, settings)


def measure_norm(backward: Backward, target: float, settings: Settings) -> Cells:
    (x, weight, _, _), contenders = checked(backward, settings)
    # It reads x, the weight and the cotangent, and writes the three gradients.
    return against_copy(contenders, 3 * (x.nbytes + weight.nbytes), target, settings)


def measure_loss(loss: Backward, target: float, most_bytes: float, settings: Settings) -> Cells:
    (x, w, _, _), contenders = checked(loss, settings)
    cells = against_peers(contenders, 6 * x.numel() * len(w), target, settings)
    cells["Target"] += f", in {most_bytes / 1e9} GB"
    if x.is_cuda:
        peaks = {name: peak_bytes(run) for name, run in contenders.items()}
        cells["Detail"] = "GB: " + ", ".join(f"{name} {n / 1e9:.2f}" for name, n in peaks.items())
        if peaks["warpfuse"] > most_bytes:
            cells["Holds"] = verdict(False)
    return cells


@wf.jit
def adamw(weights: Any, gradients: Any, means: Any, squares: Any, step: float) -> Any:
    means = [BETA1 * m + (1 - BETA1) * g for m, g in zip(means, gradients, strict=True)]
    squares = [BETA2 * v + (1 - BETA2) * g * g for v, g in zip(squares, gradients, strict=True)]
    rate, correction = RATE / (1 - BETA1**step), 1 / (1 - BETA2**step)
    weights = [
        w * (1 - RATE * DECAY) - rate * m / (wf.sqrt(v * correction) + EPS)
        for w, m, v in zip(weights, means, squares, strict=True)
    ]
    return weights, means, squares


def checked_adamw(settings: Settings) -> tuple[dict[str, Contender], int]:
    """The contenders, whose first two steps agreed, and the bytes that a step must move."""
    torch.manual_seed(0)
    weights, gradients = (
        [Array(shape, torch.float32).make(settings) for shape in GPT2_SHAPES] for _ in range(2)
    )
    means, squares = ([torch.zeros_like(w) for w in weights] for _ in range(2))
    steps = count(1.0)

    def ours() -> None:
        adamw(weights, gradients, means, squares, next(steps), out=(weights, means, squares))

    twins = [w.clone() for w in weights]
    for twin, gradient in zip(twins, gradients, strict=True):
        twin.grad = gradient
    optimizer = torch.optim.AdamW(twins, RATE, (BETA1, BETA2), EPS, DECAY, fused=True)
    for _ in range(2):
        ours()
        optimizer.step()
    wf.synchronize()
    for twin, *found in zip(twins, weights, means, squares, strict=True):
        expected = [twin, optimizer.state[twin]["exp_avg"], optimizer.state[twin]["exp_avg_sq"]]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    peers = {"fused": optimizer.step} if "eager" in settings.peers else {}
    return {"warpfuse": ours, **peers}, 7 * sum(w.nbytes for w in weights)


def measure_adamw(target: float, settings: Settings) -> Cells:
    contenders, least_bytes = checked_adamw(settings)
    launches = wf.stats().launches
    contenders["warpfuse"]()
    launches = wf.stats().launches - launches
    cells = against_copy(contenders, least_bytes, target, settings)
    on_host = race(contenders, partial(host_time, calls=5))
    times = ", ".join(f"{name} {time * 1e6:.0f}" for name, time in on_host.items())
    return cells | {"Detail": f"{launches} launches; host µs: {times}"}


def attention_row(variant: a.Variant, length: int, size: int, target: float) -> Row:
    backward = AttentionBackward(a.prefill(variant, length, size))
    name = f"attention backward, {backward.forward.name}"
    return Row(name, partial(measure_attention, backward, target), backward)


NORM = Backward(formulas.layer_norm(32768, 4096))
LOSS = linear_cross_entropy(8192, 128256, 2048)
ROWS = [
    *(attention_row(a.CAUSAL, 8192, size, 1) for size in (64, 128, 256)),
    attention_row(a.CAUSAL, 1024, 128, 1),
    attention_row(a.CAUSAL, 3000, 96, 1),
    attention_row(a.UNMASKED, 8192, 128, 1),
    *(attention_row(v, 8192, 128, 1) for v in (a.ALIBI, a.SOFT_CAP, a.WINDOW, a.DOCUMENTS)),
    Row(f"backward of {NORM.forward.name}", partial(measure_norm, NORM, 0.80), NORM),
    Row(f"both passes of {LOSS.forward.name}", partial(measure_loss, LOSS, 1, 2.5e9), LOSS),
    Row("AdamW, float32, GPT-2's parameters", partial(measure_adamw, 0.90)),
]
