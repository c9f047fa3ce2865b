"""Grouped and 8-bit products, through the `torch.compile` back end."""

import pytest
import torch

import warpfuse as wf
import warpfuse.torch
from backend_checks import assert_agrees, compiled, fresh, leaves  # noqa: F401
from emulator import emulated, uncompiled

pytestmark = pytest.mark.usefixtures("fresh")


@pytest.fixture(autouse=True)
def on_hopper(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("PyTorch's own kernels, which are the reference, need Hopper")


def planned(function, *inputs):
    with wf.torch.record("h100") as recording:
        result = compiled(function)(*inputs)
    assert not recording.left_to_pytorch
    return result, [step.family for plan in recording.plans for step in plan.steps]


GROUPED = {
    "rows": [(48, 32), (3, 32, 16)],
    "k": [(16, 48), (48, 32)],
    "columns": [(3, 16, 32), (32, 48)],
    "batch": [(3, 16, 32), (3, 32, 24)],
}


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_products(device, name):
    ends = None if name == "batch" else torch.tensor([16, 24, 48], dtype=torch.int32, device=device)
    inputs = leaves(*GROUPED[name], device=device, dtype=torch.bfloat16)
    with uncompiled():
        assert_agrees(lambda a, b: torch._grouped_mm(a, b, ends), *inputs, tolerance=0.04)


@pytest.mark.parametrize("by_line", [False, True])
def test_a_scaled_product_takes_its_epilogue(device, by_line):
    def function(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b.T, scale_a, scale_b, bias, out_dtype=torch.bfloat16).relu()

    a, b = (torch.randn(n, 128, device=device).to(torch.float8_e4m3fn) for n in (256, 128))
    shapes = [(256, 1), (1, 128)] if by_line else [(), ()]
    scales = [torch.rand(shape, device=device) for shape in shapes]
    bias = torch.randn(128, device=device, dtype=torch.bfloat16)
    found, families = planned(function, a, b, *scales, bias)
    exact = (a.float() @ b.float().T * scales[0] * scales[1] + bias).relu()
    torch.testing.assert_close(found.float(), exact, rtol=0.01, atol=0.02)
    assert families == ["matmul"]


def test_products_of_bytes_are_exact(device):
    a, b = torch.randint(100, 128, (2, 32, 2048), dtype=torch.int8, device=device)
    exact = (a.double() @ b.double().T).int()
    with emulated():
        found, _ = planned(lambda a, b: torch._int_mm(a, b.T) * 0.5, a, b)
        assert torch.equal(found, exact * 0.5)
        short, _ = planned(torch._int_mm, a[:, :1024].contiguous(), b[:, :1024].contiguous().T)
    assert torch.equal(short, (a[:, :1024].double() @ b[:, :1024].double().T).int())
    with wf.torch.record() as recording:
        assert torch.equal(compiled(torch._int_mm)(a, b.T), exact)
    assert list(recording.left_to_pytorch) == ["aten._int_mm.default"]


def test_a_router_and_its_experts_are_one_plan(device):
    def function(x, weights, experts):
        ends = torch.histc(experts.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
        return torch._grouped_mm(x[experts.argsort(stable=True)], weights.mT, ends).tanh()

    inputs = leaves((64, 32), (4, 16, 32), device=device, dtype=torch.bfloat16)
    with uncompiled():
        assert_agrees(function, *inputs, torch.arange(64, device=device) % 4, tolerance=0.04)


@pytest.mark.parametrize("by_inverse", [False, True])
def test_rows_that_a_sort_moves_are_gathered_in_both_passes(device, by_inverse):
    def function(x, experts):
        order = experts.sort(stable=True)[1]
        y = x[order // 2] * torch.arange(len(order), device=device)[:, None]
        if by_inverse:
            inverse = torch.empty_like(order)
            inverse[order] = torch.arange(len(order), device=device)
            return y[inverse]
        unsorted = torch.zeros_like(y)
        unsorted[order] = y
        return unsorted

    with wf.torch.record("h100") as recording:
        assert_agrees(
            function, *leaves((6, 8), device=device), torch.randint(3, (12,), device=device)
        )
    steps = [step for plan in recording.plans for step in plan.steps]
    scattered = [array for step in steps if "scatter" in step.operations for array in step.writes]
    assert scattered and all(len(array.shape) == 1 for array in scattered)


@pytest.mark.parametrize("experts", [256, 257])
def test_experts_are_sorted_as_bytes(device, experts):
    def function(scores):
        return scores.topk(2)[1].flatten().sort(stable=True)

    scores = torch.randn(3000, experts, device=device)
    scores[::7, -1] = 9
    with wf.torch.record("h100") as recording:
        torch.testing.assert_close(tuple(compiled(function)(scores)), tuple(function(scores)))
    *_, last = (step for step in recording.plans[0].steps if step.family == "library")
    assert (last.reads[0].dtype == wf.uint8) == (experts == 256)
