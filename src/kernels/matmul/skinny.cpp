// Products of a few tokens by weights that are computed from a smaller array. That math is spliced
// into skinny_matmul.cuh as its prologue, so the weights are never stored.
#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "graph/views.hpp"
#include "kernels/matmul/rewrites.hpp"
#include "kernels/tiled.hpp"
#include "lower/source.hpp"
#include "math/promotion.hpp"
#include "step/memory_order.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The most weights that a lane unpacks from one row in a step.
constexpr int max_run = 32;
constexpr int max_parts = 8;
/// A costlier prologue would unroll into more code than the instruction cache holds.
constexpr int max_prologue_work = 24;

struct SkinnyConfig {
  int parts = 1;      // weights in each element of the compressed array
  int pack_size = 1;  // of those elements
  bool operator==(const SkinnyConfig&) const = default;

  int step_k() const { return 4 * parts * pack_size; }
};

struct SkinnyTile {
  int strips = 1, token_groups = 1, warps = 4;

  int rows() const { return 16 * strips; }
  int tokens() const { return 16 * token_groups; }
  int shared_bytes() const { return 4 * warps * tokens() * (rows() + 4); }
  /// On an SM, which leaves a thread 128, 168 or 255 registers.
  int resident_warps() const { return token_groups == 1 ? 16 : strips < 4 ? 12 : 8; }
};

bool can_splice(const Node& node) {
  return node.is<kind::Map, kind::View, kind::Reshape, kind::Concat, kind::Gather, kind::Iota,
                 kind::Constant, kind::Scalar>();
}

/// The math that makes the weights, and the largest array that it reads.
struct Prologue {
  const Node* source = nullptr;
  double bytes = 0;  // of all the arrays
  double work = 1;   // instructions for each weight

  explicit Prologue(const NodePtr& weights) {
    const auto bytes_of = [](const Node& node) { return node.size() * itemsize(node.dtype); };
    for (const NodePtr& node : topological_order({weights}, std::not_fn(can_splice))) {
      if (const auto* map = node->as<kind::Map>())
        work += 1.0 * info(map->op).cost * node->size() / weights->size();
      if (node->is<kind::Gather>()) work += 4.0 * node->size() / weights->size();
      if (can_splice(*node)) continue;
      bytes += bytes_of(*node);
      if (source == nullptr || bytes_of(*node) > bytes_of(*source)) source = node.get();
    }
  }
};

/// Every `parts`th element, from `part` on, in the shape `space`. The pick is taken past maps, and
/// into a stack of the parts, so that the planner sees what each part needs.
NodePtr part_of(const NodePtr& weights, int part, int parts, const Shape& space) {
  const auto passes = [](const Node& node) { return node.is<kind::Map, kind::Reshape>(); };
  std::unordered_map<const Node*, NodePtr> picked;
  for (const NodePtr& node : topological_order({weights}, std::not_fn(passes))) {
    NodePtr own;
    if (passes(*node)) {
      Nodes operands = node->operands;
      for (NodePtr& operand : operands) operand = picked.at(operand.get());
      own =
          node->is<kind::Map>() ? make_node(node->kind, node->dtype, space, operands) : operands[0];
    } else if (node->kind == Kind(kind::Concat{static_cast<int>(node->shape.size()) - 1}) &&
               node->shape.back() == parts && std::ssize(node->operands) == parts) {
      own = node->operands[part];
    } else {
      own = slice(reshape(node, {node->size() / parts, parts}), 1, part, 1);
    }
    picked[node.get()] = reshape(own, space);
  }
  return picked.at(weights.get());
}

bool lies_along_k(const NodePtr& weights, const Signature& signature) {
  MemoryOrders orders;
  for (const NodePtr& node : topological_order({weights})) {
    const auto* input = node->as<kind::Input>();
    const Layout stored =
        input ? Layout::of(node->shape, signature.inputs[input->index].strides) : Layout{};
    orders.add(*node, input ? &stored : nullptr);
  }
  return densest_step(orders.of(*weights)) == 1;
}

/// Every tile with its predicted clocks. Unpacking bounds the kernel before memory does.
std::vector<std::pair<SkinnyTile, double>> skinny_tiles(std::int64_t m, std::int64_t n,
                                                        std::int64_t k, const SkinnyConfig& config,
                                                        double work, const Gpu& gpu) {
  constexpr double load_latency = 1500;
  const int run = config.step_k() / 4;
  std::vector<std::pair<SkinnyTile, double>> tiles;
  for (const int token_groups : {1, 2}) {
    for (const int strips : {4, 2, 1}) {
      for (const int warps : {4, 8, 16}) {
        const SkinnyTile tile{strips, token_groups, warps};
        if (tile.resident_warps() % warps != 0) continue;
        const auto blocks =
            ceil_div(ceil_div(m, tile.tokens()) * ceil_div(n, tile.rows()), gpu.sm_count);
        const std::int64_t steps = ceil_div(k / config.step_k(), warps);
        // A warp's instructions. Its tokens' loads touch many lines, so count them several times.
        const double step = run * (strips * (2 * work + token_groups) + 4 * token_groups);
        const double issuing = blocks * warps / 4.0 * (steps * step + 200);
        const double waiting =
            ceil_div(blocks * warps, tile.resident_warps()) * steps * (load_latency + step);
        tiles.emplace_back(tile, std::max(issuing, waiting) + std::min(issuing, waiting) / 4);
      }
    }
  }
  return tiles;
}

/// `x` by the transpose of `weights`.
std::optional<Expr> by_computed_rows(const Expr& x, const Expr& weights, DType result,
                                     const Signature& signature, const Gpu& gpu) {
  const std::int64_t m = x.shape()[0], n = weights.shape()[0], k = weights.shape()[1];
  const auto [source, bytes, work] = Prologue(weights.node());
  const double stored_bytes = 2.0 * n * k;
  if (source == nullptr || !source->is<kind::Input>() || source->dtype == bool_ ||
      bytes >= stored_bytes || work > max_prologue_work || std::max({m, n, k}) >= 1 << 30) {
    return {};
  }
  const auto parts =
      static_cast<int>(std::min<std::int64_t>(n * k / source->size(), 2 * max_parts));
  if (parts * source->size() != n * k || max_parts % parts != 0) return {};
  const SkinnyConfig config{parts,
                            std::min(vector_bytes / itemsize(source->dtype), max_run / parts)};
  if (k % config.step_k() != 0 || !lies_along_k(weights.node(), signature)) return {};

  const double apart = memory_clocks(bytes + 2 * stored_bytes) + launch_clocks;
  if (std::ranges::min(skinny_tiles(m, n, k, config, work, gpu) | std::views::values) > apart)
    return {};

  const Shape space{n, k / config.step_k(), 4, config.pack_size};
  Ported ports{{{.name = "x", .reader = &tma_row_reader}, x.node()}};
  for (int part = 0; part < parts; ++part)
    ports.push_back({{"weights", Port::Use::spliced}, part_of(weights.node(), part, parts, space)});
  const KernelInfo info{.name = "matmul",
                        .noun = "a product",
                        .ends_group = "a product with a prologue takes no epilogue",
                        .can_write = [](const Node& node, const Buffer& to) {
                          return to.dtype == node.dtype && to.alignment >= itemsize(to.dtype) &&
                                 to.layout.strides_for(node.shape).has_value();
                        }};
  return Expr(kernel_node(info, config, result, {m, n}, ports));
}

Step skinny_step(const Task& task, const Body& body, const SkinnyTile& tile) {
  const Node& product = *task.group.kernels[0];
  const SkinnyConfig& config = *config_of<SkinnyConfig>(product);
  const NodePtr x = operand_at(product, "x");
  const std::int64_t m = product.shape[0], n = product.shape[1], k = x->shape[1];
  const TiledArray tokens = *as_tiled(task.viewed(x), x->shape);
  const Buffer& out = task.around.buffer(&product);

  const Packing packing{.pack_size = config.pack_size, .index = index_type(body)};
  Source source(body, packing, packing.steps(body));
  source.resident_blocks = tile.resident_warps() / tile.warps;
  source.alias("T", device_type(x->dtype));
  source.constant("parts", config.parts);
  source.constant("strips", tile.strips);
  source.constant("token_groups", tile.token_groups);
  source.constant("warps", tile.warps);
  source.constant("shared_bytes", tile.shared_bytes());
  KernelArguments& arguments = source.arguments;
  arguments.from_slot("x", "const char*", tokens.address);
  arguments.number("x_stride", int64, tokens.map.strides[0]);
  arguments.from_slot("out", fmt::format("{}*", device_type(out.dtype)), out.start());
  arguments.numbers("out_strides", *out.layout.strides_for(product.shape));
  arguments.number("m", int32, m);
  arguments.number("n", int32, n);
  arguments.number("k_steps", int32, k / config.step_k());
  arguments.divider("token_tiles", int32, ceil_div(m, tile.tokens()));
  source.print_pass(0, "", ", auto& results");
  KernelCall call = source.finish("skinny_matmul", "run_skinny_matmul", 32 * tile.warps);
  call.launch = {ceil_div(m, tile.tokens()) * ceil_div(n, tile.rows()), 32 * tile.warps, 1,
                 tile.shared_bytes()};

  Step step{.family = "matmul",
            .bytes = body.bytes() + 2 * m * k + m * n * itemsize(out.dtype),
            .call = std::move(call)};
  step.flops = 2 * m * n * k;
  step.precision = name(x->dtype);
  step.demands.tensor_cost = 1;
  note_accesses(body, step);
  step.reads.push_back({tokens.address});
  step.writes.push_back(out.address);
  return step;
}

}  // namespace

std::optional<Expr> with_prologue(const Product& product, bool has_epilogue,
                                  const Signature& signature, const Gpu& gpu) {
  const Expr &a = product.a.values, &b = product.b.values;
  if (itemsize(product.dtype) != 2 || product.is_quantized() || product.control || a.ndim() != 2)
    return {};
  const DType sums = has_epilogue ? float32 : product.dtype;
  if (const auto found = by_computed_rows(a, b.mT(), sums, signature, gpu))
    return converted(*found, product.dtype);
  const auto turned = by_computed_rows(b.mT(), a, sums, signature, gpu);
  return turned ? std::optional(converted(turned->mT(), product.dtype)) : std::nullopt;
}

std::vector<Choice> skinny_choices(const Task& task) {
  const Node& product = *task.group.kernels[0];
  const auto* config = config_of<SkinnyConfig>(product);
  if (config == nullptr) return {};
  const Node& part = *operand_at(product, "weights");
  std::vector<Body::Axis> axes;
  for (const std::int64_t length : part.shape) axes.push_back({length});
  const auto body = std::make_shared<Body>(*lower(task.group, task.around, axes));
  arrange_rules(*body);
  // The skeleton rounds them, two at a time.
  for (ValueId& id : body->results) {
    if (body->values[id].kind == Value::Kind(value::Round{part.dtype}))
      id = body->values[id].operands[0];
  }

  const std::int64_t n = product.shape[1], k = operand_at(product, "x")->shape[1];
  const double work = 1.0 * work_per_point(*body) / config->parts;
  std::vector<Choice> choices;
  for (const auto& [tile, clocks] : skinny_tiles(product.shape[0], n, k, *config, work, task.gpu)) {
    choices.push_back(
        {clocks, [&task, body, own = tile] { return std::vector{skinny_step(task, *body, own)}; }});
  }
  return choices;
}

}  // namespace warpfuse
