#include "kernels/map/map.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <set>

#include "lower/lower.hpp"
#include "lower/source.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The one value that says whether anything needs the body's stores, if there is one.
ValueId gate_of(const Body& body) {
  std::set<ValueId> gates;
  for (const ValueId id : body.all<value::Store>()) {
    const Value& stored = body.values[body.values[id].operands[0]];
    const auto* apply = stored.as<value::Apply>();
    gates.insert(apply != nullptr && apply->op == Op::if_needed ? stored.operands[1] : no_value);
  }
  const ValueId gate = gates.size() == 1 ? *gates.begin() : no_value;
  return gate != no_value && body.values[gate].axes == 0 ? gate : no_value;
}

KernelCall flat_kernel(const Body& body, const Packing& packing) {
  constexpr int threads = 256;
  const int unroll = choose_unroll(body, packing, 32);
  const Shape steps = packing.steps(body);
  const std::int64_t packs = element_count(steps);

  Source source(body, packing, steps);
  source.arguments.number("packs", packing.index, packs);
  source.print_pass(0, "", "");
  if (const ValueId gate = gate_of(body); gate != no_value) source.result("is_needed", gate, bool_);
  KernelCall call = source.finish("map", fmt::format("run_map<{}, {}>", threads, unroll), threads);
  call.launch = {ceil_div(packs, threads * unroll), threads};
  // More would take registers from the kernel that it rides with.
  const bool is_light =
      work_per_point(body) <= 32 && body.all<value::Load, value::Store>().size() <= 8;
  if (is_light) call.riding_threads = packs;
  return call;
}

/// An inner axis of length 2, as an interleaved RoPE or a pixel shuffle has, would make packs of
/// two. So a point takes both of its elements, and packs lie along the next axis.
std::optional<KernelCall> pairing_kernel(const Task& task, const Body& plain) {
  const auto is_plain = [&](ValueId id) {
    const Access& to = *plain.values[id].access();
    return plain.streams(id) && plain.moves_packs(id) && to.index.strides[plain.inner] == 1 &&
           to.index.terms.empty() && to.guard == no_value && !to.misaligned();
  };
  if (plain.axes[plain.inner].length != 2 || task.group.writes[0]->is<kind::Scatter>() ||
      !std::ranges::all_of(plain.all<value::Store>(), is_plain)) {
    return {};
  }
  std::optional<Body> body = lower_pairs(task.group, task.around);
  if (!body) return {};
  arrange(*body);
  const std::int64_t most = std::max(vector_size(*body) / 2, 1);
  const Packing packing{
      .pack_size = static_cast<int>(std::gcd(most, body->axes[body->inner].length)),
      .index = index_type(*body),
      .pairs = true};
  const auto is_dense = [&](ValueId id) {
    if (body->values[id].is<value::Store>()) return packing.partner(*body, id) != no_value;
    return std::abs(body->values[id].index()->strides[body->inner]) <= 2;
  };
  const bool gains = packing.pack_size > 1 &&
                     std::ranges::all_of(body->all<value::Load, value::Store>(), is_dense);
  return gains ? std::optional(flat_kernel(*body, packing)) : std::nullopt;
}

std::vector<Step> map_steps(const Task& task, const Body& body) {
  Step step = step_of(body, "map");
  note_accesses(body, step);
  std::optional<KernelCall> chosen = pairing_kernel(task, body);
  std::optional<KernelCall> tiled = chosen ? std::nullopt : transposing_kernel(body);
  KernelCall call = chosen  ? std::move(*chosen)
                    : tiled ? std::move(*tiled)
                            : flat_kernel(body, choose_packing(body));
  const bool batches = !tiled && call.launch.blocks < 1 << 24;
  step.sharing = batches ? Step::Sharing::launch : Step::Sharing::order;
  step.call = std::move(call);
  return {std::move(step)};
}

std::vector<Choice> map_choices(const Task& task) {
  if (!task.body || task.body->reduced_axes() != 0) return {};
  return {{memory_clocks(task.body->bytes()), [&] { return map_steps(task, *task.body); }}};
}

}  // namespace

extern const Family map_family{.choices = map_choices, .merge = batch_maps, .ride = add_rider};

}  // namespace warpfuse
