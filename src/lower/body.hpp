// A Body is what one kernel computes at each point of its space: a graph of scalars, in which
// views and reshapes have become index arithmetic. It knows nothing of threads.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "step/step.hpp"

namespace warpfuse {

/// A place in `Body::values`.
using ValueId = int;
constexpr ValueId no_value = -1;

/// Bit i stands for axis i of the body.
using AxisSet = std::uint64_t;

/// An integer that is linear in the point's coordinates and in some other values.
struct Affine {
  struct Term {
    ValueId value = no_value;
    std::int64_t stride = 0;
    auto operator<=>(const Term&) const = default;
  };
  std::int64_t offset = 0;
  Strides strides;  // one for each axis of the body
  std::vector<Term> terms;

  void add(const Affine& other, std::int64_t scale);
  auto operator<=>(const Affine&) const = default;
};

/// One element of an array in global memory.
struct Access {
  Address array;
  DType dtype{};
  int alignment = vector_bytes;  // of `array`
  std::int64_t size = 0;         // of `array`, in elements
  Affine index;
  ValueId guard = no_value;  // where this is false, a load gives zero and a store does nothing
  std::int64_t last = 0;     // the highest index of an element of `array`

  bool misaligned() const { return alignment < itemsize(dtype); }
  auto operator<=>(const Access&) const = default;
};

/// An array that a stencil reads at several places near each point, and so holds on chip. It has an
/// axis for each of the body's.
struct Window {
  Address array;
  Address start;
  DType dtype{};
  Shape lengths;
  Strides strides;
  int alignment = 1;  // of every row's start, up to a vector's
  std::vector<Edge> edges;
  const Node* fill = nullptr;  // the one value of a `surround`
  ValueId fill_value = no_value;
  /// If set, it is the row that this Gather picks by a number, and lies so much further on.
  const Node* row = nullptr;
  Affine::Term row_offset;
};

namespace value {

/// A literal if it has no `origin`, and otherwise a kernel argument. Two arguments are never merged
/// for being equal, or the source would change with their values.
struct Constant {
  std::int64_t bits = 0;  // an integer, or the bits of a double
  const void* origin = nullptr;
  auto operator<=>(const Constant&) const = default;
};
/// A float argument of the call.
struct Scalar {
  int slot = 0;
  auto operator<=>(const Scalar&) const = default;
};
struct Position {
  Affine index;
  auto operator<=>(const Position&) const = default;
};
struct Apply {
  Op op{};
  bool fast = false;
  bool decay = false;  // an `exp` is `fast_decay` in steps.cuh, and a `multiply` `decay_rate`
  auto operator<=>(const Apply&) const = default;
};
/// To the nearest value of a narrow float type.
struct Round {
  DType to{};
  auto operator<=>(const Round&) const = default;
};
/// The floor quotient or remainder by a positive constant.
struct Divide {
  std::int64_t divisor = 1;
  bool remainder = false;
  auto operator<=>(const Divide&) const = default;
};
/// Operand 0 as a place in 0..length-1, or else -1. Where a second operand is false, a miss is not
/// reported.
struct CheckedIndex {
  std::int64_t length = 0;
  OutOfRange out_of_range{};
  auto operator<=>(const CheckedIndex&) const = default;
};
struct Load {
  Access access;
  bool or_nan = false;  // where its guard is false, it gives NaN rather than zero
  auto operator<=>(const Load&) const = default;
};
/// The point's element of the group's first or second matrix product.
struct Accumulator {
  int number = 0;
  auto operator<=>(const Accumulator&) const = default;
};
/// The element of a window that lies so far from the point.
struct Tap {
  int window = 0;
  Strides offsets;
  auto operator<=>(const Tap&) const = default;
};
/// Whether the point lies in a stencil's `interior`.
struct Interior {
  auto operator<=>(const Interior&) const = default;
};
/// The device's random state, which it advances by `count`.
struct Draw {
  std::int64_t count = 1;
  auto operator<=>(const Draw&) const = default;
};
/// Operand 0 over the body's reduced axes. Argmax and argmin also take the position in the row.
struct Reduced {
  Reduction reduction{};
  bool fast = false;
  ValueId peak_of = no_value;  // for a maximum: a sum of exponentials that tracks it anyway
  auto operator<=>(const Reduced&) const = default;
};
/// An element of a loop's state, which a thread holds from step to step. Operand 0 is its value
/// before the first. A store of it that does not move with the steps takes its value after the
/// last.
struct State {
  int number = 0;
  Affine index;  // its row-major position
  auto operator<=>(const State&) const = default;
};
/// The State that is operand 0 has the value of operand 1 in the next step.
struct Advance {
  auto operator<=>(const Advance&) const = default;
};
/// Writes operand 0: atomically, unless `update` is `set`.
struct Store {
  Access access;
  Update update = Update::set;
  auto operator<=>(const Store&) const = default;
};

}  // namespace value

struct Value {
  using Kind = std::variant<value::Constant, value::Scalar, value::Position, value::Apply,
                            value::Round, value::Divide, value::CheckedIndex, value::Load,
                            value::Accumulator, value::Tap, value::Interior, value::Draw,
                            value::Reduced, value::State, value::Advance, value::Store>;
  Kind kind;
  DType dtype{};                  // a compute type; int32 for an int64 that is known to fit
  std::vector<ValueId> operands;  // those of its index and its guard come last
  Interval range;                 // of an integer
  AxisSet axes = 0;               // those that it depends on
  int pass = 0;                   // how many passes over the row must end before it is known

  template <class K>
  const K* as() const {
    return std::get_if<K>(&kind);
  }
  template <class... K>
  bool is() const {
    return (std::holds_alternative<K>(kind) || ...);
  }
  /// Null unless it is a load or a store.
  const Access* access() const;
  /// That of a position, a state or an access, or null.
  const Affine* index() const;
  Affine* index();
};

struct Body {
  /// In an epilogue, the side of the product that an axis is a factor of.
  enum class Side : std::uint8_t { batch, rows, columns };
  struct Axis {
    std::int64_t length = 1;
    bool reduced = false;
    Side side = Side::batch;
  };
  std::vector<Axis> axes;
  std::vector<Value> values;     // operands first
  std::vector<ValueId> results;  // of spliced math, which stores nothing
  /// Stores that are summed down the columns, into one row of their array for each team.
  std::vector<ValueId> column_sums;
  std::vector<Window> windows;
  /// Of a stencil with fixed edges: the first and last coordinate that changes, along each axis.
  std::vector<std::pair<std::int64_t, std::int64_t>> interior;

  // `arrange` sets the rest, and the values' `axes` and `pass`.
  int kept_rank = 0;        // the axes before this are kept, and the others reduced
  ValueId main = no_value;  // the access that moves the most bytes
  int inner = 0;            // the axis along which it is densest
  int passes = 1;           // passes over a row

  int rank() const { return static_cast<int>(axes.size()); }
  AxisSet all_axes() const { return (AxisSet{1} << rank()) - 1; }
  AxisSet reduced_axes() const { return all_axes() >> kept_rank << kept_rank; }
  std::int64_t points(AxisSet set) const;

  /// Whether it changes along the inner axis, and so from element to element.
  bool varies(ValueId id) const { return (values[id].axes >> inner & 1) != 0; }
  /// Whether it is the same all along a row of a reduction.
  bool per_row(ValueId id) const {
    return kept_rank < rank() && (values[id].axes & reduced_axes()) == 0;
  }
  /// Whether it is an access with a place of its own for every point.
  bool streams(ValueId id) const {
    return values[id].access() != nullptr && values[id].axes == all_axes();
  }
  /// Whether it is an access whose elements lie at equal distances, so that they can move together.
  bool moves_packs(ValueId id) const;

  /// The values for which `test(id)` holds.
  template <class Test>
  std::vector<ValueId> select(Test test) const {
    std::vector<ValueId> found;
    for (ValueId id = 0; id < static_cast<ValueId>(values.size()); ++id) {
      if (test(id)) found.push_back(id);
    }
    return found;
  }
  template <class... K>
  std::vector<ValueId> all() const {
    return select([&](ValueId id) { return values[id].is<K...>(); });
  }

  /// `targets` and all that they need, in order. The walk ends at a value for which `known(id)`.
  template <class Known>
  std::vector<ValueId> needed_for(const std::vector<ValueId>& targets, Known known) const {
    std::vector<bool> needed(values.size());
    for (const ValueId id : targets) needed[id] = true;
    for (auto id = static_cast<ValueId>(values.size()) - 1; id >= 0; --id) {
      if (!needed[id] || known(id)) continue;
      for (const ValueId operand : values[id].operands) needed[operand] = true;
    }
    return select([&](ValueId id) { return needed[id]; });
  }

  /// The reductions, states and stores that a pass over the row feeds. Stores all wait for the last
  /// pass, so that a row can be rewritten in place.
  std::vector<ValueId> results_of(int pass) const;
  /// What those take as operands.
  std::vector<ValueId> operands_of(const std::vector<ValueId>& ids) const;

  /// Global memory traffic, counting no array more than once in each direction.
  std::int64_t bytes() const;
  std::int64_t flops() const;
};

/// A step with the bytes, FLOPs and demands of an arranged body, and as yet no call.
Step step_of(const Body& body, std::string family);
/// Adds to the step's reads and writes.
void note_accesses(const Body& body, Step& step);

/// Drops what no store needs, orders the axes as the main access lies in memory, merges those that
/// every index walks as one, and tags each value.
void arrange(Body& body);
/// The same for spliced math, such as attention's rules. Its axes stay as they are.
void arrange_rules(Body& body);
/// The same for a stencil, whose axes stay as they are.
void arrange_stencil(Body& body);
/// The same for a loop, whose one reduced axis is its steps. Packs never lie along that.
void arrange_recurrence(Body& body);
/// The same for the epilogue of a product, whose axes stay as they are, but that rows and columns
/// may change sides. Unless `swap` says, they do if that puts the main access along the columns.
/// Returns whether they did.
/// In one `of_images`, neighbouring axes of one side become one where they can, and a reduction's
/// packs may lie down the columns too.
bool arrange_epilogue(Body& body, std::optional<bool> swap, bool of_images);

}  // namespace warpfuse
