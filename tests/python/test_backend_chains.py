"""Attention that a PyTorch model spells out gets the fused kernels in both passes."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers

import warpfuse as wf
import warpfuse.torch
from backend_checks import compiled, fresh, leaves, with_gradients  # noqa: F401
from emulator import uncompiled
from gradient_checks import assert_near, in_float64

pytestmark = pytest.mark.usefixtures("fresh")


def attention_steps(recording):
    return sum(step.family == "attention" for plan in recording.plans for step in plan.steps)


def check(function, *inputs, steps=2, **settings):
    with wf.torch.record("h100") as recording, uncompiled():
        found = with_gradients(compiled(function, **settings), *inputs)
    assert attention_steps(recording) == steps, recording
    for pair in zip(found, with_gradients(function, *in_float64(inputs)), strict=True):
        assert_near(*pair, 2**-5)
    return found


def qkv(device, length=70):
    return leaves(*[(2, 3, length, 16)] * 3, device=device, dtype=torch.bfloat16)


def later(s):
    return torch.ones(s.shape[-2:], dtype=torch.bool, device=s.device).triu(1)


def filled(q, k, v):
    s = q @ k.transpose(-2, -1) * (1 / math.sqrt(k.size(-1)))
    return F.dropout(F.softmax(s.masked_fill(later(s), -math.inf), dim=-1), 0.0) @ v


def in_place(q, k, v):
    bias = torch.zeros(q.size(-2), k.size(-2), dtype=q.dtype, device=q.device)
    bias.masked_fill_(later(bias), -math.inf)
    s = torch.matmul(q, k.mT)
    s /= 4
    s += bias
    return s.softmax(-1).matmul(v)


def by_hand(q, k, v):
    s = torch.einsum("bhid,bhjd->bhij", q / 4, k)
    terms = (s - s.amax(-1, keepdim=True).detach()).exp()
    return torch.einsum("bhij,bhjd->bihd", terms / terms.sum(-1, keepdim=True), v).flatten(2)


def divided_late(q, k, v):
    terms = (q @ k.mT / 4).exp()
    return terms @ v / terms.sum(-1, keepdim=True)


def batched(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.sigmoid(torch.bmm(q, k.mT) / 4 - 2), v)


def with_weights(q, k, v):
    weights = (q @ k.mT / 4).softmax(-1)
    return weights @ v, weights


def widened(q, k, v):
    wide = torch.promote_types(q.dtype, torch.float32)
    return (q.to(wide) @ k.to(wide).mT / 4).softmax(-1).to(v.dtype) @ v


def updated_after(q, k, v):
    out = (q @ k.mT / 4).softmax(-1) @ v
    out += q
    return out


def divided_twice(q, k, v):
    out = (q @ k.mT / 4).softmax(-1) @ v
    return out / 2 + out / 3


SPELLINGS = filled, in_place, by_hand, divided_late, batched, with_weights, widened


@pytest.mark.parametrize("function", [*SPELLINGS, updated_after, divided_twice])
def test_spellings(device, function):
    check(function, *qkv(device))


def test_any_length(device):
    function = compiled(filled, dynamic=True)
    with wf.torch.record("h100") as recording, uncompiled():
        for length in 70, 33, 150:
            inputs = qkv(device, length)
            expected = with_gradients(filled, *in_float64(inputs))
            for pair in zip(with_gradients(function, *inputs), expected, strict=True):
                assert_near(*pair, 2**-5)
    assert attention_steps(recording) == 6


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent


def own_gradient(q, k, v):
    return Doubling.apply(q @ k.mT / 4).softmax(-1) @ v


def half_detached(q, k, v):
    s = q @ k.mT / 8
    return (s + s.detach()).softmax(-1) @ v


def with_no_grad(q, k, v):
    s = q @ k.mT / 8
    with torch.no_grad():
        same = s * 1
    return (s + same).softmax(-1) @ v


def updated_between(q, k, v):
    k = k * 1
    s = q.detach() @ k.mT / 4
    k += v
    return s.softmax(-1) @ k


def updated_when_detached(q, k, v):
    s = q @ k.mT / 4
    s.detach().masked_fill_(later(s), -math.inf)
    return s.softmax(-1) @ v


def viewed_with_no_grad(q, k, v):
    with torch.no_grad():
        keys = k.transpose(-1, -2)
    return (q @ keys / 4).softmax(-1) @ (v + k)


UNUSUAL = own_gradient, half_detached, with_no_grad, viewed_with_no_grad


@pytest.mark.parametrize("function", [*UNUSUAL, updated_between, updated_when_detached])
def test_gradients_stay_pytorchs(device, function):
    q, k, v = qkv(device)
    inputs = q.requires_grad_(function is not updated_between), k, v
    with uncompiled():
        found = with_gradients(compiled(function), *inputs)
    for pair in zip(found, with_gradients(function, *in_float64(inputs)), strict=True):
        assert_near(*pair, 2**-5)


def check_model(model, run, steps):
    """As near to float32 as eager is in 16 bits, give or take."""

    def results(model, function):
        value = function(model)
        return [value, *torch.autograd.grad(value.float().sin().sum(), list(model.parameters()))]

    narrow = copy.deepcopy(model).bfloat16()
    exact, usual = results(model, run), results(narrow, run)
    with wf.torch.record("h100") as recording, uncompiled():
        found = results(narrow, torch.compile(run, backend="warpfuse"))
    assert attention_steps(recording) >= steps, recording
    for ours, eager, right in zip(found, usual, exact, strict=True):
        assert (ours - right).norm() <= 2 * (eager - right).norm() + 0.01 * right.norm()


def test_multihead_attention(device):
    x = torch.randn(2, 40, 64, device=device)
    padding = torch.arange(40, device=device) >= torch.tensor([[40], [25]], device=device)

    def run(layer):
        y = x.to(layer.in_proj_weight.dtype)
        return layer(y, y, y, key_padding_mask=padding)[0]

    check_model(torch.nn.MultiheadAttention(64, 4, batch_first=True, device=device), run, 2)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_transformers_eager_attention(device, name):
    config = transformers.AutoConfig.for_model(
        name,
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        vocab_size=100,
        sliding_window=20,
        num_local_experts=2,
        num_experts_per_tok=2,
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").to(device)
    tokens = torch.randint(100, (2, 40), device=device)
    check_model(model, lambda model: model(tokens, use_cache=False)[0], 4)
