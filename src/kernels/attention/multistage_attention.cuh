// Attention's schedule on every GPU from Ampere on, after FlashAttention-2 (Dao, 2023). A block
// takes one item, and all its warps both load and compute: a tile's values arrive during its
// scores and softmax, and the next keys during its output. An SM holds several blocks, and one's
// softmax runs while another has the tensor cores.
//
// A warp has 16 queries in each of one or two slabs. Decoding waits only for memory, so it has
// second buffers, which fill during the whole of a step.
#pragma once

#define WF_SHORT_OF_REGISTERS
#include "query_rows.cuh"

namespace wf {

template <class Body>
struct MultistageAttention : Items<Body> {
  using Base = Items<Body>;
  using Base::body, Base::keys;
  using Mma = MmaOf<Body>;
  static constexpr int slabs = Body::slabs, depth = Body::depth, threads = Body::threads;
  static constexpr int pieces = Body::pieces;
  using Loader = CopyLoader<threads>;

  struct Shared {
    QueriesOf<Body> queries;
    KeysOf<Body> keys[depth];
    ValuesOf<Body> values[depth];
    // FP8 lands here, and is then widened.
    Select<Body::widens, KeysOf<Body, typename Body::StoredKey>, char> narrow_keys;
    Select<Body::widens, ValuesOf<Body, typename Body::StoredValue>, char> narrow_values;
    alignas(16) char staged[Body::staged_bytes];
  };
  static_assert(sizeof(Shared) <= Body::shared_bytes &&
                (depth == 1 || !(Body::widens || Body::stages)));

  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Item item = this->item_at(block_index());
  const int key_matrix = Body::paged ? 0 : this->find_key(item, 0).matrix;
  const char* const first_key = Loader::start_of(body.k, key_matrix);
  const char* const first_value = Loader::start_of(body.v, key_matrix);

  WF_DEVICE int row_count() const { return item.tokens * body.group.divisor; }

  WF_DEVICE void load_queries() const {
    const auto [y, matrix] = this->find_query(item, Loader::row_to_find());
    Loader::gather(shared.queries, body.q, Loader::row_to_find() < row_count() ? y : -1, matrix);
  }

  /// Keys to be loaded, and where this lane has found one of them if they are paged.
  struct Coming {
    int tile;  // 4 × the first key + flags
    typename Base::Row row;
  };
  WF_DEVICE Coming next_of(auto& tiles) const {
    const int tile = this->next_tile_of(item, tiles), key = tile / 4 + Loader::row_to_find();
    if (!Body::paged || tile < 0) return {tile};
    return {tile, this->find_key(item, key, Loader::row_to_find() < keys && key < item.length)};
  }

  /// Keys or values.
  WF_DEVICE void load(auto& wide, auto& narrow, const auto& from, const char* start, Coming at,
                      Mask unseen) const {
    auto& tile = [&]() -> auto& {
      if constexpr (Body::widens)
        return narrow;
      else
        return wide;
    }();
    if constexpr (Body::paged) {
      Loader::gather(tile, from, at.row.y, at.row.matrix, unseen);
    } else {
      Loader::load(tile, from, start, at.tile / 4U, unseen);
    }
  }

  WF_DEVICE void load_keys(int slot, Coming at) const {
    load(shared.keys[slot], shared.narrow_keys, body.k, first_key, at, 0);
  }

  WF_DEVICE void load_values(int slot, Coming at) const {
    const int tile = at.tile, first = tile / 4U;
    Mask unseen = 0;
    if (Body::hides_keys && (tile & partly_hidden) != 0)
      unseen = Loader::template rows_where<keys>(
          [&](int row) { return !this->is_seen(item, first + row); });
    load(shared.values[slot], shared.narrow_values, body.v, first_value, at, unseen);
    if (!is_staged<Body>(tile)) return;
    body.each_staged(score_at<Body>(item.batch, item.head, 0, 0), [&](auto array) {
      array.template fetch<Body::tile_rows, keys>(shared.staged, item, first, thread_index(),
                                                  threads);
    });
  }

  /// Each thread widens what it copied itself, so that needs no barrier of its own.
  template <class Wide, class Narrow>
  WF_DEVICE void wait_for(Wide& wide, Narrow& narrow) const {
    wait_for_copies();
    if constexpr (Body::widens) {
      using To = typename Wide::Element;
      Loader::each_vector(narrow, [&](int row, int column) {
        const auto landed =
            read(narrow.template at<Pack<typename Narrow::Element, 16>>(row, column, 0));
        WF_UNROLL for (int half = 0; half < 2; ++half) {
          write(wide.template at<Pack<To, 8>>(row, column + 8 * half, 0),
                widen_half<To>(landed, half));
        }
      });
    }
    sync_block();
  }

  /// In decoding, most warps have no queries, and only help to load. Which one has differs from
  /// block to block, so that those on an SM use the tensor cores of all its schedulers.
  static WF_DEVICE unsigned warp() {
    return Body::packed ? (warp_index() + block_index()) % (threads / warp_size) : warp_index();
  }

  /// Registers are too few to keep this, so the compiler must not see that it stays the same.
  WF_DEVICE QueryRows<Body> rows_of(unsigned warp, int slab) const {
    QueryRows<Body> rows{body, opaque(warp) + 4 * slab};
    rows.begin(item);
    return rows;
  }

  WF_DEVICE void find_scores(auto& scores, int slot) const {
    const auto q = shared.queries.address();
    const auto k = shared.keys[slot].address();
    if constexpr (slabs > 1 && Body::head_steps == 8) {
      // Unrolled, the compiler would load so many fragments ahead that it spilled.
      WF_UNROLL for (auto& slab : scores) slab = {};
      WF_NO_UNROLL for (int panel = 0; panel < 2; ++panel) {
        Mma::multiply_rows(scores, q.panel(panel), warp(), k.panel(panel), true);
      }
    } else {
      each_pair_of_pieces<pieces>([&](int i, int j, bool follows) {
        Mma::multiply_rows(scores, q.template piece<pieces>(i), warp(), k.template piece<pieces>(j),
                           follows);
      });
    }
  }

  /// Tensor cores truncate, so in float32 a tile has sums of its own.
  WF_DEVICE void add_values(auto& output, const auto& weights, int slot) const {
    Accumulator<Body::value_columns> sums[slabs];
    each_pair_of_pieces<pieces>([&](int i, int j, bool follows) {
      const auto v = transposed(shared.values[slot].address().template piece<pieces>(j));
      Mma::multiply(pieces > 1 ? sums : output, weights[i],
                    v.template slice<Body::value_columns>(0), pieces == 1 || follows);
    });
    WF_UNROLL for (int i = 0; pieces > 1 && i < slabs; ++i) output[i] += sums[i];
  }

  /// Turns scores into weights. The slabs go side by side and share each branch, so that one's
  /// instructions fill the other's waits.
  WF_DEVICE void weigh(unsigned warp, int tile, auto* softmax, auto& scores, auto& weights,
                       auto& output) const {
    if ((tile & partly_hidden) != 0) {
      WF_UNROLL for (int i = 0; i < slabs; ++i) {
        const auto rows = rows_of(warp, i);
        rows.apply_rules(scores[i], tile, rows.find_visible(tile / 4, shared.staged),
                         shared.staged);
      }
    } else {
      WF_UNROLL for (int i = 0; i < slabs; ++i) rows_of(warp, i).apply_rules(scores[i], tile, {},
                                                                             shared.staged);
    }
    Shift shifts[slabs];
    bool is_rare = false;
    WF_UNROLL for (int i = 0; i < slabs; ++i) {
      shifts[i] = softmax[i].move_peak(scores[i], body.scale);
      is_rare |= shifts[i].rescales() | shifts[i].is_huge();
    }
    if (Body::normalizes && vote(is_rare) != 0) {
      WF_UNROLL for (int i = 0; i < slabs; ++i) {
        shifts[i].subtract_huge(scores[i]), output[i].scale_rows(shifts[i].rescale);
      }
    }
    WF_UNROLL for (int i = 0; i < slabs; ++i) {
      softmax[i].add(scores[i], body.scale, shifts[i]);
      rows_of(warp, i).apply_factors(scores[i], tile);
      QueryRows<Body>::split(scores[i], [&](int piece) -> auto& { return weights[piece][i]; });
      // Or the scores would keep their registers into the next matmul.
      WF_UNROLL for (auto& piece : weights) fence_registers(piece[i]);
    }
  }

  WF_DEVICE void run() const {
    if (item.tokens <= 0) return;
    const bool computes = !Body::packed || 16 * warp() < row_count();

    WeightingOf<Body> softmax[slabs];
    Accumulator<Body::value_columns> output[slabs] = {};
    bool bad = false;
    auto tiles = this->tiles_of(item);
    // Looking up a page takes time. Otherwise the next tile is found late, which saves registers.
    constexpr bool looks_ahead = Body::paged || depth > 1;
    Coming now = next_of(tiles);
    if (now.tile >= 0) load_queries(), load_keys(0, now);
    if (now.tile >= 0 && depth > 1) load_values(0, now);
    WF_NO_UNROLL for (Cursor<depth> at; now.tile >= 0; at.advance()) {
      Coming next;
      if constexpr (looks_ahead) next = next_of(tiles);
      const int slot = depth > 1 ? at.slot : 0;
      wait_for(shared.keys[slot], shared.narrow_keys);
      if constexpr (depth == 1) {
        load_values(0, now);
      } else if (next.tile >= 0) {
        load_keys(slot ^ 1, next), load_values(slot ^ 1, next);
      }
      Accumulator<keys> scores[slabs];
      if (computes) find_scores(scores, slot);

      const auto await_values = [&] {
        if constexpr (!looks_ahead) next = next_of(tiles);
        wait_for(shared.values[0], shared.narrow_values);
        if (next.tile >= 0) load_keys(0, next);
      };
      if constexpr (Body::stages) await_values();  // what is staged comes with them
      WeightPiece<Body> weights[pieces][slabs];
      if (computes) weigh(warp(), now.tile, softmax, scores, weights, output);
      if constexpr (depth == 1 && !Body::stages) await_values();
      if (computes) {
        if constexpr (Body::paged) bad |= this->has_bad_page(item, now.tile / 4);
        add_values(output, weights, slot);
      }
      now = next;
    }
    // Found again, rather than keep registers for what only the results need.
    const Item done = Body::packed ? item : this->item_at(opaque(block_index()));
    if (!computes) return;
    WF_UNROLL for (int i = 0; i < slabs; ++i) {
      rows_of(warp(), i).store(output[i], done, softmax[i], bad);
    }
  }
};

template <AttentionBody Body>
WF_DEVICE void run_multistage_attention(const Body& body) {
  MultistageAttention<Body>{{body}}.run();
}

}  // namespace wf
