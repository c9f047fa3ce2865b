#include "runtime/memory.hpp"

#include <cstdlib>

#include "device/device.hpp"
#include "support.hpp"

namespace warpfuse {

std::shared_ptr<void> allocate(std::size_t bytes, Location location, const Options& options) {
  if (Allocator* allocator = options.allocator) {
    void* data = allocator->allocate(bytes, location, options.stream);
    if (data == nullptr) out_of_memory(bytes, location);
    std::shared_ptr<void> owner(data, [=, stream = options.stream](void* freed) {
      allocator->deallocate(freed, bytes, location, stream);
    });
    if (reinterpret_cast<std::uintptr_t>(data) % workspace_alignment != 0) {
      fail("the allocator gave the address {}, which is not a multiple of {}", data,
           workspace_alignment);
    }
    return owner;
  }
  if (Device* device = device_at(location)) return device->allocate(bytes, options.stream);
  void* data = nullptr;
  if (posix_memalign(&data, workspace_alignment, bytes) != 0) out_of_memory(bytes, location);
  return {data, std::free};
}

}  // namespace warpfuse
