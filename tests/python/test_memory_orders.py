"""Arrays whose axes lie otherwise than their shapes say, and rows that start mid-vector."""

import pytest
import torch
import torch.nn.functional as F

import warpfuse as wf
from gradient_checks import KERNELS, on, steps_of

IMAGE_AXES = (0, 2, 3)


def images(*shape, dtype=torch.bfloat16, device="cpu", last=True, mean=0):
    x = (torch.randn(shape, dtype=torch.float64) + mean).to(device, dtype)
    return x.contiguous(memory_format=torch.channels_last) if last else x


def passes(steps, x):
    """The traffic, in arrays like `x`."""
    return sum(step.bytes for step in steps) / x.nbytes


def assert_close(found, exact, ulps=2):
    tolerance = ulps * torch.finfo(found.dtype).eps
    torch.testing.assert_close(found.double(), exact, rtol=tolerance, atol=tolerance)


def normalised(x, axes):
    wide = x.astype(wf.float32)
    scale = wf.rsqrt(wf.var(wide, axes, keepdims=True) + 1e-5)
    return ((wide - wf.mean(wide, axes, keepdims=True)) * scale).astype(x.dtype)


def batch_norm(x):
    return normalised(x, IMAGE_AXES)


def group_norm(x):
    groups = x.reshape((x.shape[0], 8, x.shape[1] // 8, -1))
    return normalised(groups, (2, 3)).reshape(x.shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("norm", [batch_norm, group_norm])
@pytest.mark.parametrize("last", [True, False])
def test_a_norm_of_large_images_reads_them_twice(norm, last, dtype):
    layout = torch.channels_last if last else torch.contiguous_format
    x = torch.empty(16, 32, 512, 512, dtype=dtype, memory_format=layout)
    steps = steps_of(norm, x, out=torch.empty_like(x))
    assert passes(steps, x) < 3.02
    assert all(step.blocks >= 256 for step in steps if step.bytes > x.nbytes / 2)
    assert not any(step.spill_bytes > 32 or "transpose.cuh" in step.source for step in steps)


@on(*KERNELS)
@pytest.mark.parametrize(
    ("norm", "shape", "dtype"),
    [
        (batch_norm, (5, 24, 47, 47), torch.bfloat16),
        (batch_norm, (4, 37, 43, 43), torch.float16),
        (batch_norm, (5, 24, 47, 47), torch.float32),
        (group_norm, (2, 32, 67, 67), torch.bfloat16),
        (group_norm, (2, 24, 75, 75), torch.float32),
    ],
)
def test_norms_of_channels_last_images(device, norm, shape, dtype):
    x = images(*shape, dtype=dtype, device=device, mean=3)
    found = wf.jit(norm)(x, out=torch.empty_like(x))
    assert "squared_deviations" in steps_of(norm, x)[0].operations
    if norm is batch_norm:
        assert_close(found, F.batch_norm(x.double(), None, None, training=True), 16)
    else:
        assert_close(found, F.group_norm(x.double(), 8), 16)


@on(*KERNELS)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_variance_in_one_pass_keeps_its_digits(device, axis):
    x = torch.randn(2**19 + 3, 6, dtype=torch.float64)
    x[:, 1] += 1e4
    x[0, 2] = 1e4  # each row is counted from its first element
    x[:, 3] = 2.0**70
    x[77, 4] = torch.inf
    x = x.float() if axis == 0 else x.float().T.contiguous()
    variance = wf.jit(lambda x: wf.var(x, axis))
    assert passes(variance.explain(x, target="h200").steps, x) < 1.1
    found = variance(x.to(device)).cpu()
    exact = x.double().var(axis, correction=0)
    torch.testing.assert_close(found.double(), exact, rtol=2e-5, atol=0, equal_nan=True)


@on(*KERNELS)
def test_squared_deviations_are_summed_in_the_type_that_is_asked(device):
    def squares(x):
        return wf.sum(wf.square(x - wf.mean(x, 0, keepdims=True)), 0, dtype=wf.float64)

    x = torch.randn(2**17, 4) * 1e18
    exact = x.double().var(0, correction=0) * len(x)
    torch.testing.assert_close(wf.jit(squares)(x.to(device)).cpu(), exact, rtol=1e-6, atol=0)


def test_an_intermediate_lies_as_its_sources_do():
    def gradient(g, y, x):
        g = wf.where(y > 0, g, 0)
        return (
            g
            - wf.mean(g, IMAGE_AXES, keepdims=True)
            - x * wf.mean(g * x, IMAGE_AXES, keepdims=True)
        )

    x = images(32, 64, 56, 56)
    steps = steps_of(gradient, x, x.clone(), x.clone(), out=torch.empty_like(x))
    assert [step.family for step in steps] == ["reduce", "reduce", "map"]
    assert all("Aligned{}" in step.source for step in (steps[0], steps[2]))
    assert "transpose.cuh" not in steps[2].source


@on(*KERNELS)
def test_a_row_reduction_gets_a_transposed_operand_through_tiles(device):
    def mix(x, y):
        return wf.nn.layer_norm(x + y.mT)

    x, y = torch.randn(8, 196, 192), torch.randn(8, 192, 196)
    tiled, rows = steps_of(mix, x, y)
    assert "transpose.cuh" in tiled.source
    assert rows.family == "reduce"
    found = wf.jit(mix)(x.to(device), y.to(device)).cpu()
    assert_close(found, F.layer_norm(x.double() + y.double().mT, (192,)), 16)


@on(*KERNELS)
@pytest.mark.parametrize("shape", [(3, 96, 169), (3, 169, 96), (2, 131, 77)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_transposes_of_rows_that_start_mid_vector(device, shape, dtype):
    x = torch.randn(shape).to(dtype)
    assert torch.equal(wf.jit(lambda x: x.mT)(x.to(device)).cpu(), x.mT)


@on(*KERNELS)
@pytest.mark.parametrize("columns", [1001, 1002, 1004])
def test_column_sums_of_rows_that_start_mid_vector(device, columns):
    x = torch.randn(700, columns).bfloat16()
    found = wf.jit(lambda x: wf.sum(x, 0, dtype=wf.float32))(x.to(device)).cpu()
    torch.testing.assert_close(found.double(), x.double().sum(0), rtol=1e-5, atol=1e-4)


@on(*KERNELS)
@pytest.mark.parametrize("shapes", [((37, 3001), (3001,)), ((300,), (300, 1001))])
def test_a_matrix_by_a_vector_is_read_where_it_lies(device, shapes):
    a, b = (torch.randn(shape).bfloat16() for shape in shapes)
    assert {step.family for step in steps_of(wf.matmul, a, b)} == {"reduce"}
    found = wf.jit(lambda a, b: a @ b)(a.to(device), b.to(device)).cpu()
    assert_close(found, a.double() @ b.double())


@on(*KERNELS)
@pytest.mark.parametrize("kind", ["odd mask", "heads last", "gathered"])
def test_attention_copies_a_table_that_it_could_not_fetch_in_vectors(device, kind):
    length = 139 if kind == "odd mask" else 144
    q = torch.randn(2, 2, length, 64).bfloat16()
    table, buckets = torch.randn(9, 2).bfloat16(), torch.randint(9, (length, length))
    given = (torch.randn(length, length) > -1,) if kind == "odd mask" else (table[buckets],)

    def attend(q, dense, *more):
        if kind == "odd mask":
            return wf.attention(q, q, q, dense)
        bias = wf.permute_dims(dense[more[0]] if more else dense, (2, 0, 1))
        return wf.attention(q, q, q, score=lambda s, b, h, i, j: s + bias[h, i, j])

    arguments = (q, table, buckets) if kind == "gathered" else (q, *given)
    steps = steps_of(attend, *arguments)
    assert any("copy" in step.operations and step.family == "map" for step in steps)
    assert "stages = true" in steps[-1].source
    found = wf.jit(attend)(*(x.to(device) for x in arguments)).cpu()
    mask = given[0] if kind == "odd mask" else given[0].permute(2, 0, 1).double()
    assert_close(found, F.scaled_dot_product_attention(*[q.double()] * 3, mask), 4)


@on(*KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
def test_every_other_element_comes_in_whole_vectors(device, dtype):
    def pairs(x):
        larger = wf.maximum(x[:, ::2], x[:, 1::2])
        return larger - wf.min(larger, axis=-1, keepdims=True)

    x = (10 * torch.randn(7, 192)).to(dtype)
    (step,) = steps_of(pairs, x)
    assert "EveryOther<0>" in step.source and "EveryOther<1>" in step.source
    larger = torch.maximum(x[:, ::2], x[:, 1::2])
    expected = larger - larger.amin(-1, keepdim=True)
    assert torch.equal(wf.jit(pairs)(x.to(device)).cpu(), expected)
    # The last vector would reach past this array's end.
    odd = x.flatten()[:63].clone()
    assert "EveryOther" not in steps_of(lambda x: x[::2] * 2, odd)[0].source


@on(*KERNELS)
def test_no_vector_reaches_past_an_expanded_column(device):
    """It has as many elements as two columns, but its memory ends one sooner."""
    x = torch.randn(64, 2, device=device)[:, :1].expand(64, 2)
    assert torch.equal(wf.jit(lambda x: -x)(x), -x)


@on(*KERNELS)
@pytest.mark.parametrize("channels", [24, 67, 256])
def test_short_rows_are_stored_across_by_the_kernel_that_reduces_them(device, channels):
    def softmax(x):
        return wf.nn.softmax(wf.tanh(x), axis=1)

    large = torch.empty(
        64, channels, 56, 56, dtype=torch.bfloat16, memory_format=torch.channels_last
    )
    (step,) = steps_of(softmax, large)
    assert step.blocks * step.threads == 2 * 64 * 56 * 56  # a warp's 16 rows fill a sector
    assert "past_boundary" not in step.source  # and all are at the same column
    x = images(3, channels, 31, 33, device=device)
    assert_close(wf.jit(softmax)(x), x.double().tanh().softmax(1))


def rotated(x, y):
    return wf.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * y + x


def shuffled(x, y):
    planes = (x * y).reshape((-1, 2, 2, 7, x.shape[-1]))
    return wf.permute_dims(planes, (0, 3, 1, 4, 2))


def doubled(x, y):
    return wf.repeat(x, 2, axis=-1), wf.stack([x, x + y], -1)


@on(*KERNELS)
@pytest.mark.parametrize("function", [rotated, shuffled, doubled])
@pytest.mark.parametrize(
    ("width", "dtype"), [(64, torch.bfloat16), (12, torch.float32), (6, torch.int8)]
)
def test_an_inner_axis_of_two_is_stored_in_whole_vectors(device, function, width, dtype):
    x, y = torch.randint(-9, 9, (2, 3, 28, width)).to(dtype)
    if width > 6:
        assert all("interleave(" in step.source for step in steps_of(function, x, y))
    found = wf.jit(function)(x.to(device), y.to(device))
    if function is rotated:
        exact = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * y + x
    elif function is shuffled:
        exact = (x * y).reshape(-1, 2, 2, 7, width).permute(0, 3, 1, 4, 2)
    else:
        exact = x.repeat_interleave(2, -1), torch.stack([x, x + y], -1)
    torch.testing.assert_close(found, exact, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("channels", [24, 32, 256])
def test_a_wide_group_norm_sums_down_whole_lines(channels):
    x = torch.empty(64, channels, 75, 75, memory_format=torch.channels_last)
    first = steps_of(group_norm, x, out=torch.empty_like(x))[0]
    assert "kept_rank = 2" in first.source  # images and channels, with no axis of groups
    assert "pack_size = 4" in first.source


@on(*KERNELS)
@pytest.mark.parametrize("channels", [24, 80])
def test_groups_of_an_odd_size_are_normalised_in_whole_packs(device, channels):
    x = images(1920 // channels, channels, 67, 67, dtype=torch.float32, device=device, mean=3)
    steps = steps_of(group_norm, x, out=torch.empty_like(x))
    assert "pack_size = 4" in steps[-1].source
    assert passes(steps, x) < 3.1
    found = wf.jit(group_norm)(x, out=torch.empty_like(x))
    assert_close(found, F.group_norm(x.double(), 8), ulps=8)


@on(*KERNELS)
@pytest.mark.parametrize("axes", [(0, 3, 1, 2), (0, 2, 1, 3)])
def test_a_permuted_softmax_is_one_kernel(device, axes):
    def permuted(x):
        return wf.permute_dims(wf.nn.softmax(x), axes)

    assert len(steps_of(permuted, wf.spec((64, 56, 56, 24), wf.bfloat16))) == 1
    x = images(12, 31, 33, 24, device=device, last=False)
    assert_close(wf.jit(permuted)(x), x.double().softmax(-1).permute(axes))
