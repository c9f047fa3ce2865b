// Collectives on any axis, and the layers that are only a few of them.
#include <fmt/ranges.h>

#include "dist/history.hpp"
#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/promotion.hpp"
#include "support.hpp"
#include "warpfuse/dist.hpp"
#include "warpfuse/gradients.hpp"

namespace warpfuse::dist {
namespace {

Expr exchanged(Exchange exchange, const Expr& x, const Group& group, int by = 0) {
  const std::uint64_t tag = note_call(group.ranks(), fmt::format("{} {} {}{}", name(exchange), by,
                                                                 name(x.node()->dtype), x.shape()));
  const kind::Collective how{group.ranks(), group.size(), exchange, by, tag, next_serial()};
  const NodePtr result = opaque_results(how, {x.node()})[0];
  return group.size() == 1 ? reshape(Expr(x.node()), result->shape) : Expr(result);
}

/// Of x's type, but that bools count as `sum` counts them.
Expr summed(Exchange exchange, const Expr& x, const Group& group) {
  const DType dtype = x.node()->dtype;
  if (dtype == bool_) return exchanged(exchange, converted(x, int64), group);
  const bool is_float8 = is_float(dtype) && itemsize(dtype) == 1;
  return converted(exchanged(exchange, is_float8 ? widened(x) : x, group), dtype);
}

/// With a new first axis, which has a share of `axis` for each rank.
Expr in_shares(std::string_view operation, const Expr& x, int axis, const Group& group) {
  axis = checked_axis(operation, axis, x.ndim());
  note_call(group.ranks(), fmt::format("split along {}", axis));
  Shape shape = x.shape();
  if (shape[axis] % group.size() != 0) {
    fail("{}: {} ranks cannot share axis {} of the shape {} equally", operation, group.size(), axis,
         shape);
  }
  shape[axis] /= group.size();
  shape.insert(shape.begin() + axis, group.size());
  return moveaxis(reshape(x, shape), axis, 0);
}

Expr from_shares(std::string_view operation, const Expr& shares, int axis) {
  axis = checked_axis(operation, axis, shares.ndim() - 1);
  Shape shape(shares.shape().begin() + 1, shares.shape().end());
  shape[axis] *= shares.shape()[0];
  return reshape(moveaxis(shares, 0, axis), shape);
}

/// With one loss that all ranks compute alike, a sum over the ranks and a value that they all use
/// are each other's gradients. Rules are traced at once, so that must end somewhere.
Expr paired(const Expr& x, const Group& group, bool sums, int orders_left = 3) {
  const auto forward = [&](const Exprs& given) {
    return CustomForward{{sums ? all_reduce(given[0], group) : given[0]}};
  };
  const CustomBackward backward = [&](const Exprs&, const Exprs& cotangents) {
    return Exprs{paired(cotangents[0], group, !sums, orders_left - 1)};
  };
  return custom_vjp(forward, orders_left > 0 ? backward : nullptr)({x})[0];
}

}  // namespace

Expr all_reduce(const Expr& x, const Group& group, std::string_view op) {
  note_call(group.ranks(), op);
  if (op == "sum") return summed(Exchange::all_reduce, x, group);
  if (op == "mean") {  // a sum of float16 may overflow where their mean does not
    const Expr total = summed(Exchange::all_reduce, x.dtype() == bfloat16 ? x : widened(x), group);
    return converted(total / group.size(), float_type(x.dtype()));
  }
  if (op != "max" && op != "min")
    fail("all_reduce: the op '{}' is none of sum, mean, max, min", op);
  // NCCL's own would drop NaN.
  const Expr all = exchanged(Exchange::all_gather, x, group);
  return op == "max" ? max(all, 0) : min(all, 0);
}

Expr all_gather(const Expr& x, const Group& group, int axis) {
  const Expr listed = x.ndim() == 0 ? reshape(x, {1}) : x;
  return from_shares("all_gather", exchanged(Exchange::all_gather, listed, group), axis);
}

Expr reduce_scatter(const Expr& x, const Group& group, int axis) {
  return summed(Exchange::reduce_scatter, in_shares("reduce_scatter", x, axis, group), group);
}

Expr all_to_all(const Expr& x, const Group& group, int split_axis, int concat_axis) {
  const Expr shares = in_shares("all_to_all", x, split_axis, group);
  return from_shares("all_to_all", exchanged(Exchange::all_to_all, shares, group), concat_axis);
}

Expr shift(const Expr& x, const Group& group, int by) {
  by = (by % group.size() + group.size()) % group.size();
  return by == 0 ? x : exchanged(Exchange::shift, x, group, by);
}

Expr halo(const Expr& x, const Group& group, std::int64_t width, int axis, std::string_view mode,
          const Expr& constant_values) {
  axis = checked_axis("halo", axis, x.ndim());
  const std::int64_t length = x.shape()[axis];
  if (width < 0 || width > length - (mode == "reflect" ? 1 : 0)) {
    fail("halo: axis {} of the shape {} cannot give a width of {}", axis, x.shape(), width);
  }
  note_call(group.ranks(), fmt::format("halo along {}, {}", axis, mode));
  PadWidth widths(x.ndim());
  widths[axis] = {width, width};
  const Expr padded = pad(x, widths, mode, constant_values);
  const auto part = [&](const Expr& of, std::int64_t start) {
    return Expr(slice(of.node(), axis, start, width));
  };
  // The ranks at the ends take part too, so that all have the same collectives in both passes.
  const auto side = [&](int by, std::int64_t sent, std::int64_t own, int end_rank) {
    Expr received = shift(part(x, sent), group, by);
    if (mode == "wrap") return received;
    return where(full({}, group.rank() == end_rank, bool_), part(padded, own), received);
  };
  const Expr before = side(1, length - width, 0, 0);
  return concat({before, x, side(-1, 0, width + length, group.size() - 1)}, axis);
}

Expr column_parallel_linear(const Expr& x, const Expr& weight, const Group& group,
                            const std::optional<Expr>& bias) {
  return nn::linear(paired(x, group, false), weight, bias);
}

Expr row_parallel_linear(const Expr& x, const Expr& weight, const Group& group,
                         const std::optional<Expr>& bias) {
  const Expr total = paired(nn::linear(x, weight), group, true);
  return bias ? total + autocast(*bias) : total;
}

}  // namespace warpfuse::dist
