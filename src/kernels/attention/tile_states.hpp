// Tells from a mask which tiles of scores are empty, partial or full.
#pragma once

#include "math/rules.hpp"

namespace warpfuse {

struct TileGrid {
  Shape space;               // [batch, heads, queries, keys]
  std::int64_t queries = 1;  // in a tile
  std::int64_t keys = 1;
  /// Whether a pass over every score's place is worth it, where nothing cheaper decides.
  bool may_scan = true;
  NodePtr lengths;  // if paged: the mask is never asked about a position past its sequence's end
};

/// 0, 1 or 2 for the tile whose numbers are the last two coordinates. In doubt, a tile is partial.
Expr tile_states(const NodePtr& mask, std::span<const NodePtr> captured, const TileGrid& grid);

}  // namespace warpfuse
