"""`scaled_matmul` against the product of the dequantised operands in float64."""

import pytest
import torch
from torch import bfloat16, float16, float32, int8

import warpfuse as wf
from gradient_checks import EVERYWHERE, KERNELS, on
from quantized import E4M3, E5M2, check_product, families, operand

pytestmark = pytest.mark.both_paths
emulate_as = pytest.mark.emulate_as
ROWS, COLUMNS, BLOCKS, WHOLE = (1, 128), (128, 1), (128, 128), (-1, -1)
PAIRS = {
    "blocks": (E4M3, ROWS, E4M3, BLOCKS),
    "blocks on the left": (E5M2, BLOCKS, E4M3, COLUMNS),
    "long blocks": (E4M3, (1, 256), E5M2, (-1, 1)),
    "rows and columns": (E4M3, (1, -1), E4M3, (-1, 1)),
    "int8 blocks": (int8, ROWS, int8, COLUMNS),
    "int8 rows": (int8, (1, -1), int8, WHOLE),
    "int8 weights": (bfloat16, None, int8, (-1, 1)),
    "FP8 weights": (bfloat16, None, E4M3, BLOCKS),
    "weights on the left": (E5M2, ROWS, float16, None),
    "short blocks": (E4M3, (1, 32), E4M3, (32, 1)),
    "float by integer": (E4M3, ROWS, int8, BLOCKS),
}
DEQUANTISED = ("short blocks", "float by integer")


def check(found, a, b, on_float8_cores=True):
    """Half a unit for each operand and the result; or what a step's sums and float32 ones lose."""
    unit = max(1.5 * torch.finfo(found.dtype).eps, a.shape[-1] ** 0.5 * 2**-23)
    unit = max(unit, 2**-10) if on_float8_cores else unit
    check_product(found, a @ b, a.abs() @ b.abs(), unit)


@emulate_as("l40s", name="blocks", dtype=bfloat16)
@emulate_as("a100", name="int8 rows", dtype=bfloat16)
@emulate_as("l40s", name="FP8 weights", dtype=bfloat16)
@pytest.mark.parametrize("dtype", [bfloat16, float32])
@pytest.mark.parametrize("name", PAIRS)
@on(*EVERYWHERE)
def test_it_is_the_dequantised_product(name, dtype, device):
    m, n, k = (1088, 2048, 2048) if device == "cuda" else (136, 200, 392)
    a_type, a_block, b_type, b_block = PAIRS[name]
    *a, exact_a = operand((m, k), a_type, a_block, device)
    *b, exact_b = operand((k, n), b_type, b_block, device)
    found = wf.scaled_matmul(*a, *b, dtype)
    assert found.dtype == dtype
    check(found, exact_a, exact_b, {a_type, b_type} <= {E4M3, E5M2} and name not in DEQUANTISED)


@pytest.mark.parametrize("name", ["blocks", "long blocks", "int8 rows", "FP8 weights"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 2305), (2305, 70)),  # k is cut into parts
        ((3, 50, 257), (257, 1)),
        ((2, 1, 40, 129), (3, 129, 33)),
        ((3, 2, 5), (3, 5, 4)),
        ((4400, 256), (256, 1030)),  # the largest tile, in clusters, several times
    ],
)
@on(*KERNELS)
def test_other_shapes(name, left, right, device):
    if left[0] > 1000 and name != "blocks" and device == "cpu":
        left = (300, left[1])
    a_type, a_block, b_type, b_block = PAIRS[name]
    *a, exact_a = operand(left, a_type, a_block, device)
    *b, exact_b = operand(right, b_type, b_block, device)
    check(wf.scaled_matmul(*a, *b), exact_a, exact_b)


@on(*KERNELS)
def test_a_long_sum_keeps_its_small_terms(device):
    """Left in the FP8 tensor cores, it would stop growing at about 2^19."""
    a = torch.ones(8, 2**14, device=device)
    a[:, :4] = 448
    found = wf.scaled_matmul(a.to(E4M3), None, a.to(E4M3).T, None, float32)
    assert ((found - (a @ a.T)).abs() <= 128).all()


def gated(x, x_scales, gate, gate_scales, up, up_scales):
    def product(w, scales):
        return wf.scaled_matmul(x, x_scales, w.mT, scales.mT)

    return wf.nn.silu(product(gate, gate_scales)) * product(up, up_scales)


@pytest.mark.parametrize("block", [BLOCKS, ROWS])
@on(*KERNELS)
def test_epilogues_pair_and_reduce(block, device):
    *x, exact_x = operand((150, 256), E4M3, ROWS, device)
    (*gate, exact_gate), (*up, exact_up) = (operand((200, 256), E4M3, block, device) for _ in "gu")
    exact = torch.nn.functional.silu(exact_x @ exact_gate.T) * (exact_x @ exact_up.T)
    assert (wf.jit(gated)(*x, *gate, *up) - exact).norm() < 2**-7 * exact.norm()
    assert families(gated, *x, *gate, *up) == ["matmul"]

    @wf.jit
    def peaks(x, x_scales, w, scales, axis):
        return wf.max(wf.scaled_matmul(x, x_scales, w.mT, scales.mT, float32), axis)

    for axis in (0, 1):
        for left, exact_left in ((x, exact_x), ((exact_x.bfloat16(), None), exact_x.bfloat16())):
            exact = (exact_left.double() @ exact_up.T).amax(axis)
            assert (peaks(*left, *up, axis) - exact).norm() < 2**-10 * exact.norm()


@pytest.mark.parametrize("name", ["FP8 weights", "weights on the left"])
@on(*KERNELS)
def test_two_products_can_share_their_8_bit_operand(name, device):
    a_type, a_block, b_type, b_block = PAIRS[name]
    a, b = operand((130, 256), a_type, a_block, device), operand((256, 70), b_type, b_block, device)
    c = (a[0].flip(0), None, a[2].flip(0)) if a_block is None else a
    d = (b[0].flip(1), None, b[2].flip(1)) if b_block is None else b

    @wf.jit
    def difference(a, a_scales, b, b_scales, other):
        second = (other, None, b, b_scales) if a_scales is None else (a, a_scales, other, None)
        first = wf.scaled_matmul(a, a_scales, b, b_scales, float32)
        return first - wf.scaled_matmul(*second, float32)

    found = difference(*a[:2], *b[:2], (c if a_block is None else d)[0])
    exact = a[2] @ b[2] - c[2] @ d[2]
    assert (found - exact).norm() < 2**-16 * exact.norm()


def test_gradients_are_those_of_the_dequantised_product():
    torch.manual_seed(0)
    x, scales = torch.randn(5, 200, requires_grad=True), torch.rand(2, 7, requires_grad=True)
    w = torch.randint(-127, 127, (200, 7), dtype=int8)
    exact = x @ (w * scales.repeat_interleave(128, 0)[:200])
    found = wf.scaled_matmul(x, None, w, scales, float32)
    g = torch.randn(5, 7)
    gradients = [torch.autograd.grad(y, (x, scales), g) for y in (found, exact)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("name", PAIRS)
def test_the_plan_is_one_kernel_with_no_spills(name):
    a_type, a_block, b_type, b_block = PAIRS[name]

    def specs(dtype, block):
        scales = block and wf.spec([1 if length == -1 else 4096 // length for length in block])
        return wf.spec((4096, 4096), dtype), scales

    @wf.jit
    def linear(x, x_scales, w, scales):
        return wf.scaled_matmul(x, x_scales, w.mT, None if scales is None else scales.mT)

    arguments = (*specs(a_type, a_block), *specs(b_type, b_block and b_block[::-1]))
    report = linear.explain(*arguments, target="h100")
    if name in DEQUANTISED:
        assert report.workspace_bytes >= 4 * 4096**2
    else:
        assert report.workspace_bytes <= 2**21  # scales, transposed
        assert (report.steps[-1].family, report.steps[-1].spill_bytes) == ("matmul", 0)
    assert "library" in families(linear, *arguments, target="b200")
