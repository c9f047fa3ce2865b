// The matrix instruction of every GPU from Ampere on. One warp multiplies 16 rows, from operands
// that ldmatrix has brought to its registers, and the sums are there at once.
#pragma once

#include "tiles.cuh"

namespace wf {

/// A *fragment* is 16 lines of an operand by 32 bytes of k, spread over a warp's registers.
template <class T, int Count>
struct Fragments {
  using Element = T;
  unsigned values[Count][4];
};

/// It has the calls of `Wgmma`, so a skeleton is written once for both.
struct MmaSync {
  /// Where a warp's A starts among its warpgroup's 64 rows.
  static WF_DEVICE int first_row(unsigned warp) { return warp % 4 * 16; }

  static WF_DEVICE void fence(auto&...) {}
  static WF_DEVICE void commit() {}
  template <int Pending = 0>
  static WF_DEVICE void wait(auto&...) {}

  /// The fragment whose lines start at `first`. ldmatrix reads it as four squares, and each lane
  /// names one row of one square. A's go down the lines first, and B's along k first.
  template <bool IsA, class Operand>
  static WF_DEVICE void load(unsigned (&fragment)[4], const Operand& from, int first, int step) {
    constexpr bool down_first = IsA != Operand::transposed;
    const unsigned lane = lane_index(), square = lane / 8;
    const unsigned down = down_first ? square % 2 : square / 2;
    const unsigned across = down_first ? square / 2 : square % 2;
    load_matrices<Operand::transposed>(
        fragment, from.place(first, step, swizzled(lane % 8 + 8 * down, 16 * across)));
  }

  /// A warp's 16 lines, as a left operand.
  template <class Operand>
  static WF_DEVICE auto load_rows(const Operand& from, unsigned warp) {
    RegisterOperand<typename Operand::Element, Operand::k> rows;
    WF_UNROLL for (int step = 0; step < Operand::k / 16; ++step)
        load<true>(rows.values[step], from.template slice<16>(16 * warp), 0, step);
    return rows;
  }

  /// Adds `a b^T`, for squares that are both in registers.
  template <class T>
  static WF_DEVICE void add_by_rows(Accumulator<16>& sums, const RegisterOperand<T, 16>& a,
                                    const RegisterOperand<T, 16>& b) {
    const auto& squares = b.at(0);
    mma_sync<Format<T>::mma_type, Format<T>::mma_type>(
        sums.values, a.at(0), {squares[0], squares[2], squares[1], squares[3]});
  }

  /// One fragment for each slab. Slabs lie 64 rows apart, as a warpgroup's do.
  template <class T, int Slabs, class Tile, bool Transposed, int Lines>
  static WF_DEVICE void load_a(Fragments<T, Slabs>& to, SharedOperand<Tile, Transposed, Lines> from,
                               int step) {
    WF_UNROLL for (int i = 0; i < Slabs; ++i) load<true>(to.values[i], from, 64 * i, step);
  }
  template <class T, int Slabs, int K>
  static WF_DEVICE void load_a(Fragments<T, Slabs>& to, const RegisterOperand<T, K>* slabs,
                               int step) {
    WF_UNROLL for (int i = 0; i < Slabs; ++i) {
      WF_UNROLL for (int j = 0; j < 4; ++j) to.values[i][j] = slabs[i].at(step)[j];
    }
  }
  template <class T, int K>
  static WF_DEVICE void load_a(Fragments<T, 1>& to, const RegisterOperand<T, K>& from, int step) {
    load_a(to, &from, step);
  }

  /// Adds `a b` to the 16 columns from `first` on, in each slab.
  template <class B, int Columns, class Sum, class A, int Slabs>
  static WF_DEVICE void add(Accumulator<Columns, Sum>* slabs, int first,
                            const Fragments<A, Slabs>& a, const unsigned (&b)[4]) {
    WF_UNROLL for (int i = 0; i < Slabs; ++i) {
      mma_sync<Format<A>::mma_type, Format<B>::mma_type>(slabs[i].template slice<16>(first).values,
                                                         a.values[i], b);
    }
  }

  /// `result` is one slab, or an array of them. Those share each fragment of B, which halves what
  /// two of them read from shared memory.
  template <int Columns, class Sum, int Slabs, class A, class B>
  static WF_DEVICE void multiply_step(Accumulator<Columns, Sum> (&result)[Slabs], const A& a,
                                      const B& b, int step, bool accumulate) {
    static_assert(B::lines == Columns, "the shapes differ");
    Fragments<ElementOf<A>, Slabs> left;
    load_a(left, a, step);
    if (!accumulate && step == 0) {
      WF_UNROLL for (auto& slab : result) slab = {};
    }
    WF_UNROLL for (int first = 0; first < Columns; first += 16) {
      unsigned right[4];
      load<false>(right, b, first, step);
      add<typename B::Element>(result, first, left, right);
    }
  }
  template <int Columns, class Sum>
  static WF_DEVICE void multiply_step(Accumulator<Columns, Sum>& result, const auto& a,
                                      const auto& b, int step, bool accumulate) {
    multiply_step(reinterpret_cast<Accumulator<Columns, Sum>(&)[1]>(result), a, b, step,
                  accumulate);
  }
};

/// The matrix instruction that a kernel was planned for.
template <class Body>
using MmaOf = Mma<Select<Body::warp_specialized, Wgmma, MmaSync>>;

}  // namespace wf
