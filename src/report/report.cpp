#include "report/report.hpp"

#include <algorithm>
#include <cmath>
#include <deque>

#include "cuda/kernel_cache.hpp"
#include "kernels/attention/attention.hpp"
#include "report/attention_work.hpp"

namespace warpfuse {
namespace {

/// `texts` keeps the sources alive.
void add_sources(const Plan& plan, std::string_view architecture, std::deque<std::string>& texts,
                 std::vector<cuda::KernelSource>& sources) {
  for (const auto& [step, runs] : leaves_of(plan.steps)) {
    if (const auto* call = std::get_if<KernelCall>(&step.call))
      sources.push_back({texts.emplace_back(call->source()), architecture, step.operations});
  }
}

/// A plan with no kernels needs no cache, nor its folder.
std::vector<const cuda::Cubin*> cubins_of(const std::vector<cuda::KernelSource>& sources) {
  return sources.empty() ? std::vector<const cuda::Cubin*>() : cuda::kernel_cache().get(sources);
}

}  // namespace

void compile_for(std::span<const TargetPlans> groups) {
  // Rendezvous hashing: a source goes to the same architecture in every program and process.
  const auto rank = [](const cuda::KernelSource& source) {
    const std::size_t hash =
        std::hash<std::string>{}(std::string(source.architecture) += source.text);
    return std::pair(source.text, hash);
  };
  std::deque<std::string> texts;
  std::vector<cuda::KernelSource> chosen;
  for (const TargetPlans& group : groups) {
    std::vector<cuda::KernelSource> sources;
    for (const auto& [plan, architecture] : group) add_sources(plan, architecture, texts, sources);
    std::ranges::stable_sort(sources, {}, rank);
    std::ranges::unique_copy(sources, std::back_inserter(chosen), {}, &cuda::KernelSource::text);
  }
  cubins_of(chosen);
}

Report describe_plan(const Plan& plan, Gpu gpu, const Call& call, Device* device,
                     std::span<const StepRun> runs) {
  gpu.portable |= call.options.portable;
  Report report{.target = gpu.name,
                .architecture = gpu.architecture(),
                .workspace_bytes = plan.workspace_bytes,
                .ceilings = gpu.ceilings,
                .measured = device != nullptr};
  std::deque<std::string> texts;
  std::vector<cuda::KernelSource> sources;
  add_sources(plan, report.architecture, texts, sources);
  const std::vector<const cuda::Cubin*> cubins = cubins_of(sources);

  MaskSampler masks(call, device);
  auto cubin = cubins.begin();
  for (const auto& [step, times] : leaves_of(plan.steps)) {
    StepReport row{step.family, step.operations, step.reason,
                   step.bytes,  step.flops,      step.precision};
    row.reads = step.read_specs;
    row.writes = step.written_specs;
    for (const OriginPtr& origin : step.origins) {
      if (std::ranges::count(row.origins, *origin) == 0) row.origins.push_back(*origin);
    }
    row.runs = times;
    row.time_steps = step.time_steps;
    const StepRun* run = report.measured ? &runs[report.steps.size()] : nullptr;
    row.skipped = run != nullptr ? run->skipped : step.gate && step.gate->usually_shut;
    if (row.skipped) row.bytes = step.gate->bytes, row.flops = 0;
    if (const auto* kernel = std::get_if<KernelCall>(&step.call)) {
      const cuda::Cubin::Facts& facts = (*cubin++)->facts;
      row.kernel = kernel->entry.name;
      row.blocks = kernel->launch.blocks;
      row.threads = kernel->launch.threads;
      row.cluster = kernel->launch.cluster;
      row.registers = facts.registers;
      row.spill_bytes = facts.spill_bytes;
      row.shared_bytes = kernel->launch.shared_bytes + facts.static_shared_bytes;
      row.source = kernel->source();
    }
    Tiling tiling{.tiles = step.tiles};
    if (step.kernel) {
      const std::optional<Visible> visible = masks.visible(*step.kernel);
      tiling = {attention_tiles(*step.kernel), !visible || visible->scores < 1, !visible};
      if (visible) {
        row.flops = std::llround(row.flops * visible->scores);
        row.bytes -= std::llround(key_bytes(*step.kernel) * (1 - visible->keys));
      }
    }
    const auto seconds = run != nullptr ? std::optional(run->seconds) : std::nullopt;
    if (step.collective() != nullptr) {
      place_on_links(row, step, gpu, seconds);
    } else {
      place_on_roofline(row, step, tiling, gpu, seconds);
    }
    report.steps.push_back(std::move(row));
  }
  return report;
}

double Report::seconds() const {
  double total = 0;
  for (const StepReport& step : steps) total += step.seconds * step.runs;
  return total;
}

std::optional<double> Report::share() const {
  double at_ceilings = 0;
  for (const StepReport& step : steps) {
    if (!step.share) return std::nullopt;
    at_ceilings += *step.share * step.seconds * step.runs;
  }
  return steps.empty() ? std::nullopt : std::optional(at_ceilings / seconds());
}

}  // namespace warpfuse
