#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

/// What config.json and generation_config.json say, with the defaults of transformers.
struct Config {
  std::int64_t vocabulary, width, mlp_width, layers, heads, key_heads, head_size, context;
  std::int64_t window;  // the model has no sliding mask, so a request must fit in it
  double norm_eps;
  bool tied, attention_bias, mlp_bias;
  std::vector<float> rope_frequencies;  // radians a position, for each pair of a head's elements
  double rope_gain = 1;
  std::vector<std::int64_t> end_tokens;
  std::int64_t min_length = 0;  // the model hides no end token, so a prompt must be this long
};

/// Throws for a setting that is invalid, or that the model would not honour.
Config read_config(const std::filesystem::path& folder);
