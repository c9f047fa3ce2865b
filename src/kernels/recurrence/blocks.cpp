// Which elements of a loop's state one thread must hold is found by lowering. Wherever the step
// reads a state, the thread holds that element, and so must compute its next value too. If that
// closes after a few elements, they are a block. In a stencil it never closes.
#include "kernels/recurrence/blocks.hpp"

#include <algorithm>
#include <bit>
#include <ranges>

#include "lower/lowering.hpp"
#include "math/loops.hpp"

namespace warpfuse {
namespace {

/// Larger steps compile slowly, and run out of registers.
constexpr std::int64_t max_block = 128;
constexpr std::size_t max_nodes = 1024, max_values = 2048;

bool is_plain_product(const Node& node) {
  const auto* product = node.as<kind::Matmul>();
  return product != nullptr && node.operands.size() == 2 && is_float(node.operands[0]->dtype) &&
         itemsize(node.operands[0]->dtype) > 1 && product->method <= kind::Matmul::Method::native;
}

bool can_lower(const NodePtr& node) {
  if (const auto* reduce = node->as<kind::Reduce>())
    return joining_op(reduce->reduction).has_value();
  return is_plain_product(*node) ||
         node->is<kind::Input, kind::Scalar, kind::Constant, kind::Iota, kind::Map, kind::View,
                  kind::Reshape, kind::Concat, kind::Pad, kind::Gather>();
}

/// The state's largest array, and the axes of it along which threads lie.
struct Cut {
  Shape shape;
  std::vector<int> spread;

  std::vector<Body::Axis> axes(std::int64_t steps) const {
    std::vector<Body::Axis> found;
    found.reserve(spread.size() + 2);
    for (const int axis : spread) found.push_back({shape[axis]});
    if (found.empty()) found.emplace_back();
    found.push_back({steps, true});
    return found;
  }

  /// For each axis of an array, the body's axis that walks it, or -1. Any answer gives the right
  /// result. One that does not fit the step makes the blocks large.
  std::vector<int> walkers(const Shape& other) const {
    std::vector<int> found(other.size(), -1);
    auto next = other.begin();
    for (int walker = 0; walker < std::ssize(spread); ++walker) {
      const int own = spread[walker];
      const auto axis =
          other == shape ? other.begin() + own : std::find(next, other.end(), shape[own]);
      if (axis == other.end()) continue;
      found[axis - other.begin()] = walker;
      next = axis + 1;
    }
    return found;
  }
};

class BlockLowering final : public Lowering {
 public:
  BlockLowering(const Task& task, const Progressions& counters, const Cut& cut)
      : Lowering(task.around, cut.axes(task.group.opaque()->as<kind::Loop>()->count), true),
        task_(task),
        loop_(*task.group.opaque()),
        how_(*loop_.as<kind::Loop>()),
        counters_(counters) {
    for (const Node* result : task.group.writes) write(*result, cut);
    while (!pending_.empty() && closes_) {
      const auto [state, place] = pending_.back();
      pending_.pop_back();
      const Node& next = *how_.step->outputs[builder_[state].as<value::State>()->number];
      const ValueId value = evaluate(next, {place});
      builder_.add(value::Advance{}, compute_type(next.dtype), {state, value});
    }
  }

  bool closes() const { return closes_; }

 private:
  int time_axis() { return body().rank() - 1; }
  Affine along(int axis, std::int64_t stride = 1) {
    Affine index = builder_.fixed(0);
    index.strides[axis] = stride;
    return index;
  }
  ValueId give_up() {
    closes_ = false;
    return builder_.constant(std::int64_t{0}, bool_);
  }

  /// Visits the places of `shape` at these coordinates, plus each offset within `lengths`.
  template <class Visit>
  void for_each_place(const Shape& shape, const std::vector<Affine>& first, const Shape& lengths,
                      Visit visit) {
    if (element_count(lengths) > max_block) give_up();
    for (std::int64_t number = 0; number < element_count(lengths) && closes_; ++number) {
      std::vector<Affine> within = first;
      std::int64_t rest = number;
      for (auto axis = std::ssize(shape) - 1; axis >= 0; rest /= lengths[axis--])
        within[axis].offset += rest % lengths[axis];
      visit(intern(place_at(shape, std::move(within))));
    }
  }

  void write(const Node& result, const Cut& cut) {
    const int number = result.as<kind::Result>()->index;
    const Node& output = *how_.step->outputs[number];
    const std::vector<int> walkers = cut.walkers(output.shape);
    std::vector<Affine> first;
    Shape block = output.shape;
    for (std::size_t axis = 0; axis < block.size(); ++axis) {
      first.push_back(walkers[axis] < 0 ? builder_.fixed(0) : along(walkers[axis]));
      if (walkers[axis] >= 0) block[axis] = 1;
    }
    // Of the threads that all make a small array, such as a clock, the first stores it.
    Affine copy = builder_.fixed(0);
    std::int64_t copies = 1;
    for (int axis = time_axis() - 1; axis >= 0; --axis) {
      if (std::ranges::count(walkers, axis) > 0) continue;
      copy.strides[axis] = copies;
      copies *= body().axes[axis].length;
    }
    const ValueId guard = copies > 1 ? is_before(copy, 1) : no_value;

    for_each_place(output.shape, first, block, [&](const Place* place) {
      const bool is_state = number < how_.states;
      const ValueId value = is_state ? state(number, place) : evaluate(output, {place});
      Place to = *place;
      if (!is_state) to.insert(to.begin(), {how_.count, along(time_axis())});
      builder_.store(element_of(around_.buffer(&result), result.size(), {intern(to), guard}),
                     value);
    });
  }

  ValueId read(int operand, At at) {
    const NodePtr& array = loop_.operands[operand];
    if (reads_operand(loop_, *array))
      return builder_.load(element_of(task_.viewed(array), array->size(), at));
    const ValueId constant = evaluate(*array, at);
    return is_narrow_float(array->dtype) ? builder_.round(constant, array->dtype) : constant;
  }

  /// The element must exist, and be the same one in every step.
  ValueId state(int number, const Place* place) {
    const auto is_fixed = [&](const Digit& digit) {
      const Interval range = builder_.range(digit.index);
      return digit.index.terms.empty() && digit.index.strides[time_axis()] == 0 && range.low >= 0 &&
             range.high < digit.length;
    };
    if (!std::ranges::all_of(*place, is_fixed)) return give_up();
    const Node& initial = *loop_.operands[number];
    const value::State element{number, coordinates({initial.size()}, place)[0]};
    const ValueId id = builder_.add(element, compute_type(initial.dtype), {read(number, {place})});
    if (held_.insert(id).second) pending_.emplace_back(id, place);
    return std::ssize(held_) > max_block ? give_up() : id;
  }

  std::optional<ValueId> supplied(const Node& node, At at) override {
    if (!closes_ || body().values.size() > max_values) return give_up();
    if (const auto counter = counters_.find(&node);
        counter != counters_.end() && counter->second.stride != 0) {
      Affine value = along(time_axis(), counter->second.stride);
      value.offset = counter->second.start;
      return builder_.position(value);
    }
    if (const auto* input = node.as<kind::Input>())
      return input->index < how_.states ? state(input->index, at.place) : read(input->index, at);
    if (node.is<kind::Reduce>()) return reduced(node, at);
    return node.is<kind::Matmul>() ? std::optional(product(node, at)) : std::nullopt;
  }

  /// Within a block, a reduction is written out term by term. A sum of products is the same
  /// contraction as `@`, and has its multiply-adds.
  ValueId reduced(const Node& node, At at) {
    const Node& terms = *node.operands[0];
    Op op = *joining_op(node.as<kind::Reduce>()->reduction);
    if (node.dtype == bool_) op = op == Op::maximum ? Op::bitwise_or : Op::bitwise_and;
    Shape lengths = terms.shape;
    std::ranges::transform(lengths, node.shape, lengths.begin(), std::divides());
    ValueId total = no_value;
    for_each_place(terms.shape, coordinates(node.shape, at.place), lengths,
                   [&](const Place* place) {
                     const ValueId term = evaluate(terms, {place, at.guard});
                     const DType dtype = compute_type(node.dtype);
                     const Value made = builder_[term];
                     if (total == no_value) {
                       total = term;
                     } else if (op == Op::add && is_float(dtype) && made.dtype == dtype &&
                                made.kind == Value::Kind(value::Apply{Op::multiply})) {
                       total = builder_.apply(Op::multiply_add, dtype,
                                              {made.operands[0], made.operands[1], total});
                     } else {
                       total = builder_.apply(op, dtype, {total, term});
                     }
                   });
    return closes_ ? total : give_up();
  }

  /// And so is a product.
  ValueId product(const Node& node, At at) {
    const Node &a = *node.operands[0], &b = *node.operands[1];
    const DType dtype = compute_type(node.dtype);
    if (a.shape.back() > max_block) return give_up();
    std::vector<Affine> in_a = coordinates(node.shape, at.place), in_b = in_a;
    ValueId total = builder_.constant(0.0, dtype);
    for (std::int64_t k = 0; k < a.shape.back(); ++k) {
      in_a.back() = in_b[in_b.size() - 2] = builder_.fixed(k);
      const ValueId left = evaluate(a, {intern(place_at(a.shape, in_a)), at.guard});
      const ValueId right = evaluate(b, {intern(place_at(b.shape, in_b)), at.guard});
      total = builder_.apply(Op::multiply_add, dtype, {left, right, total});
    }
    return total;
  }

  const Task& task_;
  const Node& loop_;
  const kind::Loop& how_;
  const Progressions& counters_;
  std::set<ValueId> held_;
  std::vector<std::pair<ValueId, const Place*>> pending_;  // states with no next value yet
  bool closes_ = true;
};

/// Those whose blocks are small enough, and have up to three axes or else all.
std::vector<Cut> cuts_of(const Shape& shape) {
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] > 1) axes.push_back(axis);
  }
  std::vector<Cut> cuts;
  for (unsigned in_block = 0; in_block < 1U << axes.size(); ++in_block) {
    Cut cut{shape};
    std::int64_t block = 1;
    for (std::size_t i = 0; i < axes.size(); ++i) {
      if ((in_block >> i & 1) == 0) cut.spread.push_back(axes[i]);
      if ((in_block >> i & 1) != 0) block *= shape[axes[i]];
    }
    if (block <= max_block && (std::popcount(in_block) <= 3 || cut.spread.empty()))
      cuts.push_back(std::move(cut));
  }
  return cuts;
}

}  // namespace

std::vector<Body> recurrence_bodies(const Task& task) {
  const auto& loop = *task.group.opaque()->as<kind::Loop>();
  const Nodes order = topological_order(loop.step->outputs);
  if (loop.is_checkpoint() || order.size() > max_nodes || !std::ranges::all_of(order, can_lower))
    return {};
  const Progressions counters = progressions(*task.group.opaque());
  std::vector<Body> bodies;
  for (const Cut& cut : cuts_of(std::ranges::max(loop.step->outputs, {}, &Node::size)->shape)) {
    BlockLowering lowering(task, counters, cut);
    if (lowering.closes()) arrange_recurrence(bodies.emplace_back(std::move(lowering.body())));
  }
  return bodies;
}

}  // namespace warpfuse
