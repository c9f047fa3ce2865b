// Where arrays lie in memory, whatever shape they are given.
#pragma once

#include <optional>
#include <vector>

#include "step/step.hpp"

namespace warpfuse {

/// Maps row-major positions to elements of memory. Axes that continue one another are merged into
/// one run, so a reshape changes nothing, and a contiguous array is a single run.
struct Layout {
  std::int64_t offset = 0;
  Shape lengths;
  Strides strides;

  static Layout of(const Shape& shape, const Strides& strides, std::int64_t offset = 0);
  static Layout row_major(const Shape& shape) { return of(shape, row_major_strides(shape)); }

  /// The elements up to and including the last, if no stride is negative.
  std::int64_t span() const;
  /// A stride for each axis of `shape`, if there are such strides. It is 0 where the length is 1.
  std::optional<Strides> strides_for(const Shape& shape) const;

  bool operator==(const Layout&) const = default;
};

/// Whether the node is a view that only reorders axes.
bool is_permutation(const Node& node);
/// The node under any views and reshapes.
const Node* view_source(const Node* node);

/// A node's value in memory.
struct Buffer {
  Address address;
  DType dtype{};  // the node's, or float32 for a narrow statistic
  int alignment = vector_bytes;
  Layout layout;
  std::optional<RecordRow> row =
      {};  // only a body's store writes such an array, and nothing reads it

  /// Where its first element lies.
  Address start() const { return {address.slot, address.offset + layout.offset * itemsize(dtype)}; }
};

/// What a skeleton or a library can address. An operand that lies otherwise is copied.
struct Reader {
  bool (*can_read)(const Buffer&, const Shape&) = nullptr;
  /// Whether it is better copied as its transpose. Its buffer is null if it is not strided.
  bool (*copies_transposed)(const Node& operand, const Buffer*) = nullptr;
  Layout (*copy_layout)(const Shape&, DType) = nullptr;  // null for row-major
};

/// The buffer of `node`, given that of its `view_source`, if it is strided at all.
std::optional<Buffer> view_buffer(const Node* node, Buffer source);

}  // namespace warpfuse
