// A dense mask or bias reaches the kernel in 16-byte copies, if its keys lie side by side in
// aligned rows. One that does not is several times slower, so it is copied first.
#include "kernels/attention/operands.hpp"

#include <algorithm>
#include <unordered_map>

#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "kernels/tiled.hpp"
#include "support.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

/// A table that is computed, as from buckets of distances, is worth storing only while it stays in
/// L2.
constexpr std::int64_t max_gathered_bytes = 32 << 20;

class Tables {
 public:
  Tables(const Shape& space, const Signature& signature, Ported& ports)
      : space_(space), signature_(signature), ports_(ports) {}

  /// Cheap math stays in the kernel. Only the arrays that it starts from are copied.
  NodePtr staged(const NodePtr& node) {
    if (!spans_scores(*node)) return node;
    NodePtr& known = known_[node];
    if (known) return known;
    if (is_permutation(*node) && node->operands[0]->is<kind::Map>()) {
      const Node& map = *node->operands[0];
      Nodes operands = map.operands;
      for (NodePtr& operand : operands)
        operand = view(operand, node->shape, node->as<kind::View>()->axes);
      return known = staged(make_node(map.kind, map.dtype, node->shape, operands));
    }
    const bool passes_on = node->is<kind::Map, kind::Reshape>() ||
                           (node->is<kind::View>() && broadcast_pattern(*node));
    if (!passes_on) {
      const NodePtr table = without_repeats(node);
      return known = needs_copy(*table) ? broadcast(copied(table), node->shape) : node;
    }
    Nodes operands = node->operands;
    for (NodePtr& operand : operands) operand = staged(operand);
    return known =
               operands == node->operands
                   ? node
                   : with_views_merged(make_node(node->kind, node->dtype, node->shape, operands));
  }

 private:
  bool spans_scores(const Node& node) const {
    return node.shape.size() >= 2 &&
           std::equal(space_.begin() + 2, space_.end(), node.shape.end() - 2);
  }

  bool needs_copy(const Node& node) const {
    const Node& source = *view_source(&node);
    if (source.size() < space_[2] * space_[3] || source.is<kind::Constant, kind::Iota>())
      return false;
    const auto* input = source.as<kind::Input>();
    if (input == nullptr) {
      return is_float(node.dtype) && 2 * node.size() <= element_count(space_) &&
             node.size() * itemsize(node.dtype) <= max_gathered_bytes;
    }
    const Placement& given = signature_.inputs[input->index];
    const auto buffer = view_buffer(
        &node, {{}, node.dtype, given.alignment, Layout::of(source.shape, given.strides)});
    return !buffer || !tma_row_reader.can_read(*buffer, node.shape);
  }

  NodePtr copied(const NodePtr& node) {
    std::vector<std::pair<std::int64_t, std::int64_t>> widths(node->shape.size());
    widths.back().second = round_up(space_[3], vector_bytes / itemsize(node->dtype)) - space_[3];
    const NodePtr padded = pad(Expr(node), widths).node();
    const NodePtr copy = make_node(kind::Map{Op::copy}, padded->dtype, padded->shape, {padded});
    ports_.emplace_back(Port{"table"}, copy);
    return slice(copy, static_cast<int>(node->shape.size()) - 1, 0, space_[3]);
  }

  const Shape& space_;
  const Signature& signature_;
  Ported& ports_;
  std::unordered_map<NodePtr, NodePtr> known_;
};

}  // namespace

NodePtr without_repeats(NodePtr node) {
  for (int axis = 0; axis + 2 < std::ssize(node->shape); ++axis) {
    const auto* view = node->as<kind::View>();
    if (view != nullptr && std::ranges::count(view->axes, axis, &AxisSource::axis) == 0)
      node = slice(node, axis, 0, 1);
  }
  return node;
}

void align_tables(Nodes& captured, const Shape& space, const Signature& signature, Ported& ports) {
  Tables tables(space, signature, ports);
  for (NodePtr& array : captured) array = tables.staged(array);
}

}  // namespace warpfuse
