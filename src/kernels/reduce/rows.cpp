#include "kernels/reduce/reduce.hpp"

#include <algorithm>
#include <set>

#include "lower/code.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// A value that saves fewer instructions is computed again in each pass.
constexpr int min_saved_work = 7;
constexpr std::size_t max_kept_values = 6;  // as in reduce.cuh

bool is_kept_before(const Staging& staging, ValueId id, int pass) {
  const auto kept = staging.kept_in.find(id);
  return kept != staging.kept_in.end() && kept->second < pass;
}

/// What a pass computes at each point, and the per-row and kept values that it starts from.
std::vector<ValueId> needed_in(const Body& body, int pass, const Staging& values = {}) {
  return body.needed_for(body.operands_of(body.results_of(pass)), [&](ValueId id) {
    return body.per_row(id) || is_kept_before(values, id, pass);
  });
}

std::vector<int> passes_needing(const Body& body, const Staging& values) {
  std::vector<int> passes(body.values.size());
  for (int pass = 0; pass < body.passes; ++pass) {
    for (const ValueId id : needed_in(body, pass, values)) ++passes[id];
  }
  return passes;
}

/// The floats that a later pass computes something new from, each with the pass that makes it.
std::map<ValueId, int> used_later(const Body& body) {
  std::map<ValueId, int> first_pass, found;
  for (int pass = 0; pass < body.passes; ++pass) {
    std::vector<ValueId> fresh = body.results_of(pass);
    for (const ValueId id : needed_in(body, pass)) {
      if (!body.per_row(id) && first_pass.try_emplace(id, pass).second) fresh.push_back(id);
    }
    for (const ValueId id : body.operands_of(fresh)) {
      const Value& value = body.values[id];
      if (first_pass.contains(id) && first_pass[id] < pass && body.varies(id) &&
          value.dtype == float32 && value.is<value::Apply, value::Round>()) {
        found[id] = first_pass[id];
      }
    }
  }
  return found;
}

std::vector<ValueId> reductions_in(const Body& body, int pass) {
  std::vector<ValueId> found = body.results_of(pass);
  std::erase_if(found, [&](ValueId id) { return !body.values[id].is<value::Reduced>(); });
  return found;
}

/// The results of reductions, and whatever else the passes use that is the same all along a row.
std::vector<ValueId> carried_values(const Body& body) {
  std::set<ValueId> used;
  for (int pass = 0; pass < body.passes; ++pass) {
    for (const ValueId id : needed_in(body, pass)) used.insert(id);
  }
  return body.select([&](ValueId id) {
    return body.values[id].is<value::Reduced>() ||
           (used.contains(id) && body.per_row(id) &&
            !body.values[id].is<value::Constant, value::Scalar>());
  });
}

void print_totals(Source& source, int pass) {
  const std::vector<ValueId> reductions = reductions_in(source.body, pass);
  std::string members;
  std::string merges;
  std::string own_members, own_values;  // of one element, where each has a row of its own
  for (const ValueId id : reductions) {
    const bool per_element = source.body.varies(id);
    members +=
        fmt::format("    {} v{}{};\n", source.state_type(id), id, per_element ? "[pack_size]" : "");
    own_members += fmt::format(" {} v{};", source.state_type(id), id);
    own_values += fmt::format(", v{}[element]", id);
    merges += per_element ? fmt::format("      merge_each(v{0}, other.v{0});\n", id)
                          : fmt::format("      v{0}.merge(other.v{0});\n", id);
  }
  const std::string of_element = source.body.inner < source.body.kept_rank
                                     ? fmt::format(R"(    struct One : WholeWords {{{} }};
    WF_DEVICE One of(int element) const {{ return {{{{}}{}}}; }}
)",
                                                   own_members, own_values)
                                     : "";
  source.declare(fmt::format(R"(
  struct Totals{0} : WholeWords {{
    static constexpr int count = {1};
{2}    WF_DEVICE void merge(const Totals{0}& other) {{
{3}    }}
{4}  }};
  static WF_DEVICE Totals{0} identity(Pass<{0}>) {{ return {{}}; }}
)",
                             pass, reductions.size(), members, merges, of_element));
}

void print_finish(Source& source, int pass) {
  const Body& body = source.body;
  Code code(source, pass);
  for (const ValueId id : body.all<value::Reduced>()) {
    if (body.values[id].pass != pass + 1) continue;
    const ValueId shared = body.values[id].as<value::Reduced>()->peak_of;
    code.line_for(
        id,
        fmt::format("row.v{0}{1} = totals.v{2}{1}.{3}();", id, body.varies(id) ? "[element]" : "",
                    shared == no_value ? id : shared, shared == no_value ? "finish" : "largest"));
    code.know(id, fmt::format("row.v{}", id));
  }
  code.end_elements();
  code.carry(pass + 1);

  const auto stores = body.select(
      [&](ValueId id) { return body.values[id].is<value::Store>() && body.per_row(id); });
  if (pass == body.passes - 1 && !stores.empty()) {
    code.line("if (!leader) return;");
    code.load_for(body.operands_of(stores));
    for (const ValueId id : stores) code.store(id);
  }
  source.function(
      fmt::format("void finish(Pass<{0}>, const At& at, Row& row, const Totals{0}& totals, "
                  "bool leader)",
                  pass),
      code);
}

}  // namespace

int work_in_passes(const Body& body, const Staging& values) {
  auto work = static_cast<int>(values.kept_in.size());
  for (int pass = 0; pass < body.passes; ++pass) {
    for (const ValueId id : needed_in(body, pass, values)) {
      if (body.per_row(id)) continue;
      const bool takes_one =
          is_kept_before(values, id, pass) || body.values[id].is<value::Load, value::Round>();
      work += takes_one ? 1 : work_of(body, id);
    }
  }
  return work;
}

Staging values_to_keep(const Body& body, const Packing& packing, int most_bytes) {
  const std::map<ValueId, int> candidates = used_later(body);
  Staging kept;
  while (kept.kept_in.size() < max_kept_values) {
    std::optional<Staging> best;
    int to_beat = work_in_passes(body, kept) - min_saved_work + 1;
    for (const auto& [id, pass] : candidates) {
      Staging more = kept;
      more.add(id, packing.pack_size * itemsize(kept_type(body, id)));
      if (!more.kept_in.emplace(id, pass).second || more.bytes > most_bytes) continue;
      if (const int work = work_in_passes(body, more); work < to_beat) {
        to_beat = work;
        best = std::move(more);
      }
    }
    if (!best) break;
    kept = std::move(*best);
  }
  return kept;
}

Staging with_loads(const Body& body, const Packing& packing, Staging values, int least_passes,
                   int most_bytes) {
  const std::vector<int> passes = passes_needing(body, {});
  const std::vector<int> passes_left = passes_needing(body, values);
  std::vector<ValueId> loads = body.all<value::Load>();
  // A guarded load is idle for part of the row, so it gains least from its room.
  std::ranges::stable_partition(
      loads, [&](ValueId id) { return body.values[id].access()->guard == no_value; });
  for (const ValueId id : loads) {
    const Access& access = *body.values[id].access();
    // Even if kept values stand in for it later, a whole row's copies are then in flight at once.
    const bool is_copied = access.index.strides[body.inner] == 1 && packing.aligns(body, access);
    const int bytes = packing.bytes(access);
    if ((is_copied ? passes : passes_left)[id] >= least_passes && body.values[id].pass == 0 &&
        body.streams(id) && body.moves_packs(id) && values.bytes + bytes <= most_bytes) {
      values.add(id, bytes);
    }
  }
  return values;
}

int totals_bytes_per_row(const Body& body) {
  int most = 0;
  for (int pass = 0; pass < body.passes; ++pass) {
    int bytes = 0;
    int alignment = 4;
    for (const ValueId id : reductions_in(body, pass)) {
      const Value& value = body.values[id];
      const int field =
          std::max({itemsize(value.dtype), 4, itemsize(body.values[value.operands[0]].dtype)});
      const Reduction reduction = value.as<value::Reduced>()->reduction;
      const bool pair = value.operands.size() == 2 || reduction == Reduction::sum_exp;
      const int fields = reduction == Reduction::squared_deviations ? 3 : pair ? 2 : 1;
      alignment = std::max(alignment, field);
      bytes = static_cast<int>(round_up(bytes, field)) + fields * field;
    }
    most = std::max(most, static_cast<int>(round_up(bytes, alignment)));
  }
  return most;
}

void print_rows(Source& source) {
  const Body& body = source.body;
  source.print_row(carried_values(body));
  source.flag("stages_loads", !source.staging.slots.empty());
  for (int pass = 0; pass < body.passes; ++pass) print_totals(source, pass);
}

void print_passes(Source& source, std::string_view more_parameters) {
  const Body& body = source.body;
  Code fetch(source, 0);
  for (const auto& [id, slot] : source.staging.slots) {
    if (!body.values[id].is<value::Load>()) continue;
    fetch.load_for(body.values[id].operands);
    const std::string mask = fetch.mask(id);
    const std::string from = fetch.address(id);
    fetch.line(fmt::format("staged.fetch({}, {}, {}, {});", slot, from, fetch.step(id), mask));
  }
  const std::string_view context = ", const auto& staged, const Row& row";
  if (!source.staging.slots.empty()) {
    source.function(fmt::format("void fetch(const At& at{})", context), fetch);
  }

  for (int pass = 0; pass < body.passes; ++pass) {
    source.print_pass(pass, context,
                      fmt::format(", const Row& row, Totals{}& totals{}", pass, more_parameters));
  }
}

void print_finishes(Source& source) {
  for (int pass = 0; pass < source.body.passes; ++pass) print_finish(source, pass);
}

}  // namespace warpfuse
