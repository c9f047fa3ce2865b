// A small map rides in the launch of another kernel, whose grid gets a few more blocks for it
// (horizontal fusion). No skeleton reads the grid's size, so any kernel can be the host.
#include <algorithm>
#include <cstring>

#include "kernels/map/map.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Their blocks take as much of an SM as the host's do, so more would need several waves.
constexpr std::int64_t most_riding_threads = 1 << 15;
/// Half of what a launch may pass.
constexpr std::size_t most_riding_bytes = 16 * 1024;

}  // namespace

bool add_rider(const Step& rider, Step& host) {
  const auto* own = std::get_if<KernelCall>(&rider.call);
  auto* call = std::get_if<KernelCall>(&host.call);
  if (own == nullptr || call == nullptr || own->riding_threads == 0 || host.gate) return false;
  Launch& launch = call->launch;
  const std::int64_t blocks =
      round_up(ceil_div(own->riding_threads, launch.threads), launch.cluster);
  if (own->riding_threads > most_riding_threads || launch.blocks >= 1 << 30 ||
      call->arguments.size() + own->arguments.size() > most_riding_bytes) {
    return false;
  }

  // The host's arguments stay where they are, and so do its tensor maps.
  const auto position = static_cast<int>(call->arguments.size());
  for (const Patch& patch : own->patches)
    call->patches.push_back({position + patch.position, patch.slot});
  std::ranges::copy(own->arguments, std::back_inserter(call->arguments));
  const auto first_block = static_cast<int>(launch.blocks);
  const std::int64_t end = std::ssize(call->arguments);
  call->arguments.resize(
      round_up(end + sizeof(int), call->tensor_maps.empty() ? 8 : TensorMap::bytes));
  std::memcpy(&call->arguments[end], &first_block, sizeof(int));
  launch.blocks += blocks;
  call->riding_threads = 0;

  Entry& entry = call->entry;
  const std::string name = "rider_" + stable_hash(call->source() + own->definition).substr(8);
  call->includes += own->includes;
  call->body +=
      fmt::format(R"(namespace wf::{0} {{

{4}
struct Both {{
  {1} host;
  Body rider;
  int first_block;
}};
static_assert(sizeof(Both) == {2});

WF_DEVICE void run(const Both& both) {{
  const int block = block_index() - both.first_block;
  if (block >= 0) return run_map<1, 1>(both.rider, block * block_threads());
  const auto& arguments = both.host;
  {3}
}}

}}  // namespace wf::{0}

)",
                  name, entry.parameter, call->arguments.size(), entry.statements, own->definition);
  entry.name += "_" + name;
  entry.parameter = fmt::format("wf::{}::Both", name);
  entry.statements = fmt::format("wf::{}::run(arguments);", name);

  host.count_too(rider);
  host.sharing = Step::Sharing::none;
  for (const std::string& operation : rider.operations) {
    if (std::ranges::count(host.operations, operation) == 0) host.operations.push_back(operation);
  }
  return true;
}

}  // namespace warpfuse
