"""`quantize` against its definition in float64."""

import math

import pytest
import torch

import warpfuse as wf
from gradient_checks import EVERYWHERE, on
from quantized import E4M3, expanded, families, uneven


@pytest.mark.parametrize(
    ("dtype", "block"),
    [(E4M3, (1, 128)), (E4M3, (128, 128)), (torch.float8_e5m2, (-1, 1)), (torch.int8, (1, -1))],
)
@on(*EVERYWHERE)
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


@on(*EVERYWHERE)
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


@on(*EVERYWHERE)
def test_power_of_two_scales_are_the_least_that_do_not_saturate(device):
    peaks = torch.tensor([448, 449, 447, 224, 3e38, 1e-30, 0.7], device=device)
    _, scales = wf.quantize(peaks[:, None].repeat(1, 64), E4M3, (1, 32), power_of_two=True)
    expected = torch.tensor([2.0 ** math.ceil(math.log2(peak / 448)) for peak in peaks.tolist()])
    assert torch.equal(scales.cpu(), expected[:, None].repeat(1, 2))


@on(*EVERYWHERE)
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


def test_quantising_joins_the_kernel_that_makes_the_values():
    x = wf.spec((8192, 4096), wf.bfloat16)
    assert families(lambda x: wf.quantize(wf.nn.rms_norm(x), E4M3, (1, -1)), x) == ["reduce"]
    assert families(lambda g, u: wf.quantize(wf.nn.silu(g) * u, E4M3, (1, 128)), x, x) == ["reduce"]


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
