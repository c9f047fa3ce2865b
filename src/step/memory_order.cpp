#include "step/memory_order.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "graph/kernel.hpp"

namespace warpfuse {
namespace {

/// The dense layout whose axes are in the order of these strides; none if that is row-major. An
/// axis with no stride goes right after the one before it.
std::optional<Layout> dense_like(const Shape& shape, Strides like) {
  std::int64_t previous = std::numeric_limits<std::int64_t>::max();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    like[axis] = like[axis] == 0 || shape[axis] == 1 ? previous : std::abs(like[axis]);
    previous = like[axis];
  }
  if (std::ranges::is_sorted(like, std::greater{})) return std::nullopt;
  std::vector<int> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::stable_sort(axes, std::greater{}, [&](int axis) { return like[axis]; });
  std::int64_t stride = element_count(shape);
  for (const int axis : axes) like[axis] = stride /= shape[axis];
  return Layout::of(shape, like);
}

/// The strides of a view or a gather. The axes of a gather's indices stand where those that they
/// address do.
Strides strides_through(const std::vector<AxisSource>& axes, const Strides& source,
                        const Shape& shape) {
  Strides strides(shape.size());
  std::int64_t indexed = 0;
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis].index >= 0) indexed = std::max(indexed, source[axis]);
    if (axes[axis].axis >= 0) strides[axes[axis].axis] = source[axis];
  }
  std::ranges::replace(strides, 0, indexed);
  return strides;
}

}  // namespace

void MemoryOrders::add(const Node& node, const Layout* stored) {
  Order order = derive(node);
  if (stored != nullptr && node.size() > 0) {
    order = {dense_like(stored->lengths, stored->strides), itemsize(node.dtype)};
    for (std::size_t run = 0; run < stored->lengths.size(); ++run)
      order.bytes *= stored->strides[run] == 0 ? 1 : stored->lengths[run];
  }
  // An epilogue must follow its Kernel, whatever else it reads.
  if (starts_group(node)) order.bytes = std::numeric_limits<std::int64_t>::max();
  orders_[&node] = std::move(order);
}

Layout MemoryOrders::of(const Node& node) const {
  return orders_.at(&node).layout.value_or(Layout::row_major(node.shape));
}

Layout MemoryOrders::of_sources(const Node& node) const {
  return derive(node).layout.value_or(Layout::row_major(node.shape));
}

MemoryOrders::Order MemoryOrders::derive(const Node& node) const {
  if (node.size() == 0 || !node.is<kind::Map, kind::Reshape, kind::Materialize, kind::View,
                                   kind::Gather, kind::Concat, kind::Pad, kind::Reduce>()) {
    return {{}, node.operands.empty() ? 0 : node.size() * itemsize(node.dtype)};
  }
  const auto order_of = [&](const NodePtr& operand) -> const Order& {
    return orders_.at(operand.get());
  };
  const NodePtr& source = node.is<kind::Gather>()
                              ? node.operands[0]
                              : *std::ranges::max_element(node.operands, {}, [&](const NodePtr& x) {
                                  return order_of(x).bytes;
                                });
  const Order& order = order_of(source);
  if (node.is<kind::Map, kind::Reshape, kind::Materialize>()) return order;

  const std::int64_t bytes =
      std::min(order.bytes, std::min(node.size(), source->size()) * itemsize(node.dtype));
  std::optional<Strides> strides =
      order.layout ? order.layout->strides_for(source->shape) : row_major_strides(source->shape);
  if (!strides) return {{}, bytes};
  if (const auto* view = node.as<kind::View>())
    strides = strides_through(view->axes, *strides, node.shape);
  if (const auto* gather = node.as<kind::Gather>())
    strides = strides_through(gather->axes, *strides, node.shape);
  return {dense_like(node.shape, *strides), bytes};
}

std::int64_t densest_step(const Layout& layout) {
  const auto densest = std::ranges::min_element(layout.strides) - layout.strides.begin();
  const auto after = std::min(densest + 1, std::ssize(layout.lengths));
  return element_count({layout.lengths.begin() + after, layout.lengths.end()});
}

std::vector<PlacedRun> placed_runs(const Broadcast& pattern, const Layout& layout) {
  std::vector<PlacedRun> runs;
  std::size_t next = 0;
  std::int64_t left = 1;  // of the layout's current run
  for (AxisRun run : pattern) {
    while (run.length > 1) {
      if (left == 1) left = layout.lengths[next++];
      const std::int64_t shared = std::min(run.length, left);
      if (run.length % shared != 0 || left % shared != 0)
        return placed_runs(pattern, Layout::row_major({larger_size(pattern)}));
      run.length /= shared;
      left /= shared;
      runs.push_back({{shared, run.repeats}, layout.strides[next - 1] * left});
    }
  }
  return runs;
}

Broadcast in_memory_order(const Broadcast& pattern, const Layout& layout) {
  std::vector<PlacedRun> runs = placed_runs(pattern, layout);
  std::ranges::sort(runs, std::greater{}, &PlacedRun::stride);
  return pattern_of({runs.begin(), runs.end()});
}

}  // namespace warpfuse
