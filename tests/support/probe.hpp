// Hand-written kernels, for testing the device headers and the emulator. A probe is the statements
// of a kernel's body, which may use these names:
//
//   t, b, i    the thread's index in its block, the block's, and the thread's among all
//   in         1024 ints or one for each thread, whichever is more: 0, 1, 2...
//   out        an int for each thread, zero at first
//   scratch    1024 ints, zero at first
//   shared     shared memory, as ints
//   barrier    Barriers in shared memory, from byte 256 on
//   send       send_word, to shared[to]: send(to, word, barrier, rank)
//   opaque     returns a number that the compiler cannot fold
//   arguments.halves   a tensor map of `in` as 24 rows of 80 halves, in boxes of 64 rows
#pragma once

#include <string>
#include <vector>

#include "device/device.hpp"

namespace warpfuse::test {

inline constexpr Launch one_block{.threads = 64, .shared_bytes = 256};
inline constexpr Launch one_cluster{.blocks = 2, .threads = 64, .cluster = 2, .shared_bytes = 512};

KernelCall probe_kernel(const std::string& statements);

/// Returns `out`.
std::vector<int> run_probe(Device& device, const std::string& statements, const Launch& launch);

}  // namespace warpfuse::test
