// Holding each array of a call only while steps use it. A backward pass then frees what it has
// saved as it goes, and its gradients take that memory.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "step/step.hpp"
#include "warpfuse/program.hpp"

namespace warpfuse {

/// Owns a call's memory. Whatever it gives or takes back is ordered by the call's stream.
class Keeper {
 public:
  virtual ~Keeper() = default;
  /// Whether nothing needs the input's values after the call, so that its memory may be reused.
  virtual bool is_donated(int input) const = 0;
  /// For an output that the call gives no memory: aligned to `vector_bytes`. It lies `over` a
  /// donated input of its type and extent, if that is given.
  virtual void* make_output(int index, std::optional<int> over) = 0;
  /// No step that is still to be queued reads this input.
  virtual void drop_input(int index) = 0;
  /// Aligned to `workspace_alignment`.
  virtual std::shared_ptr<void> make_room(std::int64_t bytes) = 0;
};

/// The first and last step that uses each of a plan's arrays.
class Lifetimes {
 public:
  Lifetimes() = default;
  explicit Lifetimes(const Plan& plan);

  /// Gets a step's number, and all that it may read and write.
  using Queue =
      std::function<void(std::size_t, std::span<const ArrayView>, std::span<const ArrayView>)>;
  /// Calls `queue` for each step, once `words` has the outputs and rooms that it uses. An output
  /// that no step writes is never made.
  void follow(const Call& call, Keeper& keeper, std::span<std::uint64_t> words,
              const Queue& queue) const;

 private:
  /// An output or a room that a step is the first to use.
  struct Fresh {
    int index = 0;
    std::vector<int> may_overwrite;  // inputs that the step is the last to read, and in place
  };
  struct Turn {
    std::vector<int> dropped;  // inputs, before the step
    std::vector<Fresh> outputs, rooms;
    std::vector<int> freed;  // rooms, after it
  };
  void share_small_rooms(std::int64_t most_bytes);

  Slots slots_;
  std::vector<Turn> turns_;               // one for each step
  std::vector<std::int64_t> room_bytes_;  // the last is of the room that the small ones share
  std::vector<Address> shared_;           // each small room's slot, and its offset in that one
};

}  // namespace warpfuse
