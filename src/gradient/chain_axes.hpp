// Which of a chain's axes are the batch, the heads, the queries and the keys.
#pragma once

#include <exception>

#include "gradient/chain.hpp"
#include "graph/frames.hpp"
#include "warpfuse/expr.hpp"

namespace warpfuse {

/// What the digits are of: the first product is [matrices, rows, keys], with a sum along `inner`.
namespace along {
enum : std::uint8_t { matrices, rows, keys, inner, values, keys_and_sink };
}

constexpr std::size_t max_middle_nodes = 256;

/// Thrown where the graph turns out to be no chain.
struct NoChain : std::exception {};
inline void need(bool condition) {
  if (!condition) throw NoChain{};
}
template <class T>
T needed(std::optional<T> found) {
  need(found.has_value());
  return *std::move(found);
}

/// An alias is a variable of some gradient, and must stay in the graph.
inline bool may_lie_between(const Node& node) {
  return node.is<kind::Map, kind::View, kind::Reshape, kind::Reduce, kind::Concat>() &&
         !is_map(node, Op::alias);
}

class ChainAxes {
 public:
  /// The weights are operand `side` of the second product. The keys lie `down` the first, or else
  /// across it.
  ChainAxes(NodePtr first, NodePtr second, int side, bool down, const Users& users);

 protected:
  bool is_between(const NodePtr& node) const { return between_.contains(node.get()); }
  /// A position along an axis with these digits, as a rule.
  Expr coordinate(const Digits& axis) const;

  NodePtr first_, second_;
  NodePtr division_;  // of the second product by the rows' totals, or null
  int side_;
  const Users& users_;

  AxisDigit keys_, inner_, values_;
  Frame space_;  // [batch, heads, queries, keys]
  Digits key_heads_;
  std::unordered_map<const Node*, Frame> frames_;  // of the nodes between the products
  Framed q_, k_, v_, result_;
  std::vector<std::pair<Op, Framed>> scales_;  // of q and k
  std::optional<Framed> sink_;
  int first_key_ = 0;  // in a row with the sink
  NodeSet after_;      // the second product, on its way to the division

 private:
  void follow_first();
  const Frame& frame_of(const NodePtr& node);
  Frame frame_of_map(const Node& map);
  Frame frame_of_reduce(const Node& reduce);
  AxisDigit with_sink() const;
  Frame frame_with_sink(const Node& join);
  Frame frame_of_view(const Node& node);
  Framed bare(Framed array);
  void find_operands(const Frame& weights);
  NodePtr find_late_division();
  void choose_axes();
  Expr digit_value(const AxisDigit& part) const;

  bool down_;
  AxisDigit matrices_{along::matrices}, rows_;
  NodeSet between_;            // all that comes of the first product
  std::vector<Frame> beside_;  // of the other arrays that those nodes read
};

}  // namespace warpfuse
