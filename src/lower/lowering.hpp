// Finds the value of a node's element, with views and reshapes as index arithmetic. What comes from
// memory or from the skeleton is for each kind of body to say.
#pragma once

#include <map>
#include <set>

#include "lower/lower.hpp"
#include "lower/place.hpp"

namespace warpfuse {

class Lowering {
 public:
  Lowering(const Lowering&) = delete;
  virtual ~Lowering() = default;

  /// If set, the body is unfinished.
  const std::optional<AxisSplit>& split() const { return split_; }
  Body& body() { return builder_.body(); }

 protected:
  /// If the axes are fixed, a reshape divides where it would have split one.
  Lowering(const Surroundings& around, std::vector<Body::Axis> axes, bool axes_are_fixed)
      : around_(around), axes_are_fixed_(axes_are_fixed), builder_(std::move(axes)) {}

  /// Where a node is wanted, and the condition under which that place exists.
  struct At {
    const Place* place = nullptr;
    ValueId guard = no_value;
    auto operator<=>(const At&) const = default;
  };

  /// None for a node that `compute` makes from its operands.
  virtual std::optional<ValueId> supplied(const Node& node, At at) = 0;
  ValueId evaluate(const Node& node, At at);

  const Place* intern(Place place);
  std::vector<Affine> coordinates(const Shape& shape, const Place* place);
  ValueId flat_position(std::int64_t size, const Place* place);
  /// The buffer has `size` elements.
  Access element_of(const Buffer& buffer, std::int64_t size, At at);
  /// Whether `index` is less than `edge`, or else whether it is not.
  ValueId is_before(Affine index, std::int64_t edge, bool before = true);
  /// The coordinates in a Pad's operand, which may lie past its ends.
  std::vector<Affine> unpadded(const Node& pad, At at);
  /// A Pad's element. `interior` says whether it lies in the operand, if that is known already.
  ValueId padded(const Node& node, At at, std::optional<ValueId> interior);
  /// From a place in `shape` to the place in operand 0 that `axes` names.
  At follow(const Node& node, const std::vector<AxisSource>& axes, OutOfRange out_of_range,
            const Shape& shape, At at);
  /// An index from data as a coordinate. Narrows `guard` to where it is in range.
  Affine checked(ValueId given, value::CheckedIndex check, ValueId live, ValueId& guard);

  const Surroundings& around_;
  const bool axes_are_fixed_;
  Builder builder_;

 private:
  ValueId compute(const Node&, const kind::Scalar&, At);
  ValueId compute(const Node&, const kind::Constant&, At);
  ValueId compute(const Node&, const kind::Iota&, At);
  ValueId compute(const Node&, const kind::Draw&, At);
  ValueId compute(const Node&, const kind::Map&, At);
  ValueId compute(const Node&, const kind::Materialize&, At);
  ValueId compute(const Node&, const kind::Reshape&, At);
  ValueId compute(const Node&, const kind::View&, At);
  ValueId compute(const Node&, const kind::Gather&, At);
  ValueId compute(const Node&, const kind::Concat&, At);
  ValueId compute(const Node&, const kind::Pad&, At);
  ValueId number(const Node& node, const kind::Constant& constant, const void* origin);

  std::optional<AxisSplit> split_;
  std::set<Place> places_;
  std::map<std::pair<const Node*, At>, ValueId> values_;
};

}  // namespace warpfuse
