// The matmul family: one or two GEMMs on tensor cores with their epilogue, or cuBLASLt.
#include <algorithm>
#include <numeric>

#include "kernels/matmul/cublas.hpp"
#include "kernels/matmul/operands.hpp"
#include "kernels/matmul/rewrites.hpp"
#include "kernels/reduce/reduce.hpp"
#include "lower/code.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

constexpr int chunk_columns = 32;
constexpr int band_rows = 16;  // of tiles
/// A heavier epilogue is not unrolled: it gains little, and compiles slowly.
constexpr int max_light_work = 40;
/// Nor is one with more inputs, since unrolling holds those of two chunks at once.
constexpr int max_light_registers = 40;

int first_axis(const Body& body, Body::Side side) {
  return static_cast<int>(std::ranges::find(body.axes, side, &Body::Axis::side) -
                          body.axes.begin());
}

/// Whether the main access is a store that needs a `Realigner`, and nothing else streams.
bool realigns(const Body& body, const Packing& packing) {
  const Value& main = body.values[body.main];
  const Access& access = *main.access();
  const auto streaming = std::ranges::count_if(body.all<value::Load, value::Store>(),
                                               std::bind_front(&Body::streams, &body));
  return main.is<value::Store>() && body.streams(body.main) && streaming == 1 &&
         body.moves_packs(body.main) && main.operands.size() == 1 && !access.misaligned() &&
         packing.pack_size == 8 && itemsize(access.dtype) == 2 &&
         first_axis(body, Body::Side::columns) == body.inner && body.inner == body.rank() - 1 &&
         access.index.strides[body.inner] == 1 && !packing.aligns(body, access);
}

Packing epilogue_packing(const Body& body, const MatmulShape& shape) {
  const bool reduces = body.reduced_axes() != 0;
  const bool streams = body.streams(body.main);
  Packing packing{.pack_size = streams ? std::min(vector_size(body), 8) : 8,
                  .index = index_type(body)};
  if (reduces)
    packing.pack_size = std::max(packing.pack_size, 4);  // fewer elements need more totals
  // Channels-first images of 14 by 14 pixels, say, are made of whole shorter packs.
  if (shape.implicit && first_axis(body, body.axes[body.inner].side) != body.inner)
    packing.pack_size = std::gcd(packing.pack_size, body.axes[body.inner].length);
  const Access& main = *body.values[body.main].access();
  const bool partial = body.axes[body.inner].length % packing.pack_size != 0;

  // A pack must not straddle two axes. And where rows are not aligned, a warp's single elements
  // still lie side by side, which its partial packs would not. A group starts at any row.
  const bool straddles = partial && first_axis(body, body.axes[body.inner].side) != body.inner;
  const bool vectors = (main.index.strides[body.inner] == 1 && packing.aligns(body, main)) ||
                       realigns(body, packing);
  const bool along_groups =
      body.axes[body.inner].side == Body::Side::rows ? shape.groups_rows() : shape.groups_columns();
  if (straddles || along_groups || (!reduces && !vectors)) packing.pack_size = 1;
  packing.ragged = partial || shape.n % chunk_columns != 0 || shape.groups_columns();
  return packing;
}

/// The loads of whole rows of a tile.
std::vector<ValueId> streamed_inputs(const Body& body) {
  return body.select([&](ValueId id) {
    const auto* load = body.values[id].as<value::Load>();
    return load != nullptr && body.streams(id) && body.values[id].operands.empty() &&
           load->access.index.strides[body.rank() - 1] == 1;
  });
}

/// Adds `each_input`, which gives the address of each of those at a point.
void print_inputs(Source& source) {
  Code each(source);
  for (const ValueId id : streamed_inputs(source.body))
    each.line(fmt::format("use({});", each.address(id)));
  source.flag("streams_inputs", !each.text().empty());
  source.function("void each_input(const At& at, auto use)", each);
}

/// Adds `realigned`, which gives the address of that store at a point.
void print_realigned(Source& source) {
  source.flag("realigns", !source.staging.slots.empty());
  if (source.staging.slots.empty()) return;
  Code code(source);
  code.line(fmt::format("return {};", code.address(source.body.main)));
  source.function("auto* realigned(const At& at)", code);
}

EpilogueNeeds needs_of(const Body& body, const Packing& packing, const TiledOperands& operands) {
  const int products = static_cast<int>(operands.right.size());
  const bool implicit = operands.left[0].patches != nullptr || operands.right[0].patches != nullptr;
  EpilogueNeeds needs{.products = products,
                      .whole_panels = products > 1 && operands.right[0].row_major,
                      .work = work_per_point(body) + (packing.pack_size == 1 ? 12 : 0) +
                              (realigns(body, packing) ? 4 : 0),
                      .registers = 16 * (products - 1) + (packing.index == int64 ? 8 : 0) +
                                   (realigns(body, packing) ? 20 : 0),
                      .bytes = static_cast<double>(body.bytes()),
                      .a_transposed = !operands.left[0].row_major,
                      .b_transposed = operands.right[0].row_major};
  // An array that lies across the packs takes a sector for each element: the time of so many
  // instructions.
  for (const ValueId id : body.all<value::Load, value::Store>()) {
    needs.streams += body.streams(id) ? 1 : 0;
    if (body.streams(id) && std::abs(body.values[id].index()->strides[body.inner]) > 2)
      needs.work += body.values[id].is<value::Store>() ? 192 : 96;
  }
  for (const ValueId id : body.all<value::Load>()) {
    if (body.varies(id))
      needs.registers +=
          (body.streams(id) || packing.ragged ? 4 : 2) * itemsize(body.values[id].access()->dtype);
  }
  for (const auto* side : {&operands.left, &operands.right}) {
    const TiledOperand& first = (*side)[0];
    const bool has_short_rows = first.patches != nullptr && first.patches->channels < 64;
    needs.splits_sectors |= first.map.strides[0] % 32 != 0 && !has_short_rows;
  }
  if (implicit && packing.pack_size > 1) {
    // With channels first, a thread holds each channel's values for as many rows as it has packs.
    const auto of_rows = std::ranges::count_if(body.all<value::Load>(), [&](ValueId id) {
      return !body.varies(id) && body.values[id].axes != 0;
    });
    needs.registers += static_cast<int>(of_rows) * 80 / packing.pack_size;
    if (needs.streams > 1 && packing.pack_size < 8) needs.registers += 20;
  }
  // Long arithmetic, or a second input, has more values alive while the next ones arrive.
  if (streamed_inputs(body).size() > (needs.work > 12 ? 0 : 1)) needs.registers += 20;
  if (body.reduced_axes() != 0) {
    needs.work += 4 * static_cast<int>(body.all<value::Reduced>().size());
    needs.registers += body.inner < body.kept_rank
                           ? totals_bytes_per_row(body) * packing.pack_size / 4
                           : totals_bytes_per_row(body) * 4 / packing.pack_size;
    const auto stores = body.all<value::Store>();
    if (std::ranges::any_of(stores, std::bind_front(&Body::streams, &body))) needs.registers += 24;
  }
  return needs;
}

/// Returns the number of clusters to launch.
std::int64_t describe_order(KernelArguments& arguments, const MatmulShape& shape, const Tile& tile,
                            const ClusterGrid& grid, int blocks) {
  const auto [down, across] = grid;
  const std::int64_t height = std::min<std::int64_t>(
      band_rows * 128 / std::max(tile.rows, 128) / (shape.groups_rows() ? 1 : tile.cluster), down);
  const std::int64_t tiles = shape.splits * shape.batch * down * across;
  const std::int64_t clusters = std::min<std::int64_t>(tiles, blocks / tile.cluster);
  arguments.number("cluster", int32, tile.cluster);
  arguments.number("clusters", int32, clusters);
  arguments.number("tiles", int32, tiles);
  arguments.divider("matrix_tiles", int32, down * across);
  arguments.band_order("order", down, height, across);
  return clusters;
}

/// For reports.
std::string precision_of(const Node& product) {
  const MatmulConfig& config = *config_of<MatmulConfig>(product);
  const auto& how = config.how;
  const int pieces = config.pieces;
  if (const auto& prologue = config.prologue; prologue && !prologue->only_widens) {
    return fmt::format("{}, unpacked from {}-bit codes", name(prologue->weights->dtype),
                       8 * itemsize(prologue->source->dtype) / prologue->parts);
  }
  const DType a = product.operands[0]->dtype, b = product.operands[1]->dtype;
  if (how.method != kind::Matmul::Method::emulated) {
    return a == b ? std::string(name(a)) : fmt::format("{} by {}", name(a), name(b));
  }
  if (a == int8) return fmt::format("{} bits, from int8 residues", how.bits);
  return fmt::format("{} bits, from {} bfloat16 piece{}", how.bits, pieces, pieces > 1 ? "s" : "");
}

/// Makes the side that is paired or reduced the columns, using (a b)^T = b^T a^T.
void orient(Body& body, MatmulShape& shape, TiledOperands& operands) {
  std::optional<bool> swap;
  if (shape.fixed_columns) swap = shape.fixed_columns == Body::Side::rows;
  if (operands.left.size() + operands.right.size() > 2) swap = operands.left.size() > 1;
  for (const Body::Axis& axis : body.axes) {
    if (axis.reduced) swap = axis.side == Body::Side::rows;
  }
  // Views of images split their pixels into rows, which are often too short for whole packs.
  if (!arrange_epilogue(body, swap, shape.implicit)) return;
  std::swap(shape.m, shape.n);
  operands.transpose();
}

std::vector<Body::Axis> axes_of(const MatmulShape& shape, const Broadcast& space) {
  std::vector<Body::Axis> axes;
  if (shape.splits * shape.batch > 1) axes.push_back({shape.splits * shape.batch});
  for (const Body::Side side : {Body::Side::rows, Body::Side::columns}) {
    axes.push_back(
        {side == Body::Side::rows ? shape.m : shape.n, shape.reduced_side(space) == side, side});
  }
  return axes;
}

/// A group, lowered and oriented for the kernel.
struct Gemm {
  MatmulShape shape;
  TiledOperands operands;
  Body body;
  Packing packing;
  EpilogueNeeds needs;

  explicit Gemm(const Task& task)
      : shape(*task.group.kernels[0]),
        operands(task),
        body(*lower(task.group, task.around, axes_of(shape, task.group.space))) {
    orient(body, shape, operands);
    packing = epilogue_packing(body, shape);
    needs = needs_of(body, packing, operands);
  }
};

void add_prologue(const Task& task, const Prologue& prologue, Source& source, Step& step) {
  std::vector<Buffer> buffers;
  for (const NodePtr& array : MatmulOperands::of(*task.group.kernels[0]).arrays)
    buffers.push_back(task.viewed(array));
  const Body body = prologue.lower(buffers, task.around.slots);
  prologue.describe(body, source);
  step.bytes += body.bytes();
}

/// One step; or two if the epilogue reduces.
std::vector<Step> matmul_steps(const Task& task, const Gemm& gemm, const Tile& tile) {
  const auto& [shape, operands, body, packing, needs] = gemm;
  const Gpu& gpu = task.gpu;
  const auto [depth, shared_bytes, resident] = ring_for(shape, tile, gpu);

  Shape lengths;
  for (const Body::Axis& axis : body.axes) lengths.push_back(axis.length);
  Staging staging;
  if (realigns(body, packing)) staging.add(body.main, 0);
  Source source(body, packing, lengths, staging);
  source.resident_blocks = resident;
  if (!packing.ragged || body.inner == body.rank() - 1)
    source.masked_axes = (AxisSet{1} << first_axis(body, Body::Side::columns)) - 1;
  source.constant("kept_rank", body.kept_rank);
  source.constant("first_row_axis", first_axis(body, Body::Side::rows));
  source.constant("first_column_axis", first_axis(body, Body::Side::columns));
  source.constant("products", needs.products);
  source.constant("tile_rows", tile.rows);
  source.constant("tile_columns", tile.columns);
  source.constant("depth", depth);
  source.constant("warps", tile.warps);
  source.constant("slab_columns", slab_columns(shape, tile, gpu));
  source.flag("warp_specialized", gpu.warp_specializes());
  source.constant("shared_bytes", shared_bytes);
  source.flag("light", needs.work <= max_light_work && needs.registers <= max_light_registers);
  source.constant("step_k", shape.step_k);
  source.constant("a_panels", shape.a_panels);
  source.constant("b_panels", shape.b_panels);
  operands.describe(source, shape, tile, gpu);
  KernelArguments& arguments = source.arguments;
  arguments.divider("batch", int32, shape.batch);
  arguments.number("m", int32, shape.m);
  arguments.number("n", int32, shape.n);
  arguments.number("k_steps", int32, shape.k_steps());
  const ClusterGrid grid = grid_of(shape, tile, needs.products);
  const std::int64_t clusters =
      describe_order(arguments, shape, tile, grid, resident * gpu.sm_count);

  std::vector<Step> steps(1);
  steps[0] = step_of(body, "matmul");
  steps[0].bytes += operands.bytes;
  std::int64_t terms = shape.batch * shape.m * shape.n * (shape.k / shape.a_panels);
  if (const auto& patches = config_of<MatmulConfig>(*task.group.kernels[0])->patches)
    terms = terms / patches->columns() * patches->channels;
  steps[0].flops += 2 * terms * needs.products;
  steps[0].tiles = shape.splits * shape.batch * grid.down * grid.across * tile.cluster;
  steps[0].precision = precision_of(*task.group.kernels[0]);
  steps[0].demands.tensor_cost = 64.0 * shape.a_panels * shape.panel_matmuls() / shape.step_k;
  if (shape.prologue != nullptr) add_prologue(task, *shape.prologue, source, steps[0]);
  if (shape.gated) steps[0].gate = {*operands.control, body.bytes()};
  if (body.reduced_axes() != 0) {
    const std::int64_t across = ceil_div(shape.n, slab_columns(shape, tile, gpu) / needs.products);
    const std::int64_t bytes = across * shape.batch * shape.m * totals_bytes_per_row(body);
    const Address partials = task.workspace.scratch(bytes);
    arguments.from_slot("partials", "char*", partials);
    steps[0].bytes += bytes;
    steps[0].reason = "many tiles share each row, and leave partial totals";
    steps.push_back(merging_step(body, partials, across));
  }
  print_inputs(source);
  print_realigned(source);
  print_rows(source);
  print_passes(source, ", const PerElement<float, pack_size>* sums, auto& staged");
  const std::string skeleton = shape.prologue != nullptr ? "prologue_matmul"
                               : shape.promotes          ? "promoting_matmul"
                               : gpu.warp_specializes()  ? "matmul"
                                                         : "multistage_matmul";
  const int threads = gpu.warp_specializes() ? 384 : 32 * tile.warps;
  KernelCall call = source.finish(skeleton, "run_" + skeleton, threads);
  call.launch = {clusters * tile.cluster, threads, tile.cluster, shared_bytes};
  steps[0].call = std::move(call);
  note_accesses(body, steps.back());
  return steps;
}

/// The array that `sum` adds to each row of the product, if cuBLASLt can read it.
std::optional<Address> bias_in(const Task& task, const Node& sum) {
  const Node& product = *task.group.kernels[0];
  const MatmulShape shape(product);
  if (!is_map(sum, Op::add) || sum.dtype != product.dtype || shape.batch > 1 || shape.gated)
    return {};
  for (const int i : {0, 1}) {
    const Node* term = sum.operands[i].get();
    const NodePtr& bias = sum.operands[1 - i];
    if (term->is<kind::Reshape>()) term = term->operands[0].get();
    const Node* source = view_source(bias.get());
    // A product that is rounded before the sum would give other last bits.
    if (term != &product || task.around.rounded.contains(term) ||
        !task.group.reads.contains(source))
      continue;
    const auto buffer = view_buffer(bias.get(), task.around.buffer(source));
    if (buffer && buffer->dtype == product.dtype && buffer->alignment >= vector_bytes &&
        buffer->layout == Layout::of({shape.m, shape.n}, {0, 1})) {
      return buffer->address;
    }
  }
  return {};
}

/// cuBLASLt can take the products that have no kernel of ours, and those with at most a bias whose
/// rows are aligned.
std::optional<MatmulCall> as_library_call(const Task& task) {
  const Node& product = *task.group.kernels[0];
  const Node* result = task.group.writes[0];
  const Node* value = result->is<kind::Materialize>() ? result->operands[0].get() : result;
  const std::optional<Address> bias = bias_in(task, *value);
  const bool is_bare = value == &product || bias;
  const MatmulConfig& config = *config_of<MatmulConfig>(product);
  const MatmulOperands operands = MatmulOperands::of(product);
  if (task.group.writes.size() > 1 || !is_bare || operands.are_quantized(product.dtype) ||
      (operands.control && !config.gated) || config.splits > 1 || config.patches ||
      config.prologue) {
    return {};
  }
  const auto a = as_matrix(task.viewed(operands.values[0]), operands.values[0]->shape);
  const auto b = as_matrix(task.viewed(operands.values[1]), operands.values[1]->shape);
  const auto c = as_result(task.around.buffer(result), product.shape);
  if (!a || !b || !c || task.around.buffer(result).dtype != product.dtype) return {};
  const MatmulShape shape(product);
  const bool aligned = c->alignment >= vector_bytes && shape.may_use_cublas(task.gpu) &&
                       (a->column_stride == 1 || shape.m % 8 == 0);
  if (has_matmul_kernel(product) && !aligned) return {};
  return MatmulCall{product.dtype,
                    shape.batch,
                    shape.m,
                    shape.n,
                    shape.k,
                    *a,
                    *b,
                    *c,
                    {},
                    0,
                    config.how.method == kind::Matmul::Method::tf32,
                    bias};
}

std::vector<Choice> matmul_choices(const Task& task) {
  const auto& kernels = task.group.kernels;
  if (kernels.empty() || config_of<MatmulConfig>(*kernels[0]) == nullptr) return {};
  std::vector<Choice> choices;
  if (const std::optional<MatmulCall> call = as_library_call(task)) {
    const auto steps = [&task, call, gate = operand_at(*kernels[0], "control")] {
      Step step = gate ? gated_native_step(*call, task.viewed(gate).start())
                       : cublas_step(*call, task.workspace);
      step.writes.push_back(call->c.address);
      if (call->bias) step.reads.push_back({*call->bias});
      return std::vector{std::move(step)};
    };
    if (!call->bias) return {{memory_clocks(call->bytes()), steps}};
    choices.push_back({library_clocks(MatmulShape(*kernels[0]), task.gpu), steps});
  }
  const auto gemm = std::make_shared<const Gemm>(task);
  for (const auto& [tile, clocks] : tiles_for(gemm->shape, gemm->needs, task.gpu))
    choices.push_back(
        {clocks, [&task, gemm, own = tile] { return matmul_steps(task, *gemm, own); }});
  if (auto apart = epilogue_apart(task, gemm->body)) choices.push_back(std::move(*apart));
  return choices;
}

}  // namespace

extern const Family matmul_family{.expand = expand_matmuls,
                                  .rewrite = rewrite_for_epilogues,
                                  .refusal = epilogue_refusal,
                                  .pairs = can_pair,
                                  .choices = matmul_choices};

}  // namespace warpfuse
