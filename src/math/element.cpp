// An array's elements at given coordinates, as scalar math.
#include "graph/node.hpp"
#include "graph/views.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

/// A test of `where(condition, a, b)` for two numbers, as `tril(ones(...)) == 0` is, with no
/// floats. Null for any other node.
NodePtr as_choice_of_bools(const Node& test) {
  const bool is_equal = is_map(test, Op::equal), compares = is_equal || is_map(test, Op::not_equal);
  if (test.dtype != bool_ || !(compares || is_map(test, Op::cast))) return nullptr;
  Expr choice(test.operands[0]);
  std::optional<double> other = compares ? known_double(Expr(test.operands[1])) : 0;
  if (!other) other = known_double(choice), choice = Expr(test.operands[1]);
  const NodePtr source =
      choice.node()->is<kind::View, kind::Reshape>() ? choice.node()->operands[0] : choice.node();
  if (!is_map(*source, Op::where) || !is_float(source->dtype)) return nullptr;
  Nodes operands = source->operands;
  for (const int i : {1, 2}) {
    const std::optional<double> number = known_double(Expr(operands[i]));
    if ((number != 0 && number != 1) || (other != 0 && other != 1)) return nullptr;
    operands[i] = constant(std::int64_t{(number == other) == is_equal}, bool_, source->shape);
  }
  const NodePtr chosen = make_node(kind::Map{Op::where}, bool_, source->shape, operands);
  return source == choice.node() ? chosen
                                 : make_node(choice.node()->kind, bool_, test.shape, {chosen});
}

class ElementFinder {
 public:
  ElementFinder(Shape shape, int budget, bool repeats_floats)
      : shape_(std::move(shape)), budget_(budget), repeats_floats_(repeats_floats) {}

  NodePtr find(const NodePtr& node, const std::vector<Expr>& at) {
    if (node->shape.empty()) return broadcast(node, shape_);
    if (node->is<kind::Constant>()) return make_node(node->kind, node->dtype, shape_);
    if ((is_float(node->dtype) && !repeats_floats_) || --budget_ < 0) return looked_up(node, at);
    if (const NodePtr same = as_choice_of_bools(*node)) return find(same, at);
    if (node->is<kind::Map>()) {
      Nodes operands = node->operands;
      for (NodePtr& operand : operands) operand = find(operand, at);
      // An offset of zero would hide from the kernel that a lookup follows the keys.
      const Kind nothing = kind::Constant{std::int64_t{0}};
      if (is_map(*node, Op::add) && operands[1]->kind == nothing) return operands[0];
      return make_node(node->kind, node->dtype, shape_, std::move(operands));
    }
    if (const auto* view = node->as<kind::View>()) {
      return find(node->operands[0], followed(view->axes, *node, at));
    }
    if (const auto* gather = node->as<kind::Gather>()) {
      return looked_up(node->operands[0], followed(gather->axes, *node, at), gather->out_of_range);
    }
    const std::vector<Expr> along = without_units(node->shape, at);
    if (node->is<kind::Iota>() && along.size() == 1) return along[0].node();
    if (!node->is<kind::Reshape>()) return looked_up(node, at);
    const NodePtr& source = node->operands[0];
    if (without_units(source->shape, source->shape) != without_units(node->shape, node->shape)) {
      return looked_up(node, at);
    }
    std::vector<Expr> inner;
    for (auto next = along.begin(); const std::int64_t length : source->shape) {
      inner.push_back(length == 1 ? zero() : *next++);
    }
    return find(source, inner);
  }

 private:
  Expr zero() const { return Expr(constant(std::int64_t{0}, int64, shape_)); }

  template <class T>
  static std::vector<T> without_units(const Shape& shape, const std::vector<T>& items) {
    std::vector<T> kept;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] != 1) kept.push_back(items[axis]);
    }
    return kept;
  }

  NodePtr looked_up(const NodePtr& node, const std::vector<Expr>& at,
                    OutOfRange out_of_range = OutOfRange::raise) const {
    kind::Gather gather{.out_of_range = out_of_range};
    std::vector operands{node};
    for (const Expr& coordinate : at) {
      gather.axes.push_back({.index = static_cast<int>(operands.size())});
      operands.push_back(coordinate.node());
    }
    return make_node(std::move(gather), node->dtype, shape_, std::move(operands));
  }

  /// Where a view or a gather reads its source.
  std::vector<Expr> followed(const AxisMap& axes, const Node& node, const std::vector<Expr>& at) {
    std::vector<Expr> inner;
    for (const AxisSource& from : axes) {
      if (from.index >= 0) {
        inner.emplace_back(find(node.operands[from.index], at));
      } else if (from.axis < 0) {
        inner.emplace_back(constant(from.start, int64, shape_));
      } else {
        const Expr scaled = from.step == 1 ? at[from.axis] : at[from.axis] * from.step;
        inner.push_back(from.start == 0 ? scaled : scaled + from.start);
      }
    }
    return inner;
  }

  Shape shape_;  // of the coordinates
  int budget_;   // nodes; it also bounds the recursion
  bool repeats_floats_;
};

}  // namespace

Expr element_of(const Expr& array, const std::vector<Expr>& at) {
  // A copy of a float might be rounded otherwise than the array is, and may be costly.
  return Expr(ElementFinder({}, 64, false).find(array.node(), at));
}

Expr sample_of(const Expr& array, const std::vector<Expr>& at) {
  return Expr(ElementFinder(at[0].shape(), 1024, true).find(array.node(), at));
}

}  // namespace warpfuse
