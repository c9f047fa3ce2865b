// Sums down the columns, made by a kernel that works along the rows, as a norm's gradient needs.
#include "kernels/reduce/reduce.hpp"

#include <algorithm>
#include <bit>
#include <set>
#include <unordered_map>

#include "graph/broadcasts.hpp"
#include "graph/transform.hpp"
#include "lower/code.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Many, since a thread spends as long on each row's totals as on 16 of its columns.
constexpr int most_columns_per_thread = 32;
/// A thread's columns are unrolled. Past this, the code overflows the instruction cache.
constexpr int max_unrolled_work = 2048;
constexpr int min_summed_columns = 64;
constexpr int max_summed_columns = 8192;

/// Teams stay on their SMs and take a run of rows each, keeping sums of their own.
struct ColumnTeams {
  int members = 512, threads;
  int resident_threads;  // on one SM: 384 with 168 registers each, or 512 with 128
  std::int64_t blocks;

  ColumnTeams(std::int64_t columns, const Gpu& gpu, int per_thread = most_columns_per_thread) {
    const bool has_most = per_thread == most_columns_per_thread;
    const std::int64_t needed = std::max<std::int64_t>(ceil_div(columns, per_thread),
                                                       4 * most_columns_per_thread / per_thread);
    if (needed <= (has_most ? 128 : 512))
      members = static_cast<int>(std::bit_ceil<std::uint64_t>(needed));
    threads = std::max(members, 128);
    resident_threads = std::max(threads, has_most ? 384 : 512);
    blocks = gpu.sm_count * resident_threads / threads;
  }

  std::int64_t count() const { return blocks * threads / members; }
};

/// What teams hold on chip: each has two rows there, and all the blocks must be resident.
struct Residence {
  ColumnTeams teams;
  std::int64_t packs;  // of a row, for each thread
  std::int64_t exchange_bytes;
  Staging staging;

  Residence(const Body& body, const Packing& packing, const Gpu& gpu, int per_thread)
      : teams(body.points(body.reduced_axes()), gpu, per_thread),
        packs(ceil_div(body.points(body.reduced_axes()) / packing.pack_size, teams.members)),
        exchange_bytes(
            merge_barrier_bytes +
            2 * round_up(teams.threads / 32 * totals_bytes_per_row(body), vector_bytes)) {
    const int for_block = gpu.shared_bytes_per_block / (teams.resident_threads / teams.threads);
    const auto room = static_cast<int>((for_block - exchange_bytes - 1024) / kept_packs());
    const int for_loads = with_loads(body, packing, {}, 1, room).bytes;
    staging = with_loads(body, packing, values_to_keep(body, packing, room - for_loads), 1, room);
  }

  std::int64_t kept_packs() const { return 2 * packs * teams.threads; }
};

/// The sets of nodes that elementwise operations connect.
class Chains {
 public:
  explicit Chains(const Nodes& order) {
    for (const NodePtr& node : order) {
      if (!node->is<kind::Map, kind::Reshape>()) continue;
      for (const NodePtr& operand : node->operands) {
        const bool repeats =
            operand->is<kind::Constant>() ||
            (operand->is<kind::View>() && operand->operands[0]->size() < operand->size());
        const Node *first = of(operand.get()), *second = of(node.get());
        if (!repeats && first != second) parents_[second] = first;
      }
    }
  }

  const Node* of(const Node* node) {
    for (auto parent = parents_.find(node); parent != parents_.end();
         parent = parents_.find(node)) {
      const auto grandparent = parents_.find(parent->second);
      if (grandparent != parents_.end()) parent->second = grandparent->second;
      node = parent->second;
    }
    return node;
  }

 private:
  std::unordered_map<const Node*, const Node*> parents_;
};

/// How many columns it sums, if teams can do so: each needs a few rows, or its own sums would cost
/// more than reading the array again.
std::optional<std::int64_t> summed_columns(const Node& node, const Gpu& gpu) {
  if (node.kind != Kind(kind::Reduce{Reduction::sum}) || compute_type(node.dtype) != float32)
    return {};
  const Broadcast pattern = reduce_pattern(node);
  if (pattern.size() != 2 || !pattern[0].repeats) return {};
  const std::int64_t columns = pattern[1].length;
  // Rows that start mid-vector would come element by element, here alone.
  const bool fits =
      columns >= min_summed_columns && columns <= max_summed_columns && columns % 2 == 0;
  return fits && pattern[0].length >= 8 * ColumnTeams(columns, gpu).count() ? std::optional(columns)
                                                                            : std::nullopt;
}

}  // namespace

Nodes share_column_sums(const Nodes& outputs, const Signature&, const Gpu& gpu) {
  const Nodes order = topological_order(outputs);
  if (std::ranges::none_of(
          order, [&](const NodePtr& node) { return summed_columns(*node, gpu).has_value(); })) {
    return outputs;
  }
  Chains chains(order);
  std::set<std::pair<const Node*, std::int64_t>> reduced_rows;  // a chain, and their length
  for (const NodePtr& node : order) {
    const Broadcast pattern = node->is<kind::Reduce>() ? reduce_pattern(*node) : Broadcast();
    if (pattern.size() != 2 || !pattern[1].repeats) continue;
    reduced_rows.emplace(chains.of(node->operands[0].get()), pattern[1].length);
  }
  return transform(outputs, order, [&](const Node& old, const NodePtr& node) {
    const auto columns = summed_columns(old, gpu);
    if (!columns || !reduced_rows.contains({chains.of(old.operands[0].get()), *columns}))
      return node;
    const Expr partial(
        kernel_node({.name = "sum", .ends_group = "the teams' sums are added up next"},
                    PartialSums{}, float32, {ColumnTeams(*columns, gpu).count(), *columns},
                    {{{"terms", Port::Use::summed}, node->operands[0]}}));
    return converted(reshape(sum(partial, 0), old.shape), old.dtype).node();
  });
}

Step rows_and_columns_step(const Body& body, const Gpu& gpu) {
  const std::int64_t columns = body.points(body.reduced_axes());
  // A thread must meet the same columns in every row, so packs are never shifted.
  Packing packing{.pack_size = vector_size(body), .index = index_type(body)};
  while (body.axes[body.inner].length % packing.pack_size != 0) packing.pack_size /= 2;
  const std::int64_t row_packs = columns / packing.pack_size;

  // So few threads cannot hide a wait for memory. If a row's loads do not fit on chip, or its
  // arithmetic is long, fewer and wider teams take the rows.
  const std::size_t loads = with_loads(body, packing, {}, 1).slots.size();
  const auto suits = [&](const Residence& each) {
    return each.staging.slots.size() == loads + each.staging.kept_in.size() &&
           each.packs * packing.pack_size * work_in_passes(body, each.staging) <= max_unrolled_work;
  };
  Residence residence(body, packing, gpu, most_columns_per_thread);
  const bool is_light = suits(residence);
  for (int per_thread = 16; per_thread >= 8 && !suits(residence); per_thread /= 2)
    residence = Residence(body, packing, gpu, per_thread);
  const auto& [teams, packs, exchange_bytes, kept] = residence;
  const auto shared_bytes = static_cast<int>(exchange_bytes + residence.kept_packs() * kept.bytes);
  Staging staging = kept;
  for (int number = 0; const ValueId id : body.column_sums) staging.slots[id] = number++;

  Source source(body, packing, packing.steps(body), staging);
  source.constant("kept_rank", body.kept_rank);
  source.constant("passes", body.passes);
  source.constant("barrier_bytes", merge_barrier_bytes);
  source.constant("column_bits", 0);
  source.constant("column_sums", static_cast<int>(body.column_sums.size()));
  source.constant("kept_bytes", staging.bytes);
  source.flag("clustered", false);
  source.flag("is_light", is_light);
  KernelArguments& arguments = source.arguments;
  const std::int64_t rows = body.points(body.all_axes()) / columns;
  const std::int64_t groups = ceil_div(rows, teams.threads / teams.members);
  arguments.number("rows", packing.index, rows);
  arguments.number("row_packs", packing.index, row_packs);
  arguments.number("member_bits", int32, std::countr_zero<unsigned>(teams.members));
  arguments.divider("blocks", int32, 1);
  arguments.number("groups_each", packing.index, groups / teams.blocks);
  arguments.number("longer_runs", int32, groups % teams.blocks);
  arguments.number("exchange_bytes", int32, exchange_bytes);
  arguments.number("kept_packs", int32, packs * teams.threads);
  if (!is_light) {
    arguments.number("teams", int32, teams.count());
    arguments.number("sum_rows", int32, ColumnTeams(columns, gpu).count());
  }
  print_rows(source);
  print_passes(source, ", auto& staged");
  print_finishes(source);

  Code write(source);
  for (const ValueId id : body.column_sums) {
    const std::string to = write.address(id);
    write.line(fmt::format(
        "store_pack({} + team * row_packs * pack_size, {}, at.mask, pack<float>(sums[{}]));", to,
        write.step(id), staging.slots.at(id)));
  }
  source.function(
      "void write_sums(const At& at, Index team, const PerElement<float, pack_size>* sums)", write);

  KernelCall call = source.finish("columns", fmt::format("run_rows_and_columns<{}>", packs),
                                  teams.resident_threads);
  call.launch = {teams.blocks, teams.threads, 1, shared_bytes};
  Step step = step_of(body, "reduce");
  step.call = std::move(call);
  return step;
}

}  // namespace warpfuse
