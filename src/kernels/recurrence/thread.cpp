#include "kernels/recurrence/thread.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "support.hpp"

namespace warpfuse {
namespace {

/// The elements of a block lie at the same strides.
std::map<ValueId, ValueId> shared_strides(const Body& body) {
  std::map<std::pair<Address, Strides>, ValueId> firsts;
  std::map<ValueId, ValueId> alike;
  for (const ValueId id : body.all<value::Load, value::Store>()) {
    const Access& access = *body.values[id].access();
    alike[id] = firsts.try_emplace({access.array, access.index.strides}, id).first->second;
  }
  return alike;
}

/// The vector that an access could share, if it is of more than one element.
Run run_of(const LoopThread& thread, ValueId id, int depth) {
  const Access& access = *thread.body.values[id].access();
  const Affine& index = access.index;
  const int size = itemsize(access.dtype);
  Run run{id, std::gcd(access.alignment, vector_bytes) / size};
  if (access.guard != no_value || !index.terms.empty() || run.size < 2) return {};
  Strides strides = index.strides;
  if (std::abs(strides.back()) < run.size) {
    run.step = static_cast<int>(strides.back());
    strides.back() *= thread.reverse ? std::gcd(depth, thread.count()) : depth;
  }
  std::int64_t last = index.offset;
  for (int axis = 0; axis < std::ssize(strides); ++axis) {
    run.size = static_cast<int>(std::gcd(run.size, strides[axis]));
    last += std::max<std::int64_t>(index.strides[axis], 0) * (thread.body.axes[axis].length - 1);
  }
  run.offset = static_cast<int>(index.offset & (run.size - 1));
  // A batch's own vectors hold nothing else. Any other must end within the array.
  const bool is_own = run.step == 1 && run.offset == 0;
  const bool may_share = run.step == 0 || thread.body.values[id].is<value::Load>();
  return is_own || (may_share && round_up(last + 1, run.size) <= access.size) ? run : Run{};
}

std::map<ValueId, Run> runs_of(const LoopThread& thread, int pack_size, int depth) {
  const Body& body = thread.body;
  std::map<std::tuple<Address, Strides, std::int64_t>, std::map<ValueId, Run>> vectors;
  for (const ValueId id : body.all<value::Load, value::Store>()) {
    const Run run = run_of(thread, id, depth);
    const Access& access = *body.values[id].access();
    if (run.size > 1 && (pack_size == 1 || !body.varies(id)))
      vectors[{access.array, access.index.strides, access.index.offset - run.offset}][id] = run;
  }
  std::map<ValueId, Run> runs;
  for (auto& sharers : vectors | std::views::values) {
    for (Run& run : sharers | std::views::values) run.first = sharers.begin()->first;
    const auto& [first, run] = *sharers.begin();
    // A block's stores must fill their vector, from its start on.
    const bool fills = std::ranges::equal(sharers | std::views::values,
                                          std::views::iota(0, run.size), {}, &Run::offset) &&
                       !body.per_row(first);
    if (run.step != 0 || (body.values[first].is<value::Load>() ? sharers.size() > 1 : fills))
      runs.merge(sharers);
  }
  return runs;
}

}  // namespace

LoopThread::LoopThread(Body arranged, bool reverse, std::vector<ValueId> supplied)
    : body(std::move(arranged)), reverse(reverse), common(std::move(supplied)) {
  for (const ValueId id : body.all<value::Advance>()) {
    states.push_back(body.values[id].operands[0]);
    next.push_back(body.values[id].operands[1]);
  }
  const auto is_carried = [&](ValueId id) {
    return body.per_row(id) || body.values[id].is<value::State>();
  };
  const auto is_common = [&](ValueId id) { return std::ranges::binary_search(common, id); };
  const auto is_known = [&](ValueId id) { return is_carried(id) || is_common(id); };
  work = static_cast<int>(ceil_div(std::ssize(common), 4));
  for (const ValueId id : body.needed_for(body.results_of(0), is_known)) {
    const Value& value = body.values[id];
    if (is_carried(id) && !value.is<value::Constant, value::Scalar>()) carried.push_back(id);
    if (is_known(id)) continue;
    if (value.is<value::Load>()) loads.push_back(id);
    work += value.access() != nullptr ? 3 : work_of(body, id);
  }
  for (const ValueId id : body.needed_for(next, is_carried)) serial_work += work_of(body, id);
}

int LoopThread::registers_for(const std::vector<ValueId>& values, int pack_size) const {
  int total = 0;
  for (const ValueId id : values) {
    const Value& value = body.values[id];
    const int bytes =
        body.moves_packs(id) ? itemsize(value.access()->dtype) : std::max(itemsize(value.dtype), 4);
    total += static_cast<int>(ceil_div(body.varies(id) ? bytes * pack_size : bytes, 4));
  }
  return total;
}

double LoopThread::throughput_clocks(double instructions, const Gpu& gpu, bool along_time) const {
  const Strides& strides = body.values[body.main].access()->index.strides;
  const bool steps_are_closer =
      body.axes[body.inner].length == 1 ||
      (strides.back() != 0 && std::abs(strides.back()) < std::abs(strides[body.inner]));
  // Across the grain, a warp moves lone sectors, which reach 0.6 of the bus's speed.
  const double bytes =
      static_cast<double>(body.bytes()) / (steps_are_closer == along_time ? 1 : 0.6);
  const auto points = static_cast<double>(body.points(body.all_axes()));
  return launch_clocks + memory_clocks(bytes) + arithmetic_clocks(instructions * points, gpu);
}

Source LoopThread::source(int pack_size, int depth, int threads) const {
  const Packing packing{.pack_size = pack_size, .index = index_type(body)};
  Source source(body, packing, packing.steps(body));
  source.strides_of = shared_strides(body);
  source.runs = runs_of(*this, pack_size, depth);
  source.flag("reverse", reverse);
  source.constant("depth", depth);
  source.constant("threads", threads);
  source.arguments.number("packs", packing.index, blocks_of_state() / pack_size);
  source.arguments.number("count", packing.index, count());
  std::vector<ValueId> in_row;
  std::ranges::merge(carried, common, std::back_inserter(in_row));
  source.print_row(in_row);
  source.print_pass(0, ", const Row& row", ", const Row& row, Row& next");

  Code advance = step_code(source);
  advance.load_for(next);
  for (std::size_t i = 0; i < states.size(); ++i) advance.assign("next", states[i], next[i]);
  source.function("void advance(const At& at, const Loaded0& in, const Row& row, Row& next)",
                  advance);

  print_visitor(source, "each_state", states);

  Code leave(source, 0);
  for (const ValueId id : body.all<value::Store>()) {
    if (body.per_row(id)) leave.store(id);
  }
  source.function("void leave(const At& at, const Row& row)", leave);
  return source;
}

void print_visitor(Source& source, std::string_view name, const std::vector<ValueId>& values) {
  Code each(source);
  for (const ValueId id : values)
    each.line_for(id,
                  fmt::format("visit(row.v{}{});", id, source.body.varies(id) ? "[element]" : ""));
  source.function(fmt::format("void {}(Row& row, auto visit)", name), each);
}

void print_prefetch(Source& source, std::string_view name, const std::vector<ValueId>& values) {
  Code code(source);
  std::set<std::tuple<Address, Strides, std::int64_t>> sectors;
  for (const ValueId id : values) {
    const Value& value = source.body.values[id];
    if (!value.is<value::Load>() || !value.operands.empty() || source.body.per_row(id)) continue;
    const Access& access = *value.access();
    const std::int64_t sector = access.index.offset * itemsize(access.dtype) / 32;
    if (sectors.emplace(access.array, access.index.strides, sector).second)
      code.line(fmt::format("prefetch_to_l2({});", code.address(id)));
  }
  source.function(fmt::format("void {}(const At& at)", name), code);
}

Code LoopThread::step_code(Source& source) const {
  Code code(source, 0);
  for (const ValueId id : code.first_loads(body.operands_of(body.results_of(0))))
    code.know(id, fmt::format("in.v{}", id));
  return code;
}

}  // namespace warpfuse
