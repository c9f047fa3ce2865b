"""Operators that should take as long as a copy of their inputs and outputs."""

from functools import partial

import torch
from torch import float16, float32

import formulas as f
import warpfuse as wf
from table import LEAST_OF_PEER, Cells, Row, Settings, verdict
from timing import race
from workload import Workload, as_tuple


def measure(workload: Workload, target: float | None, settings: Settings) -> Cells:
    inputs = workload.inputs(settings)
    contenders = workload.contenders(inputs, settings)
    peers = [name for name in contenders if name != "warpfuse"]
    launches = wf.stats().launches
    outputs = as_tuple(contenders["warpfuse"]())
    launches = wf.stats().launches - launches
    workload.check(inputs, outputs)

    least_bytes = sum(array.nbytes for array in [*inputs, *outputs])
    source = torch.randn(least_bytes // 8, dtype=float32, device=settings.device)
    contenders["copy"] = partial(torch.empty_like(source).copy_, source)
    seconds = race(contenders, settings.timer)

    of_copy = {name: seconds["copy"] / seconds[name] for name in seconds}
    cells = {
        "Kernels": str(launches),
        "µs": f"{seconds['warpfuse'] * 1e6:.0f}",
        "TB/s": f"{least_bytes / seconds['warpfuse'] / 1e12:.2f}",
        "Of copy": f"{of_copy['warpfuse']:.3f}",
        **{f"{peer.title()}, of copy": f"{of_copy[peer]:.2f}" for peer in settings.peers},
    }
    if "QuACK" in settings.libraries:
        cells["QuACK, of copy"] = f"{of_copy['QuACK']:.2f}" if "QuACK" in seconds else ""
    of_peers = [seconds[peer] / seconds["warpfuse"] for peer in peers]
    if of_peers:
        cells["× peer"] = f"{min(of_peers):.3f}"
    if target is not None:
        holds = of_copy["warpfuse"] >= target and all(x >= LEAST_OF_PEER for x in of_peers)
        cells |= {"Target, of copy": f"{target:.2f}", "Holds": verdict(holds)}
    return cells


def row(workload: Workload, target: float | None = None) -> Row:
    return Row(workload.name, partial(measure, workload, target), workload)


TARGETS = [
    row(f.product(2**28, float32), 0.95),
    row(f.swiglu(16384, 14336), 0.95),
    row(f.residual_rms_norm(32768, 4096), 0.95),
    row(f.softmax(2097152, 64), 0.95),
    row(f.softmax(32768, 4096), 0.95),
    row(f.softmax(8192, 32768), 0.85),
    row(f.softmax(4096, 50257), 0.85),
    row(f.softmax(2048, 131072), 0.85),
    row(f.cross_entropy(8192, 128256), 0.85),
    row(f.reduction("column sum", "sum", 0, 131072, 4096), 0.90),
    row(f.permute("NCHW to NHWC", (0, 2, 3, 1), 256, 256, 56, 56), 0.90),
    row(f.permute("NCHW to NHWC", (0, 2, 3, 1), 1024, 3, 224, 224), 0.90),
    row(f.permute("array of structs to struct of arrays", (1, 0), 2**26, 3, dtype=float32), 0.95),
]

# Other shapes, types and formulas, which show whether the speed above is general.
NEIGHBOURS = [
    row(f.product(2**27 + 1, float16)),
    row(f.swiglu(16383, 11007)),
    row(f.bias_gelu(65536, 3071)),
    row(f.cast(32768, 4096)),
    row(f.rotary(256, 4096, 128)),
    row(f.gather_rows(65536, 2048)),
    row(f.residual_rms_norm(131072, 768)),
    row(f.residual_rms_norm(16384, 7168)),
    row(f.layer_norm(32768, 4096)),
    row(f.layer_norm(131072, 1000, float32)),
    row(f.softmax(16777216, 8)),
    row(f.softmax(1048576, 197)),
    row(f.softmax(131072, 1024, dtype=float16)),
    row(f.softmax(32768, 4099)),
    row(f.softmax(16384, 12288)),
    row(f.softmax(4096, 32000, dtype=float32)),
    row(f.softmax(1024, 262144)),
    row(f.softmax(64, 512, 4096, axis=1)),
    row(f.cross_entropy(8192, 50257, "none")),
    row(f.reduction("row sum", "sum", 1, 131072, 4096)),
    row(f.reduction("row argmax", "argmax", 1, 4096, 128256)),
    row(f.reduction("column sum", "sum", 0, 262144, 1001, dtype=float32)),
    row(f.reduction("column sum", "sum", 0, 8388608, 64)),
    row(f.reduction("middle-axis sum", "sum", 1, 256, 512, 4096)),
    row(f.reduction("channel mean", "mean", (0, 2, 3), 512, 256, 56, 56)),
    row(f.reduction("whole-array sum", "sum", None, 2**28, dtype=float32)),
    row(f.permute("transpose", (1, 0), 16384, 16384)),
    row(f.permute("transpose", (1, 0), 10001, 12345, dtype=float32)),
    row(f.permute("swap heads and length", (0, 2, 1, 3), 16, 4096, 32, 128)),
    row(f.permute("NHWC to NCHW", (0, 3, 1, 2), 1024, 224, 224, 3)),
    row(f.permute("array of structs to struct of arrays", (1, 0), 2**25, 7, dtype=float32)),
]
