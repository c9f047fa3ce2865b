#include "cuda/nccl.hpp"
#include "support.hpp"
#include "warpfuse/dist.hpp"

namespace warpfuse::dist {
namespace {

Ranks checked_ranks(int rank, int size) {
  if (rank < 0 || rank >= size) fail("dist: there is no rank {} in a group of {}", rank, size);
  return {rank, size};
}

}  // namespace

UniqueId unique_id() { return cuda::nccl_unique_id(); }

Group::Group(const UniqueId& id, int rank, int size, Seconds timeout) {
  Ranks ranks = checked_ranks(rank, size);
  ranks.gpu = default_location();
  if (ranks.gpu.is_cpu()) fail("dist: NCCL needs a GPU, and there is none here");
  ranks.on_gpu = cuda::nccl_transport(id, rank, size, ranks.gpu, timeout);
  ranks_ = std::make_shared<Ranks>(std::move(ranks));
}

Group::Group(ncclComm* communicator, Seconds timeout) {
  if (communicator == nullptr) fail("dist: the communicator is null");
  const auto [id, rank, size, gpu] = cuda::agree_on_id(communicator, timeout);
  ranks_ = std::make_shared<Ranks>(
      Ranks{rank, size, nullptr, cuda::nccl_transport(id, rank, size, gpu, timeout), gpu});
}

Group Group::spec(int rank, int size) {
  return Group(std::make_shared<Ranks>(checked_ranks(rank, size)));
}

int Group::rank() const { return ranks_->rank; }
int Group::size() const { return ranks_->size; }

}  // namespace warpfuse::dist
