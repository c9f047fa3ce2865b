#include "kernels/matmul/cublas.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/views.hpp"

namespace warpfuse {

std::optional<Matrix> as_matrix(const Buffer& buffer, const Shape& shape) {
  const std::int64_t rows = shape[shape.size() - 2];
  const std::int64_t columns = shape.back();
  const int size = itemsize(buffer.dtype);
  const auto strides =
      buffer.layout.strides_for({element_count(shape) / rows / columns, rows, columns});
  if (!strides || buffer.alignment < size) return std::nullopt;

  Matrix matrix{.address = buffer.start(),
                .row_stride = (*strides)[1],
                .column_stride = columns == 1 ? 1 : (*strides)[2],
                .batch_stride = (*strides)[0]};
  if (rows == 1) matrix.row_stride = matrix.column_stride == 1 ? columns : 1;
  const bool row_major = matrix.column_stride == 1 && matrix.row_stride >= columns;
  const bool column_major = matrix.row_stride == 1 && matrix.column_stride >= rows;
  const std::int64_t leading = std::max(matrix.row_stride, matrix.column_stride);
  if ((!row_major && !column_major) || matrix.batch_stride < 0 || !std::in_range<int>(leading)) {
    return std::nullopt;
  }
  const std::int64_t common =
      std::gcd(std::gcd(leading, matrix.batch_stride), buffer.layout.offset);
  matrix.alignment = static_cast<int>(std::gcd(common * size, buffer.alignment));
  return matrix;
}

std::optional<Matrix> as_result(const Buffer& buffer, const Shape& shape) {
  const auto matrix = as_matrix(buffer, shape);
  const bool row_major = matrix && matrix->column_stride == 1 && matrix->row_stride >= shape.back();
  return row_major ? matrix : std::nullopt;
}

bool lies_by_columns(const Node& operand, const Buffer* buffer) {
  const auto matrix = buffer != nullptr ? as_matrix(*buffer, operand.shape) : std::nullopt;
  return matrix ? matrix->column_stride != 1 : transposes(operand);
}

const Reader matrix_reader{
    [](const Buffer& buffer, const Shape& shape) { return as_matrix(buffer, shape).has_value(); },
    lies_by_columns};
const Reader matrix_row_reader{
    [](const Buffer& buffer, const Shape& shape) { return as_result(buffer, shape).has_value(); }};

Step cublas_step(MatmulCall call, Workspace& workspace) {
  // Room for split-K's partial results, up to the 32 MiB that NVIDIA recommends for Hopper. With
  // too little, a long k runs on a few SMs.
  const double parts = std::max(call.k / 128.0, 16.0);
  call.scratch_bytes = static_cast<std::int64_t>(
      std::clamp(4 * parts * call.batch * call.m * call.n, 0x1p20, 0x1p25));
  call.scratch = workspace.scratch(call.scratch_bytes);
  return {.family = "library",
          .bytes = call.bytes(),
          .flops = call.flops(),
          .demands = {.tensor_cost = call.tf32 ? 2.0 : 1.0},
          .precision = call.tf32 ? "tf32" : "native " + std::string(name(call.dtype)),
          .call = call};
}

}  // namespace warpfuse
