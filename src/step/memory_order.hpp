// In which order a node's elements are best walked and stored: that of the arrays it is made from.
#pragma once

#include <unordered_map>

#include "graph/broadcasts.hpp"
#include "step/layout.hpp"

namespace warpfuse {

/// Follows a graph, operands first. So `relu(x) + bias` of a channels-last `x` is channels last,
/// whatever order its shape gives the axes in. Every layout here is dense.
class MemoryOrders {
 public:
  /// `stored` is how the node lies in memory, if that is settled.
  void add(const Node& node, const Layout* stored = nullptr);
  Layout of(const Node& node) const;
  /// The order of its largest source, even if the node itself is stored otherwise.
  Layout of_sources(const Node& node) const;

 private:
  struct Order {
    std::optional<Layout> layout;  // none for row-major
    std::int64_t bytes = 0;        // of the source that it follows
  };
  Order derive(const Node& node) const;

  std::unordered_map<const Node*, Order> orders_;
};

/// Layouts have one axis at the bottom, whose elements are neighbours, if they agree on this: how
/// far apart its elements are in row-major terms.
std::int64_t densest_step(const Layout& layout);

/// A stretch of axes that is one run both of a pattern and of a layout.
struct PlacedRun : AxisRun {
  std::int64_t stride = 0;
};
/// In row-major order. If the two do not line up, the strides are row-major ones.
std::vector<PlacedRun> placed_runs(const Broadcast& pattern, const Layout& layout);
/// The pattern that a walk through memory meets.
Broadcast in_memory_order(const Broadcast& pattern, const Layout& layout);

}  // namespace warpfuse
