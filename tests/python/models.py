"""The transformers library's models, run eagerly and through the back end."""

import copy

import torch
import transformers

import warpfuse.torch

SIZES = {"vocab_size": 307, "num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2}
TINY = {
    "gpt2": (
        transformers.AutoModelForCausalLM,
        {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    ),
    "bert": (
        transformers.AutoModelForMaskedLM,
        {"intermediate_size": 256, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
    "llama": (
        transformers.AutoModelForCausalLM,
        {"intermediate_size": 256, "num_key_value_heads": 1},
    ),
}


def tiny(name, **changes):
    torch.manual_seed(0)
    kind, settings = TINY[name]
    return kind.from_config(transformers.AutoConfig.for_model(name, **SIZES | settings | changes))


def padded_batch(batch, length, device="cpu"):
    ids = torch.randint(307, (batch, length), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(length) < torch.linspace(length, length // 3, batch)[:, None]
    given = {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "labels": ids.masked_fill(~mask, -100),
    }
    return {name: tensor.to(device) for name, tensor in given.items()}


def step(model, batch):
    """The logits, the loss and every gradient."""
    model.zero_grad()
    result = model(**batch)
    result.loss.backward()
    return [result.logits, result.loss, *(p.grad for p in model.parameters())]


def compiled_step(model, batch, target=None):
    model = torch.compile(copy.deepcopy(model), backend="warpfuse")
    with warpfuse.torch.record(target) as recording:
        return step(model, batch), recording
