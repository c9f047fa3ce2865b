// What a body asks of the GPU, and what it touches.
#include <algorithm>

#include "lower/packing.hpp"

namespace warpfuse {

namespace {

Demands demands_of(const Body& body) {
  Demands demands{static_cast<double>(body.points(body.all_axes())) * work_per_point(body)};
  for (const ValueId id : body.all<value::Apply, value::Reduced>()) {
    // A float argument is a float64 too, but is converted only once.
    demands.float64 |= body.values[id].dtype == float64 && body.values[id].axes != 0;
  }
  for (const ValueId id : body.all<value::Load, value::Store>()) {
    const Access& access = *body.values[id].access();
    const Packing vectors{.pack_size = vector_bytes / static_cast<int>(itemsize(access.dtype))};
    demands.unaligned |= body.streams(id) && access.index.strides[body.inner] == 1 &&
                         body.axes[body.inner].length >= vectors.pack_size &&
                         !vectors.aligns(body, access);
  }
  return demands;
}

/// A thread may overwrite what it alone reads. A row's result is read by the row's whole team, but
/// the merge that comes between orders them, unless there is a second pass.
bool spares(const Body& body, ValueId store, const Access& read) {
  const auto& [to, update] = *body.values[store].as<value::Store>();
  return read.index == to.index && itemsize(read.dtype) == itemsize(to.dtype) &&
         read.array.offset == to.array.offset && to.index.terms.empty() && update == Update::set &&
         (body.passes == 1 || !body.per_row(store));
}

}  // namespace

void note_accesses(const Body& body, Step& step) {
  const std::vector<ValueId> stores = body.all<value::Store>();
  for (const ValueId id : stores) step.writes.push_back(body.values[id].access()->array);
  for (const ValueId load : body.all<value::Load>()) {
    const Access& from = *body.values[load].access();
    std::vector<int>& slots = step.reads.emplace_back(Read{from.array}).in_place_of;
    for (const ValueId id : stores) slots.push_back(body.values[id].access()->array.slot);
    for (const ValueId id : stores) {
      if (!spares(body, id, from)) std::erase(slots, body.values[id].access()->array.slot);
    }
  }
  for (const Window& window : body.windows) step.reads.push_back({window.start});
  if (!body.all<value::Draw>().empty()) step.writes.push_back({Slots::random_state});
}

Step step_of(const Body& body, std::string family) {
  return {.family = std::move(family),
          .bytes = body.bytes(),
          .flops = body.flops(),
          .demands = demands_of(body)};
}

}  // namespace warpfuse
