// A loop whose step is affine in its states, in parallel along time.
//
// Any run of such steps is one map, `state -> M state + b`, and maps compose. Each thread finds
// that of one batch, and a scan over the block gives it the states at which its batch starts. From
// those it takes the real steps. A block goes through the loop a tile at a time.
//
// With too few sequences for that, each block takes one tile, publishes its map, and *looks back*
// at the earlier ones. Their maps form a fixed tree, so that no result depends on timing: the last
// of `radix` siblings also publishes the map of them all. Blocks draw their tiles by ticket, so
// each waits only for blocks that have started.
#pragma once

#include "reductions.cuh"
#include "steps.cuh"

namespace wf {

/// Of float32 states, but in float64. With constant coefficients every batch's map would round
/// alike, and those errors add up: in float32, a sine by a two-pole filter is lost within 48,000
/// steps.
template <int Size>
struct AffineMap {
  using Vector = PerElement<double, Size>;
  Vector columns[Size];  // of M
  Vector shift;

  static WF_DEVICE AffineMap identity() {
    AffineMap map{};
    WF_UNROLL for (int i = 0; i < Size; ++i) map.columns[i][i] = 1;
    return map;
  }

  /// `M x + y`, or NaN if so much cancels that float64's spare bits may not cover it.
  WF_DEVICE Vector times(const Vector& x, Vector y = {}) const {
    double terms = -0.0, size = -0.0;  // the zero that takes no addition
    WF_UNROLL for (int i = 0; i < Size; ++i) {
      WF_UNROLL for (int j = 0; j < Size; ++j) {
        // Two terms cancel only if they are alike.
        terms += fabs(Size == 1 ? y[i] : columns[j][i] * x[j]);
        y[i] = fma(columns[j][i], x[j], y[i]);
      }
      size += fabs(x[i]) + fabs(y[i]);
    }
    if (terms > 0x1p16 * size) y[0] = bit_cast<double>(~0ULL);
    return y;
  }
  WF_DEVICE Vector operator()(const Vector& x) const { return times(x, shift); }

  WF_DEVICE AffineMap after(const AffineMap& earlier) const {
    AffineMap both;
    if constexpr (Size == 1) {
      both.columns[0][0] = columns[0][0] * earlier.columns[0][0];
    } else {
      WF_UNROLL for (int j = 0; j < Size; ++j) both.columns[j] = times(earlier.columns[j]);
    }
    both.shift = (*this)(earlier.shift);
    return both;
  }

  /// Each word is its own flag, so no fence is needed: it is flipped, and then never zero.
  using Published = PerElement<unsigned long long, Size*(Size + 1)>;
  WF_DEVICE void publish_at(Published* place) const {
    const auto words = bit_cast<Published>(*this);
    WF_UNROLL for (int i = 0; i < Size * (Size + 1); ++i)
        publish(place->values + i, maximum(~words[i], 1ULL));  // one NaN for another
  }
  static WF_DEVICE AffineMap awaited(const Published* place) {
    for (;; back_off(100)) {
      Published words;
      bool is_whole = true;
      WF_UNROLL for (int i = 0; i < Size * (Size + 1); ++i) {
        words[i] = ~poll(place->values + i);
        is_whole &= words[i] != ~0ULL;
      }
      if (is_whole) return bit_cast<AffineMap>(words);
    }
  }
};

/// `linear` gives a step's M times a vector. If the body `keeps_nan`, states that are all NaN stay
/// so. Neighbouring threads have `lanes` different packs, and then the next batch of the same ones.
/// To look back, it also has `radix_bits`, `groups`, `tiles`, and `words` of `maps`, with `nodes`
/// for each pack.
template <class Body>
concept ScanBody = RecurrenceBody<Body> && requires(const Body& body) {
  needs(&Body::linear, body.states, body.keeps_nan, body.lanes);
};

template <ScanBody Body>
struct ParallelScan {
  using Index = typename Body::Index;
  using Row = typename Body::Row;
  using Map = AffineMap<Body::states>;
  using Vector = typename Map::Vector;
  static constexpr int depth = Body::depth, lanes = Body::lanes;
  static constexpr int batches = Body::threads / lanes, tile = batches * depth;

  const Body& body;
  const Index group;  // of `lanes` packs
  const int lane = thread_index() % lanes, place = thread_index() / lanes;
  const Index pack = group * lanes + lane;
  const Steps<Body> steps{body, pack};
  const Row entry = body.enter(steps.at);

  WF_DEVICE Row row_of(const Vector& states) const {
    Row row = entry;
    body.each_state(row, [&, i = 0](auto& state) mutable { state = states[i++]; });
    return row;
  }
  WF_DEVICE Vector states_of(Row row) const {
    Vector states;
    body.each_state(row, [&, i = 0](auto& state) mutable { states[i++] = state; });
    return states;
  }

  WF_DEVICE Map map_of_batch(Index first, const auto& batch) const {
    Map map = Map::identity();
    const auto compose = [&](const auto& at, const auto& loaded, auto&...) {
      WF_UNROLL for (int i = 0; i < Body::states; ++i) map.columns[i] =
          body.linear(at, loaded, entry, map.columns[i]);
      map.shift = body.linear(at, loaded, entry, map.shift);
      Row from_zero = entry;
      body.advance(at, loaded, row_of({}), from_zero);
      WF_UNROLL for (int i = 0; i < Body::states; ++i) map.shift[i] += states_of(from_zero)[i];
    };
    steps.take(first, batch, entry, typename Steps<Body>::Whole{}, compose);
    return map;
  }

  struct Scanned {
    Map earlier, all;
  };
  /// Over the block's threads that have this pack. From the place `used` on, maps are the identity.
  WF_DEVICE Scanned scan(Map own, int used = batches) const {
    const int own_warp = warp_index();  // a shuffle, which all lanes must join
    if (used == batches || own_warp * (warp_size / lanes) < used) {
      WF_UNROLL for (int distance = lanes; distance < warp_size; distance *= 2) {
        const Map lower = shuffle_up(own, distance);
        if (lane_index() >= distance) own = own.after(lower);
      }
    }
    Map* of_warps = reinterpret_cast<Map*>(shared_memory()) + lane;
    sync_block();
    if (lane_index() >= warp_size - lanes) write(of_warps + own_warp * lanes, own);
    sync_block();
    Scanned found{Map::identity(), read(of_warps)};
    WF_UNROLL for (int warp = 1; warp < Body::threads / warp_size; ++warp) {
      if (warp == own_warp) found.earlier = found.all;
      found.all = read(of_warps + warp * lanes).after(found.all);
    }
    const Map lower = shuffle_up(own, lanes % warp_size);
    if (lane_index() >= lanes) found.earlier = lower.after(found.earlier);
    return found;
  }

  static WF_DEVICE bool is_finite(const Vector& states) {
    bool all = true;
    WF_UNROLL for (const float state : states.values) all &= state - state == 0;
    return all;
  }
  static WF_DEVICE bool is_lost(const Vector& states) {
    bool all = Body::keeps_nan;
    WF_UNROLL for (const double state : states.values) all &= state != state;
    return all;
  }

  /// The states after the turns of `map`. Where it gives no finite answer, the steps themselves do.
  WF_DEVICE Vector across(const Map& map, const Vector& states, Index from, Index to) const {
    if (const Vector mapped = map(states); is_finite(mapped)) return mapped;
    Row row = row_of(states);
    to = minimum(to, body.count);
    WF_NO_UNROLL for (Index turn = from; turn < to && !is_lost(states_of(row)); ++turn) {
      const auto at = steps.in_turn(turn / depth * depth, turn % depth, false);
      body.advance(at, body.load(Pass<0>{}, at, row), Row(row), row);
    }
    return states_of(row);
  }

  /// Where the map lies of the `radix^level` tiles from `number * radix^level` on.
  WF_DEVICE auto* node(int level, int number) const {
    Index place = number;
    for (int below = 0; below < level; ++below) place += body.tiles >> below * Body::radix_bits;
    return reinterpret_cast<typename Map::Published*>(body.maps) +
           minimum(pack, body.packs - 1) * body.nodes + place;
  }

  /// Composes the nodes that make up the tiles from `from` to `to`. `from` is zero, or `to` with
  /// one digit cleared.
  WF_DEVICE Map of_tiles(int from, int to) const {
    constexpr int bits = Body::radix_bits, last = (1 << bits) - 1;
    int count = 0;
    for (int digits = to - from; digits > 0; digits >>= bits) count += digits & last;
    const int share = (count + batches - 1) / batches;
    Map own = Map::identity();
    WF_NO_UNROLL for (int i = place * share; i < minimum((place + 1) * share, count); ++i) {
      int level = 0, back = count - i;
      for (int digits = to - from; back > (digits & last); digits >>= bits, ++level)
        back -= digits & last;
      own = Map::awaited(node(level, (to >> level * bits) - back)).after(own);
    }
    return scan(own, count).all;
  }

  /// Publishes all the nodes that end with this tile, before it waits for any other.
  WF_DEVICE void publish_nodes(int number, Map map) const {
    constexpr int last = (1 << Body::radix_bits) - 1;
    WF_NO_UNROLL for (int level = 0, shift = 0;; ++level, shift += Body::radix_bits) {
      if (place == 0 && steps.exists) map.publish_at(node(level, number >> shift));
      if ((number >> shift & last) != last) return;
      const int own = number >> shift << shift;
      map = map.after(of_tiles(own - (last << shift), own));
    }
  }

  WF_DEVICE Vector states_before(int number) const {
    Vector states = states_of(entry);
    if (number == 0) return states;
    if (const Vector mapped = of_tiles(0, number)(states); is_finite(mapped)) return mapped;
    // Down the tree, so that only the tiles at fault take their steps.
    constexpr int bits = Body::radix_bits;
    WF_NO_UNROLL for (int from = 0, level = 0; from < number && !is_lost(states);) {
      const Map map = Map::awaited(node(level, from >> level * bits));
      if (level > 0 && !is_finite(map(states))) {
        --level;
        continue;
      }
      states = across(map, states, Index{from} * tile, (Index{from} + 1) * tile);
      from += 1 << level * bits;
      for (level = 0; (number - from) >> level * bits >> bits > 0; ++level) {
        if (from % (1 << (level + 1) * bits) != 0) break;
      }
    }
    return states;
  }

  /// `before(map)` gives the states at which the tile starts. Returns the tile's map.
  WF_DEVICE Map take_tile(Index start, auto before) const {
    const Index first = start + place * depth;
    // No step follows a batch that is not whole, so any map will do for it. With no branch here,
    // the real steps reuse what the map has computed.
    const Index whole = minimum(first, (body.count / depth - 1) * depth);
    const auto batch = steps.load(whole, entry);
    const Scanned maps = scan(map_of_batch(whole, batch));
    const Vector states = before(maps.all);
    if (!steps.exists || first >= body.count) return maps.all;
    Row row = row_of(across(maps.earlier, states, start, first));
    if (first == whole) row = steps.apply(whole, batch, row);
    if (body.count - first <= depth) steps.finish(first == whole ? body.count : first, row);
    return maps.all;
  }

  WF_DEVICE void take_all_tiles() const {
    Vector states = states_of(entry);
    WF_NO_UNROLL for (Index start = 0; start < body.count; start += tile) {
      const Map map = take_tile(start, [&](const Map&) { return states; });
      if (start + tile < body.count) states = across(map, states, start, start + tile);
    }
  }

  WF_DEVICE void take_one_tile(int number) const {
    take_tile(Index{number} * tile, [&](const Map& map) {
      publish_nodes(number, map);
      return states_before(number);
    });
  }
};

template <class Body>
WF_DEVICE void run_parallel_scan(const Body& body) {
  ParallelScan<Body>{body, block_index()}.take_all_tiles();
}

/// The count of tickets lies after the maps.
template <class Body>
WF_DEVICE void clear_maps(const Body& body) {
  const long long word = static_cast<long long>(block_index()) * Body::threads + thread_index();
  if (word <= body.words) write(body.maps + word, 0ULL);
}

template <class Body>
WF_DEVICE void run_look_back(const Body& body) {
  int* drawn = reinterpret_cast<int*>(shared_memory());
  if (thread_index() == 0)
    write(drawn, atomic_add(reinterpret_cast<int*>(body.maps + body.words), 1));
  sync_block();
  const int ticket = read(drawn);
  ParallelScan<Body>{body, body.groups.remainder(ticket)}.take_one_tile(
      body.groups.quotient(ticket));
}

}  // namespace wf
