"""What is stored, kept on chip or computed again, and which kernel takes an epilogue."""

import re

import pytest
import torch
import torch.nn.functional as F

import warpfuse as wf
from gradient_checks import KERNELS, on, steps_of


def capped(x):
    return wf.nn.softmax(30 * wf.tanh(x / 30))


@on(*KERNELS)
@pytest.mark.parametrize("columns", [96, 4096, 40000])
def test_a_costly_value_is_kept_from_one_pass_to_the_next(device, columns):
    x = (10 * torch.randn(5, columns)).bfloat16()
    (step,) = steps_of(capped, x)
    assert step.source.count("fast_tanh") == 1
    exact = (30 * torch.tanh(x.double() / 30)).softmax(-1)
    found = wf.jit(capped)(x.to(device)).cpu()
    torch.testing.assert_close(found.double(), exact, rtol=2**-7, atol=0)


def test_a_kept_row_is_unrolled_only_if_its_body_is_short():
    def costly(x):
        return wf.nn.softmax(wf.nn.layer_norm(wf.erf(x) * wf.sin(x) + wf.tan(x)))

    x = wf.spec((4096, 4096), wf.bfloat16)
    (short,), (long,) = steps_of(capped, x), steps_of(costly, x)
    assert "run_reduce<2>" in short.source and "run_reduce<1>" in long.source
    assert not long.spill_bytes


@on(*KERNELS)
@pytest.mark.parametrize(("offset", "folds"), [(8, True), (-3, True), (64, False)])
def test_a_sigmoid_takes_in_the_scale_and_offset_of_its_scores(device, offset, folds):
    def attend(q, k, v):
        return wf.nn.sigmoid(q @ k.mT * 0.75 - offset) @ v

    q = torch.linspace(-110, 110, 256 * 64).reshape(1, 1, 256, 64).bfloat16()
    eye = torch.eye(64)[None, None].bfloat16()
    (step,) = steps_of(attend, q, eye, eye)
    assert bool(re.search(r"fast_logistic\(.*constant", step.source)) == folds
    found = wf.jit(attend)(*(x.to(device) for x in (q, eye, eye))).cpu()
    exact = (q.double() * 0.75 - offset).sigmoid()  # its reciprocal flushes below 2^-128
    torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=2**-128)


@on(*KERNELS)
def test_an_epilogue_that_would_read_across_its_packs_runs_apart(device):
    def residual(x, w, other):
        return (x @ w) / 128 + other.mT

    x, w, other = (torch.randn(shape).half() for shape in [(8200, 16), (16, 264), (264, 8200)])
    x[0], w[:, 0] = 80, 80  # a sum that no float16 holds
    product, rest = steps_of(residual, x, w, other)
    assert "kernel of its own" in product.reason
    assert "transpose.cuh" in rest.source
    found = wf.jit(residual)(x.to(device), w.to(device), other.to(device)).cpu()
    exact = x.double() @ w.double() / 128 + other.double().mT
    torch.testing.assert_close(found.double(), exact, rtol=2**-11, atol=1e-6)


@on(*KERNELS)
def test_a_piece_of_a_concat_reads_its_rows_values_once(device):
    def halves(x, y, scale):
        return wf.concat([x * scale, y + scale], -1)

    x, y, scale = torch.randn(33, 64), torch.randn(33, 32), torch.randn(33, 1)
    (step,) = steps_of(halves, x, y, scale)
    assert step.source.count("load_pack") == 2
    found = wf.jit(halves)(x.to(device), y.to(device), scale.to(device)).cpu()
    assert torch.equal(found, torch.cat([x * scale, y + scale], -1))


@on(*KERNELS)
@pytest.mark.parametrize(("k", "family"), [(64, "matmul"), (1000, "library"), (2048, "library")])
def test_a_bias_goes_to_whichever_kernel_is_predicted_faster(device, k, family):
    def linear(x, w, bias):
        return x @ w.mT + bias

    shapes = [(16384, k), (3072, k), (3072,)]
    (step,) = steps_of(linear, *(wf.spec(shape, wf.bfloat16) for shape in shapes))
    assert step.family == family
    x, w, bias = (torch.randn(shape).bfloat16() for shape in [(2, 40, k), (72, k), (72,)])
    found = wf.jit(linear)(x.to(device), w.to(device), bias.to(device)).cpu()
    exact = x.double() @ w.double().mT + bias.double()
    torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=1e-3)


@on(*KERNELS)
def test_a_norms_gradient_computes_its_activations_slope_once(device):
    def gradients(x, weight, g):
        return wf.vjp(lambda x, w: wf.tanh(wf.nn.rms_norm(x, w)), x, weight)[1](g)

    x, weight, g = torch.randn(104000, 64), torch.randn(64), torch.randn(104000, 64)
    shared = [step for step in steps_of(gradients, x, weight, g) if "columns.cuh" in step.source]
    assert [step.source.count("= tanh(") for step in shared] == [1]
    rows = 104000 if device == "cuda" else 30000
    found = wf.jit(gradients)(x[:rows].to(device), weight.to(device), g[:rows].to(device))
    wide = [x[:rows].double().requires_grad_(), weight.double().requires_grad_()]
    result = torch.tanh(F.rms_norm(wide[0], (64,), wide[1], 1e-6))
    for ours, exact in zip(found, torch.autograd.grad(result, wide, g[:rows]), strict=True):
        assert (ours.cpu() - exact).norm() < 1e-5 * exact.norm()


def test_wide_column_sums_leave_a_narrow_rows_packs_whole():
    def gradients(x, weight, g):
        return wf.vjp(wf.nn.rms_norm, x, weight)[1](g)

    x = wf.spec((32768, 4096), wf.bfloat16)
    first = steps_of(gradients, x, wf.spec(4096, wf.bfloat16), x)[0]
    assert "columns.cuh" in first.source
    assert "pack_size = 8" in first.source


@on(*KERNELS)
@pytest.mark.parametrize("columns", [520, 1027])
def test_a_rounded_value_is_kept_in_its_own_type_and_at_a_rows_edges(device, columns):
    def normalised(x):
        return wf.nn.layer_norm(wf.nn.sigmoid(x).astype(x.dtype))

    x = torch.randn(37, columns).bfloat16()
    (step,) = steps_of(normalised, x)
    assert step.source.count("fast_logistic") == 1
    assert "kept_value<bfloat16" in step.source
    exact = F.layer_norm(x.double().sigmoid().bfloat16().double(), (columns,))
    found = wf.jit(normalised)(x.to(device)).cpu()
    torch.testing.assert_close(found.double(), exact, rtol=2**-7, atol=2**-6)


@on(*KERNELS)
@pytest.mark.parametrize("columns", [200, 1000])
def test_wider_teams_sum_the_columns_when_a_rows_loads_would_not_fit(device, columns):
    def gradients(x, weight, g, h, k):
        return wf.vjp(wf.nn.rms_norm, x, weight)[1](g * h + k)

    rows = 32000 if device == "cuda" else 2001
    x, weight = torch.randn(4, rows, columns), torch.randn(columns)
    large = wf.spec((65536, columns), wf.float32)
    first = steps_of(gradients, large, weight, large, large, large)[0]
    assert "columns.cuh" in first.source
    assert first.source.count("staged.fetch") == 4
    assert first.spill_bytes == 0
    found = wf.jit(gradients)(x[0].to(device), weight.to(device), *x[1:].to(device))
    wide = [x[0].double().requires_grad_(), weight.double().requires_grad_()]
    result = F.rms_norm(wide[0], (columns,), wide[1], 1e-6)
    exact = torch.autograd.grad(result, wide, x[1] * x[2] + x[3])
    for ours, right in zip(found, exact, strict=True):
        assert (ours.cpu() - right).norm() < 1e-5 * right.norm()


@on(*KERNELS)
def test_a_shared_divisor_overflows_only_where_a_division_does(device):
    def divided(a, b):
        return (a.astype(wf.float32) / b).astype(a.dtype).astype(wf.float32) - 1

    powers = 2.0 ** torch.arange(-126, 127)
    a, b = (powers * 1.25).bfloat16(), (powers * 1.5).bfloat16()[:, None]
    assert "fast_divide_by_shared" in steps_of(divided, a, b)[0].source
    found = wf.jit(divided)(a.to(device), b.to(device)).cpu()
    assert torch.equal(found, (a.double() / b.double()).bfloat16().float() - 1)
