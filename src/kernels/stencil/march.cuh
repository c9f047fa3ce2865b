// A stencil with 2.5D blocking, for long reaches and for several time steps: a block takes a tile
// of (y, x), and marches along z.
//
// Planes stream through a ring in shared memory. A thread has a few rows of one pack each, and
// keeps their values in the latest planes in registers. Only its neighbours' come from the ring.
//
// With temporal blocking, each time step is a *level*, whose `next` feeds the one after as memory
// feeds the first. With a reach of 1, level 1 makes plane 9 once plane 10 has come, and level 2
// then makes plane 8. The tile's border goes stale by one reach with each level.
#pragma once

#include "planes.cuh"

namespace wf {

template <class Body, bool AtEdge>
class March {
  using T = typename Body::Element;
  using P = Plane<Body>;
  using Packed = Pack<T, Body::pack_size>;
  using At = typename Body::At;
  static constexpr int pack_size = Body::pack_size, rows = Body::rows, levels = Body::levels;
  static constexpr int windows = Body::windows;
  static constexpr int span = Body::z_before + 1 + Body::z_after;
  /// The planes that stay in a ring: back to the last in which a tap leaves the thread's own packs.
  static constexpr int kept = Body::z_after - Body::first_shared + 1;
  static constexpr int depth = kept + Body::ahead;

  struct Shared {
    P fetched[depth][windows];
    P computed[levels > 1 ? levels - 1 : 1][kept];  // has no room unless it is used
  };
  static_assert(Body::shared_bytes == (levels > 1 ? sizeof(Shared) : sizeof(Shared::fetched)));

 public:
  /// The first thread's first point is at (y, x).
  WF_DEVICE March(const Body& body, const At& tile, int y, int x)
      : body_(body), tile_(tile), y_(y + down() * rows), x_(x + across() * pack_size) {
    body.open(tile, windows_);
    WF_UNROLL for (int w = 0; w < windows; ++w) {
      fetchers_[w].aim(windows_[w], y - Body::y_before, x - P::left * pack_size);
    }
    const Window<T>& window = windows_[0];
    mirrored_x_ = points_where([&](int, int its_x) { return window.x.mirrors(its_x); });
    mirrored_y_ = points_where([&](int its_y, int) { return window.y.mirrors(its_y); });
    sourced_ = points_where([&](int its_y, int its_x) {
      return window.y.source(its_y) >= 0 && window.x.source(its_x) >= 0;
    });
    interior_ = points_where([&](int its_y, int its_x) {
      return is_interior_batch(body, tile) &&
             body.is_interior(Body::y_axis, image(window.y, its_y)) &&
             body.is_interior(Body::inner, image(window.x, its_x));
    });
    given_ = points_where([&](int its_y, int its_x) {
      const unsigned row = its_y - y - Body::stale_rows, pack = across() - Body::stale_packs;
      return row < Body::tile_rows && pack < Body::tile_packs && its_y < body.y_length &&
             its_x < body.x_length;
    });
  }

  /// Gives the results in planes `first` to `end` - 1.
  WF_DEVICE void run(int first, int end) {
    const int start = first - levels * Body::z_before;
    const int count = end + levels * Body::z_after - start;
    const auto fetch = [&](unsigned number) {
      WF_UNROLL for (int w = 0; w < windows; ++w) {
        if (static_cast<int>(number) >= count) break;
        fetchers_[w].fetch(windows_[w], start + number, shared().fetched[number % depth][w],
                           number < depth);
      }
      commit_copies();
    };
    WF_NO_UNROLL for (int number = 0; number < Body::ahead; ++number) fetch(number);

    WF_UNROLL_BY(Body::unroll) for (turn_ = 0; static_cast<int>(turn_) < count; ++turn_) {
      const int newest = start + static_cast<int>(turn_);
      const int z = newest - levels * Body::z_after;
      typename Body::Loaded0 loaded[rows];
      WF_UNROLL for (int row = 0; row < rows; ++row) {
        if (z >= first && gives(row)) loaded[row] = body_.load(Pass<0>{}, at(z, row));
      }

      wait_for_copy_groups<Body::ahead - 1>();
      sync_block();
      fetch(turn_ + Body::ahead);
      WF_UNROLL for (int w = 0; w < windows; ++w) {
        WF_UNROLL for (int row = 0; row < rows; ++row) {
          push(0, w, row, read(own(plane(0, w, Body::z_after), row)));
        }
      }
      if constexpr (levels > 1) {
        WF_UNROLL for (int level = 1; level < levels; ++level) {
          advance(level, newest - level * Body::z_after);
        }
      }

      WF_UNROLL for (int row = 0; row < rows; ++row) {
        if (z < first || !gives(row)) continue;
        body_.apply(Pass<0>{}, at(z, row), loaded[row], Taps{*this, levels - 1, row});
      }
    }
  }

 private:
  /// What the body reads around one of the thread's rows. Past a mirroring edge the array lies the
  /// other way round, so a level reads it the other way round too.
  struct Taps {
    const March& march;
    int level, row;
    bool mirrors_z = false, mirrors_y = false;
    Mask mirrors_x = 0;

    /// Both are read first, so that this is no branch.
    static WF_DEVICE Value<T> select(bool first, Value<T> a, Value<T> b) { return first ? a : b; }

    WF_DEVICE Value<T> operator()(int window, const int (&offsets)[Body::rank], int element) const {
      const int dz = along<Body::z_axis>(offsets), dy = along<Body::y_axis>(offsets);
      const int dx = offsets[Body::inner];
      const auto in_row = [&](int z, int y) {
        const auto ahead = march.value(level, window, z, row + y, element + dx);
        if constexpr (!Body::mirrors) return ahead;
        return select(has_bit(mirrors_x, element),
                      march.value(level, window, z, row + y, element - dx), ahead);
      };
      if constexpr (!Body::mirrors) return in_row(dz, dy);
      const auto in_plane = [&](int z) { return select(mirrors_y, in_row(z, -dy), in_row(z, dy)); };
      return select(mirrors_z, in_plane(-dz), in_plane(dz));
    }
  };

  /// Computes a level's plane `z` from the level before.
  WF_DEVICE void advance(int level, int z) {
    const Window<T>& window = windows_[0];
    Packed results[rows];
    WF_UNROLL for (int row = 0; row < rows; ++row) {
      Taps taps{*this, level - 1, row};
      if constexpr (AtEdge && Body::mirrors) {
        taps.mirrors_z = window.z.mirrors(z);
        taps.mirrors_y = of_row(mirrored_y_, row) != 0;
        taps.mirrors_x = of_row(mirrored_x_, row);
      }
      auto values = body_.next(at<true>(z, row), taps);
      if constexpr (AtEdge && Body::fills) {
        const Mask sourced = of_row(window.z.source(z) >= 0 ? sourced_ : 0, row);
        WF_UNROLL for (int element = 0; element < pack_size; ++element) {
          values[element] = has_bit(sourced, element) ? values[element] : window.fill;
        }
      }
      results[row] = pack<T>(values);
    }
    WF_UNROLL for (int row = 0; row < rows; ++row) {
      push(level, 0, row, results[row]);
      write(own(plane(level, 0, Body::z_after), row), results[row]);
    }
    // In a star, neighbours want this plane only in a later turn.
    if constexpr (Body::last_shared == Body::z_after) sync_block();
  }

  /// At (y, x) from the thread's first point, in the plane `dz` from the one being computed. All of
  /// those are constants, so this is a register or one load.
  WF_DEVICE Value<T> value(int level, int window, int dz, int y, int x) const {
    if (y >= 0 && y < rows && x >= 0 && x < pack_size) {
      return own_[level][window][y][Body::z_before + dz][x];
    }
    const int packs = (x + P::left * pack_size) / pack_size - P::left;
    return read(own(plane(level, window, dz), y) + packs)[x - packs * pack_size];
  }

  WF_DEVICE void push(int level, int window, int row, const Packed& newest) {
    Packed* column = own_[level][window][row];
    WF_UNROLL for (int i = 1; i < span; ++i) column[i - 1] = column[i];
    column[span - 1] = newest;
  }

  WF_DEVICE P& plane(int level, int window, int dz) const {
    const int age = Body::z_after - dz;
    return level == 0 ? shared().fetched[(turn_ + depth - age) % depth][window]
                      : shared().computed[level - 1][(turn_ + kept - age) % kept];
  }
  static WF_DEVICE Packed* own(P& plane, int row) {
    return plane.packs + (Body::y_before + down() * rows + row) * P::across + P::left + across();
  }

  WF_DEVICE bool gives(int row) const { return of_row(given_, row) != 0; }

  /// One of the thread's rows. A level before the last may lie `Outside`, and takes its image.
  template <bool Outside = false>
  WF_DEVICE At at(int z, int row) const {
    const auto place = [](const Rim& rim, int position) {
      return Outside ? image(rim, position) : position;
    };
    z = place(windows_[0].z, z);
    At point = point_at(body_, tile_, z, place(windows_[0].y, y_ + row), place(windows_[0].x, x_));
    point.interior = AtEdge ? of_row(body_.is_interior(Body::z_axis, z) ? interior_ : 0, row)
                            : whole_pack<pack_size>;
    return point;
  }

  /// The position whose value lies here. Where none does, the result goes unused, and any will do.
  static WF_DEVICE int image(const Rim& rim, int position) {
    if constexpr (levels == 1) return position;
    return AtEdge ? rim.image(position) : position < 0 ? 0 : position;
  }

  /// A bit for each of the thread's points, set where `test(y, x)`. The compiler would rather work
  /// those out again in every turn.
  WF_DEVICE Mask points_where(const auto& test) const {
    Mask points = 0;
    WF_UNROLL for (int i = 0; i < rows * pack_size; ++i) points |=
        Mask{test(y_ + i / pack_size, x_ + i % pack_size)} << i;
    return opaque(points);
  }
  static WF_DEVICE Mask of_row(Mask points, int row) {
    return points >> row * pack_size & whole_pack<pack_size>;
  }

  static WF_DEVICE int across() { return static_cast<unsigned>(thread_index()) % Body::across; }
  static WF_DEVICE int down() { return static_cast<unsigned>(thread_index()) / Body::across; }
  static WF_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

  const Body& body_;
  const At tile_;
  const int y_, x_;
  unsigned turn_ = 0;
  Mask given_;  // the points that are neither stale nor outside the result
  Mask sourced_, interior_, mirrored_x_, mirrored_y_;
  Window<T> windows_[windows];
  PlaneFetcher<Body, AtEdge> fetchers_[windows];
  Packed own_[levels][windows][rows][span] = {};
};

template <class Body>
concept MarchBody = StencilBody<Body> && requires(const Body& body) {
  needs(body.levels, body.ahead, body.unroll, body.first_shared, body.last_shared, body.mirrors,
        body.stale_rows, body.stale_packs, body.tile_rows, body.tile_packs, body.segment);
};

template <MarchBody Body>
WF_DEVICE void run_march(const Body& body) {
  using P = Plane<Body>;
  const auto tile = tile_of(body);
  const int first = along<Body::z_axis>(tile.coordinates) * body.segment;
  const int end = first + body.segment < body.z_length ? first + body.segment : body.z_length;
  const int y = along<Body::y_axis>(tile.coordinates) * Body::tile_rows - Body::stale_rows;
  const int x = (static_cast<int>(tile[Body::inner]) * Body::tile_packs - Body::stale_packs) *
                Body::pack_size;

  Window<typename Body::Element> windows[Body::windows];
  body.open(tile, windows);
  const int top = y - Body::y_before, left = x - P::left * Body::pack_size;
  bool is_inside = first >= Body::levels * Body::z_before && top >= 0 && left >= 0;
  WF_UNROLL for (const auto& window : windows) {
    is_inside &= end + Body::levels * Body::z_after <= window.z.length &&
                 top + P::down <= window.y.length &&
                 left + P::across * Body::pack_size <= window.x.length;
  }
  const auto spans_interior = [&](int axis, int low, int high) {
    return body.is_interior(axis, low) && body.is_interior(axis, high - 1);
  };
  is_inside &= spans_interior(Body::z_axis, first - Body::levels * Body::z_before,
                              end + Body::levels * Body::z_after) &&
               spans_interior(Body::y_axis, top, top + P::down) &&
               spans_interior(Body::inner, left, left + P::across * Body::pack_size);
  if (is_inside && is_interior_batch(body, tile))
    return March<Body, false>(body, tile, y, x).run(first, end);
  March<Body, true>(body, tile, y, x).run(first, end);
}

}  // namespace wf
