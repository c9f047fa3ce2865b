// What only a GPU has: streams, graphs, a memory pool, cuBLASLt, and room for huge arrays.
#include <thread>

#include "support/harness.hpp"
#include "support/streams.hpp"

namespace warpfuse::test {
namespace {

using testing::Each;
using testing::ElementsAre;

Expr plus_one(const Expr& x) { return x + 1; }
/// A kernel, a library call and a kernel, with a workspace between them.
Expr layer(const Expr& x, const Expr& w) { return nn::softmax(matmul(tanh(x), w)); }
const Spec square_spec = spec({128, 128});

std::int64_t total_bytes(Location location) {
  std::size_t bytes = 0;
  cuda::check(cuda::driver().cuDeviceTotalMem(&bytes, location.device), "asking for memory");
  return static_cast<std::int64_t>(bytes);
}

using Streams = BackendTest;
WARPFUSE_ON_BACKEND(gpu, Streams);

TEST_P(Streams, WorkRunsOnTheCallersStreamWhichMayThenBeDestroyed) {
  const auto f = jit(plus_one);
  if (compiled_only(f, spec({1000}))) return;
  const Tensor x = tensor(std::vector<double>(1000, 1), {1000});
  const Tensor y = f(x);
  synchronize();
  Tensor outlives;
  {
    const SideStream stream(location());
    stream.stall();
    f(y, out(x), stream.options());
    outlives = f(x, stream.options());
  }
  EXPECT_THAT(outlives.to_vector(), Each(4));
}

TEST_P(Streams, DroppedMemoryIsReusedOnlyAfterOtherStreamsHaveReadIt) {
  const auto f = jit(plus_one);
  if (compiled_only(f, spec({1000}))) return;
  const SideStream producer(location());
  const SideStream consumer(location());
  const Tensor zeros = tensor(std::vector<double>(1000, 0), {1000});
  const Tensor tens = tensor(std::vector<double>(1000, 10), {1000});
  const Tensor result = poisoned({1000});
  Tensor handed = f(zeros, producer.options());
  const void* address = handed.data();
  synchronize(location(), producer.get());

  consumer.stall();
  f(handed, out(result), consumer.options());
  handed = {};
  EXPECT_EQ(f(tens, producer.options()).data(), address);
  EXPECT_THAT(result.to_vector(), Each(2));
}

TEST_P(Streams, PreparedLaunchesTakeTurnsWithTheWorkspace) {
  const auto f = jit(layer);
  if (compiled_only(f, square_spec, square_spec)) return;
  const Tensor w = random(square_spec.shape);
  const std::array inputs = {random(square_spec.shape), random(square_spec.shape)};
  std::array<std::vector<Tensor>, 2> outputs;
  for (auto& list : outputs)
    std::generate_n(back_inserter(list), 20, [&] { return poisoned(w.shape()); });
  const Prepared prepared = f.prepare(w, w);
  const auto launch_all = [&](int i) {
    const SideStream stream(location());
    stream.stall();
    for (const Tensor& y : outputs[i]) {
      EXPECT_NO_THROW(prepared.launch(inputs[i], w, out(y), stream.options()));
    }
  };
  {
    const std::jthread other(launch_all, 1);
    launch_all(0);
  }
  for (const int i : {0, 1}) {
    for (const Tensor& y : outputs[i]) ASSERT_TRUE(same_bits(y, f(inputs[i], w)));
  }
}

TEST_P(Streams, AFaultRaisesFromTheFirstCallAfterItsKernelEnds) {
  const auto gather = jit([](Expr x, Expr i) { return x[i]; });
  if (compiled_only(gather, spec({2}), spec({1}, int32))) return;
  const SideStream stream(location());
  const Tensor x = tensor({5, 6}, {2});
  const Tensor good = tensor({1}, {1}, int32);
  gather(x, tensor({2}, {1}, int32), stream.options());
  const cuda::ContextScope scope(stream.context());
  cuda::check(cuda::driver().cuStreamSynchronize(stream.get()), "waiting");
  EXPECT_THAT([&] { gather(x, good); }, raises("index 2 is out of range"));
  EXPECT_THAT(gather(x, good).to_vector(), ElementsAre(6));
}

TEST_P(Streams, TheCallersContextIsLeftAsItWas) {
  const auto f = jit(layer);
  if (compiled_only(f, square_spec, square_spec)) return;
  const auto current = [] {
    CUcontext context = nullptr;
    cuda::driver().cuCtxGetCurrent(&context);
    return context;
  };
  const Tensor x = random(square_spec.shape);
  const std::jthread fresh([&] {
    EXPECT_NO_THROW(f(x, x).to_vector());
    EXPECT_EQ(current(), nullptr);
    const Location last = Location::cuda(gpu_count() - 1);
    const cuda::ContextScope scope(primary_context(last));
    EXPECT_NO_THROW(f(x, x).to_vector());
    EXPECT_EQ(current(), primary_context(last));
    EXPECT_EQ(default_location(), last);
  });
}

using Capture = BackendTest;
WARPFUSE_ON_BACKEND(gpu, Capture);

TEST_P(Capture, AReplayEqualsADirectCallAfterEveryCacheIsGone) {
  if (compiled_only(jit(layer), square_spec, square_spec)) return;
  const SideStream stream(location());
  const Tensor x = random(square_spec.shape);
  const Tensor w = random(square_spec.shape);
  const auto twice = [&](const Options& options) {
    const auto f = jit(layer);  // whose traces and plans end with this call
    return f(f(x, w, options), w, options);
  };
  for (int round = 0; round < 3; ++round) {  // each capture frees the last one's memory
    Tensor y;
    const CudaGraph graph(stream, [&] { y = twice(stream.options()); });
    for (int replay = 0; replay < 2; ++replay) {
      x.copy_from(random(square_spec.shape));
      const Tensor direct = twice({});
      graph.replay();
      EXPECT_TRUE(same_bits(y, direct)) << "round " << round << ", replay " << replay;
    }
  }
}

TEST_P(Capture, TheFirstCallOfAKernelCanBeCaptured) {
  const auto f = jit([](Expr x) { return floor(x) * ceil(x) - trunc(x); });
  if (compiled_only(f, spec({2}))) return;
  const SideStream stream(location());
  const Tensor x = tensor({2.5, -1.5}, {2});
  Tensor y;
  const CudaGraph graph(stream, [&] { y = f(x, stream.options()); });
  graph.replay();
  EXPECT_THAT(y.to_vector(), ElementsAre(4, 3));
}

TEST_P(Capture, AGraphKeepsItsTensorsAndItsPreparedLaunchAlive) {
  const auto f = jit(layer);
  if (compiled_only(f, square_spec, square_spec)) return;
  const SideStream stream(location());
  const Tensor x = random(square_spec.shape);
  const Tensor y = poisoned(square_spec.shape);
  std::optional<Tensor> w = f(x, x, stream.options());
  const Tensor expected = f(x, *w, stream.options());
  std::optional<Prepared> prepared = f.prepare(x, x);
  const CudaGraph graph(stream, [&] { prepared->launch(x, *w, out(y), stream.options()); });
  w.reset();
  prepared.reset();
  const Tensor would_overwrite = f(expected, x, stream.options());
  synchronize();
  graph.replay();
  EXPECT_TRUE(same_bits(y, expected));
}

TEST_P(Capture, EachReplayDrawsNewNumbers) {
  const auto f = jit([](Expr x) { return nn::dropout(x); });
  if (compiled_only(f, square_spec)) return;
  const SideStream stream(location());
  const Tensor x = random(square_spec.shape);
  const Tensor y = poisoned(square_spec.shape);
  const CudaGraph graph(stream, [&] { f(x, out(y), stream.options()); });
  seed(3);
  const std::array direct = {f(x), f(x)};
  EXPECT_FALSE(same_bits(direct[0], direct[1]));
  seed(3);
  for (const Tensor& expected : direct) {
    graph.replay();
    EXPECT_TRUE(same_bits(y, expected));
  }
}

TEST_P(Capture, AProductCutAlongKReplaysToTheSameBits) {
  const auto thin = [](Expr x, Expr w) { return matmul(x, w.mT()) / 128; };
  const Spec x_spec = spec({16, 16'384}, bfloat16);
  const Spec w_spec = spec({128, 16'384}, bfloat16);
  ASSERT_EQ(families(on_vectors<2>(thin), {x_spec, w_spec}), "matmul reduce");
  const auto f = jit(thin);
  if (compiled_only(f, x_spec, w_spec)) return;
  const SideStream stream(location());
  const Tensor x = random(x_spec.shape, bfloat16);
  const Tensor w = random(w_spec.shape, bfloat16);
  const Tensor direct = check(Tolerance{0x1p-7, 0x1p-10}, thin, x, w)[0];
  const Tensor y = poisoned({16, 128}, bfloat16);
  const CudaGraph graph(stream, [&] { f(x, w, out(y), stream.options()); });
  for (int replay = 0; replay < 3; ++replay) {
    y.copy_from(poisoned({16, 128}, bfloat16));
    synchronize();
    graph.replay();
    EXPECT_TRUE(same_bits(y, direct)) << "replay " << replay;
  }
}

TEST_P(Capture, AnotherThreadMayCallMeanwhile) {
  const auto f = jit(layer);
  if (compiled_only(f, square_spec, square_spec)) return;
  const SideStream captured(location());
  const SideStream running(location());
  const Tensor x = random(square_spec.shape);
  std::array<Tensor, 2> results;
  const CudaGraph graph(captured, [&] {
    std::jthread([&] { EXPECT_NO_THROW(results[0] = f(x, x, running.options())); }).join();
    results[1] = f(x, x, captured.options());
  });
  graph.replay();
  EXPECT_TRUE(same_bits(results[0], results[1]));
}

Expr product_of(const Expr& a, const Expr& b) { return matmul(a, b); }

class Cublas : public BackendTest {
 protected:
  /// On both paths, since what cuBLASLt does not suit goes to a kernel of ours.
  void check_exact(const Tensor& a, const Tensor& b) {
    const Tensor planned = check(Tolerance{}, product_of, a, b)[0];
    const auto product = jit([](Expr x, Expr y) { return matmul(x, y); });
    EXPECT_TRUE(all_close(product(a, b, Options{.portable = true}), planned, Tolerance{}));
  }
};
WARPFUSE_ON_BACKEND(gpu, Cublas);

TEST_P(Cublas, MultipliesEveryTypeOrderAndAlignment) {
  // Small integers, whose products and sums are exact in every type.
  const auto operand = [&](std::int64_t rows, std::int64_t columns, DType dtype, int variant) {
    const Strides strides = variant % 2 == 0 ? Strides{} : Strides{rows * columns, 1, rows};
    const Shape shape = {3, rows, columns};
    return tensor(uniform(shape, int8, -2, 3).to_vector(), shape, dtype, {strides, variant / 2});
  };
  for (const DType dtype : {float16, bfloat16, float32, float64}) {
    for (const auto& [a, b] : {std::pair(0, 0), {0, 1}, {1, 0}, {3, 2}}) {
      SCOPED_TRACE(fmt::format("{}, layouts {} and {}", name(dtype), a, b));
      check_exact(operand(40, 24, dtype, a), operand(24, 56, dtype, b));
    }
  }
}

TEST_P(Cublas, Float32IsNotTf32) {
  const double fine = 1 + 0x1p-14;  // TF32 would round it to 1
  check_exact(tensor(std::vector(256 * 256, fine), {256, 256}),
              tensor(std::vector(256 * 256, 1.0), {256, 256}));
}

TEST_P(Cublas, PartialSumsDoNotOverflowFloat16) {
  constexpr int k = 1 << 16;  // long enough to be split
  std::vector<double> halves(16 * k, 64);
  std::fill(halves.begin() + 8 * k, halves.end(), -64);
  check_exact(tensor(std::vector(16 * k, 64.0), {16, k}, float16),
              tensor(halves, {k, 16}, float16));
}

TEST_P(Cublas, TakesMoreBatchesThanAGridHas) {
  check(product_of, uniform({70'000, 2, 8}, float32, 0, 1), uniform({70'000, 8, 2}, float32, 0, 1));
}

/// These fill the GPU, so each needs it to itself.
using Huge = BackendTest;
WARPFUSE_ON_BACKEND(gpu, Huge);

TEST_P(Huge, TheLastRowsPastTwoToThe31ElementsAreRight) {
  const Shape shape = {58'300, 36'864};
  const auto draw = jit([&](Expr scale) {  // repeats after a prime count, so rows differ
    return astype(reshape(arange(element_count(shape)) % 1009 - 504, shape) * scale, bfloat16);
  });
  const auto gated = [](Expr g, Expr u) { return nn::silu(g) * u; };
  const auto f = jit(gated);
  compiled_only(draw, 0.01);
  if (compiled_only(f, spec(shape, bfloat16), spec(shape, bfloat16))) return;
  if (total_bytes(location()) < std::int64_t{15} << 30) GTEST_SKIP() << "needs 15 GiB";
  const Tensor g = draw(0.01, Options{.location = location()});
  const Tensor u = draw(-0.003, Options{.location = location()});
  const Tensor y = f(g, u);
  for (const std::int64_t first : {0, 58'253, 58'297}) {  // 2^31 falls in row 58,254
    const auto rows = [&](const Tensor& x) { return x.view({3, shape[1]}, {}, first * shape[1]); };
    EXPECT_TRUE(same_bits(rows(y), check(gated, rows(g), rows(u))[0])) << "from row " << first;
  }
}

TEST_P(Huge, AProductPastTwoToThe31ElementsIsRight) {
  constexpr std::int64_t m = 58'300, n = 36'864, k = 16;
  const auto rectified = [](Expr x, Expr w) { return nn::relu(matmul(x, w.mT())); };
  const auto f = jit(rectified);
  if (compiled_only(f, spec({m, k}, bfloat16), spec({n, k}, bfloat16))) return;
  if (total_bytes(location()) < std::int64_t{15} << 30) GTEST_SKIP() << "needs 15 GiB";
  // Small integers, so that every sum is exact.
  const Tensor x = tensor(uniform({m, k}, int8, -3, 4).to_vector(), {m, k}, bfloat16);
  const Tensor w = tensor(uniform({n, k}, int8, -3, 4).to_vector(), {n, k}, bfloat16);
  for (const bool portable : {false, true}) {
    const Tensor y = f(x, w, Options{.portable = portable});
    for (const std::int64_t first : {0, 58'253, 58'297}) {  // 2^31 falls in row 58,254
      const auto expected = reference(on_vectors<2>(rectified), {x.view({3, k}, {}, first * k), w});
      EXPECT_TRUE(all_close(y.view({3, n}, {}, first * n), expected[0], Tolerance{}))
          << "from row " << first << ", portable " << portable;
    }
  }
}

TEST_P(Huge, AFullGpuRaisesAndIdleMemoryIsReclaimedFromOtherStreams) {
  if (compiled_only(jit(plus_one), spec({1}))) return;
  const std::int64_t bytes = total_bytes(location()) / 10 * 6;
  const SideStream stream(location());
  Tensor held = Tensor::empty({bytes}, uint8, location(), stream.options());
  EXPECT_THAT([&] { Tensor::empty({bytes}, uint8, location()); },
              raises(fmt::format("{} bytes", bytes)));
  held = {};
  EXPECT_NO_THROW(Tensor::empty({bytes}, uint8, location()));
  EXPECT_THAT(jit(plus_one)(tensor({1}, {1})).to_vector(), ElementsAre(2));
}

}  // namespace
}  // namespace warpfuse::test
