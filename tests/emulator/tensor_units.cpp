#include "emulator/tensor_units.hpp"

#include <algorithm>
#include <cstring>

#include <bit>
#include <cmath>
#include "emulator/violation.hpp"
#include "graph/narrow_float.hpp"

namespace warpfuse::emulator {
namespace {

constexpr int row_bytes = 128;

/// The 128-byte swizzle, which works on shared-memory addresses.
int swizzled(int address) { return address ^ (address >> 3 & 0x70); }

DType dtype_of(Element element) {
  static constexpr std::array types = {float16, bfloat16, float8_e4m3fn, float8_e5m2, int8};
  return types.at(static_cast<std::size_t>(element));
}

/// The value of every bit pattern. A product decodes thousands, and a table is quicker at that.
const float* values_of(Element element) {
  static const auto tables = [] {
    std::array<std::vector<float>, 5> all;
    for (std::size_t i = 0; i < all.size(); ++i) {
      const DType dtype = dtype_of(static_cast<Element>(i));
      for (int bits = 0; bits < 1 << 8 * itemsize(dtype); ++bits) {
        all[i].push_back(dtype == int8 ? static_cast<signed char>(bits)
                                       : decode_narrow(dtype, bits));
      }
    }
    return all;
  }();
  return tables.at(static_cast<std::size_t>(element)).data();
}

/// Where a descriptor puts element `k` of row (or, for B, column) `i`.
struct Descriptor : Tile {
  DType dtype = dtype_of(element);
  int size = itemsize(dtype);
  const float* values = values_of(element);

  int field(int position) const { return static_cast<int>(descriptor >> position & 0x3fff) * 16; }
  int address(int i, int k) const {
    const int start = field(0), leading = field(16), stride = field(32);
    return swizzled(transposed
                        ? start + i / 64 * leading + k / 8 * stride + k % 8 * row_bytes + i % 64 * 2
                        : start + i / 8 * stride + i % 8 * row_bytes + k * size);
  }

  void add_touches(const char* memory, int first, int count, std::vector<Touch>& touches) const {
    if (descriptor >> 46 != 1 << 16) violate("uses a descriptor other than the 128-byte swizzle's");
    for (int i = first; i < first + count; i += transposed ? 8 : 1) {
      for (int k = 0; k < 32 / size; k += transposed ? 1 : 16 / size) {
        touches.push_back({Access::read, memory + address(i, k), 16, 16});
      }
    }
  }

  float read(const char* memory, int i, int k) const {
    const char* at = memory + address(i, k);
    if (size == 1) return values[static_cast<unsigned char>(*at)];
    std::uint16_t bits = 0;
    std::memcpy(&bits, at, sizeof bits);
    return values[bits];
  }
};

/// Tensor cores truncate their sums, and those of FP8 to about 14 bits.
float truncated(double sum, DType dtype) {
  const int dropped = 53 - (itemsize(dtype) == 1 ? 14 : 24);
  return static_cast<float>(
      std::isnan(sum)
          ? sum
          : std::bit_cast<double>(std::bit_cast<std::uint64_t>(sum) >> dropped << dropped));
}

/// Adds to one element of an accumulator; or, unless `keep`, replaces it.
void add_to(const auto& lanes, int row, int column, double term, DType operands, bool keep = true) {
  void* registers = lanes[row % 8 * 4 + column % 8 / 2].sums;
  const int index = column / 8 * 4 + row / 8 * 2 + column % 2;
  if (operands == int8) {
    int& sum = static_cast<int*>(registers)[index];
    sum = (keep ? sum : 0) + static_cast<int>(term);
  } else {
    float& sum = static_cast<float*>(registers)[index];
    sum = truncated((keep ? sum : 0) + term, operands);
  }
}

/// How many values a corner or an offset can take.
int im2col_range(const TensorMap& map) {
  return map.im2col.size() == 1 ? 1 << 16 : map.im2col.size() == 2 ? 1 << 8 : 1 << 5;
}

bool is_valid_im2col(const TensorMap& map) {
  const int half = im2col_range(map) / 2;
  std::int64_t pixels = 1;
  for (const auto [length, lower, upper, stride] : map.im2col) {
    if (length < 1 || std::min(lower, upper) < -half || std::max(lower, upper) >= half ||
        length + upper <= lower || stride < 1 || stride > 8) {
      return false;
    }
    pixels *= length;
  }
  return map.im2col.size() <= 3 && map.lengths[1] % pixels == 0 &&
         pixels * map.strides[0] >> 40 == 0;
}

}  // namespace

void EncodedMap::encode(const TensorMap& map, std::byte* arguments) {
  static_assert(sizeof(EncodedMap) <= TensorMap::bytes);
  EncodedMap encoded{nullptr, &map};
  std::memcpy(static_cast<void*>(&encoded.array), arguments + map.position, sizeof(char*));
  const auto bad_length = [](std::int64_t length) { return length < 1 || length > 1LL << 32; };
  const auto bad_stride = [](std::int64_t bytes) { return bytes % 16 != 0 || bytes >> 40 != 0; };
  if (reinterpret_cast<std::uintptr_t>(encoded.array) % 16 != 0 || map.position % 64 != 0 ||
      map.box_rows < 1 || map.box_rows > 256 || std::ranges::any_of(map.lengths, bad_length) ||
      std::ranges::any_of(map.strides, bad_stride) || !is_valid_im2col(map)) {
    fail("the tensor map at byte {} of the arguments breaks the driver's limits", map.position);
  }
  std::memcpy(arguments + map.position, &encoded, sizeof encoded);
}

std::vector<const char*> EncodedMap::tiled_rows(const int* corner) const {
  std::vector<const char*> rows(map->box_rows);
  const auto inside = [&](int axis, std::int64_t at) { return at >= 0 && at < map->lengths[axis]; };
  for (int row = 0; row < map->box_rows && inside(2, corner[2]) && inside(3, corner[3]); ++row) {
    if (!inside(1, corner[1] + row)) continue;
    rows[row] = array + (corner[1] + row) * map->strides[0] + corner[2] * map->strides[1] +
                corner[3] * map->strides[2];
  }
  return rows;
}

std::vector<const char*> EncodedMap::im2col_rows(const int* corner) const {
  const auto& axes = map->im2col;
  const int rank = static_cast<int>(axes.size());
  std::vector<std::int64_t> at(corner + 1, corner + rank + 2);  // the last is the image
  const int* offsets = corner + rank + 2;
  for (int i = 0; i < rank; ++i) {
    if (at[i] < axes[i].lower || at[i] >= axes[i].length + axes[i].upper)
      violate("starts an im2col box at pixel {}, outside its map's corners", at[i]);
    if (offsets[i] < 0 || offsets[i] >= im2col_range(*map))
      violate("gives an im2col box the offset {}, which is out of range", offsets[i]);
  }
  std::vector<const char*> rows(map->box_rows);
  for (const char*& row : rows) {
    std::int64_t pixel = at[rank];
    bool inside = pixel >= 0;
    for (int i = rank - 1; i >= 0; --i) {
      inside &= at[i] + offsets[i] >= 0 && at[i] + offsets[i] < axes[i].length;
      pixel = pixel * axes[i].length + at[i] + offsets[i];
    }
    if (inside && pixel < map->lengths[1]) row = array + pixel * map->strides[0];
    int i = 0;
    for (; i < rank && (at[i] += axes[i].stride) >= axes[i].length + axes[i].upper; ++i)
      at[i] = axes[i].lower;
    if (i == rank) ++at[rank];
  }
  return rows;
}

std::vector<char> EncodedMap::read_box(const int* corner, int pixel_axes, int offset,
                                       const GlobalMemory& global) const {
  if (pixel_axes != std::ssize(map->im2col)) violate("copies by a tensor map of another kind");
  const int size = map->element_bytes;
  const int chunk_elements = 16 / size;
  if (corner[0] % chunk_elements != 0)
    violate("starts a box at element {}, which is not aligned", corner[0]);
  std::vector<char> box(box_bytes());
  const auto rows = pixel_axes > 0 ? im2col_rows(corner) : tiled_rows(corner);
  for (int row = 0; row < map->box_rows; ++row) {
    for (int column = 0; rows[row] != nullptr && column < map->box_width();
         column += chunk_elements) {
      const std::int64_t first = corner[0] + column;
      if (first < 0 || first >= map->lengths[0]) continue;
      const Touch chunk{Access::read, rows[row] + size * first,
                        size * std::min<std::int64_t>(chunk_elements, map->lengths[0] - first), 16};
      global.check(chunk);
      std::memcpy(&box[swizzled(offset + row * row_bytes + size * column) - offset], chunk.address,
                  chunk.bytes);
    }
  }
  return box;
}

std::vector<Touch> WarpProduct::touches() const {
  const Product& how = lanes[0];
  for (const Product& lane : lanes) {
    if (lane.a.descriptor != how.a.descriptor || lane.b.descriptor != how.b.descriptor ||
        lane.keep != how.keep || lane.columns != how.columns) {
      violate("starts a product that differs from those of the other lanes");
    }
  }
  std::vector<Touch> touches;
  if (how.pairs == nullptr) {
    Descriptor{how.a}.add_touches(shared_memory, 16 * warp, 16, touches);
  }
  Descriptor{how.b}.add_touches(shared_memory, 0, how.columns, touches);
  return touches;
}

void WarpProduct::compute() const {
  const Product& how = lanes[0];
  const Descriptor a{how.a}, b{how.b};
  const int depth = 32 / a.size;
  std::array<std::array<double, 16>, 32> left{};  // by k, then by row
  for (int k = 0; k < depth; ++k) {
    for (int row = 0; row < 16; ++row) {
      const unsigned* pairs = lanes[row % 8 * 4 + k % 8 / 2].pairs;
      left[k][row] = pairs == nullptr
                         ? a.read(shared_memory, 16 * warp + row, k)
                         : decode_narrow(a.dtype, pairs[k / 8 * 2 + row / 8] >> k % 2 * 16);
    }
  }
  for (int column = 0; column < how.columns; ++column) {
    std::array<double, 16> sums{};
    for (int k = 0; k < depth; ++k) {
      const double right = b.read(shared_memory, column, k);
#pragma GCC unroll 16  // keeps the sums in registers
      for (int row = 0; row < 16; ++row) sums[row] += left[k][row] * right;
    }
    for (int row = 0; row < 16; ++row) {
      add_to(lanes, row, column, sums[row], a.dtype, how.keep);
    }
  }
}

void spread_matrices(const std::array<LaneMatrices, 32>& lanes, bool transposed) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int square = 0; square < 4; ++square) {
      const auto element = [&](int side) -> unsigned {
        const int row = lane / 4, column = lane % 4 * 2 + side;
        return transposed ? lanes[8 * square + column].row[row]
                          : lanes[8 * square + row].row[column];
      };
      lanes[lane].words[square] = element(1) << 16 | element(0);
    }
  }
}

void add_fragments(const std::array<LaneProduct, 32>& lanes) {
  const DType dtype = dtype_of(lanes[0].a_element);
  const int bits = 8 * itemsize(dtype), per_word = 32 / bits;
  const float *of_a = values_of(lanes[0].a_element), *of_b = values_of(lanes[0].b_element);
  std::array<std::array<double, 16>, 32> left, right;  // by k, then by line
  for (int lane = 0; lane < 32; ++lane) {
    for (int word = 0; word < 4; ++word) {
      for (int i = 0; i < per_word; ++i) {
        const auto k = [&](int half) { return (4 * half + lane % 4) * per_word + i; };
        const auto code = [&](const unsigned* words) {
          return words[word] >> i * bits & ((1U << bits) - 1);
        };
        left[k(word / 2)][word % 2 * 8 + lane / 4] = of_a[code(lanes[lane].a)];
        right[k(word % 2)][word / 2 * 8 + lane / 4] = of_b[code(lanes[lane].b)];
      }
    }
  }
  for (int column = 0; column < 16; ++column) {
    std::array<double, 16> sums{};
    for (int k = 0; k < 8 * per_word; ++k) {
#pragma GCC unroll 16
      for (int row = 0; row < 16; ++row) sums[row] += left[k][row] * right[k][column];
    }
    for (int row = 0; row < 16; ++row) add_to(lanes, row, column, sums[row], dtype);
  }
}

}  // namespace warpfuse::emulator
