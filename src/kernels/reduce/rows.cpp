#include "kernels/reduce/reduce.hpp"

#include <algorithm>
#include <set>

#include "lower/code.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// A value that takes fewer instructions is computed again in each pass.
constexpr int min_kept_work = 8;

/// What a pass computes at each point, and the per-row values that it starts from.
std::vector<ValueId> needed_in(const Body& body, int pass) {
  return body.needed_for(body.operands_of(body.results_of(pass)),
                         [&](ValueId id) { return body.per_row(id); });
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

/// Computes the carried values that become known once `pass` passes have ended.
void carry(Source& source, Code& code, int pass) {
  const Body& body = source.body;
  std::vector<ValueId> due = source.carried;
  std::erase_if(due, [&](ValueId id) {
    return body.values[id].pass != pass || body.values[id].is<value::Reduced>();
  });
  code.load_for(due);
  for (const ValueId id : due) {
    if (body.values[id].is<value::Load>()) {
      code.line(fmt::format("row.v{0} = v{0};", id));
    } else {
      code.line_for(
          id, fmt::format("row.v{}{} = {};", id, body.varies(id) ? "[element]" : "", code.use(id)));
    }
  }
  code.end_elements();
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
  carry(source, code, pass + 1);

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

Staging loads_to_keep(const Body& body, const Packing& packing, int least_passes, int most_bytes) {
  std::vector<int> passes(body.values.size());
  for (int pass = 0; pass < body.passes; ++pass) {
    for (const ValueId id : needed_in(body, pass)) ++passes[id];
  }
  Staging staging;
  std::vector<ValueId> loads = body.all<value::Load>();
  // A guarded load is idle for part of the row, so it gains least from its room.
  std::ranges::stable_partition(
      loads, [&](ValueId id) { return body.values[id].access()->guard == no_value; });
  for (const ValueId id : loads) {
    const int bytes = packing.bytes(*body.values[id].access());
    if (passes[id] >= least_passes && body.values[id].pass == 0 && body.streams(id) &&
        body.moves_packs(id) && staging.bytes + bytes <= most_bytes) {
      staging.add(id, bytes);
    }
  }
  return staging;
}

void keep_costly_values(const Body& body, const Packing& packing, Staging& staging,
                        int most_bytes) {
  std::map<ValueId, int> first_pass;
  std::set<ValueId> used_later;  // by what a later pass computes
  for (int pass = 0; pass < body.passes; ++pass) {
    std::vector<ValueId> fresh = body.results_of(pass);
    for (const ValueId id : needed_in(body, pass)) {
      if (!body.per_row(id) && first_pass.try_emplace(id, pass).second) fresh.push_back(id);
    }
    for (const ValueId id : body.operands_of(fresh)) {
      if (first_pass.contains(id) && first_pass[id] < pass) used_later.insert(id);
    }
  }
  const int bytes = packing.pack_size * itemsize(float32);
  for (const ValueId id : used_later) {
    int work = 0;
    const auto is_known = [&](ValueId x) { return body.per_row(x) || staging.kept_in.contains(x); };
    for (const ValueId part : body.needed_for({id}, is_known))
      work += is_known(part) ? 0 : work_of(body, part);
    if (work >= min_kept_work && body.varies(id) && body.values[id].dtype == float32 &&
        staging.bytes + bytes <= most_bytes) {
      staging.add(id, bytes);
      staging.kept_in[id] = first_pass[id];
    }
  }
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
  source.carried = carried_values(body);
  std::string members;
  for (const ValueId id : source.carried) {
    members += fmt::format("    {} v{};\n", source.variable_type(id), id);
  }
  source.declare(fmt::format("\n  struct Row {{\n{}  }};\n", members));

  Code enter(source);
  enter.line("Row row;");
  carry(source, enter, 0);
  enter.line("return row;");
  source.function("Row enter(const At& at)", enter);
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
