// What runs where a guard refuses an emulation: a multistage GEMM on the float64 tensor cores,
// by mma.sync. They are as fast as float32 arithmetic, so they serve that too. Unlike a library's
// kernel, this one can be skipped by a value on the GPU.
#pragma once

#include "tiles.cuh"

namespace wf {

/// 128 lines (rows of A or columns of B) by 16 values of k, on their way to shared memory.
template <class T, bool AlongK>
struct NativeTile {
  static constexpr int lines = 128, step_k = 16, threads = 256;
  /// With this padding, the elements that a warp reads together are in different banks.
  static constexpr int pitch = AlongK ? step_k + 4 : lines + 32 / sizeof(T);
  static constexpr int capacity = lines * (step_k + 4);
  /// A thread's elements lie so many lines, or values of k, apart.
  static constexpr int apart = threads / (AlongK ? step_k : lines);
  const int line = AlongK ? thread_index() / step_k : thread_index() % lines;
  const int k = AlongK ? thread_index() % step_k : thread_index() / lines;

  const T* next;
  long long stride;  // of the axis that is not contiguous
  int lines_left, k_left;

  WF_DEVICE NativeTile(const T* matrix, long long stride, int first_line, int line_count,
                       int k_count)
      : next(matrix + (AlongK ? (first_line + line) * stride + k : k * stride + first_line + line)),
        stride(stride),
        lines_left(line_count - first_line - line),
        k_left(k_count - k) {}

  static WF_DEVICE int place(int line, int k) {
    return AlongK ? line * pitch + k : k * pitch + line;
  }

  WF_DEVICE void fetch(T* tile) {
    const int room = AlongK ? (k_left > 0 ? lines_left : 0) : (lines_left > 0 ? k_left : 0);
    const T* from = next;
    WF_UNROLL for (int i = 0; i < (AlongK ? lines : step_k); i += apart) {
      copy_or_clear<sizeof(T)>(tile + place(line, k) + i * pitch, from, i < room);
      from += apart * stride;
    }
    next += AlongK ? step_k : step_k * stride;
    k_left -= step_k;
  }
};

template <class Body>
concept NativeMatmulBody = requires(const Body& body, typename Body::Element* element) {
  needs(body.a_along_k, body.b_along_k, body.shared_bytes, body.depth, body.gate, body.a, body.b,
        body.c, body.batch_strides, body.strides, body.m, body.n, body.k, body.matrix_tiles,
        body.order);
};

/// Eight warps each take 64 rows by 32 columns.
template <NativeMatmulBody Body>
WF_DEVICE void run_native_matmul(const Body& body) {
  using T = typename Body::Element;
  using A = NativeTile<T, Body::a_along_k>;
  using B = NativeTile<T, Body::b_along_k>;
  constexpr int depth = Body::depth;
  static_assert(depth >= 3 &&
                Body::shared_bytes == depth * (A::capacity + B::capacity) * sizeof(T));
  const int m = body.m, n = body.n, k = body.k;
  if (read(body.gate) == 0) return;
  const int matrix = body.matrix_tiles.quotient(block_index());
  const auto [down, across] = body.order.place(body.matrix_tiles.remainder(block_index()));
  const int top = down * A::lines, left = across * B::lines;
  A rows(body.a + matrix * body.batch_strides[0], body.strides[0], top, m, k);
  B columns(body.b + matrix * body.batch_strides[1], body.strides[1], left, n, k);
  const int first_row = warp_index() / 4 * 64, first_column = warp_index() % 4 * 32;
  const int line = row_of(0, 0), part = quad_lane();

  Accumulator<32, double> results[4] = {};
  const auto buffer = [](unsigned step) {
    return reinterpret_cast<T*>(shared_memory()) + step % depth * (A::capacity + B::capacity);
  };
  const auto fetch = [&](int step) {
    rows.fetch(buffer(step)), columns.fetch(buffer(step) + A::capacity), commit_copies();
  };
  WF_NO_UNROLL for (int step = 0; step < depth - 1; ++step) fetch(step);
  wait_for_copy_groups<depth - 2>(), sync_block();
  WF_NO_UNROLL for (int step = 0; step * A::step_k < k; ++step) {
    const T *of_a = buffer(step), *of_b = of_a + A::capacity;
    double y[4][4];  // for each eight columns, and each four values of k
    WF_UNROLL for (int j = 0; j < 4; ++j) {
      WF_UNROLL for (int e = 0; e < 4; ++e) y[j][e] =
          read(of_b + B::place(first_column + 8 * j + line, 4 * e + part));
    }
    WF_UNROLL for (int i = 0; i < 4; ++i) {
      double x[8];
      WF_UNROLL for (int e = 0; e < 8; ++e) x[e] =
          read(of_a + A::place(first_row + 16 * i + e % 2 * 8 + line, e / 2 * 4 + part));
      // The wait for the next step comes while the tensor cores have work, and so do its copies.
      if (i == 1) wait_for_copy_groups<depth - 3>(), sync_block();
      WF_UNROLL for (int j = 0; j < 4; ++j)
          mma_float64(results[i].template slice<8>(8 * j).values, x, y[j]);
      if (i == 1) fetch(step + depth - 1);
    }
  }
  wait_for_copies();

  WF_UNROLL for (int i = 0; i < 4; ++i) {
    WF_UNROLL for (const auto cell : results[i].cells()) {
      const int row = top + first_row + cell.row(i), column = cell.column(left + first_column);
      if (row < m && column < n)
        write<T>(body.c + matrix * body.batch_strides[2] + row * body.strides[2] + column,
                 results[i][cell]);
    }
  }
}

}  // namespace wf
