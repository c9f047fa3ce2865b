"""The 4-bit formats, and products that unpack their weights in a prologue."""

import math
import random

import pytest
import torch

import warpfuse as wf
from gradient_checks import EVERYWHERE, on
from quantized import E4M3, check_product, expanded, families, uneven

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
# What each of the sixteen codes stands for.
TABLES = {"int4": [*range(8), *range(-8, 0)], "float4_e2m1": E2M1 + [-size for size in E2M1]}
BF16, F16 = torch.bfloat16, torch.float16


def decoded(packed, table):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return torch.tensor(table, dtype=torch.float64, device=packed.device)[codes.long()]


def weights(shape, format, block, device):
    """Any bytes, their scales, and what they stand for."""
    packed = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8, device=device)
    counts = [1 if b == -1 else math.ceil(n / b) for n, b in zip(shape[-2:], block, strict=True)]
    scales = torch.randn(*shape[:-2], *counts, device=device).exp()
    return packed, scales, decoded(packed, TABLES[format]) * expanded(scales, block, shape)


def linear(format):
    return wf.jit(lambda x, w, s: wf.scaled_matmul(x, None, w.mT, s.mT, x.dtype, b_format=format))


def check_linear(found, x, exact):
    x = x.double()
    check_product(found, x @ exact.mT, x.abs() @ exact.abs().mT, torch.finfo(found.dtype).eps)


def specs(m, n, k, block=128):
    return (
        wf.spec((m, k), BF16),
        wf.spec((n, k // 2), wf.uint8),
        wf.spec((n, k // block), wf.float32),
    )


@pytest.mark.parametrize("format", TABLES)
@on(*EVERYWHERE)
def test_each_value_takes_its_nearest_code(format, device):
    x = uneven((2, 9, 300), (1, 32), device)
    packed, scales = wf.quantize(x, format, (1, 32))
    assert (packed.dtype, packed.shape, scales.shape) == (torch.uint8, (2, 9, 150), (2, 9, 10))
    peaks = torch.nn.functional.max_pool1d(x.float().abs(), 32, ceil_mode=True)
    torch.testing.assert_close(scales, peaks / max(TABLES[format]), rtol=2e-7, atol=0)

    each, values = expanded(scales, (1, 32), x.shape), decoded(packed, TABLES[format])
    exact = x.double() / each
    least = (exact[..., None] - exact.new_tensor(TABLES[format])).abs().amin(-1)
    assert ((values - exact).abs() <= least + 1e-6).all()
    assert torch.equal(wf.dequantize(packed, scales, format=format), (values * each).float())


@on(*EVERYWHERE)
def test_ties_zeros_and_nans(device):
    ties = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5, 6]], device=device)
    packed, scales = wf.quantize(ties, "float4_e2m1", power_of_two=True)
    assert decoded(packed, TABLES["float4_e2m1"]).tolist() == [[0, 1, 1, 2, 2, 4, -4, 6]]
    assert scales.item() == 1
    x = torch.tensor([[0, 0], [1, math.inf], [math.nan, 1]], device=device)
    for format in TABLES:
        back = wf.dequantize(*wf.quantize(x, format, (1, -1)), format=format)
        assert not back[0].any() and back[1:].isnan().all()
        assert wf.quantize(x[:0], format, (1, -1))[0].shape == (0, 1)


@pytest.mark.parametrize("seed", range(10))
@on(*EVERYWHERE)
def test_random_layers(seed, device):
    draw = random.Random(seed).choice
    m, n, k = draw([1, 5, 16, 17, 40]), draw([1, 24, 70, 130]), draw([128, 384, 1152, 200])
    format, dtype = draw(list(TABLES)), draw([BF16, F16])
    block = draw([(1, 16), (1, 32), (1, 64), (1, 128), (16, 256), (1, -1)])
    packed, scales, exact = weights((n, k), format, block, device)
    x = torch.randn(m, k, device=device, dtype=dtype)
    check_linear(linear(format)(x, packed, scales), x, exact)


@on(*EVERYWHERE)
def test_operands_that_lie_otherwise(device):
    packed, scales, exact = weights((40, 256), "int4", (1, 128), device)
    x = torch.randn(2, 3, 257, device=device, dtype=BF16)[..., 1:]
    shifted = torch.nn.functional.pad(packed, (3, 0))[:, 3:]
    for w in shifted, packed.T.contiguous().T:
        check_linear(linear("int4")(x, w, scales.T.contiguous().T), x, exact)
    found = wf.scaled_matmul(packed, scales, x[0].T, None, a_format="int4")
    check_linear(found.T, x[0], exact)
    out = torch.zeros(40, 4, device=device, dtype=BF16)
    linear("int4")(x[0], packed, scales, out=out[:, :3].T)
    assert torch.equal(out[:, :3], found) and not out[:, 3].any()


def with_zero_points(x, w, scales, zeros):
    """Eight values to an int32."""
    codes = (w[..., None] >> wf.arange(0, 32, 4, dtype=wf.int32)) & 15
    blocks = codes.reshape(*scales.shape, -1) - zeros[..., None]
    return x @ wf.astype(blocks * scales[..., None], x.dtype).reshape(len(w), -1).mT


def with_a_table(x, w, scales, table):
    values = table[wf.astype(wf.stack([w & 15, w >> 4], axis=-1), wf.int32)]
    blocks = values.reshape(*scales.shape, -1) * scales[..., None]
    return x @ wf.astype(blocks, x.dtype).reshape(len(w), -1).mT


@on(*EVERYWHERE)
def test_formats_in_plain_array_math(device):
    packed, scales, _ = weights((48, 512), "int4", (1, 64), device)
    each, x = expanded(scales, (1, 64), (48, 512)), torch.randn(7, 512, device=device, dtype=BF16)
    zeros, table = torch.randint_like(scales, 16).int(), torch.randn(16, device=device)
    shifted = decoded(packed, range(16)) - expanded(zeros, (1, 64), (48, 512))
    for function, w, more, values in [
        (with_zero_points, packed.view(torch.int32), zeros, shifted),
        (with_a_table, packed, table, decoded(packed, table.tolist())),
    ]:
        assert families(function, x, w, scales, more) == ["matmul"]
        check_linear(wf.jit(function)(x, w, scales, more), x, values * each)


@on(*EVERYWHERE)
def test_an_epilogue_sees_the_sums_unrounded(device):
    packed = torch.full((16, 64), 0x11, dtype=torch.uint8, device=device)
    x = torch.zeros(2, 128, device=device, dtype=BF16)
    x[:, 0], x[:, 1] = 256, 1
    excess = wf.jit(lambda x, w: wf.scaled_matmul(x, None, w.mT, None, b_format="int4") - 256)
    assert (excess(x, packed) == 1).all()


@on(*EVERYWHERE)
def test_tokens_and_scales_have_gradients(device):
    packed, scales, _ = weights((32, 256), "int4", (1, 128), device)
    x = torch.randn(4, 256, device=device, dtype=BF16)
    ours = [x.requires_grad_(), scales.requires_grad_()]
    wide = [t.detach().double().requires_grad_() for t in ours]
    cotangent = torch.randn(4, 32, device=device, dtype=BF16)
    exact = wide[0] @ (decoded(packed, TABLES["int4"]) * expanded(wide[1], (1, 128), (32, 256))).T
    found = torch.autograd.grad(linear("int4")(x, packed, scales), ours, cotangent)
    for own, right in zip(found, torch.autograd.grad(exact, wide, cotangent.double()), strict=True):
        assert (own - right).norm() <= 2**-7 * right.norm()


@pytest.mark.parametrize("target", ["h100", "a100", "b200"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 4096, 14336), (16, 28672, 4096), (48, 8192, 8192)])
def test_few_tokens_read_only_the_packed_weights(m, n, k, target):
    report = linear("int4").explain(*specs(m, n, k), target=target)
    (step,) = report.steps
    assert step.bytes == n * k // 2 + 4 * n * k // 128 + 2 * m * (n + k)
    assert (report.workspace_bytes, step.spill_bytes) == (0, 0)


def test_many_tokens_unpack_the_weights_once():
    assert families(linear("int4"), *specs(4096, 28672, 4096)) == ["map", "library"]


def test_short_blocks_of_8_bits_take_a_prologue_too():
    x, _, scales = specs(8, 4096, 4096, block=32)
    report = linear(None).explain(x, wf.spec((4096, 4096), E4M3), scales, target="h100")
    assert report.workspace_bytes <= 4 * 8 * 4096


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: wf.quantize(x, "int3"), "'int3' is neither"),
        (lambda x, w: wf.quantize(x[:, :7], "int4"), "must have an even length"),
        (lambda x, w: wf.quantize(w, "int4"), "takes floats, not uint8"),
        (lambda x, w: wf.dequantize(x, x[:1, :1], format="int4"), "array of uint8, not in float32"),
        (lambda x, w: wf.scaled_matmul(x, None, w.mT, None), "no format of packed values"),
        (
            lambda x, w: wf.scaled_matmul(x, None, w, None, b_format="int4"),
            "lengths 8 and 6 differ",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(wf.Error, match=message):
        call(torch.ones(2, 8), torch.ones(3, 4, dtype=torch.uint8))
