"""Looks for cliffs: models and chains of layers, drawn by seed, through Warpfuse and inductor."""

import argparse
import json
import re
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import architectures
import chains
import profiles
import runner
import warpfuse as wf
from steps import Case, errors, fault, forward
from timing import device_time, host_time, peak_bytes, race, synchronize, wall_time

# The check of the largest row, in float32, beside what the other processes hold.
BYTES_PER_ROOM = 25 * 2**30
BUSY = 0.83  # the least share of a step that kernels take, unless it waits for the host
OUTPUT = Path(wf.__file__).parents[2] / "wide.json"  # in the build folder
Result = dict[str, Any]  # of a row, with the figures of each back end under its name


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--rows", metavar="REGEX", default="", help="only rows whose name matches; write × as x")
    add("--models", type=int, help="only the first so many of the models that match")
    add("--chains", type=int, default=16, help="how many chains to draw")
    add("--list", action="store_true", help="only print the rows' names")
    add("--output", type=Path, default=OUTPUT, help="written after each row")
    add("--peers", type=Path, metavar="FILE", help="take inductor's figures from an earlier output")
    add("--processes", type=int, default=runner.CORES)
    add("--limit", type=float, default=float("inf"), help="give up on the rest after these seconds")
    add("--tiny", action="store_true", help="shrink every row, and leave out inductor")
    return parser.parse_args()


@profiles.reporting()
def measure(case: Case, backends: list[str], device: str, tiny: bool) -> Result:
    warnings.simplefilter("ignore", UserWarning)  # PyTorch's advice, for every row
    torch._dynamo.config.recompile_limit = 64  # the back ends share it
    step = case.step(device, tiny)
    result: Result = {}
    runs = {}
    for backend in backends:
        run = partial(step, torch.compile(forward, backend=backend, dynamic=False))
        start = runner.clock()
        run()
        synchronize()
        runs[backend], result[backend] = run, {"first": runner.clock() - start}
        runner.publish(result)
        torch.cuda.empty_cache()

    with runner.roomy():
        exact = step.exact()
        usual = errors(step(), exact)
        for backend, run in runs.items():
            result[backend]["fault"] = fault(errors(run(), exact), usual)
        del exact
        torch.cuda.empty_cache()
        for backend, run in runs.items():
            result[backend]["peak"] = peak_bytes(run) if device == "cuda" else 0
            result[backend]["host"] = min(host_time(run, calls=1) for _ in range(3))
        # A model that keeps the GPU waiting for the host is as slow for its user.
        timer = partial(device_time, hides_host=False) if device == "cuda" else wall_time
        for backend, seconds in race(runs, timer).items():
            result[backend]["seconds"] = seconds
        runner.publish(result)
    try:
        result["warpfuse"] |= profiles.plan_steps(runs["warpfuse"])
    finally:
        for backend, run in runs.items():
            runner.publish(result)
            result[backend] |= profiles.kernels(run)
        runner.publish(result)
    return result


def ratio(row: Result, figure: str) -> float | None:
    """Ours over inductor's."""
    ours, theirs = (row.get(backend, {}).get(figure) for backend in ("warpfuse", "inductor"))
    return ours / theirs if ours and theirs else None


def line(row: Result) -> str:
    ours, theirs = row.get("warpfuse", {}), row.get("inductor", {})

    def both(figure: str, scale: float, digits: int) -> str:
        sides = [side[figure] * scale for side in (ours, theirs) if figure in side]
        return "/".join(f"{x:.{digits}f}" for x in sides)

    slowdown = ratio(row, "seconds")
    busy = [sum(seconds for _, seconds in side.get("top", [])) for side in (ours, theirs)]
    waits = all(busy) and min(busy[0] / ours["seconds"], busy[1] / theirs["seconds"]) < BUSY
    notes = [
        f"waits for the host; kernels alone give {busy[1] / busy[0]:.2f}" if waits else None,
        ours.get("fault") and f"WRONG: {ours['fault']}",
        theirs.get("fault") and f"inductor is wrong: {theirs['fault']}",
        row["failure"] and "FAILED: " + " ".join(row["failure"].split())[:200],
    ]
    return (
        f"{f'{1 / slowdown:.2f}' if slowdown else '':4} {both('seconds', 1e3, 2):>11} ms "
        f"{both('peak', 1e-9, 2):>10} GB {both('first', 1, 0):>5} s  "
        + "; ".join([row["name"] + "*" * ("from" in theirs), *filter(None, notes)])
    )


def means(rows: list[Result]) -> Iterator[str]:
    for kind in sorted({row["kind"] for row in rows}):
        right = [row for row in rows if row["kind"] == kind and not row["warpfuse"]["fault"]]
        training = [row for row in right if row["mode"] != "inference"]
        speeds = [1 / x for row in right if (x := ratio(row, "seconds"))]
        peaks = [x for row in training if (x := ratio(row, "peak"))]
        waits = [x for row in right if (x := ratio(row, "first"))]
        for label, xs in (("× peer", speeds), ("memory in training", peaks), ("first step", waits)):
            if xs:
                spread = f"from {min(xs):.2f} to {max(xs):.2f}, of {len(xs)}"
                yield f"{kind}, {label}: geometric mean {geometric_mean(xs):.3f}, {spread}"


def losses(rows: list[Result], count: int = 15) -> Iterator[str]:
    """Ranked by the share of their row's time, since every row counts alike in a mean."""
    steps: list[tuple[float, str]] = []
    left = defaultdict[str, float](float)
    for row in rows:
        ours, alike = row["warpfuse"], defaultdict(list)
        for step in ours.get("steps", []):
            alike[step["family"], step["bytes"], str(step["operations"])].append(step)
        for group in alike.values():
            seconds, floor = (
                sum(s[key] or s["seconds"] for s in group) for key in ("seconds", "floor")
            )
            share = (seconds - floor) / ours["seconds"]
            times = f"{len(group)} × {seconds / len(group) * 1e6:.0f} µs"
            heading = f"{share:.0%} of {row['name']}: {times}, floor {floor / len(group) * 1e6:.0f}"
            steps.append((share, f"{heading}\n{group[0]['text']}"))
        for name, seconds in ours.get("aten", []):
            left[name.split()[0]] += seconds / ours["seconds"] / len(rows)
    yield "\nThe steps that lose most against their roofline:"
    yield from (text for _, text in sorted(steps, reverse=True)[:count])
    yield "\nRun by PyTorch, as a share of the mean row's time:"
    yield from (f"{share:6.2%} {name}" for name, share in profiles.by_time(left)[:count])


def summary(rows: list[Result]) -> Iterator[str]:
    timed = [row for row in rows if "seconds" in row.get("warpfuse", {})]
    yield from losses(timed)
    yield "\n× peer, time, peak memory and first step (ours/inductor's; * from an earlier run):"
    yield from map(line, sorted(rows, key=lambda row: ratio(row, "seconds") or float("inf")))
    yield from means(timed)


def chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    def matching(cases: Iterator[Case]) -> list[Case]:
        return [case for case in cases if re.search(arguments.rows, case.name.replace("×", "x"))]

    models = matching(architectures.draw(arguments.seed))[: arguments.models]
    cases = models + matching(chains.draw(arguments.seed, arguments.chains))
    return sorted(cases, key=lambda case: -case.cost)


def earlier_peers(path: Path, hardware: str) -> dict[str, Result]:
    run = json.loads(path.read_text())
    if run["hardware"] != hardware:
        print(f"{path} is from another GPU, {run['hardware']}, so inductor runs again.")
        return {}
    timed = [row for row in run["rows"] if "seconds" in row.get("inductor", {})]
    return {row["name"]: row["inductor"] | {"from": str(path)} for row in timed}


def main() -> int:
    start, arguments = time.perf_counter(), parse_arguments()
    if not (cases := chosen_cases(arguments)):
        sys.exit(f"No row matches {arguments.rows!r}.")
    if arguments.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    if any(case.kind == "models" for case in cases):
        architectures.import_libraries()
    if not arguments.tiny:
        runner.prepare_inductor()
    hardware, memory = runner.find_gpu(arguments.tiny)
    device = "cuda" if memory else "cpu"
    earlier = earlier_peers(arguments.peers, hardware) if arguments.peers else {}

    def job(case: Case) -> runner.Job:
        peers = [] if arguments.tiny or case.name in earlier else ["inductor"]
        return partial(measure, case, ["warpfuse", *peers], device, arguments.tiny)

    rows: list[Result] = []
    run = {"hardware": hardware, "torch": torch.__version__, "seed": arguments.seed, "rows": rows}
    for outcome in runner.side_by_side(
        [job(case) for case in cases],
        arguments.processes,
        rooms=max(1, memory // BYTES_PER_ROOM),
        timeout_alone=120 if arguments.tiny else 20,
        limit=arguments.limit - (time.perf_counter() - start),
    ):
        case = cases[outcome.number]
        row: Result = {
            "name": case.name,
            "kind": case.kind,
            "mode": case.mode,
            "failure": outcome.failure,
        }
        row |= {"job": {"seconds": outcome.seconds, "alone": outcome.seconds_alone}}
        row |= {"inductor": earlier[case.name]} if case.name in earlier else {}
        rows.append(row | (outcome.result or {}))
        print(f"[{time.perf_counter() - start:3.0f} s] {line(rows[-1])}", flush=True)
        arguments.output.write_text(json.dumps(run, ensure_ascii=False))
    print(*summary(rows), sep="\n")
    paused = runner.paused_seconds.value
    print(f"{hardware}: {time.perf_counter() - start:.0f} s, of which timing took {paused:.0f}.")
    return int(any(row["failure"] or row["warpfuse"]["fault"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
