#include "nn/convolution.hpp"

#include <algorithm>
#include <numeric>

#include "support.hpp"

namespace warpfuse::nn {
namespace {

Shape with_groups_merged(const Convolution& conv, Shape split) {
  const auto groups = split.begin() + conv.channel_axis();
  groups[1] *= groups[0];
  split.erase(groups);
  return split;
}

/// The limits of an im2col tensor map, whose corners and offsets share 16 bits among the axes.
bool fits_tensor_map(const Slide& slide, int rank) {
  const std::int64_t range = std::int64_t{1} << 16 / rank;
  const auto is_corner = [&](std::int64_t at) { return -range / 2 <= at && at < range / 2; };
  return slide.stride <= 8 && slide.span() <= range && is_corner(-slide.before) &&
         is_corner(slide.overhang());
}

}  // namespace

std::string Convolution::image(char channel) const {
  return channels_last ? 'n' + pixels() + 'g' + channel : std::string("ng") + channel + pixels();
}

Shape Convolution::shape_of(std::string_view axes, std::int64_t Slide::* side) const {
  Shape all{images, groups, inputs, outputs};
  for (const Slide& slide : slides) all.push_back(slide.*side);
  for (const Slide& slide : slides) all.push_back(slide.taps);
  const std::string letters = "ngco" + pixels() + taps();
  Shape shape;
  for (const char axis : axes) shape.push_back(all[letters.find(axis)]);
  return shape;
}

Shape Convolution::input_shape() const {
  return with_groups_merged(*this, shape_of(image('c'), &Slide::inputs));
}

Shape Convolution::result_shape() const { return with_groups_merged(*this, shape_of(image('o'))); }

Shape Convolution::weight_shape() const {
  return stacked(shape_of('c' + taps()), groups * outputs);
}

bool Convolution::is_pointwise() const { return std::ranges::all_of(slides, &Slide::is_identity); }

Expr Convolution::with_bias(const Expr& y, const std::optional<Expr>& bias) const {
  if (!bias) return y;
  return y + (channels_last ? *bias : reshape(*bias, stacked(Shape(rank(), 1), bias->size())));
}

Expr reordered(const Expr& x, std::string_view from, std::string_view to) {
  std::vector<int> axes;
  for (const char axis : to) axes.push_back(static_cast<int>(from.find(axis)));
  return permute_dims(x, axes);
}

Expr sources_of(const Slide& slide) {
  return expand_dims(arange(slide.outputs) * slide.stride - slide.before, 1) +
         arange(slide.taps) * slide.dilation;
}

const Convolution* convolution_of(const Node& node) {
  const auto* composite = node.as<kind::Composite>();
  const bool is_one = composite != nullptr && (composite->name == convolution_name ||
                                               composite->name == weight_gradient_name);
  return is_one ? static_cast<const Convolution*>(composite->settings.get()) : nullptr;
}

bool folds_taps(const Convolution& conv) {
  return conv.slides.back().taps > 1 && conv.slides.back().taps * conv.inputs <= step_channels;
}

bool suits_implicit_product(const Convolution& conv) {
  if (conv.is_pointwise()) return false;
  const bool folds = folds_taps(conv);
  for (int axis = 0; axis < conv.rank() - (folds ? 1 : 0); ++axis) {
    if (!fits_tensor_map(conv.slides[axis], conv.rank())) return false;
  }
  // Zeros fill the rest of a step. With groups they are stored, and else only multiplied.
  const std::int64_t channels = conv.inputs * (folds ? conv.slides.back().taps : 1);
  const std::int64_t steps = element_count(conv.shape_of('c' + conv.taps())) / channels *
                             ceil_div(channels, step_channels);
  if (conv.groups > 1 ? conv.inputs < 16 : channels < 8 && steps > 9) return false;
  // Coordinates and tile numbers are 32-bit.
  double pixels = static_cast<double>(conv.images);
  for (const Slide& slide : conv.slides) pixels *= std::max(slide.inputs, slide.outputs);
  const double k = 1.0 * steps * step_channels;
  const double tiles = (std::max(pixels, k) / 32 + 1) * (conv.outputs / 32.0 + 1);
  return std::max({pixels, conv.groups * k, conv.groups * tiles, 1.0 * conv.outputs}) < 0x1p29;
}

}  // namespace warpfuse::nn
