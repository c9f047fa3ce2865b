"""What a few of the wide suite's cases cost on an H200, planned on meta tensors."""

from functools import partial

import pytest
import torch

import architectures
import chains
import warpfuse as wf
import warpfuse.torch
from steps import Case, forward


def chain(mode, shape, *layers, **options):
    return Case("", "", mode, partial(chains.build, layers, shape, mode == "training"), **options)


CASES = {
    "llama": Case("", "", "training", partial(architectures.text_model, "llama", 1, 2, 4096)),
    "batch norm": chain(
        "training",
        [128, 64, 112, 112],
        ("Conv2d", 64, 64, 3, 1, 1),
        ("BatchNorm2d", 64),
        ("ReLU",),
        channels_last=True,
    ),
    "group norm": chain(
        "inference", [8, 128, 129, 129], ("GroupNorm", 32, 128), ("SiLU",), ("Upsample", None, 2)
    ),
    "odd rows": chain(
        "inference",
        [64, 1001, 1027],
        ("LayerNorm", 1027),
        ("Linear", 1027, 3072),
        ("GELU",),
        ("Softmax", -1),
    ),
}


@pytest.mark.parametrize(
    ("name", "launches", "traffic", "workspace", "peak"),
    [
        ("llama", 72, 10.5, 0.7, 2.4),
        ("batch norm", 14, 2.7, 0.23, 1.13),
        ("group norm", 4, 0.35, 0.08, 0.27),
        ("odd rows", 5, 1.8, 0.6, 1.05),
    ],
)
def test_a_step_stays_within_its_launches_and_gigabytes(name, launches, traffic, workspace, peak):
    """The bounds are about a tenth above the plans."""
    torch.compiler.reset()
    step = CASES[name].step("meta")
    with wf.torch.record("h200") as recording:
        step(torch.compile(forward, backend="warpfuse", dynamic=False, fullgraph=True))
    steps = [each for plan in recording.plans for each in plan.steps]
    assert all("convolution" in operation for operation in recording.left_to_pytorch), recording
    assert len(steps) <= launches, recording
    assert sum(each.bytes for each in steps) <= traffic * 1e9, recording
    assert max(plan.workspace_bytes for plan in recording.plans) <= workspace * 1e9, recording
    assert recording.peak_bytes <= peak * 1e9, recording
