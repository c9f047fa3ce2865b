#include "plan/demands.hpp"

#include "lower/packing.hpp"

namespace warpfuse {

void Demands::add(const Demands& other) {
  instructions += other.instructions;
  float64 |= other.float64;
  unaligned |= other.unaligned;
}

Demands demands_of(const Body& body) {
  Demands demands{static_cast<double>(body.points(body.all_axes())) * work_per_point(body)};
  for (const ValueId id : body.all<value::Apply, value::Reduced>()) {
    // A float argument is a float64 too, but is converted only once.
    demands.float64 |= body.values[id].dtype == float64 && body.values[id].axes != 0;
  }
  for (const ValueId id : body.all<value::Load, value::Store>()) {
    const Access& access = *body.values[id].access();
    const Packing vectors{.lanes = vector_bytes / static_cast<int>(itemsize(access.dtype))};
    demands.unaligned |= body.streams(id) && access.index.strides[body.inner] == 1 &&
                         body.axes[body.inner].length >= vectors.lanes &&
                         !vectors.aligns(body, access);
  }
  return demands;
}

}  // namespace warpfuse
