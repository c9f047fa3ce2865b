#include "cuda/shared_library.hpp"

#include <dlfcn.h>

#include <array>
#include <climits>
#include <vector>

#include "process/lifetime.hpp"
#include "support.hpp"
#include "warpfuse/runtime.hpp"

namespace warpfuse {
namespace {

struct Folders {
  Mutex mutex;
  std::vector<std::string> paths;
};

Folders& folders() {
  static auto& instance = *new Folders;
  return instance;
}

void* open(const std::string& path) { return dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL); }

}  // namespace

void add_library_folder(std::string folder) {
  const std::scoped_lock lock(folders().mutex);
  folders().paths.push_back(std::move(folder));
}

namespace cuda {

SharedLibrary::SharedLibrary(const char* file) : file_(file), handle_(open(file)) {
  if (handle_ != nullptr) return;
  const std::string reason = dlerror();
  std::unique_lock lock(folders().mutex);
  const std::vector<std::string> paths = folders().paths;
  lock.unlock();
  for (const std::string& folder : paths) {
    handle_ = open(folder + "/" + file);
    if (handle_ != nullptr) return;
  }
  fail("cannot load {}. Install it, or name its folder in LD_LIBRARY_PATH or to add_library_folder",
       reason);
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail("{} is too old for CUDA 13: it has no {}", file_, name);
  return address;
}

void SharedLibrary::preload_neighbour(const std::string& file) const {
  std::array<char, PATH_MAX> folder{};
  if (dlinfo(handle_, RTLD_DI_ORIGIN, folder.data()) == 0) open(folder.data() + ("/" + file));
}

}  // namespace cuda
}  // namespace warpfuse
