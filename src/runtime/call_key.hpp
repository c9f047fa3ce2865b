#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <string_view>
#include <vector>

#include "step/step.hpp"
#include "warpfuse/program.hpp"

namespace warpfuse {

/// Throws if a Spec stands where the call needs an array.
void require_arrays(const Call& call);

/// A call's Signature, flattened so that a warm call finds its plan without touching the heap.
class CallKey {
 public:
  /// Throws unless the call suits the function. With no outputs, it has fresh ones. The key is for
  /// plans on `device`, and refers to `graph`.
  CallKey(const Graph& graph, const std::vector<Spec>& outputs, const Call& call,
          const void* device = nullptr);

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(words_[0])};
  }
  Signature signature() const;

 private:
  /// The addresses between which an array lies.
  struct Range {
    std::intptr_t begin, end;
    const ArrayView* array;
    bool is_output;
    std::int64_t index;
  };

  void add_placement(const ArrayView& array, bool is_output, std::int64_t index);
  void find_overlaps(const Call& call);

  const std::vector<Spec>& inputs_;
  const std::vector<Spec>& outputs_;
  std::array<std::byte, 4096> buffer_;
  std::pmr::monotonic_buffer_resource memory_{buffer_.data(), buffer_.size()};
  // The device; the two options; for each array its alignment, which is negated if its strides
  // follow; and three words for each Overlap.
  std::pmr::vector<std::int64_t> words_{&memory_};
  std::pmr::vector<Range> ranges_{&memory_};
};

}  // namespace warpfuse
