"""A whole model's decoding step, which should take as long as reading its weights."""

import json
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch

from runner import JobFailed, roomy
from table import Cells, Row, Settings, verdict
from timing import quiet, race

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000,
}
TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
PROMPT_TOKENS, NEW_TOKENS = 128, 256
RUNS = 3
TARGET = 0.75


def copy_rate(settings: Settings) -> float:
    """Bytes read and written in a second."""
    source = torch.randn(2**10 if settings.tiny else 2**28, device=settings.device)
    copy = partial(torch.empty_like(source).copy_, source)
    seconds = race({"copy": copy}, settings.timer)["copy"]
    return float(2 * source.nbytes / seconds)


def decode(settings: Settings) -> tuple[float, int]:
    """The seconds that a token takes, and the bytes of weights that it reads."""
    with tempfile.TemporaryDirectory() as folder, roomy(), quiet():
        config = LLAMA_3_8B | (TINY if settings.tiny else {})
        Path(folder, "config.json").write_text(json.dumps(config))
        options = ["--random-weights", "--time", f"--tokens={2 if settings.tiny else NEW_TOKENS}"]
        prompt = map(str, range(PROMPT_TOKENS))
        run = subprocess.run(
            [settings.build / "examples/llama/llama", *options, folder, *prompt],
            capture_output=True,
            text=True,
        )
    found = re.search(r"(\S+) ms and (\d+) bytes", run.stderr)
    if run.returncode != 0 or not found:
        raise JobFailed(run.stderr.strip() or f"llama ended with code {run.returncode}")
    return float(found[1]) / 1e3, int(found[2])


def measure(settings: Settings) -> Cells:
    rounds = [(*decode(settings), copy_rate(settings)) for _ in range(RUNS)]
    seconds, weight_bytes, copy = (median(column) for column in zip(*rounds, strict=True))
    rate = weight_bytes / seconds
    return {
        "ms a token": f"{seconds * 1e3:.2f}",
        "GB a token": f"{weight_bytes / 1e9:.2f}",
        "TB/s": f"{rate / 1e12:.2f}",
        "Of copy": f"{rate / copy:.3f}",
        "Target, of copy": f"{TARGET:.2f}",
        "Holds": verdict(rate / copy >= TARGET),
    }


NAME = f"`examples/llama`, Llama-3-8B's shape, batch 1, {NEW_TOKENS} tokens after {PROMPT_TOKENS}"
ROWS = [Row(NAME, measure)]
