#include "step/workspace.hpp"

#include <algorithm>

#include "support.hpp"

namespace warpfuse {

Address Workspace::allocate(std::int64_t bytes) {
  const Address address{first_slot_ + static_cast<int>(rooms_.size())};
  Room& room = rooms_.emplace_back(Room{.bytes = bytes});
  bytes = round_up(bytes, workspace_alignment);
  // The first gap that fits; one at the end always does, by growing.
  const auto gap = std::ranges::find_if(gaps_, [&](const auto& gap) {
    return gap.second >= bytes || gap.first + gap.second == end_;
  });
  std::int64_t offset = end_;
  if (gap != gaps_.end()) {
    offset = gap->first;
    if (gap->second > bytes) gaps_[offset + bytes] = gap->second - bytes;
    gaps_.erase(gap);
  }
  room.offset = offset;
  if (__builtin_add_overflow(offset, bytes, &bytes) || bytes > std::int64_t{1} << 60) {
    fail("the intermediate arrays need more than 2^60 bytes");
  }
  end_ = std::max(end_, bytes);
  return address;
}

void Workspace::release(Address address) {
  const auto [offset, bytes] = rooms_[address.slot - first_slot_];
  auto gap = gaps_.emplace(offset, round_up(bytes, workspace_alignment)).first;
  const auto absorb_next = [&](auto first) {
    const auto next = std::next(first);
    if (next == gaps_.end() || first->first + first->second != next->first) return;
    first->second += next->second;
    gaps_.erase(next);
  };
  absorb_next(gap);
  if (gap != gaps_.begin()) absorb_next(std::prev(gap));
}

void Workspace::release_scratch() {
  for (const Address address : scratch_) release(address);
  scratch_.clear();
}

}  // namespace warpfuse
