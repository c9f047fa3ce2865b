"""The 4-bit formats, and products that unpack their weights in a prologue."""

import math
import operator
import random
from functools import partial

import pytest
import torch

import warpfuse as wf
from gradient_checks import EVERYWHERE, KERNELS, on
from quantized import E4M3, check_product, expanded, families, uneven

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
# What each of the sixteen codes stands for.
TABLES = {"int4": [*range(8), *range(-8, 0)], "float4_e2m1": E2M1 + [-size for size in E2M1]}
BF16, F16, U8, I32 = torch.bfloat16, torch.float16, torch.uint8, torch.int32
emulate_as = pytest.mark.emulate_as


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


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.both_paths
@emulate_as("l40s", seed=0)
@emulate_as("a100", seed=1)
@on(*EVERYWHERE)
def test_random_layers(seed, device):
    draw = random.Random(seed).choice
    m, n, k = draw([1, 5, 16, 17, 40]), draw([1, 24, 70, 130]), draw([128, 512, 1152, 200, 34])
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


def scaled(codes, scales):
    blocks = codes.reshape(*scales.shape, -1) * scales[..., None]
    return wf.astype(blocks, BF16).reshape(*scales.shape[:-1], -1)


def with_zero_points(w, scales, zeros, bits=4):
    """As many values to an element as it holds."""
    shifts = wf.arange(0, wf.iinfo(w.dtype).bits, bits, dtype=w.dtype)
    codes = wf.astype((w[..., None] >> shifts) & (2**bits - 1), wf.int32)
    return scaled(codes.reshape(*scales.shape, -1) - zeros[..., None], scales)


def packed_down_columns(w, scales):
    codes = (w[:, None] >> wf.arange(0, 32, 4, dtype=wf.int32)[:, None]) & 15
    blocks = (codes.reshape(len(scales), -1, w.shape[1]) - 8) * scales[:, None]
    return wf.astype(blocks, BF16).reshape(-1, w.shape[1]).mT


def with_a_table(w, scales, table):
    return scaled(table[wf.astype(wf.stack([w & 15, w >> 4], axis=-1), wf.int32)], scales)


def with_exponents(w, exponents):
    return scaled(wf.astype(w, wf.float32), 2.0 ** (wf.astype(exponents, wf.float32) - 127))


def halves_apart(w, scales):
    return scaled(wf.concat([w & 15, w >> 4], axis=-1), scales)


def integers(dtype, *shape):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def zero_points(dtype, *shape, blocks):
    counts = (*shape[:-1], blocks)
    return integers(dtype, *shape), torch.rand(counts), torch.randint(4, counts).int()


# The math that makes weights of [..., 48, 512], its arguments, and whether it is a prologue.
FORMATS = {
    "zero points": (with_zero_points, lambda: zero_points(I32, 48, 64, blocks=8), True),
    "a batch": (with_zero_points, lambda: zero_points(U8, 2, 48, 256, blocks=1), True),
    "two bits": (
        partial(with_zero_points, bits=2),
        lambda: zero_points(U8, 48, 128, blocks=4),
        True,
    ),
    "a table": (
        with_a_table,
        lambda: (integers(U8, 48, 256), torch.rand(48, 8), torch.randn(16)),
        True,
    ),
    "MXFP8": (
        with_exponents,
        lambda: (torch.randn(48, 512).to(E4M3), torch.randint(120, 130, (48, 16), dtype=U8)),
        True,
    ),
    "int8": (scaled, lambda: (integers(torch.int8, 48, 512), torch.rand(48, 32)), True),
    "columns": (packed_down_columns, lambda: (integers(I32, 48, 64).T, torch.rand(4, 48)), True),
    "halves apart": (halves_apart, lambda: (integers(U8, 48, 256), torch.rand(48, 4)), False),
    "short blocks": (scaled, lambda: (integers(torch.int8, 48, 512), torch.rand(48, 128)), False),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.both_paths
@emulate_as("a100", name="zero points")
@on("emulator", "cuda")
def test_formats_in_plain_array_math(name, device):
    make_weights, make_arguments, is_prologue = FORMATS[name]
    arguments = [argument.to(device) for argument in make_arguments()]
    product = wf.jit(lambda x, *arguments: x @ make_weights(*arguments).mT)
    x = torch.randn(24, 512, device=device, dtype=BF16)
    steps = product.explain(x, *arguments, target="h100").steps
    assert (len(steps) == 1 and "codes" in steps[0].precision) == is_prologue
    check_linear(product(x, *arguments), x, wf.jit(make_weights)(*arguments).double())


@pytest.mark.parametrize("seed", range(3))
@on("emulator", "cuda")
def test_random_shifts_and_masks_convert_exactly(seed, device):
    draw = random.Random(seed)

    def chain(x):
        for _ in range(draw.randint(1, 5)):
            count = draw.randrange(wf.iinfo(x.dtype).bits)
            step = draw.choice(
                [
                    partial(operator.lshift, x, count),
                    partial(operator.rshift, x, count),
                    partial(operator.and_, x, 2 ** draw.randint(1, 7) - 1),
                    partial(wf.astype, x, draw.choice([U8, torch.int8, I32, torch.int64])),
                ]
            )
            x = step()
        return wf.astype(x, wf.float32)

    def chains(*words):
        draw.seed(seed)
        return [chain(x) for x in words for _ in range(12)]

    words = [integers(dtype, 500) for dtype in (U8, torch.int8, I32, torch.int64)]
    found = wf.jit(chains)(*(x.to(device) for x in words))
    for own, exact in zip(found, wf.jit(chains)(*(x.numpy() for x in words)), strict=True):
        assert own.tolist() == exact.tolist()


@pytest.mark.parametrize("rows", [40, 700])
@pytest.mark.parametrize("format", TABLES)
@pytest.mark.both_paths
@emulate_as("l40s", format="int4", rows=40)
@on(*EVERYWHERE)
def test_groups_of_tokens(format, rows, device):
    packed, scales, exact = weights((4, 136, 384), format, (1, 128), device)
    x, bias = (torch.randn(rows, size, device=device, dtype=BF16) for size in (384, 136))
    ends = [rows // 8, rows // 8, rows // 2 + 1, rows - 3]
    groups = torch.tensor(ends, device=device, dtype=I32)

    @wf.jit
    def experts(x, w, scales, ends, bias):
        return wf.grouped_matmul(x, w.mT, ends, None, scales.mT, weight_format=format) + bias

    found = experts(x, packed, scales, groups, torch.zeros_like(bias))
    for start, end, own in zip([0, *ends], ends, exact, strict=False):
        check_linear(found[start:end], x[start:end], own)
    assert not found[-3:].any()
    assert torch.equal(experts(0 * x, packed, scales, groups, bias), bias)


@pytest.mark.parametrize(("rows", "height"), [(480, 32), (8400, 128)])
def test_the_tiles_of_groups_follow_their_size(rows, height):
    experts = wf.jit(
        lambda x, w, s, ends: wf.grouped_matmul(x, w.mT, ends, None, s.mT, weight_format="int4")
    )
    packed, scales = wf.spec((64, 2048, 1024), U8), wf.spec((64, 2048, 16))
    report = experts.explain(
        wf.spec((rows, 2048), BF16), packed, scales, wf.spec(64, I32), target="h100"
    )
    step = report.steps[-1]
    assert "codes" in step.precision and f"tile_columns = {height};" in step.source


@pytest.mark.both_paths
@on(*EVERYWHERE)
def test_a_nan_that_no_code_picks_stays_out(device):
    """The last step reads zeros past the end of k."""
    packed = integers(U8, 16, 48).to(device) | 0x11
    table = torch.tensor([math.nan, *range(15)], device=device)
    x, ones = torch.randn(3, 96, device=device, dtype=BF16), torch.ones(16, 1, device=device)
    found = wf.jit(lambda x, *w: x @ with_a_table(*w).mT)(x, packed, ones, table)
    check_linear(found, x, decoded(packed, table.tolist()))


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
@pytest.mark.parametrize(("m", "n", "k"), [(1, 16384, 14336), (16, 28672, 4096), (48, 32000, 2880)])
def test_few_tokens_read_only_the_packed_weights(m, n, k, target):
    report = linear("int4").explain(*specs(m, n, k, block=64), target=target)
    (step,) = report.steps
    assert step.bytes == n * k // 2 + 4 * n * k // 64 + 2 * m * (n + k)
    assert (report.workspace_bytes, step.spill_bytes) == (0, 0)


@pytest.mark.parametrize("entries", [15, 16])
def test_only_a_short_table_has_its_index_tested(entries):
    product = wf.jit(lambda x, *w: x @ with_a_table(*w).mT)
    arguments = *specs(16, 28672, 4096), wf.spec(entries, wf.float32)
    (step,) = product.explain(*arguments, target="h100").steps
    assert ("index_or_fault" in step.source) == (entries < 16)


def test_a_narrow_layer_splits_k():
    assert families(linear("int4"), *specs(1, 4096, 14336)) == ["matmul", "reduce"]


def test_an_epilogue_joins_the_prologues_kernel():
    def layer(x, w, scales, residual):
        return wf.nn.silu(linear("int4")(x, w, scales)) + residual

    assert families(layer, *specs(100, 28672, 4096), wf.spec((100, 28672), BF16)) == ["matmul"]


@on(*KERNELS)
def test_a_scan_over_layers_copies_only_their_codes(device):
    def layer(x, stacked):
        return x, linear("int4")(x, *stacked)

    layers = wf.jit(lambda x, *stacked: wf.scan(layer, x, stacked)[1])
    stacked = wf.spec((3, 8192, 4096), U8), wf.spec((3, 8192, 64), wf.float32)
    report = layers.explain(wf.spec((5, 8192), BF16), *stacked, target="h100")
    assert report.workspace_bytes < 8192 * 8192

    packed, scales, exact = weights((3, 9, 9474), "int4", (1, 128), device)
    x = torch.randn(2, 9474, device=device, dtype=BF16)
    if device == "cpu":  # with the emulator's few SMs, only such a shape gains
        assert any("codes" in step.precision for step in layers.explain(x, packed, scales).steps)
    check_linear(layers(x, packed, scales), x, exact)


@pytest.mark.parametrize("format", TABLES)
def test_weights_stay_packed_through_a_loop(format):
    def repeated(x, w, scales):
        return wf.iterate(lambda x: wf.tanh(linear(format)(x, w, scales)), x, 10)

    report = wf.jit(repeated).explain(*specs(4, 4096, 4096), target="h100")
    assert report.workspace_bytes < 2**20


def test_many_tokens_unpack_the_weights_once():
    assert families(linear("int4"), *specs(4096, 28672, 4096)) == ["map", "library"]


def test_short_blocks_of_8_bits_take_a_prologue_too():
    x, _, scales = specs(8, 4096, 4096, block=32)
    report = linear(None).explain(x, wf.spec((4096, 4096), E4M3), scales, target="h100")
    assert "8-bit codes" in report.steps[0].precision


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
