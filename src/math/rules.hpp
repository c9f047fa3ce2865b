// A rule is a user's function of one score's coordinates, such as a mask. It is traced once, on
// scalar Parameters, and can then be applied to whole arrays of coordinates.
#pragma once

#include <array>
#include <span>

#include "graph/node.hpp"
#include "warpfuse/expr.hpp"

namespace warpfuse {

/// The indices of a rule's Parameters. Those from `captured` on stand for the other values it uses.
namespace parameter {
enum : std::uint8_t { score, batch, head, query, key, visible, captured };
}

/// Null where the user gave none.
struct AttentionRules {
  NodePtr mask;
  NodePtr score;     // of the unscaled product
  NodePtr weight;    // what dropout multiplies by, after the softmax
  double scale = 1;  // positive; for when there is no `score`
  bool paged = false;

  /// The node's operands are q, k and v; if `paged`, the page table, the lengths and the queries'
  /// ends; and then what the rules capture, of which a paged node's first is its values' scale.
  int first_captured() const { return paged ? 6 : 3; }
};

/// Replaces what the rules use of the surrounding graph with Parameters, and appends it to
/// `operands`.
void capture(AttentionRules& rules, Nodes& operands);

/// Bit p says that the rule depends on Parameter p, up to `visible`.
unsigned parameters_of(const NodePtr& rule);
inline bool depends_on(const NodePtr& rule, int which) {
  return rule && (parameters_of(rule) >> which & 1U) != 0;
}

/// Arrays of four axes that broadcast together, one for each Parameter that a rule uses.
using RuleArguments = std::array<NodePtr, parameter::captured>;
/// 0, 1, ... along one of four axes.
Expr coordinates(int axis, std::int64_t length);

/// The coordinates of all of `space`, which is [batch, heads, queries, keys].
RuleArguments every_position(const Shape& space);

/// The rule at every position of its arguments. Axes that it does not depend on have length 1.
Expr apply_rule(const NodePtr& rule, const RuleArguments& arguments,
                std::span<const NodePtr> captured);

}  // namespace warpfuse
