// A convolution's patches, as a batch of matrices that is never stored. There is one matrix for
// each group, with a row for each pixel of the result. Its columns go through the taps, and within
// each through the channels, which are padded to whole boxes. So a box belongs to one tap.
#pragma once

#include "space.cuh"

namespace wf {

template <class Map, int Rank>
struct Im2col {
  Map map;  // of the images, with a row for each pixel
  Divider<int> tap_columns;
  int first_tap;  // or the last, if they go backwards
  int columns;
  int images;
  struct Slide {
    Divider<int> outputs, taps;
    int inputs, stride, dilation, before;
  } slides[Rank];  // the innermost first

  /// As `Tiled::corner`.
  WF_DEVICE Corner corner(int column, int row, int group) const { return {column, row, group, 0}; }

  /// Past the last row, that is past the last image.
  WF_DEVICE PatchCorner<Rank> locate(Corner at) const {
    PatchCorner<Rank> found;
    const int column = minimum(at.x, columns - 1), number = tap_columns.quotient(column);
    found.channel = at.x - (number - at.z) * tap_columns.divisor;
    if (at.x >= columns) found.channel = 1 << 29;  // where there are only zeros
    int tap = maximum(number - first_tap, first_tap - number);
    found.image = at.y;
    WF_UNROLL for (int i = 0; i < Rank; ++i) {
      const Slide& slide = slides[i];
      found.pixel[i] = slide.outputs.remainder(found.image) * slide.stride - slide.before;
      found.image = slide.outputs.quotient(found.image);
      found.offsets[i] = (i + 1 < Rank ? slide.taps.remainder(tap) : tap) * slide.dilation;
      tap = slide.taps.quotient(tap);
    }
    return found;
  }

  /// The row of the map that it reads, or -1 in the padding.
  WF_DEVICE int pixel_at(const PatchCorner<Rank>& at) const {
    unsigned pixel = at.image;
    bool inside = at.image < images;
    WF_UNROLL for (int i = Rank - 1; i >= 0; --i) {
      const unsigned place = at.pixel[i] + at.offsets[i];
      inside &= place < static_cast<unsigned>(slides[i].inputs);
      pixel = pixel * slides[i].inputs + place;
    }
    return inside ? static_cast<int>(pixel) : -1;
  }
};

}  // namespace wf
