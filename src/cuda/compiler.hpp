// NVRTC. Compiling needs no GPU, and starts no CUDA.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace warpfuse::cuda {

struct KernelSource {
  std::string_view text;
  std::string_view architecture;                 // "sm_90a"
  std::span<const std::string> operations = {};  // what was fused into it, for errors
};

/// Machine code, and what the compiler said of it.
struct Cubin {
  struct Facts {
    std::int32_t compiler_version = 0;  // 13000 for NVRTC 13.0
    std::int32_t registers = 0;
    std::int32_t spill_bytes = 0;
    std::int32_t static_shared_bytes = 0;
  } facts;
  std::string code;
};

/// All but the architecture.
std::span<const char* const> compiler_flags();

/// Throws with the compiler's log. Any thread may call.
Cubin compile(const KernelSource& source);

/// The version of NVRTC, or zero if nothing has loaded it yet.
int loaded_compiler_version();

}  // namespace warpfuse::cuda
