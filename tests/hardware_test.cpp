// A test for each primitive in hardware.cuh. It passes on both, so it shows that the emulator's
// version does what the GPU does. support/probe.hpp lists the names that the kernels may use.
#include <fmt/format.h>

#include "cuda/kernel_cache.hpp"
#include "support/harness.hpp"
#include "support/probe.hpp"

namespace warpfuse::test {
namespace {

class Hardware : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (device() == nullptr) host_routing().also_compile = compiled_targets();
  }

  /// Expects the statements to leave `expected(i)` in out[i]. With no GPU, only compiles them.
  void expect(const std::string& statements, const std::function<int(int i)>& expected,
              const Launch& launch = one_block) {
    const std::vector<int> out = run(statements, launch);
    std::vector<int> wanted(out.size());
    for (int i = 0; i < std::ssize(out); ++i) wanted[i] = expected(i);
    EXPECT_THAT(out, testing::ElementsAreArray(wanted)) << statements;
  }

  /// Expects these conditions to hold in a kernel.
  void expect_true(const std::vector<std::string>& conditions) {
    std::string statements;
    for (std::size_t i = 0; i < conditions.size(); ++i) {
      statements += fmt::format("write(out + {}, {} ? 1 : 0);\n", i, conditions[i]);
    }
    const auto out = run(statements, {.threads = static_cast<int>(conditions.size())});
    for (std::size_t i = 0; i < out.size(); ++i) EXPECT_EQ(out[i], 1) << conditions[i];
  }

 private:
  std::vector<int> run(const std::string& statements, const Launch& launch) {
    if (device() != nullptr) return run_probe(*device(), statements, launch);
    const KernelCall call = probe_kernel(statements);
    for (const std::string& target : host_routing().also_compile) {
      const std::string architecture = named_gpu(target).architecture();
      cuda::kernel_cache().get(std::array{cuda::KernelSource{call.source(), architecture}});
    }
    return {};
  }
};
WARPFUSE_ON_BACKEND(emulator, Hardware);
WARPFUSE_ON_BACKEND(gpu, Hardware);

/// For primitives that older GPUs lack.
class Hopper : public Hardware {
  void SetUp() override {
    Hardware::SetUp();
    if (on_gpu() && device()->gpu().capability < 90) GTEST_SKIP() << "the GPU is before Hopper";
  }
};
WARPFUSE_ON_BACKEND(emulator, Hopper);
WARPFUSE_ON_BACKEND(gpu, Hopper);

// ---- Threads

TEST_P(Hardware, ThreadAndBlockIndices) {
  expect("write(out + i, 10000 * block_threads() + 100 * block_index() + thread_index());",
         [](int i) { return 450000 + i / 45 * 100 + i % 45; }, {.blocks = 7, .threads = 45});
}

TEST_P(Hardware, SyncBlock) {
  expect(R"(int word = t;
            for (int round = 0; round < 3; ++round) {
              write(shared + t, word); sync_block();
              word = read(shared + (t + 33) % 256); sync_block();
            }
            write(out + i, word);)",
         [](int i) { return (i + 99) % 256; }, {.blocks = 3, .threads = 256, .shared_bytes = 1024});
}

TEST_P(Hardware, WarpsAndLanes) {
  expect(R"(write(shared + t, int(100 * warp_index() + lane_index())); sync_warp();
            write(out + i, read(shared + (t ^ 5)));)",
         [](int i) { return i / 32 * 100 + (i % 32 ^ 5); });
}

TEST_P(Hardware, VotesAndTheFirstLane) {
  expect("write(out + i, count_bits(vote(t % 3 == 0) >> 1) + 100 * from_first_lane(i));",
         [](int i) { return i < 32 ? 10 : 3211; });
}

TEST_P(Hardware, NamedBarriers) {
  expect(R"(if (t < 32) { write(shared + t, i + 5); arrive_named(3, 64); }
            if (t >= 64) { sync_named(3, 64); write(out + i, read(shared + t - 64)); })",
         [](int i) { return i < 64 ? 0 : i - 59; }, {.threads = 96, .shared_bytes = 256});
}

TEST_P(Hardware, ShuffleXor) {
  expect("write(out + i, int(shuffle_xor(i, 1) + 100 * shuffle_xor(i, 22)));",
         [](int i) { return (i ^ 1) + 100 * (i ^ 22); });
}

// ---- Memory

TEST_P(Hardware, SharedMemoryIsPrivateToABlockAndMayPass48KiB) {
  expect(R"(write(shared + 256 * t + 255, i); sync_block();
            write(out + i, read(shared + 256 * (63 - t) + 255));)",
         [](int i) { return i ^ 63; }, {.blocks = 3, .threads = 64, .shared_bytes = 64 << 10});
}

TEST_P(Hardware, SharedAddress) {
  expect("write(out + i, int(shared_address(shared + t) % 1024));", [](int i) { return 4 * i; });
}

TEST_P(Hardware, ReadAndWrite) {
  expect(R"(struct alignas(16) Four { int words[4]; };
            if (t < 16) write((Four*)shared + t, read((const Four*)in + t + 1));
            sync_block();
            write(out + i, int(read(shared_memory() + 4 * t)));)",
         [](int i) { return i + 4; });
}

TEST_P(Hardware, CopyAsync) {
  expect(R"(if (t < 16) copy_async<4>(shared + t, in + 100 + t);
            if (t >= 16 && t < 32 && t % 2 == 0) copy_async<8>(shared + t, in + 100 + t);
            if (t >= 32 && t % 4 == 0) copy_async<16>(shared + t, in + 100 + t);
            wait_for_copies(); sync_block();
            write(out + i, read(shared + 63 - t));)",
         [](int i) { return 163 - i; });
}

TEST_P(Hardware, CopiesThatClearWhatTheyDoNotRead) {
  const auto after = [](const std::string& copy) {
    return fmt::format(R"(write(shared + t, -1); sync_block(); {}
                          wait_for_copies(); sync_block(); write(out + i, read(shared + t));)",
                       copy);
  };
  expect(after("if (t < 32) copy_or_clear<8>(shared + 2 * t, in + 300 + 2 * t, t % 2);"),
         [](int i) { return i / 2 % 2 == 1 ? 300 + i : 0; });
  expect(after("copy_or_clear<4>(shared + t, in + 300 + t, t % 2);"),
         [](int i) { return i % 2 == 1 ? 300 + i : 0; });
  expect(after("if (t < 16) copy_at_most(shared + 4 * t, in + 300 + 4 * t, t % 5 * 4);"),
         [](int i) { return i % 4 < i / 4 % 5 ? 300 + i : 0; });
  // What is not read need not exist.
  expect(after("if (t < 16) copy_or_clear<16>(shared + 4 * t, t % 3 ? in + 300 + 4 * t : nullptr, "
               "t % 3);"),
         [](int i) { return i / 4 % 3 != 0 ? 300 + i : 0; });
}

TEST_P(Hardware, CopiedBoxesAreSwizzledAndFilledWithZeros) {
  // `in` as 24 rows of 80 halves, or of 78. The box starts at column 24 of row 18.
  for (const int columns : {80, 78}) {
    expect(fmt::format(R"(const Tiled<Strided<{}>> from{{{{(const char*)in, {{160}}, 24, {}}}}};
                          auto& tile = *(SharedTile<float16, 64, 64>*)shared;
                          CopyLoader<256>::load_box<64>(tile, 0, from, {{24, 18, 0, 0}});
                          wait_for_copies(); sync_block();
                          write(out + i, read(shared + i));)",
                       columns % 8 != 0, 2 * columns),
           [&](int i) {
             const int row = 18 + i / 32, column = 24 + 2 * (i % 32 ^ i / 32 % 8 * 4);
             return row < 24 && column < columns ? 40 * row + column / 2 : 0;
           },
           {.blocks = 8, .threads = 256, .shared_bytes = 8192});
  }
}

TEST_P(Hardware, AtomicAdd) {
  // Each returns the value before, so every turn is taken once in each type.
  expect(R"(if (t == 0) write(shared, 0);
            sync_block();
            atomic_add(out + atomic_add(shared, 1), 1);
            atomic_add(out + atomic_add((unsigned*)scratch, 1U), 10);
            atomic_add(out + int(2 * atomic_add((float*)scratch + 1, 0.5F)), 100);
            atomic_add(out + int(2 * atomic_add((double*)scratch + 1, 0.5)), 1000);
            atomic_add(out - (atomic_add((long long*)scratch + 2, -(1LL << 32)) >> 32), 10000);)",
         [](int) { return 11111; });
}

TEST_P(Hardware, PublishAndPoll) {
  // Each block waits for the one with the ticket before its own.
  expect(R"(auto* words = (unsigned long long*)scratch + 1;
            const int ticket = atomic_add(scratch, 1);
            unsigned long long sum = ticket == 0 ? 1ULL << 32 : 0;
            while (ticket > 0 && (sum = poll(words + ticket - 1)) == 0) back_off(100);
            publish(words + ticket, sum + (3ULL << 32));
            write(out + ticket, int(sum >> 32));)",
         [](int i) { return 1 + 3 * i; }, {.blocks = 300, .threads = 1});
}

TEST_P(Hardware, AtomicAddPair) {
  // A float's bits count its steps of 2^-23 up from one.
  expect(R"(write((float*)out + i, 1.0F);
            sync_block();
            atomic_add_pair((float*)out + (i & ~1), 0x1p-23F, 0x1p-22F);)",
         [](int t) { return 0x3f800000 + (t % 2 == 0 ? 2 : 4); });
}

TEST_P(Hardware, AtomicMax) {
  expect(R"(atomic_max(scratch, t - 60);
            atomic_max((long long*)scratch + 1, (t - 59LL) * (1LL << 32));
            atomic_max((double*)scratch + 2, t / 8.0);
            sync_block();
            write(out + i, read(scratch) + 10 * read(scratch + 3) +
                               int(800 * read((double*)scratch + 2)));)",
         [](int) { return 6343; });
}

// ---- Barriers in shared memory, and clusters

TEST_P(Hopper, MbarrierPhases) {
  expect(R"(if (t < 2) initialize(barrier + t, 64);
            sync_block();
            int word = t;
            for (int round = 0; round < 5; ++round) {
              wait_for_phase(barrier + 1, (round + 1) % 2);  // passes at once on a new barrier
              write(shared + t, word); arrive_expecting(barrier, 0);
              wait_for_phase(barrier, round % 2);
              word = read(shared + (t + 33) % 64); arrive_expecting(barrier + 1, 0);
            }
            write(out + i, word);)",
         [](int i) { return (i + 5 * 33) % 64; }, {.threads = 64, .shared_bytes = 512});
}

TEST_P(Hopper, ClusterBarrier) {
  // The barrier orders no memory, but an atomic whose result has been used has taken effect.
  expect(R"(if (atomic_add(scratch + b / 4, 1) < 0) return;
            cluster_arrive(); cluster_wait();
            write(out + i, atomic_add(scratch + b / 4, 0));)",
         [](int) { return 256; }, {.blocks = 8, .threads = 64, .cluster = 4});
}

TEST_P(Hopper, SendWord) {
  expect(R"(if (t == 0) { initialize(barrier, 1); publish_barriers(); }
            cluster_arrive(); cluster_wait();
            if (t == 0) arrive_expecting(barrier, 256);
            send(63 - t, i, barrier, (b + 3) % 4);
            wait_for_phase_in_cluster(barrier, 0);
            write(out + i, read(shared + t));)",
         [](int i) { return i / 256 * 256 + ((i + 64) % 256 ^ 63); },
         {.blocks = 8, .threads = 64, .cluster = 4, .shared_bytes = 512});
}

TEST_P(Hopper, ArriveHereAndInAnotherBlock) {
  expect(
      R"(if (t == 0) { initialize(barrier, 96); publish_barriers(); }
            cluster_arrive(); cluster_wait();
            write(shared + t, i); arrive(barrier);
            if (t < 32) arrive_in_block(barrier, b ^ 1);
            wait_for_phase_in_cluster(barrier, 0);
            write(out + i, read(shared + 63 - t));)",
      [](int i) { return i ^ 63; }, one_cluster);
}

// ---- ldmatrix and mma.sync

TEST_P(Hardware, LoadsMatricesEitherWayRound) {
  for (const bool turned : {false, true}) {
    // Each 16-bit element holds its own index, and the lanes name the rows backwards.
    expect(
        fmt::format(R"(for (int n = t; n < 128; n += 32) write(shared + n, n * 0x20002 + 0x10000);
                          sync_block(); unsigned words[4];
                          load_matrices<{}>(words, shared_address(shared + 4 * (31 - t)));
                          write(out + i, int(words[b]));)",
                    turned),
        [&](int i) {
          const auto element = [&](int side) {
            const int row = i % 32 / 4, column = i % 4 * 2 + side;
            return 8 * (31 - i / 32 * 8 - (turned ? column : row)) + (turned ? row : column);
          };
          return element(1) << 16 | element(0);
        },
        {.blocks = 4, .threads = 32, .shared_bytes = 512});
  }
}

/// A type of mma.sync, and its codes for -2, -1, 0, 1 and 3.
struct Coded {
  const char* name;
  int bits;
  const char* codes;
};
constexpr Coded coded_bfloat16{"bfloat16", 16, "0xc000, 0xbf80, 0, 0x3f80, 0x4040"},
    coded_float16{"float16", 16, "0xc000, 0xbc00, 0, 0x3c00, 0x4200"},
    coded_int8{"int8", 8, "0xfe, 0xff, 0, 1, 3"},
    coded_e4m3{"e4m3", 8, "0xc0, 0xb8, 0, 0x38, 0x44"},
    coded_e5m2{"e5m2", 8, "0xc0, 0xbc, 0, 0x3c, 0x42"};

class MmaSync : public Hardware {
 protected:
  /// Block i writes each lane's sum i, which starts at 100.
  void expect_product(const Coded& a, const Coded& b, const char* sum = "float") {
    const auto value = [](int line, int k) {
      return std::array{-2, -1, 0, 1, 3}.at((line * 37 + k * k * 11 + line * k) % 101 % 5);
    };
    expect(fmt::format(R"(const unsigned of_a[] = {{{2}}}, of_b[] = {{{3}}};
                const auto word = [&](const unsigned* codes, int line, int half) {{
                  unsigned packed = 0;
                  for (int n = 0; n < 32 / {4}; ++n) {{
                    const int k = (4 * half + t % 4) * (32 / {4}) + n;
                    packed |= codes[(line * 37 + k * k * 11 + line * k) % 101 % 5] << n * {4};
                  }}
                  return packed;
                }};
                unsigned left[4], right[4];
                for (int n = 0; n < 4; ++n) {{
                  left[n] = word(of_a, n % 2 * 8 + t / 4, n / 2);
                  right[n] = word(of_b, 16 + n / 2 * 8 + t / 4, n % 2);
                }}
                {5} sums[8] = {{100, 100, 100, 100, 100, 100, 100, 100}};
                mma_sync<MmaType::{0}, MmaType::{1}>(sums, left, right);
                write(out + i, int(sums[b]));)",
                       a.name, b.name, a.codes, b.codes, a.bits, sum),
           [&](int i) {
             const int row = i % 32 / 4 + i / 64 % 2 * 8;
             const int column = i / 128 * 8 + i % 4 * 2 + i / 32 % 2;
             int total = 100;
             for (int k = 0; k < 256 / a.bits; ++k) total += value(row, k) * value(16 + column, k);
             return total;
           },
           {.blocks = 8, .threads = 32});
  }
};
WARPFUSE_ON_KERNELS(MmaSync);

TEST_P(MmaSync, Of16BitFloatsAndIntegers) {
  expect_product(coded_bfloat16, coded_bfloat16);
  expect_product(coded_float16, coded_float16);
  expect_product(coded_int8, coded_int8, "int");
}

TEST_P(MmaSync, OfEachPairOf8BitFloats) {
  if (on_gpu() && !device()->gpu().multiplies_fp8()) GTEST_SKIP() << "the GPU is before Ada";
  if (device() == nullptr) host_routing().also_compile = {"l40s"};
  for (const Coded& a : {coded_e4m3, coded_e5m2}) {
    for (const Coded& b : {coded_e4m3, coded_e5m2}) expect_product(a, b);
  }
}

TEST_P(Hopper, StoresMatricesAsTheyAreLoaded) {
  expect(R"(for (int n = t; n < 128; n += 32) write(shared + n, n);
            sync_block(); unsigned words[4];
            load_matrices<false>(words, shared_address(shared + 4 * t)); sync_block();
            store_matrices(shared_address(shared + 4 * (31 - t)), words); sync_block();
            write(out + i, read(shared + i));)",
         [](int i) { return 4 * (31 - i / 4) + i % 4; },
         {.blocks = 4, .threads = 32, .shared_bytes = 512});
}

// ---- TMA and wgmma

TEST_P(Hopper, TmaAddsFloats) {
  // Twice 1.5 is 3, whose bits these are.
  expect(R"(write((float*)shared + t, 1.5F);
            fence_async_proxy(); sync_block();
            if (t < 2) tma_add((float*)out, (float*)shared, 128), wait_for_tma_adds();)",
         [](int i) { return i < 32 ? 0x40400000 : 0; });
}

constexpr const char* expect_a_box = R"(
    char* box = shared_memory() + 1024;
    if (t == 0) { initialize(barrier, 1); publish_barriers(); }
    cluster_arrive(); cluster_wait();
    if (t == 0) arrive_expecting(barrier, 8192);)";

class TensorUnits : public Hardware {
  void SetUp() override {
    Hardware::SetUp();
    if (on_gpu() && device()->gpu().capability != 90) GTEST_SKIP() << "the GPU is not a Hopper";
    std::erase_if(host_routing().also_compile, [](const auto& target) { return target != "h100"; });
  }

 protected:
  /// Of `arguments.halves`, as an integer.
  static int half(int row, int column) {
    return row < 24 && column < 80 && column % 2 == 0 ? 40 * row + column / 2 : 0;
  }

  /// `start` declares `sums`, and starts a matmul of `tile`, which has `arguments.halves`.
  void expect_matmul(const std::string& start, const char* result, auto expected) {
    expect(fmt::format(R"({} if (t == 0) tma_load(box, arguments.halves, {{}}, barrier, true);
                          wait_for_phase(barrier, 0);
                          using Tile = SharedTile<float16, 64, 64>;
                          const auto tile = ((Tile*)box)->address();
                          {} Mma<Wgmma>::commit(); Mma<Wgmma>::wait(sums); write(out + i, {});)",
                       expect_a_box, start, result),
           expected, {.threads = 128, .shared_bytes = 9216});
  }
};
WARPFUSE_ON_BACKEND(emulator, TensorUnits);
WARPFUSE_ON_BACKEND(gpu, TensorUnits);

TEST_P(TensorUnits, BoxesAreSwizzledAndFilledWithZeros) {
  for (const char* copy : {"if (t == 0) tma_load", "if (i == 0) tma_load_multicast"}) {
    expect(fmt::format(R"({} {}(box, arguments.halves, {{24, 18, 0, 0}}, barrier);
                          wait_for_phase(barrier, 0);
                          write(out + i, read((int*)box + t));
                          cluster_arrive(); cluster_wait();)",
                       expect_a_box, copy),
           [](int i) {
             const int row = i % 256 / 32;
             return half(18 + row, 24 + 2 * (i % 32 ^ row * 4));
           },
           {.blocks = 2, .threads = 256, .cluster = 2, .shared_bytes = 9216});
  }
}

TEST_P(TensorUnits, Im2colBoxesCrossRowsAndImages) {
  for (const char* copy :
       {"if (t == 0) tma_load_im2col<false, 2>", "if (i == 0) tma_load_im2col<true, 2>"}) {
    expect(fmt::format(R"({} {}(box, arguments.halves, {{24, {{1, 0}}, 0, {{1, 2}}}}, barrier);
                          wait_for_phase(barrier, 0);
                          write(out + i, read((int*)box + 128 * (i / 256) + t));
                          cluster_arrive(); cluster_wait();)",
                       expect_a_box, copy),
           [](int i) {
             const int row = i / 256 * 4 + i % 256 / 32, place = 1 + row;
             const int x = place % 3 * 2, y = place / 3 % 2 + 2, image = place / 6;
             const int column = 24 + 2 * (i % 32 ^ row % 8 * 4);
             return x < 4 && y < 3 ? half(12 * image + 4 * y + x, column) : 0;
           },
           {.blocks = 2, .threads = 256, .cluster = 2, .shared_bytes = 9216});
  }
}

TEST_P(TensorUnits, MatmulsOfTilesEitherWayRound) {
  for (const bool turned : {false, true}) {
    // Small integers are float16's subnormals, so every sum is exact.
    const auto sum = [&](int t, int down, int across) {
      const int row = t / 32 * 16 + t % 32 / 4 + down, column = t % 4 * 2 + across;
      int total = 0;
      for (int k = 0; k < 64; ++k) {
        total += turned ? half(k, row) * half(column, k) : half(row, k) * half(k, column);
      }
      return total;
    };
    expect_matmul(fmt::format(R"(Accumulator<64> sums; Mma<Wgmma>::fence();
                                 Mma<Wgmma>::multiply(sums, SharedOperand<Tile, {0}>::of(tile),
                                               SharedOperand<Tile, !{0}>::of(tile));)",
                              turned),
                  "int(sums[{0}] * 0x1p48F) + int(sums[{6}] * 0x1p48F) / 2",
                  [&](int t) { return sum(t, 0, 0) + sum(t, 8, 8) / 2; });
  }
}

TEST_P(TensorUnits, MatmulsFromRegisters) {
  // The upper rows are ones, which sum the tile's columns, and the lower rows zeros.
  expect_matmul(R"(Accumulator<64> sums; RegisterOperand<float16, 64> ones;
                   for (auto pair : ones.pairs()) ones[pair] = pair.own_row() ? 0 : 0x3c003c00;
                   Mma<Wgmma>::fence(ones); Mma<Wgmma>::multiply(sums, ones, transposed(tile));)",
                "int(sums[{4}] * 0x1p24F) + int(sums[{6}] * 0x1p24F)", [](int t) {
                  int sum = 0;
                  for (int k = 0; k < 64; ++k) sum += half(k, 8 + t % 4 * 2);
                  return sum;
                });
}

TEST_P(TensorUnits, MatmulsOfThirtyTwoColumns) {
  // Each sum is that of a row of the tile.
  expect_matmul(R"(Accumulator<32> sums; RegisterOperand<float16, 64> ones;
                   for (auto pair : ones.pairs()) ones[pair] = 0x3c003c00;
                   Mma<Wgmma>::fence(ones);
                   Mma<Wgmma>::multiply(sums, ones, SharedOperand<Tile>::of(tile).slice<32>(0));)",
                "int(sums[{8}] * 0x1p24F)", [](int t) {
                  int sum = 0;
                  for (int k = 0; k < 64; ++k) sum += half(16 + t % 4 * 2, k);
                  return sum;
                });
}

TEST_P(TensorUnits, MatmulsOfATileThatThreadsWrote) {
  // Every element is one, so every sum is the 64 values of k.
  expect_matmul(R"(for (int n = t; n < 2048; n += 128) write((unsigned*)box + n, 0x3c003c00U);
                   fence_async_proxy(); sync_block(); Accumulator<48> sums; Mma<Wgmma>::fence();
                   Mma<Wgmma>::multiply(sums, transposed(tile), transposed(tile).slice<48>(0));)",
                "int(sums[{0}] + sums[{23}])", [](int) { return 128; });
}

// ---- Numbers

TEST_P(Hardware, BitsOfWords) {
  expect_true({"bit_cast<unsigned>(opaque(-1.0F)) == 0xbf800000",
               "bit_cast<double>(opaque(0x4008000000000000LL)) == 3",
               "multiply_high(opaque(~0U), ~0U) == ~1U", "multiply_high(opaque(~0ULL), 5ULL) == 4",
               "(mask_and_flip<0xfc, 0xa0a>(opaque(0xcccU))) == 0xac6",
               "shift_pair_left(opaque(0x12345678U), 0xabcdef01U, 16) == 0xef011234",
               "shift_pair_left(opaque(0x12345678U), 0xabcdef01U, 0) == 0xabcdef01"});
}

TEST_P(Hardware, Converts16BitFloats) {
  expect_true({"to_bfloat16_pair(opaque(1 + 0x1p-8F), opaque(1 + 0x3p-8F)) == 0x3f823f80",
               "to_bfloat16_pair(opaque(-0x1.ffp127F), opaque(0x3p-134F)) == 0x0002ff80",
               "to_bfloat16_pair(bit_cast<float>(opaque(-1)), opaque(-0.0F)) == 0x80007fff",
               "to_float16_pair(opaque(1 + 0x1p-11F), opaque(1 + 0x3p-11F)) == 0x3c023c00",
               "to_float16_pair(opaque(65520.0F), opaque(0x3p-25F)) == 0x00027c00",
               "to_float16_pair(bit_cast<float>(opaque(-1)), opaque(-0.0F)) == 0x80007fff",
               "from_float16(opaque(0xfbff)) == -65504", "from_float16(opaque(1)) == 0x1p-24F",
               "isinf(from_float16(opaque(0x7c00)))", "isnan(from_float16(opaque(0x7c01)))"});
}

TEST_P(Hardware, MaxAndMinKeepNan) {
  expect_true({"max_nan(opaque(-3.0F), 2) == 2", "min_nan(opaque(-3.0F), 2) == -3",
               "isnan(max_nan(bit_cast<float>(opaque(-1)), 2))",
               "isnan(min_nan(2, bit_cast<float>(opaque(-1))))",
               "!signbit(max_nan(opaque(-0.0F), opaque(0.0F)))",
               "signbit(min_nan(opaque(0.0F), opaque(-0.0F)))"});
}

TEST_P(Hardware, ApproximateInstructions) {
  expect_true({"fabs(reciprocal_sqrt(opaque(9.0F)) * 3.0 - 1) < 0x1p-22",
               "fabs(reciprocal_sqrt(opaque(0x1p-140F)) * 0x1p-70 - 1) < 0x1p-22",
               "fabs(reciprocal_sqrt(opaque(9.0)) * 3 - 1) < 0x1p-51",
               "isinf(reciprocal_sqrt(opaque(0.0F)))", "isnan(reciprocal_sqrt(opaque(-1.0)))",
               "fabs(fast_exp2(opaque(10.5F)) / 1448.1546878700494 - 1) < 0x1p-22",
               "fast_exp2(opaque(0.0F)) == 1", "fast_exp2(opaque(-130.0F)) == 0",
               "isinf(fast_exp2(opaque(129.0F)))",
               "fabs(fast_log2(opaque(10.0F)) - 3.321928094887362) < 0x1p-20",
               "fabs(fast_reciprocal(opaque(7.0F)) * 7.0 - 1) < 0x1p-23",
               "fast_reciprocal(opaque(0x1p127F)) == 0",
               "isinf(fast_reciprocal(opaque(0x1p-127F)))"});
}

}  // namespace
}  // namespace warpfuse::test
