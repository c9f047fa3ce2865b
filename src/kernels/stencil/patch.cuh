// A register-blocked stencil, for one step of a short reach: each thread loads a small patch and
// its halo, all at once, and computes the patch. Neighbouring threads meet in the caches.
//
// Blocks are short-lived and start in the order of memory, so the GPU works on a few planes at a
// time. That keeps halos in L2, which blocks that march at their own pace do not.
#pragma once

#include "windows.cuh"

namespace wf {

/// One window's values in and around a patch. The compiler drops those that no tap reads.
template <class Body>
struct Neighbourhood {
  using T = typename Body::Element;
  static constexpr int pack_size = Body::pack_size;
  static constexpr int planes = Body::z_before + Body::planes + Body::z_after;
  static constexpr int rows = Body::y_before + Body::rows + Body::y_after;
  static constexpr int columns = Body::x_before + pack_size + Body::x_after;

  Value<T> values[planes][rows][columns];

  /// An edge only changes which plane, row or column is read, so no load needs a condition.
  template <bool Vectors>
  WF_DEVICE void load(const Window<T>& window, int z, int y, int x) {
    WF_UNROLL for (int k = 0; k < planes; ++k) {
      const int its_z = z + k - Body::z_before;
      const T* plane = window.data + window.z.image(its_z) * window.z_stride;
      WF_UNROLL for (int j = 0; j < rows; ++j) {
        const int its_y = y + j - Body::y_before;
        const unsigned row = window.y.image(its_y) * window.y_stride;
        Pack<T, pack_size> own{};
        if constexpr (Vectors)
          own = read(reinterpret_cast<const Pack<T, pack_size>*>(plane + (row + x)));
        WF_UNROLL for (int i = 0; i < columns; ++i) {
          const int element = i - Body::x_before;
          const bool is_own = Vectors && element >= 0 && element < pack_size;
          values[k][j][i] =
              is_own ? own[element] : load_one(plane + (row + window.x.image(x + element)), true);
        }
      }
    }
  }

  /// Comes after all loads have started, since it has to wait for them.
  WF_DEVICE void fill(const Window<T>& window, int z, int y, int x) {
    z -= Body::z_before, y -= Body::y_before, x -= Body::x_before;
    const auto spans = [](const Rim& rim, int first, int count) {
      return first >= 0 && first + count <= rim.length;
    };
    const bool has_rows = spans(window.z, z, planes) && spans(window.y, y, rows);
    if (has_rows && spans(window.x, x, columns)) return;
    WF_UNROLL for (int i = 0; i < columns; ++i) {
      // Most patches at an edge lack only a column beside their own.
      const bool is_own =
          Body::whole_packs && i >= Body::x_before && i < Body::x_before + pack_size;
      if (is_own || window.x.source(x + i) >= 0) continue;
      WF_UNROLL for (int n = 0; n < planes * rows; ++n) values[n / rows][n % rows][i] = window.fill;
    }
    if (has_rows) return;
    WF_UNROLL for (int n = 0; n < planes * rows; ++n) {
      if (window.z.source(z + n / rows) >= 0 && window.y.source(y + n % rows) >= 0) continue;
      WF_UNROLL for (auto& value : values[n / rows][n % rows]) value = window.fill;
    }
  }
};

template <class Body>
concept PatchBody = StencilBody<Body> && requires { needs(Body::planes, Body::whole_packs); };

template <PatchBody Body>
WF_DEVICE void run_patch(const Body& body) {
  constexpr int pack_size = Body::pack_size;
  const auto tile = tile_of(body);
  const unsigned thread = thread_index();
  const int z = along<Body::z_axis>(tile.coordinates) * Body::planes;
  const int y =
      (along<Body::y_axis>(tile.coordinates) * Body::down + thread / Body::across) * Body::rows;
  const int x =
      (along<Body::inner>(tile.coordinates) * Body::across + thread % Body::across) * pack_size;
  if (y >= body.y_length || x >= body.x_length) return;

  Mask interior = 0;
  WF_UNROLL for (int element = 0; element < pack_size; ++element) {
    interior |= Mask{is_interior_batch(body, tile) && body.is_interior(Body::inner, x + element)}
                << element;
  }
  const auto for_each_pack = [&](const auto& work) {
    WF_UNROLL for (int k = 0; k < Body::planes; ++k) {
      WF_UNROLL for (int j = 0; j < Body::rows; ++j) {
        auto at = point_at(body, tile, z + k, y + j, x);
        at.interior = body.is_interior(Body::z_axis, z + k) && body.is_interior(Body::y_axis, y + j)
                          ? interior
                          : 0;
        if (z + k < body.z_length && y + j < body.y_length) work(at, k, j);
      }
    }
  };

  Window<typename Body::Element> windows[Body::windows];
  body.open(tile, windows);
  Neighbourhood<Body> around[Body::windows];
  WF_UNROLL for (int w = 0; w < Body::windows; ++w) {
    if (Body::aligned && (Body::whole_packs || x + pack_size <= windows[w].x.length)) {
      around[w].template load<true>(windows[w], z, y, x);
    } else {
      around[w].template load<false>(windows[w], z, y, x);
    }
  }
  typename Body::Loaded0 loaded[Body::planes][Body::rows];
  for_each_pack([&](const auto& at, int k, int j) { loaded[k][j] = body.load(Pass<0>{}, at); });
  if constexpr (Body::fills) {
    WF_UNROLL for (int w = 0; w < Body::windows; ++w) around[w].fill(windows[w], z, y, x);
  }

  for_each_pack([&](const auto& at, int k, int j) {
    const auto taps = [&](int window, const int (&offsets)[Body::rank], int element) {
      return around[window].values[Body::z_before + k + along<Body::z_axis>(offsets)]
                                  [Body::y_before + j + along<Body::y_axis>(offsets)]
                                  [Body::x_before + element + offsets[Body::inner]];
    };
    body.apply(Pass<0>{}, at, loaded[k][j], taps);
  });
}

}  // namespace wf
