// The order that needs least memory is too hard to find, and each quick rule has graphs that defeat
// it. So this tries a few, and measures them. None changes what a kernel does.
#include "plan/schedule.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <unordered_map>

namespace warpfuse {
namespace {

/// No group moves to free less, so small ones stay side by side, where they can share a launch.
constexpr double least_freed_bytes = 256 << 10;
/// Grouping's own order has readers follow their writers in L2, and is kept for a smaller gain.
constexpr double least_gain = 1.0 / 32;

using Order = std::vector<int>;

/// When the last readers of an intermediate run ahead of their turn.
enum class Haste : std::uint8_t {
  if_smaller,  // they free as much as they take
  if_few,      // whatever they take, as the first term of a total must
};

/// Groups, by their places in grouping's order, and the intermediates between them.
struct Dependencies {
  struct Job {
    std::set<int> before;
    std::vector<int> after;
    std::set<int> reads;  // intermediates
    std::vector<int> makes;
    bool is_elementwise = false;  // so it may write over what it reads for the last time
  };
  struct Array {
    double bytes = 0;
    std::vector<int> readers;
  };
  std::vector<Job> jobs;
  std::vector<Array> arrays;

  Dependencies(const std::vector<Group>& groups, const Storage& storage, const Signature& signature,
               const Slots& slots)
      : jobs(groups.size()) {
    std::multimap<int, int> overlapped;  // inputs, by an output; both as slots
    for (const Overlap& overlap : signature.overlaps)
      overlapped.emplace(slots.output(overlap.output), Slots::input(overlap.input));
    std::unordered_map<const Node*, int> writers, numbers;
    std::map<int, std::vector<int>> slot_readers;
    for (int id = 0; id < std::ssize(groups); ++id) {
      Job& job = jobs[id];
      for (const Node* node : groups[id].reads) {
        if (writers.contains(node)) job.before.insert(writers[node]);
        if (!numbers.contains(storage.owner(node))) continue;
        const int array = numbers[storage.owner(node)];
        if (job.reads.insert(array).second) arrays[array].readers.push_back(id);
      }
      for (const Node* node : groups[id].writes) {
        writers[node] = id;
        job.is_elementwise |= node->is<kind::Map, kind::Materialize>();
        const Node* owner = storage.owner(node);
        if (storage.arguments.contains(owner)) {
          const auto [first, last] = overlapped.equal_range(storage.planned(owner).address.slot);
          for (auto entry = first; entry != last; ++entry)
            job.before.insert(slot_readers[entry->second].begin(),
                              slot_readers[entry->second].end());
        } else if (numbers.emplace(owner, arrays.size()).second) {
          job.makes.push_back(numbers[owner]);
          arrays.push_back({static_cast<double>(node->size()) * itemsize(node->dtype)});
        }
      }
      for (const Node* node : groups[id].reads) {
        if (node->is<kind::Input>()) slot_readers[storage.planned(node).address.slot].push_back(id);
      }
      for (const int earlier : job.before) jobs[earlier].after.push_back(id);
    }
  }

  double bytes_made(int id) const {
    double bytes = 0;
    for (const int array : jobs[id].makes) bytes += arrays[array].bytes;
    return bytes;
  }

  std::vector<int> reader_counts() const {
    std::vector<int> counts;
    counts.reserve(arrays.size());
    for (const Array& array : arrays) counts.push_back(static_cast<int>(array.readers.size()));
    return counts;
  }

  double peak_bytes(const Order& order) const {
    std::vector<int> readers = reader_counts();
    double live = 0, peak = 0;
    for (const int id : order) {
      double freed = 0, reused = 0;
      for (const int array : jobs[id].reads) {
        if (--readers[array] > 0) continue;
        const double bytes = arrays[array].bytes;
        freed += bytes;
        const auto fits = [&](int made) { return arrays[made].bytes == bytes; };
        if (jobs[id].is_elementwise && std::ranges::any_of(jobs[id].makes, fits))
          reused = std::max(reused, bytes);
      }
      live += bytes_made(id);
      peak = std::max(peak, live - reused);
      live -= freed;
    }
    return peak;
  }

  /// Depth first, starting with the chain that writes most. A total then sets the order of its
  /// terms, and so of the chunks that they come from.
  Order by_longest_chains() const {
    std::vector<double> lengths(jobs.size());
    Order stack;
    for (int id = 0; id < std::ssize(jobs); ++id) {
      for (const int earlier : jobs[id].before)
        lengths[id] = std::max(lengths[id], lengths[earlier]);
      double bytes = bytes_made(id);
      for (const int array : jobs[id].reads) bytes = std::max(bytes, arrays[array].bytes);
      lengths[id] += bytes;
      if (jobs[id].after.empty()) stack.push_back(id);
    }
    const auto put_longest_on_top = [&](std::size_t first) {
      std::ranges::sort(stack.begin() + static_cast<std::ptrdiff_t>(first), stack.end(), {},
                        [&](int id) { return std::pair(lengths[id], -id); });
    };
    put_longest_on_top(0);
    Order order;
    std::vector<bool> entered(jobs.size()), done(jobs.size());
    while (!stack.empty()) {
      const int id = stack.back();
      if (entered[id]) {
        if (!done[id]) order.push_back(id);
        done[id] = true;
        stack.pop_back();
        continue;
      }
      entered[id] = true;
      const std::size_t first = stack.size();
      stack.insert(stack.end(), jobs[id].before.begin(), jobs[id].before.end());
      put_longest_on_top(first);
    }
    return order;
  }
};

/// Follows an order, but that the readers of an intermediate may all run as soon as all of them
/// can.
class Hastened {
 public:
  Hastened(const Dependencies& graph, Haste haste)
      : graph_(graph),
        haste_(haste),
        done_(graph.jobs.size()),
        readers_(graph.reader_counts()),
        blocked_readers_(readers_) {
    for (const Dependencies::Job& job : graph.jobs) waits_.push_back(job.before.size());
  }

  Order follow(const Order& order) && {
    for (const int id : order) {
      run(id);
      while (!freeable_.empty()) {
        const int array = freeable_.back();
        freeable_.pop_back();
        if (!is_worth_freeing(array)) continue;
        for (const int reader : graph_.arrays[array].readers) run(reader);
      }
    }
    return std::move(order_);
  }

 private:
  static constexpr int few_readers = 3;

  void run(int id) {
    if (done_[id]) return;
    done_[id] = true;
    order_.push_back(id);
    for (const int array : graph_.jobs[id].reads) {
      if (--readers_[array] == 1 && blocked_readers_[array] == 0) freeable_.push_back(array);
    }
    for (const int later : graph_.jobs[id].after) {
      if (--waits_[later] > 0) continue;
      for (const int array : graph_.jobs[later].reads) {
        if (--blocked_readers_[array] == 0) freeable_.push_back(array);
      }
    }
  }

  bool is_worth_freeing(int array) const {
    double freed = graph_.arrays[array].bytes, taken = 0;
    for (const int reader : graph_.arrays[array].readers) {
      if (done_[reader]) continue;
      taken += graph_.bytes_made(reader);
      for (const int other : graph_.jobs[reader].reads) {
        if (other != array && readers_[other] == 1) freed += graph_.arrays[other].bytes;
      }
    }
    return freed >= least_freed_bytes &&
           (freed >= taken || (haste_ == Haste::if_few && readers_[array] <= few_readers));
  }

  const Dependencies& graph_;
  Haste haste_;
  std::vector<bool> done_;
  std::vector<std::size_t> waits_;  // by job
  std::vector<int> readers_;        // by array: those still to run
  std::vector<int> blocked_readers_;
  std::vector<int> freeable_;  // arrays whose readers can all run
  Order order_;
};

}  // namespace

std::vector<Group> scheduled(std::vector<Group> groups, const Storage& storage,
                             const Signature& signature, const Slots& slots) {
  // Collectives keep their turns, and the work that runs beside them.
  if (std::ranges::any_of(storage.order, communicates)) return groups;
  const Dependencies graph(groups, storage, signature, slots);
  Order given(groups.size());
  std::iota(given.begin(), given.end(), 0);
  Order best = given;
  double least = graph.peak_bytes(best);
  for (const Order& start : {given, graph.by_longest_chains()}) {
    for (const Haste haste : {Haste::if_smaller, Haste::if_few}) {
      Order order = Hastened(graph, haste).follow(start);
      const double peak = graph.peak_bytes(order);
      if (least - peak < std::max(least * least_gain, least_freed_bytes)) continue;
      least = peak;
      best = std::move(order);
    }
  }
  std::vector<Group> ordered;
  ordered.reserve(groups.size());
  for (const int id : best) ordered.push_back(std::move(groups[id]));
  return ordered;
}

}  // namespace warpfuse
