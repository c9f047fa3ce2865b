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

Step library_step(const Node& product, const Matrix& a, const Matrix& b, const Matrix& c,
                  std::optional<Address> gate, Workspace& workspace);

}  // namespace warpfuse
