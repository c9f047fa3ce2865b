#include "kernels/map/map.hpp"

#include "lower/source.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

KernelCall flat_kernel(const Body& body) {
  constexpr int threads = 256;
  const Packing packing = choose_packing(body);
  const int unroll = choose_unroll(body, packing, 32);
  const Shape steps = packing.steps(body);
  const std::int64_t packs = element_count(steps);

  Source source(body, packing, steps);
  source.arguments.number("packs", packing.index, packs);
  source.pass(0, "", "");
  KernelCall call = source.finish("map", fmt::format("run_map<{}, {}>", threads, unroll), threads);
  call.launch = {ceil_div(packs, threads * unroll), threads};
  return call;
}

}  // namespace

Step map_step(const Body& body) {
  std::optional<KernelCall> tiled = transposing_kernel(body);
  return {.family = "map",
          .bytes = body.bytes(),
          .flops = body.flops(),
          .demands = demands_of(body),
          .call = tiled ? std::move(*tiled) : flat_kernel(body)};
}

}  // namespace warpfuse
