#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

#include "process/lifetime.hpp"

namespace warpfuse {

/// Keeps the most recently used values. Any thread may call, and an evicted value lives on for
/// whoever still holds it.
template <class Value>
class BoundedCache {
 public:
  using Pointer = std::shared_ptr<const Value>;

  explicit BoundedCache(std::size_t capacity) : capacity_(capacity) {}

  Pointer find(std::string_view key) {
    const std::scoped_lock lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->value;
  }

  /// Returns the value that is kept: another thread's, if it came first.
  Pointer insert(std::string_view key, Pointer value) {
    Entries evicted;  // destroyed after the lock is released
    const std::scoped_lock lock(mutex_);
    if (const auto found = index_.find(key); found != index_.end()) return found->second->value;
    entries_.push_front({std::string(key), value});
    index_.emplace(entries_.front().key, entries_.begin());
    if (entries_.size() > capacity_) {
      index_.erase(entries_.back().key);
      evicted.splice(evicted.end(), entries_, std::prev(entries_.end()));
    }
    return value;
  }

 private:
  struct Entry {
    std::string key;
    Pointer value;
  };
  using Entries = std::list<Entry>;

  std::size_t capacity_;
  Mutex mutex_;
  Entries entries_;  // the most recently used first
  std::unordered_map<std::string_view, typename Entries::iterator> index_;
};

}  // namespace warpfuse
