// The attention family against its definition in float64.
#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

/// Weights are rounded to 16 bits for the tensor cores, so the error follows the values' size.
constexpr Tolerance weights_in_bfloat16{.relative = 0x1p-7, .absolute = 0x1p-7};

class Attention : public BackendTest {
 protected:
  template <class F, class... Inputs>
  std::vector<Tensor> check_weighted(F function, const Inputs&... inputs) {
    return check(weights_in_bfloat16, function, inputs...);
  }

  /// On random inputs of these shapes.
  std::vector<Tensor> check_options(const AttentionOptions& how, const Shape& q, const Shape& k,
                                    std::int64_t value_size = 0) {
    const auto attend = [&](Expr q, Expr k, Expr v) {
      return both(attention_with_lse(q, k, v, how));
    };
    return check_weighted(attend, random(q, bfloat16), random(k, bfloat16),
                          random({k[0], k[1], k[2], value_size > 0 ? value_size : k[3]}, bfloat16));
  }

  static std::tuple<Expr, Expr> both(const Attended& result) { return {result.values, result.lse}; }

  /// Random in the slots for which `used(outer, slot)`, and NaN in the others.
  Tensor partly_filled(const Shape& shape, int slot_axis, auto used) {
    std::vector<double> values = random(shape).to_vector();
    const Strides strides = row_major_strides(shape);
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      if (!used(i / strides[0], i / strides[slot_axis] % shape[slot_axis])) values[i] = NAN;
    }
    return tensor(values, shape, bfloat16);
  }
};
WARPFUSE_ON_BOTH_PATHS(Attention);

/// What the two paths do differently, so that the emulator runs both.
using AttentionSchedule = Attention;
WARPFUSE_ON_BOTH_PATHS(AttentionSchedule);
WARPFUSE_ON_BACKEND(emulator_portable, AttentionSchedule);

TEST_P(AttentionSchedule, CausalOverManyItemsAndTiles) {
  check_options({.mask = masks::causal()}, {2, 4, 400, 128}, {2, 2, 400, 128});
  check_options({.mask = masks::causal()}, {1, 2, 1100, 64}, {1, 2, 1100, 64});
}

TEST_P(AttentionSchedule, AnyHeadSize) {
  for (const auto& [size, value_size] : {std::pair(31, 31), {80, 160}, {256, 256}, {512, 8}}) {
    SCOPED_TRACE(size);
    check_options({}, {1, 2, 140, size}, {1, 1, 170, size}, value_size);
  }
}

TEST_P(Attention, RowsThatSeeNothingAreZero) {
  const Mask corner = [](Expr, Expr, Expr i, Expr j) { return (i < 4) & (j < 4); };
  for (const auto& [mask, queries, keys, blind] :
       {std::tuple(corner, 8, 8, 7), {corner, 8, 0, 0}, {masks::causal(70 - 300), 300, 70, 229}}) {
    const auto results = check_options({.mask = mask}, {1, 1, queries, 16}, {1, 1, keys, 16});
    EXPECT_EQ(results[0].to_vector()[blind * 16 + 3], 0);
    EXPECT_EQ(results[1].to_vector()[blind], -INFINITY);
  }
}

TEST_P(Attention, HugeScoresStayFinite) {
  const auto attend = jit([](Expr q, Expr k) { return attention(q, k, ones_like(k)); });
  for (const double size : {64.0, 60'000.0}) {  // the first is a raw score of -524,288
    const Shape shape{1, 1, 1, 128};
    const Tensor result = attend(tensor(std::vector(128, size), shape, float16),
                                 tensor(std::vector(128, -size), shape, float16), options());
    EXPECT_THAT(result.to_vector(), testing::Each(1));
  }
}

TEST_P(Attention, ScalesOfZeroAndBelow) {
  for (const double scale : {0.0, -1.0}) {
    check_options({.mask = masks::causal(), .scale = scale}, {1, 1, 150, 16}, {1, 1, 150, 16});
  }
}

TEST_P(Attention, OneScoreDecidesATile) {
  const Mask one = [](Expr, Expr, Expr i, Expr j) { return (i == 70) & (j == 200); };
  const Mask all_but_one = [&](Expr b, Expr h, Expr i, Expr j) { return !one(b, h, i, j); };
  const Score favoured = [&](Expr s, Expr b, Expr h, Expr i, Expr j) {
    return s + 9 * astype(one(b, h, i, j), float32);
  };
  check_options({.mask = one}, {1, 1, 140, 16}, {1, 1, 400, 16});
  check_options({.mask = all_but_one, .score = favoured}, {1, 1, 140, 16}, {1, 1, 400, 16});
}

TEST_P(Attention, DocumentsAndSlopesThroughViews) {
  const auto attend = [](Expr qkv, Expr slope, Expr ids) {
    const auto part = unstack(permute_dims(qkv, {2, 0, 3, 1, 4}));
    const Score alibi = [&](Expr s, Expr, Expr h, Expr i, Expr j) {
      return s + slope[h] * (j - i);
    };
    const Mask mask = masks::causal() & masks::documents(ids);
    return permute_dims(attention(part[0], part[1], part[2], {mask, alibi}), {0, 2, 1, 3});
  };
  std::vector<double> ids(2 * 530);
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = (i >= 390) + (i >= 400) + (i >= 660);
  check_weighted(attend, random({2, 530, 3, 2, 16}, float16), uniform({2}, float32, 0, 0.1),
                 tensor(ids, {2, 530}, int64));
}

TEST_P(Attention, MasksCombine) {
  const auto sinks = [](Expr, Expr, Expr, Expr j) { return j < 4; };
  const Mask combined = (masks::causal() & ~masks::causal(-40)) | sinks;
  const Mask by_hand = [](Expr, Expr, Expr i, Expr j) {
    return ((j <= i) & (j > i - 40)) | (j < 4);
  };
  const auto gap = [&](Expr q, Expr k) {
    return max(abs(attention(q, k, k, {combined}) - attention(q, k, k, {by_hand})));
  };
  const Shape shape{1, 1, 300, 16};
  EXPECT_EQ(jit(gap)(random(shape, bfloat16), random(shape, bfloat16), options()).to_vector()[0],
            0);
}

TEST_P(Attention, ADenseMaskAndTables) {
  const auto attend = [](Expr q, Expr k, Expr visible, Expr pair, Expr relative) {
    const Score biased = [&](Expr s, Expr, Expr h, Expr i, Expr j) {
      return 5 * tanh(s / 5) + pair[h][i][j] + relative[i - j];
    };
    const Mask window = [&](Expr b, Expr h, Expr i, Expr j) {
      return visible(i, j) & masks::sliding_window(40)(b, h, i, j);
    };
    return std::tuple(attention(q, k, k, {window, biased}), attention(q, k, k, {visible}));
  };
  check_weighted(attend, random({1, 2, 150, 16}, bfloat16), random({1, 2, 141, 16}, bfloat16),
                 random({150, 141}, bool_), random({2, 150, 141}, bfloat16), random({40}));
}

TEST_P(Attention, StagedTilesOverManyItems) {
  const auto attend = [](Expr q, Expr k, Expr pair, Expr each_key) {
    const Score biased = [&](Expr s, Expr b, Expr h, Expr i, Expr j) {
      return s + pair(h, i, j) + each_key(j, b);
    };
    return attention(q, k, k, {.score = biased});
  };
  check_weighted(attend, random({2, 3, 140, 128}, bfloat16), random({2, 1, 392, 128}, bfloat16),
                 random({3, 140, 392}, bfloat16), random({392, 2}));
}

TEST_P(Attention, DropoutWithASeed) {
  check_options({.dropout = 0.25, .seed = 7}, {1, 2, 70, 16}, {1, 2, 300, 16});
}

TEST_P(AttentionSchedule, DecodePacksHeadsAndSplitsKeys) {
  check_options({.mask = masks::causal(1200 - 3)}, {1, 7, 3, 64}, {1, 1, 1200, 64});
  check_options({.mask = masks::causal(200 - 3)}, {3, 14, 3, 64}, {3, 2, 200, 64});
}

TEST_P(AttentionSchedule, PaddedSlotsMayBeNaN) {
  const std::vector<double> lengths{32, 64, 96, 48};
  const auto used = [&](std::int64_t b, std::int64_t j) { return j < lengths[b]; };
  const auto attend = [](Expr q, Expr k, Expr v, Expr lengths) {
    return attention(q, k, v, {masks::key_padding(lengths)});
  };
  const Shape cache{4, 2, 128, 64};
  const auto results =
      check_weighted(attend, random({4, 2, 1, 64}, bfloat16), partly_filled(cache, 2, used),
                     partly_filled(cache, 2, used), tensor(lengths, {4}, int32));
  EXPECT_THAT(results[0].to_vector(), testing::Not(testing::Contains(testing::IsNan())));
}

TEST_P(Attention, ValuesThatNoQuerySeesMayBeNaN) {
  const auto attend = [](Expr q, Expr k, Expr v) {
    const Expr dense = arange(256) <= expand_dims(arange(3), 1) + 197;
    return std::tuple(attention(q, k, v, {masks::causal(197)}), attention(q, k, v, {dense}));
  };
  const Tensor cache = partly_filled({1, 1, 256, 16}, 2, [](auto, auto j) { return j < 200; });
  for (const Tensor& result :
       check_weighted(attend, random({1, 2, 3, 16}, bfloat16), cache, cache)) {
    EXPECT_THAT(result.to_vector(), testing::Not(testing::Contains(testing::IsNan())));
  }
}

TEST_P(Attention, TheLowestFloatAsABias) {
  const auto attend = jit([](Expr q, Expr k) {
    const Score lowest = [](Expr s, Expr, Expr, Expr, Expr) { return s + finfo(float32).min; };
    return attention(q, k, ones_like(k), {.score = lowest});
  });
  EXPECT_THAT(attend(random({1, 1, 1, 16}, bfloat16), random({1, 1, 1200, 16}, bfloat16), options())
                  .to_vector(),
              testing::Each(1));
}

TEST_P(Attention, TablesNeedOnlyCoverWhatIsVisible) {
  const auto attend = [](Expr q, Expr pages, Expr table, Expr lengths, Expr ids, Expr bias) {
    const Score biased = [&](Expr s, Expr, Expr, Expr, Expr j) { return s + bias[j]; };
    return paged_attention(q, {pages, pages, table, lengths}, {}, {masks::documents(ids), biased});
  };
  check_weighted(attend, random({2, 2, 16}, bfloat16), random({4, 96, 1, 16}, bfloat16),
                 tensor({0, 1, 3, 2}, {2, 2}, int32), tensor({17, 100}, {2}, int32),
                 uniform({2, 100}, int32, 0, 2), random({100}));
}

TEST_P(AttentionSchedule, PagesOfAnySizeForDecodeAndPrefillTogether) {
  const auto attend = [](Expr q, Expr k, Expr v, Expr table, Expr lengths, Expr ends) {
    return both(paged_attention_with_lse(q, {k, v, table, lengths}, ends, {masks::causal()}));
  };
  const std::vector<double> lengths{13, 0, 290, 150};
  for (const std::int64_t slots : {4, 16, 75}) {
    SCOPED_TRACE(slots);
    // Pages are dealt from the back. Unused entries are junk, and unused slots NaN.
    const std::int64_t each = (299 + slots) / slots;
    std::vector<double> table(4 * each, 1e6);
    for (std::int64_t n = 0; n < 4 * each; ++n) {
      if (n % each * slots < lengths[n / each]) table[n] = 4 * each - 1 - n;
    }
    const auto used = [&](std::int64_t page, std::int64_t slot) {
      const std::int64_t n = 4 * each - 1 - page;
      return n % each * slots + slot < lengths[n / each];
    };
    const Shape pages{4 * each, slots, 2, 32};
    const auto results =
        check_weighted(attend, random({45, 6, 32}, bfloat16), partly_filled(pages, 1, used),
                       partly_filled(pages, 1, used), tensor(table, {4, each}, int32),
                       tensor(lengths, {4}, int32), tensor({1, 1, 41, 43}, {4}, int32));
    EXPECT_THAT(results[0].to_vector(), testing::Not(testing::Contains(testing::IsNan())));
  }
}

}  // namespace
}  // namespace warpfuse::test
