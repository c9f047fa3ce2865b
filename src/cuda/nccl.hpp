#pragma once

#include "device/transport.hpp"
#include "warpfuse/dist.hpp"

namespace warpfuse::cuda {

/// Throws unless a group can use the NCCL of this process. It talks to no other rank.
void require_nccl();

dist::UniqueId nccl_unique_id();

struct Membership {
  dist::UniqueId id;
  int rank = 0;
  int size = 1;
  Location gpu;
};
/// A new id for the ranks of the caller's communicator, sent over that.
Membership agree_on_id(ncclComm* communicator, dist::Seconds timeout);

/// Waits for the other ranks.
std::shared_ptr<dist::Transport> nccl_transport(const dist::UniqueId& id, int rank, int size,
                                                Location gpu, dist::Seconds timeout);

/// Has each transport look for a failure now, rather than in its own time.
void inspect_transports();

}  // namespace warpfuse::cuda
