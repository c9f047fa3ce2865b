"""The `warpfuse` command."""

import argparse
import ctypes
import json
import platform
import sys
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from . import _core
from ._checks import check
from ._core import Error, Report, scaled
from ._jit import jit
from ._operators import OPERATORS, Operator

JSON_VERSION = 1
GPU_FIELDS = "name architecture sm_count threads_per_sm shared_bytes_per_block"
CEILING_FIELDS = "bytes tensor_flops float32_flops float64_flops origin"
STEP_FIELDS = "family operations kernel bytes flops seconds bound share occupancy waves idle hints"
VERDICTS = {True: "ok", False: "WRONG", None: "-"}


def fields(source: object, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}


def to_json(**content: Any) -> str:
    return json.dumps({"version": JSON_VERSION, **content}, indent=2)


def why_no_gpu() -> str:
    try:
        _core.measured_gpu(0)
    except Error as error:
        return str(error)
    return "no usable GPU"


def describe(device: str, gpu: _core.Gpu) -> tuple[dict[str, Any], str]:
    """As a JSON record, and as text."""
    record = {"device": device, **fields(gpu, GPU_FIELDS)}
    lines = [
        f"{device}: {gpu.name} ({gpu.architecture})",
        f"  {gpu.sm_count} SMs of {gpu.threads_per_sm} threads, and up to "
        f"{gpu.shared_bytes_per_block >> 10} KiB of shared memory for a block",
    ]
    if device != "target":
        record |= fields(gpu, "memory_bytes l2_bytes")
        lines += [f"  {gpu.memory_bytes / 2**30:.1f} GiB of memory, {gpu.l2_bytes >> 20} MiB of L2"]
    record["ceilings"] = fields(gpu.ceilings, CEILING_FIELDS)
    return record, "\n".join([*lines, f"  {gpu.ceilings}"])


def measure(index: int) -> tuple[dict[str, Any], str]:
    device = f"cuda:{index}"
    try:
        return describe(device, _core.measured_gpu(index))
    except Error as error:  # one card that is too old, or full, must not hide the others
        return {"device": device, "error": str(error)}, f"{device}: {error}"


def devices(options: argparse.Namespace) -> str:
    if options.target is not None:
        found = [describe("target", _core.named_gpu(options.target))]
    else:
        found = list(map(measure, range(_core.gpu_count())))
    if options.format == "json":
        return to_json(devices=[record for record, _ in found])
    listing = "\n".join(text for _, text in found)
    return listing or f"{why_no_gpu()}\nTo describe a named GPU, add --target h100."


def versions() -> dict[str, str]:
    """Of what a measurement depends on. The driver's is the newest CUDA that it runs."""
    cuda = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
    packages = "warpfuse", "nvidia-cuda-nvrtc", "nvidia-cublas"
    return {
        "python": platform.python_version(),
        "driver": f"{cuda.value // 1000}.{cuda.value % 1000 // 10}",
        **{name: found.version for name in packages for found in distributions(name=name)},
    }


def summary(operator: Operator, report: Report) -> dict[str, Any]:
    steps = report.steps
    return {
        "name": operator.name,
        "inputs": [{"shape": x.shape, "dtype": str(x.dtype)} for x in operator.inputs],
        **fields(report, "seconds share"),
        "bytes": sum(step.bytes for step in steps),
        "flops": sum(step.flops for step in steps),
        "bound": max(steps, key=lambda step: step.seconds).bound,
        "steps": [fields(step, STEP_FIELDS) for step in steps],
    }


def table(rows: list[dict[str, Any]], report: Report, software: dict[str, str]) -> str:
    line = "{:<22}{:<18}{:>5}{:>11}{:>11}{:>14}  {:<8}{:>5}{:>7}".format
    time = "time" if report.measured else "predicted"
    lines = [
        f"{report.target} ({report.architecture}): "
        f"{'measured' if report.measured else 'predicted'}, in bfloat16"
        + "".join(f"; {name} {version}" for name, version in software.items()),
        str(report.ceilings),
        line(
            "operator",
            "first input",
            "steps",
            time,
            "bandwidth",
            "arithmetic",
            "bound",
            "share",
            "check",
        ),
    ]
    for row in rows:
        seconds, share = row["seconds"], row["share"]
        rates = scaled(row["bytes"] / seconds, "B/s"), scaled(row["flops"] / seconds, "FLOP/s")
        lines.append(
            line(
                row["name"],
                "x".join(map(str, row["inputs"][0]["shape"])),
                len(row["steps"]),
                scaled(seconds, "s"),
                *(("-", "-") if share is None else rates),
                row["bound"],
                "-" if share is None else f"{share:.0%}",
                VERDICTS[row["correct"]],
            )
        )
    return "\n".join(lines)


def bench(options: argparse.Namespace) -> str:
    names = [operator.name for operator in OPERATORS]
    for word in options.only:
        if not any(word in name for name in names):
            raise Error(f"no operator's name contains {word!r}; they are: {'; '.join(names)}")
    if options.target is not None:
        _core.named_gpu(options.target)  # refuses an unknown one
    elif _core.gpu_count() == 0:
        raise Error(f"{why_no_gpu()}\nTo predict for a named GPU, add --target h100.")

    chosen = [op for op in OPERATORS if any(word in op.name for word in options.only or [""])]
    reports, rows = list[Report](), list[dict[str, Any]]()
    for number, operator in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {operator.name}", file=sys.stderr, flush=True)
        function = jit(operator.function)
        if options.target is None:
            reports.append(function.profile(*operator.inputs))
        else:
            reports.append(function.explain(*operator.inputs, target=options.target))
        checked = check(operator) if options.target is None else {"correct": None, "error": None}
        rows.append(summary(operator, reports[-1]) | checked)
    options.wrong = [row["name"] for row in rows if row["correct"] is False]

    suffix = options.output.suffix.lower() if options.output else ""
    form = options.format or {".svg": "svg", ".json": "json"}.get(suffix, "table")
    if form == "svg":
        labels = [row["name"] + " (WRONG)" * (row["correct"] is False) for row in rows]
        return _core.roofline_svg(list(zip(labels, reports, strict=True))).strip()
    software = versions() if options.target is None else {}
    if form == "table":
        return table(rows, reports[0], software)
    return to_json(
        **fields(reports[0], "target architecture measured"),
        versions=software,
        ceilings=fields(reports[0].ceilings, CEILING_FIELDS),
        operators=rows,
    )


def cache(options: argparse.Namespace) -> str:
    info = _core.cache_info()
    if not info.folder:
        return "there is no cache folder: set WARPFUSE_CACHE_DIR or HOME"
    if options.action == "clear":
        return f"removed {_core.clear_cache()} kernels from {info.folder}"
    limit = f"at most {info.limit_bytes / 2**20:g} MiB" if info.limit_bytes else "the cache is off"
    return f"{info.folder}: {info.entries} kernels, {info.bytes / 2**20:.1f} MiB ({limit})"


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(prog="warpfuse", description="Warpfuse's command line.")
    main.set_defaults(output=None, wrong=[])
    commands = main.add_subparsers(dest="command", required=True)
    targets = "a100, rtx3090, l40s, h100, h200, b200 or rtx5090"

    command = commands.add_parser("devices", help="each GPU's properties and measured ceilings")
    command.set_defaults(run=devices)
    command.add_argument("--target", metavar="NAME", help=f"describe {targets} instead")
    command.add_argument("--format", choices=["table", "json"], default="table")

    command = commands.add_parser("bench", help="the built-in operators, checked and on a roofline")
    command.set_defaults(run=bench)
    command.add_argument("only", nargs="*", metavar="WORD", help="only operators named with one")
    command.add_argument("--target", metavar="NAME", help=f"predict for {targets}, with no GPU")
    command.add_argument(
        "--format", choices=["table", "json", "svg"], help="default: FILE's suffix, or a table"
    )
    command.add_argument("--output", "-o", type=Path, metavar="FILE", help="in place of stdout")

    command = commands.add_parser("cache", help="show or clear the kernel cache on disk")
    command.set_defaults(run=cache)
    command.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    return main


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    output: Path | None = options.output
    try:
        if output is not None and (output.is_dir() or not output.parent.is_dir()):
            raise Error(f"--output must name a file in a folder that exists, not {output}")
        text = options.run(options)
        if output is None:
            print(text)
        else:
            output.write_text(text + "\n", encoding="utf-8")
        if options.wrong:
            raise Error(f"WRONG RESULTS from: {'; '.join(options.wrong)}")
    except (Error, OSError) as error:
        print(f"warpfuse: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
