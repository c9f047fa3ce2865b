// What both stencil skeletons know of the arrays that they tap. They see three axes: z, y and x.
#pragma once

#include "space.cuh"

namespace wf {

/// An axis of an array, and what lies past its ends.
struct Rim {
  int length, sign, below, above;

  WF_DEVICE bool holds(int position) const { return position >= 0 && position < length; }
  /// Where the array has this position's value, or -1 if it is the fill.
  WF_DEVICE int source(int position) const {
    const int found = holds(position) ? position : (position < 0 ? below : above) + sign * position;
    return holds(found) ? found : -1;
  }
  /// The same, but that any position will do for the fill.
  WF_DEVICE int image(int position) const { return source(position) < 0 ? 0 : source(position); }
  WF_DEVICE bool mirrors(int position) const { return sign < 0 && !holds(position); }
};

template <class T>
struct Window {
  const T* data;
  long long z_stride;
  int y_stride;
  Rim z, y, x;
  Value<T> fill;

  template <int Size>
  WF_DEVICE Pack<T, Size> filled() const {
    PerElement<Value<T>, Size> values;
    WF_UNROLL for (int element = 0; element < Size; ++element) values[element] = fill;
    return pack<T>(values);
  }
};

/// `apply` reads its neighbours by calling `taps(window, offsets, element)`.
template <class Body>
concept StencilBody = PackedBody<Body> && requires(const Body& body, typename Body::At at,
                                                   Window<typename Body::Element>* windows,
                                                   float taps(int, const int*, int)) {
  needs(body.z_axis, body.z_before, body.z_after, body.z_length, body.y_axis, body.y_before,
        body.y_after, body.y_length, body.x_before, body.x_after, body.x_length, body.windows,
        body.across, body.down, body.rows, body.aligned, body.fills, body.is_interior(0, 0));
  body.open(at, windows), body.apply(Pass<0>{}, at, body.load(Pass<0>{}, at), taps);
};

/// A body of fewer axes lacks y, and then z.
template <int Axis>
WF_DEVICE int along(const auto* coordinates) {
  return Axis < 0 ? 0 : static_cast<int>(coordinates[Axis < 0 ? 0 : Axis]);
}

/// This block's, counted in tiles along z, y and x.
template <class Body>
WF_DEVICE typename Body::At tile_of(const Body& body) {
  typename Body::At tile{.mask = 1};
  unravel<0, Body::rank>(body, block_index(), tile);
  return tile;
}

/// A pack of a tile, whose coordinates along any further axes it keeps.
template <class Body>
WF_DEVICE typename Body::At point_at(const Body& body, typename Body::At point, int z, int y,
                                     int x) {
  if constexpr (Body::z_axis >= 0) point.coordinates[Body::z_axis] = z;
  if constexpr (Body::y_axis >= 0) point.coordinates[Body::y_axis] = y;
  point.coordinates[Body::inner] = x;
  point.mask =
      Body::ragged ? pack_within<Body::pack_size>(x, body.x_length) : whole_pack<Body::pack_size>;
  return point;
}

/// Whether the tile is off the fixed edges of those further axes.
template <class Body>
WF_DEVICE bool is_interior_batch(const Body& body, const typename Body::At& tile) {
  bool interior = true;
  WF_UNROLL for (int axis = 0; axis < Body::z_axis; ++axis) interior &=
      body.is_interior(axis, tile[axis]);
  return interior;
}

}  // namespace wf
