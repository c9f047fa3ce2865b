"""A training step of the transformers library's models, through `torch.compile`."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from architectures import text_model
from runner import CORES, in_new_process, roomy
from steps import Case, errors, fault, forward
from table import Cells, Row, Settings, verdict
from timing import quiet, race, wall_time

FIRST_STEP_TARGET = 0.5


def first_step(case: Case, backend: str, settings: Settings) -> float:
    """For a process that has compiled nothing, since Dynamo is quicker the second time."""
    import torch._inductor.config

    torch._inductor.config.compile_threads = CORES
    step = case.step(settings.device, settings.tiny)
    step()  # starts CUDA and its libraries
    run = partial(step, torch.compile(forward, backend=backend))
    with quiet():
        return wall_time(run)


def exact_results(case: Case, settings: Settings) -> dict[str, Any]:
    """In `float32` PyTorch keeps each layer's scores, which would fill the GPU."""
    step = case.step(settings.device, settings.tiny)
    step.model.gradient_checkpointing_enable({"use_reentrant": False})
    return step.exact()


def warm_steps(case: Case, backends: list[str], settings: Settings) -> dict[str, float]:
    exact = exact_results(case, settings)
    torch.cuda.empty_cache()
    step = case.step(settings.device, settings.tiny)
    usual = errors(step(), exact)
    steps: dict[str, Callable[[], Any]] = {
        backend: partial(step, torch.compile(forward, backend=backend)) for backend in backends
    }
    for run in steps.values():
        run()
    if wrong := fault(errors(steps["warpfuse"](), exact), usual):
        raise ValueError(wrong)
    return race(steps | ({"eager": step} if "eager" in settings.peers else {}), settings.timer)


@roomy()
def measure(case: Case, target: float, settings: Settings) -> Cells:
    import transformers.models.llama.modeling_llama  # noqa: F401  Once, and not in each fork.

    backends = ["warpfuse", *(["inductor"] if "inductor" in settings.peers else [])]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        for cache in ("WARPFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[cache] = f"{empty}/{cache}"
        first = {who: in_new_process(partial(first_step, case, who, settings)) for who in backends}
        warm = warm_steps(case, backends, settings)

    cells = {f"{who.capitalize()}, ms": f"{seconds * 1e3:.1f}" for who, seconds in warm.items()}
    cells["First step, s"] = ", ".join(f"{who} {seconds:.1f}" for who, seconds in first.items())
    if "inductor" not in warm:
        return cells
    speed, wait = warm["inductor"] / warm["warpfuse"], first["warpfuse"] / first["inductor"]
    return cells | {
        "× inductor": f"{speed:.3f}",
        "Target": f"{target:.2f}",
        "Holds": verdict(speed >= target),
        "First step, of inductor's": f"{wait:.2f}",
        f"Within {FIRST_STEP_TARGET}": verdict(wait <= FIRST_STEP_TARGET),
    }


def row(
    label: str, name: str, layers: int, batch: int, length: int, target: float, **sizes: Any
) -> Row:
    build = partial(text_model, name, layers, batch, length, **sizes)
    case = Case(f"{label}, {batch}×{length} tokens", "models", "training", build)
    return Row(case.name, partial(measure, case, target))


ROWS = [
    row("GPT-2 small", "gpt2", 12, 16, 1024, 1.15),
    row("Llama, 8 layers of 2048", "llama", 8, 4, 4096, 1.05, vocab_size=128256),
]
