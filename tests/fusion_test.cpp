// Where the planner cuts a function, and in which order it runs the parts. No kernel is compiled.
#include <numeric>
#include <random>

#include "gradient/reverse.hpp"
#include "support/plans.hpp"

namespace warpfuse::test::plans {
namespace {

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
  const Plan deep = plan({"b200"}, layers, matrix, weights);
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

}  // namespace
}  // namespace warpfuse::test::plans
