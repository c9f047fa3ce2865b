"""GPT-2, BERT and Llama through the back end. The real weights are downloaded."""

import copy

import pytest
import torch
import transformers

import warpfuse as wf
from emulator import uncompiled
from models import TINY, compiled_step, padded_batch, step, tiny

SENTENCES = ["A kernel that reads each row once runs at the speed of a copy.", "Too short."]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai-community/gpt2", transformers.AutoModelForCausalLM),
        ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM),
        ("HuggingFaceTB/SmolLM2-135M", transformers.AutoModelForCausalLM),
    ],
    ids=["gpt2", "bert", "smollm2"],
)
def test_real_weights_give_pytorchs_logits_on_a_padded_batch(name, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    model = kind.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad(), uncompiled(), wf.torch.record() as recording:
        logits = torch.compile(model, backend="warpfuse", fullgraph=True)(**batch).logits
        expected = model(**batch).logits
    assert not recording.left_to_pytorch
    torch.testing.assert_close(logits, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


@pytest.mark.parametrize("name", TINY)
def test_gradients_in_float32(name, device):
    model, batch = tiny(name).to(device), padded_batch(3, 20, device)
    with uncompiled():
        found, recording = compiled_step(model, batch)
    assert all(device == "cuda" and "attention" in name for name in recording.left_to_pytorch)
    torch.testing.assert_close(found, step(model, batch))


@pytest.mark.gpu
@pytest.mark.parametrize("name", TINY)
def test_gradients_in_bfloat16_are_as_close_to_float32_as_eagers(name):
    model, batch = tiny(name).to("cuda", torch.bfloat16), padded_batch(3, 300, "cuda")
    found, recording = compiled_step(model, batch, "h100")
    assert not recording.left_to_pytorch
    assert sum(step.family == "attention" for plan in recording.plans for step in plan.steps) == 4
    exact = step(copy.deepcopy(model).float(), batch)
    for ours, eager, right in zip(found, step(model, batch), exact, strict=True):
        assert (ours - right).norm() <= 2 * (eager - right).norm() + 1e-3 * right.norm() + 1e-6
