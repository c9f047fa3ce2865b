"""`use_linear_attention`, against the library's own recurrences on tiny random models."""

import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import warpfuse as wf
from emulator import uncompiled
from gradient_checks import assert_near
from warpfuse import _recurrent_layers
from warpfuse.transformers import use_linear_attention

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.2}
MODELS = {
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "intermediate_size": 16,
        "mlp_only_layers": [0, 1],
    },
    "mamba2": {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 8},
}
CACHES = ("cache", "cache_params", "past_key_values")  # by the model and the release
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(autouse=True)
def quick():
    torch.manual_seed(0)
    with uncompiled():
        yield


def tiny(name, device):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZES | MODELS[name]))
    for key, weight in model.named_parameters():
        if key.endswith(("A_log", "dt_bias")):  # so that a state is neither lost nor negligible
            torch.nn.init.uniform_(weight, -2, 0)
    return model.to(device)


def assert_same(model, run, monkeypatch):
    """`run` gives some tensors."""
    expected, calls = run(), []

    def counted(function):
        return lambda *args, **options: calls.append(1) or function(*args, **options)

    for name in "delta_rule", "state_space":
        monkeypatch.setattr(_recurrent_layers, name, counted(getattr(_recurrent_layers, name)))
    with use_linear_attention(model):
        for pair in zip(run(), expected, strict=True):
            assert_near(*pair, 1e-4)
    assert calls


@each_model
@torch.no_grad()
def test_prefill_and_cached_decoding(name, device, monkeypatch):
    model, ids = tiny(name, device).eval(), torch.randint(50, (2, 27), device=device)

    def run():
        cache, logits = {}, []
        for part in ids.split([20, 1, 1, 5], 1):
            result = model(part, **cache, use_cache=True)
            cache = {key: result[key] for key in CACHES if key in result}
            logits.append(result.logits)
        assert_near(torch.cat(logits, 1), model(ids).logits, 1e-4)
        return logits

    assert_same(model, run, monkeypatch)


@each_model
def test_training(name, device, monkeypatch):
    model, ids = tiny(name, device).train(), torch.randint(50, (2, 20), device=device)

    def run():
        loss = model(ids, labels=ids, use_cache=False).loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    assert_same(model, run, monkeypatch)


def test_packed_sequences_start_afresh():
    q, k, v = torch.randn(3, 1, 9, 2, 4)
    gate, rates = torch.rand(1, 9, 2), -torch.rand(2)

    def delta(part, **options):
        tokens = (x[:, part] for x in (q, k / 4, v, -gate, gate))
        return _recurrent_layers.gated_delta_rule(*tokens, **options)[0]

    def mamba(part, **options):
        x, dt, b, c = (x[:, part] for x in (v, gate, k, q))
        return _recurrent_layers.chunk_scan(x, dt, rates, b, c, **options)

    packed = delta(slice(9), cu_seqlens=torch.tensor([0, 4, 9]))
    assert_near(packed[:, 4:], delta(slice(4, 9)), 1e-5)
    packed = mamba(slice(9), seq_idx=(torch.arange(9)[None] >= 4).int())
    assert_near(packed[:, 4:], mamba(slice(4, 9)), 1e-5)


def test_closing_gives_the_library_its_functions_back():
    model = tiny("mamba2", "cpu")
    module = sys.modules[type(model).__module__]
    own = module.mamba2_chunk_scan
    with use_linear_attention(model):
        assert module.mamba2_chunk_scan is not own
    assert module.mamba2_chunk_scan is own


def test_a_model_with_no_such_layer_raises():
    with pytest.raises(wf.Error, match="Linear has no layer that calls"):
        use_linear_attention(torch.nn.Linear(2, 2))
