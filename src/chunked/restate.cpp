#include "chunked/restate.hpp"

#include <functional>
#include <ranges>

#include "graph/views.hpp"
#include "math/products.hpp"
#include "math/promotion.hpp"
#include "support.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse::chunks {
namespace {

/// What `axes` reads of `source` for the positions in `box`. Makes `axes` relative to both boxes.
Box read_through(AxisMap& axes, const Box& box, const Shape& source) {
  Box read = whole(source);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    AxisSource& from = axes[i];
    if (from.index >= 0) continue;
    const Range at = from.axis >= 0 ? box[from.axis] : Range{0, 1};
    const std::int64_t first = from.start + from.step * at.begin;
    const std::int64_t last = from.start + from.step * (at.end - 1);
    read[i] = {std::min(first, last), std::max(first, last) + 1};
    from.start = first - read[i].begin;
  }
  axes = without_unit_axes(std::move(axes), shape_of(box));
  return read;
}

/// The positions at which start + step * position lies in `range`.
Range landing_in(const Range& range, std::int64_t start, std::int64_t step) {
  if (step < 0) return landing_in({1 - range.end, 1 - range.begin}, -start, -step);
  return {floor_div(range.begin - start - 1, step) + 1, floor_div(range.end - start - 1, step) + 1};
}

/// Neighbouring axes, seen as one in row-major order.
struct AxisGroup {
  const Shape& shape;
  std::size_t begin = 0, end = 0;

  /// From the box's first element to its last.
  Range span(const Box& box) const {
    std::int64_t first = 0, last = 0;
    for (std::size_t axis = begin; axis < end; ++axis) {
      first = first * shape[axis] + box[axis].begin;
      last = last * shape[axis] + box[axis].end - 1;
    }
    return {first, last + 1};
  }

  /// Narrows a whole box to the least that covers `range` and has no gaps, and returns its span.
  Range cover(const Range& range, Box& box) const {
    std::int64_t stride = element_count({shape.begin() + begin, shape.begin() + end});
    for (std::size_t axis = begin; axis < end; ++axis) {
      stride /= shape[axis];
      box[axis] = {range.begin / stride % shape[axis], (range.end - 1) / stride % shape[axis] + 1};
      if (box[axis].length() > 1) break;
    }
    return span(box);
  }
};

bool finds_position(const Node& node) {
  return node.kind == Kind(kind::Reduce{Reduction::argmax}) ||
         node.kind == Kind(kind::Reduce{Reduction::argmin});
}

/// A running sum is rounded once for each chunk, so it is kept wider than its terms.
DType total_type(const Node& node) {
  return node.dtype == float32 ? float64 : is_narrow_float(node.dtype) ? float32 : node.dtype;
}

DType term_type(const Node& node) { return is_narrow_float(node.dtype) ? float32 : node.dtype; }

class Restater {
 public:
  explicit Restater(const Cuts& cuts) : cuts_(cuts) {}

  Restated chunk(std::int64_t chunk, std::int64_t slices) {
    return restate([&] {
      for (const Sweep& sweep : cuts_.sweeps) {
        const Range range = sweep.range(chunk, slices);
        if (range.empty()) continue;
        if (sweep.output >= 0) {
          write(sweep.output, slab(sweep.node->shape, sweep.cut.axis, range));
        } else if (finds_position(*sweep.node)) {
          update_extremum(sweep, range);
        } else {
          update_total(sweep, range);
        }
      }
    });
  }

  Restated ending() {
    return restate([&] {
      for (const int i : cuts_.late_outputs) write(i, whole(cuts_.graph.outputs[i]->shape));
    });
  }

 private:
  struct Piece {
    Box box;
    NodePtr value;
  };

  /// Every rule runs twice. Going backwards it gets stand-ins, and only shows what it needs.
  Restated restate(const std::function<void()>& write_results) {
    const auto apply_rules = [&](auto&& nodes) {
      for (const NodePtr& node : nodes) {
        const auto found = pieces_.find(node.get());
        if (found == pieces_.end()) continue;
        for (Piece& piece : found->second) piece.value = rule(node, piece.box);
      }
    };
    write_results();
    apply_rules(cuts_.order | std::views::reverse);
    building_ = true;
    result_ = {.graph = {.scalar_count = cuts_.graph.scalar_count}};
    apply_rules(cuts_.order);
    write_results();
    return std::move(result_);
  }

  /// Boxes that overlap or touch become one piece, so a stencil computes each value once.
  void ask_for(const Node& node, Box box) {
    std::vector<Piece>& pieces = pieces_[&node];
    const auto merges = [&](const Piece& piece) {
      const std::int64_t a = volume(piece.box), b = volume(box),
                         both = volume(hull(box, piece.box));
      // A box that travels inside a fixed one would lie somewhere else in it in each chunk.
      const bool may_travel = both == std::max(a, b) && both > 2 * std::min(a, b);
      return both <= a + b && (!may_travel || cuts_.of.contains(&node));
    };
    for (auto other = pieces.begin();
         (other = std::ranges::find_if(pieces, merges)) != pieces.end(); pieces.erase(other)) {
      box = hull(box, other->box);
    }
    pieces.push_back({std::move(box)});
  }

  /// That box of the node's value.
  NodePtr get(const NodePtr& node, const Box& box) {
    if (node->is<kind::Constant>()) return make_node(node->kind, node->dtype, shape_of(box));
    if (!building_) {
      ask_for(*node, box);
      return constant(0.0, node->dtype, shape_of(box));
    }
    const Piece* least = nullptr;
    for (const Piece& piece : pieces_.at(node.get())) {
      if (piece.box == box) return piece.value;
      if (!contains(piece.box, box)) continue;
      if (least == nullptr || volume(piece.box) < volume(least->box)) least = &piece;
    }
    AxisMap axes = identity_axes(box.size());
    for (std::size_t i = 0; i < box.size(); ++i) axes[i].start = box[i].begin - least->box[i].begin;
    return view(least->value, shape_of(box), std::move(axes));
  }

  /// Appends that box of each of the node's remaining operands.
  Nodes with_rest(Nodes first, const Node& node, const Box& box) {
    while (first.size() < node.operands.size()) {
      first.push_back(get(node.operands[first.size()], box));
    }
    return first;
  }

  NodePtr read(Region region) {
    Graph& graph = result_.graph;
    const kind::Input input{static_cast<int>(graph.inputs.size())};
    const Spec& spec = graph.inputs.emplace_back(shape_of(region.box), region.dtype);
    result_.binding.reads.push_back(std::move(region));
    return make_node(input, spec.dtype, spec.shape);
  }

  void write(Region region, const NodePtr& value) {
    result_.binding.writes.push_back(std::move(region));
    result_.graph.outputs.push_back(value);
  }

  void write(int output, const Box& box) {
    const NodePtr& node = cuts_.graph.outputs[output];
    write({false, output, node->dtype, box}, get(node, box));
  }

  /// A number that the graph takes at run time.
  Expr offset(std::int64_t value) {
    result_.binding.offsets.push_back(static_cast<double>(value));
    return astype(Expr(make_node(kind::Scalar{result_.graph.scalar_count++}, float64, {})), int64);
  }

  static Expr positions_along(std::size_t axis, const Shape& shape) {
    return Expr(
        view(arange(shape[axis]).node(), shape, {{.step = 1, .axis = static_cast<int>(axis)}}));
  }

  /// `box` of a value that holds `held`, at offsets that may differ from chunk to chunk.
  NodePtr trimmed(const NodePtr& value, const Box& held, const Box& box) {
    if (held == box) return value;
    const Shape shape = shape_of(box);
    AxisMap axes = identity_axes(box.size());
    Nodes operands{value};
    for (std::size_t i = 0; i < box.size(); ++i) {
      if (held[i] == box[i]) continue;
      axes[i] = {.index = static_cast<int>(operands.size())};
      operands.push_back((positions_along(i, shape) + offset(box[i].begin - held[i].begin)).node());
    }
    return make_node(kind::Gather{without_unit_axes(axes, shape), OutOfRange::ignore}, value->dtype,
                     shape, std::move(operands));
  }

  NodePtr rule(const NodePtr& pointer, const Box& box) {
    const Node& node = *pointer;
    const Shape shape = shape_of(box);
    const auto total = std::ranges::find_if(cuts_.sweeps, [&](const Sweep& sweep) {
      return sweep.output < 0 && sweep.node == pointer;
    });
    if (total != cuts_.sweeps.end()) return trimmed(finished(*total), whole(node.shape), box);

    if (const auto* input = node.as<kind::Input>()) {
      return read({false, input->index, node.dtype, box});
    }
    if (node.is<kind::Map, kind::Materialize>()) {
      return make_node(node.kind, node.dtype, shape, with_rest({}, node, box));
    }
    if (const auto* how = node.as<kind::View>()) {
      AxisMap axes = how->axes;
      const Box source = read_through(axes, box, node.operands[0]->shape);
      return view(get(node.operands[0], source), shape, std::move(axes));
    }
    if (node.is<kind::Gather>()) {
      kind::Gather how = *node.as<kind::Gather>();
      const Box source = read_through(how.axes, box, node.operands[0]->shape);
      return make_node(how, node.dtype, shape,
                       with_rest({get(node.operands[0], source)}, node, box));
    }
    if (node.is<kind::Reduce>()) {
      Box terms = whole(node.operands[0]->shape);
      for (std::size_t i = 0; i < box.size(); ++i) {
        if (node.shape[i] > 1) terms[i] = box[i];
      }
      return make_node(node.kind, node.dtype, shape, {get(node.operands[0], terms)});
    }
    if (node.is<kind::Matmul>() && node.operands.size() == 2) {
      return product(node, box, {0, node.operands[0]->shape.back()}, node.dtype).node();
    }
    if (node.is<kind::Iota>() && shape != node.shape) return positions(node, box);
    if (node.is<kind::Reshape>()) return reshaped(node, box);
    if (node.is<kind::Concat>()) return joined(node, box);
    if (node.is<kind::Scatter>()) return scattered(node, box);

    // Anything else is made whole. No operand of it is cut, or it would have been refused.
    Nodes operands = node.operands;
    for (NodePtr& operand : operands) operand = get(operand, whole(operand->shape));
    return trimmed(make_node(node.kind, node.dtype, node.shape, std::move(operands)),
                   whole(node.shape), box);
  }

  NodePtr positions(const Node& iota, const Box& box) {
    const Shape shape = shape_of(box);
    const Strides strides = row_major_strides(iota.shape);
    Expr sum = offset(AxisGroup{iota.shape, 0, box.size()}.span(box).begin);
    for (std::size_t i = 0; i < box.size(); ++i) sum += positions_along(i, shape) * strides[i];
    return sum.node();
  }

  Expr product(const Node& node, const Box& box, const Range& k, DType dtype) {
    Box a = box, b = box;
    a.back() = b[b.size() - 2] = k;
    const Expr left(get(node.operands[0], a)), right(get(node.operands[1], b));
    return Product{*node.as<kind::Matmul>(), dtype, {left}, {right}}.result();
  }

  NodePtr joined(const Node& node, const Box& box) {
    const int axis = node.as<kind::Concat>()->axis;
    Nodes parts;
    Range rest = box[axis];  // from the start of the next operand
    for (const NodePtr& operand : node.operands) {
      const std::int64_t length = operand->shape[axis];
      Box part = box;
      part[axis] = rest.within({0, length});
      if (!part[axis].empty()) parts.push_back(get(operand, part));
      rest = {rest.begin - length, rest.end - length};
    }
    return join(std::move(parts), axis);
  }

  /// Pairs off groups of axes that hold the same elements, and takes one range of each pair.
  NodePtr reshaped(const Node& node, const Box& box) {
    const NodePtr& operand = node.operands[0];
    Box source = whole(operand->shape), covered = whole(node.shape);
    Box held, wanted;  // an axis for each pair
    AxisGroup from{operand->shape}, to{node.shape};
    for (std::int64_t done = 1; done < node.size(); from.begin = from.end, to.begin = to.end) {
      std::int64_t in_from = from.shape[from.end++], in_to = to.shape[to.end++];
      while (in_from != in_to || in_to == 1) {
        in_from < in_to ? in_from *= from.shape[from.end++] : in_to *= to.shape[to.end++];
      }
      done *= in_to;
      wanted.push_back(to.cover(to.span(box), covered));
      held.push_back(from.cover(wanted.back(), source));
    }
    NodePtr value = get(operand, source);
    if (held != wanted) value = trimmed(reshape(value, shape_of(held)), held, wanted);
    return trimmed(reshape(value, shape_of(covered)), covered, box);
  }

  NodePtr scattered(const Node& node, const Box& box) {
    const AxisMap& axes = node.as<kind::Scatter>()->axes;
    Box held = box, updates = whole(node.operands[1]->shape);
    for (std::size_t i = 0; i < box.size(); ++i) {
      const AxisSource& to = axes[i];
      if (to.index >= 0) {
        held[i] = {0, node.shape[i]};
        continue;
      }
      Range single{0, 1};
      Range& landing = to.axis >= 0 ? updates[to.axis] : single;
      landing = landing.within(landing_in(box[i], to.start, to.axis >= 0 ? to.step : 1));
      if (landing.empty()) return get(node.operands[0], box);
    }
    return trimmed(scatter_onto(get(node.operands[0], held), held, node, updates), held, box);
  }

  /// Applies some of a Scatter's updates to a target that holds `held`, in the target's type.
  NodePtr scatter_onto(const NodePtr& target, const Box& held, const Node& node,
                       const Box& updates) {
    kind::Scatter how = *node.as<kind::Scatter>();
    for (std::size_t i = 0; i < held.size(); ++i) {
      AxisSource& to = how.axes[i];
      if (to.axis >= 0) to.start += to.step * updates[to.axis].begin;
      to.start -= held[i].begin;
    }
    how.axes = without_unit_axes(std::move(how.axes), shape_of(updates));
    const Expr values = converted(Expr(get(node.operands[1], updates)), target->dtype);
    return make_node(how, target->dtype, target->shape,
                     with_rest({target, values.node()}, node, updates));
  }

  // Totals. An argmax or argmin keeps a second one, of the values at its positions.

  Region total_of(const Sweep& sweep) const {
    const auto number = static_cast<int>(&sweep - cuts_.sweeps.data());
    return {true, 2 * number, total_type(*sweep.node), whole(sweep.node->shape)};
  }

  NodePtr finished(const Sweep& sweep) {
    const Node& node = *sweep.node;
    Expr total(read(total_of(sweep)));
    if (node.is<kind::Scatter>()) {
      total += converted(Expr(get(node.operands[0], whole(node.shape))), total.dtype());
    }
    return converted(total, node.dtype).node();
  }

  Expr terms_of(const Sweep& sweep, const Range& range) {
    const NodePtr& terms = sweep.node->operands[0];
    return Expr(get(terms, slab(terms->shape, sweep.cut.axis, range)));
  }

  /// Reduces to `shape`. A chunk of one slice may leave nothing to reduce.
  static Expr reduced(Reduction reduction, const Expr& terms, const Shape& shape) {
    const bool is_position = reduction == Reduction::argmax || reduction == Reduction::argmin;
    if (terms.shape() == shape) return is_position ? zeros(shape, int64) : terms;
    return Expr(make_node(kind::Reduce{reduction}, is_position ? int64 : terms.dtype(), shape,
                          {terms.node()}));
  }

  void update_total(const Sweep& sweep, const Range& range) {
    const Node& node = *sweep.node;
    const auto* reduce = node.as<kind::Reduce>();
    const Reduction how = reduce != nullptr ? reduce->reduction : Reduction::sum;
    const auto partial = [&] {
      const DType dtype = term_type(node);
      if (node.is<kind::Matmul>()) return product(node, whole(node.shape), range, dtype);
      if (reduce != nullptr)
        return reduced(how, converted(terms_of(sweep, range), dtype), node.shape);
      return Expr(scatter_onto(constant(0.0, dtype, node.shape), whole(node.shape), node,
                               slab(node.operands[1]->shape, sweep.cut.axis, range)));
    };
    const Region region = total_of(sweep);
    NodePtr total = converted(partial(), region.dtype).node();
    if (range.begin > 0) {
      const Op op = joining_op(how).value();
      total = make_node(kind::Map{op}, region.dtype, node.shape, {read(region), total});
    }
    write(region, total);
  }

  void update_extremum(const Sweep& sweep, const Range& range) {
    const Node& node = *sweep.node;
    const Reduction how = node.as<kind::Reduce>()->reduction;
    const bool is_max = how == Reduction::argmax;
    const Expr terms = terms_of(sweep, range);
    Expr value = reduced(is_max ? Reduction::max : Reduction::min, terms, node.shape);

    // Positions count through all the reduced axes, of which the split one may lie in the middle.
    std::int64_t inner = 1;
    for (int axis = sweep.cut.axis + 1; axis < terms.ndim(); ++axis) {
      inner *= terms.shape()[axis] / node.shape[axis];
    }
    const Expr local = reduced(how, terms, node.shape);
    const std::int64_t run = range.length() * inner;
    Expr position = local + floor_divide(local, run) * (sweep.length * inner - run) +
                    offset(range.begin * inner);

    const Region positions = total_of(sweep);
    const Region values{true, positions.array + 1, terms.dtype(), positions.box};
    if (range.begin > 0) {
      const Expr old_position(read(positions)), old(read(values));
      const Expr ties = (value == old) | (isnan(value) & isnan(old));
      const Expr wins =
          where(ties, position < old_position, isnan(value) | (is_max ? value > old : value < old));
      position = where(wins, position, old_position);
      value = where(wins, value, old);
    }
    write(positions, position.node());
    write(values, value.node());
  }

  const Cuts& cuts_;
  std::unordered_map<const Node*, std::vector<Piece>> pieces_;
  bool building_ = false;
  Restated result_;
};

}  // namespace

Restated restate_chunk(const Cuts& cuts, std::int64_t chunk, std::int64_t slices) {
  return Restater(cuts).chunk(chunk, slices);
}

Restated restate_ending(const Cuts& cuts) { return Restater(cuts).ending(); }

}  // namespace warpfuse::chunks
