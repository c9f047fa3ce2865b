// Restates a graph for one chunk, by pushing boxes back from its results to its arguments.
//
// Each rule is exact for any box, so halos, edges and the other arrays' parts are simply what the
// boxes come to. What differs between chunks is kept out of the graph: those in the middle share
// one.
#pragma once

#include "chunked/cuts.hpp"

namespace warpfuse::chunks {

/// Part of an input or output on the host, or else a whole total, which stays on the device.
struct Region {
  bool is_total = false;
  int array = 0;
  DType dtype{};
  Box box;

  std::int64_t bytes() const { return volume(box) * itemsize(dtype); }
  auto operator<=>(const Region&) const = default;
};

/// The arguments of one chunk's graph.
struct Binding {
  std::vector<Region> reads;
  std::vector<Region> writes;
  std::vector<double> offsets;  // positions in whole arrays; they follow the function's own floats
};

struct Restated {
  Graph graph;
  Binding binding;
};

/// Writes this chunk of each swept output, and adds its terms to each total.
Restated restate_chunk(const Cuts& cuts, std::int64_t chunk, std::int64_t slices);
/// Makes the late outputs, from the totals.
Restated restate_ending(const Cuts& cuts);

}  // namespace warpfuse::chunks
