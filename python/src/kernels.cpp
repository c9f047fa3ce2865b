#include <nanobind/stl/filesystem.h>

#include <string>

#include "gil.hpp"
#include "warpfuse/kernels.hpp"

namespace warpfuse::python {
namespace {

/// With `~` expanded, as a shell would have done for a variable of the environment.
std::string expand_home(const std::string& folder) {
  const Relocked locked;
  const nb::bytes given(folder.data(), folder.size());
  const nb::bytes expanded(nb::module_::import_("os.path").attr("expanduser")(given));
  return {expanded.c_str(), expanded.size()};
}

}  // namespace

void bind_kernels(nb::module_& module) {
  nb::class_<CacheInfo>(module, "CacheInfo", "The kernel cache on disk.")
      .def_prop_ro("folder",
                   [](const CacheInfo& self) {
                     return nb::steal(PyUnicode_DecodeFSDefault(self.folder.c_str()));
                   })
      .def_ro("entries", &CacheInfo::entries)
      .def_ro("bytes", &CacheInfo::bytes)
      .def_ro("limit_bytes", &CacheInfo::limit_bytes);
  module.def("cache_info", cache_info, nb::call_guard<Unlocked>(),
             "Where the kernel cache is, and how full.");
  module.def("clear_cache", clear_cache, nb::call_guard<Unlocked>(),
             "Removes the cache's entries from disk, and no other file. Returns how many.");

  using Path = std::filesystem::path;
  module.def(
      "fill_kernel_folder", [](const Path& folder) { fill_kernel_folder(expand_home(folder)); },
      nb::arg("folder"), nb::call_guard<Unlocked>(),
      "From now on, every kernel that `precompile` or a new plan needs is written to `folder`.");
  module.def(
      "use_kernel_folder", [](const Path& folder) { use_kernel_folder(expand_home(folder)); },
      nb::arg("folder"), nb::call_guard<Unlocked>(),
      "From now on, kernels come from `folder` alone, with no NVRTC. A miss raises.");
  module.def("close_kernel_folder", close_kernel_folder, nb::call_guard<Unlocked>(),
             "Ends `fill_kernel_folder` or `use_kernel_folder`.");
}

}  // namespace warpfuse::python
