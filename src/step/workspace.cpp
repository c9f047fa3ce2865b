#include "step/workspace.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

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
  outlived_by_.push_back(std::numeric_limits<std::size_t>::max());
  if (__builtin_add_overflow(offset, bytes, &bytes) || bytes > std::int64_t{1} << 60) {
    fail("the intermediate arrays need more than 2^60 bytes");
  }
  end_ = std::max(end_, bytes);
  return address;
}

void Workspace::release(Address address) {
  const auto [offset, bytes] = rooms_[address.slot - first_slot_];
  outlived_by_[address.slot - first_slot_] = rooms_.size();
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

void Workspace::compact() {
  constexpr std::size_t max_rooms = 8192;  // the time grows as their square
  if (rooms_.size() > max_rooms) return;
  std::vector<std::size_t> by_size(rooms_.size()), by_offset;
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater(), [&](std::size_t i) { return rooms_[i].bytes; });
  std::vector<Room> moved = rooms_;
  const auto offset_of = [&](std::size_t i) { return moved[i].offset; };
  const auto end_of = [&](std::size_t i) {
    return round_up(moved[i].offset + moved[i].bytes, workspace_alignment);
  };
  std::int64_t end = 0;
  for (const std::size_t room : by_size) {
    auto& [offset, bytes] = moved[room];
    offset = 0;
    for (const std::size_t other : by_offset) {
      if (offset + bytes <= moved[other].offset) break;
      if (room < outlived_by_[other] && other < outlived_by_[room])
        offset = std::max(offset, end_of(other));
    }
    end = std::max(end, end_of(room));
    if (end >= end_) return;
    by_offset.insert(std::ranges::upper_bound(by_offset, offset, {}, offset_of), room);
  }
  rooms_ = std::move(moved);
  end_ = end;
}

}  // namespace warpfuse
