// The kernels of linear attention, as the planner sees them. chunk.cuh has the algebra.
#pragma once

#include <map>

#include "kernels/family.hpp"

namespace warpfuse {

constexpr int chunk_length = 64;

/// What all the kernels of one call share.
struct ChunkedCall {
  DType dtype{};
  std::int64_t batch = 0, heads = 0, length = 0, sequences = 0;
  std::int64_t key_size = 0, value_size = 0;
  bool packed = false, decays = false, by_channel = false, delta = false;
  double fixed_scale = 1;   // unless a kernel has the port "scale"
  std::int64_t pieces = 1;  // of each sequence, which a sweep takes side by side
  bool operator==(const ChunkedCall&) const = default;

  /// For each head. Packed sequences may each waste one.
  std::int64_t chunks_in_entry() const;
  std::int64_t chunks() const { return batch * chunks_in_entry() * heads; }
  /// The key size, in whole panels of 64.
  int key_columns() const;
  /// Of `Factors` in chunk.cuh.
  int factor_bytes() const { return 4 * (4 * chunk_length + (by_channel ? key_columns() : 4)); }
};

enum class ChunkKernel : std::uint8_t {
  pairs,
  forward,
  replay,  // a forward sweep with no queries
  backward,
  gradients,
};

struct ChunkResult {
  std::string_view name;
  Spec spec;
  /// It is [batch, heads, tokens, columns], and lies with each token's heads together, as the
  /// product that usually follows wants them.
  bool by_token = false;
  bool operator==(const ChunkResult&) const = default;
};

/// Arrays by the names that the skeleton has for them. A null one is absent.
using ChunkArrays = std::map<std::string_view, NodePtr>;

/// The results of a new Kernel.
ChunkArrays chunk_kernel(ChunkKernel kernel, const ChunkedCall& call, const ChunkArrays& operands,
                         const std::vector<ChunkResult>& results);
/// Whether every kernel's tiles fit in registers and shared memory, and its numbers in 32 bits.
bool chunk_kernels_take(const ChunkedCall& call, const Gpu& gpu);

std::vector<Choice> chunk_choices(const Task& task);

}  // namespace warpfuse
