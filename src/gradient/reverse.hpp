// Reverse-mode differentiation of a graph. The result is more graph.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "gradient/twins.hpp"
#include "graph/node.hpp"
#include "warpfuse/gradients.hpp"

namespace warpfuse {

/// Empty where it is zero because nothing leads there.
using Gradient = std::optional<Expr>;

/// Of a node with several results, by their index. One that nothing flows into has no entry.
using ResultCotangents = std::map<int, Expr>;

inline Nodes nodes_of(const Exprs& values) {
  Nodes nodes;
  nodes.reserve(values.size());
  for (const Expr& value : values) nodes.push_back(value.raw_node());
  return nodes;
}

inline NodeSet set_of(const Exprs& values) {
  NodeSet nodes;
  for (const Expr& value : values) nodes.insert(value.raw_node().get());
  return nodes;
}

/// FP8 has too few digits for a gradient.
inline DType cotangent_type(DType dtype) { return itemsize(dtype) == 1 ? float32 : dtype; }

/// `flow` in that type, and plain if the value is.
Expr as_cotangent(const Expr& of, const Expr& flow);

/// The same value, whose uses can be told from all other uses of `x`.
Expr variable(const Expr& x);

/// A variable for each of `nodes`. Those that are `wanted` take their nodes' places.
Exprs make_variables(Nodes& nodes, const std::vector<bool>& wanted);

/// An alias or a `stop_gradient`.
bool is_mark(const Node& node);

/// The operands that the node's value may change with smoothly.
std::span<const NodePtr> differentiable_operands(const Node& node);

/// The nodes of `order` that a gradient could pass through on its way to one of `variables`.
NodeSet active_nodes(const Nodes& order, NodeSet variables);

struct SweepOptions {
  /// For each output, null or a bool with no axes. Unless that holds, its cotangent is zeros that
  /// stand for none at all.
  Nodes conditions = {};
  LoopTwins* twins = nullptr;  // collects them, if set
};

/// The sum of each output times its cotangent, differentiated with respect to each of `variables`.
/// Nothing flows on past one of those.
std::vector<Gradient> gradients(const Exprs& outputs, const Exprs& cotangents,
                                const Exprs& variables, const SweepOptions& options = {});

/// Without what only differentiation reads: aliases, `stop_gradient` and custom rules.
Nodes without_marks(const Nodes& outputs);

}  // namespace warpfuse
