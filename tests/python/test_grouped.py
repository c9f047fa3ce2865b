"""`grouped_matmul` and its gradients against a product for each group in float64."""

import itertools
import math

import pytest
import torch
from torch import bfloat16, float16, float32

import warpfuse as wf
from gradient_checks import EVERYWHERE, KERNELS, on
from quantized import E4M3, check_product, families, operand

pytestmark = pytest.mark.both_paths
emulate_as = pytest.mark.emulate_as
SIZES = (162, 0, 2577, 446, 0, 83)


def ends_of(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes)), device=device)


def by_group(x, weights, ends):
    parts = torch.tensor_split(x, ends.tolist())
    rest = x.new_zeros(len(parts[-1]), weights.shape[-1])
    return torch.cat([part @ w for part, w in zip(parts, weights, strict=False)] + [rest])


def assert_close(found, exact):
    """Within rounding of each element, or of a typical one; and zero where that is exact."""
    unit = max(torch.finfo(found.dtype).eps, 1e-5)
    typical = exact.square().mean(-1, keepdim=True).sqrt()
    assert ((found - exact).abs() <= unit * (exact.abs() + typical)).all()


@emulate_as("l40s", dtype=bfloat16)
@pytest.mark.parametrize(
    ("dtype", "transposed"), [(bfloat16, False), (float16, True), (float32, False)]
)
@on(*EVERYWHERE)
def test_values_and_gradients_with_empty_groups(dtype, transposed, device):
    k, n = (1024, 1160) if device == "cuda" else (72, 40)
    ends = ends_of(SIZES, device)
    x, g = (torch.randn(sum(SIZES) + 200, width, device=device).to(dtype) for width in (k, n))
    w = torch.randn(len(SIZES), *((n, k) if transposed else (k, n)), device=device).to(dtype)
    x[sum(SIZES) :] = g[sum(SIZES) :] = math.nan

    def results(product, x, w):
        y = product(
            x.requires_grad_(), w.requires_grad_().mT if transposed else w.requires_grad_(), ends
        )
        return y.detach(), *torch.autograd.grad(y, (x, w), g.to(y.dtype))

    found = results(wf.grouped_matmul, x.clone(), w.clone())
    for ours, exact in zip(found, results(by_group, x.double(), w.double()), strict=True):
        assert_close(ours, exact)


@pytest.mark.parametrize(
    ("sizes", "k", "n"),
    [((1,), 1, 1), ((0, 0), 8, 8), ((1,) * 150, 13, 7), ((128, 129, 127, 64), 130, 600)],
)
@on(*KERNELS)
def test_other_shapes_and_second_derivatives(sizes, k, n, device):
    ends = ends_of(sizes, device)
    x = torch.randn(max(sum(sizes), 1), k, device=device).bfloat16()
    w = torch.randn(len(sizes), k, n, device=device).bfloat16()
    g, h = torch.randn_like(x[:, :1].expand(-1, n)), torch.randn_like(w)

    def results(product, x, w, g):
        y = product(x.requires_grad_(), w.requires_grad_(), ends)
        [dw] = torch.autograd.grad(y, w, g.requires_grad_(), create_graph=True)
        return y, dw, *torch.autograd.grad(dw, (x, g), h.to(dw.dtype))

    exact = results(by_group, x.double(), w.double(), g.double())
    for ours, right in zip(results(wf.grouped_matmul, x, w, g), exact, strict=True):
        assert_close(ours, right)


@emulate_as("l40s", block=(128, 128))
@pytest.mark.parametrize("block", [(128, 128), (-1, 1)])
@on(*EVERYWHERE)
def test_float8(block, device):
    sizes = SIZES if device == "cuda" else (162, 0, 77)
    ends = ends_of(sizes, device)
    x, x_scales, exact_x = operand((sum(sizes) + 5, 300), E4M3, (1, 128), device)
    w, w_scales, exact_w = operand((len(sizes), 300, 392), E4M3, block, device)
    found = wf.grouped_matmul(x, w, ends, x_scales, w_scales)
    assert found.dtype == bfloat16
    check_product(
        found, by_group(exact_x, exact_w, ends), by_group(exact_x.abs(), exact_w.abs(), ends), 2**-7
    )


def experts(x, gate, up, ends):
    return wf.nn.silu(wf.grouped_matmul(x, gate, ends)) * wf.grouped_matmul(x, up, ends)


@on(*KERNELS)
def test_epilogues_reach_every_row(device):
    ends = ends_of((70, 0, 131), device)
    x = torch.randn(224, 64, device=device).bfloat16()
    gate, up = torch.randn(2, 3, 64, 200, device=device).bfloat16()
    y, z = (by_group(x.double(), w.double(), ends) for w in (gate, up))
    assert_close(wf.jit(experts)(x, gate, up, ends), torch.nn.functional.silu(y) * z)
    for epilogue in (lambda y: y.mT + 1, lambda y: (y + 1).sum(1), lambda y: (y + 1).sum(0)):
        run = wf.jit(lambda x, w, ends, f=epilogue: f(wf.grouped_matmul(x, w, ends)))
        assert_close(run(x, gate, ends), epilogue(y))


@pytest.mark.gpu
def test_an_expert_far_into_the_weights():
    w = torch.empty(512, 2048, 4096, device="cuda", dtype=bfloat16)
    x = torch.randn(300, 2048, device="cuda", dtype=bfloat16)
    w[300].normal_()
    ends = torch.where(torch.arange(512, device="cuda") < 300, 0, 300)
    assert_close(wf.grouped_matmul(x, w, ends), x.double() @ w[300].double())


@pytest.mark.parametrize("ends", [[5, 3], [-1, 4], [2, 9]])
@on(*EVERYWHERE)
def test_ends_out_of_order_or_range_raise(ends, device):
    x = torch.ones(8, 8, device=device, dtype=bfloat16)
    with pytest.raises(wf.Error, match="out of range"):
        wf.grouped_matmul(x, x.expand(2, 8, 8), torch.tensor(ends, device=device))
        wf.synchronize()


def test_bad_arguments():
    x, w, ends = torch.ones(8, 4), torch.ones(2, 4, 3), torch.tensor([2, 8])
    for arguments, message in [
        ((x, w[0], ends), r"\[groups, k, n\]"),
        ((x, w, ends[:1]), r"the ends \[1\]"),
        ((x, w, ends.float()), "the ends"),
        ((x.int(), w, ends), "floats"),
        ((x, w[:1].expand(2**14 + 1, 4, 3), ends[:1].expand(2**14 + 1)), "up to 16384 groups"),
    ]:
        with pytest.raises(wf.Error, match=message):
            wf.grouped_matmul(*arguments)


def test_the_plan_pads_and_spills_nothing():
    x, w = wf.spec((65536, 2048), bfloat16), wf.spec((128, 2048, 1536), bfloat16)
    ends = wf.spec((128,), wf.int32)

    def loss(x, w, ends):
        return wf.sum(wf.grouped_matmul(x, w, ends)[:, ::2] ** 2)

    assert families(experts, x, w, w, ends).count("matmul") == 1
    narrow = (
        wf.spec(x.shape, E4M3),
        wf.spec((65536, 16)),
        wf.spec(w.shape, E4M3),
        wf.spec((128, 16, 12)),
    )

    def paired(ends, x, x_scales, gate, gate_scales, up, up_scales):
        return wf.grouped_matmul(x, gate, ends, x_scales, gate_scales) * wf.grouped_matmul(
            x, up, ends, x_scales, up_scales
        )

    assert families(paired, ends, *narrow, *narrow[2:]).count("matmul") == 1
    assert "library" in families(experts, x, w, w, ends, target="b200")
    assert families(wf.grad(loss, (0, 1)), x, w, ends).count("matmul") == 3
    report = wf.grouped_matmul.explain(x, w, ends, target="h100")
    assert report.workspace_bytes < 2**16
    assert not any(step.spill_bytes for step in report.steps)
