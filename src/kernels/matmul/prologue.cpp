#include "kernels/matmul/prologue.hpp"

#include <algorithm>

#include "graph/views.hpp"
#include "lower/bit_field.hpp"
#include "lower/lowering.hpp"
#include "math/internal_math.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The four lanes of a quad hold eight neighbours along k, two each.
constexpr int quad_weights = 8;
/// A step is unrolled, and costlier math would not fit in the instruction cache.
constexpr int max_prologue_work = 24;
/// Of the arrays' elements for one line and one step, which a thread holds twice for two lines.
constexpr int max_step_loads = 24;
constexpr int max_prologue_nodes = 128;

bool can_splice(const Node& node) {
  return node.is<kind::Map, kind::View, kind::Reshape, kind::Concat, kind::Gather, kind::Iota,
                 kind::Constant, kind::Scalar>();
}

bool is_read(const Prologue& prologue, const Node& node) {
  return &node == prologue.source.get() || !can_splice(node);
}

Nodes nodes_of(const Prologue& prologue) {
  return topological_order({prologue.weights}, std::bind_front(is_read, std::cref(prologue)));
}

/// Those of prologue_matmul.cuh. A quad's lanes take two, since a code may serve one, two or four.
std::vector<Body::Axis> axes_for(const Prologue& prologue) {
  const Expr weights(prologue.weights);
  return {{element_count(batch_of(weights))},
          {rows_in(weights)},
          {ceil_div(weights.shape().back(), prologue.span)},
          {prologue.span / quad_weights},
          {2},
          {2}};
}

bool varies_in_span(const Value& value) { return (value.axes >> 3 & 1) != 0; }

class PrologueLowering final : public Lowering {
 public:
  PrologueLowering(const Prologue& prologue, const Surroundings& around)
      : Lowering(around, axes_for(prologue), true), prologue_(prologue) {
    for (side_ = 0; side_ < 2; ++side_) {
      const Place point =
          place_at({body().axes[0].length, body().axes[1].length, prologue.weights->shape.back()},
                   {{0, {1, 0, 0, 0, 0, 0}},
                    {0, {0, 1, 0, 0, 0, 0}},
                    {side_, {0, 0, prologue.span, quad_weights, 4, 2}}});
      own_code_ = coordinates({body().axes[0].length, body().axes[1].length,
                               prologue.codes().shape().back(), prologue.parts},
                              intern(point));
      own_code_.pop_back();
      ValueId id = evaluate(*prologue.weights, {intern(point)});
      // The skeleton rounds them, two at a time.
      if (builder_[id].kind == Value::Kind(value::Round{prologue.weights->dtype}))
        id = builder_[id].operands[0];
      body().results.push_back(id);
    }
    arrange_rules(body());
  }

  /// Whether each weight reads its own code, and no other.
  bool reads_own_code() { return !strays_ && !body().all<value::Accumulator>().empty(); }

 private:
  std::optional<ValueId> supplied(const Node& node, At at) override {
    if (&node != prologue_.source.get()) {
      if (is_integer(node.dtype) &&
          (is_map(node, Op::bitwise_and) || is_map(node, Op::bitwise_right_shift)))
        return bounded_bits(node, at);
      if (can_splice(node)) return {};
      return builder_.load(element_of(around_.buffer(&node), node.size(), at));
    }
    Shape shape{body().axes[0].length, body().axes[1].length, prologue_.codes().shape().back()};
    if (prologue_.transposed) std::swap(shape[1], shape[2]);
    std::vector<Affine> wanted = coordinates(shape, at.place);
    if (prologue_.transposed) std::swap(wanted[1], wanted[2]);
    strays_ |= wanted != own_code_;
    return builder_.add(value::Accumulator{side_ / prologue_.parts}, compute_type(node.dtype));
  }

  /// A field that is known to be short spares a table's lookup its test, and the loop a branch.
  ValueId bounded_bits(const Node& node, At at) {
    const ValueId id =
        builder_.apply(node.as<kind::Map>()->op, node.dtype,
                       {evaluate(*node.operands[0], at), evaluate(*node.operands[1], at)});
    if (const auto field = field_of(body(), id); field && !field->is_signed && field->width <= 8)
      body().values[id].range = {0, (1 << field->width) - 1};
    return id;
  }

  const Prologue& prologue_;
  int side_ = 0;  // in its pair
  std::vector<Affine> own_code_;
  bool strays_ = false;
};

Surroundings surroundings_of(const Prologue& prologue, const std::vector<Buffer>& buffers,
                             const Slots& slots) {
  const auto buffer = [&](const Node* node) -> const Buffer& {
    return buffers[std::ranges::find(prologue.arrays, node, &NodePtr::get) -
                   prologue.arrays.begin()];
  };
  Nodes math = nodes_of(prologue);
  std::erase_if(math, [&](const NodePtr& node) { return is_read(prologue, *node); });
  NodeSet rounded = rounded_nodes(math, {prologue.weights.get()});
  rounded.erase(prologue.source.get());  // codes come from memory, and so are exact
  return {.buffer = buffer, .slots = slots, .rounded = std::move(rounded)};
}

/// For each weight. Reading a code and rounding a pair take about one and a half.
double work_in(const Body& body) {
  double work = 3;
  const auto is_field = [&](ValueId id) { return converted_field(body, id).has_value(); };
  for (const ValueId id : body.needed_for(body.results, is_field)) {
    if (!varies_in_span(body.values[id])) continue;
    work += is_field(id)                                             ? 2
            : body.values[id].is<value::Load, value::CheckedIndex>() ? 4
                                                                     : work_of(body, id);
  }
  return work / 2;
}

/// Finds its longest span, and its work.
bool completes(Prologue& prologue) {
  std::vector<Buffer> buffers;
  for (int slot = 0; const NodePtr& array : prologue.arrays) {
    buffers.push_back(
        {.address = {slot++}, .dtype = array->dtype, .layout = Layout::row_major(array->shape)});
  }
  const Surroundings around = surroundings_of(prologue, buffers, {});
  for (prologue.span = prologue.step_k(); prologue.span > quad_weights; prologue.span /= 2) {
    PrologueLowering lowering(prologue, around);
    if (!lowering.reads_own_code()) continue;
    const Body& body = lowering.body();
    std::vector<bool> from_code;
    bool is_shared = true;
    int loads = 0;
    for (const Value& value : body.values) {
      from_code.push_back(value.is<value::Accumulator>() ||
                          std::ranges::any_of(value.operands, [&](ValueId id) {
                            return static_cast<bool>(from_code[id]);
                          }));
      if (!value.is<value::Load>() || from_code.back()) continue;
      is_shared &= !varies_in_span(value);
      loads += prologue.step_k() / prologue.span * (itemsize(value.dtype) > 4 ? 2 : 1);
    }
    prologue.work = work_in(body);
    if (is_shared) return loads <= max_step_loads && prologue.work <= max_prologue_work;
  }
  return false;
}

}  // namespace

Prologue Prologue::widening(const Expr& codes, DType dtype) {
  return {.weights = astype(codes, dtype).node(),
          .source = codes.node(),
          .span = 128,
          .work = 3,
          .only_widens = true};
}

std::optional<Prologue> Prologue::of(const Expr& weights) {
  const Nodes order = topological_order({weights.node()}, std::not_fn(can_splice));
  if (order.size() > max_prologue_nodes || weights.shape().back() % 2 != 0) return {};
  for (const NodePtr& source : order) {
    const std::int64_t parts = source->size() > 0 ? weights.size() / source->size() : 0;
    const Node& array = *view_source(source.get());
    // A copy of gathered codes, such as one layer's in a scan, is still smaller than the weights.
    const bool is_stored = !can_splice(array) || array.is<kind::Gather>();
    if (!is_stored || source->size() > array.size() || parts * source->size() != weights.size() ||
        quad_weights % parts != 0 || weights.shape().back() % parts != 0) {
      continue;
    }
    const std::int64_t bits = 8 * itemsize(source->dtype) / parts;
    if (bits < 2 || bits > 8 || source->dtype == bool_ || itemsize(source->dtype) > 4) continue;
    Prologue prologue{
        .weights = weights.node(), .source = source, .parts = static_cast<int>(parts)};
    for (const NodePtr& node : nodes_of(prologue)) {
      if (node != source && !can_splice(*node)) prologue.arrays.push_back(node);
    }
    for (const bool transposed : {false, true}) {
      prologue.transposed = transposed;
      if (completes(prologue)) return prologue;
    }
  }
  return {};
}

Expr Prologue::codes() const {
  Shape shape = weights->shape;
  shape.back() /= parts;
  if (transposed) std::swap(shape.end()[-2], shape.back());
  const Expr matrices(reshape(source, shape));
  return transposed ? matrices.mT() : matrices;
}

Body Prologue::lower(const std::vector<Buffer>& buffers, const Slots& slots) const {
  return std::move(PrologueLowering(*this, surroundings_of(*this, buffers, slots)).body());
}

void Prologue::describe(const Body& body, Source& kernel) const {
  const Packing packing{.pack_size = 1, .index = index_type(body)};
  Source own(body, packing, packing.steps(body));
  own.constant("span", span);
  own.flag("ends_mid_step", !only_widens && weights->shape.back() % step_k() != 0);
  own.arguments.number("k", int32, weights->shape.back());
  own.print_pass(0, "", ", const auto* sums, float* results");
  kernel.nest("Prologue", "prologue", own);
}

}  // namespace warpfuse
