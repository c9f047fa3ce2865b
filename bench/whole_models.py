"""A training step of the transformers library's models, through `torch.compile`."""

import copy
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

import torch

from table import Cells, Row, Settings, verdict
from timing import LONG_HEAD_START, device_time, race, wall_time
from worker import JobFailed, Worker

# Each has a configuration, the shape of a batch, and a target.
MODELS: dict[str, tuple[dict[str, Any], tuple[int, int], float]] = {
    "GPT-2 small": (
        {"model_type": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        (16, 1024),
        1.15,
    ),
    "Llama, 8 layers of 2048": (
        {
            "model_type": "llama",
            "num_hidden_layers": 8,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 128256,
            "max_position_embeddings": 4096,
        },
        (4, 4096),
        1.05,
    ),
}
TINY = {"num_hidden_layers": 1, "hidden_size": 192, "vocab_size": 99}
FIRST_STEP_TARGET = 0.5
TIMEOUT_SECONDS = 400


def step(model: Any, tokens: Any) -> list[Any]:
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def check(ours: list[Any], eager: list[Any], exact: list[Any]) -> None:
    """The loss and each gradient may be twice as far from float32's as eager's are."""
    for number, (*found, right) in enumerate(zip(ours, eager, exact, strict=True)):
        error, usual = ((x - right).norm() / right.norm() for x in found)
        if not error <= 2 * usual + 1e-3:
            raise ValueError(f"result {number} is off by {error:.2g}, and eager's by {usual:.2g}")


def run(name: str, device: str, tiny: bool, peers: list[str]) -> dict[str, dict[str, float]]:
    import transformers

    settings, shape, _ = MODELS[name]
    config = transformers.AutoConfig.for_model(**settings | (TINY if tiny else {}))
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (2, 8) if tiny else shape)
    exact, eager = step(copy.deepcopy(model).float(), tokens), step(model, tokens)

    # Warpfuse goes first, so it pays for importing what the two back ends share.
    backends = ["warpfuse", *(["inductor"] if "inductor" in peers else [])]
    steps = {b: partial(step, torch.compile(model, backend=b), tokens) for b in backends}
    first = {backend: wall_time(steps[backend]) for backend in backends}
    check(steps["warpfuse"](), eager, exact)
    if "eager" in peers:
        steps["eager"] = partial(step, model, tokens)
    timer = partial(device_time, head_start=LONG_HEAD_START) if device == "cuda" else wall_time
    return {"first": first, "warm": race(steps, timer)}


def measure(name: str, settings: Settings, worker: Worker) -> Cells:
    worker.close()  # for its memory
    arguments = json.dumps([name, settings.device, settings.tiny, list(settings.peers)])
    with tempfile.TemporaryDirectory() as empty:
        caches = ("WARPFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        environment = os.environ | {cache: f"{empty}/{cache}" for cache in caches}
        environment.pop("TORCHINDUCTOR_COMPILE_THREADS", None)
        child = subprocess.run(
            [sys.executable, __file__, arguments],
            env=environment,
            stdout=subprocess.PIPE,
            timeout=TIMEOUT_SECONDS,
        )
    if child.returncode != 0:
        raise JobFailed(f"the process ended with code {child.returncode}")
    times = json.loads(child.stdout.splitlines()[-1])
    first, warm, target = times["first"], times["warm"], MODELS[name][2]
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


ROWS = [
    Row(f"{name}, {batch}×{length} tokens", partial(measure, name))
    for name, (_, (batch, length), _) in MODELS.items()
]

if __name__ == "__main__":
    print(json.dumps(run(*json.loads(sys.argv[1]))))
