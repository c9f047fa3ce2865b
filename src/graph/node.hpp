// The graph: one immutable node type. Array math builds it; the planner and the reference
// evaluator read it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_set>
#include <variant>
#include <vector>

#include "graph/ops.hpp"
#include "warpfuse/types.hpp"

namespace warpfuse {

/// A double for float types, an integer for the others.
using Number = std::variant<std::int64_t, double>;

/// What a float32 does when it meets another float type. See graph/plain.hpp.
enum class Typing : std::uint8_t {
  fixed,   // it promotes, with the digits that it has
  widens,  // it is made again in float64 where it meets one
  yields,  // the same, and it gives way to a narrow type too
};

/// Where one axis of an array is read or written, for each position `at` of another shape.
struct AxisSource {
  std::int64_t start = 0;  // the coordinate is start + step * at[axis] ...
  std::int64_t step = 0;
  int axis = -1;   // ... or just `start` if this is -1,
  int index = -1;  // or else the value of this operand at `at` (gather and scatter only)
  bool operator==(const AxisSource&) const = default;
};

enum class OutOfRange : std::uint8_t {
  raise,   // -n..-1 count from the end; anything else is reported, and a float read there is NaN
  strict,  // the same, but no index counts from the end
  // These are `strict` too, and name what the index stands for. See `describe_miss`.
  page,
  cache_length,
  query_end,
  group_end,
  sequence_end,
  expert_slot,
  dropout_share,
  ignore,  // outside 0..n-1, a gather gives zero and a scatter writes nothing. It comes last
};

enum class Reduction : std::uint8_t {
  sum,
  prod,
  max,  // max and min propagate NaN, and are `any` and `all` on bool
  min,
  argmax,  // the first extremum or NaN, as an int64 row-major position in the reduced axes
  argmin,
  // Only the planner's rewrites make these, to save a pass.
  sum_exp,             // sum(exp(x - max(x)))
  squared_deviations,  // sum(square(x - mean(x)))
};

enum class Update : std::uint8_t { set, add, max };  // only the planner makes `max`

/// What lies past the ends of an axis. The last four are `pad`'s modes; it calls `nearest` "edge".
enum class Edge : std::uint8_t { none, surround, wrap, reflect, symmetric, nearest };

/// Whether what lies there is taken from the array.
constexpr bool repeats_array(Edge edge) { return edge != Edge::none && edge != Edge::surround; }

/// What a collective does. Shares lie along the first axis, whose length is the number of ranks.
enum class Exchange : std::uint8_t { all_reduce, all_gather, reduce_scatter, all_to_all, shift };

struct AttentionRules;
struct Graph;
struct KernelInfo;
struct Node;
using NodePtr = std::shared_ptr<const Node>;
using Nodes = std::vector<NodePtr>;
namespace dist {
struct Ranks;
}

namespace kind {

/// The function's array argument of this index.
struct Input {
  int index = 0;
  bool operator==(const Input&) const = default;
};
/// The function's float argument of this index: float64 with no axes.
struct Scalar {
  int index = 0;
  bool operator==(const Scalar&) const = default;
};
/// One value at every position of any shape. A narrow float is not yet rounded.
struct Constant {
  Number value;
  Typing typing{};
  double digits = 0;                             // all of a plain float32's
  bool operator==(const Constant& other) const;  // by bits, so that -0.0 is not 0.0
};
/// Each element's row-major position, as int64.
struct Iota {
  bool operator==(const Iota&) const = default;
};
/// An int64 with no axes: the device's random state, which each run advances by one.
struct Draw {
  std::int64_t serial = 0;  // tells draws apart
  std::int64_t count = 1;   // merged draws: this one stands for so many
  bool operator==(const Draw&) const = default;
};
/// A scalar operation on operands of the node's own shape: broadcasts are explicit views.
struct Map {
  Op op{};
  std::optional<Typing> typing = {};  // of a `convert` or `alias`, in place of its operand's
  bool operator==(const Map& other) const { return op == other.op; }
};
/// Broadcast, permutation, slice, flip or diagonal: an entry for each of the operand's axes.
struct View {
  std::vector<AxisSource> axes;
  bool operator==(const View&) const = default;
};
/// The same elements in the same row-major order.
struct Reshape {
  bool operator==(const Reshape&) const = default;
};
/// Joins 2 to `max_operands` non-empty operands. `pad` and `roll` are made of it.
struct Concat {
  static constexpr int max_operands = 16;
  int axis = 0;
  bool operator==(const Concat&) const = default;
};
/// What `pad`'s and `roll`'s Concats come to: operand 0, moved along each axis by `before`, and
/// extended a little way past its ends. A `surround` is operand 1, which has the node's shape.
struct Pad {
  Strides before;
  std::vector<Edge> edges;
  bool operator==(const Pad&) const = default;
};
/// A view of operand 0 in which some axes are addressed by further operands: int32 or int64, of
/// the node's shape.
struct Gather {
  std::vector<AxisSource> axes;
  OutOfRange out_of_range{};
  bool operator==(const Gather&) const = default;
};
/// Operand 0 with the elements of operand 1 written where `axes` says. Index operands have the
/// shape of operand 1. Where several are set in one place, the last in row-major order wins.
struct Scatter {
  std::vector<AxisSource> axes;
  OutOfRange out_of_range{};
  Update update{};
  bool unique = false;       // no two elements go to one place
  bool masked = false;       // a last, bool operand says which elements are written
  std::int64_t serial = -1;  // if it has one, it takes a turn, as a Materialize does
  bool operator==(const Scatter&) const = default;
};
/// Reduces the axes that have length 1 in the node and more in its operand, of the same rank.
/// The type is the operand's, but for argmax and argmin.
struct Reduce {
  Reduction reduction{};
  bool operator==(const Reduce&) const = default;
};
/// [batch..., m, k] by [batch..., k, n], with equal batch axes and k > 0. A plain one has those two
/// operands, of its own float type, of 16 bits or more. math/products.hpp describes the others.
struct Matmul {
  /// What the operand `control` does.
  enum class Control : std::uint8_t {
    none,
    groups_rows,  // [m, k] by [groups, k, n] gives [m, n]: the ends of each group's rows
    groups_k,     // [m, k] by [k, n] gives [groups, m, n]: the ends of each group's part of k
  };
  enum class Method : std::uint8_t { fastest, native, tf32, emulated };

  Control control{};
  Method method{};
  int bits = 0;  // of mantissa that the product keeps, if `emulated`
  bool operator==(const Matmul&) const = default;
};
/// math/rules.hpp has the rules, and lists the operands.
struct Attention {
  std::shared_ptr<const AttentionRules> rules;
  bool operator==(const Attention&) const = default;
};
/// The gradients of an Attention node's operands, each a Result of that index. Its own operands are
/// that node's, and then those that gradient/attention.hpp lists.
struct AttentionGradient {
  std::shared_ptr<const AttentionRules> rules;
  std::vector<bool> wanted;  // for each of attention's operands
  bool operator==(const AttentionGradient&) const = default;
};

/// An operation that a family may have kernels for. `define` makes its Results from its operands in
/// array math. One that has axes is its own only result. See gradient/composite.hpp.
struct Composite {
  std::string_view name;
  Nodes (*define)(const Node&) = nullptr;
  std::shared_ptr<const void> settings = {};  // of a type that goes with the name
  bool operator==(const Composite&) const = default;
};

/// Values with a gradient rule of their own, each a Result. See gradient/custom.hpp.
struct Custom {
  int values = 0;
  int residuals = 0;
  int arguments = 0;
  std::int64_t serial = 0;  // those of its rule come after
  bool operator==(const Custom&) const = default;
};

/// Opaque. Applies `step` so many times. Its inputs are the operands, of which the first `states`
/// are replaced by its first outputs each time. Any further outputs are records: each result is a
/// stack of one's values, and the last state then counts the steps, and names their rows.
struct Loop {
  std::shared_ptr<const Graph> step;
  std::int64_t count = 1;
  int states = 0;
  bool reverse = false;      // that count goes down to zero, rather than up from it
  std::int64_t serial = -1;  // it takes a turn if its step has collectives
  /// The first state is a bool, and the loop ends as soon as that is false, which is after `count`
  /// steps at the latest. It visits the first rows, in either order. The records' others are zero.
  bool stops = false;
  bool operator==(const Loop&) const = default;

  /// The count of a loop that only its first state can stop.
  static constexpr std::int64_t unbounded = INT64_MAX;
  /// It needs no counter, and shares none of its work with the graph around it.
  bool is_checkpoint() const { return count == 1 && !stops; }
};

/// Opaque. The running sums or products along the last axis, in int32, int64, float32 or float64.
struct Scan {
  Reduction reduction{};
  bool operator==(const Scan&) const = default;
};

/// Opaque. The int32 positions of the first `kept` elements in a stable sort along the last axis.
/// NaN is larger than any number.
struct Argsort {
  bool descending = false;
  std::int64_t kept = 0;
  bool operator==(const Argsort&) const = default;
};

/// Opaque. Collectives take turns, so that every rank runs them in the same order.
struct Collective {
  std::shared_ptr<const dist::Ranks> ranks;
  int size = 1;  // of the group
  Exchange exchange{};
  int by = 0;             // ranks that a shift goes forward, in 1..size-1
  std::uint64_t tag = 0;  // tells it from all the trace's others, and is the same on every rank
  std::int64_t serial = 0;
  bool operator==(const Collective&) const = default;
};

/// One of its operand's several results. Attention of either kind is its own result 0.
struct Result {
  int index = 0;
  std::optional<Typing> typing = {};  // in place of its operand's
  bool operator==(const Result& other) const { return index == other.index; }
};

/// A copy in memory. A plan makes these in the order of their serials, each as early as it can, so
/// a composition that works in chunks holds one chunk at a time.
struct Materialize {
  std::int64_t serial = 0;
  bool operator==(const Materialize&) const = default;
};

/// An argument of a rule.
struct Parameter {
  int index = 0;
  bool operator==(const Parameter&) const = default;
};
/// What a loop's step is traced on. It has no value, and is gone once the step is enclosed.
struct StandIn {
  std::int64_t identity = 0;
  bool operator==(const StandIn&) const = default;
};
/// What a family's skeleton does; never traced. See graph/kernel.hpp.
struct Kernel {
  std::shared_ptr<const KernelInfo> info;
  bool operator==(const Kernel& other) const;
};

}  // namespace kind

using Kind =
    std::variant<kind::Input, kind::Scalar, kind::Constant, kind::Iota, kind::Draw, kind::Map,
                 kind::View, kind::Reshape, kind::Concat, kind::Pad, kind::Gather, kind::Scatter,
                 kind::Reduce, kind::Matmul, kind::Attention, kind::AttentionGradient, kind::Custom,
                 kind::Result, kind::Materialize, kind::Parameter, kind::Kernel, kind::Loop,
                 kind::Scan, kind::Argsort, kind::Collective, kind::StandIn, kind::Composite>;

struct Origin;
using OriginPtr = std::shared_ptr<const Origin>;

struct Node {
  Kind kind;
  DType dtype{};
  Shape shape;
  Nodes operands;
  /// `make_node` finds it. An integer or bool is not `fixed` if it comes from a float that is not.
  Typing typing{};
  mutable std::weak_ptr<const Node> wide = {};  // what `in_float64` made of it
  OriginPtr origin = {};                        // for reports alone; null if it is not known

  template <class K>
  const K* as() const {
    return std::get_if<K>(&kind);
  }
  template <class... K>
  bool is() const {
    return (std::holds_alternative<K>(kind) || ...);
  }
  std::int64_t size() const { return element_count(shape); }
};

/// Throws for a negative length, too many axes, or a size that overflows.
void check_shape(std::string_view operation, const Shape& shape);

inline bool is_map(const Node& node, Op op) {
  return node.is<kind::Map>() && node.as<kind::Map>()->op == op;
}

inline bool is_conversion(const Node& node) {
  return is_map(node, Op::convert) || is_map(node, Op::cast);
}

/// The operation that joins two partial results of a reduction, if there is one.
inline std::optional<Op> joining_op(Reduction reduction) {
  switch (reduction) {
    case Reduction::sum: return Op::add;
    case Reduction::prod: return Op::multiply;
    case Reduction::max: return Op::maximum;
    case Reduction::min: return Op::minimum;
    default: return std::nullopt;
  }
}

/// An opaque node fuses with nothing: its steps read whole arrays, and write whole arrays. It has
/// no value of its own, only Results.
inline bool is_opaque(const Node& node) {
  return node.is<kind::Loop, kind::Scan, kind::Argsort, kind::Collective>();
}
inline bool is_opaque_result(const Node& node) {
  return node.is<kind::Result>() && is_opaque(*node.operands[0]);
}
/// A loop's state that starts as a constant takes no room outside the loop.
inline bool reads_operand(const Node& opaque, const Node& operand) {
  return !opaque.is<kind::Loop>() || !operand.is<kind::Constant>();
}
/// The shape of so many arrays, one after another.
inline Shape stacked(Shape shape, std::int64_t count) {
  shape.insert(shape.begin(), count);
  return shape;
}
/// The shape and type of each of an opaque node's results.
std::vector<Spec> result_specs(const Node& opaque);
/// Makes an opaque node, and gives its results.
Nodes opaque_results(Kind kind, Nodes operands);

/// A node with no elements becomes a Constant, so nothing later meets an empty operation. Nodes
/// are freed without recursion, however deep the graph.
NodePtr make_node(Kind kind, DType dtype, Shape shape, Nodes operands = {});

/// The nodes that this thread makes in the scope get this origin. A null one leaves the outer
/// scope's in force.
class OriginScope {
 public:
  explicit OriginScope(OriginPtr origin);
  OriginScope(const OriginScope&) = delete;
  ~OriginScope();

 private:
  OriginPtr origin_;
  const OriginPtr* outer_;
};

/// What reports call the node: "add", "sum", "gather".
std::string_view name(const Node& node);
std::string_view name(Exchange exchange);
std::string_view name(Reduction reduction);

/// Result `index` of a node that has several.
inline NodePtr result_of(const NodePtr& node, int index, DType dtype, Shape shape) {
  return make_node(kind::Result{index}, dtype, std::move(shape), {node});
}

std::int64_t next_serial();
/// Negative for a node that takes no turn.
std::int64_t serial_of(const Node& node);
/// `node` takes a turn.
NodePtr with_serial(const Node& node, std::int64_t serial);
inline bool communicates(const NodePtr& node) {
  return node->is<kind::Collective, kind::Loop>() && serial_of(*node) >= 0;
}
/// The most chunks that a composition may work in, since each is traced and planned.
constexpr std::int64_t max_chunks = 4096;
/// `x` as the next Materialize.
NodePtr materialized(const NodePtr& x);
/// `x` with the next serial, if it is a Scatter. That gives it a turn, with no copy.
NodePtr in_next_turn(const NodePtr& x);

using NodeSet = std::unordered_set<const Node*>;

/// Every node that `roots` need, operands first, in depth-first order. The walk goes no further
/// than a node for which `is_end`.
Nodes topological_order(const Nodes& roots, const std::function<bool(const Node&)>& is_end = {});

namespace dist {
/// A group that a function talks to.
struct Partner {
  std::shared_ptr<const Ranks> ranks;
  std::uint64_t history = 0;  // a hash of all that was traced for it, the unused and empty included
};
}  // namespace dist

/// A traced function.
struct Graph {
  std::vector<Spec> inputs;
  int scalar_count = 0;
  Nodes outputs;
  std::vector<dist::Partner> partners;
};

}  // namespace warpfuse
