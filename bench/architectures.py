"""Other people's models, with a few layers at full width, on batches that are drawn by seed."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

import torch

from steps import MODES, Case

Built = tuple[Any, dict[str, Any]]
TINY = {"vocab_size": 99, "num_hidden_layers": 1, "hidden_size": 192, "intermediate_size": 64}


def decoder(width: int, heads: int, groups: int, inner: int, words: int, **more: Any) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": groups} | more


# By transformers' name for each: its head, the most tokens in a row, and its configuration.
TEXT: dict[str, tuple[str, int, dict[str, Any]]] = {
    "gpt2": ("CausalLM", 1024, {}),
    "llama": ("CausalLM", 4096, decoder(2048, 32, 8, 8192, 32000)),
    "qwen3": ("CausalLM", 4096, decoder(1024, 16, 8, 3072, 151936)),
    "gemma2": ("CausalLM", 2048, decoder(2304, 8, 4, 9216, 64000, sliding_window=512)),
    "phi3": ("CausalLM", 2048, {}),
    "gpt_neox": ("CausalLM", 2048, decoder(2048, 16, 16, 8192, 50304)),
    "opt": ("CausalLM", 2048, {}),
    "qwen3_moe": (
        "CausalLM",
        2048,
        decoder(2048, 32, 4, 6144, 32000, num_experts=32, num_experts_per_tok=4),
    ),
    "bert": ("MaskedLM", 512, {}),
    "roberta": ("SequenceClassification", 512, {"max_position_embeddings": 514}),
    "modernbert": ("MaskedLM", 1024, {}),
    "t5": ("Seq2SeqLM", 512, {"d_model": 768, "d_ff": 3072, "num_heads": 12}),
    "bart": ("Seq2SeqLM", 1024, {}),
    "whisper": (
        "SpeechSeq2Seq",
        256,
        {"d_model": 768, "encoder_attention_heads": 12, "decoder_attention_heads": 12}
        | {"encoder_ffn_dim": 3072, "decoder_ffn_dim": 3072},
    ),
}
# By timm's name for each: the sides that it takes, whether it is channels last, and its depth.
IMAGES: dict[str, tuple[list[int], list[bool], dict[str, Any]]] = {
    "vit_base_patch16_224": ([224], [False], {"depth": 2}),
    "eva02_base_patch14_224": ([224], [False], {"depth": 2}),
    "swin_tiny_patch4_window7_224": ([224], [False], {"depths": (2, 1), "num_heads": (3, 6)}),
    "mixer_b16_224": ([224], [False], {}),
    "convnext_tiny": ([224, 256], [True, False], {"depths": (1, 1, 1, 1)}),
    "resnet50": ([224, 256], [True], {"layers": (1, 1, 1, 1)}),
    "efficientnet_b0": ([224, 240], [True, False], {}),
    "mobilenetv3_large_100": ([224, 256], [True, False], {}),
}
# By diffusers' name for each: the sides of its latents, and its configuration.
DIFFUSION: dict[str, tuple[list[int], dict[str, Any]]] = {
    "AutoencoderKL": (
        [32, 40, 48],
        {"block_out_channels": (128, 256, 512), "layers_per_block": 1}
        | {"down_block_types": ["DownEncoderBlock2D"] * 3}
        | {"up_block_types": ["UpDecoderBlock2D"] * 3},
    ),
    "UNet2DConditionModel": (
        [48, 64],
        {"block_out_channels": (320, 640), "layers_per_block": 1, "cross_attention_dim": 768}
        | {"down_block_types": ("DownBlock2D", "DownBlock2D"), "attention_head_dim": 10}
        | {"up_block_types": ("UpBlock2D", "UpBlock2D")},
    ),
    "DiTTransformer2DModel": ([32, 64], {"num_layers": 2}),
}


def text_model(name: str, layers: int, batch: int, length: int, tiny: bool, **more: int) -> Built:
    import transformers

    head, _, settings = TEXT[name]
    depths = ["num_hidden_layers"]
    if "Seq2Seq" in head:
        layers = 1  # on each side
        depths += ["num_decoder_layers" if name == "t5" else "decoder_layers"]
    settings = settings | dict.fromkeys(depths, layers) | more
    if tiny:
        batch, length = 2, 9
        settings |= TINY | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1)
    config = transformers.AutoConfig.for_model(name, **settings)
    # Each back end would draw other numbers, which no check could follow.
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    config.use_cache = False
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)

    def tokens(length: int) -> Any:
        return torch.randint(3, config.vocab_size, (batch, length))

    words = tokens(length)
    shown = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    padded = {"input_ids": words, "attention_mask": shown.long()}
    if head == "CausalLM":
        return model, {"input_ids": words, "labels": words}
    if head == "MaskedLM":
        return model, padded | {
            "labels": words.where(shown & (torch.rand(words.shape) < 0.15), -100)
        }
    if head == "SequenceClassification":
        return model, padded | {"labels": torch.randint(2, (batch,))}
    config.decoder_start_token_id = 2
    if head == "Seq2SeqLM":
        return model, padded | {"labels": tokens(length // 2)}
    return model, {"input_features": torch.randn(batch, 80, 3000), "labels": words}


def without_labels(build: Callable[[bool], Built], tiny: bool) -> Built:
    model, arguments = build(tiny)
    labels = arguments.pop("labels")
    if model.config.is_encoder_decoder:
        arguments["decoder_input_ids"] = labels
    return model, arguments


def image_model(name: str, batch: int, side: int, tiny: bool) -> Built:
    import timm

    settings = IMAGES[name][2] | ({"drop_path_rate": 0.0} if "swin" in name else {})
    model = timm.create_model(name, **settings)
    if hasattr(model, "conv_head"):
        # The first block of each stage, which changes the width. The early ones cost the most.
        model.blocks = torch.nn.Sequential(*(stage[0] for stage in model.blocks[:4]))
        model.conv_head = torch.nn.Conv2d(80, model.conv_head.out_channels, 1)
    elif hasattr(model, "blocks"):
        model.blocks = model.blocks[:2]
    if tiny:
        batch, side = 2, side if len(IMAGES[name][0]) == 1 else 32  # some take only one side
    return model, {"x": torch.randn(batch, 3, side, side)}


def diffusion_model(name: str, batch: int, side: int, tiny: bool) -> Built:
    import diffusers

    batch, side = (2, 8) if tiny else (batch, side)
    model = getattr(diffusers, name)(**DIFFUSION[name][1], sample_size=side)
    latents, times = torch.randn(batch, 4, side, side), torch.randint(1000, (batch,))
    if name == "AutoencoderKL":
        return model.decoder, {"sample": latents}
    if name == "UNet2DConditionModel":
        prompt = torch.randn(batch, 77, 768)
        return model, {"sample": latents, "timestep": times, "encoder_hidden_states": prompt}
    for module in model.modules():
        if hasattr(module, "dropout_prob"):  # of the class labels
            module.dropout_prob = 0
    return model, {"hidden_states": latents, "timestep": times, "class_labels": times.flip(0)}


def import_libraries() -> None:
    """Before the fork, so that it is paid for once."""
    import diffusers.models.autoencoders.autoencoder_kl
    import diffusers.models.unets.unet_2d_condition  # noqa: F401
    import timm  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401


def draw(seed: int) -> Iterator[Case]:
    """One case of each architecture."""

    def drawn(name: str) -> tuple[Random, str]:
        random = Random(f"{seed} {name}")
        return random, random.choices(MODES, [5, 2, 3])[0]

    def case(name: str, mode: str, build: Any, cost: float, last: bool = False) -> Case:
        name += f"{', channels last' if last else ''}, {mode}"
        cost *= 1 if mode == "inference" else 3
        return Case(name, "models", mode, build, channels_last=last, cost=cost)

    for name, (head, longest, _) in TEXT.items():
        random, mode = drawn(name)
        if "moe" in name and mode == "autocast":
            mode = "training"  # PyTorch compiles grouped products in bfloat16 only
        length = random.choice([longest, longest // 2, random.randint(longest // 3, longest)])
        batch = round(random.choice([8192, 12288, 16384] if longest <= 1024 else [8192]) / length)
        batch = random.choice([8, 12, 16]) if name == "whisper" else batch
        layers = 3 if name == "modernbert" else 2  # two of its three attend in a window
        build: Any = partial(text_model, name, layers, batch, length)
        build = partial(without_labels, build) if mode == "inference" else build
        yield case(f"{name}, {batch}×{length}", mode, build, 3 if "Seq2Seq" in head else 2)
    for name, (sides, layouts, _) in IMAGES.items():
        random, mode = drawn(name)
        batch, side = random.choice([64, 96, 100, 128]), random.choice(sides)
        build, cost = partial(image_model, name, batch, side), 4 if True in layouts else 2
        yield case(f"{name}, {batch}×{side}²", mode, build, cost, random.choice(layouts))
    for name, (sides, _) in DIFFUSION.items():
        random, mode = drawn(name)
        batch, side = random.choice([8, 12, 16]), random.choice(sides)
        batch *= 4 if (name, side) == ("DiTTransformer2DModel", 32) else 1
        mode = "inference" if name == "AutoencoderKL" else mode
        build, cost = partial(diffusion_model, name, batch, side), 2 if "DiT" in name else 5
        yield case(f"{name}, {batch}×{side}²", mode, build, cost)
