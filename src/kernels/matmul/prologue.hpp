// A product's *prologue*: the math that makes one operand, the weights, from a smaller array of
// codes. It runs between shared memory and the tensor cores, so the weights are never stored.
#pragma once

#include "kernels/family.hpp"
#include "lower/source.hpp"
#include "warpfuse/expr.hpp"

namespace warpfuse {

/// Its nodes are those of the graph that it was found in, and no part of the plan's.
struct Prologue {
  NodePtr weights;  // [batch..., lines, k], where a line is a row of A or a column of B
  NodePtr source;   // a node below that, which has a code for every `parts` neighbours along k
  bool transposed = false;  // `source` is [batch..., k / parts, lines]
  int parts = 1;
  Nodes arrays;     // all else that the math reads, such as scales
  int span = 0;     // so many neighbours read the same of those, unless a code picks it
  double work = 0;  // instructions for each weight

  bool only_widens = false;

  /// Converts each code to a 16-bit float.
  static Prologue widening(const Expr& codes, DType dtype);
  /// None unless the weights are made so, by math that is cheap enough.
  static std::optional<Prologue> of(const Expr& weights);

  /// [batch..., lines, k / parts].
  Expr codes() const;
  /// The weights in 128 bytes of codes.
  int step_k() const { return 128 / itemsize(source->dtype) * parts; }

  /// Its results are two neighbouring weights. `buffers` are those of the arrays.
  Body lower(const std::vector<Buffer>& buffers, const Slots& slots) const;
  /// Adds what prologue_matmul.cuh needs of it.
  void describe(const Body& body, Source& kernel) const;
};

}  // namespace warpfuse
