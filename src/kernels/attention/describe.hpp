// What the forward and the backward kernels' sources have in common.
#pragma once

#include "kernels/attention/attention.hpp"
#include "kernels/tiled.hpp"
#include "lower/source.hpp"
#include "support.hpp"

namespace warpfuse {

/// What the heads that run together read again and again should stay in L2.
constexpr std::int64_t section_bytes = 24 << 20;
constexpr const char* score_parameter = ", const PerElement<float, pack_size>* sums";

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

/// The value of a spliced port.
inline ValueId rule_of(const Node& kernel, const Body& rules, std::string_view name) {
  const std::vector<Port>& ports = kernel_info(kernel)->ports;
  const auto port = std::ranges::find(ports, name, &Port::name);
  return rules.results[std::ranges::count(ports.begin(), port, Port::Use::spliced, &Port::use)];
}

inline void describe_rule(Source& source, const Node& kernel, std::string_view name, DType dtype,
                          std::string_view parameters = "", bool from_staging = false) {
  const ValueId result = rule_of(kernel, source.body, name);
  // The rare rules are the producer's, which has too few registers for a call.
  const bool inlined = std::ranges::find(kernel_info(kernel)->ports, name, &Port::name)->rare ||
                       instructions_for(source.body, result) <= max_inlined_instructions;
  source.result(name, result, dtype, parameters, from_staging, inlined);
}

/// What happens between the scores and the weights.
inline void describe_weighting(Source& source, const Node& kernel) {
  const auto& config = *config_of<AttentionConfig>(kernel);
  source.flag("normalizes", config.normalization != Normalization::none);
  source.flag("blind_is_nan", config.normalization == Normalization::softmax);
  source.flag("drops", config.drops);
  source.flag("has_factor", !operand_at(kernel, "weight")->is<kind::Parameter>());
  describe_rule(source, kernel, "weight", float32, score_parameter);
  if (!config.drops) return;
  describe_rule(source, kernel, "seed", int64);
  describe_rule(source, kernel, "stream", int64);
  describe_rule(source, kernel, "threshold", int32);
}

/// A tensor map of the array at a port.
inline void describe_input(KernelArguments& arguments, const Task& task, std::string name,
                           std::string_view port, int box_rows) {
  const Node& kernel = *task.group.kernels[0];
  const NodePtr operand = operand_at(kernel, port);
  TiledArray array = *as_tiled(task.viewed(operand), operand->shape);
  array.map.box_rows = box_rows;
  arguments.tiled(std::move(name), array.address, array.map, array.inner_batch,
                  config_of<AttentionConfig>(kernel)->warp_specialized);
}

/// A pointer, and the strides of the first four axes.
inline void describe_result(KernelArguments& arguments, const std::string& name,
                            const Buffer& buffer, const Shape& shape) {
  arguments.from_slot(name, fmt::format("{}*", device_type(buffer.dtype)), buffer.address);
  Strides strides = *buffer.layout.strides_for(shape);
  strides.resize(4);
  arguments.numbers(name + "_strides", strides);
}

/// Warp-specialised blocks are persistent. Otherwise each item has its own.
inline std::int64_t blocks_for(std::int64_t items, const Node& kernel, const Gpu& gpu) {
  return config_of<AttentionConfig>(kernel)->warp_specialized
             ? std::min<std::int64_t>(items, gpu.sm_count)
             : items;
}

inline void describe_counter(KernelArguments& arguments, const Task& task) {
  const NodePtr taken = operand_at(*task.group.kernels[0], "taken");
  arguments.from_slot("taken", "int*", taken ? task.viewed(taken).address : Address{});
  arguments.number("shares_items", bool_, std::int64_t{taken != nullptr});
}

}  // namespace warpfuse
