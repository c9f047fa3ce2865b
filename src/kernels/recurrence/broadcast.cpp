// Finds what a step computes alike for a whole row of packs, and a schedule that shares it.
#include <algorithm>

#include "kernels/recurrence/arithmetic.hpp"
#include "kernels/recurrence/thread.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Fewer common values cost little to load ahead in every thread.
constexpr int min_common = 8;
constexpr int max_common_bytes = 64 * 1024;
/// Instructions of a batch, which should stay in the instruction cache.
constexpr int batch_work = 1536;
/// Steps by which L2 is ahead, at least.
constexpr int min_lead = 32;
/// With fewer exponentials in a step, a relay gains less than its baton costs.
constexpr int min_early = 8;

/// The values that come of loads, need no state and do not vary along a row of packs, if something
/// else than such a value reads them. None is part of another load's address or guard, since a
/// thread makes its own loads ahead of their step.
std::vector<ValueId> common_values(const Body& body) {
  const std::vector<bool> stateful = needs_state(body);
  std::vector<bool> needs_load(body.values.size());
  for (ValueId id = 0; id < std::ssize(needs_load); ++id) {
    const Value& value = body.values[id];
    needs_load[id] =
        !body.per_row(id) &&
        (value.is<value::Load>() ||
         std::ranges::any_of(value.operands, [&](ValueId x) { return needs_load[x]; }));
  }
  std::vector<ValueId> ahead;
  const auto is_common = [&](ValueId id) {
    return needs_load[id] && !stateful[id] && !body.varies(id) &&
           itemsize(body.values[id].dtype) == 4 && !body.values[id].is<value::Store>() &&
           !std::ranges::binary_search(ahead, id);
  };
  const auto is_known = [&](ValueId id) {
    return is_common(id) || body.per_row(id) || body.values[id].is<value::State>();
  };
  std::vector<ValueId> own_loads = body.needed_for(body.results_of(0), is_known);
  std::erase_if(own_loads,
                [&](ValueId id) { return is_known(id) || !body.values[id].is<value::Load>(); });
  ahead = body.needed_for(own_loads, [](ValueId) { return false; });
  std::vector<ValueId> found = body.needed_for(body.results_of(0), is_known);
  std::erase_if(found, std::not_fn(is_common));
  return found;
}

/// The exponentials that need neither a state nor a common value.
std::vector<ValueId> early_values(const LoopThread& thread) {
  const Body& body = thread.body;
  std::vector<bool> is_late = needs_state(body);
  for (ValueId id = 0; id < std::ssize(is_late); ++id) {
    is_late[id] =
        is_late[id] || std::ranges::binary_search(thread.common, id) ||
        std::ranges::any_of(body.values[id].operands, [&](ValueId x) { return is_late[x]; });
  }
  std::vector<ValueId> found = body.needed_for(thread.next, [&](ValueId id) {
    return body.per_row(id) || std::ranges::binary_search(thread.common, id);
  });
  std::erase_if(found, [&](ValueId id) {
    return is_late[id] || body.per_row(id) || !applies(body.values[id], Op::exp);
  });
  return found;
}

struct BroadcastSchedule {
  int packs = 128;  // of a block: four warps have a scheduler each, and stage a long tile
  int depth = 1;
  std::vector<ValueId> early;  // none unless it is a relay

  int legs() const { return early.empty() ? 1 : 2; }
};

Step broadcast_step(const LoopThread& thread, const BroadcastSchedule& schedule) {
  const int packs = schedule.packs, depth = schedule.depth, threads = packs * schedule.legs();
  const Body& body = thread.body;
  const auto vectors = static_cast<int>(ceil_div(std::ssize(thread.common), 4));
  const std::int64_t row_packs = body.axes[body.inner].length;
  const std::int64_t row_blocks = ceil_div(row_packs, packs);
  Source source = thread.source(1, depth, threads);
  source.resident_blocks = 1;
  source.constant("common_vectors", vectors);
  source.constant("legs", schedule.legs());
  source.constant("lead", std::max(min_lead, 3 * depth));
  source.arguments.number("row_packs", source.packing.index, row_packs);
  source.arguments.divider("row_blocks", int32, row_blocks);
  print_visitor(source, "each_common", thread.common);
  print_prefetch(source, "prefetch_common",
                 body.needed_for(thread.common, [](ValueId) { return false; }));
  print_prefetch(source, "prefetch_own", thread.loads);
  Code early = thread.step_code(source);
  early.load_for(schedule.early);
  for (const ValueId id : schedule.early)
    early.line_for(id, fmt::format("visit({});", early.use(id)));
  source.function("void each_early(const At& at, const Loaded0& in, const Row& row, auto visit)",
                  early);

  const int baton_bytes =
      schedule.legs() > 1 ? packs * 4 * thread.registers_for(thread.states, 1) : 0;
  KernelCall call = source.finish("broadcast", "run_broadcast", threads);
  call.launch = {thread.blocks_of_state() / row_packs * row_blocks, threads, 1,
                 threads * vectors * vector_bytes + baton_bytes};
  Step step = step_of(body, "recurrence");
  step.call = std::move(call);
  return step;
}

}  // namespace

std::optional<Choice> broadcast_choice(const LoopThread& plain, const Gpu& gpu) {
  std::vector<ValueId> common = common_values(plain.body);
  const std::int64_t row_packs = plain.body.axes[plain.body.inner].length;
  const std::int64_t step_bytes = round_up(4 * std::ssize(common), vector_bytes);
  if (std::ssize(common) < min_common || 32 * step_bytes > max_common_bytes) return {};
  LoopThread thread(plain.body, plain.reverse, std::move(common));
  const int held = thread.registers_for(thread.carried, 1);
  const int loaded = thread.registers_for(thread.loads, 1);
  if (held + 2 * loaded > register_budget) return {};

  BroadcastSchedule schedule;
  int& packs = schedule.packs;
  const auto padded = [&] { return round_up(row_packs, packs); };
  while (packs > 32 && (packs * step_bytes > max_common_bytes || 4 * padded() > 5 * row_packs))
    packs /= 2;
  const auto fitting = [&](int step_registers, std::int64_t count) {
    return power_of_two_within(
        std::clamp(std::min(batch_work / thread.work, (register_budget - held) / step_registers), 1,
                   static_cast<int>(std::min<std::int64_t>(count, 16))));
  };
  schedule.depth = fitting(2 * loaded + 1, thread.count());

  std::vector<ValueId> early = early_values(thread);
  const int early_registers = thread.registers_for(early, 1);
  const bool is_one_warp_each = packs == 128 && thread.blocks_of_state() <= packs * gpu.sm_count;
  if (is_one_warp_each && padded() == row_packs && early_registers >= min_early &&
      thread.count() >= 2 * packs && packs * (2 * step_bytes + 4 * held) <= max_common_bytes) {
    if (const int depth = fitting(2 * loaded + early_registers, thread.count()); depth >= 4)
      schedule = {packs, depth, std::move(early)};
  }
  const double waste = static_cast<double>(padded()) / static_cast<double>(row_packs);
  const double clocks =
      thread.throughput_clocks(waste * (thread.work + 1), gpu) +
      static_cast<double>(thread.count()) * (2 * thread.work + 2) / schedule.legs();
  return Choice{clocks, [thread = std::move(thread), schedule] {
                  return std::vector{broadcast_step(thread, schedule)};
                }};
}

}  // namespace warpfuse
