// What the copy engine and the tensor cores do to memory. When they do it is the cluster's
// business.
#pragma once

#include <array>
#include <vector>

#include "emulator/global_memory.hpp"
#include "step/step.hpp"

namespace warpfuse::emulator {

/// What stands in a kernel's arguments for a tensor map.
struct EncodedMap {
  const char* array;
  const TensorMap* map;  // which outlives the launch

  /// Replaces the address in the arguments. Throws for what the driver would refuse.
  static void encode(const TensorMap& map, std::byte* arguments);

  int box_bytes() const { return map->box_rows * 128; }
  /// A box's bytes, swizzled for this offset in shared memory, with zeros past the array's edges.
  std::vector<char> read_box(const int* corner, int pixel_axes, int offset,
                             const GlobalMemory& global) const;

 private:
  /// Where each row of a box starts; null for one that lies outside the array.
  std::vector<const char*> tiled_rows(const int* corner) const;
  std::vector<const char*> im2col_rows(const int* corner) const;
};

/// One warp's share of a wgmma: 16 rows.
struct WarpProduct {
  const char* shared_memory = nullptr;
  int warp = 0;                   // in its warpgroup
  std::array<Product, 32> lanes;  // alike but for their registers

  /// Throws unless the lanes agree and the descriptors are of a kind that is modelled.
  std::vector<Touch> touches() const;
  void compute() const;
};

/// One lane's part in an ldmatrix.
struct LaneMatrices {
  unsigned* words = nullptr;
  std::array<std::uint16_t, 8> row{};  // that it named
};
void spread_matrices(const std::array<LaneMatrices, 32>& lanes, bool transposed);

/// mma.sync.
void add_fragments(const std::array<LaneProduct, 32>& lanes);

}  // namespace warpfuse::emulator
