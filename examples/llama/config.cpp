#include "config.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <string>

#include "checkpoint.hpp"

using nlohmann::json;

namespace {

/// A JSON object whose values are checked as they are read. Null counts as absent.
struct Settings {
  std::string file;
  json values;

  json get(const char* key, const json& fallback = {}) const {
    return values.contains(key) && !values[key].is_null() ? values[key] : fallback;
  }
  [[noreturn]] void refuse(const char* key, const std::string& why) const {
    fail("{}: {} is {}, but {}", file, key, get(key).is_null() ? "missing" : get(key).dump(), why);
  }
  void require(const char* key, const json& only) const {
    if (get(key, only) == only) return;
    refuse(key, only.is_null() ? "that is not supported" : "only " + only.dump() + " is supported");
  }
  bool flag(const char* key, bool fallback = false) const {
    if (!get(key, fallback).is_boolean()) refuse(key, "must be true or false");
    return get(key, fallback);
  }
  double positive(const char* key, const json& fallback = {}) const {
    const json value = get(key, fallback);
    if (!value.is_number() || value <= 0) refuse(key, "must be a positive number");
    return value;
  }
  std::int64_t size(const char* key, const json& fallback) const {
    const double value = positive(key, fallback);
    if (value != std::floor(value) || value > 0x1p30) refuse(key, "must be an integer up to 2^30");
    return static_cast<std::int64_t>(value);
  }
};

/// Every kind of scaling slows some pairs down by `factor`, keeps some, and blends those between.
void read_rope(const Settings& model, Config& config) {
  const char* key = model.get("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  const Settings rope{model.file + ": " + key, model.get(key, json::object())};
  if (!rope.values.is_object()) model.refuse(key, "must be an object");
  model.require("partial_rotary_factor", 1);
  rope.require("partial_rotary_factor", 1);
  const char* type_key = rope.values.contains("rope_type") ? "rope_type" : "type";
  const json type = rope.get(type_key, "default");
  // Dynamic scaling starts past max_position_embeddings, which no request may reach.
  const bool is_plain = type == "default" || type == "dynamic";
  if (!is_plain && type != "linear" && type != "llama3" && type != "yarn") {
    rope.refuse(type_key, "only default, dynamic, linear, llama3 and yarn are supported");
  }
  const double base = rope.positive("rope_theta", model.positive("rope_theta", 10'000));
  const double factor = is_plain ? 1 : rope.positive("factor");
  const char* trained = "original_max_position_embeddings";
  // How often the fastest pair turned in the context that the model was trained on.
  const double turns =
      model.positive(trained, rope.positive(trained, config.context)) / (2 * std::numbers::pi);
  const double pairs = config.head_size / 2.0;

  double low = 0, high = 1;  // the ends of the blend
  if (type == "llama3") {
    low = rope.positive("low_freq_factor");
    high = rope.positive("high_freq_factor");
    if (high < low) rope.refuse("high_freq_factor", "must not be below low_freq_factor");
  } else if (type == "yarn") {
    const auto pair_turning = [&](double n) {
      return pairs * std::log(turns / n) / std::log(base);
    };
    low = pair_turning(rope.positive("beta_fast", 32));
    high = pair_turning(rope.positive("beta_slow", 1));
    const bool whole = rope.flag("truncate", true);
    low = std::max(whole ? std::floor(low) : low, 0.0);
    high = std::min(whole ? std::ceil(high) : high, 2 * pairs - 1);
    const auto gain = [&](double scale) {
      return 1 + scale * std::log(std::max(factor, 1.0)) / 10;
    };
    const bool is_ratio = rope.get("mscale", 0) != 0 && rope.get("mscale_all_dim", 0) != 0;
    config.rope_gain = rope.positive(
        "attention_factor",
        is_ratio ? gain(rope.positive("mscale")) / gain(rope.positive("mscale_all_dim")) : gain(1));
  }
  const auto blend = [&](double x) {
    return std::clamp((x - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
  };
  for (int pair = 0; pair < pairs; ++pair) {
    const double frequency = std::pow(base, -pair / pairs);
    const double kept = type == "llama3" ? blend(turns * frequency)
                        : type == "yarn" ? 1 - blend(pair)
                                         : 0;
    config.rope_frequencies.push_back(frequency * (kept + (1 - kept) / factor));
  }
}

void read_generation(const Settings& generation, Config& config) {
  // These would change what transformers' greedy search picks, or where it ends.
  for (const char* key : {"bad_words_ids", "begin_suppress_tokens", "constraints", "dola_layers",
                          "exponential_decay_length_penalty", "force_words_ids",
                          "forced_bos_token_id", "forced_eos_token_id", "sequence_bias",
                          "stop_strings", "suppress_tokens", "watermarking_config"}) {
    if (!generation.get(key).empty()) generation.require(key, nullptr);
  }
  for (const char* key : {"encoder_no_repeat_ngram_size", "min_new_tokens", "no_repeat_ngram_size",
                          "penalty_alpha"}) {
    generation.require(key, 0);
  }
  for (const char* key : {"encoder_repetition_penalty", "guidance_scale", "repetition_penalty"}) {
    generation.require(key, 1);
  }
  generation.require("token_healing", false);
  if (generation.get("min_length", 0) != 0) config.min_length = generation.size("min_length", {});

  for (const json& token : generation.get("eos_token_id")) {  // a number is a range of one
    if (!token.is_number_integer()) generation.refuse("eos_token_id", "must be token ids");
    config.end_tokens.push_back(token);
  }
}

}  // namespace

Config read_config(const std::filesystem::path& folder) {
  if (!is_directory(folder)) fail("{} is not a folder", folder.string());
  const auto open = [&](const char* name) { return Settings{name, read_json(folder / name)}; };
  const Settings model = open("config.json");
  if (model.get("model_type") != "llama") model.refuse("model_type", "only llama is supported");
  if (model.get("hidden_act") != "swish") model.require("hidden_act", "silu");
  for (const char* key : {"quantization_config", "attention_chunk_size"}) {
    model.require(key, nullptr);
  }
  model.require("is_causal", true);

  Config config{.vocabulary = model.size("vocab_size", 32'000),
                .width = model.size("hidden_size", 4096),
                .mlp_width = model.size("intermediate_size", 11'008),
                .layers = model.size("num_hidden_layers", 32),
                .heads = model.size("num_attention_heads", 32),
                .key_heads = model.size("num_key_value_heads", config.heads),
                .head_size = model.size("head_dim", config.width / config.heads),
                .context = model.size("max_position_embeddings", 2048),
                .window = model.size("sliding_window", config.context),
                .norm_eps = model.positive("rms_norm_eps", 1e-6),
                .tied = model.flag("tie_word_embeddings"),
                .attention_bias = model.flag("attention_bias"),
                .mlp_bias = model.flag("mlp_bias")};
  if (config.heads % config.key_heads != 0) {
    model.refuse("num_key_value_heads", "must divide num_attention_heads");
  }
  if (config.head_size % 2 != 0) fail("config.json: the head size, {}, is odd", config.head_size);
  read_rope(model, config);
  const char* generation = "generation_config.json";
  read_generation(exists(symlink_status(folder / generation)) ? open(generation) : model, config);
  return config;
}
