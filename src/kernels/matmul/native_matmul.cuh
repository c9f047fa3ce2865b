// What runs where a guard refuses an emulation: a plain product on the float64 tensor cores. They
// are as fast as float32 arithmetic, so they serve that too. Unlike a library's kernel, this one
// can be skipped by a value on the GPU.
#pragma once

#include "tiles.cuh"

namespace wf {

/// 128 lines (rows of A or columns of B) by 16 values of k, on their way to shared memory.
template <class T, bool AlongK>
struct NativeTile {
  static constexpr int lines = 128, depth = 16, threads = 256;
  static constexpr int capacity = lines * (depth + 4);

  const T* matrix;
  long long stride;  // of the axis that is not contiguous
  int line_count;    // from the tile's first
  T held[lines * depth / threads];

  /// With this padding, the 16 doubles that half a warp reads are in different banks.
  static WF_DEVICE int place(int line, int k) {
    return AlongK ? line * (depth + 4) + k : k * (lines + 4) + line;
  }
  static WF_DEVICE int line_of(int i) {
    return AlongK ? thread_index() / depth + i * (threads / depth) : thread_index() % lines;
  }
  static WF_DEVICE int k_of(int i) {
    return AlongK ? thread_index() % depth : thread_index() / lines + i * (threads / lines);
  }

  WF_DEVICE void load(int first_k, int k_count) {
    WF_UNROLL for (int i = 0; i < lines * depth / threads; ++i) {
      const int line = line_of(i), k = first_k + k_of(i);
      held[i] = line < line_count && k < k_count
                    ? read(matrix + (AlongK ? line * stride + k : k * stride + line))
                    : 0;
    }
  }
  WF_DEVICE void store(double* tile) const {
    WF_UNROLL for (int i = 0; i < lines * depth / threads; ++i)
        write<double>(tile + place(line_of(i), k_of(i)), held[i]);
  }
};

template <class T, bool AAlongK, bool BAlongK>
struct NativeProduct {
  using A = NativeTile<T, AAlongK>;
  using B = NativeTile<T, BAlongK>;

  const float* gate;
  const T* a;
  const T* b;
  T* c;
  long long batch_strides[3];
  long long strides[3];
  int m, n, k;
  Divider<int> matrix_tiles;
  BandOrder order;

  /// Eight warps each take 64 rows by 32 columns. A step's loads run during the step before.
  WF_DEVICE void run() const {
    if (read(gate) == 0) return;
    const int matrix = matrix_tiles.quotient(block_index());
    const auto [down, across] = order.place(matrix_tiles.remainder(block_index()));
    const int top = down * A::lines, left = across * B::lines;
    A rows{a + matrix * batch_strides[0] + top * (AAlongK ? strides[0] : 1), strides[0], m - top};
    B columns{b + matrix * batch_strides[1] + left * (BAlongK ? strides[1] : 1), strides[1],
              n - left};
    const int first_row = warp_index() / 4 * 64, first_column = warp_index() % 4 * 32;
    const int line = lane_index() / 4, part = lane_index() % 4;

    double sums[4][4][4] = {};
    rows.load(0, k), columns.load(0, k);
    WF_NO_UNROLL for (int first_k = 0; first_k < k; first_k += A::depth) {
      double* of_a =
          reinterpret_cast<double*>(shared_memory()) + first_k / A::depth % 2 * 2 * A::capacity;
      double* of_b = of_a + A::capacity;
      rows.store(of_a), columns.store(of_b);
      sync_block();
      rows.load(first_k + A::depth, k), columns.load(first_k + A::depth, k);
      if (top + first_row >= m || left + first_column >= n) continue;
      WF_UNROLL for (int at = 0; at < A::depth; at += 4) {
        double x[8], y[4];
        WF_UNROLL for (int i = 0; i < 8; ++i) x[i] =
            read(of_a + A::place(first_row + 8 * i + line, at + part));
        WF_UNROLL for (int j = 0; j < 4; ++j) y[j] =
            read(of_b + B::place(first_column + 8 * j + line, at + part));
        WF_UNROLL for (int i = 0; i < 16; ++i)
            multiply_doubles(sums[i / 4][i % 4], x[i / 4 * 2], x[i / 4 * 2 + 1], y[i % 4]);
      }
    }

    WF_UNROLL for (int i = 0; i < 64; ++i) {
      const int row = top + first_row + i / 16 * 16 + i % 4 / 2 * 8 + line;
      const int column = left + first_column + i / 4 % 4 * 8 + 2 * part + i % 2;
      if (row < m && column < n)
        write<T>(c + matrix * batch_strides[2] + row * strides[2] + column,
                 sums[i / 16][i / 4 % 4][i % 4]);
    }
  }
};

}  // namespace wf
