// Restates the reductions that one team for each row would do badly, as those of norms over images.
#include "kernels/reduce/reduce.hpp"

#include <algorithm>

#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "step/memory_order.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Below this, a launch more costs more than any way of reading does.
constexpr std::int64_t min_points = 1 << 18;
constexpr std::int64_t min_spread_points = 1 << 23;
/// A first stage must shrink its operand at least so many times.
constexpr std::int64_t min_first_stage = 16;

const Node* under_conversions(const Node* node) {
  const bool widens = is_map(*node, Op::cast) && is_float(node->operands[0]->dtype) &&
                      node->dtype == compute_type(node->operands[0]->dtype);
  return widens || is_map(*node, Op::convert) || node->is<kind::Reshape>()
             ? under_conversions(node->operands[0].get())
             : node;
}

/// Whether the node is a sum of `x`, or a multiple of one.
bool is_scaled_sum(const Node* node, const Node* x) {
  node = under_conversions(node);
  if (is_map(*node, Op::divide) || is_map(*node, Op::multiply)) {
    const bool first = !node->operands[0]->is<kind::Constant>();
    return node->operands[first ? 1 : 0]->is<kind::Constant>() &&
           is_scaled_sum(node->operands[first ? 0 : 1].get(), x);
  }
  return node->kind == Kind(kind::Reduce{Reduction::sum}) &&
         under_conversions(node->operands[0].get()) == under_conversions(x);
}

/// The `x - mean` of `sum(square(x - mean))`, or null.
const Node* deviations_in(const Node& sum) {
  const Node* squares = sum.operands[0].get();
  if (is_map(*squares, Op::convert)) squares = squares->operands[0].get();
  if (sum.kind != Kind(kind::Reduce{Reduction::sum}) || !is_float(squares->dtype) ||
      compute_type(sum.dtype) != compute_type(squares->dtype) || !is_map(*squares, Op::multiply) ||
      squares->operands[0] != squares->operands[1] ||
      !is_map(*squares->operands[0], Op::subtract)) {
    return nullptr;
  }
  const Node& gaps = *squares->operands[0];
  const Node& mean = *gaps.operands[1];
  const bool matches = mean.is<kind::View>() && broadcast_pattern(mean) == reduce_pattern(sum) &&
                       is_scaled_sum(mean.operands[0].get(), gaps.operands[0].get());
  return matches ? &gaps : nullptr;
}

/// A reduction's operand, cut into axes that are each one run in memory.
class Stages {
 public:
  Stages(const Node& reduce, const Layout& layout, int bytes_per_point, const Gpu& gpu) {
    const Broadcast in_memory = in_memory_order(reduce_pattern(reduce), layout);
    const AxisRun bottom = in_memory.back();
    const std::int64_t bytes = bottom.length * bytes_per_point;
    const std::int64_t row = reduce.operands[0]->size() / reduce.size();
    keeps_rows_ = keeps_rows(in_memory, bytes_per_point, gpu);
    // A row that lies in short pieces, as a channels-last group's does, wastes most of each sector.
    // Summing down all the columns first reads whole lines.
    // A row that leaves an SM room for only two blocks is hardly worth its place on chip.
    const int least_bytes = keeps_rows_ && row * bytes_per_point <= 512 * 1024 ? 64 : 512;
    const bool in_pieces =
        bottom.repeats && bytes < least_bytes && row / bottom.length >= min_first_stage;
    for (const PlacedRun& run : placed_runs(reduce_pattern(reduce), layout)) {
      whole_.push_back(run.length);
      last_.push_back(run.repeats ? 1 : run.length);
      first_.push_back(in_pieces && run.stride < bottom.length ? run.length : last_.back());
    }
  }

  bool are_two() const { return first_ != last_; }
  /// Whether a second pass over a row would read memory again.
  bool rereads() const { return are_two() || !keeps_rows_; }
  bool fit() const { return whole_.size() <= max_rank; }

  /// Whether a kernel that reads a value for each row would have packs of only one or two.
  bool cut_packs() const {
    return are_two() && element_count(first_) / element_count(last_) % 4 != 0;
  }

  /// Broadcasts a value for each row from a stored one for each column, which whole packs can read.
  Expr spread(const Expr& of_rows) const {
    return broadcast_to(materialized(broadcast_to(reshape(of_rows, last_), first_)), whole_);
  }

  Expr reduced(Reduction how, const Expr& x) const { return second(how, first(how, x)); }

  /// Σ (x - centre)² in one pass, as Σ (x - mean)² + n (mean - centre)² over each part of a row.
  Expr squares_around(const Expr& centre, Expr x) const {
    const bool narrow = is_narrow_float(under_conversions(x.node().get())->dtype);
    Expr offset = -reshape(widened(centre), last_);
    x = widened(x);
    // Counting from each part's first element keeps the digits in which a wide row differs.
    if (!narrow) {
      x = reshape(x, whole_);
      NodePtr start = x.node();
      for (int axis = 0; axis < std::ssize(last_); ++axis)
        start = slice(start, axis, 0, first_[axis]);
      x -= Expr(start);
      offset = offset + Expr(start);
    }
    const std::int64_t count = x.size() / element_count(first_);
    const Expr gap = first(Reduction::sum, x) / count + offset;
    return second(Reduction::sum, first(Reduction::squared_deviations, x) + square(gap) * count);
  }

 private:
  static Expr to_shape(Reduction how, const Expr& x, const Shape& shape) {
    return x.shape() == shape ? x
                              : Expr(make_node(kind::Reduce{how}, x.dtype(), shape, {x.node()}));
  }
  Expr first(Reduction how, const Expr& x) const {
    return to_shape(how, reshape(x, whole_), first_);
  }
  Expr second(Reduction how, const Expr& x) const { return to_shape(how, x, last_); }

  Shape whole_, first_, last_;  // the operand, and what each stage leaves
  bool keeps_rows_ = true;
};

}  // namespace

Nodes restate_reductions(const Nodes& outputs, const Signature& signature, const Gpu& gpu) {
  const Nodes order = topological_order(outputs);
  const auto is_large = [](const NodePtr& node) {
    return node->is<kind::Reduce>() && node->operands[0]->size() >= min_points;
  };
  if (std::ranges::none_of(order, is_large)) return outputs;
  MemoryOrders orders;
  for (const NodePtr& node : order) {
    const auto* input = node->as<kind::Input>();
    const Layout given = input != nullptr
                             ? Layout::of(node->shape, signature.inputs[input->index].strides)
                             : Layout{};
    orders.add(*node, input != nullptr ? &given : nullptr);
  }

  std::vector<std::pair<Broadcast, Stages>> to_spread;
  Nodes restated = transform(outputs, order, [&](const Node& old, const NodePtr& node) {
    if (!is_large(node)) return node;
    const Reduction how = node->as<kind::Reduce>()->reduction;
    const Node* gaps = deviations_in(old);
    const NodePtr& x = (gaps != nullptr ? *gaps : old).operands[0];
    const Stages stages(old, orders.of(*old.operands[0]),
                        itemsize(under_conversions(x.get())->dtype), gpu);
    if (!stages.fit() || !joining_op(how)) return node;
    if (stages.cut_packs() && x->size() >= min_spread_points)
      to_spread.emplace_back(reduce_pattern(old), stages);
    std::optional<Expr> result;
    if (gaps != nullptr && stages.rereads()) {
      const Nodes& now = under_conversions(node->operands[0].get())->operands[0]->operands;
      result = stages.squares_around(Expr(now[1]->operands[0]), Expr(now[0]));
    } else if (stages.are_two()) {
      result = stages.reduced(how, Expr(node->operands[0]));
    }
    return result ? reshape(converted(*result, node->dtype), node->shape).node() : node;
  });
  if (to_spread.empty()) return restated;

  return transform(restated, topological_order(restated), [&](const Node&, const NodePtr& node) {
    if (!node->is<kind::View>() || is_narrow_float(node->dtype)) return node;
    for (const auto& [pattern, stages] : to_spread) {
      if (broadcast_pattern(*node) == pattern)
        return reshape(stages.spread(Expr(node->operands[0])), node->shape).node();
    }
    return node;
  });
}

}  // namespace warpfuse
