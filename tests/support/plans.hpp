// Plans a function with no device, and the functions that several tests of plans use.
#pragma once

#include <fmt/ranges.h>

#include "plan/plan.hpp"
#include "step/step.hpp"
#include "support/harness.hpp"

namespace warpfuse::test::plans {

using testing::HasSubstr;

struct Settings {
  std::string target = "h100";
  std::vector<Overlap> overlaps;
  bool portable = false;
};

template <class F, std::same_as<Spec>... Specs>
Plan plan(const Settings& settings, F function, const Specs&... specs) {
  Trace trace;
  Graph graph{.inputs = {specs...}};
  Signature signature{.inputs = {{row_major_strides(specs.shape)}...},
                      .overlaps = settings.overlaps};
  for (const Expr& output : on_vectors<sizeof...(Specs)>(function)({trace.input(specs)...})) {
    graph.outputs.push_back(output.node());
    signature.outputs.push_back({row_major_strides(output.shape())});
  }
  graph.outputs = without_marks(graph.outputs);
  Gpu gpu = named_gpu(settings.target);
  gpu.portable = settings.portable;
  return make_plan(graph, signature, gpu);
}
template <class F, std::same_as<Spec>... Specs>
Plan plan(F function, const Specs&... specs) {
  return plan(Settings{}, function, specs...);
}

inline std::string steps(const Plan& plan) {
  std::vector<std::string> names;
  names.reserve(plan.steps.size());
  for (const Step& step : plan.steps) names.push_back(step.family);
  return fmt::to_string(fmt::join(names, " "));
}

inline std::int64_t moved_bytes(const Plan& plan) {
  std::int64_t bytes = 0;
  for (const Step& step : plan.steps) bytes += step.bytes;
  return bytes;
}

inline const KernelCall& kernel(const Plan& plan, int step = 0) {
  return std::get<KernelCall>(plan.steps.at(step).call);
}

inline const Spec matrix{{512, 1024}, bfloat16};
inline const Spec weights{{1024, 1024}, bfloat16};
inline const Spec row{{1024}, bfloat16};
constexpr std::int64_t matrix_bytes = std::int64_t{512} * 1024 * 2;
inline const Settings in_place{.overlaps = {{.output = 0, .input = 0, .identical = true}}};

inline Expr softmax_by_hand(const Expr& x) {
  const Expr terms = exp(x - max(x, -1, true));
  return terms / sum(terms, -1, true);
}

inline Expr linear(const Expr& x, const Expr& w) { return matmul(x, w.mT()); }
inline Expr linear_gelu(const Expr& x, const Expr& w) { return nn::gelu(linear(x, w)); }
inline Expr swiglu(const Expr& x, const Expr& gate, const Expr& up) {
  return nn::silu(linear(x, gate)) * linear(x, up);
}
inline Expr linear_loss(const Expr& x, const Expr& w, const Expr& target) {
  return nn::cross_entropy(30 * tanh(linear(x, w) / 30), target);
}
inline Expr nearest_centroid(const Expr& x, const Expr& centroids) {
  return argmin(sum(square(astype(centroids, float32)), 1) - 2 * linear(x, centroids), 1);
}
inline Spec narrow(const Shape& shape) { return {shape, bfloat16}; }

}  // namespace warpfuse::test::plans
