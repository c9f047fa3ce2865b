// A register-blocked depthwise convolution, plain or transposed, with an epilogue. A thread loads
// its weights and its footprint all at once, and each weight serves its whole tile.
#pragma once

#include "footprint.cuh"

namespace wf {

template <class Body>
concept DepthwiseBody = PackedBody<Body> && FootprintBody<Body> && requires(const Body& body) {
  needs(body.weights, body.weight_run, body.taps_first, body.flipped, body.summed, body.turns,
        body.filters, body.threads, body.point(TileCorner<typename Body::Index>{}));
};

/// The weights of a tile's channels, for the taps that are unrolled.
template <class Body>
class TileWeights {
  using T = typename Body::Element;
  using Index = typename Body::Index;
  static constexpr int taps = Body::Y::taps * Body::X::taps, run = Body::weight_run;

 public:
  WF_DEVICE TileWeights(const Body& body, Index filter, Index turn) {
    const Index turns = Body::looped != 0 ? body.turns : 1;
    const Index first_tap = (Body::flipped ? turns - 1 - turn : turn) * taps;
    WF_UNROLL for (int i = 0; i < taps * Body::channels / run; ++i) {
      const Index at = Body::taps_first ? (first_tap + i) * body.filters + filter
                                        : filter * turns * taps + first_tap;
      runs_[i] = read(reinterpret_cast<const Pack<T, run>*>(body.weights + at) +
                      (Body::taps_first ? 0 : i));
    }
  }

  WF_DEVICE Value<T> operator()(int tap, int channel) const {
    if (Body::flipped) tap = taps - 1 - tap;
    const int at = Body::taps_first ? tap * Body::channels + channel : channel * taps + tap;
    return runs_[at / run][at % run];
  }

 private:
  Pack<T, run> runs_[taps * Body::channels / run];
};

/// With the channels last, a block takes several tiles of a row for a chunk of the channels, so
/// that their shared columns are in L1.
template <class Body>
WF_DEVICE TileCorner<typename Body::Index> tile_at(const Body& body, typename Body::Index number) {
  TileCorner<typename Body::Index> tile;
  if constexpr (Body::channels_last) tile.channel = next_digit(number, body.lanes);
  tile.pixel[2] = next_pixel<2>(body, number);
  if constexpr (Body::channels_last)
    tile.channel += next_digit(number, body.chunks) * body.lanes.divisor;
  tile.pixel[1] = next_pixel<1>(body, number);
  tile.pixel[0] = next_pixel<0>(body, number);
  if constexpr (!Body::channels_last) tile.channel = next_digit(number, body.chunks);
  tile.channel *= Body::channels;
  tile.image = number;
  return tile;
}

template <DepthwiseBody Body>
WF_DEVICE void run_depthwise(const Body& body) {
  using Index = typename Body::Index;
  using Sum = Value<typename Body::Element>;
  constexpr int rows = Body::Y::outputs, columns = Body::X::outputs;
  constexpr int pack_columns = Body::channels_last ? 1 : Body::pack_size;
  constexpr int packs = columns / pack_columns;
  const Index number = static_cast<Index>(block_index()) * block_threads() + thread_index();
  if (number >= body.threads) return;
  const TileCorner<Index> tile = tile_at(body, number);

  PerElement<Sum, Body::pack_size> sums[rows][packs] = {};
  WF_NO_UNROLL for (int term = 0; term < Body::summed; ++term) {
    WF_NO_UNROLL for (Index turn = 0; turn < (Body::looped != 0 ? body.turns : 1); ++turn) {
      TileCorner<Index> from = tile;
      from.channel = tile.channel * Body::summed + term;
      if (!move_to_inputs(body, turn, from)) continue;
      const auto inputs = load_inputs(body, from);
      const TileWeights<Body> weights(body, from.channel, turn);
      WF_UNROLL for (int row = 0; row < rows; ++row) {
        WF_UNROLL for (int column = 0; column < columns; ++column) {
          for_each_tap<Body>(inputs, row, column, [&](int tap, int channel, Sum input) {
            Sum& sum = sums[row][column / pack_columns][column % pack_columns + channel];
            sum = fma(input, weights(tap, channel), sum);
          });
        }
      }
    }
  }

  const auto point = [&](int row, int pack) {
    TileCorner<Index> output = tile;
    output.pixel[1] += row;
    output.pixel[2] += pack * pack_columns;
    auto at = body.point(output);
    at.mask = has_output(body, tile, row, pack * pack_columns) ? whole_pack<Body::pack_size> : 0;
    return at;
  };
  // No store comes between these, so the packs share the loads of such as a bias.
  typename Body::Loaded0 loaded[rows][packs];
  WF_UNROLL for (int i = 0; i < rows * packs; ++i) {
    loaded[i / packs][i % packs] = body.load(Pass<0>{}, point(i / packs, i % packs));
  }
  WF_UNROLL for (int i = 0; i < rows * packs; ++i) {
    const int row = i / packs, pack = i % packs;
    body.apply(Pass<0>{}, point(row, pack), loaded[row][pack], &sums[row][pack]);
  }
}

}  // namespace wf
