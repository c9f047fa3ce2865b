// The model behind a report: which ceiling bounds a step, how it fills the GPU, and what to blame.
#include <algorithm>
#include <string>
#include <string_view>

#include "report/report.hpp"
#include "report/text.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// What a prediction allows for starting a kernel and draining it.
constexpr double launch_seconds = 4e-6;
/// From this share on, a step needs no excuse.
constexpr double good_share = 0.85;
/// Reads alone are a little faster than a copy. Past this, the counts must be too high.
constexpr double max_share = 1.15;

/// How many blocks an SM holds at once.
int resident_blocks(const StepReport& row, const Gpu& gpu) {
  // Each of four schedulers deals its 16,384 registers to warps, in units of 256.
  const std::int64_t warps = 4 * (16384 / round_up(32 * std::max(row.registers, 1), 256));
  const int by_memory = gpu.resident_blocks(row.shared_bytes);
  const int by_threads = gpu.threads_per_sm / std::max(row.threads, 64);
  const auto by_registers = static_cast<int>(warps / ceil_div(row.threads, 32));
  return std::max(std::min({by_registers, by_memory, by_threads}), 1);
}

/// How blocks, or the tiles that they share, fill the GPU.
struct Filling {
  std::string_view unit;
  std::int64_t count = 0;
  std::int64_t at_once = 0;

  std::int64_t waves() const { return ceil_div(count, at_once); }
  /// The share of the places in all waves that are taken.
  double taken() const { return 1.0 * count / (waves() * at_once); }
};

Filling fill(StepReport& row, const Tiling& tiling, const Gpu& gpu) {
  const std::int64_t places = std::int64_t{gpu.sm_count} * resident_blocks(row, gpu);
  Filling filling{"block", row.blocks, places};
  if (tiling.tiles > 0) {
    filling = {"tile", tiling.tiles, std::max<std::int64_t>(places / row.cluster, 1) * row.cluster};
    if (row.blocks < tiling.tiles) filling.at_once = row.blocks;  // they stay, and share them out
  }
  row.occupancy =
      1.0 * std::min(row.blocks, places) * row.threads / gpu.sm_count / gpu.threads_per_sm;
  row.waves = filling.waves();
  row.idle = 1.0 * (row.waves * filling.at_once - filling.count) / filling.at_once;
  return filling;
}

/// The ceiling of the step's arithmetic, and its name.
std::pair<double, std::string_view> arithmetic_ceiling(const Step& step, const Tiling& tiling,
                                                       const Ceilings& most) {
  const auto* product = std::get_if<MatmulCall>(&step.call);
  if (product != nullptr ? itemsize(product->dtype) == 2 || product->tf32 : tiling.tiles > 0) {
    return {most.tensor_flops / step.demands.tensor_cost, "tensor"};
  }
  if (product != nullptr ? product->dtype == float64 : step.demands.float64) {
    return {most.float64_flops, "float64"};
  }
  return {most.float32_flops, "float32"};
}

/// The share of the tensor cores' ceiling that the step's instruction can reach.
double tensor_reach(const Tiling& tiling, const Gpu& gpu) {
  if (tiling.tiles == 0 || gpu.warp_specializes()) return 1;
  return gpu.has_tcgen05() ? 0.33 : gpu.capability == 90 ? 0.62 : 1;
}

bool has_unaligned_rows(const Step& step) {
  const auto* product = std::get_if<MatmulCall>(&step.call);
  if (product == nullptr) return step.demands.unaligned;
  return std::min({product->a.alignment, product->b.alignment, product->c.alignment}) <
         vector_bytes;
}

/// The least seconds that a step needs of each part of the GPU.
struct Needs {
  double memory = 0;
  double arithmetic = 0;
  double instructions = 0;  // which the roofline does not show: it counts `tanh` as one FLOP

  double at_ceiling() const { return std::max(memory, arithmetic); }
};

void blame(StepReport& row, const Step& step, const Needs& needs,
           const std::optional<Filling>& filling, const Tiling& tiling, const Gpu& gpu) {
  auto& hints = row.hints;
  if (std::max(needs.at_ceiling(), needs.instructions) < launch_seconds) {
    hints.push_back(
        fmt::format("too small: at the ceiling it would take {}, and a launch takes about {}",
                    scaled(needs.at_ceiling(), "s"), scaled(launch_seconds, "s")));
    return;
  }
  // Where blocks share SMs, a thin last wave costs less, since its own have SMs to themselves.
  const double least_taken =
      filling && tiling.tiles > 0 && filling->at_once <= gpu.sm_count ? 0.9 : 0.7;
  if (filling && filling->count < 0.75 * gpu.sm_count) {
    hints.push_back(fmt::format("too few {}s: {} for {} SMs, so {} of the SMs have no work",
                                filling->unit, filling->count, gpu.sm_count,
                                percent(1 - 1.0 * filling->count / gpu.sm_count)));
  } else if (filling && row.waves > 1 && !tiling.uneven && filling->taken() < least_taken) {
    hints.push_back(
        fmt::format("the last of {} waves is {} idle: there are {} {}s, and {} run at once",
                    row.waves, percent(row.idle), filling->count, filling->unit, filling->at_once));
  }
  if (row.bound == "tensor" && tensor_reach(tiling, gpu) < 1) {
    hints.push_back(fmt::format("it uses mma.sync, which reaches about {} of this GPU's ceiling",
                                percent(tensor_reach(tiling, gpu))));
  }
  if (has_unaligned_rows(step)) {
    hints.push_back(
        fmt::format("rows are not aligned: it may help if each starts at a multiple of {} bytes",
                    vector_bytes));
  }
  if (needs.instructions > needs.at_ceiling()) {
    hints.push_back(fmt::format(
        "costly arithmetic: its instructions take about {}, which is {:.1f} times the bound",
        scaled(needs.instructions, "s"), needs.instructions / needs.at_ceiling()));
  }
}

// Bytes a second in each direction, for each GPU.
constexpr double infiniband_rate = 50e9;  // one port of 400 Gb/s

std::optional<double> nvlink_rate(const Gpu& gpu) {
  switch (gpu.capability) {
    case 80: return 300e9;
    case 90: return 450e9;
    case 100: return 900e9;
    default: return std::nullopt;
  }
}

/// As a ring does it.
std::int64_t bytes_sent(const kind::Collective& how, std::int64_t operand) {
  switch (how.exchange) {
    case Exchange::shift: return operand;
    case Exchange::all_gather: return operand * (how.size - 1);
    case Exchange::all_reduce: return 2 * operand * (how.size - 1) / how.size;
    default: return operand * (how.size - 1) / how.size;
  }
}

}  // namespace

void place_on_roofline(StepReport& row, const Step& step, const Tiling& tiling, const Gpu& gpu,
                       std::optional<double> seconds) {
  const auto [flop_rate, arithmetic] = arithmetic_ceiling(step, tiling, gpu.ceilings);
  // A multiply-add is one instruction and two FLOPs.
  const Needs needs{row.bytes / gpu.ceilings.bytes, row.flops / flop_rate,
                    2 * step.demands.instructions / gpu.ceilings.float32_flops};
  row.bound = needs.arithmetic > needs.memory ? arithmetic : "memory";

  std::optional<Filling> filling;
  double busy = 1;  // the share of the SMs that have work, over time
  if (row.blocks > 0) {
    filling = fill(row, tiling, gpu);
    if (!tiling.uneven || row.waves == 1) busy = Filling{{}, filling->count, gpu.sm_count}.taken();
  }
  // Half of the SMs are taken to be enough to keep memory busy.
  const double predicted =
      launch_seconds +
      std::max({needs.memory / std::min(2 * busy, 1.0),
                needs.arithmetic / busy / tensor_reach(tiling, gpu), needs.instructions / busy});
  row.seconds = seconds.value_or(predicted);

  const double share = needs.at_ceiling() / row.seconds;
  if (tiling.overstated) {
    row.hints.emplace_back(
        seconds ? "no share: bytes and FLOPs count every score, since the mask could not be sampled"
                : "no share: this counts every score, since explain reads no masks or lengths");
  } else if (!(share <= max_share)) {
    row.hints.emplace_back(
        "no share: it beat the ceiling, so it skipped work or found data in L2, as with repeated "
        "indices");
  } else {
    row.share = share;
  }
  if (!row.skipped && (!seconds || share < good_share))
    blame(row, step, needs, filling, tiling, gpu);
  if (row.spill_bytes > 0) {
    row.hints.push_back(
        fmt::format("each thread spills {} bytes of registers to memory", row.spill_bytes));
  }
}

void place_on_links(StepReport& row, const Step& step, const Gpu& gpu,
                    std::optional<double> seconds) {
  row.sent_bytes =
      bytes_sent(*step.collective(), std::get<OpaqueCall>(step.call).operands[0].bytes());
  row.infiniband_seconds = row.sent_bytes / infiniband_rate;
  if (const auto rate = nvlink_rate(gpu)) row.nvlink_seconds = row.sent_bytes / *rate;
  row.bound = "link";
  row.seconds = seconds.value_or(row.nvlink_seconds.value_or(row.infiniband_seconds));
  row.reason = step.joins ? "the next step waits for it"
                          : "it runs beside the next steps, on a second stream";
}

}  // namespace warpfuse
