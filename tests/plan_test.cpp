// What the planner makes of a function. Nothing here compiles or runs a kernel.
#include "step/step.hpp"

#include <fmt/ranges.h>

#include <set>

#include "plan/plan.hpp"
#include "step/workspace.hpp"
#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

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
  Gpu gpu = named_gpu(settings.target);
  gpu.portable = settings.portable;
  return make_plan(graph, signature, gpu);
}
template <class F, std::same_as<Spec>... Specs>
Plan plan(F function, const Specs&... specs) {
  return plan(Settings{}, function, specs...);
}

std::string steps(const Plan& plan) {
  std::vector<std::string> names;
  names.reserve(plan.steps.size());
  for (const Step& step : plan.steps) names.push_back(step.family);
  return fmt::to_string(fmt::join(names, " "));
}

const KernelCall& kernel(const Plan& plan, int step = 0) {
  return std::get<KernelCall>(plan.steps.at(step).call);
}

const Spec matrix{{512, 1024}, bfloat16};
const Spec weights{{1024, 1024}, bfloat16};
const Spec row{{1024}, bfloat16};
constexpr std::int64_t matrix_bytes = std::int64_t{512} * 1024 * 2;
const Settings in_place{.overlaps = {{.output = 0, .input = 0, .identical = true}}};

Expr softmax_by_hand(const Expr& x) {
  const Expr terms = exp(x - max(x, -1, true));
  return terms / sum(terms, -1, true);
}

Expr linear(const Expr& x, const Expr& w) { return matmul(x, w.mT()); }
Expr linear_gelu(const Expr& x, const Expr& w) { return nn::gelu(linear(x, w)); }
Expr swiglu(const Expr& x, const Expr& gate, const Expr& up) {
  return nn::silu(linear(x, gate)) * linear(x, up);
}
Expr linear_loss(const Expr& x, const Expr& w, const Expr& target) {
  return nn::cross_entropy(30 * tanh(linear(x, w) / 30), target);
}
Expr nearest_centroid(const Expr& x, const Expr& centroids) {
  return argmin(sum(square(astype(centroids, float32)), 1) - 2 * linear(x, centroids), 1);
}
Spec narrow(const Shape& shape) { return {shape, bfloat16}; }

TEST(Fusion, MapsAndViewsAreOneKernel) {
  const Plan fused = plan(
      [](Expr x, Expr b) {
        const Expr y = tanh(x + b);
        return std::tuple(y, roll(x, 1, 0) * y, pad(x(Slice{1}), {{0, 1}, {0, 0}}) + flip(x, 1));
      },
      matrix, row);
  EXPECT_EQ(steps(fused), "map");
  EXPECT_EQ(fused.workspace_bytes, 0);
  EXPECT_EQ(fused.steps[0].bytes, 4 * matrix_bytes + 2048);
}

TEST(Fusion, ASoftmaxByHandTakesOnePassForBothStatistics) {
  const Plan fused = plan(softmax_by_hand, matrix);
  EXPECT_EQ(steps(fused), "reduce");
  EXPECT_THAT(fused.steps[0].operations, testing::Contains("sum_exp"));
  EXPECT_THAT(kernel(fused).source(), HasSubstr("passes = 2"));
}

TEST(Fusion, ReshapesDoNotEndAGroup) {
  const auto group_norm = [](Expr x, Expr weight) {
    return reshape(nn::layer_norm(reshape(x, {8, 4, -1})), x.shape()) * reshape(weight, {-1, 1, 1});
  };
  EXPECT_EQ(steps(plan(group_norm, Spec{{8, 32, 14, 14}}, Spec{{32}})), "reduce");
}

TEST(Fusion, ReductionsOfOneShapeShareAKernel) {
  const auto cosine = [](Expr a, Expr b) {
    return sum(a * b, 1) * rsqrt(sum(a * a, 1) * sum(b * b, 1));
  };
  const Plan fused = plan(cosine, matrix, matrix);
  EXPECT_EQ(steps(fused), "reduce");
  EXPECT_EQ(fused.steps[0].bytes, 2 * matrix_bytes + 1024);
}

TEST(Fusion, AShortSumUnrollsIntoALongerReduction) {
  const auto nearest = [](Expr a) { return argmin(sum(square(expand_dims(a, 1) - a), -1), 1); };
  const auto forces = [](Expr a) {
    const Expr apart = expand_dims(a, 1) - a;
    return sum(apart * rsqrt(sum(square(apart), -1, true) + 1), 1);
  };
  EXPECT_EQ(steps(plan(nearest, Spec{{100'000, 3}})), "reduce");
  EXPECT_EQ(steps(plan(forces, Spec{{100'000, 3}})), "reduce");
}

TEST(Fusion, AGroupSaysWhyItEnded) {
  const auto reason = [](auto function, const Spec& x) {
    return plan(function, x).steps[0].reason;
  };
  EXPECT_THAT(reason([](Expr x) { return sum(x - max(x, 1, true), 0); }, matrix),
              HasSubstr("reduces other axes"));
  EXPECT_THAT(reason([](Expr x) { return flip(max(x, 1)); }, matrix), HasSubstr("other positions"));
  EXPECT_THAT(reason([](Expr x) { return matmul(exp(x), x.mT()); }, matrix), HasSubstr("product"));
  EXPECT_THAT(reason(softmax_by_hand, Spec{{2048, 1 << 20}}), HasSubstr("does not fit on chip"));
}

TEST(Fusion, ACostlyBroadcastIsComputedOnce) {
  EXPECT_EQ(steps(plan([](Expr x, Expr b) { return x * (b + 1); }, matrix, row)), "map");
  EXPECT_EQ(steps(plan([](Expr x, Expr b) { return x * sin(pow(b, b)); }, matrix, row)), "map map");
}

TEST(Fusion, AResidualStreamIsStoredOncePerLayer) {
  const auto layers = [](Expr x, Expr w) {
    for (int i = 0; i < 20; ++i) x += matmul(nn::rms_norm(x), w.mT());
    return x;
  };
  // Each sum joins the next norm. The last has none, and on Hopper joins its product.
  EXPECT_EQ(plan(layers, matrix, weights).steps.size(), 2 * 20);
  const Plan deep = plan({.portable = true}, layers, matrix, weights);
  EXPECT_EQ(deep.steps.size(), 2 * 20 + 1);
  for (const Step& step : deep.steps) EXPECT_LE(step.bytes, 4 * matrix_bytes);
  // Four live arrays and the library's scratch, however many layers there are.
  EXPECT_LE(deep.workspace_bytes, 4 * matrix_bytes + (32 << 20));
}

TEST(Fusion, RepeatedStencilsDoNotGrowExponentially) {
  const auto smooth = [](Expr x) {
    for (int i = 0; i < 40; ++i) x = (roll(x, 1, 0) + x + roll(x, -1, 0)) / 3;
    return x;
  };
  const Plan cut = plan(smooth, matrix);
  EXPECT_LE(cut.steps.size(), 40);
  EXPECT_EQ(cut.workspace_bytes, 2 * matrix_bytes);
}

TEST(Fusion, AHugeGraphIsCutIntoKernelsOfBoundedSize) {
  const auto chain = [](Expr x) {
    for (int i = 0; i < 20'000; ++i) x = x * x + i;
    return x;
  };
  const Plan cut = plan(chain, row);
  EXPECT_LE(cut.steps.size(), 100);
  EXPECT_THAT(cut.steps[0].reason, HasSubstr("too large"));
}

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

TEST(Products, OtherTypesGpusAndThePortableOptionUseTheLibrary) {
  EXPECT_EQ(steps(plan(linear_gelu, Spec{matrix.shape}, Spec{weights.shape})), "library map");
  EXPECT_EQ(steps(plan(linear_gelu, narrow({70'000, 8, 8}), narrow({70'000, 8, 8}))),
            "library map");
  for (const Settings& other : {Settings{"a100"}, Settings{"b200"}, Settings{.portable = true}}) {
    EXPECT_EQ(steps(plan(other, swiglu, matrix, weights, weights)), "library library map");
  }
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
}  // namespace warpfuse::test
