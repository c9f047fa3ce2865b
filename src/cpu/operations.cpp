#include "cpu/operations.hpp"

#include <cmath>

#include "cpu/parallel.hpp"
#include "graph/scalar_math.hpp"
#include "math/checks.hpp"
#include "support.hpp"

namespace warpfuse::cpu {
namespace {

/// The elements of operand 0 that a chunk of a gather or scatter touches.
struct Addressing {
  Addressing(const AxisMap& axes, OutOfRange out_of_range, Operands operands, const Shape& shape)
      : axes(axes),
        out_of_range(out_of_range),
        operands(operands),
        origin(operands[0].view(shape, axes)) {}

  /// Offsets from `origin`, in an array laid out as operand 0. Zero where `valid` is false.
  void locate(std::int64_t first, int count, Offsets& offsets, Chunk<bool>& valid) const {
    origin.locate(first, count, offsets);
    valid.fill(true);
    for (std::size_t axis = 0; axis < axes.size(); ++axis) {
      if (axes[axis].index < 0) continue;
      const std::int64_t length = operands[0].shape[axis];
      Chunk<std::int64_t> indices;
      operands[axes[axis].index].read(first, count, indices.data());
      for (int i = 0; i < count; ++i) {
        std::int64_t index = indices[i];
        if (out_of_range != OutOfRange::ignore) {
          if (index < (out_of_range == OutOfRange::raise ? -length : 0) || index >= length) {
            throw Error(describe_miss(out_of_range, std::to_string(index), length));
          }
          if (index < 0) index += length;
        }
        valid[i] = valid[i] && index >= 0 && index < length;
        offsets[i] = valid[i] ? offsets[i] + index * operands[0].strides[axis] : 0;
      }
    }
  }

  const AxisMap& axes;
  OutOfRange out_of_range;
  Operands operands;
  Array origin;
};

/// One reduction in progress. T is double or int64, so float32 sums lose nothing on the way.
template <class T>
struct Accumulator {
  T value{};
  std::int64_t position = 0;  // of the extremum
  std::int64_t seen = 0;

  void add(Reduction reduction, T next) {
    const std::int64_t here = seen++;
    if (here == 0) {
      value = reduction == Reduction::sum ? next + 0 : next;  // a sum is never -0
      return;
    }
    switch (reduction) {
      case Reduction::sum:
        value = static_cast<T>(scalar::wraps(value) + scalar::wraps(next));
        return;
      case Reduction::prod:
        value = static_cast<T>(scalar::wraps(value) * scalar::wraps(next));
        return;
      case Reduction::max: value = scalar::maximum(value, next); return;
      case Reduction::min: value = scalar::minimum(value, next); return;
      case Reduction::argmax:
      case Reduction::argmin:
        if (std::isnan(value)) return;
        if (std::isnan(next) || (reduction == Reduction::argmax ? next > value : next < value)) {
          value = next;
          position = here;
        }
        return;
      case Reduction::sum_exp:
      case Reduction::squared_deviations: fail("the reference evaluator takes no rewritten graph");
    }
  }
};

/// Reduces each run of `width` elements.
template <class T>
void reduce_rows(Reduction reduction, const Array& rows, std::int64_t width, const Array& result) {
  const bool gives_position = reduction == Reduction::argmax || reduction == Reduction::argmin;
  parallel_for(result.size(), width, [&](std::int64_t row, std::int64_t end) {
    Accumulator<T> total;
    for_each_chunk(row * width, end * width, [&](std::int64_t first, int count) {
      Chunk<T> values;
      rows.read(first, count, values.data());
      for (int i = 0; i < count; ++i) {
        total.add(reduction, values[i]);
        if (total.seen < width) continue;
        if (gives_position) {
          result.write_at(&row, 1, &total.position);
        } else {
          result.write_at(&row, 1, &total.value);
        }
        total = {};
        ++row;
      }
    });
  });
}

}  // namespace

void map(Op op, Operands operands, const Array& result) {
  in_working_type(operands.back().dtype, [&]<class T>(T) {
    const CpuLoop<T> loop = std::get<CpuLoop<T>>(info(op).cpu);
    for_each_chunk_in_parallel(result.size(), [&](std::int64_t first, int count) {
      std::array<Chunk<T>, 3> values;
      std::array<const T*, 3> pointers{};
      for (std::size_t i = 0; i < operands.size(); ++i) {
        operands[i].read(first, count, values[i].data());
        pointers[i] = values[i].data();
      }
      Chunk<T> results;
      loop(pointers.data(), results.data(), count);
      result.write(first, count, results.data());
    });
  });
}

void concat(int axis, Operands operands, const Array& result) {
  AxisMap place = identity_axes(result.shape.size());
  for (const Array& part : operands) {
    copy(part, result.view(part.shape, place));
    place[axis].start += part.shape[axis];
  }
}

void gather(const kind::Gather& how, Operands operands, const Array& result) {
  const Addressing source(how.axes, how.out_of_range, operands, result.shape);
  in_working_type(result.dtype, [&]<class T>(T) {
    for_each_chunk_in_parallel(result.size(), [&](std::int64_t first, int count) {
      Offsets offsets;
      Chunk<bool> valid;
      source.locate(first, count, offsets, valid);
      Chunk<T> values;
      source.origin.read_at(offsets.data(), count, values.data());
      for (int i = 0; i < count; ++i) values[i] = valid[i] ? values[i] : 0;
      result.write(first, count, values.data());
    });
  });
}

// On one thread and in row-major order, so that the last value set wins.
void scatter(const kind::Scatter& how, Operands operands, const Array& result) {
  if (how.update == Update::max) fail("the reference evaluator takes no rewritten graph");
  // Narrow floats are added in float32, and rounded once.
  const Array target =
      is_narrow_float(result.dtype) ? Array::allocate(float32, result.shape) : result;
  copy(operands[0], target);
  std::vector<Array> redirected(operands.begin(), operands.end());
  redirected[0] = target;
  const Array& updates = operands[1];
  const Addressing place(how.axes, how.out_of_range, redirected, updates.shape);

  in_working_type(result.dtype, [&]<class T>(T) {
    for_each_chunk(0, updates.size(), [&](std::int64_t first, int count) {
      Offsets offsets;
      Chunk<bool> valid;
      place.locate(first, count, offsets, valid);
      Chunk<T> values;
      updates.read(first, count, values.data());
      for (int i = 0; i < count; ++i) {
        if (!valid[i]) continue;
        if (how.update == Update::add) {
          T old{};
          place.origin.read_at(&offsets[i], 1, &old);
          values[i] = static_cast<T>(scalar::wraps(old) + scalar::wraps(values[i]));
        }
        place.origin.write_at(&offsets[i], 1, &values[i]);
      }
    });
  });
  if (target.data != result.data) copy(target, result);
}

void reduce(Reduction reduction, const Array& x, const Array& result) {
  // With the reduced axes last, each result's elements are a run in row-major order.
  Array rows{x.dtype, {}, {}, x.data};
  for (const bool reduced : {false, true}) {
    for (std::size_t axis = 0; axis < x.shape.size(); ++axis) {
      if ((x.shape[axis] != result.shape[axis]) != reduced) continue;
      rows.shape.push_back(x.shape[axis]);
      rows.strides.push_back(x.strides[axis]);
    }
  }
  const auto run = is_float(x.dtype) ? reduce_rows<double> : reduce_rows<std::int64_t>;
  run(reduction, rows, x.size() / result.size(), result);
}

}  // namespace warpfuse::cpu
