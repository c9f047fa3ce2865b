"""8-bit, grouped and emulated products: their speed beside cuBLAS, and their error."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import bfloat16, float32, float64

import warpfuse as wf
from backward_passes import check_close
from exact import errors
from runner import roomy
from table import Cells, Row, Settings, verdict
from timing import Contender, race
from workload import Array

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Race:
    """Once its result has been checked."""

    flops: int
    ours: Contender
    peer: Contender


def normal(settings: Settings, dtype: torch.dtype, *shapes: list[int]) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [Array(shape, dtype).make(settings) for shape in shapes]


@wf.jit
def scaled_linear(x: Any, x_scales: Any, w: Any, w_scales: Any) -> Any:
    return wf.scaled_matmul(x, x_scales, w.mT, w_scales.mT)


def float8(m: int, n: int, k: int, settings: Settings) -> Race:
    x, w = normal(settings, bfloat16, [m, k], [n, k])
    a, b = wf.quantize(x, E4M3, (1, 128)), wf.quantize(w, E4M3, (128, 128))
    ours = partial(scaled_linear, *a, *b)
    check_close("y", ours(), wf.dequantize(*a).double() @ wf.dequantize(*b).double().T)
    by_column = a[1].T.contiguous().T  # as cuBLAS wants them
    peer = partial(torch._scaled_mm, a[0], b[0].T, by_column, b[1].T, out_dtype=bfloat16)
    return Race(2 * x.numel() * len(w), ours, peer)


def float8_weights(m: int, n: int, k: int, settings: Settings) -> Race:
    x, w = normal(settings, bfloat16, [m, k], [n, k])
    b = wf.quantize(w, E4M3, (128, 128))
    ours = partial(scaled_linear, x, None, *b)
    check_close("y", ours(), x.double() @ wf.dequantize(*b).double().T)
    return Race(2 * x.numel() * len(w), ours, lambda: x @ w.T)


def int4_weights(m: int, n: int, k: int, settings: Settings, beside_copy: bool = False) -> Race:
    x, w = normal(settings, bfloat16, [m, k], [n, k])
    even = w.shape[1] // 2 * 2  # a tiny k may be odd
    x, w = x[:, :even], w[:, :even]
    packed, scales = wf.quantize(w, "int4", (1, 128))
    linear = wf.jit(lambda x, w, s: wf.scaled_matmul(x, None, w.mT, s.mT, b_format="int4"))
    ours = partial(linear, x, packed, scales)
    check_close("y", ours(), x.double() @ wf.dequantize(packed, scales, format="int4").double().T)
    half = packed.new_empty(sum(array.nbytes for array in (x, packed, scales, ours())) // 2)
    peer = (
        partial(torch.empty_like(half).copy_, half) if beside_copy else partial(wf.matmul, x, w.T)
    )
    return Race(2 * x.numel() * len(w), ours, peer)


def grouped(experts: int, m: int, n: int, k: int, settings: Settings) -> Race:
    x, w = normal(settings, bfloat16, [m, k], [experts, n, k])
    chosen = torch.multinomial(torch.randn(len(w)).mul(0.5).exp(), len(x), replacement=True)
    sizes = torch.bincount(chosen, minlength=len(w))
    ends = sizes.cumsum(0).to(x.device, torch.int32)
    ours = partial(wf.grouped_matmul, x, w.mT, ends)
    parts = zip(x.split(sizes.tolist()), w, strict=True)
    check_close("y", ours(), torch.cat([rows.double() @ each.double().T for rows, each in parts]))
    return Race(2 * x.numel() * w.shape[1], ours, partial(torch._grouped_mm, x, w.mT, ends))


def wide(dtype: torch.dtype, side: int, settings: Settings, refused: bool = False) -> Race:
    x, w = normal(settings, dtype, [side, side], [side, side])
    if refused:
        x[0, 0] = torch.finfo(dtype).tiny / 2
    ours, peer = partial(wf.matmul, x, w.T), partial(torch.matmul, x, w.T)
    found, native = ours(), peer()
    if not (found - native).abs().max() <= 16 * side * torch.finfo(dtype).eps:
        raise ValueError("some element is far from cuBLAS's")
    if x.is_cuda and errors(x, w.T, found).mean() > errors(x, w.T, native).mean() * (1 + refused):
        raise ValueError("the errors are larger than cuBLAS's")
    return Race(2 * x.numel() * len(w), ours, peer)


def measure(make: Callable[[Settings], Race], target: float | None, settings: Settings) -> Cells:
    with roomy():
        job = make(settings)
    peers = {"peer": job.peer} if settings.device == "cuda" and settings.peers else {}
    seconds = race({"ours": job.ours, **peers}, settings.timer)
    rates = {name: f"{job.flops / time / 1e12:.0f}" for name, time in seconds.items()}
    cells = {"µs": f"{seconds['ours'] * 1e6:.0f}", "TFLOP/s": rates["ours"]}
    if "peer" in seconds:
        of_peer = seconds["peer"] / seconds["ours"]
        cells |= {"Peer": rates["peer"], "× peer": f"{of_peer:.3f}"}
        if target is not None:
            cells |= {"Target": f"{target:.2f}", "Holds": verdict(of_peer >= target)}
    return cells


def measure_error(dtype: torch.dtype, precision: str | int | None, settings: Settings) -> Cells:
    """Narrow operands are made from float32 ones, and that rounding counts as error."""
    x, w = normal(settings, float64 if dtype == float64 else float32, [8192, 8192], [8192, 8192])
    if dtype == E4M3:
        operands = (*wf.quantize(x, E4M3, (1, 128)), *wf.quantize(w, E4M3, (128, 128)))
        ours = partial(scaled_linear, *operands)
    else:
        ours = partial(wf.matmul, x.to(dtype), w.to(dtype).T, precision=precision)
    found = errors(x, w.T, ours(), side=16)
    seconds = race({"ours": ours}, settings.timer)["ours"]
    return {
        "TFLOP/s": f"{2 * x.numel() * len(w) / seconds / 1e12:.0f}",
        "Mean error": f"{found.mean():.1e}",
        "Largest error": f"{found.max():.1e}",
    }


def speed(name: str, make: Callable[[Settings], Race], target: float | None = None) -> Row:
    return Row(name, partial(measure, make, target))


ROWS = [
    speed("FP8, 8192×8192×8192", partial(float8, 8192, 8192, 8192), 1.0),
    speed("grouped, 128 experts, 65536×1536×2048", partial(grouped, 128, 65536, 1536, 2048), 1.05),
    speed("float32, 8192×8192×8192", partial(wide, float32, 8192), 2),
    speed("float64, 8192×8192×8192", partial(wide, float64, 8192), 1.25),
    speed(
        "int4 weights, 16×28672×4096, beside a copy",
        partial(int4_weights, 16, 28672, 4096, beside_copy=True),
        0.65,
    ),
    speed("int4 weights, 4096×28672×4096", partial(int4_weights, 4096, 28672, 4096), 0.9),
    speed("FP8, 4096×7168×2048", partial(float8, 4096, 7168, 2048)),
    speed("FP8, 16×28672×4096", partial(float8, 16, 28672, 4096)),
    speed("FP8 weights, 16×28672×4096", partial(float8_weights, 16, 28672, 4096)),
    speed("grouped, 8 experts, 16384×14336×4096", partial(grouped, 8, 16384, 14336, 4096)),
    speed("float32, 3001×3001×3001", partial(wide, float32, 3001)),
    speed("float64, 12288×12288×12288", partial(wide, float64, 12288)),
]
ERRORS = [
    Row(name, partial(measure_error, dtype, precision))
    for name, dtype, precision in [
        ("FP8", E4M3, None),
        ("bfloat16", bfloat16, None),
        ("float32, tf32", float32, "tf32"),
        ("float32, 16 bits", float32, 16),
        ("float32, default", float32, None),
        ("float32, native", float32, "native"),
        ("float64, 32 bits", float64, 32),
        ("float64, 40 bits", float64, 40),
        ("float64, default", float64, None),
        ("float64, native", float64, "native"),
    ]
]
