#include "report/attention_work.hpp"

#include <algorithm>
#include <array>
#include <numbers>

#include "cpu/evaluator.hpp"
#include "graph/pads.hpp"
#include "graph/transform.hpp"
#include "kernels/attention/attention.hpp"
#include "math/internal_math.hpp"
#include "runtime/layout.hpp"
#include "support.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

constexpr std::int64_t sample_count = 1 << 15;
constexpr std::int64_t queries_per_key = 16;

/// The two shares of `Visible`, as array math. Each row of the sample is one key, and holds queries
/// at equal distances.
Nodes visible_shares(const Node& node) {
  const Shape& space = score_space(node);
  const bool paged = config_of<AttentionConfig>(node)->paged;
  const std::int64_t columns = std::min(queries_per_key, space[2]);
  const Shape shape{sample_count / columns, columns};
  const auto sample = [&](const char* operand, std::vector<Expr> at) {
    for (Expr& place : at) place = broadcast_to(astype(place, int64), shape);
    return sample_of(Expr(operand_at(node, operand)), at);
  };
  // The fractions of an irrational number's multiples spread evenly, and in step with no mask.
  const Expr row = reshape(astype(arange(shape[0]), float64), {-1, 1}) + 0.5;
  const auto spread = [&](double step) { return row * step - floor(row * step); };
  const Expr batch = floor(row * space[0] / shape[0]);
  const Expr head = spread(std::numbers::sqrt3) * space[1];
  const Expr key = floor(spread(std::numbers::phi) * space[3]);
  const Expr along = (astype(arange(columns), float64) + spread(std::numbers::sqrt2)) / columns;
  const auto share = [](const Expr& x) { return mean(astype(x, float64)); };
  if (!paged) {
    const Expr shown = sample("visible", {batch, head, along * space[2], key});
    return {share(shown).node(), share(any(shown, 1)).node()};
  }

  // A sequence's queries are its last positions, and the mask is never asked past its end.
  const auto of_sequence = [&](const char* operand, const Expr& b) {
    return sample(operand, {b, 0, 0, 0});
  };
  const Expr length = of_sequence("length", batch);
  const Expr queries = of_sequence("query_end", batch) -
                       where(batch > 0, of_sequence("query_end", maximum(batch - 1, 0)), 0);
  const Expr query = maximum(length - queries + along * queries, 0);
  const Expr shown = (key < length) & (queries > 0) &
                     sample("visible", {batch, head, query, where(key < length, key, 0)});
  const std::int64_t tokens = node.shape[2];
  return {(share(where(shown, queries, 0)) * space[0] / tokens).node(),
          share(any(shown, 1)).node()};
}

}  // namespace

std::int64_t attention_tiles(const Node& node) {
  const auto& tiles = *config_of<AttentionConfig>(node);
  const bool by_keys = keeps_keys(tiles.pass);
  Shape own = operand_at(node, by_keys ? "k" : "q")->shape;
  if (tiles.packed) std::swap(own[1], own[2]);
  const std::int64_t along =
      ceil_div(own[2], by_keys ? tiles.tile_keys : tiles.tile_rows / tiles.group);
  // Paged sequences share one axis of tokens, but never a tile.
  const std::int64_t sequences = tiles.paged ? score_space(node)[0] : 1;
  return node.shape[0] * own[0] * (own[1] / tiles.group) * std::max(along, sequences);
}

std::optional<Visible> MaskSampler::visible(const Node& node) {
  const NodePtr& mask = operand_at(node, "visible");
  const auto [entry, is_new] =
      known_.try_emplace({mask, operand_at(node, "length"), operand_at(node, "query_end")});
  try {
    if (is_new) entry->second = evaluate(visible_shares(node));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the report says that it is unknown
  }
  return entry->second;
}

Visible MaskSampler::evaluate(const Nodes& shares) const {
  const auto is_costly = [](const Node& node) {
    return node.is<kind::Kernel, kind::Scatter, kind::Draw, kind::Loop, kind::Collective>();
  };
  const std::int64_t max_elements = device_ != nullptr ? 1 << 28 : 1 << 21;
  std::vector<cpu::HostArray> inputs(call_.inputs.size());
  Graph graph{.inputs = std::vector<Spec>(inputs.size())};
  std::vector<std::vector<std::byte>> copies;
  for (const NodePtr& node : topological_order(shares, is_costly)) {
    const auto* input = node->as<kind::Input>();
    if (is_costly(*node) || node->size() > max_elements ||
        (input != nullptr && device_ == nullptr)) {
      fail("the mask cannot be sampled");
    }
    if (input == nullptr) continue;
    graph.inputs[input->index] = {node->shape, node->dtype};
    const ArrayView& array = call_.inputs[input->index];
    const auto [begin, end] = extent(array);
    std::vector<std::byte>& copy = copies.emplace_back(end - begin);
    device_->copy(copy.data(), static_cast<std::byte*>(array.data) + begin, copy.size());
    inputs[input->index] = {copy.data() - begin, strides_of(array)};
  }
  graph.outputs = transform(shares, topological_order(shares),
                            [](const Node&, const NodePtr& node) { return without_pad(node); });
  Visible visible;
  const std::array<cpu::HostArray, 2> outputs{{{&visible.scores}, {&visible.keys}}};
  std::int64_t random_state = 0;
  cpu::evaluate(graph, inputs, outputs, call_.scalars, random_state);
  return visible;
}

}  // namespace warpfuse
