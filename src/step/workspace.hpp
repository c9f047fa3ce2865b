#pragma once

#include <map>

#include "step/step.hpp"

namespace warpfuse {

/// Lays a plan's intermediates out in one allocation, reusing the room of those that are dead.
class Workspace {
 public:
  /// Each room gets a slot of its own, so a call may also allocate them one by one.
  explicit Workspace(int first_slot) : first_slot_(first_slot) {}

  Address allocate(std::int64_t bytes);
  void release(Address address);

  /// Room that lasts until `release_scratch`.
  Address scratch(std::int64_t bytes) { return scratch_.emplace_back(allocate(bytes)); }
  void release_scratch();

  /// Once all rooms are known, lays them out again from the largest down, if that takes less.
  void compact();

  std::int64_t bytes() const { return end_; }
  const std::vector<Room>& rooms() const { return rooms_; }

 private:
  int first_slot_;
  std::vector<Room> rooms_;
  std::vector<std::size_t> outlived_by_;  // by room: the first that is allocated after its release
  std::map<std::int64_t, std::int64_t> gaps_;  // sizes, by offset
  std::vector<Address> scratch_;
  std::int64_t end_ = 0;
};

}  // namespace warpfuse
