// Reads linear attention's recurrence out of a loop's step, however that is spelled.
#pragma once

#include <optional>

#include "graph/frames.hpp"
#include "math/loops.hpp"

namespace warpfuse::nn {

/// An array that does not depend on the state. Its frame's digits are of the state's axes.
struct StepFactor {
  Framed array;
  bool divides = false;
};

/// A number times some arrays, which broadcast against one another.
struct Monomial {
  double coefficient = 1;
  std::vector<StepFactor> factors;

  /// Whether it may vary along any of these.
  bool spans(const Digits& digits) const;
};

/// `S = decay S`, then `S += k vᵀ` or `S += beta k (v - Sᵀk)ᵀ`, and `result = scale Sᵀq`.
struct LinearStep {
  Monomial q, k, v, decay, scale;
  std::optional<Monomial> beta;
  Digits heads, keys, values;  // which make up the state
  Digits queries;              // of each head, if it has several
  Framed result;
};

/// The axis of `LinearStep::queries`, and one that a step's frames never name.
constexpr int query_axis = max_rank, time_axis = max_rank + 1;

/// Of the step's first state, if that and the records depend on no other.
std::optional<LinearStep> linear_step(const TracedStep& step);

}  // namespace warpfuse::nn
