// What the planner makes of a function. Nothing here compiles or runs a kernel.
#include "step/step.hpp"

#include <fmt/ranges.h>

#include <numeric>
#include <random>
#include <set>

#include "gradient/reverse.hpp"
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
  graph.outputs = without_marks(graph.outputs);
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

std::int64_t moved_bytes(const Plan& plan) {
  std::int64_t bytes = 0;
  for (const Step& step : plan.steps) bytes += step.bytes;
  return bytes;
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

constexpr std::int64_t grid_bytes = std::int64_t{4096} * 4096 * 4;
const Slice inner{1, -1};

Expr neighbours(const Expr& u) {
  return u(Slice{2}, inner) + u(Slice{0, -2}, inner) + u(inner, Slice{2}) + u(inner, Slice{0, -2});
}

/// As PyTorch's graphs spell an assignment to the interior.
Expr joined_interior(const Expr& u, const Expr& values) {
  const Expr rows = concat({u(inner, Slice{0, 1}), values, u(inner, Slice{-1})}, 1);
  return concat({u(Slice{0, 1}), rows, u(Slice{-1})}, 0);
}

TEST(Fusion, EachAssignmentToAnInteriorReadsOneArrayAndWritesOne) {
  const std::vector<std::function<Expr(const Expr&)>> spellings{
      [](const Expr& u) { return u.at(inner, inner).set(neighbours(u) / 4); },
      [](const Expr& u) { return u.at(inner, inner).add(neighbours(u) / 4); },
      [](const Expr& u) { return joined_interior(u, neighbours(u) / 4); },
      [](const Expr& u) {
        return u.at(Slice{16, -16}, Slice{16, -16})
            .set(neighbours(u(Slice{15, -15}, Slice{15, -15})));
      },
      [](const Expr& u) {  // `+=` assigns twice
        const Expr once = joined_interior(u, u(inner, inner) + neighbours(u));
        return joined_interior(once, once(inner, inner));
      }};
  for (const auto& step : spellings) {
    const auto relax = [&](Expr u) {
      for (int i = 0; i < 32; ++i) u = step(u);
      return u;
    };
    const Plan passes = plan(relax, Spec{{4096, 4096}});
    EXPECT_EQ(passes.steps.size(), 32);
    EXPECT_EQ(moved_bytes(passes), 32 * 2 * grid_bytes);
    EXPECT_EQ(passes.workspace_bytes, 2 * grid_bytes);
  }
}

TEST(Fusion, ACheapChainIsStoredBeforeItReadsManyArraysAgain) {
  const auto chain = [](Expr x) {
    for (int i = 0; i < 24; ++i) x += cumulative_sum(x.mT(), 1);
    return x;
  };
  for (const Step& step : plan(chain, Spec{{4096, 4096}}).steps)
    EXPECT_LE(step.bytes, 5 * grid_bytes);
}

/// A program drawn from `seed`, in which `spelling` decides the order of each commuting pair.
Exprs random_program(Exprs values, const Expr& w, unsigned seed, unsigned spelling) {
  std::mt19937 program(seed), coin(spelling);
  const auto pick = [&] { return values[values.size() - 1 - program() % 4]; };
  const auto commuted = [&](Expr a, Expr b) {
    if (coin() % 2 == 0) std::swap(a, b);
    const auto which = program() % 5;
    return which < 2 ? a + b : which < 4 ? a * b : maximum(a, b);
  };
  for (int line = 0; line < 12; ++line) {
    const Expr a = pick(), b = pick();
    const std::array others{b,
                            linear(b, w),
                            tanh(linear(b, w)),
                            rsqrt(mean(square(b), -1, true)),
                            max(b, 0, true),
                            roll(b, 1, 1),
                            Expr(0.5)};
    values.push_back(commuted(line % 3 == 0 ? linear(a, w) : a, others[program() % others.size()]));
  }
  return {values.back(), pick()};
}

/// What each step does and moves.
std::vector<std::string> outline(const Plan& plan) {
  std::vector<std::string> lines{fmt::format("workspace {}", plan.workspace_bytes)};
  for (const Step& step : plan.steps)
    lines.push_back(fmt::format("{} {} {}", step.family, step.operations, step.bytes));
  return lines;
}

TEST(Spellings, TheOrderOfCommutingOperandsChangesNoPlan) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    const auto planned = [&](unsigned spelling) {
      const auto forward = [&](const Exprs& x) {
        return random_program({x[0], x[1], x[0], x[1]}, x[2], seed, spelling);
      };
      const auto function = [&](Expr x, Expr y, Expr w) {
        const auto [values, pullback] = vjp(forward, {x, y, w});
        return seed % 2 == 0 ? values : pullback({x, y});
      };
      return outline(plan({seed % 3 == 0 ? "a100" : "h100"}, function, matrix, matrix, weights));
    };
    EXPECT_EQ(planned(2 * seed), planned(2 * seed + 1)) << "seed " << seed;
  }
}

TEST(Spellings, AScaleOnEitherSideJoinsTheProduct) {
  const auto scale = [](const Expr& x) { return rsqrt(mean(square(x), -1, true)); };
  const Plan right = plan([&](Expr x, Expr w) { return linear(x, w) * scale(x); }, matrix, weights);
  const Plan left = plan([&](Expr x, Expr w) { return scale(x) * linear(x, w); }, matrix, weights);
  EXPECT_EQ(outline(left), outline(right));
  EXPECT_EQ(steps(right), "reduce matmul");
}

TEST(Spellings, CommutedOperandsAreOneValue) {
  const auto both = [](Expr x, Expr y, Expr w) { return linear(x * y, w) * linear(y * x, w); };
  EXPECT_EQ(steps(plan(both, matrix, matrix, weights)), "map matmul");
}

Exprs products(const Expr& a, const Expr& b) {
  Exprs terms;
  for (std::int64_t i = 0; i < a.shape()[0]; ++i) terms.push_back(matmul(a[i], b[i]));
  return terms;
}
Expr added_up(const Exprs& terms) {
  return std::accumulate(terms.begin() + 1, terms.end(), terms[0]);
}

TEST(Sums, TakeNoMoreMemoryForMoreTerms) {
  const std::vector<std::function<Expr(Exprs)>> spellings{
      added_up, [](const Exprs& terms) { return sum(stack(terms), 0); },
      [](Exprs terms) {
        for (Expr& term : terms) term = nn::softmax(term);
        return added_up(terms);
      },
      [](const Exprs& terms) {
        Expr average = terms[0];
        for (const Expr& term : terms) average = 0.1 * tanh(term) + 0.9 * average;
        return average;
      }};
  for (const auto& total : spellings) {
    for (const auto& [target, dtype, k] :
         {std::tuple("h100", bfloat16, 2048), {"a100", bfloat16, 2048}, {"h100", float32, 256}}) {
      const std::int64_t term_bytes = std::int64_t{4096} * 4096 * itemsize(dtype);
      const Plan sums = plan(
          {target}, [&](Expr a, Expr b) { return total(products(a, b)); },
          Spec{{48, 4096, k}, dtype}, Spec{{48, k, 4096}, dtype});
      EXPECT_LE(sums.workspace_bytes, 12 * term_bytes) << target << &total - spellings.data();
    }
  }
}

TEST(Sums, OfLongProductsAccumulateInTheirEpilogues) {
  const Plan sums = plan([](Expr a, Expr b) { return added_up(products(a, b)); },
                         narrow({16, 4096, 4096}), narrow({16, 4096, 4096}));
  EXPECT_EQ(sums.steps.size(), 16);
  EXPECT_EQ(sums.workspace_bytes, grid_bytes);  // one float32 total
}

TEST(Sums, OfShortProductsAreOneProduct) {
  const Plan sums = plan([](Expr a, Expr b) { return added_up(products(a.mT(), b)); },
                         narrow({16, 64, 4096}), narrow({16, 64, 4096}));
  EXPECT_EQ(std::ranges::count(sums.steps, "map", &Step::family), sums.steps.size() - 1);
  EXPECT_LT(moved_bytes(sums), 2 * grid_bytes);
}

TEST(Sums, OfAFewTermsStoreNoTotal) {
  const Plan sums = plan(
      {"a100"}, [](Expr a, Expr b) { return added_up(products(a, b)); }, narrow({4, 4096, 4096}),
      narrow({4, 4096, 4096}));
  EXPECT_EQ(steps(sums), "library library library library map");
}

TEST(Products, ThatAreJoinedAreWrittenToTheirPlaces) {
  const Plan joined = plan(
      [](Expr a, Expr b) {
        Exprs parts = products(a, b);
        for (Expr& part : parts) part = tanh(part);
        return concat(parts);
      },
      narrow({20, 4096, 1024}), narrow({20, 1024, 4096}));
  EXPECT_EQ(joined.steps.size(), 20);
  EXPECT_EQ(joined.workspace_bytes, 0);
}

TEST(Order, ALossInChunksTakesLessMemoryThanInOne) {
  const auto workspace = [](const std::string& target, std::int64_t chunks) {
    const auto loss = [=](Expr x, Expr w, Expr labels) {
      Exprs parts;
      for (std::int64_t step = x.shape()[0] / chunks, i = 0; i < x.shape()[0]; i += step) {
        const Slice rows{i, i + step};
        parts.push_back(nn::cross_entropy(linear(x(rows), w), labels(rows)));
      }
      return added_up(parts);
    };
    return plan({target}, value_and_grad<0, 1>(loss), narrow({16'384, 4096}),
                narrow({151'936, 4096}), Spec{{16'384}, int64})
        .workspace_bytes;
  };
  for (const std::string target : {"h100", "a100"})
    EXPECT_LT(workspace(target, 32), workspace(target, 1)) << target;
}

TEST(Order, EachChunksGradientsAreMadeBeforeTheNextChunk) {
  const auto workspace = [](std::int64_t chunks) {
    const auto loss = [](Expr x, Expr up, Expr down) {
      Exprs parts;
      for (const Expr& rows : unstack(x))
        parts.push_back(sum(square(linear(linear_gelu(rows, up), down))));
      return added_up(parts);
    };
    return plan(grad<1, 2>(loss), narrow({chunks, 4096, 1024}), narrow({4096, 1024}),
                narrow({1024, 4096}))
        .workspace_bytes;
  };
  EXPECT_LE(workspace(32), workspace(8));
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
}  // namespace warpfuse::test
