#include "gradient/reverse.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "gradient/attention.hpp"
#include "gradient/composite.hpp"
#include "gradient/custom.hpp"
#include "gradient/derivatives.hpp"
#include "gradient/gates.hpp"
#include "graph/commuting.hpp"
#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The sum of what flows back into one value. Slabs that lie side by side, as those of a packed
/// projection do, are joined rather than each padded with zeros.
class Cotangent {
 public:
  void add(const Expr& whole) { whole_ = whole_ ? *whole_ + whole : whole; }

  void add(const Slab& slab, const Shape& shape) {
    if (slab.axis < 0) return add(slab.values);
    auto& along = slabs_[slab.axis];
    const auto after = along.lower_bound(slab.start + slab.values.shape()[slab.axis]);
    const bool overlaps =
        after != along.begin() &&
        std::prev(after)->first + std::prev(after)->second.shape()[slab.axis] > slab.start;
    if (overlaps) add(among_zeros(std::exchange(along, {}), slab.axis, shape[slab.axis]));
    along.emplace(slab.start, slab.values);
  }

  Expr total(const Shape& shape) {
    for (const auto& [axis, along] : std::exchange(slabs_, {})) {
      add(among_zeros(along, axis, shape[axis]));
    }
    return *whole_;
  }

 private:
  Gradient whole_;
  std::map<int, std::map<std::int64_t, Expr>> slabs_;  // by axis, and then by their start
};

/// Visits each node after all that use it.
class Sweep {
 public:
  Sweep(NodeSet active, LoopTwins* twins) : active_(std::move(active)), twins_(twins) {}

  /// Unless `when` holds, the values are zeros that stand for no cotangent at all.
  void send(const NodePtr& to, const Slab& slab, const NodePtr& when = nullptr) {
    if (!active_.contains(to.get())) return;
    add_condition(conditions_, *to, when);
    cotangents_[to.get()].add({as_cotangent(Expr(to), slab.values), slab.axis, slab.start},
                              to->shape);
  }

  Gradient received(const Node& node) {
    const auto found = cotangents_.find(&node);
    return found == cotangents_.end() ? Gradient() : found->second.total(node.shape);
  }

  void visit(const NodePtr& node) {
    const OriginScope scope(node->origin);
    const Gradient cotangent = received(*node);
    const NodePtr when = conditions_[node.get()];
    if (node->is<kind::Attention, kind::AttentionGradient, kind::Custom, kind::Composite>() ||
        is_opaque(*node)) {
      if (cotangent) results_[node.get()][0].add(*cotangent);
      if (results_.contains(node.get())) visit_results(node, when);
    } else if (cotangent && node->is<kind::Result>()) {
      const int index = node->as<kind::Result>()->index;
      results_[node->operands[0].get()][index].add(*cotangent);
      result_nodes_[node->operands[0].get()][index] = node;
      add_condition(conditions_, *node->operands[0], when);
    } else if (cotangent && node->is<kind::View>()) {
      send(node->operands[0], view_gradient(*node, *cotangent), when);
    } else if (cotangent) {
      for (int i = 0; i < std::ssize(node->operands); ++i) {
        if (!active_.contains(node->operands[i].get())) continue;
        if (const Gradient flow = operand_gradient(node, i, *cotangent))
          send(node->operands[i], {masked(*node, *flow, when)}, when);
      }
    }
  }

 private:
  /// What flows back from a node is zero unless its cotangent came, whatever its slope.
  static Expr masked(const Node& from, const Expr& flow, const NodePtr& when) {
    return when && !keeps_zeros(from) ? where(Expr(when), flow, zeros_like(flow)) : flow;
  }

  void visit_results(const NodePtr& node, const NodePtr& when) {
    ResultCotangents given;
    for (auto& [index, cotangent] : results_[node.get()]) given.emplace(index, cotangent.total({}));
    const std::span<const NodePtr> operands = differentiable_operands(*node);
    std::vector<bool> wanted;
    for (const NodePtr& operand : operands) wanted.push_back(active_.contains(operand.get()));
    const std::vector<Gradient> flows =
        node->is<kind::Custom>() ? custom_gradients(*node, given, wanted)
        : node->is<kind::Loop>()
            ? loop_gradients(node, result_nodes_[node.get()], given, wanted, twins_)
        : node->is<kind::Composite>() ? gradients_by_definition(*node, given, wanted)
        : is_opaque(*node)            ? std::vector<Gradient>{opaque_gradient(*node, given.at(0))}
                                      : attention_gradients(node, given, wanted);
    const auto* loop = node->as<kind::Loop>();
    for (int i = 0; i < std::ssize(flows); ++i) {
      if (!flows[i]) continue;
      // A loop that stops before its first step uses only its states.
      NodePtr used = when;
      if (loop != nullptr && loop->stops && i >= loop->states)
        used = when ? (Expr(when) & Expr(operands[0])).node() : operands[0];
      send(operands[i], {masked(*node, *flows[i], when)}, used);
    }
  }

  NodeSet active_;
  LoopTwins* twins_;
  Conditions conditions_;
  std::unordered_map<const Node*, Cotangent> cotangents_;
  std::unordered_map<const Node*, std::map<int, Cotangent>> results_;
  std::unordered_map<const Node*, std::map<int, NodePtr>> result_nodes_;
};

/// Ranks whose graphs differ must still meet the same collectives in the same order, so those go
/// in the order in which they were traced, as do the rules that may hold some.
Nodes sweeping_order(const Nodes& outputs, const Nodes& ends) {
  Nodes order = canonical_order(outputs, ends);
  if (std::ranges::none_of(order, communicates)) return order;
  std::erase_if(
      order, [](const NodePtr& node) { return !communicates(node) && !node->is<kind::Custom>(); });
  std::ranges::stable_sort(order, {}, [](const NodePtr& node) {
    return node->is<kind::Custom>() ? node->as<kind::Custom>()->serial : serial_of(*node);
  });
  order.insert(order.end(), outputs.begin(), outputs.end());
  return canonical_order(order, ends);
}

}  // namespace

Expr as_cotangent(const Expr& of, const Expr& flow) {
  const Typing typing = typing_of(of);
  if (typing != Typing::fixed && flow.dtype() == float64) return plain_float(flow.node(), typing);
  return limited(converted(flow, cotangent_type(of.dtype())), typing);
}

Expr variable(const Expr& x) {
  const NodePtr& node = x.raw_node();
  NodePtr alias = make_node(kind::Map{Op::alias}, node->dtype, node->shape, {node});
  return x.is_weak() ? Expr::weak(std::move(alias)) : Expr(std::move(alias));
}

Exprs make_variables(Nodes& nodes, const std::vector<bool>& wanted) {
  Exprs variables;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    variables.push_back(variable(Expr(nodes[i])));
    if (wanted[i]) nodes[i] = variables.back().node();
  }
  return variables;
}

bool is_mark(const Node& node) {
  return is_map(node, Op::alias) || is_map(node, Op::stop_gradient);
}

std::span<const NodePtr> differentiable_operands(const Node& node) {
  if (node.is<kind::Custom>()) return CustomParts(node).arguments;
  const auto* map = node.as<kind::Map>();
  const bool is_flat = !is_float(node.dtype) || (map != nullptr && !has_derivative(map->op));
  return is_flat ? std::span<const NodePtr>() : node.operands;
}

NodeSet active_nodes(const Nodes& order, NodeSet variables) {
  NodeSet active = std::move(variables);
  const auto is_active = [&](const NodePtr& node) { return active.contains(node.get()); };
  for (const NodePtr& node : order) {
    if (std::ranges::any_of(differentiable_operands(*node), is_active)) active.insert(node.get());
  }
  return active;
}

std::vector<Gradient> gradients(const Exprs& outputs, const Exprs& cotangents,
                                const Exprs& variables, const SweepOptions& options) {
  const ScopedValue types_are_settled(autocast_type(), {});
  const NodeSet ends = set_of(variables);
  const Nodes order = sweeping_order(nodes_of(outputs), nodes_of(variables));
  Sweep sweep(active_nodes(order, ends), options.twins);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    sweep.send(outputs[i].raw_node(), {cotangents[i]},
               i < options.conditions.size() ? options.conditions[i] : nullptr);
  }
  for (const NodePtr& node : order | std::views::reverse) {
    if (!ends.contains(node.get())) sweep.visit(node);
  }
  std::vector<Gradient> found;
  found.reserve(variables.size());
  for (const Expr& x : variables) found.push_back(sweep.received(*x.raw_node()));
  return found;
}

Nodes without_marks(const Nodes& outputs) {
  const Nodes order = topological_order(outputs);
  const auto marked = [](const NodePtr& node) {
    return is_mark(*node) || node->is<kind::Custom>() || is_plain(*node);
  };
  if (std::ranges::none_of(order, marked)) return outputs;
  return transform(outputs, order, [](const Node& old, const NodePtr& node) {
    if (node->operands.empty()) return without_typing(node);
    const NodePtr& first = node->operands[0];
    if (is_mark(old)) return first;
    // What is left of `where(condition, x, stop_gradient(x))`.
    if (is_map(old, Op::where) && node->operands[1] == node->operands[2]) return node->operands[1];
    if (first->is<kind::Custom>()) return first->operands[old.as<kind::Result>()->index];
    // Views that a mark kept apart are now neighbours.
    return without_typing(node.get() != &old ? with_views_merged(node) : node);
  });
}

}  // namespace warpfuse
