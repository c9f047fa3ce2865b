// Scans and sorts along the last axis.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/operations.hpp"
#include "cpu/parallel.hpp"
#include "graph/scalar_math.hpp"
#include "process/interruption.hpp"

namespace warpfuse::cpu {
namespace {

/// Calls `work(row, values)` with a copy of each row, as doubles or as int64.
template <class Work>
void for_each_row(const Array& x, std::int64_t cost, const Work& work) {
  const std::int64_t length = x.shape.back();
  const auto in_type = [&]<class T>(T) {
    parallel_for(x.size() / length, length * cost, [&](std::int64_t begin, std::int64_t end) {
      std::vector<T> values(length);
      for (std::int64_t row = begin; row < end; ++row) {
        for_each_chunk(0, length, [&](std::int64_t first, int count) {
          x.read(row * length + first, count, &values[first]);
        });
        work(row, values);
      }
    });
  };
  is_float(x.dtype) ? in_type(0.0) : in_type(std::int64_t{0});
}

template <class T>
void write_row(const Array& result, std::int64_t row, const std::vector<T>& values) {
  const std::int64_t length = result.shape.back();
  for_each_chunk(0, length, [&](std::int64_t first, int count) {
    result.write(row * length + first, count, &values[first]);
  });
}

}  // namespace

void scan(Reduction reduction, const Array& x, const Array& result) {
  using scalar::wraps;
  for_each_row(x, 1, [&]<class T>(std::int64_t row, std::vector<T>& values) {
    std::partial_sum(values.begin(), values.end(), values.begin(), [&](T a, T b) {
      return static_cast<T>(reduction == Reduction::sum ? wraps(a) + wraps(b)
                                                        : wraps(a) * wraps(b));
    });
    write_row(result, row, values);
  });
}

void argsort(bool descending, const Array& x, const Array& result) {
  for_each_row(x, 16, [&]<class T>(std::int64_t row, const std::vector<T>& values) {
    const auto less = [](T a, T b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
    std::vector<std::int64_t> order(values.size());
    std::iota(order.begin(), order.end(), 0);
    std::uint16_t comparisons = 0;
    std::ranges::stable_sort(order, [&](std::int64_t i, std::int64_t j) {
      if (++comparisons == 0) check_interruption();
      return descending ? less(values[j], values[i]) : less(values[i], values[j]);
    });
    write_row(result, row, order);
  });
}

}  // namespace warpfuse::cpu
