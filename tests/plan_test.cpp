// Which kernels a plan has, how they reach memory, and what the compiler makes of them.
#include <set>

#include "gradient/reverse.hpp"
#include "step/workspace.hpp"
#include "support/plans.hpp"

namespace warpfuse::test::plans {
namespace {

TEST(Products, ReadViewsWhereTheyLie) {
  const auto scores = [](Expr q, Expr k) {
    const auto heads = [](const Expr& x) {
      return permute_dims(reshape(x, {512, 8, 128}), {1, 0, 2});
    };
    return matmul(heads(q), heads(k).mT());
  };
  EXPECT_EQ(steps(plan(scores, matrix, matrix)), "library");
  const auto strided = [](Expr x) { return matmul(x(Slice{}, Slice{.step = 2}), x); };
  EXPECT_EQ(steps(plan(strided, matrix)), "map library");
}

TEST(Products, GoToTheLibraryOnlyWhenPlainAndAligned) {
  EXPECT_EQ(steps(plan(linear, matrix, weights)), "library");
  EXPECT_EQ(steps(plan(linear_gelu, matrix, weights)), "matmul");
  EXPECT_EQ(steps(plan(linear, matrix, narrow({50'257, 1024}))), "matmul");
  EXPECT_EQ(steps(plan(linear, narrow({4099, 4099}), narrow({4099, 4099}))), "map matmul");
}

TEST(Products, OtherTypesAndTinyMatricesUseTheLibrary) {
  EXPECT_EQ(steps(plan(linear_gelu, Spec{matrix.shape}, Spec{weights.shape})), "library map");
  EXPECT_EQ(steps(plan(linear_gelu, narrow({70'000, 8, 8}), narrow({70'000, 8, 8}))),
            "library map");
}

TEST(Products, TwoThatShareAnOperandAreOneKernel) {
  const auto packed = [](Expr x, Expr both) {
    const Expr y = linear(x, both);
    return nn::silu(y(ellipsis, Slice{0, 1024})) * y(ellipsis, Slice{1024});
  };
  for (const Plan& fused :
       {plan(swiglu, matrix, weights, weights), plan(packed, matrix, narrow({2048, 1024}))}) {
    EXPECT_EQ(steps(fused), "matmul");
    EXPECT_EQ(fused.workspace_bytes, 0);
    EXPECT_EQ(fused.steps[0].bytes, 6 * matrix_bytes);
  }
}

TEST(Products, ThatAreReducedAreNeverStored) {
  const Plan loss =
      plan(linear_loss, narrow({8192, 2048}), narrow({128'256, 2048}), Spec{{8192}, int64});
  EXPECT_EQ(steps(loss), "matmul reduce reduce");
  const Plan search = plan(nearest_centroid, narrow({262'144, 128}), narrow({4096, 128}));
  EXPECT_EQ(steps(search), "reduce matmul reduce");
  // Either product would take 2 GB.
  EXPECT_LT(loss.workspace_bytes, 100'000'000);
  EXPECT_LT(search.workspace_bytes, 100'000'000);
}

TEST(Products, ThinOnesCutKToFillTheGpu) {
  const Plan thin = plan(linear_gelu, narrow({1, 16'384}), narrow({1024, 16'384}));
  EXPECT_EQ(steps(thin), "matmul reduce");
  EXPECT_GT(kernel(thin).launch.blocks, 132 / 2);
}

TEST(Accesses, AreProvedAlignedOrStagedThroughSharedMemory) {
  const Plan aligned = plan([](Expr x, Expr b) { return x + b; }, matrix, row);
  EXPECT_THAT(kernel(aligned).source(), HasSubstr("pack_size = 8"));
  EXPECT_THAT(kernel(aligned).source(), testing::Not(HasSubstr("Adjacent")));
  const auto channels_last = [](Expr x) { return permute_dims(x, {0, 2, 3, 1}); };
  for (const std::int64_t channels : {3, 256}) {
    EXPECT_THAT(kernel(plan(channels_last, Spec{{4, channels, 56, 56}})).entry.name,
                testing::StartsWith("warpfuse_transpose_"));
  }
}

TEST(Accesses, FollowTheGatheredRowsAndNotTheirIndices) {
  const Plan sums = plan([](Expr x, Expr i) { return sum(x[i], 1); }, matrix, Spec{{9999}, int32});
  EXPECT_THAT(kernel(sums).source(), HasSubstr("inner = 1"));
}

TEST(Accesses, Use64BitOffsetsOnlyWhenTheyMust) {
  const auto twice = [](Expr x) { return x + x; };
  EXPECT_THAT(kernel(plan(twice, Spec{{1 << 30}})).source(), HasSubstr("Index = int;"));
  EXPECT_THAT(kernel(plan(twice, Spec{{1 << 16, 1 << 16}})).source(),
              HasSubstr("Index = long long;"));
}

TEST(Precision, FastInstructionsOnlyWhereTheResultIsNarrow) {
  const auto source = [](auto function) { return kernel(plan(function, matrix)).source(); };
  EXPECT_THAT(source([](Expr x) { return exp(x); }), HasSubstr("fast_exp"));
  EXPECT_THAT(source([](Expr x) { return astype(exp(astype(x, float32)), float16); }),
              HasSubstr("fast_exp"));
  EXPECT_THAT(source([](Expr x) { return exp(astype(x, float32)); }),
              testing::Not(HasSubstr("fast_")));
}

TEST(Rows, GrowFromPartOfAWarpToACluster) {
  const auto launch = [](std::int64_t width) {
    const Plan fused = plan(softmax_by_hand, Spec{{4096, width}, bfloat16});
    EXPECT_EQ(steps(fused), "reduce");
    return kernel(fused).launch;
  };
  EXPECT_LT(launch(64).blocks, 4096 * 32 / launch(64).threads);
  EXPECT_EQ(launch(8192).cluster, 1);
  EXPECT_EQ(launch(262'144).cluster, 8);
  EXPECT_EQ(steps(plan({"a100"}, softmax_by_hand, Spec{{4096, 262'144}})), "reduce map");
}

TEST(Rows, FewLongOnesAreSharedByManyBlocks) {
  const Plan split = plan([](Expr x) { return sum(x); }, Spec{{1 << 28}});
  EXPECT_EQ(steps(split), "reduce reduce");
  EXPECT_GE(kernel(split).launch.blocks, 132);
  EXPECT_EQ(kernel(split, 0).source(), kernel(split, 1).source());
}

TEST(Sources, FewServeEveryLength) {
  std::set<std::string> sources;
  for (std::int64_t length = 1; length <= 4096; length += length < 130 ? 1 : 37) {
    const auto masked = [](Expr x) {
      const Expr i = arange(x.shape()[0]);
      return nn::softmax(where(expand_dims(i, 1) >= i, x / x.shape()[0], -INFINITY));
    };
    sources.insert(kernel(plan(masked, Spec{{length, length}, bfloat16})).source());
  }
  EXPECT_LE(sources.size(), 6);
}

TEST(InPlace, AnUpdateMovesOnlyWhatChanges) {
  const auto append = [](Expr cache, Expr slots, Expr rows) {
    return cache.at(slots).set(rows, IndexMode::raise, true);
  };
  const Plan direct = plan(in_place, append, matrix, Spec{{4}, int32}, Spec{{4, 1024}, bfloat16});
  EXPECT_EQ(steps(direct), "map");
  EXPECT_EQ(direct.steps[0].bytes, 2 * 4 * 2048 + 16);
}

TEST(InPlace, AnUpdateMayReadItsTarget) {
  const auto decay = [](Expr table, Expr slots) { return table.at(slots).set(table[slots] * 0.9); };
  const auto recurrence = [](Expr y) {
    for (int t = 1; t < 8; ++t) y = y.at(t).set(y[t - 1] * 0.9 + y[t]);
    return y;
  };
  for (const Plan& small :
       {plan(in_place, decay, matrix, Spec{{4}, int32}), plan(in_place, recurrence, matrix)}) {
    for (const Step& step : small.steps) EXPECT_LT(step.bytes, matrix_bytes / 32);
  }
}

TEST(InPlace, TakesADetourOnlyWhenItMust) {
  EXPECT_EQ(steps(plan(in_place, softmax_by_hand, matrix)), "reduce");
  EXPECT_EQ(steps(plan(in_place, [](Expr x) { return x; }, matrix)), "");
  EXPECT_EQ(steps(plan(in_place, [](Expr x) { return roll(x, 1, 0); }, matrix)), "map map");
}

TEST(Workspace, ReusesAndJoinsWhatIsReleased) {
  Workspace workspace(0);
  const auto offset = [&](Address address) { return workspace.rooms()[address.slot].offset; };
  const Address first = workspace.allocate(1);
  const Address second = workspace.allocate(300);
  const Address third = workspace.allocate(256);
  EXPECT_EQ(offset(third), 768);
  workspace.release(second);
  workspace.release(first);
  EXPECT_EQ(offset(workspace.allocate(700)), 0);
  workspace.release(third);
  EXPECT_EQ(offset(workspace.allocate(512)), 768);
  EXPECT_EQ(workspace.bytes(), 1280);
}

TEST(Workspace, PutsTheLargestRoomsFirstIfThatLeavesFewerGaps) {
  Workspace workspace(0);
  const Address brief = workspace.allocate(512);
  const Address lasting = workspace.allocate(256);
  workspace.release(brief);
  const Address large = workspace.allocate(1024);
  EXPECT_EQ(workspace.bytes(), 1792);
  workspace.compact();
  EXPECT_EQ(workspace.bytes(), 1280);
  EXPECT_EQ(workspace.rooms()[brief.slot].offset, 0);
  EXPECT_EQ(workspace.rooms()[large.slot].offset, 0);
  EXPECT_EQ(workspace.rooms()[lasting.slot].offset, 1024);
}

TEST(Compiled, CommonKernelsSpillNothing) {
  const auto block = jit([](Expr x, Expr w, Expr target) {
    const Expr h = nn::layer_norm(x, w, w);
    return std::tuple(nn::cross_entropy(h, target), sum(nn::gelu(x), 0), x.mT());
  });
  for (const StepReport& step :
       block.explain(matrix, row, Spec{{512}, int64}, target("h100")).steps) {
    EXPECT_EQ(step.spill_bytes, 0) << step.source;
    EXPECT_LE(step.registers, 80) << step.source;
  }
}

TEST(Compiled, BothGradientsOfAnOddProductShareOnePaddedCopyAndAvoidTheLibrary) {
  const auto gradients = [](Expr dy, Expr x, Expr w) {
    return std::pair(matmul(dy, w), matmul(dy.mT(), x));
  };
  const Report report = jit(gradients).explain(narrow({4096, 50'257}), narrow({4096, 768}),
                                               narrow({50'257, 768}), target("h100"));
  EXPECT_THAT(report.steps, testing::ElementsAre(testing::Field(&StepReport::family, "map"),
                                                 testing::Field(&StepReport::family, "matmul"),
                                                 testing::Field(&StepReport::family, "matmul")));
}

TEST(Compiled, NoTileInTheMenuSpills) {
  std::set<std::string> tiles;
  const auto compile = [&](auto function, const auto&... specs) {
    for (const StepReport& step : jit(function).explain(specs..., target("h100")).steps) {
      if (step.family != "matmul") continue;
      EXPECT_EQ(step.spill_bytes, 0) << step.source;
      const auto constant = [&](const std::string& name) {
        return std::stoi(step.source.substr(step.source.find(name) + name.size()));
      };
      tiles.insert(fmt::format("{}x{}", constant("tile_rows = "), constant("tile_columns = ")));
    }
  };
  const Spec large = narrow({8192, 4096});
  compile(swiglu, large, large, large);
  compile([](Expr x, Expr w) { return matmul(x, w.mT()); }, large, narrow({50'257, 4096}));
  compile(linear_loss, large, large, Spec{{8192}, int64});
  compile(nearest_centroid, narrow({262'144, 128}), narrow({4096, 128}));
  compile(linear_gelu, narrow({2048, 2048}), narrow({2048, 2048}));
  compile(linear_gelu, narrow({64, 4096}), narrow({16'384, 4096}));
  compile(linear_gelu, narrow({64, 256}), narrow({4096, 256}));
  EXPECT_THAT(tiles, testing::UnorderedElementsAre("128x192", "128x128", "64x128"));
}

}  // namespace
}  // namespace warpfuse::test::plans
