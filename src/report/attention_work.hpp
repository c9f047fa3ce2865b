// How much of an attention step's work is left by its mask. Each `node` is the attention family's
// Kernel.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "device/device.hpp"
#include "graph/node.hpp"
#include "warpfuse/program.hpp"

namespace warpfuse {

/// The tiles of queries, or of keys, that its blocks share out.
std::int64_t attention_tiles(const Node& node);

struct Visible {
  double scores = 1;  // the share that the mask and the lengths show
  double keys = 1;    // the share that some query sees
};

/// Evaluates masks on the CPU, at some thousands of evenly spread scores.
class MaskSampler {
 public:
  /// With no device, the call's arrays are not read.
  MaskSampler(const Call& call, Device* device) : call_(call), device_(device) {}

  /// None if that needs arrays which are not at hand, or a large part of the graph.
  std::optional<Visible> visible(const Node& node);

 private:
  Visible evaluate(const Nodes& shares) const;

  const Call& call_;
  Device* device_;
  std::map<Nodes, std::optional<Visible>> known_;  // layers share their mask
};

}  // namespace warpfuse
