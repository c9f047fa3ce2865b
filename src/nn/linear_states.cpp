#include "nn/linear_states.hpp"

#include "gradient/custom.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"
#include "warpfuse/iterate.hpp"

namespace warpfuse::nn {
namespace {

/// A step of a loop with products costs launches of its own, which so many chunks share.
constexpr std::int64_t most_chunks_in_step = 8;

/// [..., chunks, rows, columns] as [steps, chunks of a step, ..., rows, columns].
Expr in_steps(const Expr& x, std::int64_t steps) {
  const Expr chunks = moveaxis(x, -3, 0);
  Shape shape = chunks.shape();
  shape[0] /= steps;
  shape.insert(shape.begin(), steps);
  return reshape(chunks, shape);
}

/// The first two axes as one.
Expr out_of_steps(const Expr& x) {
  Shape shape(x.shape().begin() + 1, x.shape().end());
  shape[0] *= x.shape()[0];
  return reshape(x, shape);
}

ChunkStates sweep_chunks(const Expr& initial, const Transitions& by,
                         const std::optional<ChunkOwners>& owners, bool reverse) {
  const DType narrow = by.added.dtype();
  const std::int64_t chunks = by.added.shape()[by.added.ndim() - 3];
  // With no product, the whole loop is one kernel.
  const std::int64_t steps = by.mixed ? ceil_div(chunks, most_chunks_in_step) : chunks;
  const std::int64_t each = chunks / steps;
  Exprs streams{in_steps(by.kept, steps), in_steps(by.added, steps)};
  if (by.mixed) streams.push_back(in_steps(*by.mixed, steps));
  Expr start = initial;
  if (owners) {
    // The sequence that starts after each chunk, or -1.
    const Expr& ending = reverse ? owners->first : owners->last;
    const Expr next = maximum(owners->owner + (reverse ? -1 : 1), 0);
    const Expr ends = take(ending, owners->owner, 0, IndexMode::clip) == arange(chunks);
    streams.push_back(reshape(where(ends, next, -1), {steps, each}));
    start = initial(reverse ? -1 : 0, newaxis);
  }

  // A narrow state is carried beside the wide one, so that the product that makes it stores it.
  const bool has_operand = by.mixed && narrow != initial.dtype();
  const auto carried = [&](const Expr& state) {
    return has_operand ? Exprs{state, converted(state, narrow)} : Exprs{state};
  };
  const auto step = [&](Exprs state, const Exprs& x) {
    // A product cannot read a loop's slice where it lies, so one launch copies those of the step.
    std::optional<Expr> mixed;
    if (by.mixed) mixed = steps > 1 ? materialized(x[2]) : x[2];
    Exprs entering(each, 0), leaving(each, 0);
    for (std::int64_t turn = 0; turn < each; ++turn) {
      const std::int64_t i = reverse ? each - 1 - turn : turn;
      entering[i] = converted(state.back(), narrow);
      Expr after = x[0][i] * state[0] + widened(x[1][i]);
      if (mixed) after += widened(matmul((*mixed)[i], state.back()));
      leaving[i] = after;
      if (owners) {
        const Expr next = x.back()[i];
        after = where(next >= 0, take(initial, reshape(next, {1}), 0, IndexMode::clip), after);
      }
      state = carried(after);
    }
    return Stepped{state, owners ? Exprs{stack(entering), stack(leaving)} : Exprs{stack(entering)}};
  };
  Stepped all;
  if (steps > 1) {
    all = scan(step, carried(start), streams, 0, reverse);
    for (Expr& records : all.records) records = out_of_steps(records);
  } else {  // nothing would fuse with a loop
    for (Expr& x : streams) x = x[0];
    all = step(carried(start), streams);
  }
  const Expr entering = moveaxis(all.records[0], 0, -3);
  if (!owners) return {entering, all.state[0]};
  const Expr leaving = squeeze(all.records[1], 1);
  return {entering, take(leaving, reverse ? owners->first : owners->last, 0, IndexMode::clip)};
}

}  // namespace

std::int64_t in_whole_steps(std::int64_t chunks) {
  return round_up(chunks, ceil_div(chunks, most_chunks_in_step));
}

// The loop is linear, so its gradient is the same loop, transposed and backwards. This rule leaves
// the transitions' gradients to one batch of products after it.
ChunkStates carry_states(const Expr& initial, const Transitions& transitions,
                         const std::optional<ChunkOwners>& owners) {
  const ChunkStates states = sweep_chunks(initial, transitions, owners, false);
  Exprs arguments{initial, transitions.kept, transitions.added};
  Exprs residuals{states.entering, transitions.kept};
  if (transitions.mixed) {
    arguments.push_back(*transitions.mixed);
    residuals.push_back(*transitions.mixed);
  }
  if (owners) residuals.insert(residuals.end(), {owners->owner, owners->first, owners->last});
  const auto backward = [&](const Exprs& kept, const Exprs& cotangents) {
    Transitions back{kept[1], cotangents[0]};
    if (transitions.mixed) back.mixed = kept[2].mT();
    const ChunkStates flows = sweep_chunks(cotangents[1], back, owners, true);
    const Expr of_rows = widened(flows.entering) * widened(kept[0]);
    const Axes shared = kept[1].shape()[kept[1].ndim() - 2] == 1 ? Axes{-2, -1} : Axes{-1};
    Exprs gradients{flows.last, sum(of_rows, shared, true), flows.entering};
    if (transitions.mixed) gradients.push_back(matmul(flows.entering, kept[0].mT()));
    return gradients;
  };
  const Exprs values = with_rule({{states.entering, states.last}, residuals}, arguments, backward);
  return {values[0], values[1]};
}

}  // namespace warpfuse::nn
