#include "runtime/call_key.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/layout.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

void check_arrays(std::string_view role, std::span<const ArrayView> arrays,
                  const std::vector<Spec>& specs) {
  if (arrays.size() != specs.size()) {
    fail("the function has {} {}s, but the call has {}", specs.size(), role, arrays.size());
  }
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const ArrayView& array = arrays[i];
    if (array.dtype != specs[i].dtype || !std::ranges::equal(array.shape, specs[i].shape)) {
      fail("{} {} must be {}{}, not {}{}", role, i, name(specs[i].dtype), specs[i].shape,
           name(array.dtype), array.shape);
    }
    if (array.location && array.data == nullptr && element_count(specs[i].shape) > 0) {
      fail("{} {} has shape {} but a null address", role, i, array.shape);
    }
  }
}

void check_writable(std::span<const ArrayView> outputs) {
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].read_only) fail("output {} is read-only", i);
    if (overlaps_itself(outputs[i])) {
      fail("output {} overlaps itself: shape {}, strides {}", i, outputs[i].shape,
           outputs[i].strides);
    }
  }
}

}  // namespace

void require_arrays(const Call& call) {
  for (const auto arrays : {call.inputs, call.outputs}) {
    for (const ArrayView& array : arrays) {
      if (array.location) continue;
      fail(
          "a call needs arrays, but {}{} is a spec; only explain, profile, precompile and "
          "prepare take those",
          name(array.dtype), array.shape);
    }
  }
}

CallKey::CallKey(const Graph& graph, const std::vector<Spec>& outputs, const Call& call,
                 const void* device)
    : inputs_(graph.inputs), outputs_(outputs) {
  check_arrays("input", call.inputs, inputs_);
  if (!call.outputs.empty()) check_arrays("output", call.outputs, outputs_);
  if (std::ssize(call.scalars) != graph.scalar_count) {
    fail("the function has {} float arguments, but the call has {}", graph.scalar_count,
         call.scalars.size());
  }
  words_.reserve(64);
  words_.push_back(reinterpret_cast<std::intptr_t>(device));
  words_.push_back(call.options.deterministic ? 1 : 0);
  words_.push_back(call.options.portable ? 1 : 0);
  ranges_.reserve(call.inputs.size() + call.outputs.size());
  for (int i = 0; i < std::ssize(call.inputs); ++i) add_placement(call.inputs[i], false, i);
  for (int i = 0; i < std::ssize(call.outputs); ++i) add_placement(call.outputs[i], true, i);
  if (call.outputs.empty()) words_.insert(words_.end(), outputs_.size(), vector_bytes);
  check_writable(call.outputs);
  find_overlaps(call);
}

void CallKey::add_placement(const ArrayView& array, bool is_output, std::int64_t index) {
  const Extent bytes = extent(array);
  const bool has_memory = !bytes.empty() && array.location;
  const auto address = has_memory ? reinterpret_cast<std::intptr_t>(array.data) : 0;
  if (has_memory) {
    ranges_.push_back({address + bytes.begin, address + bytes.end, &array, is_output, index});
  }
  const std::int64_t bits = address | vector_bytes;
  const std::int64_t alignment = bits & -bits;
  if (is_row_major(array)) return words_.push_back(alignment);
  words_.push_back(-alignment);
  for (std::size_t axis = 0; axis < array.shape.size(); ++axis) {
    words_.push_back(array.shape[axis] == 1 ? 0 : array.strides[axis]);
  }
}

void CallKey::find_overlaps(const Call& call) {
  // Sorted, so that a call with hundreds of arrays does not compare every pair.
  std::ranges::sort(ranges_, {}, &Range::begin);
  std::pmr::vector<std::array<std::int64_t, 3>> overlaps(&memory_);
  for (auto a = ranges_.begin(); a != ranges_.end(); ++a) {
    for (auto b = a + 1; b != ranges_.end() && b->begin < a->end; ++b) {
      if (!a->is_output && !b->is_output) continue;
      const bool identical = same_elements(*a->array, *b->array);
      if (!identical && !share_bytes(*a->array, *b->array)) continue;
      if (a->is_output && b->is_output) {
        fail("outputs {} and {} overlap", std::min(a->index, b->index),
             std::max(a->index, b->index));
      }
      const auto [output, input] = a->is_output ? std::pair(a, b) : std::pair(b, a);
      overlaps.push_back({output->index, input->index, identical ? 1 : 0});
    }
  }
  // A spec has no memory. If it has an address, that only says which spec it is.
  for (const ArrayView& output : call.outputs) {
    if (output.location || output.data == nullptr || extent(output).empty()) continue;
    for (const ArrayView& input : call.inputs) {
      if (input.data != output.data) continue;
      overlaps.push_back({&output - call.outputs.data(), &input - call.inputs.data(), 1});
    }
  }
  std::ranges::sort(overlaps);
  for (const auto& overlap : overlaps) words_.insert(words_.end(), overlap.begin(), overlap.end());
}

Signature CallKey::signature() const {
  auto word = words_.begin() + 1;
  const auto next_placement = [&](const Spec& spec) {
    const auto alignment = static_cast<int>(*word++);
    Placement placement{row_major_strides(spec.shape), std::abs(alignment)};
    for (std::size_t axis = 0; alignment < 0 && axis < spec.shape.size(); ++axis, ++word) {
      if (spec.shape[axis] != 1) placement.strides[axis] = *word;
    }
    return placement;
  };
  Signature signature{.deterministic = *word++ != 0, .portable = *word++ != 0};
  for (const Spec& spec : inputs_) signature.inputs.push_back(next_placement(spec));
  for (const Spec& spec : outputs_) signature.outputs.push_back(next_placement(spec));
  for (; word != words_.end(); word += 3) {
    signature.overlaps.push_back(
        {static_cast<int>(word[0]), static_cast<int>(word[1]), word[2] != 0});
  }
  return signature;
}

}  // namespace warpfuse
