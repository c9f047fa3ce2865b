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

/// How a query's scores become its weights.
enum class Normalization : std::uint8_t {
  safe_softmax,  // zeros for a query that sees no key
  softmax,       // NaN there, as the formula gives
  none,          // each score is its own weight, and a hidden one is zero
};

/// Null where the user gave none.
struct AttentionRules {
  NodePtr mask;
  NodePtr score;   // of the unscaled product
  NodePtr weight;  // a factor, after the softmax
  /// Dropout: each query has a `stream` of random numbers, with 16 bits for each key. It keeps the
  /// weights whose number is at least `threshold`.
  NodePtr seed, stream, threshold;
  double scale = 1;  // positive; for a softmax with no `score`
  Normalization normalization{};
  bool paged = false;

  bool normalizes() const { return normalization != Normalization::none; }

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

/// How many neighbours along a parameter are sure to give a rule the same value, as in a table of
/// blocks that is read at `i // 128`. Zero if it ignores the parameter.
std::int64_t grain_of(const NodePtr& rule, int which);

// What attention's kernels take. They count in 32 bits.
constexpr int max_head_size = 256;
constexpr int max_wide_head_size = 576;  // going forward
constexpr std::int64_t max_kernel_rows = 1 << 28;
/// Whether the rule is scalar code of a size that fits beside the softmax.
bool fits_kernel(const NodePtr& rule);

/// Arrays of four axes that broadcast together, one for each Parameter that a rule uses.
using RuleArguments = std::array<NodePtr, parameter::captured>;
/// 0, 1, ... along one of four axes.
Expr coordinates(int axis, std::int64_t length);

/// The coordinates of all of `space`, which is [batch, heads, queries, keys].
RuleArguments every_position(const Shape& space);

/// The rule at every position of its arguments. Axes that it does not depend on have length 1.
Expr apply_rule(const NodePtr& rule, const RuleArguments& arguments,
                std::span<const NodePtr> captured);

/// A kernel has no room for a reduction in a mask, such as the search of a list of chosen blocks.
/// Where many scores share its result, it becomes a look-up in a table that joins `operands`.
void tabulate_reductions(AttentionRules& rules, Nodes& operands, const Shape& space);

}  // namespace warpfuse
