// What the emulator allows and what it catches. support/probe.hpp lists the kernels' names.
#include "emulator/emulator.hpp"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>

#include "emulator/shared_memory.hpp"
#include "emulator/violation.hpp"
#include "plan/plan.hpp"
#include "runtime/loaded_plan.hpp"
#include "support/probe.hpp"
#include "warpfuse/warpfuse.hpp"

namespace warpfuse::emulator {
namespace {

using test::one_block;
using test::one_cluster;
using testing::Each;
using testing::ElementsAre;

auto raises(const std::string& pattern) {
  return testing::ThrowsMessage<Error>(testing::ContainsRegex(pattern));
}

constexpr Launch three_warps{.threads = 96, .shared_bytes = 256};

std::vector<int> run(const std::string& statements, const Launch& launch = one_block) {
  return test::run_probe(instance(), statements, launch);
}

/// The statements must fail in whatever order the threads run.
void expect_failure(const std::string& statements, const std::string& pattern,
                    const Launch& launch = one_block) {
  for (instance().seed = 0; instance().seed < 4; ++instance().seed) {
    EXPECT_THAT([&] { run(statements, launch); }, raises(pattern)) << statements;
  }
}

/// The statements must give this in whatever order the threads run.
void expect_output(const std::string& statements, const auto& matcher, const Launch& launch) {
  for (instance().seed = 0; instance().seed < 4; ++instance().seed) {
    EXPECT_THAT(run(statements, launch), matcher) << statements;
  }
}

/// The statements with a fault planted in them.
std::string changed(std::string statements, std::string_view from, std::string_view to = "") {
  return statements.replace(statements.find(from), from.size(), to);
}

// Each block sends its threads' numbers to the other. Right, it gives 64 throughout.
const std::string exchange = R"(
  if (t == 0) { initialize(barrier, 1); publish_barriers(); }
  cluster_arrive(); cluster_wait();
  if (t == 0) arrive_expecting(barrier, 256);
  send(63 - t, i, barrier, 1 - b);
  wait_for_phase(barrier, 0);
  write(out + i, (read(shared + t) - (63 - t)) + 64 * b);)";

// Warp 0 fills a ring of two slots in the other block, whose warp 1 sums them and frees them with
// one lane. hardware.cuh has no remote arrival or warp barrier yet, so these go to the Machine.
const std::string pipeline = R"(
  Barrier *full = barrier, *empty = barrier + 2;
  if (t < 4) { initialize(barrier + t, 1); publish_barriers(); }
  cluster_arrive(); cluster_wait();
  int sum = 0;
  for (int step = 0; step < 9; ++step) {
    const int slot = step % 2, parity = step / 2 % 2;
    if (t < 32) {
      wait_for_phase(empty + slot, parity ^ 1);
      send(32 * slot + t, step, full + slot, 1 - b);
    } else {
      if (t == 32) arrive_expecting(full + slot, 128);
      wait_for_phase(full + slot, parity);
      sum += read(shared + 32 * slot + 63 - t);
      machine->sync_warp();
      if (t == 32) machine->arrive(empty + slot, 1 - b, 0);
    }
  }
  if (t == 0) wait_for_phase(empty, 0);
  write(out + i, t < 32 ? 36 : sum);)";

// Warp 0 hands a word to warp 1, and that to warp 2.
const std::string relay = R"(
  if (t == 5) write(shared, 7);
  if (t < 32) machine->sync_named(1, 64, false);
  else if (t < 64) { machine->sync_named(1, 64, true); machine->sync_named(2, 64, false); }
  else machine->sync_named(2, 64, true);
  write(out + i, t < 32 ? 7 : read(shared));)";

TEST(Emulator, RunsEveryThreadOnce) {
  EXPECT_THAT(
      run("write(out + i, read(out + i) + read(in + i) - i + 1);", {.blocks = 7, .threads = 45}),
      Each(1));
}

TEST(Emulator, NeighbouringBytesDoNotRace) {
  EXPECT_THAT(run("write(shared_memory() + t, '\\1'); sync_block(); write(out + i, read(shared));"),
              Each(0x01010101));
}

TEST(Emulator, ExchangesAcrossACluster) { expect_output(exchange, Each(64), one_cluster); }

TEST(Emulator, AnAnswerShowsThatABufferIsFree) {
  const std::string rounds = R"(
    if (t < 4) { initialize(barrier + t, 1); publish_barriers(); }
    cluster_arrive(); cluster_wait();
    for (int round = 0; t < 32 && round < 4; ++round) {
      if (t == 0) arrive_expecting(barrier + round, 128);
      send(round % 2 * 32 + t, round, barrier + round, 1 - b);
      wait_for_phase(barrier + round, 0);
      write(out + i, read(shared + round % 2 * 32 + t) - round);
    })";
  expect_output(rounds, Each(0), one_cluster);
  expect_failure(changed(rounds, "round % 2 * 32 + t", "t"), "races with", one_cluster);
}

TEST(Emulator, RunsAWarpSpecializedPipeline) { expect_output(pipeline, Each(36), one_cluster); }

TEST(Emulator, OrderPassesFromBarrierToBarrier) { expect_output(relay, Each(7), three_warps); }

TEST(Emulator, AnArrivalPublishesOnlyWhatItsLaneKnows) {
  const std::string handover = R"(
    if (t == 0) initialize(barrier, 1);
    sync_block();
    if (t < 32) { write(shared + t, 7); machine->sync_warp(); }
    if (t == 0) arrive_expecting(barrier, 0);
    wait_for_phase(barrier, 0);
    write(out + i, read(shared + t % 32));)";
  expect_output(handover, Each(7), one_cluster);
  for (const char* weaker : {"", "shuffle_xor(0, 1);"}) {
    expect_failure(changed(handover, "machine->sync_warp();", weaker), "races with", one_cluster);
  }
}

TEST(Emulator, AShuffleEndsEarlierReads) {
  const std::string reuse = "read(shared + (t ^ 1)); shuffle_xor(0, 1); write(shared + t, 0);";
  expect_output(reuse, Each(0), one_block);
  expect_failure(changed(reuse, "t ^ 1", "t ^ 32"), "races with");
}

TEST(Emulator, AtomicsDoNotRaceWithEachOther) {
  EXPECT_THAT(run(R"(if (t == 0) write(shared, 0); sync_block();
                     atomic_add(shared, t); sync_block(); atomic_max(out + i, read(shared));)"),
              Each(2016));
}

TEST(Emulator, TheSeedDecidesTheOrder) {
  const auto order = [](int seed) {
    instance().seed = seed;
    return run("const int turn = atomic_add(out, 1); if (i > 0) write(out + i, turn);",
               {.blocks = 4, .threads = 64});
  };
  EXPECT_EQ(order(1), order(1));
  EXPECT_NE(order(1), order(2));
}

TEST(Emulator, PoisonsFreshMemory) {
  EXPECT_THAT(run("write(out + i, read(shared + t)); write(shared + t, 0);",
                  {.blocks = 2, .threads = 64, .shared_bytes = 256}),
              Each(-1));
  EXPECT_TRUE(std::isnan(*static_cast<float*>(instance().allocate(4, nullptr).get())));
}

TEST(Emulator, KnowsEveryFloatOperation) {
  std::string statements;
  for (int op = 0; op < op_count; ++op) {
    const OpInfo& row = info(static_cast<Op>(op));
    if (row.cuda_float.empty()) continue;
    for (const char* x : {"(t + 0.5F)", "(t + 0.5)"}) {
      statements +=
          "write(out, int(" + fmt::format(fmt::runtime(row.cuda_float), x, x, x) + "));\n";
    }
  }
  EXPECT_NO_THROW(run(statements + "static_assert(sizeof(exp(1.0F)) == 4);"));
}

TEST(Emulator, CatchesBadAddresses) {
  expect_failure("write(out + i + 1, 0);",
                 "thread 63 of block 0 writes 4 bytes at 0x.*byte 256 of output 0 .*out of range"
                 ".*at [0-9a-f]+.cpp:20");
  expect_failure("read(in + i - 1);", "thread 0 .* byte -4 of input 0 .*out of range");
  expect_failure("write(const_cast<int*>(in), 0);", "input 0 .*read-only");
  expect_failure("read(reinterpret_cast<const long long*>(in + 1));", "not aligned to 8");
  expect_failure("write(shared + t + 1, 0);", "thread 63 .*byte 256 of the shared.*out of range");
  expect_failure("if (t == 3) copy_async<16>(shared + 2, in);", "shared.*not aligned to 16");
}

TEST(Emulator, CatchesAMissingBarrier) {
  expect_failure("write(shared + t, t); if (t == 40) read(shared + 2);", "races with");
  expect_failure(
      "if (t == 0) write(shared + 9, 0);"
      "if (t == 1) read(shared_memory() + 39);",
      "races with");
  expect_failure("read(shared); if (t == 9) write(shared, 1);", "races with");
  expect_failure("write(shared + t, t); shuffle_xor(0, 1); read(shared + (t ^ 1));", "races with");
}

TEST(Emulator, ANamedBarrierOrdersOnlyItsOwnWarps) {
  expect_failure(changed(relay, "t < 32 ? 7", "t == 5 ? 7") + "if (t == 6) write(shared, 0);",
                 "races with", three_warps);
  expect_failure(changed(relay, "t == 5", "t == 70"), "races with", three_warps);
  expect_failure(
      "read(shared); if (t < 64) machine->sync_named(1, 64, true); if (t == 0) write(shared, 0);",
      "races with", three_warps);
  expect_failure("machine->sync_named(1, t < 32 ? 64 : 96, true);", "where others expect",
                 three_warps);
}

TEST(Emulator, CatchesAMissingWait) {
  expect_failure("copy_async<4>(shared + t, in + t); sync_block(); read(shared + t);",
                 "races with an async copy by thread");
  expect_failure(
      "copy_async<4>(shared + t, in + t); sync_block(); wait_for_copies();"
      "read(shared + (t ^ 1));",
      "races with");
  expect_failure("copy_async<4>(shared + t, in + t);", "exits without waiting");
  expect_failure(changed(exchange, "wait_for_phase(barrier, 0);"), "races with", one_cluster);
  expect_failure(changed(exchange, "(barrier, 0)", "(barrier, 1)"), "races with", one_cluster);
}

TEST(Emulator, CatchesAnLdmatrixBeforeItsWaitAndBarrier) {
  const std::string right = R"(
      copy_or_clear<16>(shared + 4 * t, in + 4 * t, t % 2); commit_copies();
      wait_for_copy_groups<0>(); sync_block();
      unsigned words[4]; load_matrices<false>(words, shared_address(shared + 4 * (t ^ 32)));
      wait_for_copies();
      write(out + i, int(words[0]) - (t & 4 ? (t ^ 32) / 32 * 128 + t % 32 : 0));)";
  const Launch launch{.threads = 64, .shared_bytes = 1024};
  expect_output(right, Each(0), launch);
  expect_failure(changed(right, "groups<0>", "groups<1>"), "races with an async copy", launch);
  expect_failure(changed(right, "sync_block();"), "races with", launch);
  expect_failure(changed(right, "(t ^ 32)", "(t ^ 32) + 2"), "not aligned to 16", launch);
  expect_failure(right + "copy_or_clear<16>(shared + 4 * t, in, false); wait_for_copies();",
                 "races with", launch);
}

TEST(Emulator, AnOperationTakesEffectOnlyWhenWaitedFor) {
  expect_output(R"(copy_async<4>(shared + t, in + 1);
                   const int before = shared[t]; wait_for_copies();
                   write(out + i, 10 * before + shared[t]);)",
                Each(-9), one_block);
}

// As a bulk store or a wgmma will.
TEST(Emulator, AnOperationThatReadsKeepsOnlyWritersOut) {
  Ordering ordering(1, 2);
  SharedMemory shared(1, 256, ordering);
  ordering.reset(0);
  shared.reset();
  const auto touch = [&](Access access, int thread) {
    shared.check({access, shared.start(0) + 100, 4, 4}, ordering.now(thread));
  };
  const Event operation = ordering.start(0, "a bulk store");
  shared.check({Access::read, shared.start(0), 128, 16}, operation);
  EXPECT_NO_THROW(touch(Access::read, 0));
  EXPECT_THROW(touch(Access::write, 0), Violation);
  ordering.finish(operation);
  EXPECT_THROW(touch(Access::write, 1), Violation);
  EXPECT_NO_THROW(touch(Access::write, 0));
}

TEST(Emulator, CatchesMisusedClusters) {
  const auto plant = [](const char* from, const char* to, const char* pattern) {
    expect_failure(changed(exchange, from, to), pattern, one_cluster);
  };
  plant("publish_barriers();", "", "may not be initialized and published");
  plant("cluster_arrive(); cluster_wait();", "sync_block();", "may not be initialized");
  plant("cluster_wait();", "cluster_arrive();", "twice in a row");
  plant("1 - b", "2", "rank 2 in a cluster of 2");
  plant("63 - t, i", "64, i", "races with an mbarrier set up by thread 0");
  plant("63 - t, i", "0, i", "races with an async store");
  plant("wait_for_phase", "if (b == 0) return; wait_for_phase", "exited");
  plant("t == 0) arrive", "t < 2) arrive", "one arrival too many");
  expect_failure("write(shared + t, 0); cluster_arrive(); cluster_wait(); read(shared + 63 - t);",
                 "races with a write", one_cluster);
}

TEST(Emulator, CatchesFaultsInAPipeline) {
  const auto plant = [](const char* from, const char* pattern) {
    expect_failure(changed(pipeline, from), pattern, one_cluster);
  };
  plant("wait_for_phase(empty + slot, parity ^ 1);", "races with");
  plant("machine->sync_warp();", "races with");
  plant("if (t == 0) wait_for_phase(empty, 0);", "exited");
  expect_failure(R"(if (t == 0) initialize(barrier, 1);
                    sync_block(); if (t < 2) arrive_expecting(barrier, 0);)",
                 "towards phase 1 of the mbarrier .* phase 0 may not have ended", one_cluster);
}

TEST(Emulator, ReportsWhoWaitsInADeadlock) {
  expect_failure(
      "sync_block(); if (t < 40) sync_block(); else if (t < 50) shuffle_xor(0, 1);",
      "deadlock:\n"
      "  threads 0-39 of block 0 wait for phase 1 of block barrier 0, which has 40 of 64 arrivals\n"
      "  threads 40-49 of block 0 wait for phase 0 of the shuffles of warp 1, which has 10 of .*\n"
      "  threads 50-63 of block 0 have exited");
  expect_failure(changed(exchange, "barrier, 256", "barrier, 256 + 4 * b"),
                 "threads 0-63 of block 1 wait for phase 0 of the mbarrier at byte 256 of the "
                 "shared memory of block 1, which has 1 of 1 arrivals and 4 bytes too few",
                 one_cluster);
}

/// Runs the softmax of one row, with a macro defined between hardware.cuh and the rest.
std::function<void()> softmax_with(std::int64_t width, const std::string& macro) {
  return [=] {
    const Shape shape = {width};
    const Placement dense{{1}};
    const Graph graph{.inputs = {spec(shape)},
                      .outputs = {nn::softmax(Trace().input(spec(shape))).node()}};
    Plan plan = make_plan(graph, {{dense}, {dense}}, instance().gpu());
    std::get<KernelCall>(plan.steps.at(0).call)
        .includes.insert(0, "#include \"hardware.cuh\"\n#define " + macro + "\n");
    std::vector<float> in(width), out(width);
    LoadedPlan(plan, instance())
        .launch({.inputs = std::array{ArrayView{in.data(), float32, shape}},
                 .outputs = std::array{ArrayView{out.data(), float32, shape}}},
                nullptr);
  };
}

TEST(Emulator, CatchesFaultsPlantedInGeneratedKernels) {
  constexpr int block = 2048, cluster = 65536;  // widths that take one of these
  for (const int width : {block, cluster}) EXPECT_NO_THROW(softmax_with(width, "NO_FAULT")());
  EXPECT_THAT(softmax_with(block, "sync_block()"), raises("races with"));
  EXPECT_THAT(softmax_with(cluster, "wait_for_phase_in_cluster(...)"), raises("races with"));
  EXPECT_THAT(softmax_with(block, "write(to, ...) write(to + (sizeof(*(to)) == 16), __VA_ARGS__)"),
              raises("writes 16 bytes .* of output 0 .*out of range"));
  EXPECT_THAT(softmax_with(cluster, "arrive_expecting(at, bytes) arrive_expecting(at, bytes + 4)"),
              raises("deadlock.*4 bytes too few"));
}

TEST(Emulator, CatchesArithmeticThatDiffersOnAGpu) {
  expect_failure("write(out + i, 1 / t);", "thread 0 .*divides an integer by zero");
  expect_failure("write(out + i, 1 << (t + 1) / 2);", "thread 63 .*shifts");
}

TEST(Emulator, RefusesBadKernelsAndLaunches) {
  EXPECT_THAT([] { run("undeclared();"); }, raises("undeclared.* was not declared"));
  EXPECT_THAT([] { run("", {.threads = 512}); }, raises("512 threads, outside 1..256"));
  EXPECT_THAT([] { run("", {.blocks = 3, .cluster = 2}); }, raises("3 blocks in clusters of 2"));
  const KernelCall good = test::probe_kernel("");
  KernelCall bad = good;
  bad.arguments.resize(8);
  EXPECT_THAT([&] { instance().load(std::vector<Device::KernelStep>{{&good}, {&bad}, {&good}}); },
              raises("takes 256 bytes of arguments, and is given 8"));
}

TEST(Emulator, MultipliesMatrices) {
  std::vector<float> in = {1, 2, 3, 4, 5, 6}, out(4);
  const Shape in_shape = {6}, out_shape = {4};
  MatmulCall call{.dtype = float32, .m = 2, .n = 2, .k = 3};
  call.a = {{0}, 4, 3, 1};
  call.b = {{0}, 4, 1, 3};
  call.c = {{1}, 4, 2, 1};
  const auto multiply = [&] {
    instance().begin_call(std::array{ArrayView{in.data(), float32, in_shape}},
                          std::array{ArrayView{out.data(), float32, out_shape}}, {});
    instance().load(call)(std::array{reinterpret_cast<std::uint64_t>(in.data()),
                                     reinterpret_cast<std::uint64_t>(out.data())},
                          nullptr);
  };
  multiply();
  EXPECT_THAT(out, ElementsAre(14, 32, 32, 77));
  call.c.row_stride = 3;
  EXPECT_THAT(multiply, raises("out of range"));
  call.a.alignment = 16;
  EXPECT_THAT(multiply, raises("claims an alignment of 16 for a"));
}

}  // namespace
}  // namespace warpfuse::emulator
