#include "warpfuse/iterate.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <unordered_map>

#include "gradient/reverse.hpp"
#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/loops.hpp"
#include "math/promotion.hpp"
#include "nn/linear_loops.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// One array of the state. A plain float is traced before the type that carries it is known, so its
/// stand-in is made from `wide`, a float64 that the step reads wherever the value meets that type.
struct State {
  Expr initial;
  NodePtr wide = nullptr;
  Expr stand_in = initial;
  Expr after = initial;                     // as the step gave it
  NodePtr input = nullptr, next = nullptr;  // those two, in the type that the loop carries

  explicit State(const Expr& x) : initial(x) {
    const bool is_open = x.dtype() == float32 && is_plain(*x.node());
    input = warpfuse::stand_in(x.shape(), is_open ? float64 : x.dtype());
    if (is_open) wide = input;
    // The step may sum into an array, which must not become narrow.
    stand_in =
        is_open ? plain_float(wide, x.is_weak() ? Typing::yields : Typing::widens) : Expr(input);
  }

  bool keeps_its_type() const {
    if (after.dtype() == initial.dtype()) return true;
    if (after.is_weak() || (after.dtype() == float32 && typing_of(after) == Typing::yields)) {
      return result_type({stand_in, after}) == initial.dtype();
    }
    return wide && (initial.is_weak() ? is_float(after.dtype()) : after.dtype() == float64);
  }

  bool stays_plain() const { return wide && after.dtype() == float32 && is_plain(*after.node()); }

  /// The state that the caller gets, from the one that was carried.
  Expr finished(const NodePtr& last, bool beside_float64) const {
    if (!wide || last->dtype != float64 || after.dtype() == float64) return Expr(last);
    if (!stays_plain() && !after.is_weak()) return converted(Expr(last), float32);
    if (beside_float64 && typing_of(initial) == Typing::yields) return Expr(last);
    return plain_float(last, typing_of(initial));
  }
};

/// A plain state that the step makes a float64 is one in every step. So is what follows from it.
void spread_float64(std::vector<State>& states, Exprs& records) {
  NodeSet sources;
  const auto follow = [&](Expr& x) {
    if (!is_plain(*x.node())) return;
    const auto read = topological_order({x.node()}, std::not_fn(is_plain));
    if (std::ranges::any_of(read, [&](const NodePtr& y) { return sources.contains(y.get()); }))
      x = Expr(in_float64(x.node()));
  };
  for (bool changed = true; std::exchange(changed, false);) {
    for (State& x : states) {
      if (x.wide || !is_float(x.after.dtype())) follow(x.after);
      const Node* stand_in = x.stand_in.node().get();
      if (!x.wide || x.after.dtype() != float64 || sources.contains(stand_in)) continue;
      sources.insert(stand_in);
      changed = true;
    }
  }
  std::ranges::for_each(records, follow);
}

/// Plain numbers are carried in float64. So are plain arrays that become a float64, or that stay
/// plain and meet one, in the step or beside them in the state.
void choose_types(std::vector<State>& states, const Nodes& records, bool beside_float64) {
  NodeSet stand_ins;
  for (State& x : states) {
    stand_ins.insert(x.stand_in.node().get());
    const bool ends_wide =
        beside_float64 && x.stays_plain() && typing_of(x.initial) == Typing::yields;
    const bool is_wide = x.wide && (x.initial.is_weak() || x.after.dtype() == float64 || ends_wide);
    x.next = converted(x.after, is_wide ? float64 : x.initial.dtype()).node();
  }
  // One that is made wide may read others wide in turn.
  for (bool changed = true; std::exchange(changed, false);) {
    Nodes roots = records;
    for (const State& x : states) roots.push_back(x.next);
    const Nodes read =
        topological_order(roots, [&](const Node& node) { return stand_ins.contains(&node); });
    for (State& x : states) {
      if (!x.wide || !is_plain(*x.next) || std::ranges::count(read, x.wide) == 0) continue;
      x.next = in_float64(x.next);
      changed = true;
    }
  }
}

/// The outputs, with float32 inputs for the plain states that are carried so.
Nodes with_narrow_inputs(const Nodes& outputs, std::vector<State>& states) {
  std::unordered_map<const Node*, NodePtr> replacements;
  for (State& x : states) {
    if (!x.wide || x.next->dtype == float64) continue;
    x.input = stand_in(x.initial.shape(), float32);
    replacements[x.stand_in.node().get()] = x.input;
    replacements[x.wide.get()] = converted(Expr(x.input), float64).node();
  }
  if (replacements.empty()) return outputs;
  return transform(outputs, topological_order(outputs), [&](const Node& old, const NodePtr& node) {
    const auto found = replacements.find(&old);
    return found == replacements.end() ? node : found->second;
  });
}

using NumberedStep = std::function<Stepped(const Exprs&, const Expr&)>;

/// What the step makes of these states and this number, in place of its own.
NodePtr evaluated_at(const NodePtr& value, const TracedStep& step, Nodes states, NodePtr number) {
  Nodes inputs = step.states;
  inputs.push_back(step.number);
  const Graph graph = enclose({value}, inputs);
  states.push_back(std::move(number));
  std::ranges::copy(states, inputs.begin());
  return applied(graph, inputs)[0];
}

/// If it `stops`, the step's one record is the condition for taking that step.
Stepped looped(std::string_view operation, const NumberedStep& step, const Exprs& state,
               Turns turns, bool stops = false) {
  std::vector<State> states(state.begin(), state.end());
  Exprs stand_ins;
  for (const State& x : states) stand_ins.push_back(x.stand_in);
  TracedStep whole;
  const Expr number(whole.number);
  Stepped traced = [&] {
    Exprs numbers = random::step_numbers();
    numbers.push_back(number);
    const ScopedValue in_step(random::step_numbers(), numbers);
    return step(stand_ins, number);
  }();
  if (traced.state.size() != state.size()) {
    fail("{}: the state has {} arrays, but the step gives {}", operation, state.size(),
         traced.state.size());
  }

  bool beside_float64 = false;
  Typing most = Typing::yields;  // fixed, if a stand-in was wrongly taken to stay plain
  for (std::size_t i = 0; i < states.size(); ++i) {
    State& x = states[i];
    x.after = traced.state[i];
    if (x.after.shape() != x.initial.shape() || !x.keeps_its_type()) {
      fail("{}: the step turns array {} of the state from {}{} into {}{}", operation, i,
           name(x.initial.dtype()), x.initial.shape(), name(x.after.dtype()), x.after.shape());
    }
    beside_float64 |= x.initial.dtype() == float64 || x.after.dtype() == float64;
    if (x.wide && !x.stays_plain()) most = Typing::fixed;
  }
  spread_float64(states, traced.records);
  Nodes records;
  for (const Expr& x : traced.records) {
    const bool is_wide = beside_float64 && x.dtype() == float32 && typing_of(x) == Typing::yields;
    records.push_back((is_wide ? converted(x, float64) : x).node());
  }
  choose_types(states, records, beside_float64);

  Nodes outputs;
  outputs.reserve(states.size() + records.size());
  for (const State& x : states) outputs.push_back(x.next);
  outputs.insert(outputs.end(), records.begin(), records.end());
  whole.outputs = with_narrow_inputs(outputs, states);
  Nodes initials;
  for (const State& x : states) {
    whole.states.push_back(x.input);
    initials.push_back(converted(x.initial, x.next->dtype).node());
  }
  if (stops) {
    const NodePtr condition = whole.outputs.back();
    whole.outputs.pop_back();
    records.clear();
    whole.goes_on = evaluated_at(condition, whole, whole.outputs, (number + 1).node());
    const Expr starts(evaluated_at(condition, whole, initials, constant(std::int64_t{0}, int64)));
    turns.limit = (converted(starts, int64) * turns.count).node();
  }
  Nodes results = whole.run(initials, {}, turns);
  if (auto attended = nn::as_linear_attention(results)) results = std::move(*attended);

  Stepped result;
  auto found = results.begin();
  for (const State& x : states) {
    const Typing typing = x.stays_plain() ? std::min(typing_of(x.initial), most) : Typing::fixed;
    const NodePtr last = turns.count > 0 ? with_typing(*found, typing) : *found;
    result.state.push_back(x.finished(last, beside_float64));
    ++found;
  }
  for (const NodePtr& record : records) {
    result.records.emplace_back(with_typing(*found++, std::min(record->typing, most)));
  }
  return result;
}

}  // namespace

Stepped iterate(const NumberedStep& step, const Exprs& state, std::int64_t count) {
  if (count < 0) fail("iterate: the count {} is negative", count);
  return looped("iterate", step, state, {count});
}

Exprs iterate(const std::function<Exprs(const Exprs&)>& step, const Exprs& state,
              std::int64_t count) {
  return iterate([&](const Exprs& x, const Expr&) { return Stepped{step(x)}; }, state, count).state;
}

Expr iterate(const std::function<Expr(const Expr&)>& step, const Expr& state, std::int64_t count) {
  return iterate([&](const Exprs& x) { return Exprs{step(x[0])}; }, Exprs{state}, count)[0];
}

Exprs while_loop(const std::function<Expr(const Exprs&)>& condition,
                 const std::function<Exprs(const Exprs&)>& step, const Exprs& state,
                 std::optional<std::int64_t> max_count) {
  if (max_count && *max_count < 0) fail("while_loop: max_count {} is negative", *max_count);
  const auto both = [&](const Exprs& x, const Expr&) {
    const Expr holds = condition(x);
    if (holds.dtype() != bool_ || holds.ndim() != 0) {
      fail("while_loop: the condition must give a bool with no axes, not {}{}", name(holds.dtype()),
           holds.shape());
    }
    return Stepped{step(x), {holds}};
  };
  return looped("while_loop", both, state, {max_count.value_or(kind::Loop::unbounded)}, true).state;
}

Expr while_loop(const std::function<Expr(const Expr&)>& condition,
                const std::function<Expr(const Expr&)>& step, const Expr& state,
                std::optional<std::int64_t> max_count) {
  return while_loop([&](const Exprs& x) { return condition(x[0]); },
                    [&](const Exprs& x) { return Exprs{step(x[0])}; }, Exprs{state}, max_count)[0];
}

Stepped scan(const std::function<Stepped(const Exprs&, const Exprs&)>& step, const Exprs& state,
             const Exprs& xs, int axis, bool reverse) {
  if (xs.empty()) fail("scan: xs has no array, so there is no count; use iterate");
  Exprs streams;
  for (const Expr& x : xs) {
    streams.push_back(moveaxis(x, checked_axis("scan", axis, x.ndim()), 0));
    if (streams.back().shape()[0] == streams[0].shape()[0]) continue;
    fail("scan: the arrays {} and {} of xs differ along axis {}", xs[0].shape(), x.shape(), axis);
  }
  const std::int64_t count = streams[0].shape()[0];
  const auto with_rows = [&](const Exprs& before, const Expr& number) {
    Exprs rows;
    for (const Expr& x : streams) {
      rows.push_back(count > 0 ? x[number]
                               : zeros({x.shape().begin() + 1, x.shape().end()}, x.dtype()));
    }
    return step(before, rows);
  };
  Stepped result = looped("scan", with_rows, state, {count, reverse});
  for (Expr& ys : result.records) {
    if (axis >= ys.ndim() || axis < -ys.ndim()) {
      fail("scan: the step's y has {} axes, so it cannot be stacked along axis {}", ys.ndim() - 1,
           axis);
    }
    ys = moveaxis(ys, 0, axis);
  }
  return result;
}

}  // namespace warpfuse
