"""examples/llama against the transformers library: real weights, then small random checkpoints."""

import json
import shutil
import struct
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

import decoding
from emulator import BUILD
from table import Settings

TINY = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "eos_token_id": None,
}
# The output then crosses from the first page of 64 tokens into the second.
PROMPT = [i * i % 89 for i in range(58)]
NEW_TOKENS = 12
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def compile_nothing_more(monkeypatch):
    monkeypatch.setenv("WARPFUSE_ALSO_COMPILE", "")


def llama(*arguments):
    command = [BUILD / "examples/llama/llama", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def ours(folder, prompt=PROMPT, count=NEW_TOKENS, options=("--cpu",)):
    run = llama(*options, "--tokens", count, folder, *prompt)
    assert run.returncode == 0, run.stderr
    return [int(line) for line in run.stdout.split()]


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def theirs(folder, prompt=PROMPT, count=NEW_TOKENS):
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)
    tokens = load(folder).generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


def save(folder, dtype=torch.float32, shard_size="1GB", **settings):
    """With the library's own small weights, attention and RoPE would hardly change the tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**TINY | settings)).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.normal_(float("norm" in name), 0.3)
        elif "embed" in name:
            weight.normal_(0, 0.2 if model.config.tie_word_embeddings else 1)
        else:
            gain = 2 if "q_proj" in name else 1
            weight.normal_(0, gain * weight.shape[1] ** -0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="module")
def expected(original):
    tokens = theirs(original)
    assert len(set(tokens)) > NEW_TOKENS // 2  # a model that repeats itself would show little
    return tokens


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a modèle")


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


@pytest.mark.downloads
def test_smollm2_gives_the_tokens_of_transformers():
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", WEIGHTS])
    prompt = AutoTokenizer.from_pretrained(folder).encode("A GPU kernel runs fastest when")
    assert ours(folder, prompt, 5) == theirs(folder, prompt, 5)


VARIANTS = {
    "shards": {"shard_size": "20KB"},
    "tied": {"tie_word_embeddings": True},
    "float64": {"dtype": torch.float64},
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
    "attention bias": {"attention_bias": True},
    "mlp bias": {"mlp_bias": True},
    "a key head each": {"num_key_value_heads": 4, "head_dim": 8},
    "one key head": {"num_key_value_heads": 1, "rms_norm_eps": 0.5},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_tokens_of_transformers(tmp_path, variant):
    save(tmp_path, **VARIANTS[variant])
    tokens = theirs(tmp_path)
    assert len(set(tokens)) > 3
    assert ours(tmp_path) == tokens


@pytest.mark.parametrize("length", [1, 513, 600])
def test_a_prompt_of_any_number_of_chunks(original, length):
    prompt = (PROMPT * 11)[:length]
    assert ours(original, prompt, 4) == theirs(original, prompt, 4)


SCALED = {"factor": 8.0, "original_max_position_embeddings": 128}
ROPES = [
    {"rope_type": "default", "rope_theta": 50.0},
    {"type": "linear", "factor": 4.0},
    {"rope_type": "llama3", **SCALED, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "yarn", **SCALED},
    {"rope_type": "yarn", **SCALED, "beta_fast": 8.0, "truncate": False, "attention_factor": 0.8},
    {"rope_type": "yarn", **SCALED, "mscale": 3.0, "mscale_all_dim": 0.5},
]


@pytest.mark.parametrize("rope", ROPES)
def test_scaled_rope_in_the_new_and_the_old_spelling(folder, expected, rope):
    edit_json(folder / "config.json", rope_parameters={"rope_theta": 10_000.0} | rope)
    tokens = theirs(folder)
    assert ours(folder) == tokens != expected
    scaling = dict(rope)
    theta = scaling.pop("rope_theta", 10_000)
    edit_json(folder / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=theta)
    assert ours(folder) == tokens


def test_mixed_types_and_stored_frequencies(folder):
    def mix(tensors):
        types = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
        for i, name in enumerate(tensors):
            tensors[name] = tensors[name].to(types[i % 4])
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)

    edit_tensors(folder, mix)
    assert ours(folder) == theirs(folder)


@pytest.mark.parametrize("dropped", [None, "model.embed_tokens.weight"])
def test_tied_embeddings_with_a_stored_head(folder, dropped):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, lambda tensors: tensors.pop(dropped, None))
    assert ours(folder) == theirs(folder)


def test_any_end_token_ends_the_output(folder, expected):
    edit_json(folder / "config.json", eos_token_id=expected[0])
    assert ours(folder) == theirs(folder) == expected  # generation_config.json names none
    distinct = list(dict.fromkeys(expected))
    edit_json(folder / "generation_config.json", eos_token_id=[distinct[5], distinct[3]])
    assert ours(folder) == theirs(folder) == expected[: expected.index(distinct[3]) + 1]
    (folder / "generation_config.json").unlink()
    assert ours(folder) == theirs(folder) == expected[:1]


def test_links_and_a_configuration_saved_on_windows(folder, expected, tmp_path):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(tmp_path / f"blob{number}")
        file.symlink_to(f"../blob{number}")
    assert ours(folder) == expected


def test_settings_that_the_request_does_not_reach(folder, expected):
    length = len(PROMPT) + NEW_TOKENS
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10_000.0}
    sizes = {"max_position_embeddings": length, "sliding_window": length}
    edit_json(folder / "config.json", rope_parameters=rope, **sizes)
    edit_json(folder / "generation_config.json", min_length=len(PROMPT), eos_token_id=95)
    assert ours(folder) == theirs(folder) == expected


def test_a_kernel_folder_is_filled_on_the_cpu_in_the_type_of_the_gpu(tmp_path, monkeypatch):
    folder = save(tmp_path / "model", torch.bfloat16, num_hidden_layers=1)
    monkeypatch.setenv("WARPFUSE_ALSO_COMPILE", "a100")
    with monkeypatch.context() as filling:
        filling.setenv("WARPFUSE_FILL_KERNEL_FOLDER", str(tmp_path / "kernels"))
        ours(folder, [1], 2, ["--cpu", "--dtype=bfloat16"])
    monkeypatch.setenv("WARPFUSE_USE_KERNEL_FOLDER", str(tmp_path / "kernels"))
    assert llama("--explain=a100", "--tokens=2", folder, 1).stderr == ""


def assert_refused(cause, *arguments):
    run = llama("--cpu", *arguments)
    assert (run.returncode, run.stdout) == (1, "")
    assert cause in run.stderr


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "gemma"}, 'model_type is "gemma"'),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"sliding_window": 16}, "sliding_window is 16"),
        ({"is_causal": False}, "is_causal is false"),
        ({"rope_scaling": {"type": "longrope", "factor": 2}}, 'type is "longrope"'),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor is missing"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"hidden_size": "32"}, 'hidden_size is "32"'),
        ({"head_dim": 15}, "15, is odd"),
        ({"intermediate_size": 40}, "has shape [48, 32], but config.json implies [40, 32]"),
        ({"num_hidden_layers": 1}, "holds model.layers.1."),
        ({"num_hidden_layers": 3}, "lacks model.layers.2."),
        ({"attention_bias": True}, "lacks model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_a_bad_setting_is_named(folder, settings, cause):
    edit_json(folder / "config.json", **settings)
    assert_refused(cause, folder, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("exponential_decay_length_penalty", [1, 3.0]),
        ("encoder_repetition_penalty", 3.0),
        ("encoder_no_repeat_ngram_size", 2),
        ("guidance_scale", 1.5),
        ("watermarking_config", {"bias": 2.0}),
        ("stop_strings", "."),
        ("token_healing", True),
        ("force_words_ids", [[5]]),
        ("penalty_alpha", 0.6),
        ("min_length", 2),
    ],
)
def test_a_setting_that_changes_a_greedy_search_is_named(folder, name, value):
    edit_json(folder / "generation_config.json", **{name: value})
    assert_refused(f"{name} is ", folder, 1)


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def in_header(change):
    def rewritten(data):
        end = 8 + struct.unpack_from("<Q", data)[0]
        header = json.loads(data[8:end])
        header[UP] |= change(header[UP])
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + data[end:]

    return rewrite(WEIGHTS, rewritten)


def shifted(by):
    return in_header(lambda entry: {"data_offsets": [x + by for x in entry["data_offsets"]]})


def in_generation(**settings):
    return lambda folder: edit_json(folder / "generation_config.json", **settings)


def with_weights_in(name):
    return lambda folder: edit_json(folder / "config.json", transformers_weights=name)


def break_link(folder):
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).symlink_to("gone")


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
DAMAGE = {
    "is not a folder": shutil.rmtree,
    "config.json is missing": lambda folder: (folder / "config.json").unlink(),
    "config.json is not valid JSON": rewrite("config.json", lambda data: data[:-9]),
    "holds no JSON object": rewrite("generation_config.json", lambda _: b"[]"),
    "repetition_penalty is 1.1": in_generation(repetition_penalty=1.1),
    'eos_token_id is "</s>"': in_generation(eos_token_id="</s>"),
    "only pytorch_model.bin": lambda f: (f / WEIGHTS).rename(f / "pytorch_model.bin"),
    "adapter": lambda folder: (folder / "adapter_config.json").touch(),
    "broken link": break_link,
    "other.safetensors is missing": with_weights_in("other.safetensors"),
    'transformers_weights is "adapter_model.bin"': with_weights_in("adapter_model.bin"),
    'transformers_weights is "../model.safetensors"': with_weights_in("../model.safetensors"),
    "Git LFS pointer": rewrite(WEIGHTS, lambda _: LFS_POINTER),
    "truncated: it has 0 bytes": rewrite(WEIGHTS, lambda _: b""),
    "truncated: it ends inside its header": rewrite(WEIGHTS, lambda data: data[:100]),
    "is truncated, or": rewrite(WEIGHTS, lambda data: data[:-1]),
    "3 bytes after its last tensor": rewrite(WEIGHTS, lambda data: data + b"abc"),
    "bad header: its length": rewrite(WEIGHTS, lambda _: b"<!DOCTYPE html>"),
    "parse error": rewrite(WEIGHTS, lambda data: data[:8] + b"\xff" + data[9:]),
    f"out of range: {UP}": shifted(2**40),
    "overlap": shifted(-4),
    f"{UP} has offsets": in_header(lambda _: {"dtype": "F16"}),
    "has a bad header": in_header(lambda _: {"shape": [-48, -32]}),
    "I8; quantised": in_header(lambda _: {"dtype": "I8"}),
    f"lacks {UP}": lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(UP)),
    "not finite": lambda folder: edit_tensors(folder, lambda t: t[UP][3].fill_(torch.nan)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(folder, cause):
    DAMAGE[cause](folder)
    assert_refused(cause, folder, 1)


@pytest.mark.parametrize(("shard_size", "file"), [("1GB", WEIGHTS), ("20KB", INDEX)])
def test_the_config_may_name_the_weights(tmp_path, shard_size, file):
    expected = ours(save(tmp_path, shard_size=shard_size))
    (tmp_path / file).rename(tmp_path / f"tuned-{file}")
    (tmp_path / WEIGHTS).write_bytes(LFS_POINTER)
    with_weights_in(f"tuned-{file}")(tmp_path)
    assert ours(tmp_path) == expected == theirs(tmp_path)


def test_damage_to_shards_is_named(tmp_path):
    places = json.loads((save(tmp_path, shard_size="20KB") / INDEX).read_text())["weight_map"]
    other = min(set(places.values()) - {places[UP]})
    edit_json(tmp_path / INDEX, weight_map=places | {UP: other})
    assert_refused(f"{other} lacks {UP}", tmp_path, 1)
    (tmp_path / other).unlink()
    assert_refused(f"{other} is missing", tmp_path, 1)
    edit_json(tmp_path / INDEX, weight_map=None)
    assert_refused("has no weight_map", tmp_path, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no token ids"),
        ([96], "token id 96 is outside"),
        (["--", -1], "token id -1 is outside"),
        (["Hello"], "'Hello' is not a token id"),
        (["--tokens=1023", 1, 2], "context of 1024"),
        (["--tokens=0", 1], "--tokens"),
        (["--dtype=int8", 1], "int8"),
        (["--beams=2", 1], "--beams"),
    ],
)
def test_a_bad_request_is_named(original, arguments, cause):
    assert_refused(cause, original, *arguments)


def test_a_layer_of_llama_3_is_seven_kernels(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(decoding.LLAMA_3_8B))
    plans = llama("--explain", "h200", tmp_path).stdout
    assert "attend, on h200 (sm_90a): 5 steps" in plans
    assert "feed_forward, on h200 (sm_90a): 2 steps" in plans


def test_the_benchmark_counts_the_weights_of_a_step():
    settings = Settings("cpu", tiny=True, peers=[], build=BUILD)
    layer = 2 * 64 + (64 + 16 + 16 + 64 + 3 * 64) * 64
    size = 2 if torch.cuda.is_available() else 4
    assert decoding.decode(settings)[1] == size * (64 + layer + 64 + 256 * 64)
    assert decoding.ROWS[0].measure(settings)["Target, of copy"] == "0.75"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "head_size", "length", "margin"),
    [
        (torch.float32, 64, 100, 1e-3),
        (torch.bfloat16, 128, 100, 0.15),
        (torch.float16, 64, 1100, 0.02),  # three chunks, and a cache that is split
    ],
)
def test_each_token_on_the_gpu_is_the_best_or_nearly_tied(
    tmp_path, dtype, head_size, length, margin
):
    """The logits have a spread of 1, so a wrong token is about 3 below the best."""
    sizes = {
        "vocab_size": 1000,
        "hidden_size": 256,
        "intermediate_size": 704,
        "head_dim": head_size,
    }
    save(tmp_path, dtype, attention_bias=True, max_position_embeddings=2048, **sizes)
    prompt = torch.randint(1000, [length]).tolist()
    tokens = ours(tmp_path, prompt, 100, options=())
    assert len(tokens) == 100
    with torch.no_grad():
        logits = load(tmp_path)(torch.tensor([prompt + tokens[:-1]])).logits[0, length - 1 :]
    shortfall = logits.amax(-1) - logits[range(100), tokens]
    print(f"largest shortfall: {shortfall.max():.4f}")
    assert shortfall.max() < margin

    last = next(i for i in range(10, 100) if tokens[i] not in tokens[:i])
    edit_json(tmp_path / "generation_config.json", eos_token_id=tokens[last])
    assert ours(tmp_path, prompt, 100, options=()) == tokens[: last + 1]
