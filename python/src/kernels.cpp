#include <nanobind/stl/filesystem.h>

#include <algorithm>
#include <string>

#include "gil.hpp"
#include "kernels/attention/attention.hpp"
#include "kernels/matmul/kernel.hpp"
#include "tracing.hpp"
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

/// Whether the planner would build it from plain products and array math, which is slow.
bool lacks_kernel(const NodePtr& node, const Gpu& gpu) {
  const bool forward = node->is<kind::Attention>();
  if (forward || (node->is<kind::Result>() && node->operands[0]->is<kind::AttentionGradient>())) {
    const Nodes parts = topological_order(fuse_attention({node}, {}, gpu));
    return std::ranges::none_of(parts, [&](const NodePtr& part) {
      const auto* config = config_of<AttentionConfig>(*part);
      return config != nullptr && (config->pass == Pass::forward) == forward;
    });
  }
  if (!node->is<kind::Matmul>()) return false;
  const Product product = Product::of(*node);
  return (product.is_quantized() || product.control) &&
         !has_matmul_kernel(*as_kernel(Expr(node), gpu).node());
}

}  // namespace

void bind_kernels(nb::module_& module) {
  // For the back end, of a value that is made from no input.
  module.def("lacks_kernel", [](nb::handle value, const Gpu& gpu) {
    return std::ranges::any_of(topological_order({to_expr(value).node()}),
                               [&](const NodePtr& node) { return lacks_kernel(node, gpu); });
  });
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
