// The shape of a stencil kernel's work: a pure function of the body and the GPU.
#pragma once

#include <optional>

#include "lower/packing.hpp"

namespace warpfuse {

struct StencilTiling {
  /// One of z, y and x.
  struct Direction {
    int axis = -1;  // of the body, if it has one for this
    std::int64_t length = 1;
    int before = 0, after = 0;  // how far the taps reach

    int offset_of(const value::Tap& tap) const {
      return axis < 0 ? 0 : static_cast<int>(tap.offsets[axis]);
    }
  };
  Direction z, y, x;
  /// The first and last of the planes in which some tap is of another row or column.
  int first_shared = 0, last_shared = 0;
  Packing packing;
  bool aligned = false;  // each pack of the windows is one load
  int levels = 1;
  bool mirrors = false;  // a level before the last has a mirroring edge

  bool marches = false;      // or else each thread takes one patch
  int across = 1, down = 1;  // threads
  int rows = 1;              // for each thread
  std::int64_t segment = 1;  // planes of results for each block

  // Of a march.
  int ahead = 1;  // planes being fetched
  int unroll = 1;
  int shared_bytes = 0;
  int resident = 1;  // blocks on an SM

  int stale_packs(int reach) const;
  int tile_packs() const { return across - stale_packs(x.before) - stale_packs(x.after); }
  int tile_rows() const { return down * rows - (levels - 1) * (y.before + y.after); }
  /// How many blocks lie along each axis of the body.
  Shape blocks(const Body& body) const;
};

/// With as many levels as gain, up to `most_levels`.
std::optional<StencilTiling> tile_stencil(const Body& body, int most_levels, const Gpu& gpu);

}  // namespace warpfuse
