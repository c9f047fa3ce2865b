#include "step/layout.hpp"

#include <ranges>

#include "graph/views.hpp"

namespace warpfuse {

Layout Layout::of(const Shape& shape, const Strides& strides, std::int64_t offset) {
  Layout layout{.offset = offset};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    if (!layout.lengths.empty() && layout.strides.back() == strides[axis] * shape[axis]) {
      layout.lengths.back() *= shape[axis];
      layout.strides.back() = strides[axis];
    } else {
      layout.lengths.push_back(shape[axis]);
      layout.strides.push_back(strides[axis]);
    }
  }
  return layout;
}

std::int64_t Layout::span() const {
  std::int64_t last = offset;
  for (std::size_t run = 0; run < lengths.size(); ++run) last += (lengths[run] - 1) * strides[run];
  return last + 1;
}

std::optional<Strides> Layout::strides_for(const Shape& shape) const {
  Strides result(shape.size());
  std::size_t next_run = 0;
  std::int64_t left = 1;  // of the current run
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    if (left == 1) left = lengths[next_run++];
    if (left % shape[axis] != 0) return std::nullopt;
    left /= shape[axis];
    result[axis] = strides[next_run - 1] * left;
  }
  return result;
}

bool is_permutation(const Node& node) {
  return keeps_axes(node) && node.size() == node.operands[0]->size();
}

const Node* view_source(const Node* node) {
  while (node->is<kind::View, kind::Reshape>()) node = node->operands[0].get();
  return node;
}

std::optional<Buffer> view_buffer(const Node* node, Buffer source) {
  std::vector<const Node*> views;
  for (; node->is<kind::View, kind::Reshape>(); node = node->operands[0].get()) {
    if (node->is<kind::View>()) views.push_back(node);
  }
  Layout& layout = source.layout;
  for (const Node* view : views | std::views::reverse) {
    const auto inner = layout.strides_for(view->operands[0]->shape);
    if (!inner) return std::nullopt;
    Strides strides(view->shape.size());
    for (std::size_t axis = 0; axis < inner->size(); ++axis) {
      const AxisSource& from = view->as<kind::View>()->axes[axis];
      layout.offset += from.start * (*inner)[axis];
      if (from.axis >= 0) strides[from.axis] += from.step * (*inner)[axis];
    }
    layout = Layout::of(view->shape, strides, layout.offset);
  }
  return source;
}

}  // namespace warpfuse
