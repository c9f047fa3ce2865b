#include "gradient/chain_axes.hpp"

#include <algorithm>

#include "graph/views.hpp"
#include "math/weightings.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

Frame turned(Frame frame, bool turns) {
  if (turns) std::swap(frame.end()[-2], frame.back());
  return frame;
}

/// As a value that is the same along each row has it.
Frame without_keys(Frame frame) {
  for (Digits& axis : frame) {
    for (AxisDigit& digit : axis) {
      if (digit.of != along::matrices && digit.of != along::rows) digit.of = AxisDigit::repeats;
    }
    axis = merged(axis);
  }
  return frame;
}

bool overlap(const AxisDigit& a, const AxisDigit& b) {
  return a.of == b.of && a.stride < b.end() && b.stride < a.end();
}

}  // namespace

ChainAxes::ChainAxes(NodePtr first, NodePtr second, int side, bool down, const Users& users)
    : first_(std::move(first)),
      second_(std::move(second)),
      side_(side),
      users_(users),
      down_(down) {
  follow_first();
  const Frame weights = turned(frame_of(second_->operands[side]), side == 1);
  need(weights.back() == Digits{keys_} && !has_digit_of(weights, AxisDigit::repeats));
  find_operands(weights);
  division_ = find_late_division();
  choose_axes();
}

// ---- The axes of every node between the products

/// Finds what comes of the first product, the nearest first, and gives that product its frame.
void ChainAxes::follow_first() {
  const Shape& shape = first_->shape;
  keys_ = {along::keys, 1, shape.end()[down_ ? -2 : -1]};
  rows_ = {along::rows, 1, shape.end()[down_ ? -1 : -2]};
  Frame frame(shape.size());
  for (std::size_t axis = shape.size() - 2; axis-- > 0; matrices_.length *= shape[axis]) {
    frame[axis] = merged({{along::matrices, matrices_.length, shape[axis]}});
  }
  frame.end()[-2] = merged({rows_}), frame.back() = merged({keys_});
  frames_[first_.get()] = turned(frame, down_);

  Nodes reached{first_};
  for (std::size_t i = 0; i < std::min(reached.size(), max_middle_nodes); ++i) {
    if (!between_.insert(reached[i].get()).second) continue;
    for (const NodePtr& user : users_.at(reached[i].get())) {
      if (user && may_lie_between(*user)) reached.push_back(user);
    }
  }
}

const Frame& ChainAxes::frame_of(const NodePtr& node) {
  if (const auto known = frames_.find(node.get()); known != frames_.end()) return known->second;
  need(is_between(node) && node->dtype != float64);
  Frame frame = node->is<kind::Map>()      ? frame_of_map(*node)
                : node->is<kind::Reduce>() ? frame_of_reduce(*node)
                : node->is<kind::Concat>() ? frame_with_sink(*node)
                                           : frame_of_view(*node);
  return frames_[node.get()] = std::move(frame);
}

Frame ChainAxes::frame_of_map(const Node& map) {
  Frame frame;
  for (const NodePtr& operand : map.operands) {
    if (!is_between(operand)) continue;
    const Frame& its = frame_of(operand);
    if (frame.empty() || frame == without_keys(its)) frame = its;
    need(its == frame || its == without_keys(frame));
  }
  for (const NodePtr& operand : map.operands) {
    if (!is_between(operand)) beside_.push_back(unarranged({operand, frame}).frame);
  }
  return frame;
}

Frame ChainAxes::frame_of_reduce(const Node& reduce) {
  Frame frame = frame_of(reduce.operands[0]), reduced;
  for (std::size_t axis = 0; axis < frame.size(); ++axis) {
    if (reduce.shape[axis] == 1) reduced.push_back(std::exchange(frame[axis], {}));
  }
  need(flattened(reduced) == Digits{sink_ ? with_sink() : keys_});
  return frame;
}

AxisDigit ChainAxes::with_sink() const { return {along::keys_and_sink, 1, keys_.length + 1}; }

Frame ChainAxes::frame_with_sink(const Node& join) {
  need(join.operands.size() == 2 && is_between(join.operands[0]) != is_between(join.operands[1]));
  first_key_ = is_between(join.operands[0]) ? 0 : 1;
  Frame frame = frame_of(join.operands[first_key_]);
  Digits& axis = frame[join.as<kind::Concat>()->axis];
  need(!sink_ && std::exchange(axis, {}) == Digits{keys_} &&
       join.operands[1 - first_key_]->shape == shape_of(frame));
  sink_ = unarranged({join.operands[1 - first_key_], frame});
  axis = {with_sink()};
  return frame;
}

Frame ChainAxes::frame_of_view(const Node& node) {
  Frame frame = frame_of(node.operands[0]);
  const auto axis = std::ranges::find(frame, Digits{with_sink()}) - frame.begin();
  if (axis == std::ssize(frame) || !node.is<kind::View>()) return needed(frame_after(node, frame));
  AxisMap axes = node.as<kind::View>()->axes;
  AxisSource& from = axes[axis];
  if (from.step != 1 || node.shape[from.axis] != keys_.length)
    return needed(frame_after(node, frame));
  // It leaves out the sink, and may do more.
  need(std::exchange(from.start, 0) == first_key_);
  frame[axis] = {keys_};
  const NodePtr scores = constant(0.0, float32, shape_of(frame));
  return needed(frame_after({kind::View{axes}, node.dtype, node.shape, {scores}}, frame));
}

// ---- Queries, keys and values

/// Before it was widened or scaled, since that can wait for the product.
Framed ChainAxes::bare(Framed array) {
  while (true) {
    array = unarranged(array);
    const Node& node = *array.node;
    const bool multiplies = is_map(node, Op::multiply);
    if (is_conversion(node) && node.dtype == float32 && node.operands[0]->dtype == second_->dtype) {
      array.node = NodePtr(node.operands[0]);
      continue;
    }
    if (!multiplies && !is_map(node, Op::divide)) return array;
    const auto source = [&](int i) { return unarranged({node.operands[i], array.frame}); };
    const int by = multiplies && source(0).node->size() == 1 ? 0 : 1;
    if (source(by).node->size() != 1) return array;
    scales_.emplace_back(node.as<kind::Map>()->op, source(by));
    array.node = NodePtr(node.operands[1 - by]);
  }
}

/// `weights` is their frame in the second product, with the keys last.
void ChainAxes::find_operands(const Frame& weights) {
  inner_ = {along::inner, 1, first_->operands[0]->shape.back()};
  values_ = {along::values, 1, second_->shape.end()[side_ == 1 ? -2 : -1]};
  const auto with = [](Frame frame, int axis, const AxisDigit& digit) {
    frame.end()[axis] = merged({digit});
    return frame;
  };
  const Frame& scores = frames_.at(first_.get());
  q_ = bare({first_->operands[0], with(scores, -1, inner_)});
  k_ = bare({first_->operands[1], with(scores, -2, inner_)});
  if (down_) std::swap(q_, k_);
  const Frame results = with(weights, -1, values_);
  v_ = unarranged({second_->operands[1 - side_], turned(with(results, -2, keys_), side_ == 1)});
  need(q_.node->dtype == second_->dtype && k_.node->dtype == second_->dtype &&
       !is_between(second_->operands[1 - side_]) && !has_digit_of(v_.frame, along::rows));
  result_ = {second_, turned(results, side_ == 1)};
}

/// As in `exp(s) @ v / sum(exp(s))`. It becomes the result. Null if there is none.
NodePtr ChainAxes::find_late_division() {
  for (Framed at = result_; users_.at(at.node.get()).size() == 1;) {
    after_.insert(at.node.get());
    const NodePtr& next = users_.at(at.node.get())[0];
    if (!next || next->size() != at.node->size() || !is_float(next->dtype)) break;
    if (is_map(*next, Op::divide) || is_map(*next, Op::multiply)) {
      const NodePtr& total = next->operands[next->operands[0] == at.node ? 1 : 0];
      if (!is_between(total) || frame_of(total) != without_keys(at.frame)) break;
      result_ = {next, at.frame};
      return next;
    }
    const bool converts = is_conversion(*next) && itemsize(next->dtype) > 1;
    const auto frame = converts ? at.frame : frame_after(*next, at.frame);
    if (!frame) break;
    at = {next, *frame};
  }
  return nullptr;
}

/// Rows that lie apart, or that a mask treats alike, are heads that share their keys. So are
/// matrices for which the keys and the values were repeated.
void ChainAxes::choose_axes() {
  Digits cuts = flattened(q_.frame);
  std::erase_if(cuts, [](const AxisDigit& digit) { return digit.of != along::rows; });
  for (const Frame& frame : beside_) {
    if (!has_digit_of(frame, along::keys)) continue;
    for (const AxisDigit& digit : flattened(frame)) cuts.push_back(digit);
  }
  const Digits of_keys = listed({listed(k_.frame), listed(v_.frame)});
  cuts.insert(cuts.end(), of_keys.begin(), of_keys.end());

  Digits own, shared;
  for (const AxisDigit& digit : needed(split_like(merged({matrices_}), cuts))) {
    (std::ranges::any_of(of_keys, std::bind_front(overlap, digit)) ? own : shared).push_back(digit);
  }
  if (!own.empty()) key_heads_ = {own.back()}, own.pop_back();
  Digits rows = needed(split_like(merged({rows_}), cuts)), queries;
  if (!rows.empty()) queries = {std::ranges::max(rows, {}, &AxisDigit::length)};
  if (!rows.empty()) std::erase(rows, queries[0]);
  space_ = {merged(own), flattened({key_heads_, shared, rows}), queries, {keys_}};
}

// ---- Coordinates

Expr ChainAxes::coordinate(const Digits& axis) const {
  std::optional<Expr> total;
  for (const AxisDigit& part : needed(split_like(axis, listed(space_)))) {
    const Expr value = digit_value(part);
    total = total ? *total * part.length + value : value;
  }
  return total.value_or(Expr(constant(std::int64_t{0}, int64)));
}

Expr ChainAxes::digit_value(const AxisDigit& part) const {
  for (int axis = 0; axis < std::ssize(space_); ++axis) {
    const std::int64_t length = shape_of(space_)[axis];
    for (std::int64_t below = length; const AxisDigit& digit : space_[axis]) {
      below /= digit.length;
      if (!overlap(part, digit)) continue;
      need(part.stride % digit.stride == 0 && digit.end() % part.end() == 0);
      below *= part.stride / digit.stride;
      Expr value(make_node(kind::Parameter{parameter::batch + axis}, int64, {}));
      if (below > 1) value = floor_divide(value, below);
      return below * part.length < length ? value % part.length : value;
    }
  }
  throw NoChain{};
}

}  // namespace warpfuse
