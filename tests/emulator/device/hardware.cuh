// The host's version of src/kernels/device/hardware.cuh, which documents these functions.
#pragma once

#include "builtins.cuh"
#include "machine.hpp"

#define WF_DEVICE inline
#define WF_OUT_OF_LINE
#define WF_UNROLL
#define WF_NO_UNROLL
#define WF_UNROLL_BY(count)
#define WF_KERNEL(name, max_threads, Arguments)                                      \
  static void name##_body(const Arguments& arguments);                               \
  static void name##_run(const void* bytes) {                                        \
    name##_body(*static_cast<const Arguments*>(bytes));                              \
  }                                                                                  \
  extern "C" [[gnu::visibility("default")]] const warpfuse::emulator::Entry name = { \
      name##_run, &wf::machine, max_threads, sizeof(Arguments)};                     \
  static void name##_body([[maybe_unused]] const Arguments& arguments)
#define WF_RESIDENT_KERNEL(name, threads, blocks, Arguments) WF_KERNEL(name, threads, Arguments)

namespace wf {

using warpfuse::emulator::Access;
using Descriptor = unsigned long long;
using MmaType = warpfuse::emulator::Element;
static warpfuse::emulator::Machine* machine;

// The compiler calls these where a GPU would give an answer that the host does not.
extern "C" void __ubsan_handle_divrem_overflow(void*, void*, void*) {
  machine->trap("divides an integer by zero");
}
extern "C" void __ubsan_handle_shift_out_of_bounds(void*, void*, void*) {
  machine->trap("shifts by a negative count, or by the type's width or more");
}

// ---- Threads

constexpr int warp_size = 32;

WF_DEVICE int thread_index() { return machine->thread_index; }
WF_DEVICE unsigned lane_index() { return thread_index() % warp_size; }
WF_DEVICE unsigned warp_index() {
  return machine->shuffle_xor(thread_index() / warp_size, lane_index());
}
WF_DEVICE int block_threads() { return machine->block_threads; }
WF_DEVICE int block_index() { return machine->block_index; }

WF_DEVICE void sync_block() { machine->sync_named(0, block_threads(), true); }
WF_DEVICE void sync_warp() { machine->sync_warp(); }
WF_DEVICE void sync_named(int name, int threads) { machine->sync_named(name, threads, true); }
WF_DEVICE void arrive_named(int name, int threads) { machine->sync_named(name, threads, false); }
WF_DEVICE unsigned vote(bool condition) { return machine->vote(condition); }
WF_DEVICE int from_first_lane(int word) { return machine->shuffle_xor(word, lane_index()); }
WF_DEVICE float from_quad_lane(float value, int lane) {
  const auto word = __builtin_bit_cast(unsigned, value);
  return __builtin_bit_cast(float, machine->shuffle_xor(word, lane_index() % 4 ^ lane));
}
WF_DEVICE int count_bits(unsigned word) { return __builtin_popcount(word); }
WF_DEVICE unsigned shuffle_xor(unsigned word, int distance) {
  return machine->shuffle_xor(word, distance);
}
WF_DEVICE unsigned shuffle_up(unsigned word, int distance) {
  const int lane = lane_index();
  return machine->shuffle_xor(word, lane < distance ? 0 : lane ^ (lane - distance));
}

template <unsigned Mask, unsigned Flips>
WF_DEVICE unsigned mask_and_flip(unsigned word) {
  return (word & Mask) ^ Flips;
}

template <class T>
WF_DEVICE T opaque(T value) {
  return value;
}

// ---- Memory

WF_DEVICE char* shared_memory() { return machine->shared_memory; }
WF_DEVICE unsigned shared_address(const void* pointer) { return machine->shared_address(pointer); }

template <class T>
WF_DEVICE T read(const T* address) {
  machine->check(Access::read, address, sizeof(T), alignof(T));
  return *address;
}
template <class T>
WF_DEVICE void write(T* address, const T& value) {
  machine->check(Access::write, address, sizeof(T), alignof(T));
  *address = value;
}

template <int Bytes>
WF_DEVICE void copy_async(void* to, const void* from) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  machine->copy_async(to, from, Bytes, Bytes);
}
template <int Bytes>
WF_DEVICE void copy_or_clear(void* to, const void* from, bool wanted) {
  machine->copy_async(to, from, Bytes, wanted ? Bytes : 0);
}
WF_DEVICE void copy_at_most(void* to, const void* from, unsigned bytes) {
  machine->copy_async(to, from, 16, static_cast<int>(bytes));
}
template <class T>
WF_DEVICE T read_whole(const T* address) {
  return read(address);
}
WF_DEVICE void prefetch_to_l2(const void* address) { read(static_cast<const char*>(address)); }
WF_DEVICE void commit_copies() { machine->commit_copies(); }
template <int Pending>
WF_DEVICE void wait_for_copy_groups() {
  machine->wait_for_copy_groups(Pending);
}
WF_DEVICE void wait_for_copies() {
  commit_copies();
  wait_for_copy_groups<0>();
}

WF_DEVICE void publish(unsigned long long* address, unsigned long long word) {
  write(address, word);
}
WF_DEVICE unsigned long long poll(const unsigned long long* address) { return read(address); }
// Blocks run one after another, so those that started earlier have ended.
WF_DEVICE void back_off(unsigned) {
  machine->trap("waits for a word that no earlier block published");
}

// Only one thread runs at a time, so plain arithmetic is atomic.
template <class T>
WF_DEVICE T atomic_add(T* address, T value) {
  static_assert(sizeof(T) >= 4);
  machine->check(Access::atomic, address, sizeof(T), sizeof(T));
  const T before = *address;
  *address = before + value;
  return before;
}
template <class T>
WF_DEVICE void atomic_max(T* address, T value) {
  static_assert(sizeof(T) >= 4 && static_cast<T>(0.5) == 0);
  machine->check(Access::atomic, address, sizeof(T), sizeof(T));
  if (value > *address) *address = value;
}
WF_DEVICE void atomic_max(double* address, double value) {
  atomic_max(reinterpret_cast<long long*>(address), __builtin_bit_cast(long long, value));
}

// ---- Barriers in shared memory, and clusters

struct Barrier {
  unsigned long long state;
};

WF_DEVICE void initialize(Barrier* barrier, int arrivals) {
  machine->initialize(barrier, arrivals);
}
WF_DEVICE void atomic_add_pair(float* address, float first, float second) {
  machine->check(Access::atomic, address, 8, 8);
  address[0] += first;
  address[1] += second;
}
WF_DEVICE void publish_barriers() { machine->publish_barriers(); }
WF_DEVICE void arrive(Barrier* barrier) { machine->arrive(barrier, machine->block_rank, 0); }
WF_DEVICE void arrive_in_block(Barrier* barrier, int rank) { machine->arrive(barrier, rank, 0); }
WF_DEVICE void arrive_expecting(Barrier* barrier, int bytes) {
  machine->arrive(barrier, machine->block_rank, bytes);
}
WF_DEVICE void wait_for_phase(Barrier* barrier, int parity) {
  machine->wait_for_phase(barrier, parity);
}
WF_DEVICE void wait_for_phase_in_cluster(Barrier* barrier, int parity) {
  wait_for_phase(barrier, parity);
}

WF_DEVICE void cluster_arrive() { machine->cluster_arrive(); }
WF_DEVICE void cluster_wait() { machine->cluster_wait(); }

WF_DEVICE void send_word(unsigned* to, unsigned word, Barrier* barrier, int rank) {
  machine->send_word(to, word, barrier, rank);
}

// ---- TMA

struct alignas(128) TensorMap {
  unsigned long long opaque[16];
};
struct Corner {
  int x, y, z, w;
};

WF_DEVICE void tma_load(void* to, const TensorMap& map, Corner at, Barrier* landed, bool = false) {
  machine->tma_load(to, &map, &at.x, 0, landed, 1 << machine->block_rank);
}
WF_DEVICE void tma_load_multicast(void* to, const TensorMap& map, Corner at, Barrier* landed) {
  machine->tma_load(to, &map, &at.x, 0, landed, 3);
}

template <int Rank>
struct PatchCorner {
  int channel;
  int pixel[Rank];
  int image;
  int offsets[Rank];
};

template <bool Multicast, int Rank>
WF_DEVICE void tma_load_im2col(void* to, const TensorMap& map, const PatchCorner<Rank>& at,
                               Barrier* landed) {
  machine->tma_load(to, &map, &at.channel, Rank, landed, Multicast ? 3 : 1 << machine->block_rank);
}

WF_DEVICE void tma_add(float* to, const float* from, int bytes) {
  machine->add_async(to, from, bytes);
}
WF_DEVICE void wait_for_tma_adds() { wait_for_copies(); }

// ---- Tensor cores

template <int Count>
WF_DEVICE void give_up_registers() {}
template <int Count>
WF_DEVICE void take_registers() {}

WF_DEVICE void fence_async_proxy() {}  // wgmma here reads memory as threads do
WF_DEVICE void acquire_for_refill() {}
WF_DEVICE void wgmma_fence() { machine->wgmma_fence(); }
WF_DEVICE void wgmma_commit() { machine->wgmma_commit(); }
template <int Pending>
WF_DEVICE void wgmma_wait() {
  machine->wgmma_wait(Pending);
}
WF_DEVICE void fence_operand(float) {}

template <MmaType A, MmaType B, bool ATransposed, bool BTransposed, class Sum, int Count>
WF_DEVICE void wgmma(Sum (&sums)[Count], Descriptor a, Descriptor b, int accumulate) {
  machine->multiply({sums, 2 * Count, {a, A, ATransposed}, {b, B, BTransposed}, accumulate != 0});
}
template <MmaType A, MmaType B, bool, bool BTransposed, int Count>
WF_DEVICE void wgmma(float (&sums)[Count], const unsigned (&pairs)[4], Descriptor b,
                     int accumulate) {
  machine->multiply({sums, 2 * Count, {0, A}, {b, B, BTransposed}, accumulate != 0, pairs});
}

template <bool Transposed>
WF_DEVICE void load_matrices(unsigned (&words)[4], unsigned address) {
  machine->load_matrices(words, shared_memory() + address, Transposed);
}
WF_DEVICE void store_matrices(unsigned address, const unsigned (&words)[4]) {
  for (unsigned square = 0, lane = lane_index(); square < 4; ++square) {
    const unsigned row = shuffle_xor(address, lane ^ (8 * square + lane / 4));
    write(reinterpret_cast<unsigned*>(shared_memory() + row) + lane % 4, words[square]);
  }
}
template <MmaType A, MmaType B, class Sum>
WF_DEVICE void mma_sync(Sum (&sums)[8], const unsigned (&a)[4], const unsigned (&b)[4]) {
  machine->multiply_fragments({sums, A, B, a, b});
}

WF_DEVICE void mma_float64(double (&sums)[4], const double (&a)[8], const double (&b)[4]) {
  for (int i = 0; i < 4; ++i) machine->multiply_doubles(sums, a[2 * i], a[2 * i + 1], b[i]);
}

// ---- Numbers

WF_DEVICE unsigned shift_pair_left(unsigned low, unsigned high, unsigned bits) {
  return (static_cast<unsigned long long>(high) << 32 | low) << bits >> 32;
}
WF_DEVICE int truncate_to_int(double x) {
  return static_cast<int>(fmin(fmax(x, -0x1p31), 0x1p31 - 1));
}

WF_DEVICE unsigned nearest_bfloat16(float value) {
  const auto bits = __builtin_bit_cast(unsigned, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
WF_DEVICE unsigned nearest_float16(float value) {
  return value != value ? 0x7fff : __builtin_bit_cast(unsigned short, static_cast<_Float16>(value));
}
WF_DEVICE unsigned to_bfloat16_pair(float low, float high) {
  return nearest_bfloat16(high) << 16 | nearest_bfloat16(low);
}
WF_DEVICE unsigned to_float16_pair(float low, float high) {
  return nearest_float16(high) << 16 | nearest_float16(low);
}
WF_DEVICE float from_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

// So the plain arithmetic for older GPUs is tested here.
constexpr bool converts_e4m3 = false;
unsigned short to_e4m3_pair(float low, float high);
unsigned float16_pair_from_e4m3(unsigned short pair);

WF_DEVICE unsigned multiply_high(unsigned a, unsigned b) {
  return static_cast<unsigned long long>(a) * b >> 32;
}
WF_DEVICE unsigned long long multiply_high(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

/// In PTX, +0 is above -0.
WF_DEVICE float max_nan(float a, float b) {
  if (a != a || b != b) return __builtin_bit_cast(float, 0x7fffffffU);
  return a > b || (a == b && signbit(b)) ? a : b;
}
WF_DEVICE float min_nan(float a, float b) {
  if (a != a || b != b) return __builtin_bit_cast(float, 0x7fffffffU);
  return a < b || (a == b && signbit(a)) ? a : b;
}

WF_DEVICE float reciprocal_sqrt(float x) { return 1 / sqrt(static_cast<double>(x)); }
WF_DEVICE double reciprocal_sqrt(double x) { return 1 / sqrt(x); }

// The approximate instructions are exact here, but flush subnormals as they do there.
WF_DEVICE float flush_to_zero(float x) { return fabsf(x) < 0x1p-126F ? x * 0 : x; }
WF_DEVICE float fast_log2(float x) { return log2f(x); }
WF_DEVICE float fast_exp2(float x) { return flush_to_zero(exp2f(x)); }
WF_DEVICE float fast_reciprocal(float x) { return flush_to_zero(1 / flush_to_zero(x)); }

}  // namespace wf
