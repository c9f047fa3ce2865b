"""Where a compiled step's time goes: by Warpfuse's steps, and by CUDA's kernels."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

import warpfuse as wf
import warpfuse.torch
from timing import Contender, quiet, synchronize
from warpfuse.torch._segment import Segment

wanted: list[list[wf.Report]] = []  # where the reports go, while `plan_steps` runs


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """What is compiled inside will profile its plans, whenever `plan_steps` runs it."""
    plain = Segment.box

    def box(segment: Segment, *arguments: Any) -> list[Any]:
        for plans in wanted:
            given = segment.like, *arguments
            on_gpu = segment.device.type == "cuda"
            report = segment.profile if on_gpu else partial(segment.explain, target="h200")
            with torch.no_grad(), torch._C._DisableAutocast():
                plans.append(report(*given, out=segment.out_for(given)))
        return plain(segment, *arguments)

    with mock.patch.object(Segment, "box", box):
        yield


def plan_steps(run: Contender) -> dict[str, Any]:
    """Each step of each plan, in order. With no GPU, the times are those predicted for an H200."""
    plans: list[wf.Report] = []
    wanted.append(plans)
    try:
        with quiet(), wf.torch.record() as recording:
            run()
    finally:
        wanted.clear()
    steps = [
        {
            "plan": number,
            "family": step.family,
            "seconds": step.seconds * step.runs,
            "floor": step.share and step.share * step.seconds * step.runs,
            "bytes": step.bytes,
            "flops": step.flops,
            "operations": step.operations,
            "text": text.rstrip(),
        }
        for number, plan in enumerate(plans)
        for step, text in zip(
            plan.steps, re.split(r"\n(?= {0,3}\d+  )", str(plan))[1:], strict=True
        )
    ]
    workspaces = [plan.workspace_bytes for plan in plans]
    return {"steps": steps, "workspaces": workspaces, "left": recording.left_to_pytorch}


def kernels(run: Contender) -> dict[str, Any]:
    """Names with their seconds: the kernels in order, and the ATen operations that ran any."""
    with torch.profiler.profile():
        run()  # The profiler is slow to start, which the others need not wait for.
        synchronize()
    with quiet(), torch.profiler.profile(record_shapes=True) as profile:
        run()
        synchronize()
    timeline, operations = [], defaultdict[str, float](float)
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.device_type.name == "CUDA" and not event.is_user_annotation:
            timeline.append((event.name[:160], event.time_range.elapsed_us() / 1e6))
        outermost, caller = None, event
        while event.kernels and caller:
            outermost = caller if caller.name.startswith("aten::") else outermost
            caller = caller.cpu_parent
        if outermost:
            shapes = " ".join("×".join(map(str, s)) for s in outermost.input_shapes if s)
            operations[f"{outermost.name} {shapes}"] += sum(k.duration for k in event.kernels) / 1e6
    totals = defaultdict[str, float](float)
    for name, seconds in timeline:
        totals[name] += seconds
    return {"timeline": timeline, "top": by_time(totals), "aten": by_time(operations)}


def by_time(seconds: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(seconds.items(), key=lambda item: -item[1])
