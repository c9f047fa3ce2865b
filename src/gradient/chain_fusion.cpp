#include "gradient/chain_fusion.hpp"

#include <algorithm>

#include "gradient/chain.hpp"
#include "gradient/reverse.hpp"
#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "math/weightings.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

// A gradient is traced before its GPU is known, so these hold roughly for all. Times are in bytes.
constexpr double flops_per_byte = 150;
constexpr double typical_sms = 128;
constexpr double launch_bytes = 16 << 20;
/// These fill half a tile of the backward kernel at most, or of the product that stores weights.
constexpr double few_keys = 64;

struct ChainSizes {
  double key_matrices, rows, keys, head_size, value_size;  // the rows are those of all heads
  bool normalizes;
  bool both_passes;  // have kernels

  explicit ChainSizes(const Node& attention)
      : key_matrices(double(attention.operands[1]->shape[0] * attention.operands[1]->shape[1])),
        rows(double(attention.shape[0] * attention.shape[1] * attention.shape[2])),
        keys(double(attention.operands[1]->shape[2])),
        head_size(double(attention.operands[1]->shape[3])),
        value_size(double(attention.shape[3])),
        normalizes(attention.as<kind::Attention>()->rules->normalizes()),
        both_passes(has_both_kernels(attention.dtype,
                                     static_cast<std::int64_t>(std::max(head_size, value_size)))) {}

  static double in_steps(double length, double step) { return std::ceil(length / step) * step; }

  /// For one row, of each of the two products, as the kernel's tiles pad them.
  double fused_time() const {
    const double widths = in_steps(head_size, 16) + in_steps(value_size, 64);
    return std::max(2 * in_steps(keys, 128) * widths / flops_per_byte,
                    2 * (head_size + value_size));
  }
  /// A product with a short side hides only most of its arithmetic behind its traffic.
  double product_time(double width) const {
    const double arithmetic = 2 * keys * width / flops_per_byte, traffic = 2 * (keys + width);
    return std::max(arithmetic, traffic) + std::min(arithmetic, traffic) / 4;
  }
};

/// Whether the result goes on to math that its product would have run as an epilogue.
bool has_epilogue(const Node* node, const Users& users) {
  return std::ranges::any_of(users.at(node), [&](const NodePtr& user) {
    return user && (user->is<kind::View, kind::Reshape>() ? has_epilogue(user.get(), users)
                                                          : user->is<kind::Map, kind::Reduce>());
  });
}

bool gains_forward(const Chain& chain, const Users& users) {
  const ChainSizes sizes(*chain.attention);
  if (sizes.normalizes) return chain.weights.first == nullptr || sizes.keys > few_keys;
  double saved = sizes.product_time(sizes.head_size) + sizes.product_time(sizes.value_size) -
                 1.2 * sizes.fused_time();
  // It saves a launch too, but may need more: for an epilogue, to turn a matrix, or to add splits.
  int launches = int{sizes.rows < 128 * typical_sms && sizes.keys >= 1024} - 1;
  if (has_epilogue(chain.result.first, users)) saved -= 4 * sizes.value_size, ++launches;
  for (const int i : {1, 2}) launches += int{transposes(*chain.attention->operands[i])};
  return saved > 0 && saved * sizes.rows > launches * launch_bytes;
}

/// The backward kernel has a block for each tile of keys, so a few keys for very many rows leave
/// most SMs idle.
bool gains_backward(const Chain& chain, const NodeSet& active) {
  const ChainSizes sizes(*chain.attention);
  // A learned table takes a second pass, whose look-ups so short a row cannot hide.
  const auto is_learned = [&](const NodePtr& table) { return active.contains(table.get()); };
  if (sizes.keys <= few_keys &&
      std::ranges::any_of(std::span(chain.attention->operands).subspan(3), is_learned))
    return false;
  const double idle =
      std::max(typical_sms / (sizes.key_matrices * std::ceil(sizes.keys / 128)), 1.0);
  const double apart =
      2 * (sizes.product_time(sizes.head_size) + sizes.product_time(sizes.value_size)) +
      (sizes.normalizes ? 10 : 2) * sizes.keys;
  return idle == 1 ||
         2.5 * sizes.fused_time() * sizes.rows * idle < apart * sizes.rows + 6 * launch_bytes;
}

/// The chains that are `wanted`, of which no two share a product.
std::vector<Chain> find_chains(const Nodes& outputs, const Nodes& order,
                               const std::function<bool(const Chain&, const Users&)>& wanted) {
  std::vector<Chain> all, chosen;
  if (std::ranges::none_of(order, [](const NodePtr& node) { return may_end_chain(*node); }))
    return {};
  Users users(order.size());
  for (const NodePtr& output : outputs) users[output.get()].emplace_back();
  for (const NodePtr& node : order) {
    for (const NodePtr& operand : node->operands) users[operand.get()].push_back(node);
  }
  for (const NodePtr& node : order) {
    if (!may_end_chain(*node)) continue;
    const OriginScope scope(node->origin);
    for (Chain& chain : chains_into(node, users)) {
      if (wanted(chain, users)) all.push_back(std::move(chain));
    }
  }
  // The projection that makes the queries forms a chain with the scores too, but saves less.
  std::ranges::stable_sort(all, std::greater<>(), [](const Chain& chain) {
    return std::pair(ChainSizes(*chain.attention).normalizes, chain.first->size());
  });
  NodeSet taken;
  for (Chain& chain : all) {
    if (taken.contains(chain.first) || taken.contains(chain.second)) continue;
    taken.insert({chain.first, chain.second});
    chosen.push_back(std::move(chain));
  }
  return chosen;
}

}  // namespace

Nodes with_chains_fused(const Nodes& outputs, const std::function<bool(const Node&)>& has_kernel,
                        bool has_fast_products) {
  const auto wanted = [&](const Chain& chain, const Users& users) {
    const ChainSizes sizes(*chain.attention);
    const bool saves_much = sizes.normalizes && chain.weights.first == nullptr;
    return ((has_fast_products && sizes.both_passes) || saves_much) &&
           has_kernel(*chain.attention) && gains_forward(chain, users);
  };
  const Nodes order = topological_order(outputs);
  Replacements replacements, weights;
  const std::vector<Chain> chains = find_chains(outputs, order, wanted);
  for (const Chain& chain : chains) {
    replacements.insert(chain.result);
    if (chain.weights.first != nullptr) weights.insert(chain.weights);
  }
  // New weights depend on the values, so two chains whose values come of each other's weights would
  // form a cycle. That takes other weights between a chain's own and its second product.
  const auto has_new_weights = [&](const NodePtr& node) { return weights.contains(node.get()); };
  for (const Chain& chain : chains) {
    if (chain.weights.first == nullptr) continue;
    const auto own = std::ranges::find(order, chain.weights.first, &NodePtr::get);
    const auto second = std::ranges::find(own, order.end(), chain.second, &NodePtr::get);
    if (std::none_of(own + 1, second, has_new_weights)) replacements.insert(chain.weights);
  }
  return replaced(outputs, replacements);
}

Nodes with_active_chains_fused(const Nodes& outputs, const NodeSet& variables) {
  const Nodes order =
      topological_order(outputs, [&](const Node& node) { return variables.contains(&node); });
  const NodeSet active = active_nodes(order, variables);
  const auto wanted = [&](const Chain& chain, const Users& users) {
    return active.contains(chain.second) && ChainSizes(*chain.attention).both_passes &&
           gains_forward(chain, users) && gains_backward(chain, active);
  };
  // Weights that are wanted too keep their formula, whose gradient has products of 16 bits.
  Replacements replacements;
  for (const Chain& chain : find_chains(outputs, order, wanted)) replacements.insert(chain.result);
  return replaced(outputs, replacements, variables);
}

}  // namespace warpfuse
