"""What a call costs besides its kernels: launching, compiling, loading and planning."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

import attentions as a
import formulas as f
import products
import warpfuse as wf
from runner import JobFailed, alone, in_new_process
from table import Cells, Row, Settings, verdict
from timing import host_time, quiet, race, wall_time
from workload import Workload

PROCESSES_PER_ROW = 3
LONGEST = 4096


def at_most(limit: float, value: float, unit: str, detail: str = "") -> Cells:
    return {
        "Measured": f"{value:.4g} {unit}",
        "Target": f"{limit:g} {unit}",
        "Holds": verdict(value <= limit),
        "Detail": detail,
    }


@alone()
def cpp_seconds(build: Path) -> dict[str, float]:
    output = subprocess.check_output([build / "bench" / "overhead"])
    return dict(json.loads(output))


def cpp_call(settings: Settings) -> Cells:
    if settings.device == "cpu":
        return {"Detail": "needs a GPU"}
    seconds = cpp_seconds(settings.build)
    call, bare = seconds["warm_call"] * 1e6, seconds["bare_launch"] * 1e6
    return at_most(2, call - bare, "µs", f"call {call:.2f} µs, bare launch {bare:.2f} µs")


def planning(nodes: int, limit: float) -> Row:
    return Row(
        f"tracing and planning {nodes:,} nodes",
        lambda settings: at_most(limit, cpp_seconds(settings.build)[f"plan_{nodes}"], "s"),
    )


def python_call(workload: Workload) -> Row:
    def measure(settings: Settings) -> Cells:
        inputs = workload.inputs(settings)
        contenders = workload.contenders(inputs, settings)
        workload.check(inputs, contenders["warpfuse"]())
        seconds = race(contenders, host_time)
        detail = ", ".join(f"{name} {time * 1e6:.1f} µs" for name, time in seconds.items())
        if "inductor" not in seconds:
            return {"Detail": detail}
        return at_most(0.5, seconds["warpfuse"] / seconds["inductor"], "×", detail)

    return Row(
        "warm call from Python, over a `torch.compile` call",
        measure,
        workload,
    )


def call(function: Any, inputs: list[torch.Tensor]) -> Any:
    """A call on the CPU compiles nothing, so there the kernels are also compiled for an H100."""
    if not inputs[0].is_cuda:
        function.precompile(*inputs, target="h100")
    return function(*inputs)


def use_cache(folder: str) -> None:
    os.environ["WARPFUSE_CACHE_DIR"] = folder
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # CUDA's own


def first_call(label: str, workload: Workload, warm_cache: bool, limit_ms: float) -> Row:
    def time_once(settings: Settings, folder: str, from_disk: bool) -> float:
        use_cache(folder)
        inputs, results = workload.inputs(settings), []
        with quiet():
            seconds = wall_time(lambda: results.append(call(wf.jit(workload.ours), inputs)))
        workload.check(inputs, results[0])
        stats = wf.stats()
        if (stats.compiles > 0, stats.disk_hits > 0) != (not from_disk, from_disk):
            raise JobFailed(f"{stats.compiles} compiles and {stats.disk_hits} disk hits")
        return seconds

    def measure(settings: Settings) -> Cells:
        with tempfile.TemporaryDirectory() as root:
            folders = [f"{root}/{0 if warm_cache else i}" for i in range(PROCESSES_PER_ROW)]
            if warm_cache:
                in_new_process(partial(time_once, settings, folders[0], False))
            times = [in_new_process(partial(time_once, settings, x, warm_cache)) for x in folders]
        detail = f"{workload.name}; slowest {max(times) * 1e3:.0f} ms"
        return at_most(limit_ms, median(times) * 1e3, "ms", detail)

    return Row(f"first call, {'warm disk' if warm_cache else 'empty'} cache: {label}", measure)


def compiles(label: str, at_length: Callable[[int], Workload]) -> Row:
    def count(settings: Settings, folder: str) -> Cells:
        use_cache(folder)
        function = wf.jit(at_length(1).ours)
        for length in range(1, 4 if settings.tiny else LONGEST + 1):
            inputs = [array.make(settings) for array in at_length(length).arrays]
            result = call(function, inputs)
        at_length(length).check(inputs, result)
        total, steps = wf.stats().compiles, len(function.explain(*inputs).steps)
        return at_most(6, total / steps, "compiles a step", at_length(LONGEST).name)

    def measure(settings: Settings) -> Cells:
        with tempfile.TemporaryDirectory() as folder:
            return count(settings, folder)

    return Row(f"every {label} from 1 to {LONGEST}", measure)


ROWS = [
    Row("warm call from C++, beyond a bare launch", cpp_call),
    python_call(f.swiglu(8, 128)),
    first_call("map", f.swiglu(1024, 4096), warm_cache=False, limit_ms=400),
    first_call("reduce", f.softmax(1024, 4096), warm_cache=False, limit_ms=400),
    first_call("matmul", products.bias_gelu(4096, 3072, 768), warm_cache=False, limit_ms=1000),
    first_call("attention", a.prefill(a.CAUSAL, 4096, 128), warm_cache=False, limit_ms=2000),
    first_call("reduce", f.softmax(1024, 4096), warm_cache=True, limit_ms=20),
    first_call("matmul", products.bias_gelu(4096, 3072, 768), warm_cache=True, limit_ms=20),
    first_call("attention", a.prefill(a.CAUSAL, 4096, 128), warm_cache=True, limit_ms=20),
    compiles("batch size of a map", lambda n: f.swiglu(n, 4096)),
    compiles("batch size of a norm", lambda n: f.residual_rms_norm(n, 4096)),
    compiles("row length of a softmax", lambda n: f.softmax(256, n)),
    compiles("batch size of a matmul", lambda n: products.bias_gelu(n, 3072, 768)),
    compiles("length of attention", lambda n: a.prefill(a.CAUSAL, n, 128, batch=1)),
    planning(5_000, 0.1),
    planning(50_000, 1.5),
]
