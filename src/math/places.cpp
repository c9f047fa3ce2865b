#include "math/places.hpp"

namespace warpfuse {
namespace {

AxisMap renumbered(AxisMap axes, int shift) {
  for (AxisSource& axis : axes) axis.index += axis.index >= 0 ? shift : 0;
  return axes;
}

}  // namespace

Places::Places(const Node& node) : target(node.operands[0]->shape) {
  const auto take = [&](const auto& how, int first_index) {
    axes = renumbered(how.axes, -first_index);
    out_of_range = how.out_of_range;
    indices.assign(node.operands.begin() + first_index, node.operands.end());
  };
  const auto* gather = node.as<kind::Gather>();
  gather != nullptr ? take(*gather, 1) : take(*node.as<kind::Scatter>(), 2);
  shape = gather != nullptr ? node.shape : node.operands[1]->shape;
}

Expr Places::read(const Expr& array) const {
  if (indices.empty()) return Expr(view(array.node(), shape, axes));
  std::vector operands{array.node()};
  operands.insert(operands.end(), indices.begin(), indices.end());
  return Expr(
      make_node(kind::Gather{renumbered(axes, 1), out_of_range}, array.dtype(), shape, operands));
}

Expr Places::update(const Expr& array, Update update, const Expr& values, bool unique) const {
  std::vector operands{array.node(), values.node()};
  operands.insert(operands.end(), indices.begin(), indices.end());
  return Expr(make_node(kind::Scatter{renumbered(axes, 2), out_of_range, update, unique},
                        array.dtype(), target, operands));
}

}  // namespace warpfuse
