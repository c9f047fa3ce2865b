// The stencil family: maps that read an array at several places near each point.
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "graph/pads.hpp"
#include "kernels/family.hpp"
#include "kernels/stencil/tiling.hpp"
#include "lower/code.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// With more, as a lattice has, few values are read twice, and a thread has loads enough in flight.
constexpr int max_windows = 4;
constexpr int max_other_streams = 6;

/// Whether the body can be applied to its own result, at points past the edges too.
bool can_repeat(const Body& body) {
  const std::vector<ValueId> stores = body.all<value::Store>();
  const Window& window = body.windows[0];
  if (body.windows.size() > 1 || stores.size() > 1 || window.start != Address{Slots::input(0)} ||
      window.row != nullptr || window.dtype != body.values[stores[0]].access()->dtype ||
      window.strides != row_major_strides(window.lengths) ||
      !std::ranges::equal(window.lengths, body.axes, {}, {}, &Body::Axis::length) ||
      std::ranges::count(window.edges, Edge::nearest) > 0 ||
      !body.all<value::CheckedIndex>().empty()) {
    return false;
  }
  // Past an edge that repeats the array, a pack's elements need not be neighbours in it.
  const Edge edge = window.edges.back();
  const bool keeps_packs =
      !repeats_array(edge) || (edge == Edge::wrap && window.alignment == vector_bytes &&
                               window.lengths.back() % vector_size(body) == 0);
  return std::ranges::all_of(body.all<value::Load, value::Position>(), [&](ValueId id) {
    const Access* access = body.values[id].access();
    return (keeps_packs || !body.varies(id)) &&
           (access == nullptr ||
            (access->array.slot != window.start.slot && access->index.terms.empty()));
  });
}

void describe_windows(Source& source, const StencilTiling& tiling) {
  KernelArguments& arguments = source.arguments;
  Code code(source);
  for (int w = 0; const Window& window : source.body.windows) {
    const auto number = [&](std::string_view name, DType dtype, Number value) {
      return arguments.number(fmt::format("{}{}", name, w), dtype, value);
    };
    const auto stride = [&](int axis, DType dtype) {
      return axis < 0 ? "0" : number(fmt::format("pitch{}_", axis), dtype, window.strides[axis]);
    };
    const auto rim = [&](int axis) -> std::string {
      if (axis < 0) return "{1, 0, -1, -1}";
      const auto [sign, below, above] = Rim::of(window.edges[axis], window.lengths[axis]);
      std::vector<std::string> fields;
      for (const std::int64_t field : {window.lengths[axis], sign, below, above}) {
        fields.push_back(number(fmt::format("rim{}_{}_", axis, fields.size()), int32, field));
      }
      return fmt::format("{{{}}}", fmt::join(fields, ", "));
    };
    std::vector<std::string> fields{
        arguments.from_slot(fmt::format("window{}", w), "const Element*", window.start)};
    for (int axis = 0; axis < tiling.z.axis; ++axis) {
      fields[0] += fmt::format(" + at[{}] * {}", axis, stride(axis, int64));
    }
    if (window.row != nullptr) {
      const auto [row, pitch] = window.row_offset;
      code.load_for({row});
      fields[0] += fmt::format(" + {} * {}", code.use(row), number("row_pitch", int64, pitch));
    }
    if (window.fill != nullptr) code.load_for({window.fill_value});
    const std::string fill = window.fill != nullptr ? fmt::format("convert<Value<Element>>({})",
                                                                  code.use(window.fill_value))
                                                    : "{}";
    fields.insert(fields.end(), {stride(tiling.z.axis, int64), stride(tiling.y.axis, int32),
                                 rim(tiling.z.axis), rim(tiling.y.axis), rim(tiling.x.axis), fill});
    code.line(fmt::format("found[{}] = {{{}}};", w++, fmt::join(fields, ", ")));
  }
  source.function("void open(const At& at, Window<Element>* found)", code);
}

/// All of the result, if it has no fixed edges.
void describe_interior(Source& source) {
  const Body& body = source.body;
  std::vector<std::string> tests;
  for (int axis = 0; const auto& [first, last] : body.interior) {
    tests.push_back(fmt::format("axis == {} ? position >= {} && position <= {} : ", axis,
                                source.arguments.number(fmt::format("first{}", axis), int32, first),
                                source.arguments.number(fmt::format("last{}", axis), int32, last)));
    ++axis;
  }
  Code code(source);
  code.line(fmt::format("return {}true;", fmt::join(tests, "")));
  source.function("bool is_interior(int axis, int position)", code);
}

void describe_patch(Source& source, const StencilTiling& tiling) {
  const std::int64_t end = round_up(tiling.x.length, tiling.packing.pack_size);
  source.constant("planes", static_cast<int>(tiling.segment));
  source.flag("whole_packs", std::ranges::all_of(source.body.windows, [&](const Window& window) {
                return window.lengths.back() >= end;
              }));
}

void describe_march(Source& source, const StencilTiling& tiling) {
  source.resident_blocks = tiling.resident;
  source.constant("first_shared", tiling.first_shared);
  source.constant("last_shared", tiling.last_shared);
  source.constant("levels", tiling.levels);
  source.constant("ahead", tiling.ahead);
  source.constant("unroll", tiling.unroll);
  source.constant("stale_packs", tiling.stale_packs(tiling.x.before));
  source.constant("stale_rows", (tiling.levels - 1) * tiling.y.before);
  source.constant("tile_packs", tiling.tile_packs());
  source.constant("tile_rows", tiling.tile_rows());
  source.constant("shared_bytes", tiling.shared_bytes);
  source.flag("mirrors", tiling.mirrors);
  source.arguments.number("segment", int32, tiling.segment);
}

KernelCall stencil_kernel(const Body& body, const StencilTiling& tiling) {
  const Shape blocks = tiling.blocks(body);
  Source source(body, tiling.packing, blocks);
  source.alias("Element", device_type(body.windows[0].dtype));
  for (const auto& [name, along] : {std::pair('z', tiling.z), {'y', tiling.y}, {'x', tiling.x}}) {
    source.constant(fmt::format("{}_axis", name), along.axis);
    source.constant(fmt::format("{}_before", name), along.before);
    source.constant(fmt::format("{}_after", name), along.after);
    source.arguments.number(fmt::format("{}_length", name), int32, along.length);
  }
  source.constant("windows", static_cast<int>(body.windows.size()));
  source.constant("across", tiling.across);
  source.constant("down", tiling.down);
  source.constant("rows", tiling.rows);
  source.flag("aligned", tiling.aligned);
  source.flag("fills", std::ranges::any_of(body.windows, [](const Window& window) {
                return window.fill != nullptr;
              }));
  tiling.marches ? describe_march(source, tiling) : describe_patch(source, tiling);
  describe_windows(source, tiling);
  describe_interior(source);

  constexpr std::string_view taps = ", const auto& taps";
  source.print_pass(0, "", taps);
  if (tiling.levels > 1) {
    const Value& store = body.values[body.all<value::Store>()[0]];
    source.result("next", store.operands[0], store.dtype, taps);
  }
  const int threads = tiling.across * tiling.down;
  const std::string skeleton = tiling.marches ? "march" : "patch";
  KernelCall call = source.finish(skeleton, "run_" + skeleton, threads);
  call.launch = {element_count(blocks), threads, 1, tiling.shared_bytes};
  return call;
}

/// A quick test of a body with no windows, which most maps fail.
bool may_be_stencil(const Body& plain) {
  if (plain.reduced_axes() != 0) return false;
  std::set<Address> arrays;
  return std::ranges::any_of(plain.all<value::Load>(), [&](ValueId id) {
    return !arrays.insert(plain.values[id].access()->array).second;
  });
}

/// None if the plain map kernel suits the body better. If the body turns input 0 into a result of
/// the same shape, the step may apply it several times (temporal blocking).
std::vector<Choice> stencil_choices(const Task& task) {
  if (!task.body || !may_be_stencil(*task.body)) return {};
  std::optional<Body> lowered = lower_stencil(task.group, task.around);
  if (!lowered) return {};
  Body& body = *lowered;
  arrange_stencil(body);
  const auto streams = [&](ValueId id) { return body.streams(id); };
  if (body.windows.size() > max_windows ||
      std::ranges::count_if(body.all<value::Load>(), streams) > max_other_streams) {
    return {};
  }
  const bool repeats = task.time_steps > 1 && can_repeat(body);
  const auto tiling = tile_stencil(body, repeats ? task.time_steps : 1, task.gpu);
  if (!tiling) return {};
  Step step = step_of(body, "map");
  note_accesses(body, step);
  step.flops *= tiling->levels;
  step.demands.instructions *= tiling->levels;
  step.demands.unaligned |= !tiling->aligned;
  step.time_steps = tiling->levels;
  step.call = stencil_kernel(body, *tiling);
  return {
      {memory_clocks(task.body->bytes()) / tiling->levels, [step] { return std::vector{step}; }}};
}

}  // namespace

extern const Family stencil_family{.choices = stencil_choices};

}  // namespace warpfuse
