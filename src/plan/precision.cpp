// Where fast instructions may stand in for exact ones.
//
// They differ in the last bits of a float32, which rounding to a narrow float hides. But after a
// cancellation those bits are all that is left: with a fast division, `1 - a / a` may be negative.
// So arithmetic is fast only where its relative error stays small all the way to the rounding. A
// function such as `exp` has no exact float32 result to keep, and need only agree with itself.
#include "plan/rewrite.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <ranges>
#include <unordered_map>

#include "graph/kernel.hpp"
#include "graph/rounding.hpp"
#include "graph/views.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

constexpr int float_bits = std::numeric_limits<float>::digits;

bool moves_values(const Node& node) {
  return node.is<kind::View, kind::Reshape, kind::Materialize, kind::Gather>() ||
         is_map(node, Op::copy) || is_conversion(node);
}

/// What holds for every element of a float node, whatever the arguments.
struct Traits {
  int sign = 0;           // 1 if none is negative, and -1 if none is positive
  int bits = float_bits;  // significant ones, at most
  bool from_exp = false;  // it may equal an exponential to the bit
};

/// What the rest of the graph does with a node's last bits.
struct Exposure {
  bool shows = false;    // they reach a wide result, or a step such as `floor`, with no rounding
  bool cancels = false;  // they reach a cancellation, or the like, and then a narrow float
};

/// Whether the least error in an operand can change the result entirely: at a step, or at the edge
/// of a domain where operands often lie. A loop may hide either.
bool magnifies_errors(const Node& node) {
  const auto* map = node.as<kind::Map>();
  if (map == nullptr) return node.is<kind::Loop>();
  return is_among(
      map->op, {Op::floor, Op::ceil, Op::trunc, Op::round, Op::sign, Op::copysign, Op::floor_divide,
                Op::remainder, Op::atan2, Op::pow, Op::asin, Op::acos, Op::acosh, Op::atanh});
}

/// The fast function that the node is made of, if any.
std::optional<Op> function_of(const Node& node) {
  const auto* map = node.as<kind::Map>();
  if (map == nullptr) return std::nullopt;
  if (map->op == Op::logistic) return Op::exp;
  const OpInfo& op = info(map->op);
  return op.arity == 1 && !op.cuda_fast.empty() ? std::optional(map->op) : std::nullopt;
}

class Analysis {
 public:
  Analysis(const Nodes& order, const NodeSet& outputs, const NodeSet& rounded)
      : facts_(order.size()) {
    for (const NodePtr& node : order) {
      Traits traits = derive(*node);
      if (rounded.contains(node.get()) || (node->is<kind::Input>() && is_narrow_float(node->dtype)))
        traits.bits = 1 - std::ilogb(finfo(node->dtype).eps);
      facts_[node.get()].traits = traits;
    }
    for (const NodePtr& node : order | std::views::reverse) {
      Exposure& own = facts_[node.get()].exposure;
      own.shows |= compute_type(node->dtype) != float32 || outputs.contains(node.get());
      if (rounded.contains(node.get())) own.shows = false;
      expose_operands(*node, own);
    }
  }

  const Traits& traits(const NodePtr& node) const { return facts_.at(node.get()).traits; }
  const Exposure& exposure(const Node& node) const { return facts_.at(&node).exposure; }

  /// Of a sum or a difference: the sign that its two terms share, or zero if they may cancel.
  int common_sign(const Node& node) const {
    const int second = traits(node.operands[1]).sign * (is_map(node, Op::subtract) ? -1 : 1);
    return traits(node.operands[0]).sign == second ? second : 0;
  }

 private:
  Traits derive(const Node& node) const {
    if (!is_float(node.dtype)) return {};
    if (const auto* constant = node.as<kind::Constant>()) {
      const auto value = static_cast<float>(std::get<double>(constant->value));
      const auto significand = std::bit_cast<std::uint32_t>(value) | 1U << (float_bits - 1);
      return {value < 0 ? -1 : 1, float_bits - std::countr_zero(significand)};
    }
    if (moves_values(node)) return traits(node.operands[0]);
    Traits found;
    found.from_exp =
        !node.is<kind::Kernel>() && std::ranges::any_of(node.operands, [&](const NodePtr& operand) {
          return traits(operand).from_exp;
        });
    if (node.is<kind::Concat>()) {
      found.bits = traits(std::ranges::max(node.operands, {}, [&](const NodePtr& operand) {
                     return traits(operand).bits;
                   })).bits;
    }
    const auto* map = node.as<kind::Map>();
    if (map == nullptr) return found;
    const Traits& a = traits(node.operands.front());
    const Traits& b = traits(node.operands.back());
    switch (map->op) {
      case Op::negative: return {-a.sign, a.bits, a.from_exp};
      case Op::exp: return {.sign = 1, .from_exp = true};
      case Op::abs:
      case Op::sqrt: found.sign = 1; break;
      case Op::add:
      case Op::subtract: found.sign = common_sign(node); break;
      case Op::multiply:
      case Op::divide: found.sign = &a == &b ? 1 : a.sign * b.sign; break;
      default: break;
    }
    return found;
  }

  /// Whether a small relative error in an operand is still one in the result.
  bool is_well_conditioned(const Node& node) const {
    if (const auto* reduce = node.as<kind::Reduce>()) {
      return is_among(reduce->reduction, {Reduction::max, Reduction::min, Reduction::prod}) ||
             (reduce->reduction == Reduction::sum && traits(node.operands[0]).sign != 0);
    }
    if (moves_values(node) || node.is<kind::Concat, kind::Pad>()) return true;
    const auto* map = node.as<kind::Map>();
    if (map == nullptr) return false;
    if (map->op == Op::add || map->op == Op::subtract) return common_sign(node) != 0;
    return is_among(map->op,
                    {Op::where, Op::multiply, Op::divide, Op::negative, Op::abs, Op::maximum,
                     Op::minimum, Op::sqrt, Op::rsqrt, Op::exp, Op::tanh, Op::erf, Op::logistic});
  }

  void expose_operands(const Node& node, const Exposure& own) {
    // Tensor cores add in an order of their own, and what is spliced in ends in 16-bit operands.
    const bool is_product = has_port_for(node, Port::Use::read);
    const bool shows = own.shows && !has_port_for(node, Port::Use::spliced);
    const bool cancels = !is_well_conditioned(node);
    for (const NodePtr& operand : node.operands) {
      const bool narrow = is_narrow_float(operand->dtype);
      if (is_product && narrow) continue;
      Exposure& its = facts_[operand.get()].exposure;
      its.shows |= shows || magnifies_errors(node);
      its.cancels |= own.cancels || (cancels && !shows) || (shows && narrow);
    }
  }

  struct Facts {
    Traits traits;
    Exposure exposure;
  };
  std::unordered_map<const Node*, Facts> facts_;
};

class Contraction {
 public:
  Contraction(const Nodes& order, const NodeSet& outputs)
      : rounded_(rounded_nodes(order, outputs)),
        analysis_(order, outputs, rounded_),
        uses_(order.size()) {
    for (const Node* output : outputs) ++uses_[output];
    for (const NodePtr& node : order) {
      for (const NodePtr& operand : node->operands) ++uses_[operand.get()];
    }
    for (const NodePtr& node : order) {
      if (!rounded_.contains(node.get())) continue;
      only_rounded_.insert(node.get());
      if (is_map(*node, Op::cast) && uses_[node->operands[0].get()] == 1)
        only_rounded_.insert(node->operands[0].get());
    }
  }

  /// `node` is `old` with its operands contracted.
  NodePtr operator()(const Node& old, const NodePtr& node) {
    if (!old.is<kind::Map>() || analysis_.exposure(old).shows) return node;
    if (is_map(old, Op::add) || is_map(old, Op::subtract)) return sum(old, node);
    if (is_map(old, Op::divide)) return quotient(old, node);
    // A last bit that is wrong once in a million times is lost among the function's own errors.
    const NodePtr& argument = node->operands.back();
    if (function_of(old) && absorbs(old.operands.back(), Op::divide) &&
        is_map(*argument, Op::divide) && is_shared(*argument->operands[1]) &&
        analysis_.exposure(old).cancels) {
      Nodes operands = node->operands;
      operands.back() = map(*argument, Op::divide_by_shared, argument->operands);
      return map(old, old.as<kind::Map>()->op, operands);
    }
    return node;
  }

 private:
  static NodePtr map(const Node& like, Op op, Nodes operands) {
    return make_node(kind::Map{op}, like.dtype, like.shape, std::move(operands));
  }
  /// Whether many elements have each of its values.
  static bool is_shared(const Node& node) {
    const auto* view = node.as<kind::View>();
    const auto repeats = [&](int axis) {
      return node.shape[axis] > 1 && std::ranges::count(view->axes, axis, &AxisSource::axis) == 0;
    };
    const auto axes = std::views::iota(0, static_cast<int>(node.shape.size()));
    return node.is<kind::Constant>() || (view != nullptr && std::ranges::any_of(axes, repeats));
  }
  /// Whether `part` is this operation, and only one other needs it.
  bool absorbs(const NodePtr& part, Op op) {
    return is_map(*part, op) && uses_[part.get()] == 1 && !rounded_.contains(part.get());
  }

  /// Skipping the product's rounding shows neither if it has nothing to round, as that of two
  /// bfloat16 has not, nor if nothing cancels.
  NodePtr sum(const Node& old, const NodePtr& node) {
    const bool is_safe = analysis_.common_sign(old) != 0 && !analysis_.exposure(old).cancels;
    for (const int i : {0, 1}) {
      if (!absorbs(old.operands[i], Op::multiply)) continue;
      const int a = analysis_.traits(old.operands[i]->operands[0]).bits;
      const int b = analysis_.traits(old.operands[i]->operands[1]).bits;
      if (!is_safe && a + b > float_bits && std::min(a, b) > 1) continue;
      Nodes operands = node->operands[i]->operands;
      operands.push_back(node->operands[1 - i]);
      NodePtr& negated = operands[i == 0 ? 2 : 0];
      if (is_map(old, Op::subtract)) negated = map(old, Op::negative, {negated});
      return map(old, Op::multiply_add, operands);
    }
    return node;
  }

  NodePtr quotient(const Node& old, const NodePtr& node) {
    const bool cancels = analysis_.exposure(old).cancels;
    const Nodes& x = node->operands;
    const NodePtr& divisor = old.operands[1];
    // A dividend that equals the divisor must give 1.
    if (absorbs(divisor, Op::add) && !(cancels && analysis_.traits(old.operands[0]).from_exp)) {
      for (const int i : {0, 1}) {
        if (divisor->operands[i]->kind == Kind(kind::Constant{1.0}) &&
            absorbs(divisor->operands[1 - i], Op::exp)) {
          return map(old, Op::logistic, {x[0], x[1]->operands[1 - i]->operands[0]});
        }
      }
    }

    // A last bit that is wrong once in a million times all but never survives a rounding to 16
    // bits.
    if (cancels && only_rounded_.contains(&old) && !divisor->is<kind::Constant>() &&
        is_shared(*divisor)) {
      return map(old, Op::divide_by_shared, x);
    }

    // With 1 / c split into high + low, x high + x low is within 2^-45 of x / c. If c has 16 bits,
    // no quotient is that close to halfway between two floats, so it rounds as a division would.
    const auto* known = divisor->as<kind::Constant>();
    if (!cancels || known == nullptr || analysis_.traits(divisor).bits > 16 ||
        rounded_.contains(divisor.get())) {
      return node;
    }
    const double inverse = 1.0 / static_cast<float>(std::get<double>(known->value));
    if (!std::isnormal(inverse) || std::abs(std::ilogb(inverse)) >= 40) return node;
    // Both parts have one sign, or an infinite x would give NaN.
    const double high = std::nextafter(static_cast<float>(inverse), 0.0F);
    const auto number = [&](double value) { return constant(value, old.dtype, old.shape); };
    return map(old, Op::multiply_add,
               {x[0], number(high), map(old, Op::multiply, {x[0], number(inverse - high)})});
  }

  NodeSet rounded_;
  NodeSet only_rounded_;  // nothing reads their last bits
  Analysis analysis_;
  std::unordered_map<const Node*, int> uses_;
};

}  // namespace

NodeSet approximate_nodes(const Nodes& order, const NodeSet& outputs, const NodeSet& rounded) {
  const Analysis analysis(order, outputs, rounded);
  // `exp(a) - exp(a)` must be zero even where one of the two is also a float32 result.
  std::vector<std::optional<Op>> kept_exact;
  for (const NodePtr& node : order) {
    const auto [shows, cancels] = analysis.exposure(*node);
    const std::optional<Op> function = function_of(*node);
    if (function && shows && cancels && std::ranges::count(kept_exact, function) == 0)
      kept_exact.push_back(function);
  }
  NodeSet approximate(order.size());
  for (const NodePtr& node : order) {
    const auto [shows, cancels] = analysis.exposure(*node);
    const bool must_match =
        is_map(*node, Op::divide) || std::ranges::count(kept_exact, function_of(*node)) > 0;
    if (!shows && !(cancels && must_match)) approximate.insert(node.get());
  }
  return approximate;
}

Nodes contract(const Nodes& outputs, const Signature&, const Gpu&) {
  const Nodes order = topological_order(outputs);
  NodeSet results;
  for (const NodePtr& output : outputs) results.insert(output.get());
  Contraction contraction(order, results);
  return transform(outputs, order, std::ref(contraction));
}

}  // namespace warpfuse
