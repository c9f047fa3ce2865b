// Gives one launch to independent map steps that have one source, as an optimiser's do. See `Batch`
// in map.cuh.
#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <set>

#include "kernels/map/map.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Fewer would not repay compiling another kernel.
constexpr std::size_t least_batched = 3;
constexpr std::size_t max_batch = 64;
/// Half of what a launch may pass.
constexpr std::size_t max_batch_bytes = 16 * 1024;

std::size_t batch_capacity(const KernelCall& call) {
  return std::bit_floor(std::min(max_batch, max_batch_bytes / call.arguments.size()));
}

Step batched_step(const std::vector<const Step*>& steps) {
  KernelCall batch = std::get<KernelCall>(steps[0]->call);
  const std::size_t capacity = batch_capacity(batch);
  const std::size_t body_bytes = batch.arguments.size();
  batch.body += fmt::format("using Bodies = wf::Batch<wf::Body, {}>;\n", capacity);
  batch.entry.name += "_batch";
  batch.entry.parameter = "Bodies";
  batch.arguments.assign(capacity * (body_bytes + sizeof(int)), {});
  batch.patches.clear();
  batch.launch.blocks = batch.riding_threads = 0;

  Step merged{.family = "map",
              .operations = steps[0]->operations,
              .reason = fmt::format("it runs {} alike steps", steps.size())};
  std::vector<int> starts(capacity, std::numeric_limits<int>::max());
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const auto& call = std::get<KernelCall>(steps[i]->call);
    const auto position = static_cast<int>(i * body_bytes);
    std::ranges::copy(call.arguments, batch.arguments.begin() + position);
    for (const Patch& patch : call.patches)
      batch.patches.push_back({position + patch.position, patch.slot});
    starts[i] = static_cast<int>(
        std::exchange(batch.launch.blocks, batch.launch.blocks + call.launch.blocks));
    merged.count_too(*steps[i]);
  }
  std::memcpy(batch.arguments.data() + capacity * body_bytes, starts.data(),
              capacity * sizeof(int));
  merged.call = std::move(batch);
  return merged;
}

/// By a step's place, a number that it shares with the neighbouring maps that can go in any order.
std::map<std::size_t, int> independent_runs(const std::vector<Step>& steps,
                                            const Signature& signature, const Slots& slots) {
  std::multimap<int, int> overlapped;  // inputs, by an output; both as slots
  for (const Overlap& overlap : signature.overlaps)
    overlapped.emplace(slots.output(overlap.output), Slots::input(overlap.input));
  const auto meets = [](const std::set<int>& mine, const std::set<int>& theirs) {
    return std::ranges::any_of(mine, [&](int slot) { return theirs.contains(slot); });
  };
  std::map<std::size_t, int> runs;
  std::set<int> read, written;  // the slots of the latest run
  for (int run = 0; const Step& step : steps) {
    if (step.sharing == Step::Sharing::none || step.joins) continue;
    std::set<int> reads, writes;
    for (const Read& each : step.reads) reads.insert(each.array.slot);
    for (const Address& each : step.writes) {
      writes.insert(each.slot);
      for (auto [entry, last] = overlapped.equal_range(each.slot); entry != last; ++entry)
        writes.insert(entry->second);
    }
    // Room in the workspace is reused on the assumption that steps run in their order.
    if (writes.lower_bound(slots.room(0)) != writes.end() || writes.contains(Slots::random_state))
      continue;
    const std::size_t place = &step - steps.data();
    if (!runs.contains(place - 1) || meets(reads, written) || meets(writes, written) ||
        meets(writes, read)) {
      ++run;
      read.clear();
      written.clear();
    }
    read.merge(reads);
    written.merge(writes);
    runs[place] = run;
  }
  return runs;
}

}  // namespace

std::vector<Step> batch_maps(std::vector<Step> steps, const Signature& signature,
                             const Slots& slots) {
  std::map<std::pair<int, std::string>, std::vector<std::size_t>> alike;
  for (const auto& [number, run] : independent_runs(steps, signature, slots)) {
    const auto& call = std::get<KernelCall>(steps[number].call);
    if (steps[number].sharing == Step::Sharing::launch && batch_capacity(call) >= least_batched)
      alike[{run, call.source()}].push_back(number);
  }
  std::map<std::size_t, Step> batches;  // by the first step of each
  std::vector<bool> taken(steps.size());
  for (const auto& [key, numbers] : alike) {
    if (numbers.size() < least_batched) continue;
    const std::size_t capacity = batch_capacity(std::get<KernelCall>(steps[numbers[0]].call));
    for (std::size_t first = 0; first < numbers.size(); first += capacity) {
      std::vector<const Step*> members;
      for (std::size_t i = first; i < std::min(first + capacity, numbers.size()); ++i) {
        members.push_back(&steps[numbers[i]]);
        taken[numbers[i]] = true;
      }
      batches.emplace(numbers[first], batched_step(members));
    }
  }
  std::vector<Step> left;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    if (batches.contains(i)) left.push_back(std::move(batches.at(i)));
    if (!taken[i]) left.push_back(std::move(steps[i]));
  }
  return left;
}

}  // namespace warpfuse
