// Reads attention's rules out of a formula for one weight, however that is spelled.
#pragma once

#include <optional>

#include "math/rules.hpp"

namespace warpfuse {

inline bool is_half(DType dtype) { return dtype == float16 || dtype == bfloat16; }

/// Whether attention has kernels for both passes, on every GPU.
inline bool has_both_kernels(DType dtype, std::int64_t widest) {
  return is_half(dtype) && widest <= max_head_size;
}

/// Makes the scalar nodes of such formulas. Equal ones are one node, so `==` compares them.
///
/// Beside what a rule may hold, a Reduce there stands for one over all the keys, and a Concat for a
/// row of scores with one more at its end: a sink.
class Formulas {
 public:
  NodePtr make(const Kind& kind, DType dtype, const Nodes& operands = {});
  NodePtr number(double value) { return make(kind::Constant{value}, float32); }
  NodePtr map(Op op, const Nodes& operands) {
    return make(kind::Map{op}, operands.back()->dtype, operands);
  }

 private:
  Nodes made_;
};

struct Weighting {
  AttentionRules rules;
  NodePtr softmax;  // the part of the formula that is one, if the rules give just that
  bool has_sink = false;
  /// Where this is false, a score is so low that it counts only in a row of such scores.
  NodePtr high_enough;
};

/// None unless the weight is a softmax times a factor, or follows from its own score alone.
std::optional<Weighting> weighting_of(const NodePtr& weight, Formulas& formulas,
                                      const Shape& space);

}  // namespace warpfuse
