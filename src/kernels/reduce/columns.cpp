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
constexpr int columns_per_thread = 32;
constexpr int min_summed_columns = 64;
constexpr int max_summed_columns = 8192;

/// Teams stay on their SMs and take a run of rows each, keeping sums of their own.
struct ColumnTeams {
  int members = 512, threads;
  int resident_threads;  // on one SM: three blocks with 168 registers a thread, or one with 128
  std::int64_t blocks;

  ColumnTeams(std::int64_t columns, const Gpu& gpu) {
    const std::int64_t needed = std::max<std::int64_t>(ceil_div(columns, columns_per_thread), 4);
    if (needed <= 128) members = static_cast<int>(std::bit_ceil<std::uint64_t>(needed));
    threads = std::max(members, 128);
    resident_threads = std::max(threads, 384);
    blocks = gpu.sm_count * resident_threads / threads;
  }

  std::int64_t count() const { return blocks * threads / members; }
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
  const ColumnTeams teams(columns, gpu);
  // A thread must meet the same columns in every row, so packs are never shifted.
  Packing packing{.pack_size = vector_size(body), .index = index_type(body)};
  while (body.axes[body.inner].length % packing.pack_size != 0) packing.pack_size /= 2;
  const std::int64_t row_packs = columns / packing.pack_size;
  const std::int64_t packs = ceil_div(row_packs, teams.members);

  const std::int64_t exchange_bytes =
      merge_barrier_bytes +
      2 * round_up(teams.threads / 32 * totals_bytes_per_row(body), vector_bytes);
  // Each block has two rows on chip for each team, and all the blocks must be resident.
  const std::int64_t room =
      gpu.shared_bytes_per_block / (teams.resident_threads / teams.threads) - exchange_bytes - 1024;
  const std::int64_t kept_packs = 2 * packs * teams.threads;
  Staging staging = loads_to_keep(body, packing, 1, static_cast<int>(room / kept_packs));
  keep_costly_values(body, packing, staging, static_cast<int>(room / kept_packs));
  const auto shared_bytes = static_cast<int>(exchange_bytes + kept_packs * staging.bytes);
  for (int number = 0; const ValueId id : body.column_sums) staging.slots[id] = number++;

  Source source(body, packing, packing.steps(body), staging);
  source.constant("kept_rank", body.kept_rank);
  source.constant("passes", body.passes);
  source.constant("barrier_bytes", merge_barrier_bytes);
  source.constant("column_bits", 0);
  source.constant("column_sums", static_cast<int>(body.column_sums.size()));
  source.constant("kept_bytes", staging.bytes);
  source.flag("clustered", false);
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
