// What both depthwise skeletons load. They see three axes of pixels: z, y and x.
//
// A thread's *tile* is a few rows by a few columns of outputs, in a few channels. It holds all the
// inputs of that tile in registers, and neighbouring threads meet in the caches.
#pragma once

#include "space.cuh"

namespace wf {

/// Along one axis, the taps that are unrolled. Output o of a tile meets tap t at the input
/// (o Stride + t Dilation + Shift) / Spread of its footprint, if that is a whole number.
template <int Outputs, int Taps = 1, int Stride = 1, int Dilation = 1, int Spread = 1,
          int Shift = 0>
struct Reach {
  static constexpr int outputs = Outputs, taps = Taps, spread = Spread;
  static constexpr int first = (Shift + Spread - 1) / Spread;
  static constexpr int last = ((Outputs - 1) * Stride + (Taps - 1) * Dilation + Shift) / Spread;

  static WF_DEVICE int place(int o, int t) { return o * Stride + t * Dilation + Shift; }
  static WF_DEVICE bool meets(int o, int t) { return place(o, t) % Spread == 0; }
  static WF_DEVICE int input(int o, int t) { return place(o, t) / Spread; }
};

/// Its first output. The pixel's coordinates are z, y and x.
template <class Index>
struct TileCorner {
  Index image = 0, channel = 0, pixel[3] = {};
};

/// An unrolled tap, and the input that it meets for some output.
struct Term {
  int tap, row, column, channel;
};

/// An array of images. Its strides are those of z, y, x, the images and the channels.
template <class T>
struct Images {
  const T* data;
  const long long* lengths;
  const long long* strides;
};

/// Elements First to Last of an aligned vector, in the narrowest load that has them.
template <int Size, int First, int Last, class T>
WF_DEVICE Pack<T, Size> load_within(const T* address, bool exists) {
  constexpr int half = Size / 2;
  if constexpr (half * sizeof(T) >= 4 && (Last < half || First >= half)) {
    constexpr int skipped = First >= half ? half : 0;
    PerElement<Pack<T, half>, 2> halves{};
    halves[skipped / half] =
        load_within<half, First - skipped, Last - skipped>(address + skipped, exists);
    return bit_cast<Pack<T, Size>>(halves);
  } else {
    return exists ? read(reinterpret_cast<const Pack<T, Size>*>(address)) : Pack<T, Size>{};
  }
}

/// The inputs of a tile, which are zero outside the image. A load takes Run channels, or else Run
/// columns, and each channel serves Multiplier filters. The compiler drops what no tap reads.
template <class Body, class T, class Y, class X, int Run, int Multiplier>
class Footprint {
  using Index = typename Body::Index;
  static constexpr int columns = Body::channels_last ? 1 : Run;  // of a cell
  static constexpr int first = X::first / columns, last = X::last / columns;

 public:
  WF_DEVICE Footprint(const Images<T>& images, const TileCorner<Index>& at) {
    const auto stride = [&](int axis) { return static_cast<Index>(images.strides[axis]); };
    const auto holds = [&](int axis, int offset) {
      return static_cast<Bits<Index>>(at.pixel[axis] + offset) <
             static_cast<Bits<Index>>(images.lengths[axis]);
    };
    const Index across = Body::channels_last ? stride(2) : 1;
    const Index channel = static_cast<Bits<Index>>(at.channel) / Multiplier;
    const T* corner =
        images.data + (at.image * stride(3) + channel * (Body::channels_last ? 1 : stride(4)) +
                       at.pixel[0] * stride(0) + at.pixel[1] * stride(1) + at.pixel[2] * across);
    WF_UNROLL for (int row = Y::first; row <= Y::last; ++row) {
      WF_UNROLL for (int cell = first; cell <= last; ++cell) {
        const T* address = corner + row * stride(1) + cell * columns * across;
        const bool exists = holds(0, 0) & holds(1, row) & holds(2, cell * columns);
        cells_[row][cell] = Body::channels_last || first == last || (cell > first && cell < last)
                                ? load_within<Run, 0, Run - 1>(address, exists)
                            : cell == first
                                ? load_within<Run, X::first % Run, Run - 1>(address, exists)
                                : load_within<Run, 0, X::last % Run>(address, exists);
      }
    }
  }

  WF_DEVICE Value<T> operator[](const Term& term) const {
    return cells_[term.row][term.column / columns]
                 [Body::channels_last ? term.channel / Multiplier : term.column % Run];
  }

 private:
  Pack<T, Run> cells_[Y::last + 1][last + 1];
};

template <class Body>
concept FootprintBody = requires(const Body& body) {
  needs(Body::Z::spread, Body::Y::taps, Body::X::taps, body.has_planes);
  needs(body.channels_last, body.channels, body.multiplier, body.input_run, body.ragged_rows,
        body.ragged_columns, body.input, body.inputs, body.input_strides, body.outputs,
        body.strides, body.dilations, body.starts, body.loops, body.looped, body.tiles, body.lanes,
        body.chunks);
};

/// Takes the last digit off `number`.
template <class Index>
WF_DEVICE Index next_digit(Index& number, const Divider<Index>& base) {
  const Index digit = base.remainder(number);
  number = base.quotient(number);
  return digit;
}

/// The same for the first output of a tile along an axis.
template <int Axis, class Body>
WF_DEVICE typename Body::Index next_pixel(const Body& body, typename Body::Index& number) {
  if constexpr (Axis == 0 && !Body::has_planes) return 0;
  constexpr int sizes[] = {1, Body::Y::outputs, Body::X::outputs};
  return next_digit(number, body.tiles[Axis]) * sizes[Axis];
}

template <class Body>
WF_DEVICE bool has_output(const Body& body, const TileCorner<typename Body::Index>& tile, int row,
                          int column) {
  using Index = typename Body::Index;
  return (!Body::ragged_rows || tile.pixel[1] + row < static_cast<Index>(body.outputs[1])) &&
         (!Body::ragged_columns || tile.pixel[2] + column < static_cast<Index>(body.outputs[2]));
}

/// Moves a tile's corner to that of its footprint, for one turn of the loop over the taps that are
/// not unrolled. False if those meet none of its outputs.
template <class Body>
WF_DEVICE bool move_to_inputs(const Body& body, typename Body::Index turn,
                              TileCorner<typename Body::Index>& at) {
  using Index = typename Body::Index;
  constexpr int spreads[] = {Body::Z::spread, Body::Y::spread, Body::X::spread};
  bool meets = true;
  WF_UNROLL for (int axis = 2; axis >= (Body::has_planes ? 0 : 1); --axis) {
    Index place = at.pixel[axis] * static_cast<Index>(body.strides[axis]) +
                  static_cast<Index>(body.starts[axis]);
    if (has_bit(Body::looped, axis)) {
      place += next_digit(turn, body.loops[axis]) * static_cast<Index>(body.dilations[axis]);
    }
    if (has_bit(Body::looped, axis) || axis == 0) meets &= place % spreads[axis] == 0;
    at.pixel[axis] = place / spreads[axis];
  }
  return meets;
}

/// Of the input, or of another array of its shape.
template <class Body, class T>
WF_DEVICE auto load_footprint(const Body& body, const T* data, const long long* strides,
                              const TileCorner<typename Body::Index>& at) {
  return Footprint<Body, T, typename Body::Y, typename Body::X, Body::input_run, Body::multiplier>(
      {data, body.inputs, strides}, at);
}

/// Calls `use` for each of one output's terms.
template <class Body>
WF_DEVICE void for_each_term(int row, int column, const auto& use) {
  using Y = typename Body::Y;
  using X = typename Body::X;
  WF_UNROLL for (int i = 0; i < Y::taps; ++i) {
    WF_UNROLL for (int j = 0; j < X::taps; ++j) {
      if (!Y::meets(row, i) || !X::meets(column, j)) continue;
      WF_UNROLL for (int channel = 0; channel < Body::channels; ++channel) {
        use(Term{i * X::taps + j, Y::input(row, i), X::input(column, j), channel});
      }
    }
  }
}

}  // namespace wf
