// Matrix products as calls of cuBLASLt.
#pragma once

#include <optional>

#include "step/layout.hpp"
#include "step/workspace.hpp"

namespace warpfuse {

/// A buffer of shape [batch..., rows, columns] as the library sees it, if the library can.
std::optional<Matrix> as_matrix(const Buffer& buffer, const Shape& shape);
/// The same, if the library can also write it.
std::optional<Matrix> as_result(const Buffer& buffer, const Shape& shape);

bool lies_by_columns(const Node& operand, const Buffer* buffer);
extern const Reader matrix_reader, matrix_row_reader;

Step cublas_step(MatmulCall call, Workspace& workspace);
/// The same product of float32 or float64, as a kernel that writes nothing if `gate` is zero.
Step gated_native_step(const MatmulCall& product, Address gate);

}  // namespace warpfuse
