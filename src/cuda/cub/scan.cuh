// Scans along rows. One long row goes to CUB's device scan, which reads it once, but whose sums
// depend on how the blocks are timed. All else is scanned by warps, in a fixed order.
#pragma once

#include <cub/device/device_scan.cuh>
#include <cub/warp/warp_scan.cuh>

#include "cuda/cub/launch.cuh"

namespace warpfuse::cuda {

/// Unsigned integers wrap, and give the same bits as signed ones.
template <class Work>
cudaError_t with_element_type(const RowScan& job, Work work) {
  if (job.is_float) return job.bytes == 8 ? work(0.0) : work(0.0F);
  return job.bytes == 8 ? work(std::uint64_t{0}) : work(std::uint32_t{0});
}

/// Memory sets the pace, so choosing at run time costs little, and halves the kernels to build.
template <class T>
struct Combine {
  bool multiplies;

  __device__ T operator()(T a, T b) const { return multiplies ? a * b : a + b; }
  __device__ T identity() const { return multiplies ? T(1) : -T(0); }  // 0.0 + -0.0 is 0.0
};

/// Rows that are cut into parts. Each of the last three arrays may be null.
template <class T>
struct Parts {
  Rows rows;
  std::int64_t length;
  std::int64_t per_row;
  const T* in;
  T* out;
  T* totals;         // written: of each part by itself
  const T* carries;  // read: of each part with all those before it
};

/// A team of `Lanes` threads walks along each part.
template <class T, int Lanes>
__global__ void __launch_bounds__(block_threads) scan_parts(Parts<T> parts, Combine<T> combine) {
  constexpr int loads = 8;  // in flight for each thread
  using WarpScan = cub::WarpScan<T, Lanes>;
  __shared__ typename WarpScan::TempStorage storage[block_threads / Lanes];

  const std::int64_t team = thread_number() / Lanes;
  const std::int64_t row = team / parts.per_row, part = team % parts.per_row;
  if (row >= parts.rows.count) return;
  const int lane = threadIdx.x % Lanes;
  const std::int64_t begin = row * parts.rows.length + part * parts.length;
  const std::int64_t end = min(begin + parts.length, (row + 1) * parts.rows.length);

  T carry = parts.carries != nullptr && part > 0 ? parts.carries[team - 1] : combine.identity();
  for (std::int64_t first = begin; first < end; first += loads * Lanes) {
    const int count = min(end - first, std::int64_t{loads * Lanes});
    T values[loads];
#pragma unroll
    for (int i = 0; i < loads; ++i) {
      const int at = i * Lanes + lane;
      values[i] = at < count ? parts.in[first + at] : combine.identity();
    }
#pragma unroll
    for (int i = 0; i < loads; ++i) {
      if (i * Lanes >= count) break;
      const int at = i * Lanes + lane;
      T so_far, total;
      WarpScan(storage[threadIdx.x / Lanes]).InclusiveScan(values[i], so_far, combine, total);
      if (parts.out != nullptr && at < count) parts.out[first + at] = combine(carry, so_far);
      carry = combine(carry, total);
    }
  }
  if (parts.totals != nullptr && lane == 0) parts.totals[team] = carry;
}

constexpr std::int64_t scan_part_length = 1024;

inline Rows totals_of(Rows rows) {
  return {rows.count, (rows.length + scan_part_length - 1) / scan_part_length};
}

/// `in` may be `out`. Long rows are read twice: for their parts' totals, which are scanned in the
/// same way, and then for the result.
template <class T>
cudaError_t scan_by_warps(Rows rows, const T* in, T* out, Combine<T> combine, std::byte* scratch,
                          cudaStream_t stream) {
  if (warps_scan_whole(rows)) {
    const Parts<T> whole{rows, rows.length, 1, in, out};
    return rows.length <= 32 ? launch(scan_parts<T, 4>, rows.count * 4, stream, whole, combine)
                             : launch(scan_parts<T, 32>, rows.count * 32, stream, whole, combine);
  }
  const Rows upper = totals_of(rows);
  const std::int64_t teams = upper.count * upper.length;
  T* totals = reinterpret_cast<T*>(scratch);
  const Parts<T> first{rows, scan_part_length, upper.length, in, nullptr, totals, nullptr};
  const Parts<T> second{rows, scan_part_length, upper.length, in, out, nullptr, totals};
  WARPFUSE_TRY(launch(scan_parts<T, 32>, teams * 32, stream, first, combine));
  WARPFUSE_TRY(scan_by_warps(upper, totals, totals, combine, scratch + room_for<T>(teams), stream));
  return launch(scan_parts<T, 32>, teams * 32, stream, second, combine);
}

inline bool suits_device_scan(const RowScan& job) {
  return job.rows.count == 1 && !warps_scan_whole(job.rows) && job.rows.length <= INT32_MAX &&
         !job.multiplies && !(job.is_float && job.deterministic);
}

/// With no scratch, it only says how much it needs.
template <class T>
cudaError_t device_scan(const RowScan& job, RowArrays& arrays, cudaStream_t stream) {
  return cub::DeviceScan::InclusiveSum(
      arrays.scratch, arrays.scratch_bytes, static_cast<const T*>(arrays.in),
      static_cast<T*>(arrays.out), static_cast<int>(job.rows.length), stream);
}

template <class T>
cudaError_t scan_scratch(const RowScan& job, std::size_t& bytes) {
  RowArrays none;
  if (suits_device_scan(job)) {
    WARPFUSE_TRY(device_scan<T>(job, none, nullptr));
  } else {
    for (Rows rows = job.rows; !warps_scan_whole(rows); rows = totals_of(rows)) {
      none.scratch_bytes += room_for<T>(rows.count * totals_of(rows).length);
    }
  }
  bytes = none.scratch_bytes;
  return cudaSuccess;
}

template <class T>
cudaError_t scan(const RowScan& job, RowArrays arrays, cudaStream_t stream) {
  if (suits_device_scan(job)) return device_scan<T>(job, arrays, stream);
  return scan_by_warps(job.rows, static_cast<const T*>(arrays.in), static_cast<T*>(arrays.out),
                       Combine<T>{job.multiplies}, arrays.scratch, stream);
}

}  // namespace warpfuse::cuda
