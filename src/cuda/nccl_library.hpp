// The part of NCCL's interface that we call. It is declared here, so that a build does not need a
// library that most programs never load.
#pragma once

#include <cuda.h>

#include <climits>
#include <cstddef>

#include "cuda/shared_library.hpp"
#include "support.hpp"
#include "warpfuse/dist.hpp"

namespace warpfuse::cuda {

struct NcclLibrary {
  // NOLINTBEGIN(performance-enum-size): NCCL's are ints
  enum Result : int { success = 0, in_progress = 7 };
  enum Type : int { i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16 };
  enum Op : int { sum = 0, max = 2 };
  // NOLINTEND(performance-enum-size)
  using Comm = ncclComm*;
  using Id = dist::UniqueId;

  /// As of NCCL 2.17. Later releases fill in the rest.
  struct NonBlocking {
    std::size_t size = sizeof(NonBlocking);
    unsigned magic = 0xcafebeef;
    unsigned version = 21700;
    int blocking = 0;
    int cluster_size = INT_MIN, least_blocks = INT_MIN, most_blocks = INT_MIN;  // unset
    const char* network = nullptr;
  };

  SharedLibrary library{"libnccl.so.2"};
  template <class Signature>
  Signature* find(const char* name) const {
    return reinterpret_cast<Signature*>(library.symbol(name));
  }

  /// Earlier ones may launch on the caller's thread, where a full queue would block the watchdog.
  int checked_version() const {
    int found = 0;
    find<Result(int*)>("ncclGetVersion")(&found);
    if (found >= 22800) return found;
    const int major = found < 10000 ? 1000 : 10000;  // the numbering changed in 2.9
    fail(
        "dist: NCCL {}.{}.{} is loaded, and 2.28 or later is needed. PyTorch loads the one that it "
        "came with, so upgrade PyTorch or its nvidia-nccl package",
        found / major, found % major / 100, found % 100);
  }
  int version = checked_version();  // first, since an old one also lacks functions

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name
#define WARPFUSE_NCCL(name, ...) Result (*name)(__VA_ARGS__) = find<Result(__VA_ARGS__)>(#name)
  WARPFUSE_NCCL(ncclGetUniqueId, Id*);
  WARPFUSE_NCCL(ncclCommInitRankConfig, Comm*, int size, Id, int rank, NonBlocking*);
  WARPFUSE_NCCL(ncclCommCount, Comm, int*);
  WARPFUSE_NCCL(ncclCommUserRank, Comm, int*);
  WARPFUSE_NCCL(ncclCommCuDevice, Comm, int*);
  WARPFUSE_NCCL(ncclCommGetAsyncError, Comm, Result*);
  WARPFUSE_NCCL(ncclCommFinalize, Comm);
  WARPFUSE_NCCL(ncclCommDestroy, Comm);
  WARPFUSE_NCCL(ncclCommAbort, Comm);
  WARPFUSE_NCCL(ncclGroupStart, void);
  WARPFUSE_NCCL(ncclGroupEnd, void);
  WARPFUSE_NCCL(ncclBroadcast, const void*, void*, std::size_t, Type, int root, Comm, CUstream);
  WARPFUSE_NCCL(ncclAllReduce, const void*, void*, std::size_t, Type, Op, Comm, CUstream);
  WARPFUSE_NCCL(ncclReduceScatter, const void*, void*, std::size_t, Type, Op, Comm, CUstream);
  WARPFUSE_NCCL(ncclAllGather, const void*, void*, std::size_t, Type, Comm, CUstream);
  WARPFUSE_NCCL(ncclSend, const void*, std::size_t, Type, int peer, Comm, CUstream);
  WARPFUSE_NCCL(ncclRecv, void*, std::size_t, Type, int peer, Comm, CUstream);
#undef WARPFUSE_NCCL
  const char* (*ncclGetErrorString)(Result) = find<const char*(Result)>("ncclGetErrorString");
  const char* (*ncclGetLastError)(Comm) = find<const char*(Comm)>("ncclGetLastError");
};

}  // namespace warpfuse::cuda
