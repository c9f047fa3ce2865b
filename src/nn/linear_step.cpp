// The next state is multiplied out into terms. They must be `decay S` and `k beta v`, and for the
// delta rule `-k beta Σ(k decay S)`, with the sum along the keys. The records must read the state
// only through `Σ(q next)`. Frames say which axis of the state each axis of an array stands for.
#include "nn/linear_step.hpp"

#include <algorithm>
#include <cmath>

#include "gradient/chain_axes.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse::nn {
namespace {

/// Multiplying out may double the work with each operation.
constexpr int most_visits = 4096;

bool overlap(const Digits& some, const Digits& others) {
  return std::ranges::any_of(some, [&](const AxisDigit& a) {
    return std::ranges::any_of(others, [&](const AxisDigit& b) {
      return a.of == b.of && a.stride < b.end() && b.stride < a.end();
    });
  });
}

Monomial operator*(Monomial a, const Monomial& b) {
  a.coefficient *= b.coefficient;
  a.factors.insert(a.factors.end(), b.factors.begin(), b.factors.end());
  return a;
}

/// Removes the factors that vary along any of these, and gives them.
Monomial take_along(Monomial& product, const Digits& digits) {
  Monomial taken;
  std::erase_if(product.factors, [&](const StepFactor& factor) {
    if (!overlap(listed(factor.array.frame), digits)) return false;
    taken.factors.push_back(factor);
    return true;
  });
  return taken;
}

/// A monomial, times at most one array that depends on the state.
struct StepTerm {
  Monomial product;
  std::optional<Framed> of_state = std::nullopt;
  bool is_rounded = false;
};

/// A sum of one term along the `keys`.
struct StateRead {
  StepTerm term;
  Digits keys;
  Framed result;
};

class StepReader {
 public:
  explicit StepReader(const TracedStep& step)
      : state_{step.states[0], own_frame(step.states[0]->shape)},
        next_(unarranged({step.outputs[0], state_.frame})),
        records_(step.outputs.begin() + std::ssize(step.states), step.outputs.end()) {
    for (const NodePtr& row : step.rows) changing_.insert(row.get());
    changing_.insert(state_.node.get());
    of_state_.insert(state_.node.get());
    for (const NodePtr& node : topological_order(step.outputs)) {
      for (const NodePtr& operand : node->operands) {
        if (changing_.contains(operand.get())) changing_.insert(node.get());
        if (is_of_state(operand)) of_state_.insert(node.get());
      }
    }
  }

  LinearStep read() {
    LinearStep step;
    read_record(step);
    read_update(step);
    find_values(step);
    return step;
  }

 private:
  /// `unarranged` makes slices anew.
  static bool is_in(const NodeSet& nodes, const NodePtr& node) {
    return nodes.contains(node.get()) ||
           (node->is<kind::View, kind::Reshape>() && is_in(nodes, node->operands[0]));
  }
  bool is_of_state(const NodePtr& node) const { return is_in(of_state_, node); }
  void visit() { need(++visits_ <= most_visits); }

  static bool is_usual_product(const Node& node) {
    return node.kind == Kind(kind::Matmul{}) && node.operands.size() == 2 &&
           itemsize(node.operands[0]->dtype) > 1 && itemsize(node.operands[1]->dtype) > 1;
  }
  static bool is_outer_product(const Node& node) {
    return is_usual_product(node) && node.operands[0]->shape.back() == 1;
  }
  static bool contracts(const Node& node) {
    return node.kind == Kind(kind::Reduce{Reduction::sum}) ||
           (is_usual_product(node) && !is_outer_product(node));
  }
  /// Between floats that have 16 bits or more.
  static bool keeps_value(const Node& node) {
    const auto is_fine = [](DType dtype) { return is_float(dtype) && itemsize(dtype) > 1; };
    return is_conversion(node) && is_fine(node.dtype) && is_fine(node.operands[0]->dtype);
  }
  static bool widens(const Node& node) {
    return keeps_value(node) && itemsize(node.dtype) > itemsize(node.operands[0]->dtype);
  }

  /// The terms whose sum is the array. They go no further than `end` and contractions.
  std::vector<StepTerm> terms_of(const Framed& given, const NodePtr& end) {
    visit();
    const Framed array = unarranged(given);
    const Node& node = *array.node;
    if (node.is<kind::Constant>()) return {{{*known_double(Expr(array.node))}}};
    const bool has_state = is_of_state(array.node);
    if (has_state && (array.node == end || contracts(node))) return {{{}, array}};
    const auto operand = [&](int i) { return Framed{node.operands[i], array.frame}; };
    if (changing_.contains(&node) && is_float(node.dtype)) {
      if (is_map(node, Op::multiply)) return product_of(operand(0), operand(1), end);
      if (is_outer_product(node)) {
        Framed column = operand(0), row = operand(1);
        column.frame.back() = row.frame[row.frame.size() - 2] = {};
        return product_of(column, row, end);
      }
      if (is_map(node, Op::negative)) return scaled(terms_of(operand(0), end), {-1});
      if (is_map(node, Op::divide)) return scaled(terms_of(operand(0), end), inverse(operand(1)));
      if (has_state && (is_map(node, Op::add) || is_map(node, Op::subtract))) {
        std::vector<StepTerm> terms = terms_of(operand(0), end);
        const Monomial sign{is_map(node, Op::add) ? 1.0 : -1.0};
        std::ranges::move(scaled(terms_of(operand(1), end), sign), std::back_inserter(terms));
        return terms;
      }
      if (keeps_value(node)) {
        std::vector<StepTerm> terms = terms_of(operand(0), end);
        const bool rounds = is_map(node, Op::cast) || !widens(node);
        for (StepTerm& term : terms) term.is_rounded |= rounds;
        if (has_state || !rounds || terms[0].product.factors.size() > 1) return terms;
      }
    }
    need(!has_state);
    return {{{1, {{array}}}}};
  }

  Monomial inverse(const Framed& divisor) const {
    need(!is_of_state(divisor.node));
    const Framed array = unarranged(divisor);
    if (const auto number = known_double(Expr(array.node))) return {1 / *number};
    return {1, {{array, true}}};
  }

  static std::vector<StepTerm> scaled(std::vector<StepTerm> terms, const Monomial& by) {
    for (StepTerm& term : terms) term.product = term.product * by;
    return terms;
  }

  std::vector<StepTerm> product_of(Framed a, Framed b, const NodePtr& end) {
    if (is_of_state(b.node)) std::swap(a, b);
    need(!is_of_state(b.node));
    const StepTerm other = terms_of(b, end)[0];  // only a sum with the state is multiplied out
    std::vector<StepTerm> terms = scaled(terms_of(a, end), other.product);
    for (StepTerm& term : terms) term.is_rounded |= other.is_rounded;
    return terms;
  }

  /// Of a multiple of `source`. An axis along which that repeats is one of several queries.
  Frame frame_from(const Framed& source, const NodePtr& node) {
    visit();
    if (node == source.node) return source.frame;
    need(node->is<kind::Map, kind::View, kind::Reshape>());
    const auto operand =
        std::ranges::find_if(node->operands, [&](const NodePtr& x) { return is_of_state(x); });
    const Frame frame = frame_from(source, *operand);
    return node->is<kind::Map>() ? frame : with_queries(needed(frame_after(*node, frame)));
  }

  static Frame with_queries(Frame frame) {
    for (Digits& axis : frame) {
      for (AxisDigit& digit : axis) {
        if (digit.of != AxisDigit::repeats) continue;
        need(!has_digit_of(frame, query_axis));
        digit.of = query_axis;
      }
    }
    return frame;
  }

  StateRead read_of(const NodePtr& sum, const Framed& source) {
    const int side = is_of_state(sum->operands[0]) ? 0 : 1;
    const Framed own{sum->operands[side], frame_from(source, sum->operands[side])};
    StateRead read{.result = {sum, own.frame}};
    std::vector<StepTerm> terms;
    if (sum->is<kind::Reduce>()) {
      for (std::size_t axis = 0; axis < sum->shape.size(); ++axis) {
        if (sum->shape[axis] > 1) continue;
        std::ranges::copy(std::exchange(read.result.frame[axis], {}),
                          std::back_inserter(read.keys));
      }
      terms = terms_of(own, source.node);
    } else {
      const std::size_t last = own.frame.size() - 1, inner = last - side, outer = last - 1 + side;
      read.keys = own.frame[inner];
      read.result.frame[inner] = merged({{.length = sum->shape[inner]}});
      read.result.frame = with_queries(read.result.frame);
      Framed other{sum->operands[1 - side], read.result.frame};
      other.frame[outer] = read.keys;
      terms = product_of(own, other, source.node);
    }
    need(terms.size() == 1 && !has_digit_of({read.keys}, query_axis));
    read.term = terms[0];
    read.keys = merged(read.keys);
    need(is_whole(read.term, source));
    return read;
  }

  static bool is_whole(const StepTerm& term, const Framed& array) {
    return term.of_state && term.of_state->node == array.node &&
           term.of_state->frame == array.frame;
  }

  void read_record(LinearStep& step) {
    const auto is_end = [&](const Node& node) {
      return &node == next_.node.get() || !of_state_.contains(&node);
    };
    const Nodes order = topological_order(records_, is_end);
    const auto sum = std::ranges::find_if(
        order, [&](const NodePtr& node) { return !is_end(*node) && contracts(*node); });
    need(sum != order.end());
    const StateRead read = read_of(*sum, next_);
    step.q = read.term.product;
    step.keys = read.keys;
    step.result = read.result;
    for (const AxisDigit& digit : listed(read.result.frame)) {
      if (digit.of == query_axis) step.queries.push_back(digit);
    }
    while (extend_result(step, order)) {
    }

    // A scale costs nothing there, and a copy of the queries here.
    std::erase_if(step.q.factors, [&](const StepFactor& factor) {
      if (!is_scalar(factor.array.node)) return false;
      step.scale.factors.push_back(factor);
      return true;
    });
    step.scale.coefficient *= std::exchange(step.q.coefficient, 1);
  }

  bool is_scalar(const NodePtr& node) const { return node->size() == 1 && !is_in(changing_, node); }

  /// Takes in the result's only user, if that scales, arranges or rounds it.
  bool extend_result(LinearStep& step, const Nodes& order) {
    auto& [node, frame] = step.result;
    Nodes users;
    for (const NodePtr& x : order)
      users.insert(users.end(), std::ranges::count(x->operands, node), x);
    if (users.size() != 1 || std::ranges::count(records_, node) > 0) return false;
    const Node& user = *users[0];
    if (user.is<kind::View, kind::Reshape>()) {
      const auto after = frame_after(user, frame);
      if (!after || user.size() != node->size()) return false;
      frame = *after;
    } else if (is_map(user, Op::multiply) ||
               (is_map(user, Op::divide) && user.operands[0] == node)) {
      const Framed by = unarranged({user.operands[user.operands[0] == node ? 1 : 0], frame});
      if (!is_scalar(by.node)) return false;
      step.scale =
          step.scale * (is_map(user, Op::divide) ? inverse(by) : terms_of(by, {})[0].product);
    } else if (!keeps_value(user)) {
      return false;
    }
    node = users[0];
    return true;
  }

  void read_update(LinearStep& step) {
    std::optional<StepTerm> kept, added, erased;
    for (StepTerm& term : terms_of(next_, state_.node)) {
      auto& role = !term.of_state ? added : term.of_state->node == state_.node ? kept : erased;
      need(!role && std::isnormal(term.product.coefficient));
      role = std::move(term);
    }
    // Rounding that is repeated in every step changes what the loop remembers.
    need(kept && added && is_whole(*kept, state_) && !kept->is_rounded);
    step.decay = kept->product;
    step.v = added->product;
    step.k = take_along(step.v, step.keys);
    if (!erased) return;

    const StateRead read = read_of(erased->of_state->node, state_);
    need(read.keys == step.keys && read.result.frame == erased->of_state->frame);
    Monomial beta = erased->product, inside = read.term.product;
    Monomial outer_keys = take_along(beta, step.keys), inner_keys = take_along(inside, step.keys);
    Monomial decay = step.decay;
    need(divide(outer_keys, step.k) && outer_keys.factors.empty());
    need(divide(inner_keys, step.k * take_along(decay, step.keys)) && inner_keys.factors.empty());
    beta = beta * inside * Monomial{-1};
    need(divide(beta, decay));
    // What is left is beta c², and `v` has beta c, where c is a factor of the keys such as their
    // norm.
    Monomial of_keys;
    for (const StepFactor& factor : beta.factors) {
      if (!divide(step.v, {1, {factor}})) of_keys.factors.push_back(factor);
    }
    need(divide(beta, of_keys * of_keys) && std::isnormal(beta.coefficient));
    step.v.coefficient /= beta.coefficient;
    step.k = step.k * of_keys;
    step.beta = beta;
  }

  /// False unless `product` has all the divisor's factors.
  bool divide(Monomial& product, const Monomial& divisor) {
    product.coefficient /= divisor.coefficient;
    for (const StepFactor& factor : divisor.factors) {
      const auto found = std::ranges::find_if(product.factors, [&](const StepFactor& own) {
        return own.divides == factor.divides && are_equal(own.array, factor.array);
      });
      if (found == product.factors.end()) return false;
      product.factors.erase(found);
    }
    return true;
  }

  /// A step may spell one value twice, with its new axes in other places.
  bool are_equal(Framed a, Framed b) {
    visit();
    for (Framed* x : {&a, &b}) {
      for (*x = unarranged(*x); widens(*x->node);)
        *x = unarranged({x->node->operands[0], x->frame});
    }
    if (a.node == b.node) return a.frame == b.frame;
    const Node &x = *a.node, &y = *b.node;
    if (x.kind != y.kind || x.dtype != y.dtype || x.operands.size() != y.operands.size() ||
        is_map(x, Op::alias)) {
      return false;
    }
    const bool is_map = x.is<kind::Map>();
    return (is_map || a.frame == b.frame) &&
           std::ranges::equal(x.operands, y.operands, [&](const NodePtr& u, const NodePtr& w) {
             return is_map ? are_equal({u, a.frame}, {w, b.frame})
                           : u->shape == w->shape &&
                                 are_equal({u, own_frame(u->shape)}, {w, own_frame(w->shape)});
           });
  }

  /// The values lie along the last axis that only `v` has.
  void find_values(LinearStep& step) const {
    const Monomial others = step.q * step.k * step.decay * step.beta.value_or(Monomial{});
    Digits cuts = step.keys;
    for (const StepFactor& factor : others.factors)
      std::ranges::copy(listed(factor.array.frame), std::back_inserter(cuts));
    step.heads = needed(split_like(listed(state_.frame), cuts));
    std::erase_if(step.heads, [&](const AxisDigit& digit) { return overlap({digit}, step.keys); });
    const auto values =
        std::ranges::find_if(step.heads.rbegin(), step.heads.rend(),
                             [&](const AxisDigit& x) { return !others.spans({x}); });
    need(values != step.heads.rend());
    step.values = {*values};
    step.heads.erase(std::prev(values.base()));
  }

  Framed state_, next_;
  Nodes records_;
  NodeSet changing_, of_state_;
  int visits_ = 0;
};

}  // namespace

bool Monomial::spans(const Digits& digits) const {
  return std::ranges::any_of(factors, [&](const StepFactor& factor) {
    return overlap(listed(factor.array.frame), digits);
  });
}

std::optional<LinearStep> linear_step(const TracedStep& step) {
  try {
    return StepReader(step).read();
  } catch (const NoChain&) {
    return std::nullopt;
  }
}

}  // namespace warpfuse::nn
