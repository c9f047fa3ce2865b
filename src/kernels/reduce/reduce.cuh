// The row reduction skeleton. A row is whatever reduces to one result, on any axes. A team of
// threads walks it once for each of the body's passes, and merges its totals in between.
//
// A team is `members` threads in each of `blocks` blocks: part of a warp, a block, a cluster, or
// unrelated blocks that leave partial totals for a finishing launch. Those are arguments, not
// template parameters, so one kernel serves every width.
//
// When memory runs across the rows (a column sum), `columns` teams are interleaved thread by
// thread, and each element of a pack belongs to a different row.
#pragma once

#include "reductions.cuh"
#include "space.cuh"

namespace wf {

/// Where a pack of a computed value waits for a later pass: in shared memory, as vectors that lie
/// apart so that a warp's share no bank. An element of a row's edge waits in a register.
template <class T, int Size>
struct KeptValue {
  static constexpr int run = sizeof(T) * Size < 16 ? Size : 16 / sizeof(T);
  using Vectors = PerElement<Pack<T, run>, Size / run>;
  Pack<T, run>* first = nullptr;
  int spacing = 0;
  float* edge = nullptr;

  WF_DEVICE void put(const PerElement<float, Size>& values) const {
    if (edge != nullptr) {
      *edge = values[0];
      return;
    }
    const auto vectors = bit_cast<Vectors>(pack<T>(values));
    WF_UNROLL for (int i = 0; i < Size / run; ++i) write(first + i * spacing, vectors[i]);
  }
  WF_DEVICE Pack<T, Size> get() const {
    if (edge != nullptr) return pack<T, Size>({*edge});
    Vectors vectors;
    WF_UNROLL for (int i = 0; i < Size / run; ++i) vectors[i] = read(first + i * spacing);
    return bit_cast<Pack<T, Size>>(vectors);
  }
};

/// The packs of a row that a thread keeps in shared memory between passes. Only the thread that
/// fetched a pack reads it, so no barrier guards them.
template <int Size>
struct Kept {
  char* memory;
  int capacity;
  int position = 0;

  template <class T>
  WF_DEVICE Pack<T, Size>* place(int slot) const {
    return reinterpret_cast<Pack<T, Size>*>(memory + slot * capacity) + position;
  }
  template <class T>
  WF_DEVICE void fetch(int slot, const T* address, auto step, Mask mask) const {
    fetch_pack(place<T>(slot), address, step, mask);
  }
  template <class T>
  WF_DEVICE Pack<T, Size> get(int slot, const T*, auto, Mask) const {
    return read(place<T>(slot));
  }
  template <class T>
  WF_DEVICE void find(int slot, int, KeptValue<T, Size>& value) const {
    value = {reinterpret_cast<decltype(value.first)>(memory + slot * capacity) + position,
             capacity};
  }
};

constexpr int max_kept_values = 6;

/// Stands in for `Kept` at a row's edges, which are read from global memory in every pass. Where
/// values are kept, a thread has at most one element of the edges.
template <int Size>
struct KeptEdge {
  float* values;

  WF_DEVICE auto get(int, const auto* address, auto step, Mask mask) const {
    return load_pack<Size>(address, step, mask);
  }
  template <class T>
  WF_DEVICE void find(int, int number, KeptValue<T, Size>& value) const {
    value.edge = values + number;
  }
};

template <class T, int Size>
WF_DEVICE KeptValue<T, Size> kept_value(const auto& staged, int slot, int number) {
  KeptValue<T, Size> value;
  staged.find(slot, number, value);
  return value;
}

/// Each pass has a `load` and an `apply` too, unless the kernel only merges partial totals.
template <class Body>
concept RowBody = requires(const Body& body, typename Body::At at, typename Body::Row row) {
  needs(body.kept_rank, body.passes, body.stages_loads, body.rows, body.row_packs, body.member_bits,
        body.column_bits, body.blocks, body.clustered, body.barrier_bytes, body.exchange_bytes,
        body.kept_packs, body.enter(at));
  body.finish(Pass<0>{}, at, row, body.identity(Pass<0>{}), true);
} && PackedBody<Body>;

template <int Unroll, class Body>
struct Team {
  using Index = typename Body::Index;
  using At = typename Body::At;
  using Row = typename Body::Row;
  static constexpr int pack_size = Body::pack_size;
  static constexpr bool across_rows = Body::inner < Body::kept_rank;
  /// Shared memory holds a barrier for each pass, two buffers for totals, and the kept packs.
  static constexpr int barrier_bytes = Body::barrier_bytes;

  const Body& body;
  int column_bits;  // 2 to this many teams are interleaved
  int block;        // this block's place in the team
  Index row_number;
  Index member;  // this thread's place in the team
  Index size;
  Index length;  // packs to walk: none in a team past the last row
  At origin;
  Kept<pack_size> kept;

  /// The block takes the `group`th few rows.
  WF_DEVICE Team(const Body& body, Index group)
      : body(body),
        column_bits(across_rows ? body.column_bits : 0),
        block(body.blocks.remainder(block_index())),
        size(body.blocks.divisor << body.member_bits),
        kept{shared_memory() + body.exchange_bytes, body.kept_packs} {
    const int thread = thread_index() >> column_bits;
    const int team =
        (thread >> body.member_bits << column_bits) + low_bits(thread_index(), column_bits);
    row_number = group * (block_threads() >> body.member_bits) + team;
    member = (block << body.member_bits) + low_bits(thread, body.member_bits);
    length = row_number < body.rows ? body.row_packs : 0;

    unravel<0, Body::kept_rank>(body, row_number, origin);
    origin.mask = whole_pack<pack_size>;
    if constexpr (across_rows) find_elements(body, origin);
    if (length == 0) origin.mask = 0;
  }

  static WF_DEVICE int low_bits(int number, int count) { return number & ((1 << count) - 1); }

  // A ragged row is whole, aligned packs, and a few elements on either side, which go one to a
  // thread. Masks are then constants, and the main loop is as short as an aligned row's.

  /// The elements before the first whole pack. `at` is at the start of the inner axis.
  WF_DEVICE int head(const At& at) const { return -body.misalignment(at) & (pack_size - 1); }

  WF_DEVICE At pack_at(Index number) const {
    At at = origin;
    unravel<Body::kept_rank, Body::rank>(body, number, at);
    if constexpr (!across_rows || !Body::ragged) at.mask = whole_pack<pack_size>;
    if constexpr (!across_rows) {
      Index& first = at.coordinates[Body::inner];
      const Index whole = first * pack_size;
      first = 0;
      if constexpr (Body::ragged) first = head(at);
      first += whole;
    }
    return at;
  }

  WF_DEVICE At edge_at(Index number) const {
    At at = origin;
    unravel<Body::kept_rank, Body::inner>(body, body.edge.quotient(number), at);
    const Index element = Body::inner > Body::kept_rank ? body.edge.remainder(number) : number;
    at.coordinates[Body::inner] =
        element < head(at) ? element : element + body.steps[Body::inner].divisor * pack_size;
    at.mask = 1;
    return at;
  }

  /// Starts all of this thread's copies at once: the whole row is in flight, in no register.
  WF_DEVICE void fetch(const Row& row) {
    kept.position = thread_index();
    WF_NO_UNROLL for (Index pack = member; pack < length; pack += size) {
      body.fetch(pack_at(pack), kept, row);
      kept.position += block_threads();
    }
  }

  /// Takes `Count` packs at a time, while there are so many. With no branch between them, their
  /// loads are all in flight together.
  template <int S, int Count, class Totals>
  WF_DEVICE void walk_packs(Index& next, const Row& row, Totals& totals) {
    WF_NO_UNROLL for (; next + (Count - 1) * size < length; next += Count * size) {
      At at[Count];
      decltype(body.load(Pass<S>{}, origin, kept, row)) loaded[Count];
      WF_UNROLL for (int i = 0; i < Count; ++i) {
        at[i] = pack_at(next + i * size);
        loaded[i] = body.load(Pass<S>{}, at[i], kept, row);
        kept.position += block_threads();
      }
      WF_UNROLL for (int i = 0; i < Count; ++i)
          body.apply(Pass<S>{}, at[i], loaded[i], row, totals);
    }
  }

  template <int S>
  WF_DEVICE void walk(const Row& row, auto& totals, KeptEdge<pack_size> edge) {
    if constexpr (Body::ragged && !across_rows) {
      WF_NO_UNROLL for (Index i = member; length > 0 && i < body.row_edges; i += size) {
        const At at = edge_at(i);
        body.apply(Pass<S>{}, at, body.load(Pass<S>{}, at, edge, row), row, totals);
      }
    }
    if constexpr (S == 0 && Body::stages_loads) wait_for_copies();

    kept.position = thread_index();
    Index next = member;
    if constexpr (Unroll > 1) walk_packs<S, Unroll>(next, row, totals);
    walk_packs<S, 1>(next, row, totals);
  }

  /// Gives every member in this block or cluster the merged totals: by shuffles within a warp,
  /// then each warp writes its own to every block, and merges what all the warps wrote. After an
  /// only pass, a block's first warp is enough.
  template <int S, class Totals>
  WF_DEVICE void merge(Totals& totals) const {
    const int columns = 1 << column_bits;
    const int span = columns << body.member_bits;
    merge_lanes(totals, columns, minimum(span, warp_size));
    if (span <= warp_size) return;

    // Passes alternate between two buffers, so a fast warp never overwrites what a slow one reads.
    char* buffer =
        shared_memory() + barrier_bytes + (S % 2) * ((body.exchange_bytes - barrier_bytes) >> 1);
    const int warps = span >> 5;
    const int warp = thread_index() >> 5;
    const int lane = low_bits(thread_index(), 5);
    int count = warps << column_bits;
    // Side-by-side rows have wide totals, which would share banks. Padded to an odd number of
    // words (or of doubles), they do not.
    static_assert(alignof(Totals) <= sizeof(double));
    constexpr int spacing = (sizeof(Totals) / alignof(Totals) | across_rows) * alignof(Totals);
    const auto partial = [&](int i) { return reinterpret_cast<Totals*>(buffer + i * spacing); };
    if (!body.clustered) {
      if (lane < columns) write(partial((warp << column_bits) + lane), totals);
      buffer += ((warp & -warps) << column_bits) * spacing;
      sync_block();
      if (Body::passes == 1 && (warp & (warps - 1)) != 0) return;
    } else {  // the team fills its blocks
      Barrier* arrived = reinterpret_cast<Barrier*>(shared_memory()) + S;
      Totals* mine = partial(block * count + (warp << column_bits) + low_bits(lane, column_bits));
      count *= body.blocks.divisor;
      if (S == 0) cluster_wait();
      if (thread_index() == 0) arrive_expecting(arrived, count * sizeof(Totals));
      WF_NO_UNROLL for (int to = lane >> column_bits; to < body.blocks.divisor;
                        to += warp_size >> column_bits) {
        send(mine, totals, arrived, to);
      }
      wait_for_phase_in_cluster(arrived, 0);
    }
    totals = read(partial(lane & (count - 1)));
    WF_NO_UNROLL for (int i = lane + warp_size; i < count; i += warp_size) {
      totals.merge(read(partial(i)));
    }
    merge_lanes(totals, columns, minimum(count, warp_size));
  }

  /// Writes this block's partial totals. Side-by-side rows leave theirs one by one, so that many
  /// threads can merge them.
  template <class Totals>
  WF_DEVICE void leave(const Totals& totals) const {
    if constexpr (across_rows) {
      Index first = row_number * pack_size;
      if constexpr (Body::ragged)
        first =
            body.steps[Body::inner].quotient(row_number) * body.inner_length + origin[Body::inner];
      auto* to = reinterpret_cast<typename Totals::One*>(body.partials) +
                 block * body.partial_rows + first;
      WF_UNROLL for (int element = 0; element < pack_size; ++element) {
        if (has_bit(origin.mask, element)) write(to + element, totals.of(element));
      }
    } else {
      write(reinterpret_cast<Totals*>(body.partials) + block * body.partial_rows + row_number,
            totals);
    }
  }

  template <int S>
  WF_DEVICE void run(Row& row, KeptEdge<pack_size> edge) {
    auto totals = Body::identity(Pass<S>{});
    using Totals = decltype(totals);
    if constexpr (Body::passes == 1) {
      // With one pass, unrelated blocks can share a row. A second launch then finishes the job.
      const Totals* partials = reinterpret_cast<Totals*>(body.partials) + row_number;
      if constexpr (Body::walks) {
        if (body.partial_count == 0) walk<S>(row, totals, edge);
      }
      if constexpr (!across_rows || !Body::walks) {
        WF_UNROLL_BY(Body::walks ? 1 : 4)
        for (Index i = member; length > 0 && i < body.partial_count; i += size) {
          totals.merge(read(partials + i * body.rows));
        }
      }
      merge<S>(totals);
      if (body.blocks.divisor > 1 && !body.clustered) {
        if (length > 0 && member == block << body.member_bits) leave(totals);
        return;
      }
    } else {
      walk<S>(row, totals, edge);
      if constexpr (Totals::count > 0) merge<S>(totals);
    }
    body.finish(Pass<S>{}, origin, row, totals, member == 0);
    if constexpr (S + 1 < Body::passes) run<S + 1>(row, edge);
  }
};

template <class Body>
concept ReduceBody =
    RowBody<Body> && requires(Body body) { needs(body.walks, body.partials, body.partial_rows); };

template <int Unroll, ReduceBody Body>
WF_DEVICE void run_reduce(const Body& body) {
  if (body.clustered) {
    if (thread_index() < Body::passes) {
      initialize(reinterpret_cast<Barrier*>(shared_memory()) + thread_index(), 1);
      publish_barriers();
    }
    cluster_arrive();
  }
  Team<Unroll, Body> team(body, body.blocks.quotient(block_index()));
  auto row = body.enter(team.origin);
  if constexpr (Body::stages_loads) team.fetch(row);
  float edge[max_kept_values] = {};
  team.template run<0>(row, {edge});
}

}  // namespace wf
