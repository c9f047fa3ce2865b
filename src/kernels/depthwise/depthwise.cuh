// A register-blocked depthwise convolution, plain or transposed, with an epilogue. A thread loads
// its weights and its footprint all at once, and each weight serves its whole tile.
//
// A pool's gradient is a transposed one with no weights. That of a maximum takes only the terms
// that its offsets name.
#pragma once

#include "footprint.cuh"

namespace wf {

template <class Body>
concept DepthwiseBody = PackedBody<Body> && FootprintBody<Body> && requires(const Body& body) {
  needs(body.summed, body.turns, body.threads, body.point(TileCorner<typename Body::Index>{}));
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

/// Gives a function that adds an input's term to a sum, in one turn of the loop over taps.
template <class Body>
WF_DEVICE auto load_terms(const Body& body, const TileCorner<typename Body::Index>& from,
                          typename Body::Index turn) {
  using Sum = Value<typename Body::Element>;
  if constexpr (requires { body.weights; }) {
    return [weights = TileWeights<Body>(body, from.channel, turn)](const Term& term, Sum input,
                                                                   Sum sum) {
      return fma(input, weights(term.tap, term.channel), sum);
    };
  } else if constexpr (requires { body.offsets; }) {
    // The taps are in reverse order.
    const auto step = [&](int axis) { return static_cast<int>(body.offset_steps[axis]); };
    int first = body.last_offset;
    WF_UNROLL for (int axis = 2; axis >= 0; --axis) {
      if (has_bit(Body::looped, axis))
        first -= static_cast<int>(next_digit(turn, body.loops[axis])) * step(axis);
    }
    return [first, down = step(1), across = step(2),
            offsets = load_footprint(body, body.offsets, body.offsets_strides, from)](
               const Term& term, Sum input, Sum sum) {
      const int own = first - term.tap / Body::X::taps * down - term.tap % Body::X::taps * across;
      return offsets[term] == own ? sum + input : sum;
    };
  } else {
    return [&body](const Term&, Sum input, Sum sum) { return fma(input, body.share, sum); };
  }
}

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
  WF_NO_UNROLL for (int filter = 0; filter < Body::summed; ++filter) {
    WF_NO_UNROLL for (Index turn = 0; turn < (Body::looped != 0 ? body.turns : 1); ++turn) {
      TileCorner<Index> from = tile;
      from.channel = tile.channel * Body::summed + filter;
      if (!move_to_inputs(body, turn, from)) continue;
      const auto inputs = load_footprint(body, body.input, body.input_strides, from);
      const auto add = load_terms(body, from, turn);
      WF_UNROLL for (int row = 0; row < rows; ++row) {
        WF_UNROLL for (int column = 0; column < columns; ++column) {
          for_each_term<Body>(row, column, [&](const Term& term) {
            Sum& sum = sums[row][column / pack_columns][column % pack_columns + term.channel];
            sum = add(term, inputs[term], sum);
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
