#include "kernels/reduce/reduce.hpp"

#include <algorithm>
#include <bit>
#include <set>

#include "support.hpp"

namespace warpfuse {
namespace {

constexpr std::int64_t warp_size = 32;
constexpr int max_threads = 256;
/// Side-by-side rows make reads of at least this many packs: two sectors of memory.
constexpr std::int64_t min_columns = 4;
/// Registers for the totals of one pack of side-by-side rows.
constexpr int max_totals_bytes = 128;
/// A block that keeps no more than this leaves room for others, which load while it computes.
constexpr int block_bytes = 48 * 1024;
/// On each SM, to keep memory busy.
constexpr int bytes_in_flight = 72 * 1024;
/// Of rows that are read along and stored across.
constexpr std::int64_t max_interleaved_length = 256;
/// What a block's shared memory must leave for exchanging totals.
constexpr int exchange_reserve = 16 * 1024;

std::int64_t power_of_two_above(std::int64_t n) { return std::bit_ceil<std::uint64_t>(n); }

/// Roughly what side-by-side rows hold besides their totals: the values that each row has of its
/// own, and those of the packs being worked on.
int pack_registers(const Body& body, const Packing& packing) {
  std::set<ValueId> of_rows;
  for (const ValueId id : body.select([&](ValueId id) { return !body.per_row(id); })) {
    for (const ValueId operand : body.values[id].operands) {
      if (body.per_row(operand) && body.varies(operand)) of_rows.insert(operand);
    }
  }
  return packing.pack_size * static_cast<int>(of_rows.size() + 1 + work_per_point(body) / 8);
}

/// The rows of one body, counted in packs.
struct Work {
  Packing packing;
  Staging kept;
  Shape steps;
  std::int64_t rows = 0;
  std::int64_t row_packs = 0;
  std::int64_t side_by_side = 1;  // rows whose packs follow one another in memory
  int totals_bytes = 0;           // for each thread
  int exchanged_bytes = 0;        // the same, with the padding that reduce.cuh may add
  std::int64_t streams = 0;       // whole arrays that it reads
  std::int64_t bytes = 0;
  bool one_pass = false;
  int resident_blocks = 0;     // that the compiler is held to, so that one wave is all of them
  bool shares_vector = false;  // each row meets the same one, as in a matrix-vector product
  std::int64_t most_members = max_threads;

  int resident() const { return resident_blocks > 0 ? resident_blocks : 4; }

  explicit Work(const Body& body, int max_size = vector_bytes)
      : bytes(body.bytes()), one_pass(body.passes == 1) {
    const bool across_rows = body.inner < body.kept_rank;
    const int row_totals = totals_bytes_per_row(body);
    if (across_rows)
      max_size = std::min<int>(max_size, power_of_two_within(max_totals_bytes / row_totals));
    packing = choose_packing(body, max_size);
    if (!across_rows) interleave_rows(body);
    kept = with_loads(body, packing, {}, 2);
    steps = packing.steps(body);
    if (across_rows) {
      // A value for each group of channels splits their axis, but they still adjoin.
      const Strides& strides = body.values[body.main].index()->strides;
      int axis = body.inner;
      side_by_side = steps[axis];
      for (; axis > 0 && strides[axis - 1] == strides[axis] * body.axes[axis].length; --axis)
        side_by_side *= steps[axis - 1];
    } else {  // the packs that are whole however the row is aligned
      const int head = packing.shifted ? packing.pack_size - 1 : 0;
      steps[body.inner] = (body.axes[body.inner].length - head) / packing.pack_size;
    }
    rows = element_count({steps.begin(), steps.begin() + body.kept_rank});
    row_packs = element_count({steps.begin() + body.kept_rank, steps.end()});
    // A thread keeps one element of a ragged row's edges, and very long rows have no room to spare.
    const bool has_few_edges =
        body.rank() == body.kept_rank + 1 && row_packs >= 64 && most_members == max_threads;
    if ((!packing.ragged || has_few_edges) && !across_rows && !one_pass) {
      const std::int64_t most_bytes =
          most_members < max_threads ? 256 * most_members : 16 * block_bytes;
      const std::int64_t room =
          std::min<std::int64_t>(most_bytes / row_packs - kept.bytes, 6 * vector_bytes);
      kept = with_loads(body, packing, values_to_keep(body, packing, static_cast<int>(room)), 2);
    }
    streams = std::ranges::count_if(body.all<value::Load>(),
                                    [&](ValueId id) { return body.streams(id); });
    shares_vector = one_pass && std::ranges::any_of(body.all<value::Load>(), [&](ValueId id) {
                      return body.moves_packs(id) && !body.streams(id);
                    });
    totals_bytes = row_totals * (across_rows ? packing.pack_size : 1);
    if (one_pass && across_rows) {
      const int registers = pack_registers(body, packing) + totals_bytes / 4;
      resident_blocks = registers <= 24 && streams <= 1 ? 4 : registers <= 44 ? 3 : 2;
    }
    exchanged_bytes = totals_bytes + (across_rows ? itemsize(float64) : 0);
  }

  /// If short rows are stored side by side, a warp takes enough of them to fill a sector.
  void interleave_rows(const Body& body) {
    const std::int64_t length = body.points(body.reduced_axes());
    if (body.kept_rank == 0 || length > max_interleaved_length) return;
    for (const ValueId id : body.all<value::Store>()) {
      const Access& to = *body.values[id].access();
      if (!body.streams(id) || to.index.strides[body.kept_rank - 1] != 1) continue;
      const bool needs_many = itemsize(to.dtype) <= 2 || length <= 16 * packing.pack_size;
      most_members = std::min<std::int64_t>(most_members, needs_many ? 2 : 4);
      // Shifted packs would put each row at another column.
      packing.shifted = false;
      packing.ragged = body.axes[body.inner].length % packing.pack_size != 0;
    }
  }
};

/// Who walks a row: see reduce.cuh.
struct Team {
  std::int64_t threads = max_threads;
  std::int64_t columns = 1;
  std::int64_t members = 1;
  std::int64_t blocks = 1;
  bool clustered = false;

  std::int64_t cluster() const { return clustered ? blocks : 1; }
  std::int64_t groups(const Work& work) const { return ceil_div(work.rows, threads / members); }
  std::int64_t kept_packs(const Work& work) const {
    return work.kept.bytes == 0 ? 0 : threads * ceil_div(work.row_packs, members * blocks);
  }
  std::int64_t exchange_bytes(const Work& work) const {
    if (columns * members <= warp_size) return 0;
    return merge_barrier_bytes +
           (work.one_pass ? 1 : 2) *
               round_up(cluster() * threads / warp_size * columns * work.exchanged_bytes,
                        vector_bytes);
  }
  std::int64_t shared_bytes(const Work& work) const {
    return exchange_bytes(work) + kept_packs(work) * work.kept.bytes;
  }
};

Team choose_team(const Work& work, const Gpu& gpu) {
  Team team;
  team.columns = std::min(power_of_two_above(work.side_by_side), warp_size);
  const auto kept = [&] { return work.row_packs * team.columns * work.kept.bytes; };
  while (team.columns > min_columns && kept() > block_bytes) team.columns /= 2;
  // Columns too short to share among blocks fill the GPU as narrower strips.
  const auto too_few = [&] { return ceil_div(work.rows, team.columns) < gpu.sm_count * 3 / 4; };
  while (team.columns > 8 && work.row_packs <= 512 && too_few()) team.columns /= 2;
  const std::int64_t whole_block = max_threads / team.columns;

  // More packs for each thread spread the cost of merging, which side-by-side rows pay per element.
  // A matrix-vector product gains 5% from them too.
  // So does a row with costly values, which is short of instructions rather than of threads.
  const bool keeps_values = !work.kept.kept_in.empty();
  const int bytes_per_thread = team.columns > 1 || work.shares_vector ? 256
                               : keeps_values ? std::min(4 * work.kept.bytes, 192)
                                              : 64;
  const std::int64_t packs_per_thread =
      std::max(bytes_per_thread / std::max(work.kept.bytes, vector_bytes), 1);
  // But neighbouring threads should read neighbouring packs: a cache line of them, or half.
  std::int64_t fewest = work.row_packs >= 16 ? 8 : std::min<std::int64_t>(work.row_packs, 4);
  if (keeps_values && work.packing.ragged) fewest = 2 * work.packing.pack_size;  // for its edges
  team.members = std::min(power_of_two_within(std::max(3 * work.row_packs / (2 * packs_per_thread),
                                                       fewest / team.columns)),
                          whole_block);
  team.members = std::min(team.members, work.most_members);
  // With few rows, more threads end sooner.
  while (team.members < std::min(whole_block, work.row_packs) && team.groups(work) < gpu.sm_count) {
    team.members *= 2;
  }
  if (team.members < whole_block) {
    team.threads = max_threads / 2;
    return team;
  }

  // Each thread should still have eight packs to load.
  const std::int64_t loads = work.row_packs * std::clamp<std::int64_t>(work.streams, 1, 8);
  const std::int64_t places = work.resident() * gpu.sm_count;
  const std::int64_t to_fill_gpu = std::min(places / team.groups(work), loads / (8 * team.members));
  team.blocks = std::min<std::int64_t>(
      std::max(power_of_two_within(to_fill_gpu), power_of_two_above(ceil_div(kept(), block_bytes))),
      gpu.max_cluster());
  team.clustered = true;
  while (team.blocks > 1 && team.exchange_bytes(work) > 2 * exchange_reserve) team.blocks /= 2;
  team.clustered = team.blocks > 1;
  if (!work.one_pass) return team;

  // Clusters would spread long columns unevenly. Over a few waves, that evens out.
  const bool is_long = team.columns > 1 && work.bytes >= 128 << 20 &&
                       to_fill_gpu < 2 * gpu.max_cluster() && team.groups(work) < 2 * places;
  if (is_long || to_fill_gpu >= 2 * team.blocks) {
    team.blocks = is_long ? std::max<std::int64_t>(4 * places / team.groups(work), 2) : to_fill_gpu;
    team.clustered = false;
  }
  return team;
}

/// Where one launch leaves partial totals, and how many of them for each row the next one merges.
struct Partials {
  Address address;
  std::int64_t count = 0;
};

KernelCall kernel(const Body& body, const Work& work, const Team& team, const Partials& partials) {
  const Packing& packing = work.packing;
  Source source(body, packing, work.steps, work.kept);
  source.resident_blocks = work.resident_blocks;
  source.constant("kept_rank", body.kept_rank);
  source.constant("passes", body.passes);
  source.constant("barrier_bytes", merge_barrier_bytes);
  KernelArguments& arguments = source.arguments;
  arguments.number("rows", packing.index, work.rows);
  arguments.number("row_packs", packing.index, work.row_packs);
  if (packing.ragged && body.inner >= body.kept_rank) {
    const std::int64_t whole = work.steps[body.inner];
    const std::int64_t edge = body.axes[body.inner].length - whole * packing.pack_size;
    arguments.divider("edge", packing.index, edge);
    arguments.number("row_edges", packing.index, work.row_packs / whole * edge);
  }
  arguments.number("column_bits", int32, std::countr_zero<std::uint64_t>(team.columns));
  arguments.number("member_bits", int32, std::countr_zero<std::uint64_t>(team.members));
  arguments.divider("blocks", int32, team.blocks);
  arguments.number("clustered", bool_, std::int64_t{team.clustered});
  arguments.number("exchange_bytes", int32, team.exchange_bytes(work));
  arguments.number("kept_packs", int32, team.kept_packs(work));
  arguments.from_slot("partials", "char*", partials.address);
  arguments.number("partial_count", int32, partials.count);
  arguments.number("partial_rows", packing.index,
                   body.points(body.all_axes() ^ body.reduced_axes()));
  // Where its packs lie along the rows, the kernel that walks them merges their partial totals too.
  const bool walks = body.all<value::Accumulator>().empty() &&
                     (partials.count == 0 || body.inner >= body.kept_rank);
  source.flag("walks", walks);
  print_rows(source);
  if (walks) print_passes(source);
  print_finishes(source);

  const int unroll =
      work.kept.bytes > 0
          ? 4  // its loads are from the chip, so this only saves the loop's instructions
          : choose_unroll(body, packing, bytes_in_flight / (max_threads * work.resident()));
  KernelCall call = source.finish("reduce", fmt::format("run_reduce<{}>", unroll), max_threads);
  call.launch = {team.groups(work) * team.blocks, static_cast<int>(team.threads),
                 static_cast<int>(team.cluster()), static_cast<int>(team.shared_bytes(work))};
  return call;
}

/// One step; or two, when unrelated blocks share a row and leave partial totals.
std::vector<Step> reduce_steps(const Body& body, const Gpu& gpu, Workspace& workspace) {
  Work work(body);
  const Team team = choose_team(work, gpu);
  // Grouping only estimates what a row needs. If it needs more, each pass reads it again.
  if (team.shared_bytes(work) > gpu.shared_bytes_per_block) work.kept = {};

  Step step = step_of(body, "reduce");
  if (team.blocks == 1 || team.clustered) {
    step.call = kernel(body, work, team, {});
    return {std::move(step)};
  }
  const std::int64_t partial_bytes = team.blocks * work.rows * work.totals_bytes;
  const Address partials = workspace.scratch(partial_bytes);
  step.reason = "many blocks share each row, and leave partial totals";
  step.bytes += partial_bytes;
  step.call = kernel(body, work, team, {partials});

  return {std::move(step), merging_step(body, partials, team.blocks)};
}

std::string_view reduce_refusal(const Group& group, const Joiner& root, const Gpu& gpu) {
  if (sums_columns(&root.node) &&
      (!group.kernels.empty() ||
       std::ranges::count_if(group.writes, sums_columns) == max_partial_sums)) {
    return "the next step sums down its columns";
  }
  const bool reduces = smaller_size(root.rows) < larger_size(root.rows);
  // A warp takes so many short rows that what it stores across them still fills sectors.
  const bool stores_across = root.interleaves_rows && root.needs_rows && root.rows.size() == 2 &&
                             root.rows[1].repeats && root.rows[1].length <= max_interleaved_length;
  if (reduces && root.transposes && !stores_across && group.kernels.empty())
    return "the next step lies otherwise in memory, which a reduction cannot stage";
  if (!root.needs_rows) return "";
  int bytes = 0;
  for (const Node* node : group.reads) {
    if (node->size() >= larger_size(root.space)) bytes += itemsize(node->dtype);
  }
  return keeps_rows(root.rows, bytes, gpu) ? "" : "a row does not fit on chip";
}

std::vector<Choice> reduce_choices(const Task& task) {
  if (!task.body || task.body->reduced_axes() == 0) return {};
  const auto steps = [&, &body = *task.body] {
    std::vector<Step> made = body.column_sums.empty()
                                 ? reduce_steps(body, task.gpu, task.workspace)
                                 : std::vector{rows_and_columns_step(body, task.gpu)};
    note_accesses(body, made.back());
    return made;
  };
  return {{memory_clocks(task.body->bytes()), steps}};
}

}  // namespace

bool keeps_rows(const Broadcast& space, int bytes_per_point, const Gpu& gpu) {
  const std::int64_t length = larger_size(space) / smaller_size(space);
  const std::int64_t side_by_side =
      space.back().repeats ? 1 : std::min(space.back().length, min_columns * vector_bytes / 2);
  // Side-by-side rows merge a total for every element, which only a few small blocks do in time.
  const std::int64_t room =
      side_by_side > 1 ? std::min(gpu.max_cluster(), 4) * block_bytes
                       : gpu.max_cluster() * (gpu.shared_bytes_per_block - exchange_reserve);
  return length <= room / (side_by_side * std::max(bytes_per_point, 2));
}

extern const Family reduce_family{.expand = restate_reductions,
                                  .rewrite = share_column_sums,
                                  .refusal = reduce_refusal,
                                  .choices = reduce_choices};

Step merging_step(const Body& body, Address partials, std::int64_t count) {
  const bool by_elements = body.inner < body.kept_rank || !body.all<value::Accumulator>().empty();
  const Work work(body, by_elements ? 1 : vector_bytes);
  Team team{.columns = std::min(power_of_two_above(work.side_by_side), min_columns)};
  // With many rows, a few threads for each are enough to fill the GPU.
  const std::int64_t enough = power_of_two_within((1 << 18) / work.rows);
  team.members = std::min({power_of_two_above(count), team.threads / team.columns, enough});
  return {.family = "reduce",
          .operations = {"merge partial totals"},
          .bytes = count * work.rows * work.totals_bytes,
          .call = kernel(body, work, team, {partials, count})};
}

}  // namespace warpfuse
