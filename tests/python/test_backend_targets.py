"""What the `torch.compile` back end leaves to PyTorch on each GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex

import warpfuse as wf
import warpfuse.torch
from backend_checks import compiled, fresh, leaves, with_gradients  # noqa: F401

pytestmark = pytest.mark.usefixtures("fresh")
FORWARD = "aten._scaled_dot_product_efficient_attention.default"
BACKWARD = "aten._scaled_dot_product_efficient_attention_backward.default"


def choices(function, target, *inputs):
    """What was left to PyTorch, and the families of the other steps."""
    with wf.torch.record(target) as recording:
        result = function(*inputs)
        if result.requires_grad:
            result.backward(torch.empty_like(result))
    families = {step.family for plan in recording.plans for step in plan.steps}
    return recording.left_to_pytorch, families


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def heads(dtype=torch.bfloat16, size=64):
    return leaves((2, 4, 256, size), *[(2, 2, 256, size)] * 2, device="meta", dtype=dtype)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 64), (torch.bfloat16, 512)])
def test_attention_that_has_no_kernel_is_left(dtype, size):
    def function(q, k, v, shown):
        return F.scaled_dot_product_attention(q, k, v, shown, enable_gqa=True)

    shown = meta(2, 1, 1, 256, dtype=torch.bool)
    left, families = choices(compiled(function), "h100", *heads(dtype, size), shown)
    assert sorted(left) == [FORWARD, BACKWARD]
    assert "no faster kernel" in left[FORWARD]
    assert not families & {"attention", "library"}


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 64), (torch.bfloat16, 512)])
def test_attention_that_has_only_a_forward_kernel_is_taken_in_inference(dtype, size):
    function = compiled(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True))
    left, families = choices(function, "h100", *(x.detach() for x in heads(dtype, size)))
    assert not left
    assert "attention" in families


def test_plain_attention_is_left_on_a_b200_alone():
    function = compiled(causal)
    for target in "rtx3090", "b200", "rtx3090":
        left, families = choices(function, target, *heads())
        assert sorted(left) == [FORWARD, BACKWARD] * (target == "b200")
        assert ("attention" in families) == (target != "b200")


def test_a_b200_keeps_flex_attention(monkeypatch):
    def function(q, k, v):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + (j - i), enable_gqa=True)

    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    left, families = choices(compiled(function), "b200", *(x.detach() for x in heads()))
    assert not left
    assert "attention" in families


def grouped():
    ends = meta(4, dtype=torch.int32)
    return torch._grouped_mm, meta(512, 256), meta(4, 256, 256).mT, ends


def in_fp8():
    def function(a, b, scale):
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)

    return function, *[meta(256, 256, dtype=torch.float8_e4m3fn)] * 2, meta(dtype=torch.float32)


def in_int8():
    return lambda a, b: torch._int_mm(a, b.T), *[meta(256, 256, dtype=torch.int8)] * 2


@pytest.mark.parametrize(
    ("product", "taken", "refused"),
    [
        (grouped, ["a100", "rtx5090"], ["b200"]),
        (in_fp8, ["l40s", "rtx5090"], ["a100", "b200"]),
        (in_int8, ["rtx3090"], ["b200"]),
    ],
)
def test_a_product_is_taken_where_it_has_a_kernel(product, taken, refused):
    function, *inputs = product()
    function = compiled(lambda *arrays, function=function: function(*arrays))
    for target in taken:
        left, families = choices(function, target, *inputs)
        assert not left
        assert "matmul" in families
    for target in refused:
        left, families = choices(function, target, *inputs)
        assert list(left.values()) == [f"Warpfuse has no kernel for this product on {target}"]
        assert not families


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 64), (torch.bfloat16, 512)])
def test_pytorchs_attention_runs_between_our_kernels(dtype, size):
    def function(q, k, v):
        shown = torch.arange(99, device="cuda") % 3 != torch.arange(99, device="cuda")[:, None]
        return F.scaled_dot_product_attention(-q, k, v, shown) * 2

    inputs = leaves(*[(2, 4, 99, size)] * 3, device="cuda", dtype=dtype)
    with wf.torch.record() as recording:
        found = with_gradients(compiled(function), *inputs)
    assert len(recording.left_to_pytorch) == 2
    assert all("no faster kernel" in why for why in recording.left_to_pytorch.values())
    tolerance = 2e-5 if dtype == torch.float32 else 0.04
    expected = with_gradients(function, *inputs)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
