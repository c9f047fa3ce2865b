#pragma once

#include <map>
#include <set>

#include "step/step.hpp"

namespace warpfuse {

/// Follows a plan group by group, to find the outputs that would overwrite an input before its last
/// reader is done.
class OverlapCheck {
 public:
  OverlapCheck(const Signature& signature, const Slots& slots) : slots_(slots) {
    for (const Overlap& overlap : signature.overlaps)
      overlaps_.emplace(Slots::input(overlap.input), overlap);
  }

  /// Whether these are an input and an output that lie exactly on one another.
  bool same_memory(Address input, Address output) const {
    const auto [first, last] = overlaps_.equal_range(input.slot);
    return std::any_of(first, last, [&](const auto& entry) {
      return entry.second.identical && slots_.output(entry.second.output) == output.slot;
    });
  }

  /// With the step that lists what a group reads and writes.
  void add(const Step& step) {
    for (const auto& [array, in_place_of] : step.reads) {
      for (auto [entry, last] = overlaps_.equal_range(array.slot); entry != last; ++entry) {
        const int slot = slots_.output(entry->second.output);
        const bool is_spared = entry->second.identical && std::ranges::count(in_place_of, slot) > 0;
        const bool overwrites = std::ranges::count(step.writes, slot, &Address::slot) > 0;
        if (written_.contains(slot) || (overwrites && !is_spared))
          unsafe_.insert(entry->second.output);
      }
    }
    for (const Address& array : step.writes) written_.insert(array.slot);
  }

  const std::set<int>& unsafe_outputs() const { return unsafe_; }

 private:
  Slots slots_;
  std::multimap<int, Overlap> overlaps_;  // by the input's slot
  std::set<int> written_;                 // slots, by earlier steps
  std::set<int> unsafe_;
};

}  // namespace warpfuse
