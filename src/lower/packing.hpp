// How a body's points are bundled into packs, so that memory moves 16 bytes at a time.
#pragma once

#include "lower/body.hpp"

namespace warpfuse {

struct Packing {
  int pack_size = 1;
  bool ragged = false;   // some packs lack elements
  bool shifted = false;  // packs start where the main access's vectors do, not where rows do
  DType index = int32;   // of coordinates and offsets
  bool pairs = false;    // stores of even and of odd elements go together, as one of twice the size

  /// Packs along the inner axis, and points along the others.
  Shape steps(const Body& body) const;
  /// Whether every pack of an access with adjacent elements is one aligned vector.
  bool aligns(const Body& body, const Access& access) const;
  /// What the address of each of its packs is a multiple of, unless they are shifted.
  int alignment(const Body& body, const Access& access) const;
  /// If every pack of an access is half of aligned vectors that end within its array, but for one
  /// element at most: how far past their start it begins.
  std::optional<int> every_other_shift(const Body& body, const Access& access) const;
  /// The store whose elements alternate with this one's, or none.
  ValueId partner(const Body& body, ValueId store) const;
  /// Whether an index is a multiple of `pack_size`, plus the element's number.
  bool counts_elements(const Body& body, const Affine& index) const;
  int bytes(const Access& access) const { return pack_size * itemsize(access.dtype); }
};

/// Roughly the instructions of arithmetic at each point: for one value, and for all.
int work_of(const Body& body, ValueId id);
int work_per_point(const Body& body);
/// As many elements as make a vector of the widest type that streams.
int vector_size(const Body& body);
DType index_type(const Body& body);
Packing choose_packing(const Body& body, int max_size = vector_bytes);

/// How many packs a thread should load before it computes any.
int choose_unroll(const Body& body, const Packing& packing, int bytes_in_flight);

}  // namespace warpfuse
