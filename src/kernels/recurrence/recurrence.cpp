// The recurrence family: a whole loop in one kernel, with its state in registers.
#include <algorithm>
#include <numeric>

#include "kernels/recurrence/blocks.hpp"
#include "lower/code.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Small, since a loop often has few threads, and they should reach every SM.
constexpr int block_threads = 64;
/// Of a thread's 255, for what it holds and has loaded ahead. Its arithmetic takes the rest.
constexpr int register_budget = 160;
/// So many threads on an SM hide one another's loads.
constexpr int enough_threads = 512;

/// What one thread does, for one element of its pack.
struct Thread {
  std::vector<ValueId> carried;  // states, and what is the same in every step
  std::vector<ValueId> loads;    // of each step
  int work = 0;                  // instructions in each step

  explicit Thread(const Body& body) {
    const auto is_carried = [&](ValueId id) {
      return body.per_row(id) || body.values[id].is<value::State>();
    };
    for (const ValueId id : body.needed_for(body.results_of(0), is_carried)) {
      const Value& value = body.values[id];
      if (is_carried(id) && !value.is<value::Constant, value::Scalar>()) carried.push_back(id);
      if (is_carried(id)) continue;
      if (value.is<value::Load>()) loads.push_back(id);
      work += value.access() != nullptr ? 3 : work_of(body, id);
    }
  }
};

int registers_for(const Body& body, const std::vector<ValueId>& values, int pack_size) {
  int total = 0;
  for (const ValueId id : values) {
    const Value& value = body.values[id];
    const int bytes =
        body.moves_packs(id) ? itemsize(value.access()->dtype) : std::max(itemsize(value.dtype), 4);
    total += static_cast<int>(ceil_div(body.varies(id) ? bytes * pack_size : bytes, 4));
  }
  return total;
}

std::int64_t blocks_of_state(const Body& body) {
  return body.points(body.all_axes() & ~body.reduced_axes());
}

bool has_few_threads(const Body& body, int pack_size, const Gpu& gpu) {
  return blocks_of_state(body) / pack_size < enough_threads * gpu.sm_count;
}

/// Steps are serial, so threads matter more than wide loads do, down to a word each.
int choose_pack_size(const Body& body, const Thread& thread, const Gpu& gpu) {
  int size = static_cast<int>(std::gcd(vector_size(body), body.axes[body.inner].length));
  const int element_bytes = itemsize(body.values[body.main].access()->dtype);
  const auto is_too_wide = [&] {
    return (has_few_threads(body, size, gpu) && size * element_bytes > 4) ||
           registers_for(body, thread.carried, size) + registers_for(body, thread.loads, size) > 32;
  };
  while (size > 1 && is_too_wide()) size /= 2;
  return size;
}

/// The steps in a batch. With few threads, only depth keeps enough bytes in flight to fill the bus.
int choose_depth(const Body& body, const Thread& thread, int pack_size, const Gpu& gpu) {
  const int loaded = registers_for(body, thread.loads, pack_size);
  const int room = register_budget - registers_for(body, thread.carried, pack_size);
  const int wanted = has_few_threads(body, pack_size, gpu) && loaded > 0 ? 32 : 2;
  return power_of_two_within(std::min(
      {wanted, room / std::max(2 * loaded, 1), 1536 / std::max(thread.work * pack_size, 1)}));
}

/// The elements of a block lie at the same strides.
std::map<ValueId, ValueId> shared_strides(const Body& body) {
  std::map<std::pair<Address, Strides>, ValueId> firsts;
  std::map<ValueId, ValueId> alike;
  for (const ValueId id : body.all<value::Load, value::Store>()) {
    const Access& access = *body.values[id].access();
    alike[id] = firsts.try_emplace({access.array, access.index.strides}, id).first->second;
  }
  return alike;
}

Step recurrence_step(const Body& body, const Thread& thread, const kind::Loop& loop,
                     const Gpu& gpu) {
  const Packing packing{.pack_size = choose_pack_size(body, thread, gpu),
                        .index = index_type(body)};
  const std::int64_t packs = blocks_of_state(body) / packing.pack_size;
  Source source(body, packing, packing.steps(body));
  source.strides_of = shared_strides(body);
  source.resident_blocks = 1;  // or the compiler would spill to fit more of them
  source.flag("reverse", loop.reverse);
  source.arguments.number("packs", packing.index, packs);
  source.arguments.number("count", packing.index, loop.count);
  source.print_row(thread.carried);
  source.print_pass(0, ", const Row& row", ", const Row& row, Row& next");

  Code leave(source, 0);
  for (const ValueId id : body.all<value::Store>()) {
    if (body.per_row(id)) leave.store(id);
  }
  source.function("void leave(const At& at, const Row& row)", leave);

  const int depth = choose_depth(body, thread, packing.pack_size, gpu);
  KernelCall call = source.finish(
      "recurrence", fmt::format("run_recurrence<{}, {}>", block_threads, depth), block_threads);
  call.launch = {ceil_div(packs, block_threads), block_threads};
  Step step = step_of(body, "recurrence");
  step.call = std::move(call);
  return step;
}

std::vector<Choice> recurrence_choices(const Task& task) {
  const Node* opaque = task.group.opaque();
  const auto* loop = opaque != nullptr ? opaque->as<kind::Loop>() : nullptr;
  if (loop == nullptr) return {};
  std::vector<Choice> choices;
  for (Body& body : recurrence_bodies(task)) {
    const Thread thread(body);
    if (registers_for(body, thread.carried, 1) + 2 * registers_for(body, thread.loads, 1) >
        register_budget) {
      continue;
    }
    // A warp by itself issues an instruction every other clock, at best.
    const double work = static_cast<double>(loop->count) * (thread.work + 1);
    const double clocks =
        launch_clocks + memory_clocks(static_cast<double>(body.bytes())) + 2 * work +
        arithmetic_clocks(work * static_cast<double>(blocks_of_state(body)), task.gpu);
    choices.push_back({clocks, [body = std::move(body), thread, loop, &task] {
                         return std::vector{recurrence_step(body, thread, *loop, task.gpu)};
                       }});
  }
  return choices;
}

}  // namespace

extern const Family recurrence_family{.choices = recurrence_choices};

}  // namespace warpfuse
