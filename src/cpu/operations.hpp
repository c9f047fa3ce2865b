// What each kind of node computes. Each function fills `result`, a fresh array of the node's shape,
// whose type may be the node's own or its compute type.
#pragma once

#include <span>

#include "cpu/array.hpp"

namespace warpfuse::cpu {

using Operands = std::span<const Array>;

void map(Op op, Operands operands, const Array& result);
void concat(int axis, Operands operands, const Array& result);
void gather(const kind::Gather& how, Operands operands, const Array& result);
void scatter(const kind::Scatter& how, Operands operands, const Array& result);
void reduce(Reduction reduction, const Array& x, const Array& result);
void scan(Reduction reduction, const Array& x, const Array& result);
void argsort(bool descending, const Array& x, const Array& result);
void matmul(const kind::Matmul& how, Operands operands, const Array& result);

}  // namespace warpfuse::cpu
