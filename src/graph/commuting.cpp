#include "graph/commuting.hpp"

#include <algorithm>
#include <bit>
#include <tuple>
#include <unordered_map>

#include "graph/transform.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

bool commutes(const Node& node) {
  const auto* map = node.as<kind::Map>();
  return map != nullptr &&
         is_among(map->op,
                  {Op::add, Op::multiply, Op::maximum, Op::minimum, Op::equal, Op::not_equal,
                   Op::bitwise_and, Op::bitwise_or, Op::bitwise_xor, Op::hypot, Op::logaddexp});
}

/// What a kernel's source shows of a node.
auto form_of(const Node& node) {
  return std::tuple(node.kind.index(), name(node), node.dtype, node.operands.size());
}

/// What else tells it from a node with the same operands.
std::vector<std::int64_t> details_of(const Node& node) {
  std::vector<std::int64_t> details{serial_of(node)};
  std::visit(
      [&](const auto& how) {
        if constexpr (requires { how.index; }) details.push_back(how.index);
        if constexpr (requires { how.axis; }) details.push_back(how.axis);
        if constexpr (requires { how.value; }) {
          const auto bits = [](auto number) { return std::bit_cast<std::int64_t>(number); };
          details.push_back(std::visit(bits, how.value));
        }
        if constexpr (requires { how.axes; }) {
          for (const AxisSource& from : how.axes)
            details.insert(details.end(), {from.axis, from.step, from.start});
        }
      },
      node.kind);
  details.insert(details.end(), node.shape.begin(), node.shape.end());
  return details;
}

/// Planning walks operands from first to last, so this is also the order in which they are made.
class Precedence {
 public:
  /// Its operands have been added, and are in order.
  void add(const Node& node) {
    Facts own{.hash = std::hash<std::string_view>{}(name(node)) + static_cast<int>(node.dtype)};
    const auto mix = [&](std::uint64_t part) {
      own.hash = std::rotl((own.hash ^ part) * 0x9E3779B97F4A7C15, 29);
    };
    std::ranges::for_each(details_of(node), mix);
    for (const NodePtr& operand : node.operands) {
      const Facts& its = facts_.at(operand.get());
      own.products = std::max(own.products, its.products);
      own.reductions = std::max(own.reductions, its.reductions);
      own.height = std::max(own.height, its.height + 1);
      mix(its.hash);
    }
    own.products += static_cast<int>(node.is<kind::Matmul, kind::Attention>());
    own.reductions += static_cast<int>(node.is<kind::Reduce>());
    facts_[&node] = own;
  }

  /// A chain of one operation starts at its beginning. Otherwise what can be known sooner goes
  /// first, which leaves a product next to the math that may become its epilogue.
  bool is_out_of_order(const Node& node) const {
    const auto key = [&](const Node& operand) {
      const Facts& its = facts_.at(&operand);
      return std::tuple(operand.kind != node.kind, operand.is<kind::Constant>(), its.products,
                        its.reductions, -its.height);
    };
    const Node &a = *node.operands[0], &b = *node.operands[1];
    return key(a) != key(b) ? key(b) < key(a) : precedes(&b, &a);
  }

 private:
  struct Facts {
    std::uint64_t hash = 0;  // of all that it computes
    int products = 0;        // each the most on a path from an argument
    int reductions = 0;
    int height = 0;
  };

  /// By the first difference. An order by hash would give other sources to other sizes, and to
  /// each of an optimiser's parameters.
  bool precedes(const Node* a, const Node* b) const {
    const auto hash = [&](const NodePtr& node) { return facts_.at(node.get()).hash; };
    while (form_of(*a) == form_of(*b)) {
      const auto [x, y] = std::ranges::mismatch(a->operands, b->operands, {}, hash, hash);
      if (x == a->operands.end()) return details_of(*a) < details_of(*b);
      a = x->get();
      b = y->get();
    }
    return form_of(*a) < form_of(*b);
  }

  std::unordered_map<const Node*, Facts> facts_;
};

NodePtr with_order(Precedence& precedence, NodePtr node) {
  if (commutes(*node) && precedence.is_out_of_order(*node))
    node = with_operands(node, {node->operands[1], node->operands[0]});
  precedence.add(*node);
  return node;
}

}  // namespace

Nodes with_operands_in_order(const Nodes& outputs) {
  Precedence precedence;
  return transform(outputs, topological_order(outputs),
                   [&](const Node&, const NodePtr& node) { return with_order(precedence, node); });
}

Nodes canonical_order(const Nodes& outputs, const Nodes& ends) {
  std::unordered_map<const Node*, int> numbers;
  for (const NodePtr& end : ends) numbers.emplace(end.get(), numbers.size());
  const Nodes given =
      topological_order(outputs, [&](const Node& node) { return numbers.contains(&node); });
  Precedence precedence;
  std::unordered_map<const Node*, NodePtr> originals(given.size());
  Nodes order = topological_order(transform(outputs, given, [&](const Node& old, NodePtr node) {
    if (numbers.contains(&old))
      node = make_node(kind::Parameter{numbers[&old]}, old.dtype, old.shape);
    node = with_order(precedence, node);
    originals.emplace(node.get(), given[originals.size()]);
    return node;
  }));
  for (NodePtr& node : order) node = originals.at(node.get());
  return order;
}

Nodes draws_in(const Nodes& nodes) {
  Nodes draws;
  std::ranges::copy_if(nodes, std::back_inserter(draws), &Node::is<kind::Draw>);
  std::ranges::stable_sort(draws, {},
                           [](const NodePtr& node) { return node->as<kind::Draw>()->serial; });
  return draws;
}

}  // namespace warpfuse
