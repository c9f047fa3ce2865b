#include "kernels/matmul/operands.hpp"

#include <algorithm>
#include <bit>

#include <fmt/ranges.h>
#include "kernels/matmul/cublas.hpp"
#include "math/blocks.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

ScaleArray scales_of(const Node& product, int side, const Task& task) {
  const auto lines_by_k = [&](const NodePtr& x) { return side == 0 ? Expr(x) : Expr(x).mT(); };
  const Expr values = lines_by_k(product.operands[side]);
  const Expr scales = lines_by_k(MatmulOperands::of(product).scales[side]);
  const Matrix matrix = *as_matrix(task.viewed(scales.node()), scales.shape());
  const auto blocks = [&](int from_end) { return scales.shape()[scales.ndim() - from_end]; };
  const auto shift = [&](int from_end) {
    return std::countr_zero<std::uint64_t>(
        block_length(values.shape()[values.ndim() - from_end], blocks(from_end)));
  };
  // A lone block is found by shifting every line to 0, or by a stride of 0. A step is 2^7 values.
  const bool along_k = blocks(1) > 1;
  return {matrix.address,
          {matrix.batch_stride, matrix.row_stride, along_k ? matrix.column_stride : 0},
          blocks(2) > 1 ? shift(2) : 30,
          along_k ? shift(1) - 7 : 0};
}

TiledOperand operand_of(const Node& product, int side, const Task& task) {
  const bool turned = reads_transposed(product, side).value_or(false);
  const NodePtr read = turned ? Expr(product.operands[side]).mT().node() : product.operands[side];
  TiledOperand operand{*as_tiled(task.viewed(read), read->shape), read->dtype};
  operand.row_major ^= turned;
  if (const auto& patches = config_of<MatmulConfig>(product)->patches; patches && side == 0) {
    operand.patches = &*patches;
    operand.row_major = !patches->transposed;
  }
  if (MatmulOperands::of(product).scales[side]) operand.scales = scales_of(product, side, task);
  return operand;
}

std::string describe_scales(KernelArguments& arguments, const std::string& name,
                            const TiledOperand& operand) {
  const auto& [address, strides, line_shift, step_shift] = *operand.scales;
  // Braces evaluate from left to right.
  const std::array members{arguments.from_slot(name + "_scale_data", "const float*", address),
                           arguments.numbers(name + "_scale_strides", strides),
                           arguments.number(name + "_line_shift", int32, line_shift),
                           arguments.number(name + "_step_shift", int32, step_shift)};
  return fmt::format("Scales{{{}}}", fmt::join(members, ", "));
}

}  // namespace

TiledOperands::TiledOperands(const Task& task) {
  const std::vector<const Node*>& products = task.group.kernels;
  const Node& first = *products[0];
  for (const Node* product : products) {
    for (const int side : {0, 1}) {
      if (product != &first && product->operands[side] == first.operands[side]) continue;
      const TiledOperand& operand =
          (side == 0 ? left : right).emplace_back(operand_of(*product, side, task));
      bytes += itemsize(operand.dtype) *
               element_count({operand.map.lengths.begin(), operand.map.lengths.end()});
    }
  }
  if (const NodePtr given = operand_at(first, "control")) control = task.viewed(given).start();
}

void TiledOperands::transpose() {
  std::swap(left, right);
  for (auto* side : {&left, &right}) {
    for (TiledOperand& operand : *side) operand.row_major = !operand.row_major;
  }
}

void TiledOperands::describe(Source& source, const MatmulShape& shape, const Tile& tile,
                             const Gpu& gpu) const {
  using enum kind::Matmul::Control;
  KernelArguments& arguments = source.arguments;
  const auto add = [&](std::string name, TiledOperand array, bool transposed, int box_rows) {
    TensorMap& map = array.map;
    map.reads_ahead = true;
    map.box_rows = transposed ? map.box_width() : box_rows;
    if (array.patches != nullptr) {
      return arguments.im2col(std::move(name), array.address, map, array.patches->slides,
                              array.patches->columns(), array.patches->flipped,
                              gpu.warp_specializes());
    }
    if (shape.control == groups_k) {  // a "matrix" starts at each row
      array.inner_batch = map.lengths[2] = map.lengths[1];
      map.strides[1] = map.strides[0];
    }
    return arguments.tiled(std::move(name), array.address, map, array.inner_batch,
                           gpu.warp_specializes());
  };
  const TiledOperand &a = left[0], &b = right[0];
  source.declare(fmt::format("\n  using A = {};\n  using B = {};\n  using TensorSum = {};\n",
                             device_type(a.dtype), device_type(b.dtype),
                             b.dtype == int8 ? "int" : "float"));
  source.flag("a_transposed", !a.row_major);
  source.flag("b_transposed", b.row_major);
  // Rows past the edge cost a copy more than real ones. Their sums are never used, so a thin
  // product leaves them as they are.
  const bool shares_a = shape.groups_rows() || (shape.shares_a(tile.rows) && tile.cluster > 1);
  const bool trims = a.row_major && !shares_a && shape.prologue == nullptr;
  const int a_rows =
      trims ? static_cast<int>(std::min<std::int64_t>(shape.m, tile.rows)) : tile.rows;
  add("a", a, !a.row_major, shares_a ? tile.rows / 2 : a_rows);
  if (shares_a && !shape.groups_rows()) source.flag("shares_a", true);
  const int b_rows = shape.prologue != nullptr
                         ? static_cast<int>(std::min<std::int64_t>(shape.n, tile.columns))
                         : tile.columns;
  const int b_box = shape.prologue != nullptr ? b_rows : b_rows / 2;
  arguments.number("step_bytes", int32, 128 * (a_rows * shape.a_panels + b_rows * shape.b_panels));
  const std::string last = fmt::format("b{}", right.size() - 1);
  add("b0", b, b.row_major, b_box);
  add(last, right.back(), b.row_major, b_box);
  source.declare(fmt::format(
      "  WF_DEVICE const auto& b(int product) const {{ return product == 0 ? b0 : {}; }}\n", last));

  source.flag("a_scaled", a.scales.has_value());
  source.flag("b_scaled", b.scales.has_value());
  source.flag("b_scales_alike",
              b.scales && 1 << b.scales->line_shift >= tile.columns / std::ssize(right));
  const auto spans_steps = [](const TiledOperand& operand) {
    return operand.scales && operand.scales->step_shift > 0;
  };
  source.flag("scales_span_steps", spans_steps(a) || spans_steps(b));
  if (a.scales || b.scales || shape.prologue != nullptr)
    arguments.number("all_steps", int32, ceil_div(shape.k, shape.step_k));
  if (a.scales) {
    source.declare(fmt::format("  WF_DEVICE Scales a_scales() const {{ return {}; }}\n",
                               describe_scales(arguments, "a", a)));
  }
  if (b.scales) {
    const std::string first = describe_scales(arguments, "b0", b);
    source.declare(fmt::format(
        "  WF_DEVICE Scales b_scales(int product) const {{ return product == 0 ? {} : {}; }}\n",
        first, describe_scales(arguments, last, right.back())));
  }

  source.flag("groups_rows", shape.groups_rows());
  if (shape.groups_columns()) source.flag("groups_columns", true);
  source.flag("groups_k", shape.control == groups_k);
  source.flag("gated", shape.gated);
  if (control)
    arguments.from_slot("control", shape.gated ? "const float*" : "const int*", *control);
  if (shape.control == groups_rows) arguments.number("groups", int32, shape.groups);
}

}  // namespace warpfuse
