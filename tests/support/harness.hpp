// Runs one test body on several back ends:
//
//   using Softmax = test::BackendTest;
//   WARPFUSE_ON_KERNELS(Softmax);
//   TEST_P(Softmax, OddWidth) {
//     check([](Expr x) { return nn::softmax(x); }, random({7, 33}, bfloat16));
//   }
//
// A `cpu` instance runs the reference evaluator, and an `emulator` one the generated kernels.
// `check` compares with that evaluator, so only a test that knows its answers has a `cpu` instance.
// Where there is no GPU, a `gpu` instance runs on the CPU, compiles every kernel that it would have
// launched for sm_80, sm_90a and sm_120, and counts as skipped unless it fails.
// The `portable` instances run the kernels of GPUs other than Hopper: the emulator's within 99 KB.
#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "device/device.hpp"
#include "warpfuse/warpfuse.hpp"

namespace warpfuse::test {

enum class Backend : std::uint8_t { cpu, emulator, gpu, emulator_portable, gpu_portable };

/// Where a test tensor lies in its buffer.
struct Layout {
  Strides strides = {};     // none means row-major; zero and negative are allowed
  std::int64_t offset = 0;  // elements between the aligned buffer's start and the lowest one
};

/// An element passes if |actual - expected| <= absolute + relative * |expected|. NaN matches only
/// NaN, and an infinity only itself.
struct Tolerance {
  double relative = 0;
  double absolute = 0;
};
/// Exact for integers; one unit in the last place for narrow floats; 1e-5 for float32.
Tolerance tolerance_for(DType dtype);

testing::AssertionResult all_close(const Tensor& actual, const Tensor& expected,
                                   std::optional<Tolerance> tolerance = std::nullopt);
testing::AssertionResult same_bits(const Tensor& a, const Tensor& b);

/// Matches a callable that throws an Error whose message holds `text`.
inline auto raises(const std::string& text) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(text));
}

using Function = std::function<std::vector<Expr>(const std::vector<Expr>&)>;

/// `function`, which takes `count` Exprs and returns what `jit` allows, on and to vectors.
template <std::size_t count, class F>
Function on_vectors(F function) {
  return [function](const std::vector<Expr>& inputs) {
    auto result = [&]<std::size_t... i>(std::index_sequence<i...>) {
      return function(inputs[i]...);
    }(std::make_index_sequence<count>());
    std::vector<Expr> flat;
    std::vector<std::size_t> lengths;
    detail::Result<decltype(result)>::flatten(result, flat, lengths);
    return flat;
  };
}

/// The results from the reference evaluator, with every float input widened to float64.
std::vector<Tensor> reference(const Function& function, const std::vector<Tensor>& inputs);

/// The plan for these inputs on a named GPU, as a string of families: "reduce map".
std::string families(const Function& function, const std::vector<Spec>& inputs,
                     const std::string& target = "h100");

class BackendTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;
  void TearDown() override;

  Location location() const { return location_; }
  /// For a call that `check` does not make.
  Options options() const {
    return {.portable = GetParam() == Backend::gpu_portable, .location = location_};
  }
  bool on_gpu() const { return !location_.is_cpu(); }
  /// What runs the kernels: the GPU or the emulator. Null where the reference evaluator runs.
  Device* device() const { return device_at(location_); }

  /// NaN, the byte 0x7f for integers, or true, in the elements and in the gaps between them.
  Tensor poisoned(const Shape& shape, DType dtype = float32, const Layout& layout = {});
  /// Row-major `values`, cast.
  Tensor tensor(const std::vector<double>& values, const Shape& shape, DType dtype = float32,
                const Layout& layout = {});
  /// Standard normal floats, integers in -100..100 (uint8: 0..200), or fair bools. Each test
  /// draws the same sequence on every back end.
  Tensor random(const Shape& shape, DType dtype = float32, const Layout& layout = {});
  /// In [low, high), rounded down for integer types.
  Tensor uniform(const Shape& shape, DType dtype, double low, double high,
                 const Layout& layout = {});

  /// For a test that only a GPU can run: `if (compiled_only(f, specs...)) return;`. With no GPU,
  /// compiles the call for every target and returns true.
  template <class F, class... Args>
  bool compiled_only(const Jitted<F>& function, const Args&... args) const {
    if (on_gpu()) return false;
    for (const std::string& name : compiled_targets()) function.precompile(args..., target(name));
    return true;
  }

  /// Runs `function` into poisoned outputs, expects them to be close to `reference`'s and the bytes
  /// around them to be untouched, and returns them.
  template <class F, std::same_as<Tensor>... Inputs>
  std::vector<Tensor> check(F function, const Inputs&... inputs) {
    return check_all(on_vectors<sizeof...(Inputs)>(function), {inputs...});
  }
  template <class F, std::same_as<Tensor>... Inputs>
  std::vector<Tensor> check(Tolerance tolerance, F function, const Inputs&... inputs) {
    return check_all(on_vectors<sizeof...(Inputs)>(function), {inputs...}, tolerance);
  }
  std::vector<Tensor> check_all(const Function& function, const std::vector<Tensor>& inputs,
                                std::optional<Tolerance> tolerance = std::nullopt);

  /// One for each architecture.
  static std::vector<std::string> compiled_targets() { return {"a100", "h100", "b200", "rtx5090"}; }

 private:
  Tensor from_draws(const Shape& shape, DType dtype, const Layout& layout,
                    const std::function<double()>& draw);

  Location location_;
  std::uint64_t tensors_drawn_ = 0;
  HostRouting outer_routing_;
};

}  // namespace warpfuse::test

#define WARPFUSE_ON_BACKEND(backend, Suite) \
  INSTANTIATE_TEST_SUITE_P(backend, Suite, testing::Values(::warpfuse::test::Backend::backend))

#define WARPFUSE_ON_KERNELS(Suite)      \
  WARPFUSE_ON_BACKEND(emulator, Suite); \
  WARPFUSE_ON_BACKEND(gpu, Suite)

#define WARPFUSE_ON_BOTH_PATHS(Suite) \
  WARPFUSE_ON_KERNELS(Suite);         \
  WARPFUSE_ON_BACKEND(gpu_portable, Suite)

#define WARPFUSE_ON_EVERY_BACKEND(Suite) \
  WARPFUSE_ON_BACKEND(cpu, Suite);       \
  WARPFUSE_ON_KERNELS(Suite)
