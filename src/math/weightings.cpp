#include "math/weightings.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Masks add such numbers in place of -inf.
constexpr double very_low = -0.99e9;

std::optional<double> number_in(const NodePtr& node) { return known_double(Expr(node)); }

bool has(const NodePtr& formula, const std::function<bool(const Node&)>& is_it) {
  return std::ranges::any_of(topological_order({formula}),
                             [&](const NodePtr& node) { return is_it(*node); });
}
bool spans_row(const Node& node) { return node.is<kind::Reduce, kind::Concat>(); }
bool is_zero(double number) { return number == 0; }
bool may_be_very_low(const Node& node) {
  const auto* constant = node.as<kind::Constant>();
  return node.is<kind::Gather>() || (constant != nullptr && is_float(node.dtype) &&
                                     std::abs(std::get<double>(constant->value)) > -very_low / 1e3);
}
bool ignores_score(const NodePtr& node) { return !depends_on(node, parameter::score); }

/// Without the roundings to 16 bits around it.
NodePtr unrounded(NodePtr node) {
  while (is_conversion(*node) && is_float(node->dtype) &&
         is_among(node->operands[0]->dtype, {float32, float16, bfloat16}) &&
         itemsize(node->dtype) > 1) {
    node = node->operands[0];
  }
  return node;
}

/// The operands of `op`, or none. If they commute, those that ignore the score come last.
Nodes operands_of(const NodePtr& formula, Op op) {
  const NodePtr node = unrounded(formula);
  Nodes operands = is_map(*node, op) ? node->operands : Nodes{};
  if (is_among(op, {Op::add, Op::multiply}) && !operands.empty() && ignores_score(operands[0]))
    std::swap(operands[0], operands[1]);
  return operands;
}

/// What a sum over the keys adds up, or null.
NodePtr summed(const NodePtr& formula) {
  const NodePtr node = unrounded(formula);
  return node->kind == Kind(kind::Reduce{Reduction::sum}) ? unrounded(node->operands[0]) : nullptr;
}

/// The same for a whole row, and made of its maxima. Subtracting it changes no softmax.
bool is_peak(const NodePtr& node) {
  if (node->is<kind::Reduce>()) return node->kind == Kind(kind::Reduce{Reduction::max});
  if (node->is<kind::Constant>()) return true;
  return node->is<kind::Map>() && std::ranges::all_of(node->operands, is_peak);
}

// ---- Masks that surely show each query some key

/// A number, plus so many times the query's position.
struct Line {
  double start = 0, slope = 0;
};

/// An integer's value where each key lies `shift` past its query.
std::optional<Line> on_diagonal(const NodePtr& node, std::int64_t shift) {
  if (node->kind == Kind(kind::Parameter{parameter::query})) return Line{0, 1};
  if (node->kind == Kind(kind::Parameter{parameter::key})) return Line{double(shift), 1};
  if (!is_long_integer(node->dtype)) return std::nullopt;
  if (const auto number = number_in(node))
    return std::abs(*number) < 0x1p28 ? std::optional(Line{*number}) : std::nullopt;
  if (is_conversion(*node)) return on_diagonal(node->operands[0], shift);
  if (!is_map(*node, Op::add) && !is_map(*node, Op::subtract)) return std::nullopt;
  const auto a = on_diagonal(node->operands[0], shift), b = on_diagonal(node->operands[1], shift);
  if (!a || !b) return std::nullopt;
  const double sign = is_map(*node, Op::add) ? 1 : -1;
  return Line{a->start + sign * b->start, a->slope + sign * b->slope};
}

/// A condition's value all along that diagonal, if it is known.
std::optional<bool> holds_on_diagonal(const NodePtr& node, std::int64_t shift) {
  if (const auto number = number_in(node)) return *number != 0;
  const auto* map = node->as<kind::Map>();
  if (map == nullptr || node->operands.size() < 2) return std::nullopt;
  const auto operand = [&](int i) { return holds_on_diagonal(node->operands[i], shift); };
  if (node->operands[0]->dtype == bool_) {
    const auto a = operand(0);
    if (map->op == Op::where) return a ? operand(*a ? 1 : 2) : std::nullopt;
    const auto b = operand(1);
    if (map->op == Op::bitwise_or && (a == true || b == true)) return true;
    if (map->op == Op::bitwise_and && (a == false || b == false)) return false;
    if (!a || !b) return std::nullopt;
    if (map->op == Op::equal) return a == b;
    return is_among(map->op, {Op::bitwise_and, Op::bitwise_or}) ? a : std::nullopt;
  }
  const auto a = on_diagonal(node->operands[0], shift), b = on_diagonal(node->operands[1], shift);
  if (!a || !b || a->slope != b->slope) return std::nullopt;
  switch (map->op) {
    case Op::less: return a->start < b->start;
    case Op::less_equal: return a->start <= b->start;
    case Op::equal: return a->start == b->start;
    case Op::not_equal: return a->start != b->start;
    default: return std::nullopt;
  }
}

class WeightReader {
 public:
  explicit WeightReader(Formulas& formulas) : make_(formulas) {}

  std::optional<Weighting> read(const NodePtr& weight, const Shape& space) {
    Weighting found;
    AttentionRules& rules = found.rules;
    if (NodePtr scores = under_factors(weight, found)) {
      found.has_sink = unrounded(scores)->is<kind::Concat>();
      if (found.has_sink) scores = unrounded(scores)->operands[0];
      if (has(scores, spans_row)) return std::nullopt;
      rules.normalization = found.has_sink ? Normalization::safe_softmax : Normalization::softmax;
      rules.score = where_above(scores, -INFINITY, rules.mask);

      NodePtr both = rules.mask;
      const NodePtr high = where_above(rules.score, very_low, both);
      // What the score looks up may be lower still, and the very low scores then count after all.
      if (has(high, may_be_very_low)) both = rules.mask;
      const auto shows_diagonal = [&](std::int64_t shift) {
        return space[2] <= space[3] && holds_on_diagonal(both, shift) == true;
      };
      if (not_zeroed_) {  // that replaces an empty row's NaN, if it is the mask again
        if (not_zeroed_ != both || found.has_sink) return std::nullopt;
        rules.normalization = Normalization::safe_softmax;
        found.softmax = nullptr;
      }
      if (both != rules.mask &&
          (not_zeroed_ || shows_diagonal(0) || shows_diagonal(space[3] - space[2]))) {
        rules.score = high, rules.mask = both;
      } else if (both != rules.mask) {
        found.high_enough = both;
      }
      if (const auto scale = scale_in(rules.score); scale > 0x1p-60 && scale < 0x1p60)
        rules.scale = *scale, rules.score = nullptr;
      return found;
    }
    if (has(weight, spans_row)) return std::nullopt;
    rules = {.normalization = Normalization::none};
    rules.score = where_not_zero(unrounded(weight), rules.mask);
    if (rules.score->is<kind::Parameter>()) rules.score = nullptr;
    return found;
  }

 private:
  void require(NodePtr& mask, NodePtr condition, bool value) {
    if (!value) condition = make_.map(Op::equal, {condition, make_.make(kind::Constant{0}, bool_)});
    mask = mask ? make_.map(Op::bitwise_and, {mask, condition}) : condition;
  }

  /// `where(condition, x, fill)` in either order, for a fill that `hides`: adds the condition to
  /// `mask`, and returns x. Otherwise null.
  NodePtr chosen(const NodePtr& node, const std::function<bool(double)>& hides, NodePtr& mask) {
    const Nodes parts = operands_of(node, Op::where);
    if (parts.empty() || !ignores_score(parts[0])) return nullptr;
    for (const int fill : {2, 1}) {
      const auto number = number_in(unrounded(parts[fill]));
      if (!number || !hides(*number)) continue;
      require(mask, parts[0], fill == 2);
      return parts[3 - fill];
    }
    return nullptr;
  }

  /// The same for a fill of zero, which a product with the condition gives too.
  NodePtr unless_zeroed(const NodePtr& node, NodePtr& mask) {
    const Nodes factors = operands_of(node, Op::multiply);
    if (factors.empty() || !ignores_score(factors[1])) return chosen(node, is_zero, mask);
    const NodePtr factor = unrounded(factors[1]);
    if (is_conversion(*factor) && factor->operands[0]->dtype == bool_) {
      require(mask, factor->operands[0], true);
      return factors[0];
    }
    const NodePtr rest = chosen(factor, is_zero, mask);
    if (!rest) return nullptr;
    return number_in(rest) == 1 ? factors[0] : make_.map(Op::multiply, {factors[0], rest});
  }

  // ---- Finding the softmax

  /// The scores of `softmax(scores) * factors`, or null. It fills in the factors and the softmax.
  NodePtr under_factors(const NodePtr& weight, Weighting& found) {
    if (const NodePtr scores = softmax_operand(weight)) {
      found.softmax = unrounded(weight);
      return scores;
    }
    if (const NodePtr rest = chosen(weight, is_zero, not_zeroed_))
      return under_factors(rest, found);
    for (const Op op : {Op::multiply, Op::divide}) {
      const Nodes parts = operands_of(weight, op);
      if (parts.empty() || !ignores_score(parts[1])) continue;
      const NodePtr scores = under_factors(parts[0], found);
      NodePtr& factor = found.rules.weight;
      factor = make_.map(op, {factor ? factor : make_.number(1), parts[1]});
      return scores;
    }
    return nullptr;
  }

  NodePtr softmax_operand(const NodePtr& weight) {
    const auto share = [&](const NodePtr& term, const NodePtr& total) {
      return summed(total) == unrounded(term) ? exponent_of(term) : nullptr;
    };
    if (const Nodes parts = operands_of(weight, Op::divide); !parts.empty())
      return share(parts[0], parts[1]);
    if (const Nodes factors = operands_of(weight, Op::multiply); !factors.empty()) {
      for (const int i : {0, 1}) {
        const Nodes inverse = operands_of(factors[i], Op::divide);
        if (!inverse.empty() && number_in(inverse[0]) == 1)
          return share(factors[1 - i], inverse[1]);
      }
    }
    const Nodes exponent = operands_of(weight, Op::exp);
    const Nodes gap = exponent.empty() ? Nodes{} : operands_of(exponent[0], Op::subtract);
    return !gap.empty() && is_logsumexp(gap[1], gap[0]) ? unshifted(gap[0]) : nullptr;
  }

  bool is_logsumexp(const NodePtr& node, const NodePtr& of) {
    if (const Nodes total = operands_of(node, Op::log); !total.empty()) {
      const NodePtr term = summed(total[0]);
      return term && is_map(*term, Op::exp) && term->operands[0] == of;
    }
    // An infinite peak makes the row NaN either way.
    if (const Nodes parts = operands_of(node, Op::where); !parts.empty()) {
      return operands_of(parts[0], Op::isinf) == Nodes{parts[1]} && is_peak(parts[1]) &&
             is_logsumexp(parts[2], of);
    }
    const Nodes terms = operands_of(node, Op::add);
    for (std::size_t i = 0; i < terms.size(); ++i) {
      const Nodes total = operands_of(terms[1 - i], Op::log);
      const NodePtr term = total.empty() ? nullptr : summed(total[0]);
      if (!term || !is_map(*term, Op::exp) || !is_peak(terms[i])) continue;
      if (operands_of(term->operands[0], Op::subtract) == Nodes{of, terms[i]}) return true;
    }
    return false;
  }

  /// The logarithm of a term, but for what the whole row shares. Null if it is no exponential.
  NodePtr exponent_of(const NodePtr& term) {
    if (const Nodes exponent = operands_of(term, Op::exp); !exponent.empty())
      return unshifted(exponent[0]);
    NodePtr shown;
    const NodePtr rest = unless_zeroed(term, shown);
    const NodePtr exponent = rest ? exponent_of(rest) : nullptr;
    return exponent ? make_.map(Op::where, {shown, exponent, make_.number(-INFINITY)}) : nullptr;
  }

  NodePtr unshifted(const NodePtr& x) {
    if (!has(x, [](const Node& node) { return node.is<kind::Reduce>(); })) return x;
    if (const Nodes gap = operands_of(x, Op::subtract); !gap.empty() && is_peak(gap[1]))
      return unshifted(gap[0]);
    for (const Op op : {Op::multiply, Op::divide}) {
      const Nodes parts = operands_of(x, op);
      if (!parts.empty() && number_in(parts[1]) > 0)
        return make_.map(op, {unshifted(parts[0]), parts[1]});
    }
    return x;
  }

  // ---- Finding the mask

  /// The score where it does not become `lowest` or less. What that takes is added to `mask`.
  NodePtr where_above(const NodePtr& score, double lowest, NodePtr& mask) {
    if (const NodePtr rest = chosen(score, [&](double fill) { return fill <= lowest; }, mask))
      return where_above(rest, lowest, mask);
    if (const NodePtr inner = unrounded(score); inner != score && inner->dtype == float32) {
      const NodePtr rest = where_above(inner, lowest, mask);
      return rest == inner ? score : rest;
    }
    if (const Nodes terms = operands_of(score, Op::add); !terms.empty()) {
      const NodePtr a = where_above(terms[0], lowest, mask);
      const NodePtr b = where_above(terms[1], lowest, mask);
      return number_in(b) == 0 ? a : make_.map(Op::add, {a, b});
    }
    for (const Op op : {Op::multiply, Op::divide}) {
      const Nodes parts = operands_of(score, op);
      const auto number = parts.empty() ? std::nullopt : number_in(parts[1]);
      if (!(number > 0 && number < INFINITY)) continue;
      const double before = op == Op::divide ? lowest * *number : lowest / *number;
      return make_.map(op, {where_above(parts[0], before, mask), parts[1]});
    }
    return score;
  }

  /// The same for a weight with no softmax.
  NodePtr where_not_zero(const NodePtr& weight, NodePtr& mask) {
    if (const NodePtr rest = unless_zeroed(weight, mask)) return where_not_zero(rest, mask);
    if (const Nodes exponent = operands_of(weight, Op::exp); !exponent.empty())
      return make_.map(Op::exp, {where_above(exponent[0], very_low, mask)});
    if (const Nodes parts = operands_of(weight, Op::logistic); !parts.empty()) {
      const Nodes x = operands_of(parts[1], Op::negative);
      if (x.empty() || !number_in(parts[0])) return weight;
      const NodePtr rest = where_above(x[0], very_low, mask);
      return make_.map(Op::logistic, {parts[0], make_.map(Op::negative, {rest})});
    }
    for (const Op op : {Op::multiply, Op::divide}) {
      const Nodes parts = operands_of(weight, op);
      if (!parts.empty() && number_in(parts[1]) > 0)
        return make_.map(op, {where_not_zero(parts[0], mask), parts[1]});
    }
    return weight;
  }

  /// If the score is the product times a number.
  static std::optional<double> scale_in(const NodePtr& score) {
    if (score->kind == Kind(kind::Parameter{parameter::score})) return 1;
    for (const Op op : {Op::multiply, Op::divide}) {
      const Nodes parts = is_map(*score, op) ? operands_of(score, op) : Nodes{};
      const auto number = parts.empty() ? std::nullopt : number_in(parts[1]);
      if (const auto inner = number ? scale_in(parts[0]) : std::nullopt)
        return op == Op::divide ? *inner / *number : *inner * *number;
    }
    return std::nullopt;
  }

  Formulas& make_;
  NodePtr not_zeroed_;  // what a `where` after the softmax keeps
};

}  // namespace

NodePtr Formulas::make(const Kind& kind, DType dtype, const Nodes& operands) {
  const auto found = std::ranges::find_if(made_, [&](const NodePtr& node) {
    return node->kind == kind && node->dtype == dtype && node->operands == operands;
  });
  return found != made_.end() ? *found : made_.emplace_back(make_node(kind, dtype, {}, operands));
}

std::optional<Weighting> weighting_of(const NodePtr& weight, Formulas& formulas,
                                      const Shape& space) {
  // The reader recurses, as if no part were shared.
  std::unordered_map<const Node*, double> tree_size;
  for (const NodePtr& node : topological_order({weight})) {
    double& size = tree_size[node.get()] = 1;
    for (const NodePtr& operand : node->operands) size += tree_size.at(operand.get());
  }
  if (tree_size.at(weight.get()) > 1 << 14) return std::nullopt;
  return WeightReader(formulas).read(weight, space);
}

}  // namespace warpfuse
