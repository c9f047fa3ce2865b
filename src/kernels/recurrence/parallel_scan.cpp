// Finds whether a loop's step is affine in its states, and cuts its steps into tiles.
#include <algorithm>
#include <bit>

#include "kernels/recurrence/thread.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

constexpr int block_threads = 128;
/// A map has the square of this many entries.
constexpr int max_states = 4;
/// Fewer steps take about as long as a launch does.
constexpr int min_count = 512;
/// About so many are on an SM at once.
constexpr int resident_tiles = 6;

/// A step without the terms that hold no state, in float64.
struct LinearPart {
  std::vector<ValueId> before, after;  // for each state
  bool keeps_nan = true;
};

/// Adds its values to the thread's body. None unless the step is affine, and its states float32.
/// Rounding a state to 16 bits is not affine.
std::optional<LinearPart> linear_part(LoopThread& thread) {
  Body& body = thread.body;
  const auto add = [&](Value::Kind kind, std::vector<ValueId> operands = {}) {
    body.values.push_back({std::move(kind), float64, std::move(operands), {}, body.all_axes()});
    return static_cast<ValueId>(body.values.size()) - 1;
  };
  const ValueId zero = add(value::Constant{});
  std::map<ValueId, ValueId> parts;  // of the values that hold a state
  const auto part = [&](ValueId id) { return parts.contains(id) ? parts.at(id) : zero; };
  LinearPart linear;
  for (const ValueId state : thread.states) {
    if (body.values[state].dtype != float32) return {};
    linear.before.push_back(parts[state] = add(body.values[state].kind));
  }

  const auto is_state = [&](ValueId id) { return body.values[id].is<value::State>(); };
  for (const ValueId id : body.needed_for(thread.next, is_state)) {
    const Value value = body.values[id];
    std::vector<ValueId> operands;
    std::ranges::transform(value.operands, std::back_inserter(operands), part);
    if (is_state(id) || std::ranges::count(operands, zero) == std::ssize(operands)) continue;
    const auto* apply = value.as<value::Apply>();
    if (apply == nullptr || value.dtype != float32) return {};
    const auto as_factor = [&](int i) {
      operands[i] = add(value::Apply{Op::convert}, {value.operands[i]});
    };
    if (apply->op == Op::add && std::ranges::count(operands, zero) == 1) {
      parts[id] = operands[operands[0] == zero ? 1 : 0];
      continue;
    }
    switch (apply->op) {
      case Op::negative:
      case Op::add:
      case Op::subtract: break;
      case Op::where: operands[0] = value.operands[0], linear.keeps_nan = false; break;
      case Op::divide:
      case Op::divide_by_shared:
        if (operands[1] != zero) return {};
        as_factor(1);
        break;
      case Op::multiply:
      case Op::multiply_add:
        if (operands[0] != zero && operands[1] != zero) return {};
        if (operands[0] != operands[1]) as_factor(operands[0] == zero ? 0 : 1);
        break;
      default: return {};
    }
    parts[id] = add(value::Apply{apply->op}, std::move(operands));
  }
  std::ranges::transform(thread.next, std::back_inserter(linear.after), part);
  linear.keeps_nan &= std::ranges::count(linear.after, zero) == 0;
  return linear;
}

void print_linear(Source& source, const LoopThread& thread, const LinearPart& linear) {
  Code code = thread.step_code(source);
  for (int i = 0; const ValueId id : linear.before)
    code.know(id, fmt::format("PerElement<double, 1>{{x[{}]}}", i++));
  code.load_for(linear.after);
  code.line("Vector y;");
  for (int i = 0; const ValueId id : linear.after)
    code.element_line(fmt::format("y[{}] = {};", i++, code.use(id)));
  code.end_elements();
  code.line("return y;");
  source.alias("Vector", fmt::format("PerElement<double, {}>", linear.after.size()));
  source.function("Vector linear(const At& at, const Loaded0& in, const Row& row, const Vector& x)",
                  code);
}

struct Tiling {
  int depth = 0;
  int lanes = 1;                       // the packs of a block
  std::int64_t groups = 0, tiles = 0;  // across the packs, and along time
  bool looks_back = false;

  Tiling(const LoopThread& thread, const Gpu& gpu) {
    depth = power_of_two_within(
        std::clamp(48 / std::max(thread.registers_for(thread.loads, 1), 1), 1, 16));
    // Where packs lie side by side in memory, neighbouring threads share a sector.
    const Body& body = thread.body;
    const std::int64_t packs = thread.blocks_of_state();
    for (const ValueId id : body.select([&](ValueId id) { return body.streams(id); })) {
      const Access& access = *body.values[id].access();
      if (std::abs(access.index.strides[body.inner]) < std::abs(access.index.strides.back()))
        lanes = std::max(lanes, 32 / itemsize(access.dtype));
    }
    while (lanes >= 2 * packs) lanes /= 2;
    groups = ceil_div(packs, lanes);
    tiles = ceil_div(thread.count(), batches() * depth);
    looks_back = groups < 3 * gpu.sm_count && tiles > 4;
  }

  int batches() const { return block_threads / lanes; }
  /// A tile's threads read a node's siblings all at once.
  int radix_bits() const {
    return std::countr_zero(static_cast<unsigned>(std::min(batches(), 32)));
  }
  /// Of one pack's tree.
  std::int64_t nodes() const {
    std::int64_t total = 0;
    for (std::int64_t level = tiles; level > 0; level >>= radix_bits()) total += level;
    return total;
  }
};

std::vector<Step> scan_steps(const LoopThread& thread, const LinearPart& linear,
                             const Tiling& tiling, Workspace& workspace) {
  const auto states = static_cast<int>(thread.states.size());
  const int map_words = states * (states + 1), word_bytes = itemsize(float64);
  Source source = thread.source(1, tiling.depth, block_threads);
  source.resident_blocks = states == 1 ? 4 : 2;
  source.flag("keeps_nan", linear.keeps_nan);
  source.constant("states", states);
  source.constant("lanes", tiling.lanes);
  print_linear(source, thread, linear);
  const auto step_for = [&](Source printed, std::string_view run, std::int64_t blocks) {
    KernelCall call = printed.finish("parallel_scan", run, block_threads);
    call.launch = {blocks, block_threads, 1,
                   block_threads / 32 * tiling.lanes * map_words * word_bytes};
    Step step = step_of(thread.body, "recurrence");
    step.call = std::move(call);
    return step;
  };
  if (!tiling.looks_back) return {step_for(source, "run_parallel_scan", tiling.groups)};

  const std::int64_t words = thread.blocks_of_state() * tiling.nodes() * map_words;
  source.constant("radix_bits", tiling.radix_bits());
  source.arguments.divider("groups", int32, tiling.groups);
  source.arguments.number("tiles", int32, tiling.tiles);
  source.arguments.number("nodes", int64, tiling.nodes());
  source.arguments.number("words", int64, words);
  source.arguments.from_slot("maps", "unsigned long long*",
                             workspace.scratch((words + 1) * word_bytes));
  Step clear{.family = "recurrence", .bytes = (words + 1) * word_bytes};
  clear.call = step_for(source, "clear_maps", words / block_threads + 1).call;
  return {clear, step_for(source, "run_look_back", tiling.groups * tiling.tiles)};
}

}  // namespace

std::optional<Choice> parallel_scan_choice(LoopThread thread, const Task& task) {
  const auto states = static_cast<int>(thread.states.size());
  if (states == 0 || states > max_states || thread.count() < min_count) return {};
  const std::optional<LinearPart> linear = linear_part(thread);
  if (!linear) return {};
  const Tiling tiling(thread, task.gpu);
  // A block's scan composes ten maps, one after another. Work in float64 counts twice.
  const int composing = (tiling.looks_back ? 20 : 10) * (states + 1) * (3 * states * states + 2);
  const double instructions = thread.work + 2 * states * (states + 2) +
                              (states + 1) * thread.serial_work + 2.0 * composing / tiling.depth;
  const double tile_clocks = 1000 + 2 * instructions * tiling.depth;
  // Looking back doubles the time for which an SM holds a tile.
  const std::int64_t turns = tiling.looks_back ? 2 * ceil_div(tiling.groups * tiling.tiles,
                                                              resident_tiles * task.gpu.sm_count)
                                               : tiling.tiles;
  const double clocks = thread.throughput_clocks(instructions, task.gpu, tiling.lanes == 1) +
                        static_cast<double>(turns) * tile_clocks +
                        (tiling.looks_back ? launch_clocks : 0);
  return Choice{clocks, [thread = std::move(thread), linear = *linear, tiling, &task] {
                  return scan_steps(thread, linear, tiling, task.workspace);
                }};
}

}  // namespace warpfuse
