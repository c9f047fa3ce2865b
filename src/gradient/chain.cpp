#include "gradient/chain.hpp"

#include <algorithm>
#include <cmath>

#include "gradient/chain_axes.hpp"
#include "gradient/reverse.hpp"
#include "gradient/softmax_statistics.hpp"
#include "graph/views.hpp"
#include "math/internal_math.hpp"
#include "math/products.hpp"
#include "math/promotion.hpp"
#include "math/weightings.hpp"
#include "support.hpp"
#include "warpfuse/nn.hpp"

namespace warpfuse {
namespace {

Expr as_array(const Framed& array, const Frame& frame) {
  const NodePtr node = arranged(array, frame);
  need(node != nullptr);
  return Expr(node);
}

bool is_plain_product(const Node& node) {
  const auto* how = node.as<kind::Matmul>();
  return how != nullptr && (is_half(node.dtype) || how->method != kind::Matmul::Method::native) &&
         node.operands.size() == 2 && node.operands[0]->dtype == node.dtype &&
         node.operands[1]->dtype == node.dtype;
}

/// What the weights come from: the nodes of their size, up to the nearest products.
struct Sources {
  Nodes products;
  bool reads_others = false;  // of that size
  bool draws = false;         // a random number for each

  explicit Sources(const NodePtr& weights) {
    const auto is_large = [&](const Node& node) { return node.size() >= weights->size(); };
    std::size_t seen = 0;
    const auto is_end = [&](const Node& node) {
      return !is_large(node) || !may_lie_between(node) || ++seen > max_middle_nodes;
    };
    for (const NodePtr& node : topological_order({weights}, is_end)) {
      draws |= is_large(*node) && is_map(*node, Op::random_bits);
      if (is_plain_product(*node) && node->size() == weights->size()) {
        products.push_back(node);
      } else if (is_large(*node) && !may_lie_between(*node)) {
        reads_others |= !node->is<kind::Constant, kind::Iota>();
      }
    }
  }
};

class ChainReader : ChainAxes {
 public:
  explicit ChainReader(ChainAxes axes) : ChainAxes(std::move(axes)) {}

  Chain read() {
    NodePtr formula = formula_of(second_->operands[side_]);
    if (division_) {
      Nodes operands = division_->operands;
      for (NodePtr& x : operands) x = after_.contains(x.get()) ? formula : formula_of(x);
      formula = formulas_.make(division_->kind, float32, operands);
    }
    // A 16-bit kernel rounds its weights anyway, but this one would not.
    const auto is_rounded = [](const NodePtr& node) { return is_narrow_float(node->dtype); };
    need(second_->dtype != float32 || std::ranges::none_of(followed_, is_rounded));
    Weighting weighting = needed(weighting_of(formula, formulas_, shape_of(space_)));
    need(weighting.has_sink == sink_.has_value() && (weighting.softmax || !division_));
    const NodePtr wanted = weights_read_elsewhere(weighting.softmax);

    Chain chain{first_.get(), second_.get(), attention_node(weighting)};
    Expr out(chain.attention);
    if (sink_) {
      const Expr lse(result_of(chain.attention, 1, float32, shape_of(per_query())));
      out = out * expand_dims(nn::sigmoid(lse - widened(as_array(*sink_, per_query()))), -1);
    }
    // The kernel's result has that type already.
    const Nodes& readers = users_.at(result_.node.get());
    if (readers.size() == 1 && readers[0] && is_conversion(*readers[0]) &&
        readers[0]->dtype == second_->dtype) {
      result_.node = readers[0];
    }
    const Frame results{space_[0], space_[1], space_[2], merged({values_})};
    chain.result = {result_.node.get(), like(result_, {out.node(), results})};
    if (wanted && !sink_) {
      chain.weights = {wanted.get(), like({wanted, frames_.at(wanted.get())},
                                          {stored_weights(chain.attention).node(), space_})};
    }
    return chain;
  }

 private:
  static NodePtr like(const Framed& old, const Framed& array) {
    return converted(as_array(array, old.frame), old.node->dtype).node();
  }
  Frame per_query() const { return {space_.begin(), space_.end() - 1}; }

  // ---- The formula for one weight

  NodePtr as_wide(const NodePtr& x) {
    if (!is_float(x->dtype) || x->dtype == float32) return x;
    return formulas_.make(kind::Map{Op::convert}, float32, {x});
  }

  NodePtr rounded(const NodePtr& x, DType dtype) {
    return as_wide(formulas_.make(kind::Map{Op::cast}, dtype, {x}));
  }

  /// All floats are float32. Only a cast to a narrower type rounds, and so does a comparison, which
  /// may be with a stored copy of the same score.
  NodePtr scalar_map(const Node& map, Nodes operands) {
    const Op op = map.as<kind::Map>()->op;
    for (std::size_t i = 0; gives_bool(info(op).rule) && i < operands.size(); ++i) {
      const Node& x = *map.operands[i];
      const DType narrow = is_map(x, Op::cast) ? x.operands[0]->dtype : x.dtype;
      if (is_narrow_float(narrow)) operands[i] = rounded(operands[i], narrow);
    }
    const DType wide = is_float(map.dtype) ? float32 : map.dtype;
    if (op == Op::cast && is_narrow_float(map.dtype)) return rounded(operands[0], map.dtype);
    if ((is_conversion(map) || op == Op::copy) && operands[0]->dtype == wide) return operands[0];
    return formulas_.make(kind::Map{op}, wide, operands);
  }

  /// Of an array that meets the scores. Its math is repeated where it would else take room for
  /// every query and key, and the rest is looked up.
  NodePtr element(const Framed& given) {
    const auto [node, frame] = unarranged(given);
    if (node->is<kind::Constant>()) {
      const Number& value = node->as<kind::Constant>()->value;
      return formulas_.make(kind::Constant{value}, is_float(node->dtype) ? float32 : node->dtype);
    }
    for (const auto& [known, formula] : elements_) {
      if (known.node == node && known.frame == frame) return formula;
    }
    const auto is_wide = [](const NodePtr& x) { return x->dtype == float64; };
    const auto has_floats = [](const NodePtr& x) { return is_float(x->dtype); };
    const bool is_table = has_digit_of(frame, along::keys) && has_digit_of(frame, along::rows);
    const bool repeats = node->is<kind::Map>() && !is_mark(*node) && ++repeated_ < 64 && is_table &&
                         !is_wide(node) && std::ranges::none_of(node->operands, is_wide) &&
                         (has_floats(node) || std::ranges::none_of(node->operands, has_floats));
    AttentionRules rule;
    if (repeats) {
      Nodes operands = node->operands;
      for (NodePtr& operand : operands) operand = element({operand, frame});
      rule.score = scalar_map(*node, operands);
    } else {
      // A table is staged only if it ends in its queries and keys, as after Swin's permutation.
      const auto ends_in_keys = [&](const Frame& axes) {
        return has_digit_of({axes.back()}, along::keys);
      };
      const bool is_turned = is_table && !ends_in_keys(frame) && ends_in_keys(given.frame);
      std::vector<Expr> at;
      for (const Digits& axis : is_turned ? given.frame : frame) at.push_back(coordinate(axis));
      rule.score = element_of(Expr(is_turned ? given.node : node), at).node();
      capture(rule, operands_);
    }
    return elements_.emplace_back(Framed{node, frame}, as_wide(rule.score)).second;
  }

  NodePtr formula_of(const NodePtr& node) {
    if (const auto known = formula_.find(node.get()); known != formula_.end()) return known->second;
    NodePtr formula;
    if (node == first_) {
      formula = formulas_.make(kind::Parameter{parameter::score}, float32);
      for (const auto& [op, by] : scales_) formula = formulas_.map(op, {formula, element(by)});
    } else if (node->is<kind::Map>()) {
      Nodes operands = node->operands;
      for (NodePtr& x : operands)
        x = is_between(x) ? formula_of(x) : element({x, frames_.at(node.get())});
      formula = scalar_map(*node, operands);
    } else {
      formula = formula_of(node->operands[node->is<kind::Concat>() ? first_key_ : 0]);
      if (node->is<kind::Reduce, kind::Concat>())
        formula = formulas_.make(node->kind, formula->dtype, {formula});
    }
    followed_.push_back(node);
    return formula_[node.get()] = formula;
  }

  // ---- The new nodes

  /// The node of the softmax, if anything outside the chain needs it. Nothing may need an earlier
  /// one: it would have to be stored, and would be rounded otherwise than in the kernel.
  NodePtr weights_read_elsewhere(const NodePtr& softmax) const {
    NodePtr weights;
    NodeSet from_weights;
    bool is_wanted = false;
    const auto is_inside = [&](const NodePtr& user) {
      return user && (formula_.contains(user.get()) || user == second_ || user == division_);
    };
    const auto is_later = [&](const NodePtr& node) { return from_weights.contains(node.get()); };
    for (const NodePtr& node : followed_) {
      if (!weights && formula_.at(node.get()) == softmax) weights = node;
      if (node == weights || std::ranges::any_of(node->operands, is_later))
        from_weights.insert(node.get());
      if (std::ranges::all_of(users_.at(node.get()), is_inside)) continue;
      need(is_later(node));
      is_wanted = true;
    }
    if (!is_wanted) return nullptr;
    // They are about to depend on all that attention reads.
    Nodes inputs(operands_.begin() + 3, operands_.end());
    inputs.push_back(v_.node);
    need(std::ranges::count(topological_order(inputs), weights) == 0);
    return weights;
  }

  NodePtr attention_node(Weighting& weighting) {
    AttentionRules& rules = weighting.rules;
    const Shape space = shape_of(space_);
    operands_[0] = as_array(q_, {space_[0], space_[1], space_[2], merged({inner_})}).node();
    operands_[1] = as_array(k_, {space_[0], key_heads_, {keys_}, merged({inner_})}).node();
    operands_[2] = as_array(v_, {space_[0], key_heads_, {keys_}, merged({values_})}).node();
    // Tiles of very low scores are skipped, but for the rows that have no others.
    if (weighting.high_enough) {
      const Expr high(weighting.high_enough);
      const Expr has_some =
          any(apply_rule(high.node(), every_position(space), std::span(operands_).subspan(3)), -1);
      const Expr lacks_any(
          element({(~has_some).node(), with_units(per_query(), has_some.shape())}));
      const Expr shown = high | (rules.mask ? Expr(rules.mask) & lacks_any : lacks_any);
      rules.mask = shown.node();
    }
    need(std::ranges::all_of(std::array{rules.mask, rules.score, rules.weight}, fits_kernel) &&
         std::max(space[0] * space[1] * space[2], space[3]) < max_kernel_rows);
    return make_node(kind::Attention{std::make_shared<AttentionRules>(rules)}, second_->dtype,
                     {space[0], space[1], space[2], values_.length}, operands_);
  }

  static Frame with_units(Frame frame, const Shape& shape) {
    for (std::size_t axis = 0; axis < frame.size(); ++axis) {
      if (shape[axis] == 1) frame[axis] = {};
    }
    return frame;
  }

  /// With the rows' statistics known, they are the epilogue of a product. That is in float32, so
  /// its scores are the kernel's.
  Expr stored_weights(const NodePtr& attention) const {
    const AttentionRules& rules = *attention->as<kind::Attention>()->rules;
    const Expr q(operands_[0]), k(operands_[1]);
    const Expr grouped = reshape(q, with_matrix(batch_of(k), -1, inner_.length));
    const Expr products =
        reshape(Product{{}, float32, {grouped}, {k.mT()}}.result(), shape_of(space_));
    RuleArguments at = every_position(products.shape());
    at[parameter::score] = products.node();
    const auto applied = [&](const NodePtr& rule, const Expr& otherwise) {
      return rule ? apply_rule(rule, at, std::span(operands_).subspan(3)) : otherwise;
    };
    const auto softmax =
        SoftmaxStatistics::unstacked(expand_dims(stacked_statistics(attention), -1));
    const Expr scores = where(applied(rules.mask, true), applied(rules.score, products), -INFINITY);
    const Expr weights = exp(minimum(softmax.log_weight(scores, rules.scale), 0));
    return broadcast_to(where(softmax.blind(), NAN, weights), products.shape());
  }

  Formulas formulas_;
  std::unordered_map<const Node*, NodePtr> formula_;
  Nodes followed_;  // in topological order
  std::vector<std::pair<Framed, NodePtr>> elements_;
  int repeated_ = 0;
  Nodes operands_ = Nodes(3);  // q, k, v, and what the rules capture
};

}  // namespace

bool may_end_chain(const Node& node) {
  return is_plain_product(node) && (is_half(node.dtype) || node.dtype == float32);
}

std::vector<Chain> chains_into(const NodePtr& second, const Users& users) {
  std::vector<Chain> found;
  if (!may_end_chain(*second)) return found;
  for (const int side : {0, 1}) {
    if (second->shape.end()[side == 1 ? -2 : -1] > max_wide_head_size) continue;
    const Sources sources(second->operands[side]);
    // A rule would call Philox for each score, where a map calls it once for four.
    if (sources.draws) continue;
    for (const NodePtr& first : sources.products) {
      if (first->operands[0]->shape.back() > max_wide_head_size) continue;
      for (const bool down : {false, true}) {
        try {
          Chain chain = ChainReader({first, second, side, down, users}).read();
          // With no softmax to save, a kernel gains nothing if such an array is stored anyway.
          if (chain.attention->as<kind::Attention>()->rules->normalizes() ||
              (sources.products.size() == 1 && !sources.reads_others)) {
            found.push_back(std::move(chain));
          }
        } catch (const NoChain&) {  // NOLINT(bugprone-empty-catch): it stays as it was written
        }
      }
    }
  }
  return found;
}

}  // namespace warpfuse
