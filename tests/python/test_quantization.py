"""`quantize` and `scaled_matmul` against their definitions in float64."""

import contextlib
import math

import pytest
import torch

import warpfuse as wf
from emulator import emulated

E4M3 = torch.float8_e4m3fn


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with emulated() if request.param == "emulator" else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


def expanded(scales, block, shape):
    for axis, length in zip((-2, -1), block, strict=True):
        scales = scales.repeat_interleave(shape[axis] if length == -1 else length, axis)
    return scales[..., : shape[-2], : shape[-1]].double()


def uneven(shape, block, device):
    """Every block has a size of its own."""
    pairs = zip(shape[-2:], block, strict=True)
    counts = [1 if length == -1 else math.ceil(n / length) for n, length in pairs]
    sizes = expanded(torch.randn(*shape[:-2], *counts).mul(2).exp(), block, shape)
    return (torch.randn(shape) * sizes).to(device, torch.bfloat16)


@pytest.mark.parametrize(
    ("dtype", "block"),
    [(E4M3, (1, 128)), (E4M3, (128, 128)), (torch.float8_e5m2, (-1, 1)), (torch.int8, (1, -1))],
)
def test_each_block_is_scaled_to_the_types_range(dtype, block, device):
    x = uneven((2, 130, 300), block, device)
    values, scales = wf.quantize(x, dtype, block)
    window = [n if length == -1 else length for n, length in zip(x.shape[1:], block, strict=True)]
    peaks = torch.nn.functional.max_pool2d(x.float().abs(), window, ceil_mode=True)
    limit = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    torch.testing.assert_close(scales, peaks / limit, rtol=2e-7, atol=0)

    each = expanded(scales, block, x.shape)
    exact = x.double() / each
    if dtype == torch.int8:
        half_step = 0.5
    else:
        half_step = exact.abs().clamp(min=torch.finfo(dtype).tiny) * torch.finfo(dtype).eps / 2
    assert ((values.double() - exact).abs() <= half_step * (1 + 1e-4)).all()
    assert torch.equal(wf.dequantize(values, scales), (values.double() * each).float())


def test_zeros_infinities_and_empty_arrays(device):
    x = torch.tensor([[0, 0], [1, math.inf], [math.nan, 1], [465, -1]], device=device)
    values, scales = wf.quantize(x, E4M3, (1, -1))
    assert values[0].tolist() == [0, 0] and 0 < scales[0] < math.inf
    assert wf.dequantize(values, scales)[1:3].isnan().all()
    assert wf.astype(x, E4M3)[3].tolist() == [448, -1]
    assert wf.quantize(x[3:], E4M3)[1].shape == (1, 1)
    values, scales = wf.quantize(x[:0], torch.int8, (1, -1))
    assert wf.scaled_matmul(values, scales, x.T, None).shape == (0, 4)
    assert not wf.scaled_matmul(values.T, scales.T, values, scales).any()


def test_power_of_two_scales_are_the_least_that_do_not_saturate(device):
    peaks = torch.tensor([448, 449, 447, 224, 3e38, 1e-30, 0.7], device=device)
    _, scales = wf.quantize(peaks[:, None].repeat(1, 64), E4M3, (1, 32), power_of_two=True)
    expected = torch.tensor([2.0 ** math.ceil(math.log2(peak / 448)) for peak in peaks.tolist()])
    assert torch.equal(scales.cpu(), expected[:, None].repeat(1, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("left", "right"),
    [((1, 128), (128, 128)), ((1, -1), (-1, 1)), ((-1, -1), (32, 1)), (None, (-1, 1))],
)
def test_a_scaled_product_is_the_dequantised_one(left, right, dtype, device):
    m, n, k = (1088, 2048, 2048) if device == "cuda" else (136, 200, 392)

    def operand(shape, block, dtype):
        x = uneven(shape, block or (1, -1), device)
        if block is None:
            return x, None, x.double()
        values, scales = wf.quantize(x, dtype, block)
        return values, scales, values.double() * expanded(scales, block, shape)

    (*a, exact_a), (*b, exact_b) = operand((m, k), left, E4M3), operand((k, n), right, torch.int8)
    found = wf.scaled_matmul(*a, *b, dtype)
    assert found.dtype == dtype
    # Half a unit for each operand and the result, or a float32 sum's usual error.
    bound = (1.5 * 2**-7 if dtype == torch.bfloat16 else k**0.5 * 2**-23) * (
        exact_a.abs() @ exact_b.abs()
    )
    exact = exact_a @ exact_b
    assert ((found - exact).abs() <= bound).all()
    assert (found - exact).norm() <= 4 * torch.finfo(dtype).eps * exact.norm()


def test_the_ends_of_the_range(device):
    for dtype in (torch.float16, torch.float32):
        x = torch.tensor([torch.finfo(dtype).min], dtype=dtype, device=device)
        assert torch.equal(wf.dequantize(*wf.quantize(x, E4M3, power_of_two=True), dtype), x)
    large, small = (torch.full((2, 4), size, device=device) for size in (1e36, 1e-30))
    product = wf.scaled_matmul(*wf.quantize(large, E4M3), *wf.quantize(small.T, E4M3))
    torch.testing.assert_close(product, torch.full_like(product, 4e6))


def test_quantising_passes_no_gradient():
    x = torch.randn(4, 64, requires_grad=True)
    assert not any(part.requires_grad for part in wf.quantize(x, E4M3, (1, 32)))


def families(function, *specs):
    return [step.family for step in wf.jit(function).explain(*specs, target="h100").steps]


def test_quantising_joins_the_kernel_that_makes_the_values():
    x = wf.spec((8192, 4096), wf.bfloat16)
    assert families(lambda x: wf.quantize(wf.nn.rms_norm(x), E4M3, (1, -1)), x) == ["reduce"]
    assert families(lambda g, u: wf.quantize(wf.nn.silu(g) * u, E4M3, (1, 128)), x, x) == ["reduce"]


def test_scales_of_rows_and_columns_join_the_product():
    x, w = wf.spec((4096, 4096), wf.bfloat16), wf.spec((4096, 4096), wf.int8)
    scales = wf.spec((4096, 1))
    assert families(lambda x, w, s: wf.scaled_matmul(x, None, w.mT, s.mT), x, w, scales) == [
        "map",
        "matmul",
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: wf.quantize(x, wf.float16), "not float32 into float16"),
        (lambda x: wf.quantize(x, E4M3, (1, 100)), "power of two"),
        (lambda x: wf.quantize(x, E4M3, (1, 0)), "power of two"),
        (lambda x: wf.quantize(x, E4M3, (1, 1, 1)), "more axes"),
        (lambda x: wf.dequantize(x, x[:, :4]), r"\[8, 4\] do not fit values of shape \[8, 300\]"),
        (lambda x: wf.dequantize(x, x[:, 0]), "do not fit"),
        (lambda x: wf.dequantize(x[:0], x[:7, :9]), "do not fit"),
        (lambda x: wf.scaled_matmul(x.double(), None, x.T, None), "float64"),
        (lambda x: wf.scaled_matmul(x, None, x, None), "300 and 8 differ"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(wf.Error, match=message):
        call(torch.ones(8, 300))
