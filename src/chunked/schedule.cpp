#include "chunked/schedule.hpp"
#include "plan/plan.hpp"

#include <limits>
#include <set>

namespace warpfuse::chunks {
namespace {

/// What a chunk moves in its busier direction. That hides the cost of queueing it, and yet the
/// chunks in flight stay in a server's last-level cache, which makes the host's copies faster.
constexpr std::int64_t preferred_chunk_bytes = std::int64_t{8} << 20;
/// Every chunk is restated before any runs.
constexpr std::int64_t max_chunks = 1 << 18;

bool same_graph(const Graph& a, const Graph& b) {
  if (a.inputs != b.inputs || a.scalar_count != b.scalar_count) return false;
  std::unordered_map<const Node*, const Node*> twins;
  const auto are_twins = [&](const NodePtr& x, const NodePtr& y) {
    return twins.at(x.get()) == y.get();
  };
  const auto alike = [&](const NodePtr& x, const NodePtr& y) {
    twins[x.get()] = y.get();
    return x->kind == y->kind && x->dtype == y->dtype && x->shape == y->shape &&
           std::ranges::equal(x->operands, y->operands, are_twins);
  };
  return std::ranges::equal(topological_order(a.outputs), topological_order(b.outputs), alike) &&
         std::ranges::equal(a.outputs, b.outputs, are_twins);
}

std::vector<Overlap> totals_in_place(const Binding& binding) {
  std::vector<Overlap> overlaps;
  for (int output = 0; output < std::ssize(binding.writes); ++output) {
    if (!binding.writes[output].is_total) continue;
    const auto read = std::ranges::find(binding.reads, binding.writes[output]);
    if (read == binding.reads.end()) continue;
    overlaps.push_back({output, static_cast<int>(read - binding.reads.begin()), true});
  }
  return overlaps;
}

class Scheduler {
 public:
  Scheduler(const Cuts& cuts, const Gpu* gpu, const Options& options)
      : cuts_(cuts), gpu_(gpu), options_(options), ending_(restate_ending(cuts)) {}

  /// Lengths are powers of two, as far as the grain allows.
  std::int64_t slices_at(int level) const {
    const std::int64_t slices = std::int64_t{1} << level;
    return slices < cuts_.grain ? slices : slices / cuts_.grain * cuts_.grain;
  }
  std::int64_t count_at(int level) const { return cuts_.chunk_count(slices_at(level)); }

  /// Without plans. A `sample` has only the chunks at the ends and in the middle.
  Schedule lay_out(int level, bool sample) const {
    const std::int64_t count = count_at(level);
    Schedule schedule{.slices = slices_at(level),
                      .slots = std::min<std::int64_t>(count, chunks_in_flight)};
    for (const std::int64_t chunk : {std::int64_t{0}, count / 2}) {
      if (chunk + 1 < count) keep_what_stays(schedule, chunk);
    }
    for (const Region& read : ending_.binding.reads) keep(schedule, read);
    for (const Region& write : ending_.binding.writes) schedule.ending_bytes += room_for(write);

    if (sample) {
      for (const auto chunk : std::set<std::int64_t>{0, 1, count / 2, count - 2, count - 1}) {
        if (chunk >= 0 && chunk < count) add_chunk(schedule, chunk);
      }
    } else {
      for (std::int64_t chunk = 0; chunk < count; ++chunk) add_chunk(schedule, chunk);
    }
    schedule.ending = task_for(schedule, ending_);
    return schedule;
  }

  Schedule planned(int level, bool sample) const {
    Schedule schedule = lay_out(level, sample);
    if (gpu_ == nullptr) return schedule;
    for (auto& [graph, overlaps, plan] : schedule.routines) {
      if (graph.outputs.empty()) continue;
      Signature signature = row_major_signature(graph);
      signature.overlaps = overlaps;
      signature.deterministic = options_.deterministic;
      signature.portable = options_.portable;
      plan = make_plan(graph, signature, *gpu_);
      schedule.workspace_bytes =
          std::max(schedule.workspace_bytes, round_up(plan.workspace_bytes, workspace_alignment));
    }
    return schedule;
  }

 private:
  static void keep(Schedule& schedule, const Region& region) {
    if (schedule.resident.try_emplace(region, schedule.resident_bytes).second) {
      schedule.resident_bytes += room_for(region);
    }
  }

  /// What this chunk and the next both read is uploaded only once.
  void keep_what_stays(Schedule& schedule, std::int64_t chunk) const {
    const Restated first = restate_chunk(cuts_, chunk, schedule.slices);
    const Restated next = restate_chunk(cuts_, chunk + 1, schedule.slices);
    for (const Region& read : first.binding.reads) {
      if (std::ranges::count(next.binding.reads, read) > 0) keep(schedule, read);
    }
  }

  static Schedule::Task task_for(Schedule& schedule, Restated restated) {
    std::vector<Overlap> overlaps = totals_in_place(restated.binding);
    for (std::size_t i = schedule.routines.size(); i-- > 0;) {
      const Schedule::Routine& known = schedule.routines[i];
      if (known.overlaps == overlaps && same_graph(known.graph, restated.graph)) {
        return {i, std::move(restated.binding)};
      }
    }
    schedule.routines.push_back({std::move(restated.graph), std::move(overlaps)});
    return {schedule.routines.size() - 1, std::move(restated.binding)};
  }

  void add_chunk(Schedule& schedule, std::int64_t chunk) const {
    auto& [routine, binding, up, down] = schedule.chunks.emplace_back(
        task_for(schedule, restate_chunk(cuts_, chunk, schedule.slices)));
    for (const Region& write : binding.writes) {
      if (write.is_total) keep(schedule, write);
      if (!write.is_total) down += room_for(write);
    }
    for (const Region& read : binding.reads) {
      if (!read.is_total && schedule.streams(read)) up += room_for(read);
    }
    schedule.upload_bytes = std::max(schedule.upload_bytes, up);
    schedule.download_bytes = std::max(schedule.download_bytes, down);
  }

  const Cuts& cuts_;
  const Gpu* gpu_;
  const Options& options_;
  Restated ending_;
};

}  // namespace

Schedule make_schedule(const Cuts& cuts, std::int64_t memory_cap, const Gpu* gpu,
                       const Options& options) {
  const Scheduler scheduler(cuts, gpu, options);
  int lowest = 0;
  while (scheduler.count_at(lowest) > max_chunks) ++lowest;

  // Chunks grow to the preferred size, and past it while much of what they move is halo.
  const auto moved_at = [&](int level) {
    const Schedule sample = scheduler.lay_out(level, true);
    return std::max(sample.upload_bytes, sample.download_bytes);
  };
  int level = lowest;
  for (std::int64_t moved = moved_at(level); scheduler.count_at(level) > 1; ++level) {
    const std::int64_t next = moved_at(level + 1);
    if (next > preferred_chunk_bytes && next > moved + moved * 3 / 4) break;
    moved = next;
  }

  // Then they shrink until all fits. A sample needs no more than all the chunks do, so it can rule
  // a length out quickly.
  std::multimap<std::int64_t, int> levels_by_sample;
  for (; level >= lowest; --level) {
    const std::int64_t bytes = scheduler.planned(level, true).device_bytes();
    levels_by_sample.emplace(bytes, level);
    if (bytes > memory_cap) continue;
    Schedule schedule = scheduler.planned(level, false);
    if (schedule.device_bytes() <= memory_cap) return schedule;
  }

  std::int64_t least = std::numeric_limits<std::int64_t>::max(), resident = 0;
  for (const auto& [bytes, tried] : levels_by_sample) {
    if (bytes >= least) break;
    const Schedule schedule = scheduler.planned(tried, false);
    if (schedule.device_bytes() < least) resident = schedule.resident_bytes;
    least = std::min(least, schedule.device_bytes());
  }
  fail(
      "chunked: a memory cap of {} bytes is too small: the least that would do is {} bytes, of "
      "which {} hold totals and arrays that are not split{}",
      memory_cap, least, resident, cuts.why_not_all.empty() ? "" : " (" + cuts.why_not_all + ")");
}

}  // namespace warpfuse::chunks
