#include "chunked/cuts.hpp"

#include <fmt/ranges.h>

#include <numeric>
#include <optional>

#include "gradient/composite.hpp"
#include "graph/views.hpp"
#include "math/checks.hpp"
#include "nn/convolution.hpp"
#include "nn/depthwise.hpp"
#include "support.hpp"

namespace warpfuse::chunks {
namespace {

/// The same cut on another axis, of which `positions` stand for `per` of its own.
Cut moved(const Cut& cut, int axis, std::int64_t positions = 1, std::int64_t per = 1) {
  positions *= cut.positions;
  per *= cut.slices;
  const std::int64_t common = std::gcd(positions, per);
  return {axis, positions / common, per / common};
}

class AxisFollower {
 public:
  /// With `first_only`, no other array is taken to be cut, whatever its length.
  AxisFollower(const Graph& graph, int axis, bool first_only) : axis_(axis) {
    const Shape& first = graph.inputs[0].shape;
    cuts_ = {.graph = graph, .axis = checked_axis("chunked", axis, static_cast<int>(first.size()))};
    cuts_.graph.outputs = without_marks(expand_composites(graph.outputs, [](const Node& node) {
      return nn::convolution_of(node) != nullptr || nn::depthwise_of(node) != nullptr
                 ? by_definition(node)
                 : Nodes{};
    }));
    cuts_.order = topological_order(cuts_.graph.outputs);
    for (const NodePtr& node : cuts_.order) {
      const auto* input = node->as<kind::Input>();
      if (input == nullptr) {
        follow(node);
      } else if (const auto cut = by_length(*node); cut && (input->index == 0 || !first_only)) {
        cuts_.of[node.get()] = *cut;
      }
    }
    for (int i = 0; i < std::ssize(graph.outputs); ++i) add_output(i);
    for (const auto& node : cuts_.order) add_grain(cut_of(node));
  }

  Cuts& cuts() { return cuts_; }

 private:
  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> reason, Args&&... args) const {
    fail("chunked: cannot split along axis {}: {}", axis_,
         fmt::format(reason, std::forward<Args>(args)...));
  }

  std::optional<Cut> cut_of(const NodePtr& node) const {
    const auto found = cuts_.of.find(node.get());
    return found != cuts_.of.end() ? std::optional(found->second) : std::nullopt;
  }

  /// The split axis, if the node is as long there as the first array.
  std::optional<Cut> by_length(const Node& node) const {
    const int rank = static_cast<int>(node.shape.size());
    const int axis = axis_ < 0 ? axis_ + rank : axis_;
    const std::int64_t length = cuts_.graph.inputs[0].shape[cuts_.axis];
    const bool has = axis >= 0 && axis < rank && node.shape[axis] == length && length > 1;
    return has ? std::optional(Cut{axis}) : std::nullopt;
  }

  /// A node's axes are numbered on, past its rank, with those that it sums over.
  static int summed(const Node& node, int axis) { return std::ssize(node.shape) + axis; }

  void follow(const NodePtr& node) {
    std::optional<Cut> cut;
    const Node* total = nullptr;
    for (int i = 0; i < std::ssize(node->operands); ++i) {
      const NodePtr& operand = node->operands[i];
      if (const auto found = awaits_.find(operand.get()); found != awaits_.end()) {
        total = found->second;
      }
      const auto own = cut_of(operand);
      const auto next = own ? through(*node, i, *own) : std::nullopt;
      if (next && cut && next->axis != cut->axis) {
        refuse("{} of shape {} pairs each slice with every other", name(*node), node->shape);
      }
      if (!cut) cut = next;
    }
    if (cut && total != nullptr) {
      refuse(
          "{} needs the {} over that axis at each slice, which takes a second pass. Compute the {} "
          "in one call, and pass it to another",
          name(*node), name(*total), name(*total));
    }
    if (total != nullptr) awaits_[node.get()] = total;
    if (!cut) return;
    if (cut->axis < summed(*node, 0)) {
      cuts_.of[node.get()] = *cut;
      return;
    }
    cut->axis -= summed(*node, 0);
    const Node& terms = *node->operands[node->is<kind::Scatter>() ? 1 : 0];
    cuts_.sweeps.push_back({node, *cut, terms.shape[cut->axis]});
    awaits_[node.get()] = node.get();
  }

  /// What becomes of an operand's cut. None if the node reads only one slice of it.
  std::optional<Cut> through(const Node& node, int operand, const Cut& cut) const {
    if (node.is<kind::Map, kind::Materialize, kind::Concat>()) return cut;
    if (node.is<kind::Reshape>()) return through_reshape(node, cut);
    if (const auto* view = node.as<kind::View>()) return through_read(view->axes[cut.axis], cut);
    if (const auto* gather = node.as<kind::Gather>()) {
      return operand == 0 ? through_read(gather->axes[cut.axis], cut) : cut;
    }
    if (const auto* scatter = node.as<kind::Scatter>()) {
      return through_scatter(node, *scatter, operand, cut);
    }
    if (node.is<kind::Reduce>()) {
      return node.shape[cut.axis] > 1 ? cut : moved(cut, summed(node, cut.axis));
    }
    if (node.is<kind::Matmul>()) {
      if (node.operands.size() > 2) refuse("a product with scales or groups needs all of it");
      const int last = static_cast<int>(node.shape.size()) - 1;
      return cut.axis == last - operand ? moved(cut, summed(node, last)) : cut;
    }
    if (is_opaque(node))
      refuse("scans, sorts, `iterate` and `checkpoint` do not take an array in chunks");
    if (node.is<kind::Composite>()) refuse("{} needs all of it at once", name(node));
    refuse("{} of shape {} needs all of it at once", name(node), node.shape);
  }

  std::optional<Cut> through_read(const AxisSource& source, const Cut& cut) const {
    if (source.index >= 0) refuse("a gather along it may read any slice");
    if (source.axis < 0) return std::nullopt;
    return moved(cut, source.axis, 1, std::abs(source.step));
  }

  Cut through_scatter(const Node& node, const kind::Scatter& how, int operand,
                      const Cut& cut) const {
    if (operand == 0) {
      if (how.axes[cut.axis].index >= 0) refuse("a scatter along it may write any slice");
      return cut;
    }
    for (int axis = 0; axis < std::ssize(how.axes); ++axis) {
      if (how.axes[axis].axis == cut.axis) return moved(cut, axis, std::abs(how.axes[axis].step));
    }
    if (how.update != Update::add) refuse("`set` may write any slice's values to the same place");
    return moved(cut, summed(node, cut.axis));
  }

  /// A range stays one range only on an axis that has as many elements before it.
  Cut through_reshape(const Node& node, const Cut& cut) const {
    const Shape& from = node.operands[0]->shape;
    const std::int64_t before = element_count({from.begin(), from.begin() + cut.axis});
    std::int64_t passed = 1;
    for (int axis = 0; axis < std::ssize(node.shape); passed *= node.shape[axis++]) {
      const std::int64_t length = node.shape[axis];
      if (passed == before && length > 1) return moved(cut, axis, length, from[cut.axis]);
    }
    refuse("the reshape of {} to {} merges it into an earlier axis", from, node.shape);
  }

  void add_output(int index) {
    const NodePtr& node = cuts_.graph.outputs[index];
    std::optional<Cut> cut = cut_of(node);
    // Positions and random numbers may be as long as the first array, without reading it.
    if (!cut && !awaits_.contains(node.get())) cut = by_length(*node);
    if (node->size() == 0) return;
    if (!cut) return cuts_.late_outputs.push_back(index);
    cuts_.sweeps.push_back({node, *cut, node->shape[cut->axis], index});
  }

  void add_grain(const std::optional<Cut>& cut) {
    constexpr std::int64_t most = std::int64_t{1} << 31;  // so that none overflows
    if (cut && cut->slices < most && cuts_.grain < most) {
      cuts_.grain = std::lcm(cuts_.grain, cut->slices);
    }
  }

  int axis_;
  Cuts cuts_;
  std::unordered_map<const Node*, const Node*> awaits_;  // a total that the node depends on
};

}  // namespace

std::int64_t Sweep::step(std::int64_t slices) const {
  const __int128 positions = (__int128{slices} * cut.positions + cut.slices - 1) / cut.slices;
  return static_cast<std::int64_t>(std::min<__int128>(positions, length));
}

Range Sweep::range(std::int64_t chunk, std::int64_t slices) const {
  const std::int64_t each = step(slices);
  if (chunk >= ceil_div(length, each)) return {};
  return {chunk * each, std::min(length, (chunk + 1) * each)};
}

std::int64_t Cuts::chunk_count(std::int64_t slices) const {
  std::int64_t count = 0;
  for (const Sweep& sweep : sweeps) {
    count = std::max(count, ceil_div(sweep.length, sweep.step(slices)));
  }
  return count;
}

Cuts find_cuts(const Graph& graph, int axis) {
  try {
    return std::move(AxisFollower(graph, axis, false).cuts());
  } catch (const Error& refusal) {
    // A weight may be as long as the first array by chance.
    Cuts cuts = std::move(AxisFollower(graph, axis, true).cuts());
    cuts.why_not_all = refusal.what();
    return cuts;
  }
}

}  // namespace warpfuse::chunks
