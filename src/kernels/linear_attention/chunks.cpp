// The source, the arguments and the launch of each kernel.
#include "kernels/linear_attention/chunks.hpp"

#include <algorithm>

#include "kernels/tiled.hpp"
#include "lower/source.hpp"
#include "support.hpp"
#include "warpfuse/math.hpp"

namespace warpfuse {
namespace {

constexpr int square_bytes = 2 * chunk_length * chunk_length;
constexpr int most_key_columns = 256;

struct ChunkConfig {
  ChunkKernel kernel;
  ChunkedCall call;
  std::vector<ChunkResult> results;  // Result i + 1 is entry i
  bool operator==(const ChunkConfig&) const = default;
};

Shape in_memory(const ChunkResult& result) {
  Shape shape = result.spec.shape;
  if (result.by_token) std::swap(shape[1], shape[2]);
  return shape;
}

bool is_strided(const Buffer& buffer, const Shape& shape) {
  return buffer.alignment >= itemsize(buffer.dtype) && buffer.layout.strides_for(shape);
}

/// Floats move one by one, and 16-bit tokens in vectors.
bool can_store(const Node& node, const Buffer& buffer) {
  if (!is_strided(buffer, node.shape) || buffer.layout.offset != 0) return false;
  return node.dtype == float32 || has_vector_rows(buffer, node.shape);
}

const Reader* reader_for(std::string_view port) {
  static constexpr Reader strided{is_strided};
  static constexpr Reader dense{[](const Buffer& buffer, const Shape& shape) {
    return buffer.alignment >= itemsize(buffer.dtype) && buffer.layout == Layout::row_major(shape);
  }};
  if (is_among<std::string_view>(port, {"log_decay", "beta", "first"})) return &strided;
  const bool is_dense = is_among<std::string_view>(
      port, {"ends", "scale", "factors", "scores", "inverse", "states", "flows"});
  return is_dense ? &dense : &tma_row_reader;
}

struct ChunkBlock {
  std::int64_t count = 0;
  int shared_bytes = 0;
  int resident = 1;  // on an SM, which sets a thread's registers
  int warpgroups = 1;
  int depth = 1;  // of its ring of tiles
};

/// A sweep has a block for each head of each sequence, and for every 64 or 128 of its values. Few
/// blocks each get an SM and a deep ring. Many share their keys, or else their SM,
/// where warpgroups can trade registers.
ChunkBlock sweep_block(ChunkKernel kernel, const ChunkedCall& call, const Gpu& gpu) {
  const int queries = kernel != ChunkKernel::replay ? 1 : 0, delta = call.delta ? 1 : 0;
  const auto with = [&](int warpgroups, int depth, int resident = 1) {
    const int keys = (1 + queries + (call.by_channel ? delta : 0)) * call.key_columns() / 64;
    const int stage = (keys + warpgroups + queries + delta) * square_bytes + call.factor_bytes();
    const std::int64_t pairs = (call.sequences + (call.packed ? 1 : 0)) * call.pieces * call.heads;
    return ChunkBlock{pairs * ceil_div(call.value_size, 64 * warpgroups), depth * stage, resident,
                      warpgroups, depth};
  };
  std::vector<ChunkBlock> menu{with(1, 4), with(1, 3), with(1, 2), with(1, 1)};
  if (menu[0].count > gpu.sm_count && gpu.warp_specializes() && call.key_size <= 128) {
    menu.insert(menu.begin(), with(1, 2, 2));
    if (round_up(call.value_size, 64) % 128 == 0)
      menu.insert(menu.begin(), {with(2, 3), with(2, 2)});
  }
  return *std::find_if(menu.begin(), menu.end() - 1, [&](const ChunkBlock& block) {
    return gpu.resident_blocks(block.shared_bytes) >= block.resident;
  });
}

ChunkBlock block_for(ChunkKernel kernel, const ChunkedCall& call, const Gpu& gpu) {
  const int panels = call.key_columns() / 64;
  if (kernel == ChunkKernel::gradients) {
    // With fewer sums there are registers for a third block, which is worth more than a second
    // stage.
    const bool is_light = !call.delta && !call.by_channel;
    const int squares = is_light ? 6 : 12;
    return {call.chunks() * panels, squares * square_bytes + 256 + 288, is_light ? 3 : 2, 1,
            is_light ? 1 : 2};
  }
  if (kernel != ChunkKernel::pairs) return sweep_block(kernel, call, gpu);
  const int decay = call.by_channel ? 4 * (chunk_length + 1) * 72 + 16 : 288;
  return {call.chunks(), (2 * panels + 2) * square_bytes + decay + 4 * chunk_length,
          call.by_channel ? 2 : 4};
}

/// On the tensor cores, for a chunk.
std::int64_t flops_of(ChunkKernel kernel, const ChunkedCall& call) {
  const std::int64_t k = call.key_size, v = call.value_size, c = chunk_length;
  const int delta = call.delta ? 1 : 0, levels = call.by_channel ? 7 : 1;
  switch (kernel) {
    case ChunkKernel::pairs: return 2 * c * c * ((1 + delta) * levels * k + delta * 4 * c);
    case ChunkKernel::replay: return 2 * c * v * ((1 + delta) * k + delta * c);
    case ChunkKernel::gradients:
      return 2 * c * ((2 + delta) * k * v + (1 + delta) * c * (v + 2 * levels * k));
    default: return 2 * c * v * ((2 + delta) * k + (1 + delta) * c);
  }
}

/// Returns the bytes that the kernel reads.
std::int64_t describe_operands(KernelArguments& arguments, const Task& task, const Node& node,
                               const ChunkedCall& call) {
  std::int64_t bytes = 0;
  for (const Port& port : kernel_info(node)->ports) {
    const NodePtr operand = operand_at(node, port.name);
    const Buffer buffer = task.viewed(operand);
    const std::string name(port.name);
    bytes += operand->size() * itemsize(operand->dtype);
    if (port.reader == &tma_row_reader) {
      const TiledArray array = *as_tiled(buffer, operand->shape);
      arguments.tiled(name, array.address, array.map, array.inner_batch, false);
    } else {
      arguments.from_slot(name, fmt::format("const {}*", device_type(buffer.dtype)),
                          buffer.start());
      if (operand->shape.size() == 4)
        arguments.numbers(name + "_strides", *buffer.layout.strides_for(operand->shape));
    }
    if (name == "q") arguments.divider("q_group", int32, call.heads / operand->shape[1]);
    if (name == "k" || name == "writes")
      arguments.divider("k_group", int32, call.heads / operand->shape[1]);
  }
  return bytes;
}

/// Those that nothing reads are left out. Returns the bytes of the others.
std::int64_t describe_results(KernelArguments& arguments, std::string& constants, const Task& task,
                              const ChunkConfig& config) {
  std::int64_t bytes = 0;
  for (int index = 1; const ChunkResult& result : config.results) {
    const std::optional<Buffer> buffer = task.result(index++);
    constants +=
        fmt::format("  static constexpr bool writes_{} = {};\n", result.name, buffer.has_value());
    if (!buffer) continue;
    bytes += element_count(result.spec.shape) * itemsize(result.spec.dtype);
    arguments.from_slot(std::string(result.name), fmt::format("{}*", device_type(buffer->dtype)),
                        buffer->start());
    if (result.spec.shape.size() < 4) continue;
    Strides strides = *buffer->layout.strides_for(in_memory(result));
    if (result.by_token) std::swap(strides[1], strides[2]);
    arguments.numbers(fmt::format("{}_strides", result.name), strides);
  }
  return bytes;
}

Step chunk_step(const Task& task, const Node& node, const ChunkConfig& config) {
  const auto& [kernel, call, results] = config;
  const ChunkBlock block = block_for(kernel, call, task.gpu);
  const bool is_sweep = kernel != ChunkKernel::pairs && kernel != ChunkKernel::gradients;
  std::string constants = fmt::format("  using Element = {};\n", device_type(call.dtype));
  const auto constant = [&]<class T>(std::string_view name, T value) {
    constants += fmt::format("  static constexpr {} {} = {};\n",
                             std::is_same_v<T, bool> ? "bool" : "int", name, value);
  };
  constant("warp_specialized", task.gpu.warp_specializes());
  constant("packed", call.packed);
  constant("by_channel", call.by_channel);
  constant("delta", call.delta);
  constant("key_columns", call.key_columns());
  constant("factor_bytes", call.factor_bytes());
  constant("depth", block.depth);
  constant("shared_bytes", block.shared_bytes);

  KernelArguments arguments;
  std::int64_t bytes = describe_operands(arguments, task, node, call);
  bytes += describe_results(arguments, constants, task, config);
  arguments.divider("heads", int32, call.heads);
  arguments.divider("chunks", int32, call.chunks_in_entry());
  arguments.number("length", int32, call.length);
  arguments.number("sequences", int32, call.sequences);
  arguments.number("key_size", int32, call.key_size);
  arguments.number("value_size", int32, call.value_size);
  if (is_sweep) {
    constant("reverse", kernel == ChunkKernel::backward);
    constant("has_queries", kernel != ChunkKernel::replay);
    constant("has_first", operand_at(node, "first") != nullptr);
    constant("warpgroups", block.warpgroups);
    constant("resident", block.resident);
    arguments.divider("pieces", int32, call.pieces);
    arguments.divider("slabs", int32, ceil_div(call.value_size, 64 * block.warpgroups));
  } else {
    constant("decays", call.decays);
    constant("has_scale", operand_at(node, "scale") != nullptr);
    arguments.number("fixed_scale", float32, call.fixed_scale);
  }

  const std::string skeleton = is_sweep                       ? "chunk_sweep"
                               : kernel == ChunkKernel::pairs ? "chunk_pairs"
                                                              : "chunk_gradients";
  const int threads = 128 * (block.warpgroups + (is_sweep ? 1 : 0));
  KernelCall launched =
      kernel_call(skeleton, "run_" + skeleton, threads, block.resident, constants, arguments);
  launched.launch = {block.count, threads, 1, block.shared_bytes};
  return {.family = "linear attention",
          .bytes = bytes,
          .flops = call.chunks() * flops_of(kernel, call),
          .tiles = block.count,
          .call = std::move(launched)};
}

}  // namespace

std::int64_t ChunkedCall::chunks_in_entry() const {
  return ceil_div(length, chunk_length) + (packed ? sequences : 0);
}

int ChunkedCall::key_columns() const { return static_cast<int>(round_up(key_size, 64)); }

ChunkArrays chunk_kernel(ChunkKernel kernel, const ChunkedCall& call, const ChunkArrays& operands,
                         const std::vector<ChunkResult>& results) {
  static constexpr std::array names{"pairs of tokens", "sweep", "sweep for the states",
                                    "sweep back", "gradients of the tokens"};
  Ported ports;
  for (const auto& [name, operand] : operands)
    ports.emplace_back(Port{name, Port::Use::read, reader_for(name)}, operand);
  const NodePtr node = kernel_node({.name = names.at(static_cast<std::size_t>(kernel)),
                                    .noun = "linear attention",
                                    .ends_group = "linear attention fuses with nothing",
                                    .can_write = can_store,
                                    .permutes_results = true},
                                   ChunkConfig{kernel, call, results}, float32, {}, ports);
  ChunkArrays made;
  for (int index = 1; const ChunkResult& result : results) {
    const Expr value(result_of(node, index++, result.spec.dtype, in_memory(result)));
    made[result.name] = (result.by_token ? permute_dims(value, {0, 2, 1, 3}) : value).node();
  }
  return made;
}

bool chunk_kernels_take(const ChunkedCall& call, const Gpu& gpu) {
  if (call.key_size > most_key_columns) return false;
  using enum ChunkKernel;
  return std::max(call.length, call.value_size) < 1 << 30 &&
         std::ranges::all_of(
             std::array{pairs, backward, gradients},
             [&](ChunkKernel kernel) {
               const ChunkBlock block = block_for(kernel, call, gpu);
               return block.count < 1 << 30 && block.shared_bytes <= gpu.shared_bytes_per_block;
             });
}

std::vector<Choice> chunk_choices(const Task& task) {
  const auto& kernels = task.group.kernels;
  const auto* config = kernels.empty() ? nullptr : config_of<ChunkConfig>(*kernels[0]);
  if (config == nullptr) return {};
  const Step step = chunk_step(task, *kernels[0], *config);
  return {{memory_clocks(step.bytes), [step] { return std::vector{step}; }}};
}

}  // namespace warpfuse
