#include "model.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

using wf::Expr;
using wf::Slice;
using wf::Tensor;

namespace {

constexpr std::int64_t page_size = 64;
/// A prompt is read this many tokens at a time.
constexpr std::int64_t chunk_size = 512;

// ---- The math. `x` is [tokens, width].

using Exprs = std::vector<Expr>;

Expr wide(const Expr& x) { return astype(x, wf::float32); }

/// `x @ matrix.mT`. One token leaves tensor cores nothing to do, and as a sum along each row, the
/// product shares its kernel with the math on both sides of it.
Expr product(const Expr& x, const Expr& matrix) {
  if (x.shape()[0] > 1) return matmul(astype(x, matrix.dtype()), matrix.mT());
  return sum(wide(matrix) * wide(x), -1)[wf::newaxis];
}

Expr biased(const Expr& y, const Exprs& linear) { return linear.size() > 1 ? y + linear[1] : y; }

/// A linear layer after an RMS norm. For one token, each row of the product sums the squares for
/// itself and is scaled afterwards, so the norm needs no kernel.
Expr normed_linear(const Expr& x, const Expr& norm, const Expr& eps, const Exprs& linear) {
  const Expr& matrix = linear[0];
  if (x.shape()[0] > 1) return biased(product(wf::nn::rms_norm(x, norm, eps), matrix), linear);
  const Expr scale = rsqrt(mean(square(broadcast_to(wide(x), matrix.shape())), -1) + eps);
  return biased(product(wide(x) * norm, matrix) * scale, linear);
}

Expr last_positions(const Expr& length, std::int64_t count) {
  return length - count + wf::arange(count);
}

const auto embed = wf::jit(
    [](Expr tokens, Expr length, std::int64_t count, Expr embeddings, Expr frequencies, Expr gain) {
      const Expr positions = last_positions(length, count);
      const Expr angles = wide(positions)(Slice{}, wf::newaxis) * frequencies;
      return std::tuple(embeddings[tokens[positions]], cos(angles) * gain, sin(angles) * gain);
    });

const auto attend = wf::jit([](Expr x, Expr norm, Expr eps, Exprs qkv, Exprs out, Expr cos,
                               Expr sin, Expr cache, Expr page_table, Expr length) {
  const std::int64_t count = x.shape()[0], key_heads = cache.shape()[2] / 2,
                     size = cache.shape()[3];
  const Expr heads = reshape(normed_linear(x, norm, eps, qkv), {count, -1, size});

  // RoPE turns element i of a head together with element i + size / 2.
  const Expr pairs = reshape(heads, {count, -1, 2, size / 2});
  const Expr sign = wide(wf::arange(-1, 2, 2))(Slice{}, wf::newaxis);
  const wf::Shape each_token{count, 1, 1, size / 2};
  const Expr turned =
      reshape(pairs * reshape(cos, each_token) + flip(pairs, 2) * sign * reshape(sin, each_token),
              heads.shape());
  const Expr q = turned(Slice{}, Slice{.stop = -2 * key_heads});
  const Expr k = turned(Slice{}, Slice{-2 * key_heads, -key_heads});
  const Expr v = heads(Slice{}, Slice{-key_heads});

  // Keys and values share an array, so one kernel appends both.
  const Expr positions = last_positions(length, count);
  cache = cache.at(page_table(0, floor_divide(positions, page_size)), positions % page_size)
              .set(wf::concat({k, v}, 1), wf::IndexMode::raise, /*unique_indices=*/true);
  const wf::PagedCache paged{cache(Slice{}, Slice{}, Slice{0, key_heads}),
                             cache(Slice{}, Slice{}, Slice{key_heads}), page_table, length};
  const Expr mixed =
      paged_attention(astype(q, x.dtype()), paged, {}, {.mask = wf::masks::causal()});
  const Expr change = biased(product(reshape(mixed, {count, -1}), out[0]), out);
  return std::pair(astype(x + change, x.dtype()), cache);
});

const auto feed_forward =
    wf::jit([](Expr x, Expr norm, Expr eps, Exprs gate, Exprs up, Exprs down) {
      const Expr hidden =
          wf::nn::silu(normed_linear(x, norm, eps, gate)) * normed_linear(x, norm, eps, up);
      const Expr change = biased(product(astype(hidden, x.dtype()), down[0]), down);
      return astype(x + change, x.dtype());
    });

const auto append = wf::jit([](Expr x, Expr norm, Expr head, Expr tokens, Expr length) {
  // The norm's scale is the same for all the logits, so it cannot change which is the largest.
  const Expr logits = product(wide(x[Slice{-1}]) * norm, head);
  const Expr best = where(all(isfinite(logits), -1), argmax(logits, -1), Sequence::no_token);
  return std::pair(tokens.at(length).set(best), length + 1);
});

// ---- The memory

/// Some rows of a row-major tensor.
Tensor rows(const Tensor& tensor, std::int64_t first, std::int64_t count) {
  wf::Shape shape = tensor.shape();
  shape[0] = count;
  return tensor.view(shape, {}, first * tensor.strides()[0]);
}

/// Calls a function for `Sequence::forward`.
auto on_stream(wf::Stream stream) {
  return [=](const char* /*name*/, const auto& function, const auto&... arguments) {
    function(arguments..., wf::Options{.stream = stream});
  };
}

}  // namespace

Model::Model(const Config& config, wf::DType dtype, wf::Location location, const Fill& fill)
    : config(config) {
  const auto weight = [&](const std::string& name, const wf::Shape& shape) {
    Tensor tensor = Tensor::empty(shape, dtype, location);
    fill(name + ".weight", tensor);
    return tensor;
  };
  // Layers that take one input are stacked, each with its number of outputs.
  using Parts = std::vector<std::pair<std::string, std::int64_t>>;
  const auto linear = [&](const Parts& parts, std::int64_t inputs, bool has_bias) {
    std::int64_t outputs = 0;
    for (const auto& part : parts) outputs += part.second;
    Linear stacked{Tensor::empty({outputs, inputs}, dtype, location)};
    if (has_bias) stacked.push_back(Tensor::empty({outputs}, dtype, location));
    for (std::int64_t first = 0; const auto& [name, count] : parts) {
      fill(name + "_proj.weight", rows(stacked[0], first, count));
      if (has_bias) fill(name + "_proj.bias", rows(stacked[1], first, count));
      first += count;
    }
    return stacked;
  };

  const std::int64_t width = config.width, hidden = config.mlp_width;
  const std::int64_t q = config.heads * config.head_size, kv = config.key_heads * config.head_size;
  embeddings = weight("model.embed_tokens", {config.vocabulary, width});
  for (int i = 0; i < config.layers; ++i) {
    const std::string layer = fmt::format("model.layers.{}.", i);
    const std::string attention = layer + "self_attn.", mlp = layer + "mlp.";
    layers.push_back({weight(layer + "input_layernorm", {width}),
                      weight(layer + "post_attention_layernorm", {width}),
                      linear({{attention + "q", q}, {attention + "k", kv}, {attention + "v", kv}},
                             width, config.attention_bias),
                      linear({{attention + "o", width}}, q, config.attention_bias),
                      linear({{mlp + "gate", hidden}}, width, config.mlp_bias),
                      linear({{mlp + "up", hidden}}, width, config.mlp_bias),
                      linear({{mlp + "down", width}}, hidden, config.mlp_bias)});
  }
  norm = weight("model.norm", {width});
  head = config.tied ? embeddings : weight("lm_head", embeddings.shape());
  frequencies =
      Tensor::from(config.rope_frequencies, {config.head_size / 2}, wf::float32, location);
}

std::int64_t Model::bytes_per_step() const {
  std::int64_t count = config.width + norm.size() + head.size();
  for (const Layer& layer : layers) {
    count += layer.attention_norm.size() + layer.mlp_norm.size();
    for (const Linear& linear : {layer.qkv, layer.out, layer.gate, layer.up, layer.down}) {
      for (const Tensor& weight : linear) count += weight.size();
    }
  }
  return count * itemsize(head.dtype());
}

Sequence::Sequence(const Model& model, std::int64_t capacity) : model_(model) {
  const Config& config = model.config;
  const wf::DType dtype = model.head.dtype();
  const wf::Location location = model.head.location();
  // Pages may lie in any order. A server would take them from a free list as sequences grow.
  const std::int64_t pages = (capacity + page_size - 1) / page_size;
  std::vector<std::int64_t> order(pages);
  std::iota(order.rbegin(), order.rend(), 0);
  page_table_ = Tensor::from(order, {1, pages}, wf::int64, location);
  for (int i = 0; i < config.layers; ++i) {
    caches_.push_back(
        Tensor::empty({pages, page_size, 2 * config.key_heads, config.head_size}, dtype, location));
  }
  tokens_ = Tensor::empty({capacity}, wf::int64, location);
  length_ = Tensor::empty({1}, wf::int64, location);
  x_ = Tensor::empty({chunk_size, config.width}, dtype, location);
  cos_ = Tensor::empty({chunk_size, config.head_size / 2}, wf::float32, location);
  sin_ = Tensor::empty(cos_.shape(), wf::float32, location);
}

// Each half of a layer is a function of its own. `x` is then stored by the kernel that adds to it,
// and not summed again for each row of the next product.
void Sequence::forward(std::int64_t count, bool appends, const auto& call) const {
  const Tensor x = rows(x_, 0, count), cos = rows(cos_, 0, count), sin = rows(sin_, 0, count);
  const double eps = model_.config.norm_eps;
  call("embed", embed, tokens_, length_, count, model_.embeddings, model_.frequencies,
       model_.config.rope_gain, out(x, cos, sin));
  for (std::size_t i = 0; i < caches_.size(); ++i) {
    const Model::Layer& layer = model_.layers[i];
    call("attend", attend, x, layer.attention_norm, eps, layer.qkv, layer.out, cos, sin, caches_[i],
         page_table_, length_, out(x, caches_[i]));
    call("feed_forward", feed_forward, x, layer.mlp_norm, eps, layer.gate, layer.up, layer.down,
         out(x));
  }
  if (!appends) return;
  call("append", append, x, model_.norm, model_.head, tokens_, length_, out(tokens_, length_));
}

void Sequence::start(const std::vector<std::int64_t>& prompt) const {
  const std::int64_t total = std::ssize(prompt);
  rows(tokens_, 0, total).copy_from(Tensor::from(prompt, {total}));
  for (std::int64_t done = 0; done < total; done += chunk_size) {
    const std::int64_t length = std::min(done + chunk_size, total);
    length_.copy_from(Tensor::from<std::int64_t>({length}, {1}));
    forward(length - done, length == total, on_stream(nullptr));
  }
}

void Sequence::step(wf::Stream stream) const { forward(1, true, on_stream(stream)); }

void Sequence::explain(const std::string& target) const {
  forward(1, true, [&](const char* name, const auto& function, const auto&... arguments) {
    fmt::print("{}, on {}\n", name, to_string(function.explain(arguments..., wf::target(target))));
  });
}

std::vector<std::int64_t> Sequence::tokens(std::int64_t first, std::int64_t count) const {
  return rows(tokens_, first, count).to_vector<std::int64_t>();
}
