// Arrays that lie in mapped files.
#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "chunked/pipeline.hpp"
#include "runtime/layout.hpp"
#include "support.hpp"

namespace warpfuse::chunks {
namespace {

struct Mapping {
  std::intptr_t begin = 0, end = 0;
  std::intptr_t origin = 0;  // where the file's first byte would lie
  bool is_shared = false;    // writes reach the file
  std::string device;
  std::uint64_t inode = 0;
  std::string path;
};

/// For each array, the mappings of files that it lies in, cut down to its extent.
std::vector<std::vector<Mapping>> mappings_of(const std::vector<ArrayView>& arrays) {
  std::vector<std::vector<Mapping>> found(arrays.size());
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::size_t dash = 0;
    const auto begin = static_cast<std::intptr_t>(std::stoull(line, &dash, 16));
    const auto end = static_cast<std::intptr_t>(std::strtoull(&line[dash + 1], nullptr, 16));
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      const auto first = reinterpret_cast<std::intptr_t>(arrays[i].data);
      const Extent bytes = extent(arrays[i]);
      Mapping part{std::max(begin, first + bytes.begin), std::min(end, first + bytes.end)};
      if (part.begin >= part.end) continue;
      std::istringstream fields(line);
      std::string range, permissions;
      std::intptr_t offset = 0;
      fields >> range >> permissions >> std::hex >> offset >> part.device >> std::dec >> part.inode;
      std::getline(fields >> std::ws, part.path);
      part.origin = begin - offset;
      part.is_shared = permissions.ends_with('s');
      if (part.inode != 0) found[i].push_back(std::move(part));
    }
  }
  return found;
}

bool share_file_bytes(const ArrayView& written, const Mapping& to, ArrayView other,
                      const Mapping& from) {
  const std::intptr_t shift = to.origin - from.origin;
  if (!to.is_shared || to.inode != from.inode || to.device != from.device || shift == 0 ||
      from.begin + shift >= to.end || from.end + shift <= to.begin) {
    return false;
  }
  other.data = reinterpret_cast<void*>(reinterpret_cast<std::intptr_t>(other.data) + shift);
  return share_bytes(written, other);
}

}  // namespace

void refuse_second_mappings(const Call& call) {
  std::vector<ArrayView> arrays(call.inputs.begin(), call.inputs.end());
  arrays.insert(arrays.end(), call.outputs.begin(), call.outputs.end());
  const std::vector<std::vector<Mapping>> mappings = mappings_of(arrays);
  const std::size_t inputs = call.inputs.size();
  for (std::size_t output = inputs; output < arrays.size(); ++output) {
    for (const Mapping& to : mappings[output]) {
      for (std::size_t other = 0; other < arrays.size(); ++other) {
        const auto overlaps = [&](const Mapping& from) {
          return share_file_bytes(arrays[output], to, arrays[other], from);
        };
        if (std::ranges::none_of(mappings[other], overlaps)) continue;
        fail("chunked: output {} and {} {} map the same part of {}: map it only once",
             output - inputs, other < inputs ? "input" : "output",
             other < inputs ? other : other - inputs, to.path);
      }
    }
  }
}

}  // namespace warpfuse::chunks
