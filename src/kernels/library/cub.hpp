// Scans and sorts as calls of CUB.
#pragma once

#include "graph/node.hpp"
#include "graph/row_methods.hpp"

namespace warpfuse {

inline Rows along_last_axis(const Shape& shape) {
  return {element_count(shape) / shape.back(), shape.back()};
}

/// For a Scan or an Argsort. Only with a GPU can CUB say what it needs, so this is a bound.
std::int64_t cub_scratch_bytes(const Node& node);

}  // namespace warpfuse
