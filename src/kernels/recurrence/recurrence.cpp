// The recurrence family: a whole loop in one kernel, with its state in registers.
#include <algorithm>
#include <numeric>

#include "kernels/recurrence/arithmetic.hpp"
#include "kernels/recurrence/blocks.hpp"
#include "kernels/recurrence/thread.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// So many warps on an SM hide one another's loads.
constexpr int enough_warps = 16;

/// See recurrence.cuh.
struct SerialSchedule {
  int pack_size = 1;
  int legs = 1;  // the warps of a relay
  int depth = 1;
  int groups_on_sm = 1;  // of 32 packs

  SerialSchedule(const LoopThread& thread, const Gpu& gpu) {
    const Body& body = thread.body;
    const auto count_groups = [&] {
      return std::min<std::int64_t>(
          ceil_div(thread.blocks_of_state() / pack_size, 32 * gpu.sm_count), enough_warps);
    };
    const auto held = [&] { return thread.registers_for(thread.carried, pack_size); };
    const auto loaded = [&] { return thread.registers_for(thread.loads, pack_size); };

    // Steps are serial, so threads matter more than wide loads do, down to a word each.
    const Access& main = *body.values[body.main].access();
    int narrowest = vector_bytes, dense_bytes = 0, other_bytes = 0;
    for (const ValueId id : body.select([&](ValueId id) { return body.streams(id); })) {
      const Access& access = *body.values[id].access();
      narrowest = std::min(narrowest, itemsize(access.dtype));
      (access.index.strides[body.inner] == 1 ? dense_bytes : other_bytes) += itemsize(access.dtype);
    }
    const bool is_dense = main.index.strides[body.inner] == 1 && dense_bytes >= other_bytes;
    if (is_dense)
      pack_size = static_cast<int>(std::gcd(vector_size(body), body.axes[body.inner].length));
    const auto is_too_wide = [&] {
      // Up to a word, a wider pack loads into the same registers.
      if (pack_size * narrowest <= 4 && held() <= 4 && loaded() <= 64) return false;
      return (count_groups() < enough_warps && pack_size * narrowest > 4) || held() + loaded() > 32;
    };
    while (pack_size > 1 && is_too_wide()) pack_size /= 2;
    groups_on_sm = static_cast<int>(count_groups());

    const auto fitting = [&](int wanted, int registers, int batches) {
      return power_of_two_within(
          std::max(1, std::min({wanted, (registers - held()) / std::max(batches * loaded(), 1),
                                1536 / std::max(thread.work * pack_size, 1)})));
    };
    // A relay pays where handing the states on is short beside a batch. More warps on an SM
    // leave each fewer registers for its batch.
    for (const auto& [warps, least_depth] : {std::pair(24, 8), {16, 4}, {8, 4}}) {
      if (warps > enough_warps && !is_dense) continue;  // a batch must then fill its own sectors
      legs = groups_on_sm <= enough_warps / 2 ? std::min(warps / groups_on_sm, 8) : 1;
      const int registers = std::min(2048 / warps, 255) - 56;
      depth = fitting(16, registers, 1);
      // A small state's step that loads much is as good as several.
      const bool loads_much =
          loaded() >= std::max(16, 4 * held()) && held() + loaded() <= registers;
      if (legs > 1 && (depth >= least_depth || loads_much) && thread.count() >= 4 * depth &&
          thread.work > thread.serial_work) {
        return;
      }
    }
    // With few threads, only depth keeps enough bytes in flight to fill the bus.
    legs = 1;
    depth = fitting(loaded() == 0 ? 2 : groups_on_sm < enough_warps ? 32 : 4, register_budget, 2);
  }

  /// A warp by itself issues an instruction every other clock, at best.
  double clocks(const LoopThread& thread, const Gpu& gpu) const {
    const double each_step = legs > 1 ? 2 * thread.serial_work + 100.0 / depth : 2 * thread.work;
    return thread.throughput_clocks(thread.work + 1, gpu) +
           static_cast<double>(thread.count()) * (each_step + 2);
  }

  Step step(const LoopThread& thread) const {
    // Blocks are small, since a loop often has few threads, and they should reach every SM.
    const int packs = legs > 1 ? 32 : 64, threads = packs * legs;
    Source source = thread.source(pack_size, depth, threads);
    source.resident_blocks = legs > 1 ? groups_on_sm : 1;  // or the compiler would spill for more
    KernelCall call =
        source.finish("recurrence", legs > 1 ? "run_relay" : "run_recurrence", threads);
    const auto baton_bytes = static_cast<int>(32 * 8 * thread.states.size()) * pack_size;
    call.launch = {ceil_div(thread.blocks_of_state() / pack_size, packs), threads, 1,
                   legs > 1 ? baton_bytes : 0};
    Step step = step_of(thread.body, "recurrence");
    step.call = std::move(call);
    return step;
  }
};

std::vector<Choice> recurrence_choices(const Task& task) {
  const Node* opaque = task.group.opaque();
  const auto* loop = opaque != nullptr ? opaque->as<kind::Loop>() : nullptr;
  if (loop == nullptr) return {};
  std::vector<Choice> choices;
  for (Body& body : recurrence_bodies(task)) {
    shorten_arithmetic(body);
    const LoopThread thread(std::move(body), loop->reverse);
    if (auto broadcast = broadcast_choice(thread, task.gpu))
      choices.push_back(std::move(*broadcast));
    if (thread.registers_for(thread.carried, 1) + 2 * thread.registers_for(thread.loads, 1) >
        register_budget) {
      continue;
    }
    const SerialSchedule serial(thread, task.gpu);
    choices.push_back({serial.clocks(thread, task.gpu),
                       [thread, serial] { return std::vector{serial.step(thread)}; }});
    if (auto parallel = parallel_scan_choice(thread, task)) {
      choices.push_back(std::move(*parallel));
    }
  }
  return choices;
}

}  // namespace

extern const Family recurrence_family{.choices = recurrence_choices};

}  // namespace warpfuse
