// The gradient of a loop is a loop that takes the same steps in the other order. It carries the
// states' cotangents, and the sums for the operands that every step reads. The cotangent of a
// stream is a record. A loop that stops early goes back over only the steps that it took.
#include "math/loops.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "gradient/chain_fusion.hpp"
#include "gradient/derivatives.hpp"
#include "gradient/gates.hpp"
#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// So few bytes of states are all kept, which spares making them again.
constexpr double few_bytes = 1 << 20;
/// Up to so many steps, checkpoints and a segment would hold a good part of that.
constexpr std::int64_t few_steps = 32;
/// A segment that is written out as one step has so many steps and nodes, for registers to hold.
constexpr std::int64_t min_unrolled = 4, max_unrolled = 16, max_unrolled_nodes = 400;
/// And it loads so many bytes for each element of the state.
constexpr double max_unrolled_bytes = 96;
/// With fewer elements in a state, the chain of steps takes longer than their bytes do.
constexpr std::int64_t many_elements = 8192;

Nodes operator+(Nodes a, const Nodes& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

/// Removes the first `count`, and gives them.
Nodes take(Nodes& nodes, std::size_t count) {
  const auto end = nodes.begin() + static_cast<std::ptrdiff_t>(count);
  Nodes first(nodes.begin(), end);
  nodes.erase(nodes.begin(), end);
  return first;
}

double bytes_of(const Nodes& arrays) {
  double total = 0;
  for (const NodePtr& x : arrays) total += static_cast<double>(x->size()) * itemsize(x->dtype);
  return total;
}

/// Near the root of the count, and a divisor of it if one is.
std::int64_t segment_length(std::int64_t count) {
  const auto root = static_cast<std::int64_t>(std::sqrt(count));
  for (std::int64_t length = root; 3 * length >= 2 * root; --length) {
    if (count % length == 0) return length;
  }
  return root;
}

Turns reversed(const Turns& turns) { return {turns.count, !turns.reverse, turns.limit}; }

/// The records of all segments, and those of the steps after them.
NodePtr joined(const NodePtr& of_segments, const NodePtr& of_rest, bool reverse) {
  Shape shape = of_rest->shape;
  shape[0] = of_segments->shape[0] * of_segments->shape[1];
  Nodes parts{reshape(of_segments, shape), of_rest};
  if (reverse) std::ranges::reverse(parts);
  return join(parts, 0);
}

/// Those nodes of a step that change from one turn to the next.
Nodes changing_nodes(const Nodes& outputs, const Nodes& stand_ins) {
  NodeSet changing;
  for (const NodePtr& x : stand_ins) changing.insert(x.get());
  Nodes found;
  for (const NodePtr& node : topological_order(outputs)) {
    const auto changes = [&](const NodePtr& x) { return changing.contains(x.get()); };
    if (std::ranges::none_of(node->operands, changes)) continue;
    changing.insert(node.get());
    found.push_back(node);
  }
  return found;
}

/// What `step.run` gives, as array math with no loop.
Nodes unrolled(const TracedStep& step, Nodes states, const Nodes& streams, const Turns& turns) {
  Nodes inputs = step.states + step.rows;
  const Graph graph = enclose(step.outputs, inputs);
  std::vector<Nodes> records(step.outputs.size() - states.size(), Nodes(turns.count));
  for (std::int64_t turn = 0; turn < turns.count; ++turn) {
    const std::int64_t number = turns.reverse ? turns.count - 1 - turn : turn;
    auto next = std::ranges::copy(states, inputs.begin()).out;
    for (const NodePtr& stream : streams) *next++ = Expr(stream)[number].node();
    Nodes made = applied(graph, inputs);
    states = take(made, states.size());
    for (std::size_t i = 0; i < made.size(); ++i)
      records[i][number] = expand_dims(Expr(made[i]), 0).node();
  }
  for (const Nodes& rows : records) states.push_back(join(rows, 0));
  return states;
}

Nodes looped(const TracedStep& step, Nodes states, const Nodes& streams, const Turns& turns) {
  return step.run(states, streams, turns);
}
using Runner = decltype(&looped);

class LoopGradient {
 public:
  LoopGradient(const NodePtr& loop, const ResultCotangents& cotangents,
               const std::vector<bool>& wanted, LoopTwins* twins = nullptr)
      : loop_(loop),
        twins_(twins),
        how_(*loop->as<kind::Loop>()),
        turns_(turns_of(loop)),
        operands_(loop->operands) {
    variables_ = make_variables(operands_, wanted);
    open_ = opened(*loop, operands_, wanted);
    streams_ = open_.streams;
    NodeSet ends;
    for (const NodePtr& operand : operands_) ends.insert(operand.get());
    is_operand_ = [ends](const Node& node) { return ends.contains(&node); };
    order_ = topological_order(open_.step.outputs + open_.streams, is_operand_);
    find_active();
    trace_backward(cotangents);
    find_forward();
  }

  /// `results` are those of the loop that have a cotangent.
  std::vector<Gradient> gradients(const std::map<int, NodePtr>& results) const {
    const auto recorded = recorded_states(results);
    const std::int64_t length = unrolled_length(recorded);
    const Nodes made = length > 0 ? back_by_segments(length, unrolled)
                       : keeps_all(recorded)
                           ? back_over(initials_, streams_, carried_, turns_, looped, recorded)
                           : back_by_segments(segment_length(how_.count), looped);
    return warpfuse::gradients(Exprs(targets_.begin(), targets_.end()),
                               Exprs(made.begin() + flags_, made.end()), variables_);
  }

 private:
  /// A state is active if its first value is, or if any later one may be.
  void find_active() {
    const TracedStep& step = open_.step;
    active_ = active_nodes(order_, set_of(variables_));
    for (std::size_t i = 0; i < step.rows.size(); ++i) {
      if (is_active(open_.streams[i])) active_.insert(step.rows[i].get());
    }
    for (std::size_t known = 0; std::exchange(known, active_.size()) != active_.size();) {
      active_ = active_nodes(order_, active_);
      for (int i = 0; i < how_.states; ++i) {
        const bool may_be = is_active(operands_[i]) || is_active(step.outputs[i]);
        if (may_be && is_float(step.states[i]->dtype)) active_.insert(step.states[i].get());
      }
    }
  }
  bool is_active(const NodePtr& node) const { return active_.contains(node.get()); }

  /// The states that have a cotangent a step earlier, if these have one.
  std::set<int> sources_of(const std::set<int>& states, const ResultCotangents& cotangents) const {
    Nodes outputs;
    for (int i = 0; i < std::ssize(open_.step.outputs); ++i) {
      if (i < how_.states ? states.contains(i) : cotangents.contains(i))
        outputs.push_back(open_.step.outputs[i]);
    }
    const Conditions reached = flow_conditions(outputs, Nodes(outputs.size()), order_);
    std::set<int> sources;
    for (int i = 0; const NodePtr& state : open_.step.states) {
      if (reached.contains(state.get()) && is_active(state)) sources.insert(i);
      ++i;
    }
    return sources;
  }

  /// The states that have a cotangent in some step, and those that have one in all.
  std::pair<std::set<int>, std::set<int>> reached_states(const ResultCotangents& cotangents) const {
    std::set<int> ever;
    for (const int i : cotangents | std::views::keys) {
      if (i < how_.states && is_active(open_.step.states[i])) ever.insert(i);
    }
    std::set<int> always = ever;
    for (int round = 0; round < how_.states; ++round) {
      const std::set<int> sources = sources_of(always, cotangents);
      const std::size_t known = ever.size();
      ever.merge(sources_of(ever, cotangents));
      const auto lost = std::erase_if(always, [&](int i) { return !sources.contains(i); });
      if (lost == 0 && ever.size() == known) break;
    }
    return {ever, always};
  }

  /// `outputs` begin with the next values of `states`. For each of those that does not `always`
  /// have a cotangent, the backward loop carries a flag that says whether it does. Gives those, for
  /// the sweep.
  Nodes carry_flags(const Nodes& outputs, const Exprs& variables, const std::set<int>& states,
                    const std::set<int>& always, const ResultCotangents& cotangents) {
    Nodes flags;
    for (const int i : states) flags.push_back(always.contains(i) ? nullptr : stand_in({}, bool_));
    flags.resize(outputs.size());
    const Nodes order = topological_order(outputs, is_operand_);
    const Conditions conditions = flow_conditions(outputs, flags, order);
    if (!meets_slopes(order, conditions, active_nodes(order, set_of(variables)))) return {};
    for (auto flag = flags.begin(); const int i : states) {
      if (const NodePtr& own = *flag++) {
        const auto next = conditions.find(open_.step.states[i].get());
        const bool is_reached = next != conditions.end();
        backward_.states.insert(backward_.states.begin() + flags_, own);
        backward_.outputs.push_back(
            is_reached && next->second ? next->second : constant(std::int64_t{is_reached}, bool_));
        carried_.insert(carried_.begin() + flags_++,
                        constant(std::int64_t{cotangents.contains(i)}, bool_));
      }
    }
    return flags;
  }

  void trace_backward(const ResultCotangents& cotangents) {
    const TracedStep& step = open_.step;
    // In 32 bits at least, as any long sum is.
    const auto carry = [&](const NodePtr& target, const Gradient& first) {
      const DType dtype = compute_type(target->dtype);
      targets_.push_back(target);
      carried_.push_back(converted(first.value_or(zeros(target->shape, dtype)), dtype).node());
      return Expr(backward_.states.emplace_back(stand_in(target->shape, dtype)));
    };
    const auto [reached, always] = reached_states(cotangents);
    Nodes outputs;
    Exprs seeds, variables;
    for (const int i : reached) {
      outputs.push_back(step.outputs[i]);
      seeds.push_back(carry(operands_[i], cotangents.contains(i) ? cotangents.at(i) : Gradient()));
      variables.emplace_back(step.states[i]);
    }
    const std::size_t states = variables.size();
    backward_.rows = step.rows;
    for (const auto& [result, cotangent] : cotangents) {
      if (result < how_.states) continue;
      outputs.push_back(step.outputs[result]);
      streams_.push_back(cotangent.node());
      seeds.emplace_back(backward_.rows.emplace_back(row_stand_in(cotangent.node())));
    }

    Nodes sources;  // of the other variables, outside the loop
    for (const NodePtr& operand : std::span(operands_).subspan(how_.states)) {
      if (is_active(operand)) variables.emplace_back(sources.emplace_back(operand));
    }
    const std::size_t first_row = variables.size();
    for (std::size_t i = 0; i < step.rows.size(); ++i) {
      if (!is_active(step.rows[i])) continue;
      variables.emplace_back(step.rows[i]);
      sources.push_back(open_.streams[i]);
    }

    outputs = with_active_chains_fused(outputs, set_of(variables));
    const Nodes flags = carry_flags(outputs, variables, reached, always, cotangents);
    const std::vector<Gradient> flows =
        warpfuse::gradients(Exprs(outputs.begin(), outputs.end()), seeds, variables, {flags});
    for (std::size_t i = 0; i < flows.size(); ++i) {
      if (i >= states && !flows[i]) continue;
      Expr flow = flows[i].value_or(zeros_like(variables[i]));
      if (i < first_row) flow = widened(flow);
      if (i >= first_row) {
        targets_.push_back(sources[i - states]);
      } else if (i >= states) {
        flow = carry(sources[i - states], {}) + flow;
      }
      backward_.outputs.push_back(flow.node());
    }
  }

  /// The part of the step that makes the states which the backward one reads.
  void find_forward() {
    const Nodes read = topological_order(backward_.outputs, is_operand_);
    const TracedStep& step = open_.step;
    const auto is_among = [](const Nodes& nodes, const NodePtr& node) {
      return std::ranges::find(nodes, node) != nodes.end();
    };
    for (int i = 0; i < how_.states; ++i) {
      if (is_among(read, step.states[i])) kept_.push_back(i);
    }
    forward_.rows = backward_.rows;
    for (Nodes needed = read;; needed = topological_order(forward_.outputs, is_operand_)) {
      const std::size_t known = initials_.size();
      for (int i = 0; i < how_.states; ++i) {
        if (!is_among(needed, step.states[i]) || is_among(forward_.states, step.states[i]))
          continue;
        initials_.push_back(operands_[i]);
        forward_.states.push_back(step.states[i]);
        forward_.outputs.push_back(step.outputs[i]);
      }
      if (initials_.size() == known) return;
    }
  }

  /// For each kept state that is a record too, its value before each step.
  std::map<int, NodePtr> recorded_states(const std::map<int, NodePtr>& results) const {
    std::map<int, NodePtr> stacks;
    if (how_.stops) return stacks;
    for (const int state : kept_) {
      for (const auto& [record, stack] : results) {
        if (record < how_.states || how_.step->outputs[record] != how_.step->outputs[state])
          continue;
        Nodes parts{expand_dims(Expr(operands_[state]), 0).node(),
                    slice(stack, 0, how_.reverse ? 1 : 0, how_.count - 1)};
        if (how_.reverse) std::ranges::reverse(parts);
        stacks[state] = join(parts, 0);
      }
    }
    return stacks;
  }

  /// A short elementwise step costs less to take again than its states do to store and load. Gives
  /// the length of segments that one step can make again in registers, or else zero.
  std::int64_t unrolled_length(const std::map<int, NodePtr>& recorded) const {
    if (how_.stops || how_.serial >= 0 || how_.count <= few_steps ||
        recorded.size() == kept_.size())
      return 0;
    const Nodes states = forward_.states + backward_.states;
    // Only the end of a step rounds a narrow state.
    const auto is_fit = [&](const NodePtr& x) {
      return !is_narrow_float(x->dtype) && x->shape == states[0]->shape;
    };
    if (!std::ranges::all_of(states, is_fit) || states[0]->size() < many_elements ||
        bytes_of(initials_) * static_cast<double>(how_.count) <= few_bytes) {
      return 0;
    }
    const Nodes outputs = forward_.outputs + backward_.outputs;
    const Nodes work = changing_nodes(outputs, states + backward_.rows);
    if (!std::ranges::all_of(work, &Node::is<kind::Map, kind::View, kind::Reshape>) ||
        !std::ranges::all_of(changing_nodes(outputs, states), &Node::is<kind::Map>)) {
      return 0;
    }
    const double loaded = bytes_of(rows_read()) / static_cast<double>(states[0]->size());
    for (std::int64_t length = max_unrolled; length >= min_unrolled; --length) {
      if (how_.count % length == 0 && length * std::ssize(work) <= max_unrolled_nodes &&
          static_cast<double>(length) * loaded <= max_unrolled_bytes) {
        return length;
      }
    }
    return 0;
  }

  /// The rows that the two steps read.
  Nodes rows_read() const {
    const Nodes read = topological_order(forward_.outputs + backward_.outputs, is_operand_);
    Nodes rows = backward_.rows;
    std::erase_if(rows, [&](const NodePtr& row) { return std::ranges::count(read, row) == 0; });
    return rows;
  }

  /// Ranks must all choose alike, whatever the sizes of their arrays.
  bool keeps_all(const std::map<int, NodePtr>& recorded) const {
    if (how_.count <= few_steps || kept_.empty()) return true;
    if (how_.serial >= 0) return false;
    Nodes states;
    for (const int state : kept_) {
      if (!recorded.contains(state)) states.push_back(operands_[state]);
    }
    return bytes_of(states) * static_cast<double>(how_.count) <=
           std::max(few_bytes, bytes_of(streams_));
  }

  /// Takes these turns from `initials`, keeping their states, and then goes back over them. It
  /// gives what is `carried` after that, and the streams' cotangents.
  Nodes back_over(const Nodes& initials, const Nodes& streams, const Nodes& carried, Turns turns,
                  Runner run, const std::map<int, NodePtr>& recorded = {}) const {
    TracedStep forward = forward_, backward = backward_;
    Nodes stacks;
    for (const auto& [state, stack] : recorded) {
      backward.rows.push_back(open_.step.states[state]);
      stacks.push_back(stack);
    }
    for (const int state : kept_) {
      if (recorded.contains(state)) continue;
      backward.rows.push_back(forward.outputs.emplace_back(open_.step.states[state]));
    }
    Nodes made = run(forward, initials, streams, turns);
    take(made, initials.size());
    return run(backward, carried, streams + stacks + made, reversed(turns));
  }

  /// A turn for each of `count` runs of `length` rows, from the row `first` on.
  Turns turns_from(const Expr& first, std::int64_t count, std::int64_t length = 1) const {
    if (!turns_.limit) return {count, how_.reverse};
    const Expr begun = floor_divide(Expr(turns_.limit) - first + (length - 1), length);
    return {count, how_.reverse, clip(begun, 0, count).node()};
  }

  /// Keeps the state at the start of each segment, and makes a segment's other states again when
  /// its turn comes. The steps that fill no segment are the last.
  Nodes back_by_segments(std::int64_t length, Runner run) const {
    const std::int64_t count = how_.count / length, rest = how_.count % length;
    const std::int64_t start = how_.reverse ? rest : 0;
    const std::int64_t start_of_rest = how_.reverse ? 0 : count * length;
    const Turns outer = turns_from(start, count, length);
    const auto inner = [&](const TracedStep& segment) {
      return turns_from(Expr(segment.number) * length + start, length);
    };
    Nodes segments, rests;
    for (const NodePtr& stream : streams_) {
      Shape shape = stream->shape;
      shape[0] = length;
      const NodePtr whole = slice(stream, 0, start, count * length);
      segments.push_back(reshape(whole, stacked(shape, count)));
      rests.push_back(slice(stream, 0, start_of_rest, rest));
    }

    TracedStep there{stand_ins(initials_), row_stand_ins(segments)};
    there.outputs = run(forward_, there.states, there.rows, inner(there)) + there.states;
    Nodes checkpoints = there.run(initials_, segments, outer);
    if (twins_ != nullptr && !how_.stops && how_.serial < 0 && run == looped)
      twins_->push_back(twin(checkpoints, segments, rests));
    Nodes of_rest = back_over(take(checkpoints, initials_.size()), rests, carried_,
                              turns_from(start_of_rest, rest), looped);

    TracedStep back{stand_ins(carried_), there.states + there.rows};
    back.outputs = back_over(there.states, there.rows, back.states, inner(back), run);
    Nodes of_segments =
        back.run(take(of_rest, carried_.size()), checkpoints + segments, reversed(outer));

    Nodes made = take(of_segments, carried_.size());
    for (std::size_t i = 0; i < of_rest.size(); ++i)
      made.push_back(joined(of_segments[i], of_rest[i], how_.reverse));
    return made;
  }

  /// The whole loop in these segments, which also makes the `checkpoints`: the states after the
  /// last segment, and those at the start of each.
  LoopTwin twin(const Nodes& checkpoints, const Nodes& segments, const Nodes& rests) const {
    TracedStep whole = open_.step;
    whole.rows = backward_.rows;
    const Nodes initials(operands_.begin(), operands_.begin() + how_.states);
    const std::int64_t count = checkpoints.back()->shape[0], length = segment_length(how_.count);
    std::vector<std::size_t> kept;
    for (const NodePtr& state : forward_.states)
      kept.push_back(std::ranges::find(whole.states, state) - whole.states.begin());

    TracedStep there{stand_ins(initials), row_stand_ins(segments)};
    there.outputs = whole.run(there.states, there.rows, {length, how_.reverse});
    for (const std::size_t state : kept) there.outputs.push_back(there.states[state]);
    Nodes made = there.run(initials, segments, {count, how_.reverse});
    const Nodes states = take(made, initials.size());
    const Nodes records = take(made, whole.outputs.size() - states.size());
    LoopTwin found{loop_, whole.run(states, rests, {how_.count % length, how_.reverse})};
    for (std::size_t i = 0; i < records.size(); ++i) {
      NodePtr& rest = found.results[states.size() + i];
      rest = joined(records[i], rest, how_.reverse);
    }
    for (std::size_t i = 0; i < kept.size(); ++i) {
      found.checkpoints.emplace_back(checkpoints[i], states[kept[i]]);
      found.checkpoints.emplace_back(checkpoints[kept.size() + i], made[i]);
    }
    return found;
  }

  NodePtr loop_;
  LoopTwins* twins_;
  const kind::Loop& how_;
  Turns turns_;
  Nodes operands_;  // with variables for those that are wanted
  Exprs variables_;
  std::function<bool(const Node&)> is_operand_;
  OpenLoop open_;
  Nodes order_;  // of the open step
  NodeSet active_;

  Nodes streams_;  // the loop's, and then the records' cotangents
  TracedStep forward_, backward_;
  Nodes initials_, carried_;  // the first states of those two
  std::vector<int> kept_;     // the loop's states that `backward_` reads
  int flags_ = 0;             // its own first states
  Nodes targets_;             // what each of its other results is the cotangent of
};

/// Plain cotangents give plain gradients, which may yet meet a float64. Those are found in that
/// type, from this twin of the loop. Null for any others.
NodePtr wide_if_plain(const std::map<int, NodePtr>& results, const ResultCotangents& cotangents) {
  NodePtr loop;
  for (const auto& [index, result] : results) {
    if (result->dtype == float64) continue;
    if (!is_plain(*result) || !is_plain(*cotangents.at(index).node())) return nullptr;
    const NodePtr wide = in_float64(result);
    if (!wide->is<kind::Result>()) return nullptr;
    loop = wide->operands[0];
  }
  return loop;
}

}  // namespace

std::vector<Gradient> loop_gradients(const NodePtr& loop, const std::map<int, NodePtr>& results,
                                     const ResultCotangents& cotangents,
                                     const std::vector<bool>& wanted, LoopTwins* twins) {
  if (loop->as<kind::Loop>()->count == kind::Loop::unbounded && loop->as<kind::Loop>()->stops)
    fail("while_loop: a gradient needs max_count, which bounds the states that it keeps");
  const NodePtr wide = wide_if_plain(results, cotangents);
  if (!wide) return LoopGradient(loop, cotangents, wanted, twins).gradients(results);
  std::map<int, NodePtr> wide_results;
  ResultCotangents wide_cotangents;
  for (const auto& [index, cotangent] : cotangents) {
    wide_results[index] = result_of(wide, index, float64, cotangent.shape());
    wide_cotangents.emplace(index, in_float64(cotangent.node()));
  }
  return LoopGradient(wide, wide_cotangents, wanted).gradients(wide_results);
}

}  // namespace warpfuse
