// Follows the split axis from the arguments to the results. That decides what the chunks work
// through, and what is refused. It does not decide what they read: restate.hpp does.
#pragma once

#include <string>
#include <unordered_map>

#include "chunked/box.hpp"
#include "graph/node.hpp"

namespace warpfuse::chunks {

/// The axis of a value that the split axis has become.
struct Cut {
  int axis = 0;
  // It advances by so many positions for so many slices of the first array: 1 for 2 in `x[::2]`.
  std::int64_t positions = 1;
  std::int64_t slices = 1;
};

/// Something that the chunks work through: an output, or the terms of a total.
struct Sweep {
  NodePtr node;  // the output; or the Reduce, Matmul or Scatter that sums over the split axis
  Cut cut;       // of the output, or of that node's terms
  std::int64_t length = 0;
  int output = -1;  // none for a total

  /// Its positions in each chunk of so many slices.
  std::int64_t step(std::int64_t slices) const;
  /// Empty once it has ended.
  Range range(std::int64_t chunk, std::int64_t slices) const;
};

struct Cuts {
  Graph graph;
  Nodes order;
  int axis = 0;  // of the first array
  std::unordered_map<const Node*, Cut> of;
  std::vector<Sweep> sweeps;
  std::vector<int> late_outputs;  // made after the last chunk
  std::int64_t grain = 1;         // in chunks of a multiple of this, all sweeps keep in step
  std::string why_not_all;        // why only the first of several equally long arrays leads

  std::int64_t chunk_count(std::int64_t slices) const;
};

/// Throws, with the reason, if the function cannot be split along this axis of its first array.
Cuts find_cuts(const Graph& graph, int axis);

}  // namespace warpfuse::chunks
