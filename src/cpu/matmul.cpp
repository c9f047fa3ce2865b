// The only file that includes Eigen, which is slow to compile.
#include <Eigen/Core>
#include <algorithm>

#include "cpu/operations.hpp"
#include "cpu/parallel.hpp"
#include "math/blocks.hpp"
#include "math/products.hpp"
#include "process/interruption.hpp"
#include "support.hpp"

namespace warpfuse::cpu {
namespace {

template <class T>
using Rows = Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>;

/// Matrix `number` of a dense array.
template <class T>
Rows<T> matrix_of(const Array& x, std::int64_t number) {
  const std::int64_t rows = x.shape[x.shape.size() - 2], columns = x.shape.back();
  return {reinterpret_cast<T*>(x.data) + number * rows * columns, rows, columns};
}

/// Operand `i` times its scales, if it has any, as a dense array of `dtype`.
Array dequantized(Operands x, int i, DType dtype) {
  if (x.size() == 2 || x[Product::first_scales + i].shape.empty()) return dense(x[i], dtype);
  Array result = Array::allocate(float32, x[i].shape);
  copy(x[i], result);
  const Array all_scales = dense(x[Product::first_scales + i], float32);
  const std::int64_t height = matrix_of<float>(result, 0).rows();
  parallel_for(result.size() / result.shape.back(), result.shape.back(),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t row = begin; row < end; ++row) {
                   Rows<float> values = matrix_of<float>(result, row / height);
                   const Rows<float> scales = matrix_of<float>(all_scales, row / height);
                   const std::int64_t down = row % height / block_length(height, scales.rows());
                   const std::int64_t width = block_length(values.cols(), scales.cols());
                   for (std::int64_t column = 0; column < values.cols(); ++column) {
                     values(row % height, column) *= scales(down, column / width);
                   }
                 }
               });
  return result;
}

/// Some rows of one product, over a range of k.
struct Task {
  std::int64_t a = 0, b = 0, c = 0;  // matrices
  std::int64_t top = 0, rows = 0;
  std::int64_t first_k = 0, k = 0;
};

std::vector<Task> tasks_of(const kind::Matmul& how, Operands x, const Shape& result) {
  using enum kind::Matmul::Control;
  // A fixed height keeps the bits the same for any number of threads.
  constexpr std::int64_t height = 128;
  std::vector<Task> tasks;
  const auto add = [&](Task whole) {
    for (const std::int64_t end = whole.top + whole.rows; whole.top < end; whole.top += height) {
      whole.rows = std::min(height, end - whole.top);
      tasks.push_back(whole);
    }
  };
  const std::int64_t m = result[result.size() - 2], k = x[0].shape.back();
  std::int64_t start = 0, end = 0;
  for (std::int64_t i = 0; how.control != none && i < x[Product::control_operand].size();
       ++i, start = end) {
    x[Product::control_operand].read(i, 1, &end);
    add(how.control == groups_rows ? Task{0, i, 0, start, end - start, 0, k}
                                   : Task{0, 0, i, 0, m, start, end - start});
  }
  if (how.control == groups_rows) add({.top = end, .rows = m - end});
  for (std::int64_t i = 0; how.control == none && i < x[0].size() / (m * k); ++i)
    add({i, i, i, 0, m, 0, k});
  return tasks;
}

/// All three are dense arrays of T.
template <class T>
void multiply(const std::vector<Task>& tasks, const Array& a, const Array& b, const Array& c) {
  // Eigen cannot be interrupted, so it gets about 2^30 multiplications at a time.
  const std::int64_t columns = c.shape.back();
  const std::int64_t width = round_up(ceil_div(1 << 23, a.shape.back()), 64);
  const std::int64_t cost = ceil_div(c.size() / std::ssize(tasks) * a.shape.back(), 16);
  parallel_for(std::ssize(tasks), std::max<std::int64_t>(cost, 1),
               [&](std::int64_t begin, std::int64_t end) {
                 for (const Task& task : std::span(tasks).subspan(begin, end - begin)) {
                   for (std::int64_t left = 0; left < columns; left += width) {
                     check_interruption();
                     const std::int64_t count = std::min(width, columns - left);
                     matrix_of<T>(c, task.c).block(task.top, left, task.rows, count).noalias() =
                         matrix_of<T>(a, task.a).block(task.top, task.first_k, task.rows, task.k) *
                         matrix_of<T>(b, task.b).block(task.first_k, left, task.k, count);
                   }
                 }
               });
}

}  // namespace

void matmul(const kind::Matmul& how, Operands operands, const Array& result) {
  const DType dtype = compute_type(result.dtype);
  const Array sums = dtype == result.dtype ? result : Array::allocate(dtype, result.shape);
  (dtype == float64 ? multiply<double> : multiply<float>)(tasks_of(how, operands, result.shape),
                                                          dequantized(operands, 0, dtype),
                                                          dequantized(operands, 1, dtype), sums);
  if (dtype != result.dtype) copy(sums, result);
}

}  // namespace warpfuse::cpu
