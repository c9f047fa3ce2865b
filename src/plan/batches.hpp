// Gives one launch to independent map steps that have one source, as an optimiser's do.
#pragma once

#include <map>
#include <set>

#include "lower/body.hpp"

namespace warpfuse {

class Batches {
 public:
  Batches(const Signature& signature, const Slots& slots);

  /// Says that step `number` is a map with this body.
  void offer(std::size_t number, const Body& body);
  /// That step stays where it is, and none moves past it.
  void pin(std::size_t number) { runs_.erase(number); }

  std::vector<Step> merged(std::vector<Step> steps) const;

 private:
  std::multimap<int, int> overlapped_;  // inputs, by an output; both as slots
  std::map<std::size_t, int> runs_;     // by step. The steps of a run can go in any order
  int run_ = 0;
  std::set<int> read_, written_;  // the slots of the latest run
};

}  // namespace warpfuse
