#include "support/harness.hpp"

#include <fmt/ranges.h>

#include <cmath>
#include <cstring>
#include <random>
#include <utility>

#include "emulator/emulator.hpp"
#include "plan/plan.hpp"
#include "runtime/layout.hpp"
#include "step/step.hpp"

namespace warpfuse::test {
namespace {

constexpr Location cpu = Location::cpu();
/// Poisoned elements on each side of an output. Any type's make up a multiple of 256 bytes.
constexpr std::int64_t guard = 256;

/// While it lives, calls on CPU arrays go to the reference evaluator and compile nothing.
class PlainHost {
 public:
  PlainHost() : outer_(std::exchange(host_routing(), {})) {}
  PlainHost(const PlainHost&) = delete;
  ~PlainHost() { host_routing() = std::move(outer_); }

 private:
  HostRouting outer_;
};

/// All ones is a NaN in every float type. A bool has no spare value, so it gets true.
int poison_byte(DType dtype) { return is_float(dtype) ? 0xff : dtype == bool_ ? 1 : 0x7f; }

Tensor poisoned_on_host(std::int64_t count, DType dtype) {
  Tensor buffer = Tensor::empty({count}, dtype);
  if (count > 0) std::memset(buffer.data(), poison_byte(dtype), count * itemsize(dtype));
  return buffer;
}

/// A row-major copy on the CPU, made with no kernel, so that checking one does not rely on another.
Tensor on_host(const Tensor& tensor) {
  const Extent bytes = extent(tensor.array_view());
  if (tensor.location().is_cpu() || bytes.empty()) return tensor.to(cpu);
  const int element = itemsize(tensor.dtype());
  return tensor.view({(bytes.end - bytes.begin) / element}, {}, bytes.begin / element)
      .to(cpu)
      .view(tensor.shape(), tensor.strides(), -bytes.begin / element)
      .to(cpu);
}

/// Where a Layout puts an array in its buffer, in elements.
struct Frame {
  Strides strides;
  std::int64_t origin = 0;
  std::int64_t count = 0;

  Frame(const Shape& shape, const Layout& layout)
      : strides(layout.strides.empty() ? row_major_strides(shape) : layout.strides) {
    const Extent span = extent({.dtype = uint8, .shape = shape, .strides = strides});
    origin = layout.offset - span.begin;
    count = origin + span.end;
  }
};

Shape coordinates(std::int64_t position, const Shape& shape) {
  Shape at(shape.size());
  for (auto axis = shape.size(); axis-- > 0; position /= shape[axis]) {
    at[axis] = position % shape[axis];
  }
  return at;
}

template <class T, class Agree>
testing::AssertionResult compare(const Tensor& actual, const Tensor& expected, Agree agree) {
  const std::vector<T> got = on_host(actual).to_vector<T>();
  const std::vector<T> wanted = on_host(expected).to_vector<T>();
  std::int64_t wrong = 0;
  std::string samples;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (!agree(got[i], wanted[i]) && ++wrong <= 8) {
      samples += fmt::format("\n  at {}: {}, expected {}", coordinates(i, actual.shape()), got[i],
                             wanted[i]);
    }
  }
  if (wrong == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << fmt::format("{} of {}{} elements differ:{}", wrong,
                                                    name(actual.dtype()), actual.shape(), samples);
}

std::vector<Expr> parameters(Trace& trace, const std::vector<Spec>& specs) {
  std::vector<Expr> inputs;
  inputs.reserve(specs.size());
  for (const Spec& spec : specs) inputs.push_back(trace.input(spec));
  return inputs;
}

}  // namespace

Tolerance tolerance_for(DType dtype) {
  if (!is_float(dtype)) return {};
  if (dtype == float64) return {1e-12, 1e-12};
  if (dtype == float32) return {1e-5, 1e-5};
  // Near zero, the float32 arithmetic behind the value shows before its own rounding does.
  const FloatInfo info = finfo(dtype);
  return {info.eps, std::max(1e-5, info.eps * info.smallest_normal)};
}

testing::AssertionResult all_close(const Tensor& actual, const Tensor& expected,
                                   std::optional<Tolerance> tolerance) {
  if (actual.shape() != expected.shape()) {
    return testing::AssertionFailure()
           << fmt::format("the shape is {}, expected {}", actual.shape(), expected.shape());
  }
  if (!tolerance && !is_float(actual.dtype()) && !is_float(expected.dtype())) {
    return compare<std::int64_t>(actual, expected, std::equal_to());
  }
  const Tolerance allowed = tolerance.value_or(tolerance_for(actual.dtype()));
  return compare<double>(actual, expected, [&](double got, double wanted) {
    if (std::isnan(wanted)) return std::isnan(got);
    if (std::isinf(wanted)) return got == wanted;
    return std::abs(got - wanted) <= allowed.absolute + allowed.relative * std::abs(wanted);
  });
}

testing::AssertionResult same_bits(const Tensor& a, const Tensor& b) {
  if (a.spec() != b.spec()) {
    return testing::AssertionFailure() << fmt::format("{}{} is not {}{}", name(a.dtype()),
                                                      a.shape(), name(b.dtype()), b.shape());
  }
  const Tensor first = on_host(a);
  const Tensor second = on_host(b);
  const int element = itemsize(a.dtype());
  const auto* begin = static_cast<const char*>(first.data());
  const auto* end = begin + a.size() * element;
  const auto* differs = std::mismatch(begin, end, static_cast<const char*>(second.data())).first;
  if (differs == end) return testing::AssertionSuccess();
  const std::int64_t position = (differs - begin) / element;
  return testing::AssertionFailure()
         << fmt::format("the bits first differ at {}: {} and {}", coordinates(position, a.shape()),
                        first.to_vector()[position], second.to_vector()[position]);
}

std::vector<Tensor> reference(const Function& function, const std::vector<Tensor>& inputs) {
  std::vector<Tensor> widened;
  for (const Tensor& input : inputs) {
    const DType dtype = is_float(input.dtype()) ? float64 : input.dtype();
    widened.emplace_back(Tensor::empty(input.shape(), dtype)).copy_from(on_host(input));
  }
  const PlainHost plain;
  return jit(function)(widened, Options{.location = cpu});
}

std::string families(const Function& function, const std::vector<Spec>& inputs,
                     const std::string& target) {
  Trace trace;
  Graph graph{.inputs = inputs};
  Signature signature;
  for (const Spec& input : inputs) signature.inputs.push_back({row_major_strides(input.shape)});
  for (const Expr& output : function(parameters(trace, inputs))) {
    graph.outputs.push_back(output.node());
    signature.outputs.push_back({row_major_strides(output.shape())});
  }
  std::vector<std::string> names;
  const Plan plan = make_plan(graph, signature, named_gpu(target));
  for (const Leaf& leaf : leaves_of(plan.steps)) names.push_back(leaf.step.family);
  return fmt::to_string(fmt::join(names, " "));
}

void BackendTest::SetUp() {
  outer_routing_ = host_routing();
  if (GetParam() == Backend::emulator) host_routing().device = &emulator::instance();
  if (GetParam() == Backend::emulator_portable) host_routing().device = &emulator::instance("l40s");
  if (GetParam() != Backend::gpu && GetParam() != Backend::gpu_portable) return;
  location_ = default_location();
  if (!on_gpu() && GetParam() == Backend::gpu_portable) GTEST_SKIP() << "no GPU";
  if (!on_gpu()) host_routing().also_compile = {fmt::to_string(fmt::join(compiled_targets(), "|"))};
}

void BackendTest::TearDown() {
  EXPECT_NO_THROW(synchronize()) << "the test left an error behind";
  host_routing() = outer_routing_;
  if (GetParam() == Backend::gpu && !on_gpu() && !HasFailure() && !IsSkipped()) {
    GTEST_SKIP() << "no GPU: the kernels were compiled, and the CPU ran in their place";
  }
}

Tensor BackendTest::poisoned(const Shape& shape, DType dtype, const Layout& layout) {
  const Frame frame(shape, layout);
  return poisoned_on_host(frame.count, dtype)
      .to(location_)
      .view(shape, frame.strides, frame.origin);
}

Tensor BackendTest::tensor(const std::vector<double>& values, const Shape& shape, DType dtype,
                           const Layout& layout) {
  const Frame frame(shape, layout);
  const Tensor packed = Tensor::from(values, shape, dtype);
  const Tensor buffer = poisoned_on_host(frame.count, dtype);
  const Tensor placed = buffer.view(shape, frame.strides, frame.origin);
  if (!overlaps_itself(placed.array_view())) {
    placed.copy_from(packed);
  } else {  // of the values that share a place, the last stays
    const int element = itemsize(dtype);
    for (std::int64_t i = 0; i < packed.size(); ++i) {
      const Shape at = coordinates(i, shape);
      const auto offset =
          std::inner_product(at.begin(), at.end(), frame.strides.begin(), std::int64_t{0});
      std::memcpy(static_cast<char*>(placed.data()) + offset * element,
                  static_cast<const char*>(packed.data()) + i * element, element);
    }
  }
  return (on_gpu() ? buffer.to(location_) : buffer).view(shape, frame.strides, frame.origin);
}

Tensor BackendTest::from_draws(const Shape& shape, DType dtype, const Layout& layout,
                               const std::function<double()>& draw) {
  std::vector<double> values(element_count(shape));
  for (double& value : values) value = draw();
  return tensor(values, shape, dtype, layout);
}

Tensor BackendTest::random(const Shape& shape, DType dtype, const Layout& layout) {
  if (dtype == bool_) return uniform(shape, dtype, 0, 2, layout);
  if (dtype == uint8) return uniform(shape, dtype, 0, 201, layout);
  if (is_integer(dtype)) return uniform(shape, dtype, -100, 101, layout);
  std::mt19937_64 engine(++tensors_drawn_);
  std::normal_distribution<double> normal;
  return from_draws(shape, dtype, layout, [&] { return normal(engine); });
}

Tensor BackendTest::uniform(const Shape& shape, DType dtype, double low, double high,
                            const Layout& layout) {
  std::mt19937_64 engine(++tensors_drawn_);
  std::uniform_real_distribution<double> between(low, high);
  return from_draws(shape, dtype, layout, [&] {
    const double value = between(engine);
    return is_float(dtype) ? value : std::floor(value);
  });
}

std::vector<Tensor> BackendTest::check_all(const Function& function,
                                           const std::vector<Tensor>& inputs,
                                           std::optional<Tolerance> tolerance) {
  EXPECT_NE(GetParam(), Backend::cpu)
      << "this would compare the evaluator with itself: use WARPFUSE_ON_KERNELS";
  std::vector<Spec> specs;
  specs.reserve(inputs.size());
  for (const Tensor& input : inputs) specs.push_back(input.spec());
  Trace trace;
  std::vector<Tensor> buffers;
  std::vector<Tensor> outputs;
  for (const Expr& result : function(parameters(trace, specs))) {
    buffers.push_back(poisoned({result.size() + 2 * guard}, result.dtype()));
    outputs.push_back(buffers.back().view(result.shape(), {}, guard));
  }

  const auto jitted = jit(function);
  jitted(inputs, out(outputs), options());
  const auto plan = [&] {
    return on_gpu() ? "\n" + to_string(jitted.explain(inputs, out(outputs), options())) : "";
  };
  const std::vector<Tensor> expected = reference(function, inputs);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    EXPECT_TRUE(all_close(outputs[i], expected[i], tolerance)) << "output " << i << plan();
    const Tensor untouched = poisoned_on_host(guard, outputs[i].dtype());
    for (const std::int64_t start : {std::int64_t{0}, guard + outputs[i].size()}) {
      EXPECT_TRUE(same_bits(buffers[i].view({guard}, {}, start), untouched))
          << "a write " << (start == 0 ? "before" : "after") << " output " << i << plan();
    }
  }
  return outputs;
}

}  // namespace warpfuse::test
