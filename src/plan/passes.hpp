// The launches of one pass of a loop, at the addresses of the plan around it.
#pragma once

#include <set>

#include "kernels/family.hpp"

namespace warpfuse {

/// A Loop that also carries the slices which its products read, as its first states.
struct Prefetching {
  kind::Loop loop;
  Graph first;  // their first values, from the operands of the loop as it was
};
std::optional<Prefetching> with_prefetches(const Node& node);

/// The step of another plan, whose slots lie at these addresses of this one.
Step relocated(Step step, const std::vector<Address>& slots);

/// Removes the small steps that write only records, which lie in the slots `first` up to `end`, and
/// gives them. Nothing waits for those, so they can ride with the next pass.
std::vector<Step> take_late_records(Plan& pass, int first, int end);

/// Lets each small step ride with the nearest kernel that it is independent of. The steps change
/// nothing but what lies in the `written` slots.
void share_launches(std::vector<Step>& steps, const std::set<int>& written, Families families);

}  // namespace warpfuse
