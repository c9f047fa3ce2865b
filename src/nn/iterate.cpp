#include "warpfuse/iterate.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "gradient/reverse.hpp"
#include "graph/promotion.hpp"
#include "graph/subgraph.hpp"
#include "graph/transform.hpp"
#include "support.hpp"
#include "warpfuse/random.hpp"

namespace warpfuse {
namespace {

Exprs checked_state(const Exprs& before, Exprs after) {
  if (after.size() != before.size()) {
    fail("iterate: the state has {} arrays, but the step gives {}", before.size(), after.size());
  }
  for (std::size_t i = 0; i < after.size(); ++i) {
    const Expr& x = before[i];
    if (after[i].is_weak()) after[i] = converted(after[i], result_type({x, after[i]}));
    if (after[i].shape() == x.shape() && after[i].dtype() == x.dtype()) continue;
    fail("iterate: the step turns array {} of the state from {}{} into {}{}", i, name(x.dtype()),
         x.shape(), name(after[i].dtype()), after[i].shape());
  }
  return after;
}

/// What was drawn after `mark` is drawn anew for each step.
std::vector<NodePtr> with_fresh_draws(const std::vector<NodePtr>& outputs, const Expr& mark,
                                      const Expr& number) {
  constexpr std::int64_t spread = 0x5851f42d4c957f2d;  // odd, so that no two seeds become one
  const std::int64_t last_outside = mark.node()->as<kind::Draw>()->serial;
  return transform(outputs, topological_order(outputs), [&](const Node& old, const NodePtr& node) {
    const bool is_inside = old.is<kind::Draw>() && old.as<kind::Draw>()->serial > last_outside;
    return is_inside ? (Expr(node) * spread + number).node() : node;
  });
}

}  // namespace

Stepped iterate(const std::function<Stepped(const Exprs&, const Expr&)>& step, const Exprs& state,
                std::int64_t count) {
  if (count < 0) fail("iterate: the count {} is negative", count);
  Stepped result;
  Exprs stand_ins;
  for (const Expr& x : state) stand_ins.push_back(variable(result.state.emplace_back(x.node())));
  const Expr number = variable(zeros({}, int64));
  const Expr mark = random::draw();
  const Stepped traced = step(stand_ins, number);
  const Exprs next = checked_state(stand_ins, traced.state);

  // Empty arrays stay out of the loop.
  std::vector<NodePtr> inputs, outputs;
  std::vector<Expr*> destinations;
  for (std::size_t i = 0; i < state.size(); ++i) {
    if (state[i].size() == 0) continue;
    inputs.push_back(stand_ins[i].node());
    outputs.push_back(next[i].node());
    destinations.push_back(&result.state[i]);
  }
  result.records.reserve(traced.records.size());
  for (const Expr& record : traced.records) {
    Shape shape = record.shape();
    shape.insert(shape.begin(), count);
    if (result.records.emplace_back(zeros(shape, record.node()->dtype)).size() == 0) continue;
    outputs.push_back(record.node());
    destinations.push_back(&result.records.back());
  }
  if (count == 0 || outputs.empty()) return result;

  outputs = with_fresh_draws(outputs, mark, number);
  Expr steps_taken = number;
  if (outputs.size() > inputs.size() ||
      std::ranges::count(topological_order(outputs), number.node()) > 0) {
    outputs.insert(outputs.begin() + std::ssize(inputs), (number + 1).node());
    destinations.insert(destinations.begin() + std::ssize(inputs), &steps_taken);
    inputs.push_back(number.node());
  }
  const auto states = static_cast<int>(inputs.size());
  kind::Loop loop{std::make_shared<Graph>(enclose(outputs, inputs)), count, states};
  if (std::ranges::any_of(topological_order(loop.step->outputs), communicates))
    loop.serial = next_serial();
  for (int i = 0; i < states; ++i) inputs[i] = inputs[i]->operands[0];
  for (int i = 0; const NodePtr& found : opaque_results(loop, inputs))
    *destinations[i++] = Expr(found);
  return result;
}

Exprs iterate(const std::function<Exprs(const Exprs&)>& step, const Exprs& state,
              std::int64_t count) {
  return iterate([&](const Exprs& x, const Expr&) { return Stepped{step(x)}; }, state, count).state;
}

Expr iterate(const std::function<Expr(const Expr&)>& step, const Expr& state, std::int64_t count) {
  return iterate([&](const Exprs& x) { return Exprs{step(x[0])}; }, Exprs{state}, count)[0];
}

}  // namespace warpfuse
