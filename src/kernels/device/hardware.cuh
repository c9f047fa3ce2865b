// Everything that is not plain C++: PTX, thread ids, shared memory and the 16-bit floats. The other
// device files reach the GPU only through this one.
#pragma once

#define WF_DEVICE __device__ __forceinline__
#define WF_OUT_OF_LINE __device__ __noinline__
#define WF_UNROLL _Pragma("unroll")
#define WF_NO_UNROLL _Pragma("unroll 1")
#define WF_PRAGMA(text) _Pragma(#text)
#define WF_UNROLL_BY(count) WF_PRAGMA(unroll(count))
#define WF_KERNEL(name, max_threads, Arguments)             \
  extern "C" __global__ void __launch_bounds__(max_threads) \
      name(const __grid_constant__ Arguments arguments)

/// For a kernel of which an SM holds so many blocks. With one, its warpgroups can trade registers.
#define WF_RESIDENT_KERNEL(name, threads, blocks, Arguments)    \
  extern "C" __global__ void __launch_bounds__(threads, blocks) \
      name(const __grid_constant__ Arguments arguments)

namespace wf {

// ---- Threads. A block is what PTX calls a CTA.

constexpr int warp_size = 32;

/// In one instruction. Left to itself, the compiler takes one for each constant.
template <unsigned Mask, unsigned Flips>
WF_DEVICE unsigned mask_and_flip(unsigned word) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "n"(Mask), "n"(Flips));
  return word;
}

/// The same value, which the compiler must now keep rather than work out again at each use.
WF_DEVICE unsigned opaque(unsigned word) {
  asm volatile("mov.b32 %0, %0;" : "+r"(word));
  return word;
}
template <class T>
WF_DEVICE T* opaque(T* address) {
  asm volatile("mov.b64 %0, %0;" : "+l"(address));
  return address;
}

// Left to itself, the compiler works out before a loop all the addresses that follow from a
// thread's number. A skeleton that has no registers for those says so before it includes anything.
#ifdef WF_SHORT_OF_REGISTERS
#define WF_THREAD opaque(threadIdx.x)
#else
#define WF_THREAD threadIdx.x
#endif
WF_DEVICE int thread_index() { return WF_THREAD; }
WF_DEVICE unsigned lane_index() { return WF_THREAD % warp_size; }
/// The whole warp must ask. The compiler then knows that the answer is the same in every lane.
WF_DEVICE unsigned warp_index() { return __shfl_sync(0xffffffffU, threadIdx.x / warp_size, 0); }
WF_DEVICE int block_threads() { return blockDim.x; }
WF_DEVICE int block_index() { return blockIdx.x; }

WF_DEVICE void sync_block() { __syncthreads(); }

WF_DEVICE void sync_warp() { __syncwarp(); }

/// A barrier among some of the block's threads, of which any may only arrive and not wait.
WF_DEVICE void sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
WF_DEVICE void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// Bit i is lane i's `condition`.
WF_DEVICE unsigned vote(bool condition) { return __ballot_sync(0xffffffffU, condition); }
/// The compiler then knows that the result is the same in every lane.
WF_DEVICE int from_first_lane(int word) { return __shfl_sync(0xffffffffU, word, 0); }

/// The value of one of the four neighbouring lanes that hold the same rows of an accumulator.
WF_DEVICE float from_quad_lane(float value, int lane) {
  return __shfl_sync(0xffffffffU, value, lane, 4);
}

/// The word held by the lane whose index differs from this one's by the bits of `distance`.
WF_DEVICE unsigned shuffle_xor(unsigned word, int distance) {
  return __shfl_xor_sync(0xffffffffU, word, distance);
}
/// That of the lane so far below, if there is one.
WF_DEVICE unsigned shuffle_up(unsigned word, int distance) {
  return __shfl_up_sync(0xffffffffU, word, distance);
}

// ---- Memory

WF_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}

WF_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// Every access to global or shared memory is one of these two.
template <class T>
WF_DEVICE T read(const T* address) {
  return *address;
}
template <class T>
WF_DEVICE void write(T* address, const T& value) {
  *address = value;
}

/// For global memory that the kernel never writes. Where several calls each use a part of one
/// vector, they share a load of it all; `read` would leave a load for each word.
template <class T>
WF_DEVICE T read_whole(const T* address) {
  if constexpr (sizeof(T) == 16) {
    uint4 words;
    asm("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
        : "l"(address));
    return __builtin_bit_cast(T, words);
  } else {
    return *address;
  }
}

/// Starts copying 4, 8 or 16 bytes from global to shared memory, through no register.
template <int Bytes>
WF_DEVICE void copy_async(void* to, const void* from) {
  if constexpr (Bytes == 16) {  // only this size may bypass L1
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from),
                 "n"(Bytes));
  }
}

/// The same, but unless they are `wanted` nothing is read, and the bytes become zeros.
template <int Bytes>
WF_DEVICE void copy_or_clear(void* to, const void* from, bool wanted) {
#define WF_COPY_OR_CLEAR(cache)                                                                \
  asm volatile(                                                                                \
      "{ .reg .pred skips; setp.eq.u32 skips, %3, 0;"                                          \
      "  cp.async." cache ".shared.global [%0], [%1], %2, skips; }" ::"r"(shared_address(to)), \
      "l"(from), "n"(Bytes), "r"(+wanted))
  if constexpr (Bytes == 16) {
    WF_COPY_OR_CLEAR("cg");
  } else {
    WF_COPY_OR_CLEAR("ca");
  }
}

/// A copy of 16 bytes that reads only the first so many. The rest become zeros.
WF_DEVICE void copy_at_most(void* to, const void* from, unsigned bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes));
}

WF_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Waits for this thread's own copies.
WF_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Ends a group of this thread's copies, which may be empty.
WF_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
/// Waits for all but the latest few groups.
template <int Pending>
WF_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Sets a word of global memory that was zero, for blocks that `poll` it. It orders nothing else.
WF_DEVICE void publish(unsigned long long* address, unsigned long long word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
}
/// Zero until it is published. Only a block that has started is sure to do that.
WF_DEVICE unsigned long long poll(const unsigned long long* address) {
  unsigned long long word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}
/// Between polls, so that they do not crowd out the write.
WF_DEVICE void back_off(unsigned nanoseconds) { __nanosleep(nanoseconds); }

/// Returns the value before the addition.
template <class T>
WF_DEVICE T atomic_add(T* address, T value) {
  return atomicAdd(address, value);
}
WF_DEVICE long long atomic_add(long long* address, long long value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(address), value);
}
template <class T>
WF_DEVICE void atomic_max(T* address, T value) {
  atomicMax(address, value);
}
/// Neither may be negative: then they are ordered as their bits are.
WF_DEVICE void atomic_max(double* address, double value) {
  atomicMax(reinterpret_cast<long long*>(address), __double_as_longlong(value));
}

// ---- Barriers in shared memory, and clusters. Before Hopper, no plan reaches these.

/// An mbarrier. A phase ends when enough threads have arrived, and all bytes expected have landed.
struct Barrier {
  unsigned long long state;
};

#if __CUDA_ARCH__ >= 900
#define WF_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define WF_HOPPER_ASM(...) __trap()
#endif

WF_DEVICE void initialize(Barrier* barrier, int arrivals) {
  WF_HOPPER_ASM("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals));
}
/// Makes this thread's new barriers visible to whoever passes the next cluster_wait().
WF_DEVICE void publish_barriers() {
  WF_HOPPER_ASM("fence.mbarrier_init.release.cluster;" :: : "memory");
}
WF_DEVICE void arrive(Barrier* barrier) {
  WF_HOPPER_ASM("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
WF_DEVICE void arrive_expecting(Barrier* barrier, int bytes) {
  WF_HOPPER_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                "r"(bytes) : "memory");
}
/// Waits for the end of the latest even (0) or odd (1) phase.
WF_DEVICE void wait_for_phase(Barrier* barrier, int parity) {
  WF_HOPPER_ASM(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
      "  @!done bra.uni again; }" ::"r"(shared_address(barrier)),
      "r"(parity) : "memory");
}

/// The same for a barrier that the cluster's other blocks signal too. The fence covers shared
/// memory alone, so it does not empty L1.
WF_DEVICE void wait_for_phase_in_cluster(Barrier* barrier, int parity) {
  WF_HOPPER_ASM(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.relaxed.cluster.shared.b64 done, [%0], "
      "%1;"
      "  @!done bra.uni again; fence.acquire.sync_restrict::shared::cluster.cluster; }" ::"r"(
          shared_address(barrier)),
      "r"(parity) : "memory");
}

/// Says that this thread has started. It orders no memory, which would cost a GPU-wide fence.
WF_DEVICE void cluster_arrive() { WF_HOPPER_ASM("barrier.cluster.arrive.relaxed;"); }
WF_DEVICE void cluster_wait() { WF_HOPPER_ASM("barrier.cluster.wait;" :: : "memory"); }

/// The same place in the shared memory of the cluster's block `rank`.
WF_DEVICE unsigned address_in_block(const void* pointer, int rank) {
  unsigned mapped = 0;
  WF_HOPPER_ASM(
      "mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(shared_address(pointer)),
      "r"(rank));
  return mapped;
}

/// Writes a word in block `rank`, and counts its four bytes on that block's barrier.
WF_DEVICE void send_word(unsigned* to, unsigned word, Barrier* barrier, int rank) {
  WF_HOPPER_ASM(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
          address_in_block(to, rank)),
      "r"(word), "r"(address_in_block(barrier, rank)) : "memory");
}

/// Says to block `rank` that this thread has finished reading something.
WF_DEVICE void arrive_in_block(Barrier* barrier, int rank) {
  WF_HOPPER_ASM("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
      address_in_block(barrier, rank)) : "memory");
}

/// Adds to two neighbours in global memory, and does not wait for that.
WF_DEVICE void atomic_add_pair(float* address, float first, float second) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(first), "f"(second));
#else
  atomicAdd(address, first), atomicAdd(address + 1, second);
#endif
}

// ---- TMA, the tensor memory accelerator

/// Starts adding floats in shared memory to those in global memory, atomically, in whole vectors.
/// They stay in L2 for the next to add.
WF_DEVICE void tma_add(float* to, const float* from, int bytes) {
  WF_HOPPER_ASM(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.L2::cache_hint.add.f32"
      " [%0], [%1], %2, %3; cp.async.bulk.commit_group;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes), "l"(0x14f0000000000000ULL) : "memory");
}
/// Waits until this thread's have been read, so that shared memory may change or go.
WF_DEVICE void wait_for_tma_adds() {
  WF_HOPPER_ASM("cp.async.bulk.wait_group.read 0;" :: : "memory");
}

/// Describes an array of four axes, and the box that one load moves. The host fills it in.
struct alignas(128) TensorMap {
  unsigned long long opaque[16];
};
struct Corner {
  int x, y, z, w;  // the innermost axis first
};

/// Starts loading a box, with zeros where it passes the array's edges. In shared memory, its rows
/// are 128 bytes, and the 16-byte chunk c of row r lies at chunk c ^ (r % 8).
/// What is read only `once` leaves L2 first.
WF_DEVICE void tma_load(void* to, const TensorMap& map, Corner at, Barrier* landed,
                        bool once = false) {
  const unsigned long long policy = once ? 0x12f0000000000000 : 0x1000000000000000;
  WF_HOPPER_ASM(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(landed)),
      "l"(policy) : "memory");
}
/// The same, into both blocks of a cluster of two.
WF_DEVICE void tma_load_multicast(void* to, const TensorMap& map, Corner at, Barrier* landed) {
  WF_HOPPER_ASM(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(landed)),
      "h"(static_cast<unsigned short>(3)) : "memory");
}

/// Where an im2col box starts: its first pixel's place, and its tap's offsets from that.
template <int Rank>
struct PatchCorner {
  int channel;
  int pixel[Rank];  // the innermost axis first
  int image;
  int offsets[Rank];
};

#define WF_IM2COL(axes, suffix, corner, offsets)                                                   \
  WF_HOPPER_ASM("cp.async.bulk.tensor." axes                                                       \
                ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes" suffix               \
                " [%0], [%1, {%3, " corner ", %4}], [%2], " offsets ";" ::"r"(shared_address(to)), \
                "l"(&map), "r"(shared_address(landed)), "r"(at.channel), "r"(at.image),            \
                "r"(at.pixel[0]), "r"(at.pixel[1 % Rank]), "r"(at.pixel[2 % Rank]),                \
                "h"(offset(0)), "h"(offset(1)), "h"(offset(2)),                                    \
                "h"(static_cast<unsigned short>(3)) : "memory")

/// As `tma_load`, by an im2col map. The box's rows are pixels: they follow each other by the map's
/// strides within its corners, along a row, then to the next row, and then to the next image. Each
/// is read at the offsets from its place, and is zero if that is outside its image.
template <bool Multicast, int Rank>
WF_DEVICE void tma_load_im2col(void* to, const TensorMap& map, const PatchCorner<Rank>& at,
                               Barrier* landed) {
  const auto offset = [&](int axis) {
    return static_cast<unsigned short>(at.offsets[axis % Rank]);
  };
  if constexpr (Multicast) {
    if constexpr (Rank == 1) WF_IM2COL("3d", ".multicast::cluster", "%5", "{%8}, %11");
    if constexpr (Rank == 2) WF_IM2COL("4d", ".multicast::cluster", "%5, %6", "{%8, %9}, %11");
    if constexpr (Rank == 3)
      WF_IM2COL("5d", ".multicast::cluster", "%5, %6, %7", "{%8, %9, %10}, %11");
  } else {
    if constexpr (Rank == 1) WF_IM2COL("3d", "", "%5", "{%8}");
    if constexpr (Rank == 2) WF_IM2COL("4d", "", "%5, %6", "{%8, %9}");
    if constexpr (Rank == 3) WF_IM2COL("5d", "", "%5, %6, %7", "{%8, %9, %10}");
  }
}
#undef WF_IM2COL

// ---- Tensor cores (wgmma). A warpgroup is four warps, and all of them make each of these calls.

template <int Count>
WF_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
WF_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

/// wgmma and TMA reach shared memory by another path than threads do (the async proxy). This goes
/// between a thread's access and theirs, on either side of the barrier: before a wgmma reads
/// what a thread wrote, and before TMA refills what a thread read.
WF_DEVICE void fence_async_proxy() {
  WF_HOPPER_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}

/// The second of those, for the thread that has waited for the readers. It takes no instruction.
WF_DEVICE void acquire_for_refill() {
  WF_HOPPER_ASM(
      "fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" :: : "memory");
}

/// Comes before a group of wgmmas, and after ordinary code has touched their registers.
WF_DEVICE void wgmma_fence() { WF_HOPPER_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }
WF_DEVICE void wgmma_commit() { WF_HOPPER_ASM("wgmma.commit_group.sync.aligned;" :: : "memory"); }
/// Waits until at most `Pending` groups are unfinished.
template <int Pending>
WF_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
/// An operand fence: it keeps the compiler from moving a use of a register across this point.
WF_DEVICE void fence_operand(float& word) { asm volatile("" : "+f"(word)::"memory"); }
WF_DEVICE void fence_operand(int& word) { asm volatile("" : "+r"(word)::"memory"); }
WF_DEVICE void fence_operand(unsigned& word) { asm volatile("" : "+r"(word)::"memory"); }

using Descriptor = unsigned long long;  // of a tile in shared memory
enum class MmaType { float16, bfloat16, e4m3, e5m2, int8 };

// The instruction names each accumulator register, with the constraint c, as operands 3 and up.
#define WF_SUMS_8(c, i)                                                                       \
  c(sums[i]), c(sums[i + 1]), c(sums[i + 2]), c(sums[i + 3]), c(sums[i + 4]), c(sums[i + 5]), \
      c(sums[i + 6]), c(sums[i + 7])
#define WF_SUMS_32(c, i) \
  WF_SUMS_8(c, i), WF_SUMS_8(c, i + 8), WF_SUMS_8(c, i + 16), WF_SUMS_8(c, i + 24)
#define WF_SUMS_OF_32(c) WF_SUMS_8(c, 0), WF_SUMS_8(c, 8)
#define WF_SUMS_OF_48(c) WF_SUMS_OF_32(c), WF_SUMS_8(c, 16)
#define WF_SUMS_OF_64(c) WF_SUMS_32(c, 0)
#define WF_SUMS_OF_96(c) WF_SUMS_OF_64(c), WF_SUMS_8(c, 32), WF_SUMS_8(c, 40)
#define WF_SUMS_OF_128(c) WF_SUMS_OF_64(c), WF_SUMS_32(c, 32)
#define WF_SUMS_OF_160(c) WF_SUMS_OF_128(c), WF_SUMS_8(c, 64), WF_SUMS_8(c, 72)
#define WF_SUMS_OF_192(c) WF_SUMS_OF_128(c), WF_SUMS_32(c, 64)
#define WF_SUMS_OF_224(c) WF_SUMS_OF_192(c), WF_SUMS_8(c, 96), WF_SUMS_8(c, 104)
#define WF_SUMS_OF_256(c) WF_SUMS_OF_192(c), WF_SUMS_32(c, 96)
#define WF_TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define WF_NAMES_OF_32 "%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18"
#define WF_NAMES_OF_48 WF_NAMES_OF_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define WF_NAMES_OF_64 WF_NAMES_OF_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define WF_NAMES_OF_96 WF_NAMES_OF_64 ",%35,%36,%37,%38,%39," WF_TEN(4) "%50"
#define WF_NAMES_OF_128 \
  WF_NAMES_OF_96 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define WF_NAMES_OF_160 WF_NAMES_OF_128 ",%67,%68,%69," WF_TEN(7) "%80,%81,%82"
#define WF_NAMES_OF_192 \
  WF_NAMES_OF_160 ",%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define WF_NAMES_OF_224 WF_NAMES_OF_192 ",%99," WF_TEN(10) "%110,%111,%112,%113,%114"
#define WF_NAMES_OF_256 WF_NAMES_OF_224 ",%115,%116,%117,%118,%119," WF_TEN(12) "%130"
#define WF_WGMMA(n, a_type, b_type, c, types, inputs, ...)                                   \
  if constexpr (2 * Count == n && A == MmaType::a_type && B == MmaType::b_type)              \
  asm volatile(                                                                              \
      "{ .reg .pred adds; setp.ne.b32 adds, %2, 0;"                                          \
      "  wgmma.mma_async.sync.aligned.m64n" #n types " {" WF_NAMES_OF_##n "}, " inputs "; }" \
      : "+l"(a), "+l"(b), "+r"(accumulate), WF_SUMS_OF_##n(c)                                \
      : __VA_ARGS__)
#define WF_16_BITS(n, ...)                                                 \
  WF_WGMMA(n, bfloat16, bfloat16, "+f", "k16.f32.bf16.bf16", __VA_ARGS__); \
  WF_WGMMA(n, float16, float16, "+f", "k16.f32.f16.f16", __VA_ARGS__)
#define WF_FROM_SHARED(n, flags) \
  WF_16_BITS(n, "%0, %1, adds, 1, 1, " flags, "n"(+ATransposed), "n"(+BTransposed))
#define WF_FROM_REGISTERS(n, names, flag)                                                          \
  WF_16_BITS(n, "{" names "}, %1, adds, 1, 1, " flag, "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), \
             "r"(pairs[3]), "n"(+BTransposed))

/// Starts adding A, of 64 rows, times B, of 2 Count columns, to `sums`; or, unless `accumulate`,
/// replacing them. It takes 32 bytes of k, and a 16-bit tile may be transposed: k then runs down
/// its rows. FP8 sums keep only about 14 bits.
template <MmaType A, MmaType B, bool ATransposed, bool BTransposed, class Sum, int Count>
WF_DEVICE void wgmma(Sum (&sums)[Count], Descriptor a, Descriptor b, int accumulate) {
  constexpr bool halves = A <= MmaType::bfloat16, fp8 = !halves && A != MmaType::int8;
  static_assert(fp8 ? B == MmaType::e4m3 || B == MmaType::e5m2 : A == B);
  static_assert(Count == 64 || (!fp8 && Count == 96) ||
                (halves && (Count == 16 || Count == 24 || Count == 32)));
  WF_FROM_SHARED(32, "%19, %20");
  WF_FROM_SHARED(48, "%27, %28");
  WF_FROM_SHARED(64, "%35, %36");
  WF_FROM_SHARED(128, "%67, %68");
  WF_FROM_SHARED(192, "%99, %100");
  WF_WGMMA(128, e4m3, e4m3, "+f", "k32.f32.e4m3.e4m3", "%0, %1, adds, 1, 1", );
  WF_WGMMA(128, e4m3, e5m2, "+f", "k32.f32.e4m3.e5m2", "%0, %1, adds, 1, 1", );
  WF_WGMMA(128, e5m2, e4m3, "+f", "k32.f32.e5m2.e4m3", "%0, %1, adds, 1, 1", );
  WF_WGMMA(128, e5m2, e5m2, "+f", "k32.f32.e5m2.e5m2", "%0, %1, adds, 1, 1", );
  WF_WGMMA(128, int8, int8, "+r", "k32.s32.s8.s8", "%0, %1, adds", );
  WF_WGMMA(192, int8, int8, "+r", "k32.s32.s8.s8", "%0, %1, adds", );
}

/// The same with A in registers: pair p holds what sums 2p and 2p + 1 would.
template <MmaType A, MmaType B, bool, bool BTransposed, int Count>
WF_DEVICE void wgmma(float (&sums)[Count], const unsigned (&pairs)[4], Descriptor b,
                     int accumulate) {
  static_assert(A == B && A <= MmaType::bfloat16 && Count % 16 == 0 && Count <= 128);
  Descriptor a = 0;  // keeps the operands' numbers
  WF_FROM_REGISTERS(32, "%19, %20, %21, %22", "%23");
  WF_FROM_REGISTERS(64, "%35, %36, %37, %38", "%39");
  WF_FROM_REGISTERS(96, "%51, %52, %53, %54", "%55");
  WF_FROM_REGISTERS(128, "%67, %68, %69, %70", "%71");
  WF_FROM_REGISTERS(160, "%83, %84, %85, %86", "%87");
  WF_FROM_REGISTERS(192, "%99, %100, %101, %102", "%103");
  WF_FROM_REGISTERS(224, "%115, %116, %117, %118", "%119");
  WF_FROM_REGISTERS(256, "%131, %132, %133, %134", "%135");
}

// ---- Tensor cores (mma.sync). The whole warp makes each of these calls.

/// ldmatrix: four squares of 8 rows of 16 bytes, where lane l names row l % 8 of square l / 8. Of
/// each square it gets word l % 4 of row l / 4, after any transposing of the 16-bit elements.
template <bool Transposed>
WF_DEVICE void load_matrices(unsigned (&words)[4], unsigned address) {
#define WF_LDMATRIX(how)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
               : "r"(address)                                                            \
               : "memory")
  if constexpr (Transposed) {
    WF_LDMATRIX(".trans");
  } else {
    WF_LDMATRIX("");
  }
}

/// stmatrix, from Hopper on: the reverse.
WF_DEVICE void store_matrices(unsigned address, const unsigned (&words)[4]) {
  WF_HOPPER_ASM("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

#define WF_MMA_SYNC(a_type, b_type, c, types)                                               \
  if constexpr (A == MmaType::a_type && B == MmaType::b_type)                               \
  asm volatile("mma.sync.aligned.m16n8" types                                               \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
               : c(sums[4 * i]), c(sums[4 * i + 1]), c(sums[4 * i + 2]), c(sums[4 * i + 3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]))

/// Adds 16 rows of A times 16 columns of B to `sums`, over 32 bytes of k. `a` has the squares of
/// the first 16 bytes and then the others', and `b` those of the first 8 columns and then the
/// others'. FP8 needs compute capability 8.9.
template <MmaType A, MmaType B, class Sum>
WF_DEVICE void mma_sync(Sum (&sums)[8], const unsigned (&a)[4], const unsigned (&b)[4]) {
  static_assert(A == MmaType::e4m3 || A == MmaType::e5m2 ? B == MmaType::e4m3 || B == MmaType::e5m2
                                                         : A == B);
  WF_UNROLL for (int i = 0; i < 2; ++i) {
    WF_MMA_SYNC(bfloat16, bfloat16, "+f", "k16.row.col.f32.bf16.bf16.f32");
    WF_MMA_SYNC(float16, float16, "+f", "k16.row.col.f32.f16.f16.f32");
    WF_MMA_SYNC(e4m3, e4m3, "+f", "k32.row.col.f32.e4m3.e4m3.f32");
    WF_MMA_SYNC(e4m3, e5m2, "+f", "k32.row.col.f32.e4m3.e5m2.f32");
    WF_MMA_SYNC(e5m2, e4m3, "+f", "k32.row.col.f32.e5m2.e4m3.f32");
    WF_MMA_SYNC(e5m2, e5m2, "+f", "k32.row.col.f32.e5m2.e5m2.f32");
    WF_MMA_SYNC(int8, int8, "+r", "k32.row.col.s32.s8.s8.s32");
  }
}

/// One warp adds a [16, 16] tile times a [16, 8] one to `sums`. For each four values of k, lane l
/// holds k = l % 4 of rows l / 4 and l / 4 + 8, and of column l / 4. Only Hopper has this shape.
WF_DEVICE void mma_float64(double (&sums)[4], const double (&a)[8], const double (&b)[4]) {
  WF_HOPPER_ASM(
      "mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {%0, %1, %2, %3},"
      " {%4, %5, %6, %7, %8, %9, %10, %11}, {%12, %13, %14, %15}, {%0, %1, %2, %3};" : "+d"(
          sums[0]),
      "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3]) : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]),
      "d"(a[4]), "d"(a[5]), "d"(a[6]), "d"(a[7]), "d"(b[0]), "d"(b[1]), "d"(b[2]), "d"(b[3]));
}

// ---- Numbers

/// Toward zero, and saturating. `x` is not NaN.
WF_DEVICE int truncate_to_int(double x) { return __double2int_rz(x); }

/// The upper word of two that are shifted left together, by under 32 bits.
WF_DEVICE unsigned shift_pair_left(unsigned low, unsigned high, unsigned bits) {
  return __funnelshift_l(low, high, bits);
}

WF_DEVICE int count_bits(unsigned word) { return __popc(word); }

#define WF_RETURN_ASM(Type, constraint, text, ...) \
  Type result;                                     \
  asm(text : constraint(result) : __VA_ARGS__);    \
  return result

/// Two values rounded to nearest, in one instruction.
WF_DEVICE unsigned to_bfloat16_pair(float low, float high) {
  WF_RETURN_ASM(unsigned, "=r", "cvt.rn.bf16x2.f32 %0, %1, %2;", "f"(high), "f"(low));
}
WF_DEVICE unsigned to_float16_pair(float low, float high) {
  WF_RETURN_ASM(unsigned, "=r", "cvt.rn.f16x2.f32 %0, %1, %2;", "f"(high), "f"(low));
}
WF_DEVICE float from_float16(unsigned short bits) {
  WF_RETURN_ASM(float, "=f", "cvt.f32.f16 %0, %1;", "h"(bits));
}

constexpr bool converts_e4m3 = __CUDA_ARCH__ >= 890;
/// Even an infinity saturates.
WF_DEVICE unsigned short to_e4m3_pair(float low, float high) {
  WF_RETURN_ASM(unsigned short, "=h", "cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;", "f"(high),
                "f"(low));
}
WF_DEVICE unsigned float16_pair_from_e4m3(unsigned short pair) {
  WF_RETURN_ASM(unsigned, "=r", "cvt.rn.f16x2.e4m3x2 %0, %1;", "h"(pair));
}

WF_DEVICE unsigned multiply_high(unsigned a, unsigned b) { return __umulhi(a, b); }
WF_DEVICE unsigned long long multiply_high(unsigned long long a, unsigned long long b) {
  return __umul64hi(a, b);
}

/// Unlike fmaxf and fminf, these keep a NaN.
WF_DEVICE float max_nan(float a, float b) {
  WF_RETURN_ASM(float, "=f", "max.NaN.f32 %0, %1, %2;", "f"(a), "f"(b));
}
WF_DEVICE float min_nan(float a, float b) {
  WF_RETURN_ASM(float, "=f", "min.NaN.f32 %0, %1, %2;", "f"(a), "f"(b));
}

WF_DEVICE float reciprocal_sqrt(float x) { return rsqrtf(x); }
WF_DEVICE double reciprocal_sqrt(double x) { return rsqrt(x); }

/// One instruction, within 2 units in the last place; a subnormal result becomes zero.
WF_DEVICE float fast_exp2(float x) {
  WF_RETURN_ASM(float, "=f", "ex2.approx.ftz.f32 %0, %1;", "f"(x));
}

/// One instruction, within 2^-22 of the result's size, or of 1.
WF_DEVICE float fast_log2(float x) { return __log2f(x); }

/// One instruction, within 1 unit in the last place; subnormals count as zero.
WF_DEVICE float fast_reciprocal(float x) {
  WF_RETURN_ASM(float, "=f", "rcp.approx.ftz.f32 %0, %1;", "f"(x));
}

}  // namespace wf
