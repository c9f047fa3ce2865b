#include "math/rules.hpp"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "math/promotion.hpp"
#include "support.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

constexpr int lead_rank = 4;
constexpr std::size_t max_rule_nodes = 128;

Shape joined(Shape lead, const Shape& own) {
  lead.insert(lead.end(), own.begin(), own.end());
  return lead;
}

/// The same operation at every position of the four axes that lead each of `operands`.
NodePtr vectorised(const Node& node, Nodes operands) {
  Shape lead(lead_rank, 1);
  for (const NodePtr& operand : operands) {
    lead = broadcast_shapes({lead, {operand->shape.begin(), operand->shape.begin() + lead_rank}});
  }
  const Shape shape = joined(lead, node.shape);
  const auto behind_lead = [&](const AxisMap& axes) {
    AxisMap all = without_unit_axes(identity_axes(lead_rank), operands[0]->shape);
    for (AxisSource axis : axes) {
      if (axis.axis >= 0) axis.axis += lead_rank;
      all.push_back(axis);
    }
    return all;
  };
  if (node.is<kind::Reshape>()) return reshape(operands[0], shape);
  if (const auto* how = node.as<kind::View>())
    return view(operands[0], shape, behind_lead(how->axes));

  Kind kind = node.kind;
  if (auto* gather = std::get_if<kind::Gather>(&kind)) gather->axes = behind_lead(gather->axes);
  if (auto* concat = std::get_if<kind::Concat>(&kind)) concat->axis += lead_rank;
  for (std::size_t i = node.is<kind::Gather>() ? 1 : 0; i < operands.size(); ++i) {
    operands[i] = broadcast(operands[i], joined(lead, node.operands[i]->shape));
  }
  return make_node(kind, node.dtype, shape, std::move(operands));
}

}  // namespace

void capture(AttentionRules& rules, Nodes& operands) {
  std::vector<NodePtr*> roots = {&rules.mask, &rules.score,  &rules.weight,
                                 &rules.seed, &rules.stream, &rules.threshold};
  std::erase_if(roots, [](const NodePtr* root) { return !*root; });

  std::unordered_map<const Node*, NodePtr> inside;  // rebuilt
  std::unordered_map<const Node*, NodePtr> outside;
  const auto image = [&](const NodePtr& node) {
    if (const auto found = inside.find(node.get()); found != inside.end()) return found->second;
    if (node->is<kind::Constant>()) return node;
    NodePtr& stand_in = outside[node.get()];
    if (!stand_in) {
      const auto number = static_cast<int>(operands.size()) - rules.first_captured();
      stand_in = make_node(kind::Parameter{parameter::captured + number}, node->dtype, node->shape);
      operands.push_back(node);
    }
    return stand_in;
  };
  const auto is_inside = [&](const NodePtr& node) { return inside.contains(node.get()); };
  for (NodePtr* root : roots) {
    for (const NodePtr& node : topological_order({*root})) {
      if (is_inside(node)) continue;
      if (!node->is<kind::Parameter>() && std::ranges::none_of(node->operands, is_inside)) continue;
      if (node->is<kind::Matmul, kind::Scatter, kind::Attention, kind::Custom, kind::Composite>() ||
          is_opaque(*node)) {
        fail("attention: a mask or score cannot apply {} to values that depend on its arguments",
             name(*node));
      }
      Nodes its = node->operands;
      for (NodePtr& operand : its) operand = image(operand);
      inside[node.get()] = make_node(node->kind, node->dtype, node->shape, std::move(its));
    }
  }
  Nodes originals;  // keeps the maps' keys alive
  originals.reserve(roots.size());
  for (NodePtr* root : roots) originals.push_back(std::exchange(*root, image(*root)));
}

unsigned parameters_of(const NodePtr& rule) {
  unsigned bits = 0;
  for (const NodePtr& node : topological_order({rule})) {
    const auto* used = node->as<kind::Parameter>();
    if (used != nullptr && used->index < parameter::captured) bits |= 1U << used->index;
  }
  return bits;
}

std::int64_t grain_of(const NodePtr& rule, int which) {
  const auto is_it = [&](const NodePtr& node) {
    return node->kind == Kind(kind::Parameter{which});
  };
  std::int64_t grain = 0;
  for (const NodePtr& node : topological_order({rule})) {
    if (std::ranges::none_of(node->operands, is_it)) continue;
    const double divisor =
        is_map(*node, Op::floor_divide) ? known_double(Expr(node->operands[1])).value_or(1) : 1;
    grain = std::gcd(grain, divisor >= 1 && divisor < 0x1p53 ? std::int64_t(divisor) : 1);
  }
  return grain;
}

bool fits_kernel(const NodePtr& rule) {
  if (!rule) return true;
  const Nodes nodes = topological_order({rule});
  return nodes.size() <= max_rule_nodes && std::ranges::none_of(nodes, [](const NodePtr& node) {
           return node->is<kind::Reduce>() ||
                  (node->size() > 1 && depends_on(node, parameter::score));
         });
}

Expr coordinates(int axis, std::int64_t length) {
  Shape shape(lead_rank, 1);
  shape[axis] = length;
  return reshape(arange(length), shape);
}

RuleArguments every_position(const Shape& space) {
  RuleArguments at;
  for (int axis = 0; axis < lead_rank; ++axis) {
    at[parameter::batch + axis] = coordinates(axis, space[axis]).node();
  }
  return at;
}

Expr apply_rule(const NodePtr& rule, const RuleArguments& arguments,
                std::span<const NodePtr> captured) {
  const auto everywhere = [](const NodePtr& node) {
    return reshape(node, joined(Shape(lead_rank, 1), node->shape));
  };
  std::unordered_map<const Node*, NodePtr> images;
  for (const NodePtr& node : topological_order({rule})) {
    NodePtr& image = images[node.get()];
    if (const auto* given = node->as<kind::Parameter>()) {
      const int index = given->index;
      image = index < parameter::captured ? arguments[index]
                                          : everywhere(captured[index - parameter::captured]);
    } else if (node->operands.empty()) {
      image = everywhere(node);
    } else {
      Nodes operands = node->operands;
      for (NodePtr& operand : operands) operand = images.at(operand.get());
      image = vectorised(*node, std::move(operands));
    }
  }
  return Expr(images.at(rule.get()));
}

void tabulate_reductions(AttentionRules& rules, Nodes& operands, const Shape& space) {
  constexpr int least_sharing = 16;
  const auto look_up = [&](const Node&, const NodePtr& node) {
    if (!node->shape.empty() || is_float(node->dtype) ||
        std::ranges::none_of(topological_order({node}), &Node::is<kind::Reduce>)) {
      return node;
    }
    RuleArguments at;
    Shape grains;
    kind::Gather gather;
    Nodes indices(1);
    for (int axis = 0; axis < lead_rank; ++axis) {
      const int which = parameter::batch + axis;
      const std::int64_t grain = grain_of(node, which);
      grains.push_back(grain > 0 ? std::min(grain, space[axis]) : space[axis]);
      at[which] = (coordinates(axis, ceil_div(space[axis], grains[axis])) * grains[axis]).node();
      gather.axes.push_back({.index = grain > 0 ? static_cast<int>(indices.size()) : -1});
      const Expr position(make_node(kind::Parameter{which}, int64, {}));
      if (grain > 0)
        indices.push_back((grain > 1 ? floor_divide(position, grain) : position).node());
    }
    if (grains[2] * grains[3] < least_sharing) return node;
    const int first = rules.first_captured();
    const NodePtr table = apply_rule(node, at, std::span(operands).subspan(first)).node();
    indices[0] =
        make_node(kind::Parameter{parameter::captured + static_cast<int>(operands.size()) - first},
                  table->dtype, table->shape);
    operands.push_back(table);
    return make_node(std::move(gather), node->dtype, {}, std::move(indices));
  };
  if (rules.mask) rules.mask = transform({rules.mask}, topological_order({rules.mask}), look_up)[0];
}

}  // namespace warpfuse
