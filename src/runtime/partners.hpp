#pragma once

#include "device/transport.hpp"

namespace warpfuse {

/// The groups that a loaded plan talks to. One thread at a time uses a group.
class Partners {
 public:
  Partners(const Plan& plan, Device& device, bool profiling);

  bool empty() const { return groups_.empty(); }
  Device::LibraryCall load(const OpaqueCall& collective) const;

  /// Begins a call. Only the plan's first waits for the answer.
  void compare(Stream stream) const;
  void join(Stream stream) const;

 private:
  struct Group {
    dist::Partner partner;
    std::shared_ptr<dist::Transport> transport;
    std::string collectives;
    mutable bool agreed = false;
  };
  std::vector<Group> groups_;
};

}  // namespace warpfuse
