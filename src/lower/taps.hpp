// Finds the reads of a body that a stencil's windows can serve.
#pragma once

#include "lower/builder.hpp"
#include "step/layout.hpp"

namespace warpfuse {

/// An array's element at some coordinates. Where those may lie outside, `pad` says what is there.
struct NearRead {
  Buffer buffer;
  const Shape& shape;
  const std::vector<Affine>& coordinates;
  const Node* pad = nullptr;
  const Node* row = nullptr;  // see Window
};

/// A row that a Gather picks by one number, as a loop's step does.
struct PickedRow {
  Buffer first;  // where row 0 lies
  NodePtr number;
  std::int64_t count = 0, stride = 0;

  /// `source` is that of its first operand.
  static std::optional<PickedRow> of(const Node& gather, const Buffer& source);
};

/// A Tap, if the element lies at one small distance from each point. It takes one of the body's
/// windows, or if `may_open`, a new one.
std::optional<ValueId> tap_for(const NearRead& read, Builder& builder, bool may_open);

/// Whether these coordinates lie in `shape`, if that is the body's interior or can become it.
std::optional<ValueId> interior_test(const Shape& shape, const std::vector<Affine>& coordinates,
                                     Builder& builder);

/// The windows that the body taps at several places, and that are of the first such one's type.
std::vector<Window> reused_windows(const Body& body);

}  // namespace warpfuse
