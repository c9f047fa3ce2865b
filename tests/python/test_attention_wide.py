"""Heads over 256, latent attention and float32, against the definition in float64."""

import pytest
import torch

import warpfuse as wf
from emulator import emulated
from gradient_checks import KERNELS, on
from test_attention import assert_close, definition, positions, randn
from test_attention_fp8 import cache, expected

pytestmark = pytest.mark.both_paths
emulate_as = pytest.mark.emulate_as
CAUSAL = wf.masks.causal()


def kernels(function, *arguments, target="h100"):
    report = wf.jit(function).explain(*arguments, target=target)
    return [step for step in report.steps if step.family == "attention"]


@emulate_as("l40s", size=264)
@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "size", "value_size"),
    [
        (torch.bfloat16, 150, 170, 512, 512),
        (torch.float16, 70, 90, 264, 300),
        (torch.bfloat16, 3, 700, 576, 40),
        (torch.bfloat16, 200, 20, 64, 384),  # each item is one tile
    ],
)
@on(*KERNELS)
def test_wide_heads(device, dtype, queries, keys, size, value_size):
    shapes = (2, 2, queries, size), (2, 1, keys, size), (2, 1, keys, value_size)
    q, k, v = randn(device, *shapes, dtype=dtype)
    i, j = positions(device, queries, keys)
    values, lse = wf.attention(q, k, v, wf.masks.causal(keys - queries), return_lse=True)
    right = definition(q, k, v, j <= i + keys - queries)
    assert_close(values, right[0])
    assert_close(lse, right[1], dtype)


@pytest.mark.parametrize(("heads", "queries", "keys"), [(128, 1, 100), (16, 2, 600), (2, 100, 130)])
@on(*KERNELS)
def test_latent_attention(device, heads, queries, keys):
    q, latent = randn(device, (2, heads, queries, 576), (2, 1, keys, 576), dtype=torch.bfloat16)
    lengths = torch.tensor([keys, 45], device=device)
    _, j = positions(device, queries, keys)
    latent[:, :, : keys // 2] *= 0.1  # so that the peak moves late, whichever end comes first
    bias = 10 * torch.cos(j / 20).float()
    visible = j < lengths.view(2, 1, 1, 1)
    right, _ = definition(q, latent, latent[..., :512], visible, bias)
    latent[1, :, 45:] = torch.nan

    @wf.jit
    def attend(q, latent):
        mask = wf.masks.key_padding(lengths)
        return wf.attention(q, latent, latent[..., :512], mask, lambda s, b, h, i, j: s + bias[j])

    assert_close(attend(q, latent), right)


def paged_latent(q, pages, *rest):
    return wf.paged_attention(q, pages, pages[..., :512], *rest, mask=CAUSAL)


@emulate_as("rtx3090", slots=64)
@pytest.mark.parametrize("slots", [16, 64])
@on(*KERNELS)
def test_paged_latent_attention(device, slots):
    (q,) = randn(device, (14, 16, 576), dtype=torch.bfloat16)
    pages, table, lengths = cache(device, [13, 0, 300, 70], slots, [576], [torch.bfloat16])
    rest = table, lengths, torch.tensor([1, 1, 2, 13], device=device)
    pages /= 16
    result = wf.jit(paged_latent)(q, pages, *rest)
    assert_close(result, expected(q, pages, pages[..., :512], *rest, 1.0, 1.0))


def test_a_latent_cache_is_read_once_however_it_is_spelled():
    q, latent = wf.spec((64, 128, 576), wf.bfloat16), wf.spec((64, 4096, 576), wf.bfloat16)
    pages = wf.spec((4096, 64, 1, 576), wf.bfloat16)
    table, lengths = wf.spec((64, 64), wf.int32), wf.spec(64, wf.int32)
    for function, *arguments in (
        (lambda q, c: wf.attention(q[:, :, None], c[:, None], c[:, None, :, :512]), q, latent),
        (lambda q, c: wf.nn.softmax(q @ c.mT / 24) @ c[..., :512], q, latent),
        (paged_latent, q, pages, table, lengths),
    ):
        (step,) = kernels(function, *arguments)
        assert step.bytes < 1.1 * 2 * 64 * 4096 * 576
        assert step.spill_bytes == 0


@pytest.mark.parametrize(("target", "heads"), [("rtx3090", 128), ("a100", 16), ("b200", 128)])
def test_other_gpus_take_half_of_a_paged_latent_value_at_a_time(target, heads):
    q, pages = wf.spec((64, heads, 576), wf.bfloat16), wf.spec((4096, 64, 1, 576), wf.bfloat16)
    rest = wf.spec((64, 64), wf.int32), wf.spec(64, wf.int32)
    steps = kernels(paged_latent, q, pages, *rest, target=target)
    assert [step.spill_bytes for step in steps] == [0, 0]


def errors(result, right):
    return (result - right).abs().mean(), (result - right).abs().max()


@emulate_as("l40s", size=64)
@emulate_as("rtx3090", size=100)
@pytest.mark.parametrize("offset", [0, 3])  # with which a truncated sum would drift
@pytest.mark.parametrize("size", [64, 100])
@on(*KERNELS)
def test_float32_is_as_accurate_as_native(device, size, offset):
    keys = 4100 if device == "cuda" else 300
    q, k, v = randn(device, (1, 4, 140, size), *[(1, 2, keys, size)] * 2, dtype=torch.float32)
    v += offset
    i, j = positions(device, 140, keys)
    visible = j <= i + keys - 140
    right, _ = definition(q, k, v, visible)
    scores = q @ k.repeat_interleave(2, 1).mT * size**-0.5
    native = scores.where(visible, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)
    ours = wf.attention(q, k, v, wf.masks.causal(keys - 140))
    for own, theirs, room in zip(errors(ours, right), errors(native, right), (1.1, 2), strict=True):
        assert own <= room * theirs


@on(*KERNELS)
def test_float32_keeps_its_range_and_its_infinities(device):
    q, k, v = randn(device, *[(1, 1, 130, 64)] * 3, dtype=torch.float32)
    scales = torch.tensor([1e20, 1e-20, 1e10, 1e-10, *[1] * 60], device=device)
    q, k, v = q * scales, k / scales, v * scales
    v[..., 3, 4], v[..., 4, 5], v[..., 6] = torch.inf, torch.nan, torch.finfo(v.dtype).max / 1e4
    q[..., 7], k[..., 9, 7] = 1, -torch.inf
    right = (q.double() @ k.double().mT / 8).softmax(-1) @ v.double()
    sizes = right[..., :1, :].isfinite() * v.abs().amax(2, True).nan_to_num(1, 1).double() + 1e-30
    found = wf.attention(q, k, v).double()
    torch.testing.assert_close(found / sizes, right / sizes, rtol=0, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("target", ["h100", "a100", "rtx3090"])
@pytest.mark.parametrize("size", [64, 128])
def test_float32_stores_no_scores_unless_it_must_be_native(size, target):
    def attend(q, k, v, precision=None):
        return wf.matmul(wf.nn.softmax(q @ k.mT / 8), v, precision=precision)

    x = wf.spec((4, 8, 4096, size), wf.float32)
    (step,) = kernels(attend, x, x, x, target=target)
    assert step.spill_bytes == 0
    assert not kernels(lambda *x: attend(*x, "native"), x, x, x, target=target)


def test_float32_gradients_have_the_weights_of_their_forward_pass():
    q, k, v = randn("cpu", *[(1, 2, 130, 64)] * 3)
    q, k, v = q * 100, k * 100, v.requires_grad_()
    with emulated():
        (found,) = torch.autograd.grad(wf.attention(q, k, v).sum(), v)
    torch.testing.assert_close(found.sum(2), torch.full([1, 2, 64], 130.0), rtol=1e-5, atol=0)


def test_float32_weights_that_are_rounded_stay_so():
    def attend(q, k, v):
        return wf.nn.softmax(q @ k.mT).astype(wf.bfloat16).astype(wf.float32) @ v

    assert not kernels(attend, *[wf.spec((4, 8, 1024, 64), wf.float32)] * 3)


def test_float32_keys_that_a_batch_shares_are_split_once():
    q, k = wf.spec((64, 8, 128, 64), wf.float32), wf.spec((1, 8, 4096, 64), wf.float32)
    attend = wf.jit(lambda q, k: wf.attention(q, *[wf.broadcast_to(k, (64, 8, 4096, 64))] * 2))
    report = attend.explain(q, k, target="h100")
    assert report.steps[-1].family == "attention"
    assert report.workspace_bytes < 64 << 20
