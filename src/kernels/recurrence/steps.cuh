// A thread's steps of a loop, which it loads and takes in batches.
#pragma once

#include "space.cuh"

namespace wf {

/// An element that lies `index` past an aligned address. If that is a constant, the whole vector is
/// read, and the compiler shares the read among all who ask for it.
template <int Size, class T>
WF_DEVICE Pack<T, 1> load_in_run(const T* start, int index, bool is_constant) {
  if (!is_constant) return {read_bits(start + index)};
  const auto* vector = reinterpret_cast<const Pack<T, Size>*>(start + (index & -Size));
  return {read_whole(vector).bits(index & (Size - 1))};
}

/// The elements of a block, or of a batch's steps, wait in `held`, until they fill a vector.
template <bool Reverse, class T, int Size>
WF_DEVICE void store_in_run(T* start, int index, bool is_constant, PerElement<Value<T>, Size>& held,
                            Value<T> value) {
  if (!is_constant) return store_one(start + index, value);
  held[index % Size] = value;
  if (index % Size == (Reverse ? 0 : Size - 1))
    write(reinterpret_cast<Pack<T, Size>*>(start + (index & -Size)), pack<T>(held));
}

/// An exponential that only scales a state. It has the error of `exp` near 1, where errors add up
/// over many steps, and a subnormal one is zero.
WF_DEVICE float fast_decay(float exponent) { return fast_exp2(exponent * 1.44269504F); }
/// The same of a product, one of whose factors is scaled before the loop.
WF_DEVICE float decay_rate(float factor) {
  return factor * (fabsf(factor) < 0x1p127F ? 1.44269504F : 1);
}
WF_DEVICE float fast_decay(float rate, float time) { return fast_exp2(rate * time); }

/// A `Row` holds the states, and what is the same in every step. `apply` is a whole step, and
/// `advance` only finds the next states. `each_state(row, visit)` visits a row's, one by one.
template <class Body>
concept RecurrenceBody =
    PackedBody<Body> && requires(const Body& body, typename Body::At at, typename Body::Row row) {
      needs(body.packs, body.count, body.reverse, body.depth, body.threads);
      row = body.enter(at), body.leave(at, row);
      body.apply(Pass<0>{}, at, body.load(Pass<0>{}, at, row), row, row);
      body.advance(at, body.load(Pass<0>{}, at, row), row, row);
    };

/// A *turn* counts steps in the order in which they are taken. A batch starts at a multiple of
/// `depth`.
template <RecurrenceBody Body>
struct Steps {
  using Index = typename Body::Index;
  using Row = typename Body::Row;
  using At = typename Body::At;
  using Loaded = typename Body::Loaded0;
  static constexpr int depth = Body::depth, time = Body::rank - 1;
  struct Batch {
    Loaded steps[depth];
  };

  const Body& body;
  At at;
  bool exists;  // a thread past the last pack follows that one, and must store nothing

  WF_DEVICE Steps(const Body& body, Index pack) : body(body), exists(pack < body.packs) {
    unravel<0, time>(body, minimum(pack, body.packs - 1), at);
    find_elements(body, at);
  }

  WF_DEVICE At in_turn(Index first, int i, bool batched) const {
    At now = at;
    now.batched = batched;
    now.coordinates[time] = Body::reverse ? body.count - 1 - first - i : first + i;
    now.lag = Body::reverse ? depth - 1 - i : i;
    return now;
  }
  /// The steps of a batch that come before the end.
  WF_DEVICE int length(Index first) const {
    return minimum<Index>(maximum<Index>(body.count - first, 0), depth);
  }

  /// The length of a whole batch, which the compiler knows.
  struct Whole {
    WF_DEVICE constexpr operator int() const { return depth; }
  };

  /// Past `length` it loads the last step again, which takes no branch.
  template <class Length = Whole>
  WF_DEVICE Batch load(Index first, const Row& row, Length length = {}) const {
    Batch batch;
    WF_UNROLL for (int i = 0; i < depth; ++i) {
      batch.steps[i] =
          body.load(Pass<0>{}, in_turn(first, minimum(i, length - 1), is_same<Length, Whole>), row);
    }
    return batch;
  }

  /// `step(at, loaded, row, next)` is one of the body's.
  template <class Length>
  WF_DEVICE Row take(Index first, const Batch& batch, Row row, Length length, auto step) const {
    WF_UNROLL for (int i = 0; i < depth; ++i) {
      Row next = row;
      if (i < length) step(in_turn(first, i, is_same<Length, Whole>), batch.steps[i], row, next);
      row = next;
    }
    return row;
  }
  template <class Length = Whole>
  WF_DEVICE Row apply(Index first, const Batch& batch, const Row& row, Length length = {}) const {
    return take(first, batch, row, length, [&](auto&&... all) { body.apply(Pass<0>{}, all...); });
  }
  template <class Length = Whole>
  WF_DEVICE Row advance(Index first, const Batch& batch, const Row& row, Length length = {}) const {
    return take(first, batch, row, length, [&](auto&&... all) { body.advance(all...); });
  }

  /// Visits each state with its word of a relay's *baton*, which `width` packs share.
  WF_DEVICE void with_baton(Row& row, char* baton, int width, int own, auto move) const {
    body.each_state(row, [&]<class T>(T& state) {
      move(state, reinterpret_cast<T*>(baton) + own);
      baton += width * sizeof(T);
    });
  }

  /// Takes the steps that fill no batch, and stores the last states.
  WF_DEVICE void finish(Index first, Row row) const {
    if (!exists) return;
    if (const int rest = length(first); rest > 0)
      row = apply(first, load(first, row, rest), row, rest);
    body.leave(at, row);
  }
};

}  // namespace wf
