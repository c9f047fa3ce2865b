#pragma once

#include <map>

#include "step/step.hpp"

namespace warpfuse {

/// Lays a plan's intermediates out in one allocation, reusing the room of those that are dead.
class Workspace {
 public:
  Address allocate(std::int64_t bytes);
  void release(Address address);

  /// Room that lasts until `release_scratch`.
  Address scratch(std::int64_t bytes) { return scratch_.emplace_back(allocate(bytes)); }
  void release_scratch();

  std::int64_t bytes() const { return end_; }

 private:
  std::map<std::int64_t, std::int64_t> used_;  // sizes, by offset
  std::map<std::int64_t, std::int64_t> gaps_;
  std::vector<Address> scratch_;
  std::int64_t end_ = 0;
};

}  // namespace warpfuse
