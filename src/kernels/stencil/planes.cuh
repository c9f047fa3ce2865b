// Brings a stencil's arrays into shared memory: one plane of a tile at a time, with its halo.
#pragma once

#include "windows.cuh"

namespace wf {

/// A plane is rows of packs. The threads' own packs lie in its middle.
template <class Body>
struct Plane {
  static constexpr int left = (Body::x_before + Body::pack_size - 1) / Body::pack_size;
  static constexpr int right = (Body::x_after + Body::pack_size - 1) / Body::pack_size;
  static constexpr int across = left + Body::across + right;
  static constexpr int down = Body::y_before + Body::down * Body::rows + Body::y_after;

  Pack<typename Body::Element, Body::pack_size> packs[down * across];
};

/// A thread's share of fetching one window's planes. All that is the same in each is found once.
template <class Body, bool AtEdge>
class PlaneFetcher {
  using T = typename Body::Element;
  using P = Plane<Body>;
  static constexpr int pack_size = Body::pack_size;
  static constexpr int threads = Body::across * Body::down;
  static constexpr int turns = (P::down * P::across + threads - 1) / threads;

 public:
  /// The plane's first element is at (y, x).
  WF_DEVICE void aim(const Window<T>& window, int y, int x) {
    // The columns of the halo come last, so that few warps have to part ways at an edge.
    constexpr int middle = P::down * Body::across;
    constexpr int sides = P::left + P::right > 0 ? P::left + P::right : 1;
    WF_UNROLL for (int turn = 0; turn < turns; ++turn) {
      const int number = turn * threads + thread_index();
      const int side = (number - middle) % sides;
      const int row = number < middle ? number / Body::across : (number - middle) / sides;
      const int column = number < middle  ? P::left + number % Body::across
                         : side < P::left ? side
                                          : side + Body::across;
      const int source_row = AtEdge ? window.y.source(y + row) : y + row;
      const int first = x + column * pack_size;
      const int source = AtEdge ? window.x.source(first) : first;
      const int last_source =
          AtEdge ? window.x.source(first + pack_size - 1) : first + pack_size - 1;
      Share& share = shares_[turn];
      share = {row * P::across + column, source_row * window.y_stride, first};
      if (number >= P::down * P::across) {
        share.offset = absent;
      } else if (AtEdge && (source_row < 0 || (source < 0 && last_source < 0))) {
        share.offset = filled;
      } else if (Body::aligned &&
                 (!AtEdge || (source % pack_size == 0 && last_source - source == pack_size - 1))) {
        share.offset += source;
      } else {
        share.offset = by_elements - share.offset;
      }
      lowest_ = turn == 0 || share.offset < lowest_ ? share.offset : lowest_;
    }
  }

  /// A place in the ring that is not `fresh` still has the fill around its plane.
  WF_DEVICE void fetch(const Window<T>& window, int z, P& plane, bool fresh) const {
    const int source_plane = AtEdge ? window.z.source(z) : z;
    const bool exists = !AtEdge || source_plane >= 0;
    const T* data = opaque(window.data + source_plane * window.z_stride);
    WF_UNROLL for (const auto& [place, offset, x] : shares_) {
      if (Body::aligned && exists && offset >= 0) {
        fetch_pack(plane.packs + place, data + offset, Aligned{}, whole_pack<pack_size>);
      }
    }
    if ((Body::aligned && !AtEdge) || (exists && lowest_ > (fresh ? filled : by_elements))) return;

    WF_UNROLL for (const auto& [place, offset, x] : shares_) {
      if (AtEdge && offset != absent && (!exists || offset == filled)) {
        write(plane.packs + place, window.template filled<pack_size>());
      } else if (offset <= by_elements) {
        fetch_elements(window, reinterpret_cast<T*>(plane.packs + place),
                       data + (by_elements - offset), x);
      }
    }
  }

 private:
  static WF_DEVICE void fetch_elements(const Window<T>& window, T* to, const T* row, int x) {
    WF_UNROLL_BY(Body::aligned ? 1 : pack_size)
    for (int element = 0; element < pack_size; ++element) {
      const int column = AtEdge ? window.x.source(x + element) : x + element;
      if (AtEdge && column < 0) {
        store_one(to + element, window.fill);
      } else {
        fetch_pack(reinterpret_cast<Pack<T, 1>*>(to + element), row + column, Aligned{}, 1);
      }
    }
  }

  static constexpr int absent = -1, filled = -2, by_elements = -3;
  struct Share {
    int place;  // in the plane
    /// Of a whole vector in the array's plane; or `absent` or `filled`; or `by_elements` less that
    /// of its row.
    int offset;
    int x;
  } shares_[turns];
  int lowest_;  // of their offsets
};

}  // namespace wf
