// What the forward and the backward kernels' sources have in common.
#pragma once

#include "kernels/attention/attention.hpp"
#include "lower/source.hpp"
#include "support.hpp"

namespace warpfuse {

constexpr int panel_width = 64;
constexpr int bookkeeping_bytes = 512;  // barriers, and what describes items and tiles
/// What the heads that run together read again and again should stay in L2.
constexpr std::int64_t section_bytes = 24 << 20;
constexpr const char* score_parameter = ", const PerLane<float, lanes>* sums";

/// The rules of a score are called at up to 256 places. Were a longer one inlined at each, the time
/// to compile would grow as the square of its length.
constexpr int max_inlined_instructions = 100;

/// Roughly the code that computes a value, with the paths that rarely run.
inline int instructions_for(const Body& body, ValueId result) {
  int total = 0;
  for (const ValueId id : body.needed_for({result}, [](ValueId) { return false; })) {
    const Value& value = body.values[id];
    if (value.is<value::Load, value::Divide, value::CheckedIndex>()) total += 4;
    const auto* apply = value.as<value::Apply>();
    if (apply == nullptr) continue;
    // Reducing a large angle takes far more code than the rest of a sine.
    const bool is_long = is_among(apply->op, {Op::sin, Op::cos, Op::tan}) || value.dtype == float64;
    total += info(apply->op).cost * (is_long ? 4 : 1);
  }
  return total;
}

inline void describe_rule(Source& source, std::string_view name, int rule, DType dtype,
                          std::string_view parameters = "", bool from_staging = false) {
  const ValueId result = source.body.results[rule - fused::first_rule];
  // The later rules are the producer's, which has too few registers for a call.
  const bool inlined =
      rule > fused::visible || instructions_for(source.body, result) <= max_inlined_instructions;
  source.result(name, result, dtype, parameters, from_staging, inlined);
}

inline void describe_input(KernelArguments& arguments, std::string name, TiledArray array,
                           int box_rows) {
  array.map.box_rows = box_rows;
  arguments.tiled(std::move(name), array.address, array.map, array.inner_batch);
}

/// A pointer, and the strides of the first four axes.
inline void describe_result(KernelArguments& arguments, const std::string& name,
                            const Buffer& buffer, const Shape& shape) {
  arguments.from_slot(name, fmt::format("{}*", device_type(buffer.dtype)), buffer.address);
  Strides strides = *buffer.layout.strides_for(shape);
  strides.resize(4);
  arguments.numbers(name + "_strides", strides);
}

inline void describe_counter(KernelArguments& arguments, const AttentionArrays& arrays) {
  arguments.from_slot("taken", "int*", arrays.taken.value_or(Address{}));
  arguments.number("shares_items", bool_, std::int64_t{arrays.taken.has_value()});
}

}  // namespace warpfuse
