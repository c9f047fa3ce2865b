// The gradient of a depthwise convolution's weights. A thread keeps its channels' totals for all
// the unrolled taps in registers, while it takes one tile after another. A block adds up those of
// its threads, in a fixed order, and leaves one part of the whole sum.
#pragma once

#include "footprint.cuh"

namespace wf {

template <class Body>
concept FilterSumsBody = FootprintBody<Body> && requires(const Body& body) {
  needs(body.cotangent, body.cotangent_strides, body.cotangent_run, body.turns, body.filters,
        body.tile_count, body.slots, body.parts, body.totals);
};

/// In every lane.
template <class T>
WF_DEVICE T sum_of_warp(T value) {
  WF_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    value += shuffle_xor(value, distance);
  }
  return value;
}

template <FilterSumsBody Body>
WF_DEVICE void run_filter_sums(const Body& body) {
  using Index = typename Body::Index;
  using Sum = Value<typename Body::Element>;
  using Y = typename Body::Y;
  using X = typename Body::X;
  constexpr int taps = Y::taps * X::taps, count = Body::channels * taps;

  // Blocks that differ only in their taps are neighbours, and so share their loads in L2.
  Index part = block_index();
  const Index turn = next_digit(part, body.turns);
  const Index first_filter = next_digit(part, body.chunks) * body.lanes.divisor * Body::channels;
  Index slot = thread_index();
  const Index lane = next_digit(slot, body.lanes);

  Sum totals[count] = {};
  const Index first_tile = slot < body.slots ? part * body.slots + slot : body.tile_count;
  WF_NO_UNROLL for (Index next = first_tile; next < body.tile_count;
                    next += body.parts * body.slots) {
    Index number = next;
    TileCorner<Index> tile{.channel = first_filter + lane * Body::channels};
    tile.pixel[2] = next_pixel<2>(body, number);
    tile.pixel[1] = next_pixel<1>(body, number);
    tile.pixel[0] = next_pixel<0>(body, number);
    tile.image = number;
    TileCorner<Index> from = tile;
    move_to_inputs(body, turn, from);
    const auto inputs = load_footprint(body, body.input, body.input_strides, from);
    const Footprint<Body, typename Body::Element, Reach<Y::outputs>, Reach<X::outputs>,
                    Body::cotangent_run, 1>
        flows({body.cotangent, body.outputs, body.cotangent_strides}, tile);
    WF_UNROLL for (int row = 0; row < Y::outputs; ++row) {
      WF_UNROLL for (int column = 0; column < X::outputs; ++column) {
        // Past the last output, a cotangent of zero might meet an infinite input.
        const bool exists = has_output(body, tile, row, column);
        for_each_term<Body>(row, column, [&](const Term& term) {
          Sum& total = totals[term.channel * taps + term.tap];
          total = exists ? fma(inputs[term], flows[{0, row, column, term.channel}], total) : total;
        });
      }
    }
  }

  // With the channels first, a block has one filter, so each warp adds up its own totals first.
  auto* const shared = reinterpret_cast<Sum*>(shared_memory());
  constexpr int team = Body::channels_last ? 1 : 32;
  WF_UNROLL for (int i = 0; i < count; ++i) {
    const Sum total = Body::channels_last ? totals[i] : sum_of_warp(totals[i]);
    if (thread_index() % team == 0) write(shared + thread_index() / team * count + i, total);
  }
  sync_block();
  const int width = static_cast<int>(body.lanes.divisor) * count;
  WF_NO_UNROLL for (int i = thread_index(); i < width; i += block_threads()) {
    Sum total = 0;
    for (int other = 0; other < body.slots / team; ++other)
      total += read(shared + other * width + i);
    const Index filter = part * body.filters + first_filter + i / taps;
    write(body.totals + ((filter * body.turns.divisor + turn) * taps + i % taps), total);
  }
}

}  // namespace wf
