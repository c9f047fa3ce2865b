// Stable sorts along rows, by part of a warp, by a block, or by the whole GPU. Every type is sorted
// as unsigned keys of 32 or 64 bits, so there are few kernels to build.
#pragma once

#include <bit>
#include <cub/block/block_radix_sort.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/warp/warp_merge_sort.cuh>

#include "cuda/cub/launch.cuh"

namespace warpfuse::cuda {

template <class Key>
__device__ Key load_bits(const RowSort& job, const void* in, std::int64_t at) {
  if (sizeof(Key) == 8 || job.bytes == 4) return static_cast<const Key*>(in)[at];
  if (job.bytes == 2) return static_cast<const std::uint16_t*>(in)[at];
  return static_cast<const std::uint8_t*>(in)[at];
}

/// A key of as many bits as the element, which compares as the element should.
template <class Key>
__device__ Key key_of(const RowSort& job, Key bits) {
  const Key sign = Key{1} << (8 * job.bytes - 1), all = sign | (sign - 1);
  Key key = job.is_signed ? bits ^ sign : bits;
  if (job.largest_number != 0) {
    const Key magnitude = bits & ~sign;
    key = (bits & sign) != 0 ? sign - magnitude : sign + magnitude;  // both zeros meet
    if (magnitude > static_cast<Key>(job.largest_number)) key = all;
  }
  return job.descending ? all - key : key;
}

/// A thread's run of a row. What lies past the end gets the largest key, and so stays at the end.
template <class Key, int Items>
__device__ void load_run(const RowSort& job, const void* in, std::int64_t row, int first,
                         Key (&keys)[Items], int (&positions)[Items]) {
  const int length = job.rows.length;
#pragma unroll
  for (int i = 0; i < Items; ++i) {
    positions[i] = first + i;
    keys[i] = load_bits<Key>(job, in, row * length + min(first + i, length - 1));
  }
#pragma unroll
  for (int i = 0; i < Items; ++i) keys[i] = first + i < length ? key_of(job, keys[i]) : ~Key{0};
}

template <class Key, int Lanes, int Items>
__global__ void __launch_bounds__(block_threads)
    sort_in_warps(RowSort job, const void* in, int* out) {
  using WarpSort = cub::WarpMergeSort<Key, Items, Lanes, int>;
  __shared__ typename WarpSort::TempStorage storage[block_threads / Lanes];

  const std::int64_t row = thread_number() / Lanes;
  if (row >= job.rows.count) return;
  const int first = threadIdx.x % Lanes * Items;
  Key keys[Items];
  int positions[Items];
  load_run(job, in, row, first, keys, positions);
  WarpSort(storage[threadIdx.x / Lanes]).StableSort(keys, positions, ::cuda::std::less<Key>());
#pragma unroll
  for (int i = 0; i < Items; ++i) {
    if (first + i < job.kept) out[row * job.kept + first + i] = positions[i];
  }
}

constexpr int block_sort_items = 8;

template <class Key, int Threads>
__global__ void __launch_bounds__(Threads) sort_in_blocks(RowSort job, const void* in, int* out) {
  using BlockSort = cub::BlockRadixSort<Key, Threads, block_sort_items, int>;
  __shared__ typename BlockSort::TempStorage storage;

  const std::int64_t row = blockIdx.x;
  Key keys[block_sort_items];
  int positions[block_sort_items];
  load_run(job, in, row, threadIdx.x * block_sort_items, keys, positions);
  BlockSort(storage).SortBlockedToStriped(keys, positions, 0, 8 * job.bytes);
#pragma unroll
  for (int i = 0; i < block_sort_items; ++i) {
    const int rank = i * Threads + threadIdx.x;
    if (rank < job.kept) out[row * job.kept + rank] = positions[i];
  }
}

// ---- Longer rows are sorted together as one list, and then again by their row, which keeps the
// first order within each. Unlike a block for each row, that fills the GPU however few they are.

constexpr int list_threads = 512;

template <class Key>
__global__ void list_keys(RowSort job, const void* in, Key* keys, unsigned* places) {
  const std::int64_t at = thread_number();
  if (at >= job.rows.count * job.rows.length) return;
  keys[at] = key_of(job, load_bits<Key>(job, in, at));
  places[at] = at;
}

static __global__ void find_rows(Rows rows, const unsigned* places, unsigned* row_numbers) {
  const std::int64_t at = thread_number();
  if (at >= rows.count * rows.length) return;
  row_numbers[at] = places[at] / static_cast<unsigned>(rows.length);
}

static __global__ void keep_positions(RowSort job, const unsigned* places, int* out) {
  if (thread_number() >= job.rows.count * job.kept) return;
  const unsigned at = thread_number(), kept = job.kept;
  const unsigned start = at / kept * job.rows.length;
  out[at] = places[start + at % kept] - start;
}

/// The scratch of a list: two arrays of keys, two of places, and then CUB's own.
template <class Key>
struct List {
  Rows rows;
  cub::DoubleBuffer<Key> keys;
  cub::DoubleBuffer<unsigned> places;
  std::byte* rest = nullptr;  // while it is null, a sort only sets `rest_bytes` to what it needs
  std::size_t rest_bytes = 0;

  int size() const { return static_cast<int>(rows.count * rows.length); }
  std::size_t array_bytes() const { return 2 * (room_for<Key>(size()) + room_for<int>(size())); }

  void place(std::byte* scratch, std::size_t bytes) {
    const auto take = [&]<class T>(T*& array) {
      array = reinterpret_cast<T*>(scratch);
      scratch += room_for<T>(size());
    };
    for (Key*& array : keys.d_buffers) take(array);
    for (unsigned*& array : places.d_buffers) take(array);
    rest = scratch;
    rest_bytes = bytes - array_bytes();
  }

  cudaError_t sort_by_key(int bits, cudaStream_t stream) {
    return cub::DeviceRadixSort::SortPairs(rest, rest_bytes, keys, places, size(), 0, bits, stream);
  }

  /// The rows' numbers take the place of the keys.
  unsigned* row_numbers() { return reinterpret_cast<unsigned*>(keys.Current()); }
  cudaError_t sort_by_row(cudaStream_t stream) {
    cub::DoubleBuffer<unsigned> numbers(row_numbers(),
                                        reinterpret_cast<unsigned*>(keys.Alternate()));
    const int bits = std::bit_width(static_cast<unsigned>(rows.count - 1));
    return cub::DeviceRadixSort::SortPairs(rest, rest_bytes, numbers, places, size(), 0, bits,
                                           stream);
  }
};

template <class Key>
cudaError_t sort_as_list(const RowSort& job, const RowArrays& arrays, cudaStream_t stream) {
  List<Key> list{job.rows};
  list.place(arrays.scratch, arrays.scratch_bytes);
  WARPFUSE_TRY(launch<list_threads>(list_keys<Key>, list.size(), stream, job, arrays.in,
                                    list.keys.Current(), list.places.Current()));
  WARPFUSE_TRY(list.sort_by_key(8 * job.bytes, stream));
  if (job.rows.count > 1) {
    WARPFUSE_TRY(launch<list_threads>(find_rows, list.size(), stream, job.rows,
                                      list.places.Current(), list.row_numbers()));
    WARPFUSE_TRY(list.sort_by_row(stream));
  }
  return launch<list_threads>(keep_positions, job.rows.count * job.kept, stream, job,
                              list.places.Current(), static_cast<int*>(arrays.out));
}

template <class Key>
cudaError_t sort_scratch(const RowSort& job, std::size_t& bytes) {
  bytes = 0;
  if (job.rows.length <= max_block_sort) return cudaSuccess;
  List<Key> list{{sorted_together(job.rows), job.rows.length}};
  WARPFUSE_TRY(list.sort_by_key(8 * job.bytes, nullptr));
  const std::size_t by_key = list.rest_bytes;
  if (list.rows.count > 1) WARPFUSE_TRY(list.sort_by_row(nullptr));
  bytes = list.array_bytes() + std::max(by_key, list.rest_bytes);
  return cudaSuccess;
}

template <class Key, int Lanes, int Items>
cudaError_t by_warps(const RowSort& job, const RowArrays& arrays, cudaStream_t stream) {
  return launch(sort_in_warps<Key, Lanes, Items>, job.rows.count * Lanes, stream, job, arrays.in,
                static_cast<int*>(arrays.out));
}

template <class Key, int Length>
cudaError_t by_blocks(const RowSort& job, const RowArrays& arrays, cudaStream_t stream) {
  constexpr int threads = Length / block_sort_items;
  return launch<threads>(sort_in_blocks<Key, threads>, job.rows.count * threads, stream, job,
                         arrays.in, static_cast<int*>(arrays.out));
}

template <class Key>
cudaError_t sort(const RowSort& job, const RowArrays& arrays, cudaStream_t stream) {
  const auto [count, length] = job.rows;
  if (length <= 8) return by_warps<Key, 2, 4>(job, arrays, stream);
  if (length <= 32) return by_warps<Key, 8, 4>(job, arrays, stream);
  if (length <= 128) return by_warps<Key, 32, 4>(job, arrays, stream);
  if (length <= 256) return by_warps<Key, 32, 8>(job, arrays, stream);
  if (length <= 1024) return by_blocks<Key, 1024>(job, arrays, stream);
  if (length <= 2048) return by_blocks<Key, 2048>(job, arrays, stream);
  if (length <= max_block_sort) return by_blocks<Key, max_block_sort>(job, arrays, stream);

  const std::int64_t together = sorted_together(job.rows);
  for (std::int64_t row = 0; row < count; row += together) {
    RowSort some = job;
    some.rows.count = std::min(together, count - row);
    RowArrays theirs = arrays;
    theirs.in = static_cast<const std::byte*>(arrays.in) + row * length * job.bytes;
    theirs.out = static_cast<int*>(arrays.out) + row * job.kept;
    WARPFUSE_TRY(sort_as_list<Key>(some, theirs, stream));
  }
  return cudaSuccess;
}

}  // namespace warpfuse::cuda
