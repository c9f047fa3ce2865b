// The map family's skeletons, at the edges of packs, blocks and tiles.
#include <cstring>

#include "device/device.hpp"
#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

using Map = BackendTest;
WARPFUSE_ON_KERNELS(Map);
using Addresses = BackendTest;
WARPFUSE_ON_EVERY_BACKEND(Addresses);

TEST_P(Map, EveryLengthAndAlignment) {
  const auto gated = [](Expr g, Expr u) { return nn::silu(g) * u; };
  for (const std::int64_t length : {7, 8, 33, 2048, 2051}) {
    for (const std::int64_t offset : {0, 1, 5}) {
      SCOPED_TRACE(testing::Message() << length << " from " << offset);
      check(gated, random({length}, bfloat16, {.offset = offset}), random({length}, bfloat16));
    }
  }
}

TEST_P(Map, BroadcastsAndMixedWidths) {
  const auto affine = [](Expr x, Expr by_row, Expr by_column, Expr keep) {
    const Expr y = where(keep, x * by_row + by_column, 0);
    return std::tuple(y, x > 0);
  };
  for (const std::int64_t width : {48, 45}) {
    check(affine, random({5, 9, width}, float16), random({9, 1}), random({width}),
          random({5, 1, width}, bool_));
  }
}

TEST_P(Map, ReshapesThatDoNotLineUp) {
  const auto shuffle = [](Expr x) {
    return reshape(reshape(x.T(), {14, 15}).T(), {6, 35})(Slice{1}, Slice{3, 30}) * 2;
  };
  check(shuffle, random({10, 21}, int32));
}

TEST_P(Map, GuardsKeepEachPieceInsideItsArray) {
  const auto joined = [](Expr a, Expr b, Expr rows) {
    const Expr both = concat({pad(a, {{1, 2}, {3, 0}}), b[rows]}, 1);
    return roll(both, {2, -5}, {0, 1});
  };
  check(joined, random({9, 37}), random({4, 24}), uniform({12}, int32, -4, 4));
}

TEST_P(Addresses, ElementsAtOddAddresses) {
  const Tensor values = random({3, 40});
  std::vector<std::uint8_t> bytes(1 + 4 * values.size());
  std::memcpy(&bytes[1], values.to_vector<float>().data(), 4 * values.size());
  const Tensor memory = Tensor::from(bytes, {std::ssize(bytes)}).to(location());
  const Tensor odd =
      Tensor::wrap(static_cast<char*>(memory.data()) + 1, {3, 40}, float32, location());
  const auto centre = jit([](Expr x) { return x - max(x, 1, true); });
  centre(odd, out(odd));
  EXPECT_TRUE(same_bits(jit([](Expr x) { return x; })(odd), centre(values)));
}

using Transpose = BackendTest;
WARPFUSE_ON_KERNELS(Transpose);

TEST_P(Transpose, WholeAndPartialTiles) {
  const auto transpose = [](Expr x) { return x.mT(); };
  for (const Shape& shape : {Shape{2, 256, 128}, {2, 131, 77}, {2, 40, 600}, {2, 33, 33}}) {
    check(transpose, random(shape, bfloat16));
  }
  check(transpose, random({150, 70}, uint8, {.offset = 3}));
}

TEST_P(Transpose, FewChannelsEitherWay) {
  const auto transpose = [](Expr x) { return x.mT() * 2; };
  for (const std::int64_t channels : {2, 3, 4, 7}) {
    check(transpose, random({2, 3001, channels}));
    check(transpose, random({2, channels, 3001}));
  }
  check(transpose, random({2, 3001, 3}, float32, {.strides = {16000, 5, 1}}));
}

TEST_P(Transpose, WithOtherArraysInEitherOrder) {
  const auto mixed = [](Expr a, Expr b, Expr c, Expr bias) { return a.T() + b * c.T() + bias; };
  check(mixed, random({70, 90}, float16), random({90, 70}), random({70, 90}, int8), random({70}));
}

using Scatter = BackendTest;
WARPFUSE_ON_KERNELS(Scatter);
using ScatterOrder = BackendTest;
WARPFUSE_ON_EVERY_BACKEND(ScatterOrder);

TEST_P(Scatter, TheLastOfManyWritesWins) {
  const auto set = [](Expr table, Expr slots, Expr rows) { return table.at(slots).set(rows); };
  for (const std::int64_t count : {40, 2500}) {  // by pairs, and by a table of owners
    check(set, random({50, 8}), uniform({count}, int64, -30, 30), random({count, 8}));
  }
}

TEST_P(ScatterOrder, InPlaceFromItsOwnTarget) {
  const auto grow = [](Expr x, Expr w) {
    const Expr i = broadcast_to(expand_dims(arange(4), 1), w.shape());
    x = x.at(i).add(x[i] * w);
    const Expr before = x[0];
    x = x.at(0).set(x[1] + before);
    return x.at(1).set(x[0] + before).at(2).add(x[3]);
  };
  const Tensor x = uniform({4}, float32, 1, 2);
  const Tensor w = uniform({4, 600}, float32, 0, 0.1);
  const Tensor expected = reference(on_vectors<2>(grow), {x, w})[0];
  EXPECT_TRUE(all_close(jit(grow)(x, w, out(x)), expected));
}

TEST_P(Scatter, AddsInTypesWithNoAtomics) {
  const auto add = [](Expr bins, Expr slots, Expr ones) { return bins.at(slots).add(ones); };
  const Tensor slots = uniform({900}, int32, 0, 3);
  check(add, tensor({0, 1, 2}, {3}, bfloat16), slots, tensor({1}, {1}, bfloat16));
  check(add, random({3}, int8), slots, random({900}, int8));
}

TEST_P(ScatterOrder, DeterministicSumsIgnoreTheOrderOfTheirTerms) {
  const auto add = [](Expr bins, Expr slots, Expr terms) {
    return bins.at(slots).add(terms * exp(8 * terms));
  };
  const Tensor bins = random({5});
  const Tensor slots = uniform({3000}, int32, 0, 4);
  const Tensor terms = random({3000});
  const auto backwards = [](const Tensor& x) {
    return x.view({3000}, {-1}, 2999).to(Location::cpu()).to(x.location());
  };
  const Options repeatable{.deterministic = true};
  const Tensor sums = jit(add)(bins, slots, terms, repeatable);
  EXPECT_TRUE(all_close(sums, reference(on_vectors<3>(add), {bins, slots, terms})[0]));
  // The CPU repeats itself by always adding in one order.
  const bool by_kernels = device_at(location()) != nullptr;
  EXPECT_TRUE(same_bits(sums, by_kernels
                                  ? jit(add)(bins, backwards(slots), backwards(terms), repeatable)
                                  : jit(add)(bins, slots, terms, repeatable)));
}

}  // namespace
}  // namespace warpfuse::test
