// Llama's weights, and a sequence that grows by a token at each step.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "common.hpp"
#include "config.hpp"

struct Model {
  /// Fills the weight that has this name in a checkpoint.
  using Fill = std::function<void(const std::string& name, const wf::Tensor& weight)>;
  /// A matrix, and then its bias if it has one.
  using Linear = std::vector<wf::Tensor>;
  struct Layer {
    wf::Tensor attention_norm, mlp_norm;
    Linear qkv, out, gate, up, down;
  };

  Model(const Config& config, wf::DType dtype, wf::Location location, const Fill& fill);
  /// The bytes of weights that a step reads: all but the embeddings of other tokens.
  std::int64_t bytes_per_step() const;

  Config config;
  wf::Tensor embeddings, frequencies, norm, head;
  std::vector<Layer> layers;
};

/// All of its state lies beside the weights, so a step needs nothing from the host.
class Sequence {
 public:
  /// Stands in for a token when the logits are not finite.
  static constexpr std::int64_t no_token = -1;

  /// With room for `capacity` tokens. The model must outlive it.
  Sequence(const Model& model, std::int64_t capacity);

  /// Reads the prompt, and appends the first new token.
  void start(const std::vector<std::int64_t>& prompt) const;
  /// Queues the work that appends one more.
  void step(wf::Stream stream = nullptr) const;
  /// Prints the plans of a step for a kind of GPU, and runs nothing.
  void explain(const std::string& target) const;
  /// Waits for the steps that are queued.
  std::vector<std::int64_t> tokens(std::int64_t first, std::int64_t count) const;

 private:
  /// Gives `call` each function that reads the last `count` tokens, with its arguments.
  void forward(std::int64_t count, bool appends, const auto& call) const;

  const Model& model_;
  wf::Tensor tokens_, length_, page_table_;
  std::vector<wf::Tensor> caches_;  // [page, slot, key heads and then value heads, size]
  wf::Tensor x_, cos_, sin_;        // a row for each token that is being read
};
