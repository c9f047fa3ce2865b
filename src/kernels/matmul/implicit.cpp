// A convolution, and its weight's gradient, as implicit products. nn/convolution.hpp has the
// letters that name the axes.
#include "gradient/composite.hpp"
#include "graph/views.hpp"
#include "kernels/matmul/kernel.hpp"
#include "kernels/matmul/rewrites.hpp"
#include "math/promotion.hpp"
#include "nn/convolution.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

Expr with_last_axis_padded(const Expr& x, std::int64_t length) {
  PadWidth widths(x.ndim());
  widths.back().second = length - x.shape().back();
  return widths.back().second > 0 ? pad(x, widths) : x;
}

class ImplicitProduct {
 public:
  ImplicitProduct(const nn::Convolution& conv, const Gpu& gpu)
      : conv_(conv), gpu_(gpu), patches_{conv.slides, conv.inputs, conv.flipped} {
    if (!nn::folds_taps(conv)) return;
    Slide& last = patches_.slides.back();
    patches_.channels *= last.taps;
    last = {last.outputs, last.outputs};
  }

  Expr forward(const Expr& x, const Expr& weight) const {
    const Expr filters = nn::reordered(reshape(weight, conv_.shape_of(weight_axes())),
                                       weight_axes(), "go" + conv_.taps() + 'c');
    const Expr padded = with_last_axis_padded(
        reshape(filters, {conv_.groups, conv_.outputs, -1, patches_.channels}), patches_.columns());
    const Expr y = product(x, reshape(padded, matrices(conv_.outputs, k())).mT(), false);
    const std::string axes = "gn" + conv_.pixels() + 'o';
    return merged(reshape(y, conv_.shape_of(axes)), axes, conv_.image('o'), conv_.result_shape());
  }

  Expr weight_gradient(const Expr& x, const Expr& cotangent) const {
    const Expr rows = reshape(moveaxis(cotangent, conv_.channel_axis(), -1), {pixels(), -1});
    const Expr b =
        conv_.groups == 1 ? rows : moveaxis(reshape(rows, {pixels(), conv_.groups, -1}), 1, 0);
    const Expr padded = reshape(widened(product(x, b, true)),
                                {conv_.groups, -1, patches_.columns(), conv_.outputs});
    const std::string axes = 'g' + conv_.taps() + "co";
    const Expr sums(slice(padded.node(), 2, 0, patches_.channels));
    return merged(reshape(sums, conv_.shape_of(axes)), axes, weight_axes(), conv_.weight_shape());
  }

 private:
  std::string weight_axes() const { return "goc" + conv_.taps(); }
  std::int64_t pixels() const { return element_count(conv_.shape_of('n' + conv_.pixels())); }
  std::int64_t k() const {
    return element_count(conv_.shape_of('c' + conv_.taps())) / patches_.channels *
           patches_.columns();
  }
  Shape matrices(std::int64_t rows, std::int64_t columns) const {
    return conv_.groups == 1 ? Shape{rows, columns} : Shape{conv_.groups, rows, columns};
  }

  static Expr merged(const Expr& x, std::string_view from, std::string_view to,
                     const Shape& shape) {
    return reshape(nn::reordered(x, from, to), shape);
  }

  /// [pixels, groups * channels], in whole vectors. A group's last step must not reach the next
  /// group's channels, whose NaNs would spread.
  Expr images(const Expr& x) const {
    const std::int64_t width =
        conv_.groups > 1 ? patches_.columns() : round_up(patches_.channels, 8);
    const Expr last = moveaxis(x, conv_.channel_axis(), -1);
    const Shape split = conv_.shape_of('n' + conv_.pixels() + "gc", &Slide::inputs);
    const Expr padded = nn::folds_taps(conv_) ? folded(last, width)
                                              : with_last_axis_padded(reshape(last, split), width);
    return reshape(padded, {-1, conv_.groups * width});
  }

  /// The last axis' taps side by side, as [..., outputs, groups, width].
  Expr folded(const Expr& x, std::int64_t width) const {
    const Slide& slide = conv_.slides.back();
    const Expr column = arange(width), number = floor_divide(column, conv_.inputs);
    const Expr tap = conv_.flipped ? slide.taps - 1 - number : number;
    const Expr pixel = expand_dims(arange(slide.outputs) * slide.stride - slide.before, {1, 2}) +
                       tap * slide.dilation;
    const Expr channel =
        expand_dims(arange(conv_.groups) * conv_.inputs, 1) + column % conv_.inputs;
    return x.at(ellipsis, where(number < slide.taps, pixel, -1), channel).get(IndexMode::fill, 0);
  }

  Expr product(const Expr& x, const Expr& b, bool transposed) const {
    MatmulConfig config{.patches = patches_};
    config.patches->transposed = transposed;
    return Expr(matmul_node(config, x.dtype(), matrices(transposed ? k() : pixels(), conv_.outputs),
                            {{images(x).node(), b.node()}}, gpu_));
  }

  const nn::Convolution& conv_;
  const Gpu& gpu_;
  ImplicitPatches patches_;
};

}  // namespace

Nodes expand_convolutions(const Nodes& outputs, const Gpu& gpu) {
  return expand_composites(outputs, [&](const Node& node) {
    const nn::Convolution* conv = nn::convolution_of(node);
    if (conv == nullptr) return Nodes{};
    const ImplicitProduct product(*conv, gpu);
    const Expr x(node.operands[0]), other(node.operands[1]);
    return Nodes{(name(node) == nn::convolution_name ? product.forward(x, other)
                                                     : product.weight_gradient(x, other))
                     .node()};
  });
}

}  // namespace warpfuse
