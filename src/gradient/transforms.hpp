// The public transforms, which check what users give them.
#pragma once

#include "warpfuse/gradients.hpp"

namespace warpfuse {

// Differentiation may restate what `function` traced. So it leaves its further results in `aux`,
// where they are restated too, and then share their work with the gradient.

Vjp checked_vjp(std::string_view operation, const std::function<Exprs(const Exprs&)>& function,
                const Exprs& primals, Exprs& aux);
std::pair<Expr, Exprs> checked_gradients(const std::function<Expr(const Exprs&)>& function,
                                         const Exprs& primals, Exprs& aux);

}  // namespace warpfuse
