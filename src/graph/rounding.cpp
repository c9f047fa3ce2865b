#include "graph/rounding.hpp"
#include "graph/kernel.hpp"
#include "support.hpp"

#include <algorithm>
#include <ranges>
#include <span>

namespace warpfuse {
namespace {

bool compares(const Node& node) {
  if (const auto* map = node.as<kind::Map>()) return gives_bool(info(map->op).rule);
  const auto* reduce = node.as<kind::Reduce>();
  return reduce != nullptr && is_among(reduce->reduction, {Reduction::argmax, Reduction::argmin});
}

/// Whether each of the node's elements is one of its operands'.
bool only_selects(const Node& node) {
  if (const auto* map = node.as<kind::Map>()) {
    return is_among(map->op,
                    {Op::copy, Op::alias, Op::stop_gradient, Op::where, Op::maximum, Op::minimum});
  }
  if (const auto* reduce = node.as<kind::Reduce>()) {
    return is_among(reduce->reduction, {Reduction::max, Reduction::min});
  }
  if (const auto* scatter = node.as<kind::Scatter>()) return scatter->update != Update::add;
  return node
      .is<kind::View, kind::Reshape, kind::Concat, kind::Pad, kind::Gather, kind::Materialize>();
}

}  // namespace

NodeSet rounded_nodes(const Nodes& order, NodeSet stored) {
  NodeSet rounded = std::move(stored);
  std::erase_if(rounded, [](const Node* node) { return !is_narrow_float(node->dtype); });
  const auto mark = [&](const NodePtr& node) {
    if (is_narrow_float(node->dtype)) rounded.insert(node.get());
  };
  for (const NodePtr& next : std::views::reverse(order)) {
    const Node& node = *next;
    if (is_map(node, Op::cast) || node.is<kind::Materialize>() || is_opaque_result(node))
      mark(next);
    for (const std::size_t i : ports_for(node, Port::Use::read)) mark(node.operands[i]);
    if (is_opaque(node)) {
      const auto* loop = node.as<kind::Loop>();
      const std::size_t in_memory = loop != nullptr ? loop->states : node.operands.size();
      std::ranges::for_each(std::span(node.operands).first(in_memory), mark);
    }
    if (is_map(node, Op::cast) || node.is<kind::Matmul>() || compares(node) ||
        (only_selects(node) && rounded.contains(&node))) {
      std::ranges::for_each(node.operands, mark);
    }
  }
  return rounded;
}

}  // namespace warpfuse
