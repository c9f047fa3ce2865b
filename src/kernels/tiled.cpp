#include "kernels/tiled.hpp"

#include <algorithm>

#include "kernels/matmul/cublas.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// `axes` are lengths and strides, the innermost first. An outer one may be broadcast.
std::optional<TensorMap> describe(std::array<std::pair<std::int64_t, std::int64_t>, 4> axes,
                                  int element_bytes) {
  if (axes[0].first > 1 && axes[0].second != 1) return std::nullopt;
  TensorMap map{.lengths = {axes[0].first}, .element_bytes = element_bytes};
  for (int axis = 1; axis < 4; ++axis) {
    const auto [length, stride] = axes[axis];
    const bool unused = length == 1 || (stride == 0 && axis > 1);
    const std::int64_t bytes = unused ? vector_bytes : stride * element_bytes;
    if (bytes <= 0 || bytes % vector_bytes != 0 || bytes >= std::int64_t{1} << 40) {
      return std::nullopt;
    }
    map.lengths[axis] = unused ? 1 : length;
    map.strides[axis - 1] = bytes;
  }
  return map;
}

}  // namespace

std::optional<TiledArray> as_tiled(const Buffer& buffer, const Shape& shape) {
  const int element_bytes = itemsize(buffer.dtype);
  const std::int64_t offset = buffer.layout.offset * element_bytes;
  if (buffer.alignment < vector_bytes || offset % vector_bytes != 0) return std::nullopt;
  const std::int64_t rows = shape[shape.size() - 2];
  const std::int64_t columns = shape.back();
  const std::int64_t batch = element_count(shape) / rows / columns;
  for (auto cut = shape.begin(); cut != shape.end() - 1; ++cut) {
    const std::int64_t outer = element_count({shape.begin(), cut});
    const auto strides = buffer.layout.strides_for({outer, batch / outer, rows, columns});
    for (const bool row_major : {true, false}) {
      if (!strides) break;
      std::array axes{std::pair(columns, (*strides)[3]), std::pair(rows, (*strides)[2]),
                      std::pair(batch / outer, (*strides)[1]), std::pair(outer, (*strides)[0])};
      if (!row_major) std::swap(axes[0], axes[1]);
      if (const auto map = describe(axes, element_bytes)) {
        return TiledArray{buffer.start(), *map, batch / outer, row_major};
      }
    }
  }
  return std::nullopt;
}

bool has_vector_rows(const Buffer& buffer, const Shape& shape) {
  const auto strides = buffer.layout.strides_for(shape);
  return strides && buffer.alignment == vector_bytes && strides->back() == 1 &&
         std::all_of(strides->begin(), strides->end() - 1,
                     [](std::int64_t stride) { return stride % 8 == 0; });
}

static Layout padded_layout(const Shape& shape, DType dtype) {
  Shape padded = shape;
  padded.back() =
      round_up(padded.back(), (padded.back() > 256 ? 128 : vector_bytes) / itemsize(dtype));
  return Layout::of(shape, row_major_strides(padded));
}

const Reader tma_reader{
    [](const Buffer& buffer, const Shape& shape) { return as_tiled(buffer, shape).has_value(); },
    lies_by_columns, padded_layout};
const Reader tma_row_reader{[](const Buffer& buffer, const Shape& shape) {
                              const auto tiled = as_tiled(buffer, shape);
                              return tiled && tiled->row_major;
                            },
                            nullptr, padded_layout};

}  // namespace warpfuse
