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
  source.print_pass(0, "", "");
  KernelCall call = source.finish("map", fmt::format("run_map<{}, {}>", threads, unroll), threads);
  call.launch = {ceil_div(packs, threads * unroll), threads};
  return call;
}

std::vector<Step> map_steps(const Body& body) {
  Step step = step_of(body, "map");
  note_accesses(body, step);
  std::optional<KernelCall> tiled = transposing_kernel(body);
  KernelCall call = tiled ? std::move(*tiled) : flat_kernel(body);
  const bool batches = !tiled && call.launch.blocks < 1 << 24;
  step.sharing = batches ? Step::Sharing::launch : Step::Sharing::order;
  step.call = std::move(call);
  return {std::move(step)};
}

std::vector<Choice> map_choices(const Task& task) {
  if (!task.body || task.body->reduced_axes() != 0) return {};
  return {{memory_clocks(task.body->bytes()), [&] { return map_steps(*task.body); }}};
}

}  // namespace

extern const Family map_family{.choices = map_choices, .merge = batch_maps};

}  // namespace warpfuse
