#include "warpfuse/chunked.hpp"

#include <algorithm>
#include <atomic>
#include <limits>

#include "chunked/pipeline.hpp"
#include "device/globals.hpp"
#include "runtime/bounded_cache.hpp"
#include "runtime/call_key.hpp"
#include "runtime/layout.hpp"

namespace warpfuse {
namespace chunks {

struct LoadedSchedule {
  Program program;  // keeps the address in the key from being used again
  Cuts cuts;
  Schedule schedule;
  std::vector<LoadedPlan> plans;
};

namespace {

Location where_it_runs(const Call& call) {
  return call.options.location ? *call.options.location : default_location();
}

void check_call(const Program& program, const Call& call) {
  for (const auto arrays : {call.inputs, call.outputs}) {
    for (const ArrayView& array : arrays) {
      if (!array.location || array.location->is_cpu()) continue;
      fail("chunked: the arrays must lie on the host, but one is on {}", name(*array.location));
    }
  }
  const CallKey checks(program.graph(), program.outputs(), call);
}

/// Throws if a chunk would read what an earlier one has overwritten. Resident regions are read
/// before the first chunk, and late outputs are written after the last.
void check_overlaps(const Cuts& cuts, const Schedule& schedule, const Call& call) {
  for (const Sweep& sweep : cuts.sweeps) {
    for (int input = 0; sweep.output >= 0 && input < std::ssize(call.inputs); ++input) {
      const ArrayView &from = call.inputs[input], &to = call.outputs[sweep.output];
      if (!share_bytes(from, to)) continue;
      const bool identical = same_elements(from, to);
      std::int64_t written = 0;
      for (std::int64_t chunk = 0; chunk < std::ssize(schedule.chunks); ++chunk) {
        if (const std::int64_t landed = chunk - chunks_read_ahead - 1; landed >= 0) {
          written = std::max(written, sweep.range(landed, schedule.slices).end);
        }
        for (const Region& read : schedule.chunks[chunk].binding.reads) {
          if (read.is_total || read.array != input || !schedule.streams(read)) continue;
          if (identical && read.box[sweep.cut.axis].begin >= written) continue;
          fail(
              "chunked: output {} overlaps input {}, and could overwrite slices before they are "
              "read",
              sweep.output, input);
        }
      }
    }
  }
}

/// Chunks must agree on the numbers in their halos, so a call draws its seeds once, on the host.
std::int64_t draw_seeds(const Program& program) {
  const auto count =
      std::ranges::count_if(topological_order(program.graph().outputs), &Node::is<kind::Draw>);
  return std::atomic_ref(globals().host_random_state).fetch_add(count);
}

}  // namespace
}  // namespace chunks

struct Chunker::State {
  static constexpr std::size_t max_schedules = 16;

  int axis = 0;
  std::optional<std::int64_t> memory_cap;
  BoundedCache<chunks::LoadedSchedule> schedules{max_schedules};

  chunks::LoadedSchedule schedule(const Program& program, const Call& call) const {
    if (program.inputs().empty()) fail("chunked: there is no array to split");
    if (!program.graph().partners.empty()) {
      fail("chunked: a function with collectives cannot be split");
    }
    const Program seeded = program.draws() ? program.seeded() : program;
    chunks::Cuts cuts = chunks::find_cuts(seeded.graph(), axis);
    const Device* device = device_at(chunks::where_it_runs(call));
    const Gpu* gpu = device != nullptr ? &device->gpu() : nullptr;
    const bool has_limit = gpu != nullptr && gpu->memory_bytes > 0;
    const std::int64_t cap = memory_cap.value_or(
        has_limit ? gpu->memory_bytes / 2 : std::numeric_limits<std::int64_t>::max());
    chunks::Schedule made = chunks::make_schedule(cuts, cap, gpu, call.options);
    return {program, std::move(cuts), std::move(made)};
  }
};

Chunker::Chunker(int axis, std::optional<std::int64_t> memory_cap)
    : state_(std::make_shared<State>(axis, memory_cap)) {
  if (memory_cap && *memory_cap <= 0) {
    fail("chunked: the memory cap must be a positive number of bytes, not {}", *memory_cap);
  }
}

void Chunker::run(const Program& program, const Call& call, const Progress& progress) const {
  require_arrays(call);
  if (call.outputs.size() != program.outputs().size()) {
    fail("the function has {} outputs, but the call has {}", program.outputs().size(),
         call.outputs.size());
  }
  chunks::check_call(program, call);
  chunks::refuse_second_mappings(call);
  const Location location = chunks::where_it_runs(call);
  Device* device = device_at(location);
  const std::string key = fmt::format("{} {} {} {}", fmt::ptr(&program.graph()), fmt::ptr(device),
                                      call.options.deterministic, call.options.portable);
  auto loaded = state_->schedules.find(key);
  if (!loaded) {
    auto made = std::make_shared<chunks::LoadedSchedule>(state_->schedule(program, call));
    for (auto& routine : made->schedule.routines) {
      if (device != nullptr) made->plans.emplace_back(std::move(routine.plan), *device);
    }
    loaded = state_->schedules.insert(key, std::move(made));
  }
  chunks::check_overlaps(loaded->cuts, loaded->schedule, call);

  std::int64_t seed = chunks::draw_seeds(program);
  std::vector<ArrayView> inputs(call.inputs.begin(), call.inputs.end());
  inputs.push_back({.data = &seed, .dtype = int64});  // read only if the program draws
  chunks::run_pipeline(loaded->schedule, loaded->plans, location,
                       {inputs, call.scalars, call.outputs, call.options}, progress);
}

Chunks Chunker::explain(const Program& program, const Call& call) const {
  chunks::check_call(program, call);
  const auto [traced, cuts, schedule, plans] = state_->schedule(program, call);
  const std::int64_t length = program.inputs()[0].shape[cuts.axis];
  Chunks report{.count = std::ssize(schedule.chunks),
                .length = std::min(schedule.slices, length),
                .device_bytes = schedule.device_bytes()};
  for (const auto& routine : schedule.routines) report.programs += !routine.graph.outputs.empty();
  for (const auto& [region, offset] : schedule.resident) {
    if (!region.is_total) report.uploaded_bytes += region.bytes();
  }
  for (const auto& chunk : schedule.chunks) {
    std::int64_t slices = 0;
    for (const chunks::Region& read : chunk.binding.reads) {
      if (!schedule.streams(read)) continue;
      report.uploaded_bytes += read.bytes();
      if (read.array == 0) slices = std::max(slices, read.box[cuts.axis].length());
    }
    report.halo = std::max(report.halo, slices - report.length);
  }
  return report;
}

}  // namespace warpfuse
