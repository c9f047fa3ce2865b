"""attn_implementation="warpfuse", against "eager" on tiny random models."""

import copy
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, masking_utils

import warpfuse as wf
from emulator import emulated, uncompiled
from warpfuse._closures import take_apart
from warpfuse.transformers import FunctionMask, attend, attention_forward

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.2}
DECODER = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
MODELS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "bert": {"intermediate_size": 32},
    "llama": DECODER,
    "mistral": {**DECODER, "sliding_window": 3},
    "gemma2": {
        **DECODER,
        "sliding_window": 3,
        "attn_logit_softcapping": 0.5,
        "query_pre_attn_scalar": 3,
    },
    "gpt_oss": {
        **DECODER,
        "sliding_window": 3,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "batched_mm",
    },
}
DECODERS = [name for name in MODELS if name != "bert"]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def quick():
    torch.manual_seed(0)
    with uncompiled():
        yield


def twins(name, device, kind=None, **options):
    """The model with Warpfuse's attention, and with the library's plain one."""
    kind = kind or (AutoModelForCausalLM if name in DECODERS else AutoModel)
    config = AutoConfig.for_model(name, **SIZES | MODELS.get(name, {}) | options)
    ours, eager = (
        kind.from_config(copy.deepcopy(config), attn_implementation=implementation)
        for implementation in ("warpfuse", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours.to(device).eval(), eager.to(device).eval()


def batch(device, length=9):
    """One whole sequence, one padded on the left, and one on the right."""
    real = torch.ones(3, length, dtype=torch.long, device=device)
    real[1, :4] = real[2, -2:] = 0
    return torch.randint(2, 50, (3, length), device=device), real


def assert_same_training(ours, eager, ids, real=None, **inputs):
    def run(model):
        values = model(ids, **inputs)[0]
        values = values if real is None else values[real.bool()]
        loss = values.sin().mean()
        return values, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    assert_close(run(ours), run(eager), **CLOSE)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(device, name):
    ours, eager = twins(name, device)
    ids, real = batch(device)
    assert_same_training(ours, eager, ids)
    assert_same_training(ours, eager, ids, real, attention_mask=real)
    assert ours(ids, attention_mask=real)[0].isfinite().all()


@pytest.mark.parametrize("name", MODELS)
def test_inside_torch_compile(device, name):
    torch.compiler.reset()
    ours, eager = twins(name, device, num_hidden_layers=1 if name != "gemma2" else 2)
    compiled = torch.compile(
        ours, backend="aot_eager" if name == "llama" else "eager", fullgraph=True
    )
    for length in (9, 7, 12) if name == "llama" else (9,):
        ids, real = batch(device, length)
        assert_same_training(compiled, eager, ids, real, attention_mask=real)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packed_sequences(device, name):
    ours, eager = twins(name, device, use_cache=False)
    ids, _ = batch(device)
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 0, 1]], device=device)
    assert_same_training(ours, eager, ids, position_ids=positions)
    assert_close(ours(ids, position_ids=positions)[0][:, 5:7], eager(ids[:, 5:7])[0], **CLOSE)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_generation(device, name, cache):
    ids, real = (x[:2] for x in batch(device, 6))
    options = {"max_new_tokens": 5, "cache_implementation": cache, "disable_compile": True}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (
        model.generate(ids, attention_mask=real, **options) for model in twins(name, device)
    )
    assert_close(found.logits, expected.logits, **CLOSE)


def test_generation_with_a_compiled_step(device):
    torch.compiler.reset()
    ours, eager = twins("gemma2", device)
    ours.forward = torch.compile(ours.forward, backend="eager", fullgraph=True)
    ids, real = (x[:2] for x in batch(device, 6))
    options = {"max_new_tokens": 12, "cache_implementation": "static", "disable_compile": True}
    assert torch.equal(*(m.generate(ids, attention_mask=real, **options) for m in (ours, eager)))


def test_a_mask_of_the_users_own(device):
    ours, eager = twins("llama", device)
    ids, _ = batch(device)
    shown = (torch.rand(3, 1, 9, 9, device=device) < 0.5) | torch.eye(9, device=device).bool()
    hidden = torch.where(shown, 0, torch.finfo(torch.float32).min)
    assert_same_training(ours, eager, ids, attention_mask=hidden + torch.randn_like(hidden))
    expected = eager(ids, attention_mask=hidden)[0]
    assert_close(ours(ids, attention_mask=shown)[0], expected, **CLOSE)


def test_a_mask_stays_a_function_unless_it_calls_pytorch(device):
    ours, eager = twins("mistral", device)
    embeds, q = torch.empty(3, 9, 0, device=device), torch.randn(3, 2, 9, 8, device=device)

    def mask(model, **options):
        create = masking_utils.create_sliding_window_causal_mask
        return create(model.config, embeds, None, None, **options)

    blocks = torch.tensor([[-1, 0, 0, 0, 0, 0, -1, 1, 1]] * 3, device=device)
    for options, kind in [
        ({"block_sequence_ids": blocks}, FunctionMask),
        ({"or_mask_function": lambda b, h, i, j: torch.eq(j, 0)}, torch.Tensor),
    ]:
        assert isinstance(mask(ours, **options), kind)
        expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, mask(eager, **options))
        found, _ = attention_forward(None, q, q, q, mask(ours, **options))
        assert_close(found, expected.transpose(1, 2), **CLOSE)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("t5", {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1}),  # with a position bias
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 2}),
    ],
)
def test_cross_attention(device, name, options):
    ids, real = batch(device)
    ours, eager = twins(name, device, **options)
    assert_same_training(ours, eager, ids, attention_mask=real, decoder_input_ids=ids[:, :5])


def test_a_model_with_attention_of_its_own_still_sees_its_mask(device):
    ids, real = batch(device)
    assert_same_training(*twins("bloom", device), ids, real, attention_mask=real)


def test_dropout(device):
    q, v = (
        torch.zeros(1, 2, 64, 8, device=device),
        torch.eye(64, device=device).expand(1, 2, 64, 64),
    )
    first, second = (attention_forward(None, q, q, v, None, dropout=0.25)[0] for _ in range(2))
    assert 0.22 < (first == 0).float().mean() < 0.28
    assert_close(first.max().item(), 1 / 64 / 0.75)
    assert not torch.equal(first, second)


def test_a_sink_for_each_query(device):
    q, sinks = torch.randn(2, 2, 5, 8, device=device), torch.randn(2, 2, 5, 1, device=device)
    weights = torch.cat([q @ q.mT, sinks], -1).softmax(-1)[..., :-1]
    found, _ = attention_forward(None, q, q, q, None, scaling=1.0, sinks=sinks)
    assert_close(found, (weights @ q).transpose(1, 2), **CLOSE)


def test_the_lowest_float_hides_a_key_from_the_fused_kernels(device):
    def run(q):
        out, _ = attention_forward(None, q, q, q, hidden.to(device))
        return out.float(), torch.autograd.grad(out.sum(), q)[0].float()

    shown = torch.ones(1, 1, 40, 40, dtype=torch.bool).tril(-1)  # the first query sees nothing
    hidden = torch.where(shown, 0, torch.finfo(torch.bfloat16).min).bfloat16()
    q = (torch.randn(1, 1, 40, 64, device=device) / 2).bfloat16().requires_grad_()
    expected = run(q.float())
    with emulated():
        assert_close(run(q), expected, rtol=0.03, atol=0.03)


def test_what_cannot_be_honoured_is_reported(monkeypatch):
    q, warnings = torch.ones(1, 1, 2, 8), []
    monkeypatch.setattr(wf.transformers.logger, "warning_once", warnings.append)
    twins("llama", "cpu")[0](torch.ones(1, 2, dtype=torch.long), output_attentions=True)
    assert "output_attentions" in warnings[0]
    with pytest.raises(wf.Error, match="indices"):
        attention_forward(None, q, q, q, None, indices=q)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_the_fused_kernels_serve_every_length(device, name, monkeypatch):
    """Each call of a real generation, in bfloat16, against the same call in float64."""
    calls = []

    def record(*args, **kwargs):
        calls.append((args, kwargs))
        return attend(*args, **kwargs)

    monkeypatch.setattr(wf.transformers, "attend", record)
    ours, _ = twins(name, device, head_dim=64, sliding_window=20)
    ids, real = (x[:2] for x in batch(device, 33))
    ours.bfloat16().generate(ids, attention_mask=real, max_new_tokens=24)

    kernels = []
    for args, kwargs in calls:
        parts = {key: take_apart(value) for key, value in kwargs.items()}
        with torch.no_grad():
            steps = attend.explain(*args, **parts, target="h100").steps
        assert "attention" in [step.family for step in steps]
        kernels.append({step.source for step in steps})
    assert set().union(*kernels[24:]) <= set().union(*kernels[:24])

    for args, kwargs in calls[0], calls[-1]:
        with torch.no_grad():
            expected = attend(*(x.double() for x in args), **kwargs)
            with emulated():
                assert_close(attend(*args, **kwargs).double(), expected, rtol=0.02, atol=0.02)


def test_a_release_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.3.0")
    monkeypatch.delitem(sys.modules, "warpfuse.transformers")
    with pytest.raises(wf.Error, match=r"needs transformers 5\.4 or later, and this is 5\.3\.0"):
        import warpfuse.transformers  # noqa: F401
