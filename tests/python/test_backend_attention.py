"""Attention through the `torch.compile` back end."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex

import warpfuse as wf
import warpfuse.torch
from backend_checks import assert_agrees, compiled, fresh, leaves, with_gradients  # noqa: F401
from emulator import emulated, uncompiled

pytestmark = pytest.mark.usefixtures("fresh")


def families(function, *inputs):
    """Those of each part's steps, in the forward pass and then in the backward."""
    with wf.torch.record("h100") as recording, uncompiled():
        with_gradients(compiled(function), *inputs)
    return [[step.family for step in plan.steps] for plan in recording.plans]


def heads(device, dtype=torch.float32, length=24, keys=40, size=16):
    return leaves((2, 4, length, size), *[(2, 2, keys, size)] * 2, device=device, dtype=dtype)


def sdpa(q, k, v, mask=None, **settings):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **settings)


def test_attention_with_each_kind_of_mask(device):
    visible = torch.rand(2, 1, 24, 40, device=device) < 0.5
    visible[0, 0, 3] = False
    bias = torch.randn(4, 24, 40, device=device).masked_fill(~visible[0], -math.inf)

    def function(q, k, v, bias):
        causal = sdpa(q, k, v, is_causal=True, scale=0.3)
        return causal, sdpa(q, k, v, visible), sdpa(q, k, v, bias)

    assert_agrees(function, *heads(device), bias.requires_grad_())


def test_attention_with_other_numbers_of_axes(device):
    def function(q, k, v):
        plain = F.scaled_dot_product_attention
        return plain(q[0, 0], k[0, 0], v[0, 0]), plain(
            q.view(2, 2, 2, 24, 16), k[:, :, None], v[:1, :, None]
        )

    assert_agrees(function, *heads(device))


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -math.inf])
def test_padding_over_a_bias(device, fill):
    def function(q, k, v, bias):
        return sdpa(q, k, v, torch.where(shown, bias, fill))

    shown = torch.arange(40, device=device) < torch.tensor([[40], [25]], device=device)
    shown, bias = shown[:, None, None], torch.randn(1, 4, 24, 40, device=device)
    bias[0, 1, 2, :30] = bias[0, 3, 5, 1::2] = -math.inf
    bias[0, 1, 2, 7] = 0
    inputs = heads(device)
    with uncompiled():
        assert_agrees(function, *inputs, bias.requires_grad_())
        bias.detach()[0, 0, 0] = -math.inf
        assert not compiled(function)(*inputs, bias)[0, 0, 0].any()


def repeat_kv(x, count):
    batch, groups, length, size = x.shape
    repeated = x[:, :, None].expand(batch, groups, count, length, size)
    return repeated.reshape(batch, groups * count, length, size)


REPEATS = {
    "expand": lambda x: repeat_kv(x, 2),
    "one group": lambda x: repeat_kv(x[:, :1], 4),
    "interleave": lambda x: x.transpose(1, 2).repeat_interleave(2, 2).transpose(1, 2),
    "cast": lambda x: repeat_kv(x.float() * 2, 2).bfloat16().contiguous(),
}


@pytest.mark.parametrize("name", [*REPEATS, "tile", "read twice"])
def test_repeated_keys_and_values_become_grouped_heads(device, name):
    def function(q, k, v):
        if name == "tile":
            return sdpa(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1))
        k, v = (REPEATS.get(name, REPEATS["expand"])(x) for x in (k, v))
        return sdpa(q, k, v, is_causal=True) + (k[:, :, :1] if name == "read twice" else 0)

    inputs = heads(device, torch.bfloat16, size=64)
    with uncompiled():
        assert_agrees(function, *inputs, tolerance=0.07)
        out = compiled(function)(*inputs)
    kept = [x.shape for x in out.grad_fn.saved_tensors]
    assert name not in REPEATS or all(math.prod(shape) != 2 * 4 * 40 * 64 for shape in kept)
    if name == "expand":
        assert families(function, *inputs) == families(
            lambda *x: sdpa(*x, is_causal=True) + 0, *inputs
        )


def test_attention_draws_the_same_dropout_going_back(device):
    q, k, _ = heads(device, keys=16)
    v = torch.eye(16, device=device).expand(2, 2, 16, 16).clone().requires_grad_()
    weights = compiled(lambda q, k, v: sdpa(q, k, v, dropout_p=0.5))(q, k, v)
    assert abs((weights == 0).float().mean() - 0.5) < 0.05
    expected = weights.sum(2).view(2, 2, 2, 16).sum(2)[..., None].expand_as(v)
    torch.testing.assert_close(torch.autograd.grad(weights.sum(), v)[0], expected)


def test_attention_is_one_kernel_each_way_inside_a_module():
    layer = torch.nn.MultiheadAttention(128, 2, batch_first=True, dtype=torch.bfloat16)
    (x,) = leaves((2, 32, 128), dtype=torch.bfloat16)
    plans = families(lambda x: layer(x, x, x, need_weights=False)[0], x)
    assert [plan.count("attention") for plan in plans] == [1, 1]


def test_a_computed_mask_is_never_stored():
    def function(q, k, v, documents):
        positions = torch.arange(256)
        together = documents[:, None, :, None] == documents[:, None, None, :]
        return sdpa(q, k, v, together & (positions[:, None] >= positions))

    inputs = *heads("cpu", torch.bfloat16, 256, 256), torch.arange(512).view(2, 256) // 100
    with emulated():
        assert_agrees(function, *inputs, tolerance=0.04)
        out = compiled(function)(*inputs)
    assert torch.bool not in [x.dtype for x in out.grad_fn.saved_tensors]


@pytest.fixture
def flex_on_any_device(monkeypatch):
    """PyTorch refuses gradients on the CPU, for which it has no kernel."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def by_definition(q, k, v, change, visible):
    k, v = (x.float().repeat_interleave(2, 1) for x in (k, v))
    scores = change(q.float() @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~visible, -math.inf)
    return (scores.softmax(-1) @ v).to(q.dtype), scores.logsumexp(-1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)])
def test_flex_attention(device, dtype, tolerance, flex_on_any_device):
    documents = torch.arange(200, device=device) // 70
    i, j = torch.arange(200, device=device)[:, None], torch.arange(200, device=device)

    def mask(b, h, i, j):
        return (i >= j) & (documents[i] == documents[j])

    blocks = flex.create_block_mask(mask, None, None, 200, 200, device)

    def function(q, k, v, slopes):
        def score(s, b, h, i, j):
            return 5 * torch.tanh(s / 5) + slopes[h] * (j - i) / 64

        asked = flex.AuxRequest(lse=True)
        out, more = flex.flex_attention(q, k, v, score, blocks, enable_gqa=True, return_aux=asked)
        return out, more.lse

    def reference(q, k, v, slopes):
        def change(s):
            return 5 * torch.tanh(s / 5) + slopes[:, None, None] * (j - i) / 64

        return by_definition(q, k, v, change, mask(0, 0, i, j))

    inputs = *heads(device, dtype, 200, 200), *leaves((4,), device=device)
    with emulated() if dtype == torch.bfloat16 else uncompiled():
        assert_agrees(function, *inputs, reference=reference, tolerance=tolerance)


def test_flex_attention_skips_the_blocks_that_are_not_listed(device, flex_on_any_device):
    listed = torch.tensor([[[[0, 1, 2], [1, 0, 2], [2, 0, 1]]]], dtype=torch.int32, device=device)
    counts = torch.tensor([[[1, 1, 2]]], dtype=torch.int32, device=device)
    blocks = flex.BlockMask.from_kv_blocks(counts, listed, mask_mod=lambda b, h, i, j: i >= j)
    shown = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 0, 1]], device=device)
    visible = shown.kron(torch.ones(128, 128, device=device)).tril() > 0

    def function(q, k, v):
        return flex.flex_attention(q, k, v, block_mask=blocks, enable_gqa=True)

    inputs = heads(device, torch.bfloat16, 384, 384)
    with emulated():
        assert_agrees(
            function,
            *inputs,
            reference=lambda *x: by_definition(*x, lambda s: s, visible)[0],
            tolerance=0.04,
        )


def test_flex_attention_with_changing_lengths(device, flex_on_any_device):
    def function(q, k, v):
        def score(s, b, h, i, j):
            return s + torch.exp2(-1.0 - h) * (j - i - (k.shape[2] - q.shape[2]))

        return flex.flex_attention(q, k, v, score, enable_gqa=True)

    attend = compiled(function, dynamic=True)
    for length, keys in (24, 40), (9, 33):
        q, k, v = (x.detach() for x in heads(device, length=length, keys=keys))
        i, j, h = (torch.arange(n, device=device) for n in (length, keys, 4))
        bias = 0.5 ** (1.0 + h[:, None, None]) * (j - i[:, None] - (keys - length))
        with wf.torch.record() as recording:
            torch.testing.assert_close(attend(q, k, v), sdpa(q, k, v, bias))
        assert "flex" not in str(recording)


SCORES = {
    "key": lambda s, b, h, i, j: j,
    "query": lambda s, b, h, i, j: i,
    "head": lambda s, b, h, i, j: h,
    "distance": lambda s, b, h, i, j: (j - i) / 8,
    "bool": lambda s, b, h, i, j: i > j,
    "constant": lambda s, b, h, i, j: torch.zeros_like(s),
    "detached": lambda s, b, h, i, j: s + s.sin().detach(),
}


@pytest.mark.parametrize("name", SCORES)
def test_a_flex_score_may_return_or_ignore_any_argument(device, name, flex_on_any_device):
    def function(q, k, v):
        return flex.flex_attention(q, k, v, SCORES[name], enable_gqa=True)

    def reference(q, k, v):
        at = torch.meshgrid(*(torch.arange(n).to(device) for n in (2, 4, 24, 40)), indexing="ij")
        return by_definition(q, k, v, lambda s: SCORES[name](s, *at) + 0 * s, at[0] >= 0)[0]

    inputs = heads(device)
    with wf.torch.record() as recording, uncompiled():
        if name == "detached":
            assert_agrees(function, *inputs, reference=reference)
        with torch.no_grad():  # later releases refuse gradients through a score that ignores s
            torch.testing.assert_close(compiled(function)(*inputs), reference(*inputs))
    assert "flex" not in str(recording)


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return -gradient


def partly_constant(s):
    with torch.no_grad():
        wave = s.sin()
    return s + wave


@pytest.mark.parametrize("change", [lambda s: Reversed.apply(s), partly_constant])
def test_a_flex_score_may_have_a_gradient_of_its_own(device, change, flex_on_any_device):
    def function(q, k, v):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: change(s), enable_gqa=True)

    def reference(q, k, v):
        return by_definition(q, k, v, change, torch.tensor(True, device=device))[0]

    inputs = heads(device)
    with uncompiled():
        found = with_gradients(compiled(function), *inputs)
    torch.testing.assert_close(found, with_gradients(reference, *inputs), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", ["sequence", "key", "none"])
def test_a_flex_mask_may_ignore_any_argument(device, name):
    kept, always = torch.arange(40, device=device) % 3 > 0, torch.tensor(True, device=device)
    mask = {
        "sequence": lambda b, h, i, j: b == 0,
        "key": lambda b, h, i, j: kept[j],
        "none": lambda b, h, i, j: always.clone(),
    }[name]
    blocks = flex.create_block_mask(mask, 2, None, 24, 40, device)
    q, k, v = (x.detach() for x in heads(device))
    with wf.torch.record() as recording, uncompiled():
        found = compiled(flex.flex_attention)(q, k, v, block_mask=blocks, enable_gqa=True)
    torch.testing.assert_close(found, sdpa(q, k, v, flex.create_mask(mask, 2, 4, 24, 40, device)))
    assert "flex" not in str(recording)
