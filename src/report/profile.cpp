#include "report/profile.hpp"

#include <algorithm>
#include <cstdint>
#include <functional>

#include "plan/plan.hpp"
#include "report/report.hpp"
#include "runtime/call_key.hpp"
#include "runtime/faults.hpp"
#include "runtime/layout.hpp"
#include "runtime/loaded_plan.hpp"
#include "runtime/location.hpp"
#include "support.hpp"
#include "warpfuse/jit.hpp"
#include "warpfuse/math.hpp"
#include "warpfuse/random.hpp"

namespace warpfuse {

Tensor made_up(const Spec& spec, int seed, Location location, const Options& options) {
  static const auto& fill = *new auto(jit([](std::int64_t size, DType dtype, int its_seed) {
    if (is_float(dtype)) return random::normal({size}, dtype, its_seed);
    return dtype == bool_ ? ones({size}, dtype) : zeros({size}, dtype);
  }));
  Options there = options;
  there.location = location;
  // Seeds 0 and 1 would be literals, and each compile a kernel of its own.
  return fill(element_count(spec.shape), spec.dtype, seed + 2, there).view(spec.shape);
}

Rehearsal::Rehearsal(const Graph& graph, const std::vector<Spec>& outputs, const Call& call)
    : graph_(graph),
      inputs_(call.inputs.begin(), call.inputs.end()),
      scalars_(call.scalars),
      outputs_(call.outputs.begin(), call.outputs.end()),
      options_(call.options),
      signature_(CallKey(graph, outputs, call).signature()) {
  const Location location = location_of(call);
  options_.location = location;
  device_ = device_at(location);
  if (device_ == nullptr) {
    fail("profile times kernels on a GPU, but {}; explain predicts the same report without one",
         call.location() ? "the arrays lie on the CPU" : "there is none here");
  }
  if (device_->capturing(options_.stream)) {
    fail("profile waits for the GPU, so it cannot be captured in a CUDA graph");
  }
  device_->synchronize();  // other work would count as ours
  raise_fault(*device_);

  mirror_outputs();
  const auto stand_in = [&](ArrayView& array, const Tensor& tensor) {
    array.data = tensor.data();
    array.location = location;
    made_.push_back(tensor.owner());
  };
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_[i].location) continue;
    stand_in(inputs_[i], made_up(graph.inputs[i], static_cast<int>(i), location, options_));
    made_up_inputs_ |= element_count(graph.inputs[i].shape) > 1;  // not for a seed alone
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (call.outputs.empty()) outputs_.push_back(ArrayView::of(outputs[i]));
    if (outputs_[i].location) continue;
    stand_in(outputs_[i], Tensor::empty(outputs[i].shape, outputs[i].dtype, location, options_));
  }
}

void Rehearsal::mirror_outputs() {
  struct Range {
    std::uintptr_t begin, end;
    ArrayView* array;
    bool is_output;
  };
  std::vector<Range> ranges;
  for (const bool is_output : {false, true}) {
    for (ArrayView& array : is_output ? outputs_ : inputs_) {
      const Extent bytes = extent(array);
      if (!array.location || bytes.empty()) continue;
      const auto address = reinterpret_cast<std::uintptr_t>(array.data);
      ranges.push_back({address + bytes.begin, address + bytes.end, &array, is_output});
    }
  }
  std::ranges::sort(ranges, {}, &Range::begin);

  // Each run of overlapping ranges moves as one.
  for (auto next = ranges.begin(); next != ranges.end();) {
    const auto first = next;
    std::uintptr_t end = first->end;
    for (; next != ranges.end() && next->begin < end; ++next) end = std::max(end, next->end);
    if (std::none_of(first, next, std::mem_fn(&Range::is_output))) continue;
    const std::size_t skew = first->begin % workspace_alignment;
    Mirror mirror{.original = reinterpret_cast<const std::byte*>(first->begin),
                  .bytes = end - first->begin,
                  .holds_input = !std::all_of(first, next, std::mem_fn(&Range::is_output))};
    mirror.memory = allocate(skew + mirror.bytes, *options_.location, options_);
    mirror.copy = static_cast<std::byte*>(mirror.memory.get()) + skew;
    for (const Range& range : std::span(first, next)) {
      range.array->data =
          mirror.copy + (static_cast<std::byte*>(range.array->data) - mirror.original);
      range.array->owner = nullptr;
    }
    mirrors_.push_back(std::move(mirror));
  }
}

void Rehearsal::restore_inputs() const {
  for (const Mirror& mirror : mirrors_) {
    if (mirror.holds_input)
      device_->queue_copy(mirror.copy, mirror.original, mirror.bytes, options_.stream);
  }
}

Report Rehearsal::profile() const {
  const Gpu gpu = as_measured(*options_.location, options_);
  const Plan plan = make_plan(graph_, signature_, gpu);
  const std::vector<StepRun> runs =
      LoadedPlan(plan, *device_, true).time(call(), [&] { restore_inputs(); });
  restore_inputs();  // masks are sampled from them
  device_->synchronize(options_.stream);
  raise_fault(*device_, options_.stream);
  Report report = describe_plan(plan, gpu, call(), device_, runs);
  report.made_up_inputs = made_up_inputs_;
  return report;
}

}  // namespace warpfuse
