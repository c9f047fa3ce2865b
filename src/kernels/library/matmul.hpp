// Matrix products as calls of cuBLASLt.
#pragma once

#include <optional>

#include "plan/layout.hpp"
#include "plan/workspace.hpp"

namespace warpfuse {

/// A buffer of shape [batch..., rows, columns] as the library sees it, if the library can.
std::optional<Matrix> as_matrix(const Buffer& buffer, const Shape& shape);
/// The same, if the library can also write it.
std::optional<Matrix> as_result(const Buffer& buffer, const Shape& shape);

MatmulCall as_call(const Node& product, const Matrix& a, const Matrix& b, const Matrix& c);
Step library_step(MatmulCall call, Workspace& workspace);

}  // namespace warpfuse
