// Host overheads, as one JSON object of medians in seconds: a warm one-kernel call that allocates
// its result, a bare launch of an empty kernel, and tracing and planning graphs of two sizes.
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <map>

#include "cuda/compiler.hpp"
#include "cuda/driver.hpp"
#include "device/device.hpp"
#include "plan/plan.hpp"
#include "step/step.hpp"
#include "warpfuse/warpfuse.hpp"

namespace warpfuse {
namespace {

using Results = std::map<std::string, double>;  // which fmt prints as a JSON object

template <class Work>
double seconds_each(int count, Work work) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < count; ++i) work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void time_launches(Results& results) {
  const Location location = default_location();
  const Tensor x = Tensor::from(std::vector<float>(1024, 1), {1024}, float32, location);
  const auto f = jit([](Expr a, Expr b) { return a * b; });

  struct Api {
    cuda::SharedLibrary library{"libcuda.so.1"};
    WARPFUSE_IMPORT(cuLaunchKernel);
  } const api;
  const cuda::Driver& driver = cuda::driver();
  CUcontext context = nullptr;
  cuda::check(driver.cuDevicePrimaryCtxRetain(&context, location.device), "starting");
  const cuda::ContextScope scope(context);
  Stream stream = nullptr;
  cuda::check(driver.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  const cuda::Cubin cubin = cuda::compile(
      {R"(extern "C" __global__ void bare(void*) {})", device_at(location)->gpu().architecture()});
  CUmodule module = nullptr;
  CUfunction bare = nullptr;
  cuda::check(driver.cuModuleLoadData(&module, cubin.code.data()), "loading");
  cuda::check(driver.cuModuleGetFunction(&bare, module, "bare"), "loading");
  void* argument = x.data();
  auto* parameter = static_cast<void*>(&argument);

  // Few enough launches between waits that the queue never fills and blocks the host.
  constexpr int launches = 200;
  std::vector<double> warm_times;
  std::vector<double> bare_times;
  for (int round = 0; round < 101; ++round) {
    warm_times.push_back(seconds_each(launches, [&] { f(x, x, Options{.stream = stream}); }));
    synchronize(location, stream);
    bare_times.push_back(seconds_each(launches, [&] {
      cuda::check(api.cuLaunchKernel(bare, 1, 1, 1, 256, 1, 1, 0, stream, &parameter, nullptr),
                  "launching");
    }));
    synchronize(location, stream);
  }
  results.emplace("warm_call", median(warm_times));
  results.emplace("bare_launch", median(bare_times));
}

/// A transformer's layer: attention, then a gated MLP.
Expr layer(const Expr& x, const Expr& weight, const Expr& norm) {
  const Expr h = nn::layer_norm(x, norm, norm);
  const Expr scores = matmul(matmul(h, weight), h.mT()) * 0.125;
  const Expr attended = x + matmul(nn::softmax(scores), h);
  const Expr g = nn::rms_norm(attended, norm);
  return attended + nn::silu(matmul(g, weight)) * nn::gelu(matmul(g, weight.mT()));
}

Graph trace_layers(std::int64_t count) {
  Graph graph{.inputs = {{{256, 512}, bfloat16}, {{512, 512}, bfloat16}, {{512}, bfloat16}}};
  Trace trace;
  Expr x = trace.input(graph.inputs[0]);
  const Expr weight = trace.input(graph.inputs[1]);
  const Expr norm = trace.input(graph.inputs[2]);
  for (std::int64_t i = 0; i < count; ++i) x = layer(x, weight, norm);
  trace.finish({x});
  graph.outputs = {x.node()};
  return graph;
}

/// For a graph of at least this many nodes. Planning includes printing the kernels' source.
double time_planning(std::int64_t nodes) {
  const auto nodes_in = [](int layers) {
    return std::ssize(topological_order(trace_layers(layers).outputs));
  };
  const std::int64_t layers = nodes / (nodes_in(2) - nodes_in(1)) + 1;
  const auto trace_and_plan = [&] {
    const Graph graph = trace_layers(layers);
    Signature signature{.outputs = {{row_major_strides(graph.outputs[0]->shape)}}};
    for (const Spec& input : graph.inputs)
      signature.inputs.push_back({row_major_strides(input.shape)});
    make_plan(graph, signature, named_gpu("h100"));
  };
  std::vector<double> times(3);
  for (double& time : times) time = seconds_each(1, trace_and_plan);
  return median(times);
}

}  // namespace
}  // namespace warpfuse

int main() {
  warpfuse::Results results;
  if (warpfuse::gpu_count() > 0) warpfuse::time_launches(results);
  for (const int nodes : {5'000, 50'000}) {
    results.emplace(fmt::format("plan_{}", nodes), warpfuse::time_planning(nodes));
  }
  fmt::print("{}\n", results);
}
