// Batches of matrices as tensor copies see them.
#pragma once

#include <optional>

#include "step/layout.hpp"

namespace warpfuse {

struct TiledArray {
  Address address;
  TensorMap map;                 // but for its box
  std::int64_t inner_batch = 1;  // the length of the batch's inner axis, even if it is broadcast
  bool row_major = true;
};

/// A buffer of 8- to 32-bit elements and of shape [batch..., rows, columns], if tensor copies can
/// read it.
std::optional<TiledArray> as_tiled(const Buffer& buffer, const Shape& shape);

/// Whether a skeleton can store each row of `shape` there in vectors of eight 16-bit elements.
bool has_vector_rows(const Buffer& buffer, const Shape& shape);

/// TMA, with either axis contiguous, or only the last. Copies have rows of whole cache lines.
extern const Reader tma_reader, tma_row_reader;

}  // namespace warpfuse
