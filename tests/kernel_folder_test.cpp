#include "cuda/kernel_folder.hpp"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "cuda/kernel_cache.hpp"
#include "cuda/kernel_file.hpp"
#include "step/gpu.hpp"
#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

namespace fs = std::filesystem;
using cuda::KernelFolder;
using testing::AllOf;

class KernelFolders : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }

  /// What a new process would do, with a cache that shares the folder and has room for one kernel.
  std::string fetch(KernelFolder::Mode mode, const cuda::KernelSource& source) const {
    cuda::KernelCache cache({root, 8000}, KernelFolder(root, mode));
    return cache.get({&source, 1})[0]->code;
  }
  std::string fill(const cuda::KernelSource& source) const {
    return fetch(KernelFolder::Mode::fill, source);
  }
  std::string use(const cuda::KernelSource& source) const {
    return fetch(KernelFolder::Mode::use, source);
  }
  fs::path kernel_file() const {
    for (const fs::path& path : fs::directory_iterator(root)) {
      if (path.extension() == ".kernel") return path;
    }
    return {};
  }

  static constexpr cuda::KernelSource one{"__global__ void k(int* x) { *x = 1; }", "sm_80"};
  static constexpr cuda::KernelSource two{"__global__ void k(int* x) { *x = 2; }", "sm_80"};
  const fs::path root = fs::path(testing::TempDir()) / fmt::format("warpfuse-kept-{}", getpid());
};

TEST_F(KernelFolders, OutliveEvictionAndClearing) {
  const std::string code = fill(one);
  fill(two);
  fill({two.text, "sm_90a"});
  const cuda::DiskCache cache({root, 8000});
  const CacheInfo info = cache.info();
  EXPECT_THAT(info.entries, AllOf(testing::Gt(0), testing::Lt(3)));
  EXPECT_EQ(cache.clear(), info.entries);
  EXPECT_EQ(cache.info().bytes, 0);
  const Stats before = stats();
  EXPECT_EQ(use(one), code);
  EXPECT_NE(use(two), code);
  EXPECT_EQ(stats().compiles, before.compiles);
}

TEST_F(KernelFolders, TakeWhatMemoryAndTheCacheAlreadyHold) {
  cuda::KernelCache cache({root / "cache"});
  cache.get({&one, 1});
  cuda::KernelCache({root / "cache"}).get({&two, 1});
  const Stats before = stats();
  cache.set_folder(KernelFolder(root, KernelFolder::Mode::fill));
  const auto cubins = cache.get(std::array{one, two});
  EXPECT_EQ(stats().compiles, before.compiles);
  EXPECT_EQ(use(one), cubins[0]->code);
  EXPECT_EQ(use(two), cubins[1]->code);
}

TEST_F(KernelFolders, AMissRaisesWhateverTheCachesHold) {
  fill(one);
  cuda::KernelCache cache({root / "cache"});
  cache.get({&two, 1});
  cache.set_folder(KernelFolder(root, KernelFolder::Mode::use));
  EXPECT_THAT([&] { cache.get({&two, 1}); }, raises("lacks a kernel"));
  const auto other_gpu = [&] { use({one.text, "sm_90a"}); };
  EXPECT_THAT(other_gpu, AllOf(raises("for sm_90a"), raises("holds 1 for sm_80"),
                               raises(root.string()), raises("fill_kernel_folder")));
}

TEST_F(KernelFolders, DamageRaisesUntilTheFolderIsFilledAgain) {
  const std::string code = fill(one);
  const fs::path path = kernel_file();
  const std::string whole = cuda::read_file(path).value();
  std::vector<std::string> damaged = {"", whole.substr(0, whole.size() - 1), whole + "\n",
                                      cuda::KernelFile{"another key", {{}, code}}.encode()};
  for (std::size_t i = 0; i < whole.size(); i += i < 100 ? 1 : 500) {
    damaged.push_back(whole);
    damaged.back()[i] ^= 1;
  }
  for (const std::string& bytes : damaged) {
    std::ofstream(path) << bytes;
    ASSERT_THAT([&] { use(one); }, raises(path.string() + " is damaged"));
  }
  fill(one);
  EXPECT_EQ(use(one), code);
}

TEST_F(KernelFolders, AFailureToWriteRaises) {
  fill(one);
  const fs::path path = kernel_file();
  fs::remove(path);
  fs::create_directories(path / "in the way");
  EXPECT_THAT([&] { fill(one); }, raises("cannot write " + path.string()));
  EXPECT_THAT([&] { fill_kernel_folder(root / "warpfuse-format.txt" / "kernels"); },
              raises("cannot make the folder"));
}

TEST_F(KernelFolders, OnlyAKnownFormatOpens) {
  EXPECT_THAT([] { use_kernel_folder(""); }, raises("no name"));
  EXPECT_THAT([&] { use(one); }, raises("does not exist"));
  fs::create_directories(root);
  EXPECT_THAT([&] { use(one); }, raises("has no warpfuse-format.txt"));
  const std::string code = fill(one);
  const auto say = [&](const char* text) { std::ofstream(root / "warpfuse-format.txt") << text; };
  say("\xef\xbb\xbfwarpfuse kernel folder 1\r\n");
  EXPECT_EQ(use(one), code);
  say("warpfuse kernel folder 2\n");
  EXPECT_THAT([&] { use(one); }, raises("has format 2"));
  EXPECT_THAT([&] { fill(two); }, raises("has format 2"));
  say("warpfuse kern");
  EXPECT_THAT([&] { use(one); }, raises("is damaged"));
}

// Users have folders like this one. Every later release must pass this test as it stands.
TEST_F(KernelFolders, FormatOneStillOpens) {
  fs::create_directories(root);
  std::ofstream(root / "warpfuse-format.txt") << "warpfuse kernel folder 1\n";
  std::ofstream(root / "04601cf39ccec7e7.kernel")
      << "warpfuse kernel 1 195df748711de7d6\n0.0.1 13000 32 8 400 12\nsm_80 sourcemachine code";
  const KernelFolder folder(root, KernelFolder::Mode::use);
  folder.open();
  const cuda::Cubin cubin = folder.read("sm_80 source", {});
  EXPECT_EQ(cubin.code, "machine code");
  EXPECT_THAT(cubin.facts, testing::FieldsAre(13000, 32, 8, 400));
  EXPECT_THAT([&] { use(one); }, raises("holds 1 for sm_80 from Warpfuse 0.0.1"));
}

using Deployment = BackendTest;
WARPFUSE_ON_BACKEND(gpu, Deployment);

// The kernels depend on the GPU's description, so a target's must be the real card's.
TEST_P(Deployment, AFolderFilledForATargetServesTheRealGpu) {
  const auto layer = [](Expr x, Expr weight) {
    const Expr heads = reshape(nn::silu(matmul(x, weight)), {1, 2, 256, 128});
    return nn::softmax(reshape(attention(heads, heads, heads), {512, 128}));
  };
  const Tensor x = random({512, 128}, bfloat16);
  const Tensor weight = uniform({128, 128}, bfloat16, -0.1, 0.1);
  const Tensor on_cpu = Tensor::empty(x.shape(), bfloat16);
  if (compiled_only(jit(layer), on_cpu, weight.spec(), out(on_cpu))) return;

  const Gpu& real = device()->gpu();
  const std::string model = real.name.find("H200") != std::string::npos ? "h200" : "h100";
  if (real.capability != 90 || real.sm_count != 132) GTEST_SKIP() << "no target is this GPU";
  EXPECT_EQ(named_gpu(model).threads_per_sm, real.threads_per_sm);
  EXPECT_EQ(named_gpu(model).shared_bytes_per_block, real.shared_bytes_per_block);
  const Tensor expected = jit(layer)(x, weight);

  const fs::path root = fs::path(testing::TempDir()) / fmt::format("warpfuse-gpu-{}", getpid());
  fill_kernel_folder(root);
  jit(layer).precompile(on_cpu, weight.spec(), out(on_cpu), target(model));
  use_kernel_folder(root);
  EXPECT_THAT([&] { jit([](Expr y) { return cos(y); })(x); }, raises("computes [cos]"));
  EXPECT_NO_THROW(jit(layer)(x, weight, out(x)));
  close_kernel_folder();
  fs::remove_all(root);
  EXPECT_TRUE(all_close(x, expected));
}

}  // namespace
}  // namespace warpfuse::test
