#include "cpu/array.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "cpu/parallel.hpp"
#include "graph/narrow_float.hpp"
#include "process/interruption.hpp"
#include "support.hpp"

namespace warpfuse::cpu {
namespace {

template <class To, class From>
To cast(From value) {
  if constexpr (std::floating_point<From> && std::integral<To>) {
    using Limits = std::numeric_limits<To>;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (std::isnan(value)) return 0;
  }
  return static_cast<To>(value);
}

// How each type lies in memory.

template <class T>
struct Plain {
  using Stored = T;
  T decode(T stored) const { return stored; }
  T encode(auto value) const { return cast<T>(value); }
};

struct Truth {
  using Stored = std::uint8_t;
  bool decode(Stored stored) const { return stored != 0; }
  Stored encode(auto value) const { return value != 0 ? 1 : 0; }
};

template <class Bits>
struct Narrow {
  using Stored = Bits;
  DType dtype;
  float decode(Bits stored) const { return decode_narrow(dtype, stored); }
  Bits encode(auto value) const { return encode_narrow(dtype, static_cast<float>(value)); }
};

template <class Work>
void with_format(DType dtype, const Work& work) {
  switch (dtype) {
    case bool_: return work(Truth{});
    case int8: return work(Plain<std::int8_t>{});
    case uint8: return work(Plain<std::uint8_t>{});
    case int32: return work(Plain<std::int32_t>{});
    case int64: return work(Plain<std::int64_t>{});
    case float8_e4m3fn:
    case float8_e5m2: return work(Narrow<std::uint8_t>{dtype});
    case float16:
    case bfloat16: return work(Narrow<std::uint16_t>{dtype});
    case float32: return work(Plain<float>{});
    case float64: return work(Plain<double>{});
  }
}

}  // namespace

Array Array::allocate(DType dtype, const Shape& shape) {
  const std::int64_t bytes = element_count(shape) * itemsize(dtype);
  const std::shared_ptr<void> memory(std::malloc(std::max<std::int64_t>(bytes, 1)), std::free);
  if (!memory)
    fail("out of memory: cannot allocate {} bytes on the CPU for the shape {}", bytes, shape);
  return {dtype, shape, row_major_strides(shape), static_cast<std::byte*>(memory.get()), memory};
}

bool Array::is_row_major() const {
  std::int64_t expected = 1;
  for (auto axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

Array Array::view(const Shape& view_shape, const AxisMap& axes) const {
  Array result{dtype, view_shape, Strides(view_shape.size()), data, owner};
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    result.data += axes[axis].start * strides[axis] * itemsize(dtype);
    if (axes[axis].axis >= 0) result.strides[axes[axis].axis] += axes[axis].step * strides[axis];
  }
  return result;
}

void Array::locate(std::int64_t first, int count, Offsets& offsets) const {
  // The last axes make evenly spaced runs, as far out as their strides chain.
  int outer = static_cast<int>(shape.size());
  std::int64_t run = 1;
  std::int64_t stride = 0;
  for (; outer > 0; run *= shape[--outer]) {
    if (run == 1) stride = strides[outer - 1];
    if (shape[outer - 1] != 1 && strides[outer - 1] != run * stride) break;
  }
  std::int64_t row = first / run;
  std::int64_t column = first % run;
  for (int done = 0; done < count; ++row, column = 0) {
    std::int64_t offset = column * stride;
    std::int64_t rest = row;
    for (int axis = outer - 1; rest > 0; rest /= shape[axis--]) {
      offset += rest % shape[axis] * strides[axis];
    }
    const auto end = static_cast<int>(std::min<std::int64_t>(count, done + run - column));
    for (; done < end; ++done, offset += stride) offsets[done] = offset;
  }
}

template <class T>
void Array::read_at(const std::int64_t* offsets, int count, T* values) const {
  with_format(dtype, [=, base = data]<class Format>(Format format) {
    for (int i = 0; i < count; ++i) {
      typename Format::Stored stored;
      std::memcpy(&stored, base + offsets[i] * std::int64_t{sizeof stored}, sizeof stored);
      values[i] = cast<T>(format.decode(stored));
    }
  });
}

template <class T>
void Array::write_at(const std::int64_t* offsets, int count, const T* values) const {
  with_format(dtype, [=, base = data](auto format) {
    for (int i = 0; i < count; ++i) {
      const auto stored = format.encode(values[i]);
      std::memcpy(base + offsets[i] * std::int64_t{sizeof stored}, &stored, sizeof stored);
    }
  });
}

template void Array::read_at(const std::int64_t*, int, float*) const;
template void Array::read_at(const std::int64_t*, int, double*) const;
template void Array::read_at(const std::int64_t*, int, std::int64_t*) const;
template void Array::write_at(const std::int64_t*, int, const float*) const;
template void Array::write_at(const std::int64_t*, int, const double*) const;
template void Array::write_at(const std::int64_t*, int, const std::int64_t*) const;

void for_each_chunk(std::int64_t begin, std::int64_t end, const ChunkWork& work) {
  for (std::int64_t first = begin; first < end; first += chunk_size) {
    check_interruption();
    work(first, static_cast<int>(std::min<std::int64_t>(chunk_size, end - first)));
  }
}

void for_each_chunk_in_parallel(std::int64_t size, const ChunkWork& work) {
  parallel_for(size, 1,
               [&](std::int64_t begin, std::int64_t end) { for_each_chunk(begin, end, work); });
}

void copy(const Array& from, const Array& to) {
  in_working_type(from.dtype, [&]<class T>(T) {
    for_each_chunk_in_parallel(from.size(), [&](std::int64_t first, int count) {
      Chunk<T> values;
      from.read(first, count, values.data());
      to.write(first, count, values.data());
    });
  });
}

Array dense(const Array& array, DType dtype) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(array.data) % itemsize(dtype) == 0;
  if (array.dtype == dtype && array.is_row_major() && aligned) return array;
  Array result = Array::allocate(dtype, array.shape);
  copy(array, result);
  return result;
}

}  // namespace warpfuse::cpu
