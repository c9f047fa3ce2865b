// Several map steps in one launch. See `Batch` in map.cuh.
#include <bit>
#include <cstring>

#include "kernels/map/map.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

constexpr std::size_t max_batch = 64;
/// Half of what a launch may pass.
constexpr std::size_t max_batch_bytes = 16 * 1024;

}  // namespace

std::size_t batch_capacity(const KernelCall& call) {
  const bool fits = call.entry == "warpfuse_map" && call.launch.blocks < 1 << 24;
  return fits ? std::bit_floor(std::min(max_batch, max_batch_bytes / call.arguments.size())) : 0;
}

Step batched_step(const std::vector<const Step*>& steps) {
  KernelCall batch = std::get<KernelCall>(steps[0]->call);
  const std::size_t capacity = batch_capacity(batch);
  const std::size_t body_bytes = batch.arguments.size();
  const std::string_view parameter = "wf::Body)";
  batch.source.replace(batch.source.rfind(parameter), parameter.size(), "Bodies)");
  batch.source.insert(batch.source.rfind("WF_KERNEL"),
                      fmt::format("using Bodies = wf::Batch<wf::Body, {}>;\n", capacity));
  batch.arguments.assign(capacity * (body_bytes + sizeof(int)), {});
  batch.patches.clear();
  batch.launch.blocks = 0;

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
    merged.bytes += steps[i]->bytes;
    merged.flops += steps[i]->flops;
    merged.demands.add(steps[i]->demands);
  }
  std::memcpy(batch.arguments.data() + capacity * body_bytes, starts.data(),
              capacity * sizeof(int));
  merged.call = std::move(batch);
  return merged;
}

}  // namespace warpfuse
