// What runs where a guard refuses an emulation: a double-buffered GEMM on the float64 tensor cores,
// by mma.sync. They are as fast as float32 arithmetic, so they serve that too. Unlike a library's
// kernel, this one can be skipped by a value on the GPU.
#pragma once

#include "tiles.cuh"

namespace wf {

/// 128 lines (rows of A or columns of B) by 16 values of k, on their way to shared memory.
template <class T, bool AlongK>
struct NativeTile {
  static constexpr int lines = 128, step_k = 16, threads = 256;
  static constexpr int capacity = lines * (step_k + 4);

  static constexpr int count = lines * step_k / threads;
  /// A thread's elements lie so many lines, or values of k, apart.
  static constexpr int apart = threads / (AlongK ? step_k : lines);
  const int line = AlongK ? thread_index() / step_k : thread_index() % lines;
  const int k = AlongK ? thread_index() % step_k : thread_index() / lines;

  const T* next;
  long long stride;  // of the axis that is not contiguous
  int lines_left, k_left;
  T held[count];

  WF_DEVICE NativeTile(const T* matrix, long long stride, int first_line, int line_count,
                       int k_count)
      : next(matrix + (AlongK ? (first_line + line) * stride + k : k * stride + first_line + line)),
        stride(stride),
        lines_left(line_count - first_line - line),
        k_left(k_count - k) {}

  /// With this padding, the 16 doubles that half a warp reads are in different banks.
  static WF_DEVICE int place(int line, int k) {
    return AlongK ? line * (step_k + 4) + k : k * (lines + 4) + line;
  }

  WF_DEVICE void load() {
    const int room = AlongK ? (k_left > 0 ? lines_left : 0) : (lines_left > 0 ? k_left : 0);
    const T* from = next;
    WF_UNROLL for (int i = 0; i < count; ++i, from += apart * stride) held[i] =
        i * apart < room ? read(from) : 0;
    next += AlongK ? step_k : step_k * stride;
    k_left -= step_k;
  }
  WF_DEVICE void store(double* tile) const {
    WF_UNROLL for (int i = 0; i < count; ++i) {
      write<double>(tile + place(line, k) + i * (AlongK ? place(apart, 0) : place(0, apart)),
                    held[i]);
    }
  }
};

template <class Body>
concept NativeMatmulBody = requires(const Body& body, typename Body::Element* element) {
  needs(body.a_along_k, body.b_along_k, body.shared_bytes, body.gate, body.a, body.b, body.c,
        body.batch_strides, body.strides, body.m, body.n, body.k, body.matrix_tiles, body.order);
};

/// Eight warps each take 64 rows by 32 columns. A step's loads run during the step before.
template <NativeMatmulBody Body>
WF_DEVICE void run_native_matmul(const Body& body) {
  using T = typename Body::Element;
  using A = NativeTile<T, Body::a_along_k>;
  using B = NativeTile<T, Body::b_along_k>;
  static_assert(Body::shared_bytes == 2 * (A::capacity + B::capacity) * sizeof(double));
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
  const bool has_work = top + first_row < m && left + first_column < n;
  const auto buffer = [](int step) {
    return reinterpret_cast<double*>(shared_memory()) + step % 2 * 2 * A::capacity;
  };
  rows.load(), columns.load();
  rows.store(buffer(0)), columns.store(buffer(0) + A::capacity);
  WF_NO_UNROLL for (int step = 0; step * A::step_k < k; ++step) {
    const double *of_a = buffer(step), *of_b = of_a + A::capacity;
    sync_block();
    WF_UNROLL for (int at = 0; at < A::step_k; at += 4) {
      // Half of the warps go first, so that each scheduler always has one that multiplies.
      if (at == (first_row == 0 ? 0 : 4)) rows.load(), columns.load();
      if (at == 12) rows.store(buffer(step + 1)), columns.store(buffer(step + 1) + A::capacity);
      if (!has_work) continue;
      double x[8], y[4];  // for each eight rows, and each eight columns
      WF_UNROLL for (int i = 0; i < 8; ++i) x[i] =
          read(of_a + A::place(first_row + 8 * i + line, at + part));
      WF_UNROLL for (int j = 0; j < 4; ++j) y[j] =
          read(of_b + B::place(first_column + 8 * j + line, at + part));
      WF_UNROLL for (int i = 0; i < 4; ++i) {
        WF_UNROLL for (int j = 0; j < 4; ++j) {
          mma_float64(results[i].template slice<8>(8 * j).values, x[2 * i], x[2 * i + 1], y[j]);
        }
      }
    }
  }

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
