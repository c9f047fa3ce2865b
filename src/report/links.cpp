#include "report/roofline.hpp"

namespace warpfuse {
namespace {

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
