#include "nn/pooling.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <set>

#include "graph/node.hpp"
#include "math/promotion.hpp"
#include "nn/convolution.hpp"
#include "support.hpp"
#include "warpfuse/gradients.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse::nn {
namespace {

/// A kernel reads each element of a window with an instruction of its own, up to this many. More
/// are a reduction.
constexpr std::int64_t max_pool_taps = 32;

/// How many windows may cover one element.
std::int64_t depth_of(const Slide& w) { return ceil_div(w.span(), w.stride); }
/// What offsets count up to along the axis.
std::int64_t pitch_of(const Slide& w) { return depth_of(w) * w.stride; }
/// How far the last window reaches past the end.
std::int64_t tail_of(const Slide& w) {
  return std::max<std::int64_t>(w.overhang() + w.span() - 1, 0);
}
Expr starts_of(const Slide& w) { return arange(w.outputs) * w.stride - w.before; }

/// Each window's first place that is not padding.
Expr first_inside(const Slide& w) {
  const Expr outside = w.before > 0 ? maximum(-starts_of(w), 0) : 0;
  return w.dilation == 1 ? outside : outside + -outside % w.dilation;
}

/// For each element, the last window that starts by it, and the element's place there.
std::pair<Expr, Expr> last_covering(const Slide& w) {
  const Expr padded = arange(w.inputs, std::nullopt, 1, int32) + w.before;
  const auto stride = static_cast<std::uint64_t>(w.stride);
  if (!std::has_single_bit(stride)) return {floor_divide(padded, w.stride), padded % w.stride};
  return {padded >> std::countr_zero(stride), padded & (w.stride - 1)};
}

/// All the ways to take one value from each list, in row-major order.
std::vector<Shape> combinations(const std::vector<Shape>& lists) {
  std::vector<Shape> all{{}};
  for (const Shape& list : lists) {
    for (const Shape& start : std::exchange(all, {})) {
      for (const std::int64_t value : list) all.emplace_back(start).push_back(value);
    }
  }
  return all;
}

Shape places_in(const Slide& w) {
  Shape places;
  for (std::int64_t tap = 0; tap < w.taps; ++tap) places.push_back(tap * w.dilation);
  return places;
}

Exprs unravelled(const Expr& offsets, const Shape& lengths) {
  Exprs places;
  for (auto length = lengths.begin(); length != lengths.end(); ++length)
    places.push_back(floor_divide(offsets, element_count({length + 1, lengths.end()})) % *length);
  return places;
}

void add_to(std::optional<Expr>& total, const Expr& term) { total = total ? *total + term : term; }

class PoolWindows : public Pool {
 public:
  explicit PoolWindows(const Pool& pool) : Pool(pool) {}

  int rank() const { return static_cast<int>(slides.size()); }

  /// A value for each axis.
  template <class Field>
  auto each(Field field) const {
    std::vector<std::decay_t<std::invoke_result_t<Field, const Slide&>>> values;
    values.reserve(slides.size());
    for (const Slide& w : slides) values.push_back(std::invoke(field, w));
    return values;
  }

  bool has_few_taps() const { return element_count(each(&Slide::taps)) <= max_pool_taps; }
  bool covers_thinly() const { return element_count(each(depth_of)) <= max_pool_taps; }
  bool are_tiles() const {
    return std::ranges::all_of(slides, [](const Slide& w) {
      return w.taps == w.stride && w.span() == w.taps && w.before == 0 && tail_of(w) == 0;
    });
  }

  /// Puts each of the vectors along its own axis. Numbers stay as they are.
  Exprs along_axes(Exprs vectors) const {
    for (int axis = 0; axis < rank(); ++axis) {
      if (vectors[axis].ndim() == 0) continue;
      const Shape later(rank() - 1 - axis + trailing, 1);
      vectors[axis] = reshape(vectors[axis], stacked(later, vectors[axis].size()));
    }
    return vectors;
  }

  /// `x` with other axes in place of those of the pixels.
  Expr reshaped(const Expr& x, const Shape& pixels, int count) const {
    return reshape(x, with_pixels(x.shape(), pixels, count));
  }

  Expr offset_of(const Exprs& places) const {
    Expr offset = places[0];
    for (int axis = 1; axis < rank(); ++axis)
      offset = offset * pitch_of(slides[axis]) + places[axis];
    return offset;
  }
  DType offset_type() const { return element_count(each(pitch_of)) <= 256 ? uint8 : int32; }

  /// Each place in a window, with what all the windows have there.
  std::vector<std::pair<Exprs, Expr>> taps(const Expr& x, const Expr& fill) const {
    const Expr all =
        padded(x, each([](const Slide& w) { return std::pair(w.before, tail_of(w)); }), fill);
    std::vector<std::pair<Exprs, Expr>> found;
    for (const Shape& places : combinations(each(places_in))) {
      std::vector<Index> at;
      for (int axis = 0; const Slide& w : slides) {
        const std::int64_t first = places[axis++];
        at.emplace_back(Slice{first, first + (w.outputs - 1) * w.stride + 1, w.stride});
      }
      found.emplace_back(Exprs(places.begin(), places.end()), pixels_at(all, at).get());
    }
    return found;
  }

  /// Large windows: each axis of pixels becomes one of windows, and one of their taps.
  Expr split(const Expr& x, const Expr& fill) const {
    if (!are_tiles()) return gathered(x, fill, each(sources_of));
    const auto whole = [](const Slide& w) { return Index(Slice{0, w.outputs * w.taps}); };
    return reshaped(pixels_at(x, each(whole)).get(),
                    interleaved(each(&Slide::outputs), each(&Slide::taps)), rank());
  }
  /// The second of each such pair of axes.
  std::vector<int> split_axes() const {
    std::vector<int> axes(rank());
    for (int axis = 0; axis < rank(); ++axis) axes[axis] = 1 - 2 * (rank() - axis) - trailing;
    return axes;
  }
  /// Gives each of the matrices a pair of axes.
  Exprs along_split_axes(Exprs matrices) const {
    for (int axis = 0; axis < rank(); ++axis) {
      Shape shape = matrices[axis].shape();
      shape.resize(2 * (rank() - axis) + trailing, 1);
      matrices[axis] = reshape(matrices[axis], shape);
    }
    return matrices;
  }
  /// Each axis of pixels becomes the two of its matrix of positions.
  Expr gathered(const Expr& x, const Expr& fill, const Exprs& positions) const {
    const Exprs spread = PoolWindows({slides}).along_split_axes(positions);
    return pixels_at(x, {spread.begin(), spread.end()}).get(IndexMode::fill, fill);
  }

  /// For a window that may cover an element: the element's place there, and the window's values.
  struct Covering {
    Exprs places, values;
  };

  /// One for each such window.
  std::vector<Covering> coverings(Exprs pooled) const {
    const Exprs windows = PoolWindows({slides}).along_axes(
        each([](const Slide& w) { return last_covering(w).first; }));
    const Exprs places = along_axes(each([](const Slide& w) { return last_covering(w).second; }));
    // Views are faster than gathers, if each run of `stride` elements has the same windows.
    const bool has_runs = std::ranges::all_of(slides, [](const Slide& w) {
      return w.before % w.stride == 0 && w.inputs % w.stride == 0;
    });
    const PadWidth widths = each([](const Slide& w) {
      return std::pair(depth_of(w) - 1,
                       std::max<std::int64_t>((w.inputs + w.before) / w.stride - w.outputs, 0));
    });
    for (Expr& y : pooled) y = has_runs ? padded(y, widths, 0) : y;

    std::vector<Covering> found;
    for (const Shape& back : combinations(each(steps_back))) {
      Covering& covering = found.emplace_back();
      std::vector<Index> at;
      for (int axis = 0; axis < rank(); ++axis) {
        const Slide& w = slides[axis];
        const std::int64_t first = depth_of(w) - 1 + w.before / w.stride - back[axis];
        at.push_back(has_runs ? Index(Slice{first, first + w.inputs / w.stride})
                              : Index(windows[axis] - back[axis]));
        covering.places.push_back(places[axis] + back[axis] * w.stride);
      }
      for (const Expr& y : pooled) {
        covering.values.push_back(has_runs ? repeated_by_stride(pixels_at(y, at).get())
                                           : pixels_at(y, at).get(IndexMode::fill, 0));
      }
    }
    return found;
  }

  /// All of them at once, along the `split_axes`.
  Covering all_coverings(Exprs pooled) const {
    const Exprs windows = each([](const Slide& w) {
      return expand_dims(last_covering(w).first, 1) - arange(depth_of(w));
    });
    for (Expr& y : pooled) y = gathered(y, 0, windows);
    return {along_split_axes(each([](const Slide& w) {
              return expand_dims(last_covering(w).second, 1) + arange(depth_of(w)) * w.stride;
            })),
            pooled};
  }

  /// Along one axis of pixels alone.
  PoolWindows only(int axis) const {
    return PoolWindows({{slides[axis]}, trailing + rank() - 1 - axis});
  }

 private:
  /// From the last window that covers an element, to each that may.
  static Shape steps_back(const Slide& w) {
    std::set<std::int64_t> steps;
    for (const std::int64_t place : places_in(w)) steps.insert(place / w.stride);
    return {steps.begin(), steps.end()};
  }

  static Shape interleaved(const Shape& even, const Shape& odd) {
    Shape both;
    for (std::size_t i = 0; i < even.size(); ++i) both.insert(both.end(), {even[i], odd[i]});
    return both;
  }

  Shape with_pixels(Shape shape, const Shape& pixels, int count) const {
    const auto place = shape.erase(shape.end() - trailing - count, shape.end() - trailing);
    shape.insert(place, pixels.begin(), pixels.end());
    return shape;
  }

  At pixels_at(const Expr& x, std::vector<Index> indices) const {
    indices.insert(indices.begin(), ellipsis);
    indices.insert(indices.end(), trailing, Slice{});
    return x.at(indices);
  }

  Expr padded(const Expr& x, PadWidth widths, const Expr& fill) const {
    widths.insert(widths.begin(), x.ndim() - rank() - trailing, {});
    widths.resize(x.ndim());
    return pad(x, widths, "constant", fill);
  }

  Expr repeated_by_stride(const Expr& y) const {
    const Shape runs = each([](const Slide& w) { return w.inputs / w.stride; });
    const Expr spread =
        broadcast_to(reshaped(y, interleaved(runs, Shape(rank(), 1)), rank()),
                     with_pixels(y.shape(), interleaved(runs, each(&Slide::stride)), rank()));
    return reshaped(spread, each(&Slide::inputs), 2 * rank());
  }
};

Expr lowest_of(DType dtype) {
  return is_float(dtype) ? Expr(-std::numeric_limits<double>::infinity()) : Expr(iinfo(dtype).min);
}

std::pair<Expr, Expr> maxima_by_reduction(const Expr& x, const PoolWindows& pool) {
  const Expr all = pool.split(x, lowest_of(x.dtype()));
  const std::vector<int> within = pool.split_axes();
  Expr winner = argmax(all, within);
  if (is_float(x.dtype())) {  // of several NaNs, PyTorch takes the last, and `argmax` the first
    Shape window(all.ndim(), 1);
    for (const int axis : within) window.end()[axis] = all.shape().end()[axis];
    const Expr place = reshape(arange(element_count(window), std::nullopt, 1, int32), window);
    const Expr last_nan = max(where(isnan(all), place, -1), within);
    winner = where(last_nan >= 0, last_nan, winner);
  }
  Exprs places = unravelled(winner, pool.each(&Slide::taps));
  const Exprs firsts = pool.along_axes(pool.each(first_inside));
  for (int axis = 0; axis < pool.rank() && !pool.are_tiles(); ++axis)
    places[axis] = maximum(places[axis] * pool.slides[axis].dilation, firsts[axis]);
  return {max(all, within), astype(pool.offset_of(places), pool.offset_type())};
}

/// The value, where its window does cover the element.
Expr if_covered(const PoolWindows& pool, const PoolWindows::Covering& covering) {
  std::optional<Expr> inside;
  for (int axis = 0; axis < pool.rank(); ++axis) {
    const Slide& w = pool.slides[axis];
    if (w.taps % w.stride == 0) continue;
    const Expr test = covering.places[axis] < w.taps;
    inside = inside ? *inside & test : test;
  }
  return inside ? where(*inside, covering.values[0], 0) : covering.values[0];
}

}  // namespace

Strides Pool::offset_steps() const {
  Strides steps = row_major_strides(PoolWindows(*this).each(pitch_of));
  for (std::size_t axis = 0; axis < steps.size(); ++axis) steps[axis] *= slides[axis].dilation;
  return steps;
}

std::pair<Expr, Expr> pool_maxima(const Expr& x, const Pool& pool) {
  const PoolWindows windows(pool);
  if (!windows.has_few_taps()) return maxima_by_reduction(x, windows);
  // Where nothing exceeds the padding, the first element that is not padding wins.
  Expr offsets = astype(windows.offset_of(windows.along_axes(windows.each(first_inside))), int32);
  std::optional<Expr> best;
  for (const auto& [places, tap] : windows.taps(x, lowest_of(x.dtype()))) {
    if (best) offsets = where((tap > *best) | isnan(tap), windows.offset_of(places), offsets);
    best = best ? maximum(*best, tap) : tap;
  }
  return {*best, broadcast_to(astype(offsets, windows.offset_type()), best->shape())};
}

Expr pool_maxima_gradient(const Expr& cotangent, const Expr& offsets, const Pool& pool) {
  const PoolWindows windows(pool);
  const auto term = [&](const PoolWindows::Covering& covering) {
    return where(covering.values[1] == astype(windows.offset_of(covering.places), int32),
                 covering.values[0], 0);
  };
  if (!windows.has_few_taps() && !windows.covers_thinly())
    return sum(term(windows.all_coverings({cotangent, offsets})), windows.split_axes());
  std::optional<Expr> total;
  for (const auto& covering : windows.coverings({cotangent, offsets}))
    add_to(total, term(covering));
  return *total;
}

Expr pool_indices(const Expr& offsets, const Pool& pool) {
  const PoolWindows windows(pool);
  const Exprs places = unravelled(astype(offsets, int32), windows.each(pitch_of));
  const Exprs starts = windows.along_axes(windows.each(starts_of));
  Expr indices = 0;
  for (int axis = 0; axis < windows.rank(); ++axis)
    indices = indices * pool.slides[axis].inputs + starts[axis] + places[axis];
  return indices;
}

Expr pool_shares(const Pool& pool, bool counts_padding, std::optional<std::int64_t> divisor) {
  if (divisor) return 1.0 / static_cast<double>(*divisor);
  const auto size_of = [&](const Slide& w) -> Expr {
    const std::int64_t margin = counts_padding ? w.before : 0;
    if (std::max(w.before, tail_of(w)) <= margin) return w.taps;
    return minimum(starts_of(w) + w.taps, w.inputs + margin) - maximum(starts_of(w), -margin);
  };
  const PoolWindows windows(pool);
  Expr size = 1;
  for (const Expr& each : windows.along_axes(windows.each(size_of))) size = size * each;
  return 1 / size;
}

Expr pool_means(const Expr& x, const Pool& pool, const Expr& shares) {
  const PoolWindows windows(pool);
  if (windows.has_few_taps()) {
    std::optional<Expr> total;
    for (const auto& [places, tap] : windows.taps(x, 0)) add_to(total, tap);
    return *total * shares;
  }
  Expr total = astype(x, compute_type(x.dtype()));
  if (windows.are_tiles()) return sum(windows.split(total, 0), windows.split_axes()) * shares;
  for (int axis = 0; axis < windows.rank(); ++axis)
    total = sum(windows.only(axis).split(total, 0), windows.only(axis).split_axes());
  return total * shares;
}

Expr pool_means_gradient(const Expr& cotangent, const Pool& pool, const Expr& shares) {
  const PoolWindows windows(pool);
  if (windows.covers_thinly()) {
    std::optional<Expr> total;
    for (const auto& covering : windows.coverings({cotangent * shares}))
      add_to(total, if_covered(windows, covering));
    return *total;
  }
  Expr total = widened(cotangent) * shares;
  for (int axis = 0; axis < windows.rank(); ++axis) {
    const PoolWindows line = windows.only(axis);
    total = sum(if_covered(line, line.all_coverings({total})), line.split_axes());
  }
  return total;
}

}  // namespace warpfuse::nn
