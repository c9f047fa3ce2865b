// The depthwise family: convolutions in which each filter reads one channel, and their gradients.
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "kernels/depthwise/kernel.hpp"
#include "kernels/depthwise/tiles.hpp"
#include "lower/code.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// An operand that is a batch of images.
struct ImageArray {
  Buffer buffer;
  Shape shape;
  Strides strides;

  ImageArray(const Task& task, const NodePtr& node)
      : buffer(task.viewed(node)), shape(node->shape), strides(*buffer.layout.strides_for(shape)) {}

  /// The elements of the longest vectors that all its rows start at.
  int vector() const {
    std::int64_t count = std::min(buffer.alignment, vector_bytes) / itemsize(buffer.dtype);
    for (const std::int64_t stride : std::span(strides).first(strides.size() - 1))
      count = std::gcd(count, stride);
    return static_cast<int>(std::gcd(count, buffer.layout.offset));
  }
};

/// What both skeletons know of a Kernel.
class DepthwiseCall {
 public:
  /// `limits` and `index` are what the kernel's other arrays allow and need.
  DepthwiseCall(const Task& task, VectorLimits limits, DType index)
      : node(*task.group.kernels[0]),
        conv(*config_of<nn::Depthwise>(node)),
        input(task, node.operands[0]),
        dtype(input.buffer.dtype),
        tiles(tile_depthwise(conv, dtype, {std::min(input.vector(), limits.input), limits.output},
                             task.gpu)),
        index(index) {
    widen_index_for(input);
  }

  const Node& node;
  const nn::Depthwise& conv;
  const ImageArray input;
  const DType dtype;
  const DepthwiseTiles tiles;
  DType index;

  /// A footprint may start well outside the array.
  void widen_index_for(const ImageArray& array) {
    const auto real = [](std::int64_t number) { return std::abs(static_cast<double>(number)); };
    double reach = real(element_count(conv.output_shape())) + real(conv.filters * conv.taps());
    for (std::size_t i = 0; i < array.shape.size(); ++i)
      reach += real(array.shape[i]) * real(array.strides[i]);
    for (const TiledAxis& axis : tiles.axes) {
      reach += (real(axis.outputs + axis.tile) * real(axis.stride) +
                real(axis.taps) * real(axis.dilation) + real(axis.before)) *
               (axis.axis < 0 ? 0 : std::max(real(array.strides[axis.axis]), 1.0));
    }
    if (reach > 0x1p31 - 0x1p24) index = int64;
  }

  void describe(KernelArguments& arguments, std::string_view name, const ImageArray& array) const {
    arguments.from_slot(std::string(name),
                        fmt::format("const {}*", device_type(array.buffer.dtype)),
                        array.buffer.start());
    Strides strides;
    for (const int axis : {tiles.axes[0].axis, tiles.axes[1].axis, tiles.axes[2].axis,
                           tiles.image_axis, conv.channel_axis()}) {
      strides.push_back(axis < 0 ? 0 : array.strides[axis]);
    }
    arguments.numbers(fmt::format("{}_strides", name), strides);
  }

  /// Adds the arguments that footprint.cuh needs, and returns its constants.
  std::string describe(KernelArguments& arguments) const {
    const auto each = [&](const auto& field) {
      Strides values;
      for (const TiledAxis& axis : tiles.axes) values.push_back(std::invoke(field, axis));
      return values;
    };
    describe(arguments, "input", input);
    arguments.numbers("inputs", each(&TiledAxis::inputs));
    arguments.numbers("outputs", each(&TiledAxis::outputs));
    arguments.numbers("strides", each(&TiledAxis::stride));
    arguments.numbers("dilations", each(&TiledAxis::dilation));
    arguments.numbers("starts",
                      each([&](const TiledAxis& axis) { return -axis.before - shift(axis); }));
    arguments.dividers("loops", index, each(&TiledAxis::turns));
    arguments.dividers("tiles", index, each(&TiledAxis::tiles));
    arguments.divider("lanes", index, tiles.lanes);
    arguments.divider("chunks", index, tiles.chunks);
    arguments.number("filters", index, conv.filters);

    std::string text = fmt::format("  using Element = {};\n", device_type(dtype));
    int looped = 0;
    for (int i = 0; const TiledAxis& axis : tiles.axes) {
      text += fmt::format("  using {} = Reach<{}, {}, {}, {}, {}, {}>;\n", "ZYX"[i], axis.tile,
                          axis.unrolled(), axis.tile > 1 ? axis.stride : 1,
                          axis.looped ? 1 : axis.dilation, axis.spread, shift(axis));
      looped |= static_cast<int>(axis.looped) << i++;
    }
    const auto is_ragged = [&](int i) { return tiles.axes[i].outputs % tiles.axes[i].tile != 0; };
    return text + declared("looped", looped) + declared("has_planes", tiles.axes[0].axis >= 0) +
           declared("channels_last", conv.channels_last) + declared("channels", tiles.channels) +
           declared("multiplier", conv.multiplier) + declared("input_run", tiles.input_run) +
           declared("ragged_rows", is_ragged(1)) + declared("ragged_columns", is_ragged(2));
  }

  template <class T>
  static std::string declared(std::string_view name, T value) {
    return fmt::format("  static constexpr {} {} = {};\n", std::is_same_v<T, bool> ? "bool" : "int",
                       name, value);
  }

  /// Adds the products.
  void count(Step& step) const {
    double products = static_cast<double>(element_count(conv.output_shape())) *
                      static_cast<double>(conv.summed * conv.taps());
    for (const TiledAxis& axis : tiles.axes) products /= static_cast<double>(axis.spread);
    for (const NodePtr& operand : node.operands)
      step.bytes += operand->size() * itemsize(operand->dtype);
    step.flops += static_cast<std::int64_t>(2 * products);
    step.demands.add({products, dtype == float64});
  }

 private:
  /// A footprint starts at a whole input, and at the start of a vector.
  std::int64_t shift(const TiledAxis& axis) const {
    const bool is_x = &axis == &tiles.axes[2];
    const bool checks_phase = axis.looped || &axis == tiles.axes.data();
    const std::int64_t period =
        (checks_phase ? 1 : axis.spread) * (is_x && !conv.channels_last ? tiles.input_run : 1);
    return -axis.before - floor_div(-axis.before, period) * period;
  }
};

/// Adds `point`, which gives an output's coordinates in the epilogue.
void print_output_point(Source& source, const DepthwiseCall& call) {
  std::vector<std::string> coordinates(call.node.shape.size(), "0");
  coordinates[0] = "output.image";
  coordinates[call.conv.channel_axis()] = "output.channel";
  source.masked_axes = 0;
  for (int i = 0; i < 3; ++i) {
    const int axis = call.tiles.axes[i].axis;
    if (axis < 0) continue;
    coordinates[axis] = fmt::format("output.pixel[{}]", i);
    source.masked_axes |= AxisSet{1} << axis;
  }
  Code code(source);
  code.line(fmt::format("return {{{{{}}}}};", fmt::join(coordinates, ", ")));
  source.function("At point(const TileCorner<Index>& output)", code);
}

void describe_weights(Source& source, const DepthwiseCall& call, const Buffer& weights) {
  const DepthwiseTiles& tiles = call.tiles;
  const bool taps_first = wants_taps_first(call.conv);
  const std::int64_t run =
      taps_first ? tiles.channels
                 : std::gcd(tiles.unrolled() * tiles.channels, vector_bytes / itemsize(call.dtype));
  source.flag("taps_first", taps_first);
  source.flag("flipped", call.conv.transposed);
  source.constant("weight_run", static_cast<int>(run));
  source.arguments.from_slot("weights", "const Element*", weights.start());
}

void describe_offsets(KernelArguments& arguments, const DepthwiseCall& call,
                      const ImageArray& offsets) {
  call.describe(arguments, "offsets", offsets);
  Strides steps = call.conv.pool().offset_steps();
  steps.insert(steps.begin(), call.tiles.axes.size() - steps.size(), 0);
  std::int64_t last = 0;
  for (std::size_t i = 0; i < steps.size(); ++i) last += (call.tiles.axes[i].taps - 1) * steps[i];
  arguments.numbers("offset_steps", steps);
  arguments.number("last_offset", int32, last);
}

Step depthwise_step(const Task& task) {
  const Shape& shape = task.group.kernels[0]->shape;
  std::vector<Body::Axis> axes;
  for (const std::int64_t length : shape) axes.push_back({length});
  Body body = lower_on_axes(task.group, task.around, axes);
  arrange_stencil(body);
  const int vector = vector_bytes / static_cast<int>(itemsize(task.group.kernels[0]->dtype));
  std::optional<ImageArray> offsets;
  if (const NodePtr given = operand_at(*task.group.kernels[0], "offsets"))
    offsets.emplace(task, given);
  DepthwiseCall call(task,
                     {offsets ? offsets->vector() : vector, std::min(vector_size(body), vector)},
                     index_type(body));
  if (offsets) call.widen_index_for(*offsets);
  const DepthwiseTiles& tiles = call.tiles;

  Source source(body, {.pack_size = tiles.pack_size, .index = call.index}, shape);
  KernelArguments& arguments = source.arguments;
  source.declare_constants(call.describe(arguments));
  source.constant("summed", static_cast<int>(call.conv.summed));
  if (const NodePtr weights = operand_at(call.node, "weights"))
    describe_weights(source, call, task.viewed(weights));
  if (offsets) describe_offsets(arguments, call, *offsets);
  if (call.conv.operand == nn::Depthwise::Operand::none)
    arguments.number("share", compute_type(call.dtype), call.conv.share);
  arguments.number("turns", call.index, tiles.turns());
  const std::int64_t threads = tiles.count() * tiles.lanes * tiles.chunks;
  arguments.number("threads", call.index, threads);
  print_output_point(source, call);
  source.print_pass(0, "", ", const auto* sums");
  KernelCall kernel = source.finish("depthwise", "run_depthwise", DepthwiseTiles::threads);
  kernel.launch = {ceil_div(threads, DepthwiseTiles::threads), DepthwiseTiles::threads};

  Step step = step_of(body, "depthwise");
  call.count(step);
  note_accesses(body, step);
  step.call = std::move(kernel);
  return step;
}

Step filter_sums_step(const Task& task) {
  const Node& node = *task.group.kernels[0];
  const ImageArray cotangent(task, node.operands[1]);
  DepthwiseCall call(task, {vector_bytes, cotangent.vector()},
                     node.size() < 1 << 30 ? int32 : int64);
  call.widen_index_for(cotangent);
  const DepthwiseTiles& tiles = call.tiles;
  constexpr int threads = DepthwiseTiles::threads;

  KernelArguments arguments;
  const std::string constants = fmt::format("  using Index = {};\n", device_type(call.index)) +
                                call.describe(arguments) +
                                DepthwiseCall::declared("cotangent_run", tiles.pack_size);
  call.describe(arguments, "cotangent", cotangent);
  arguments.from_slot("totals", "Value<Element>*", task.around.buffer(&node).start());
  arguments.divider("turns", call.index, tiles.turns());
  arguments.number("tile_count", call.index, tiles.count());
  arguments.number("slots", call.index, threads / tiles.lanes);
  arguments.number("parts", call.index, node.shape[0]);
  KernelCall kernel =
      kernel_call("filter_sums", "run_filter_sums", threads, 0, constants, arguments);
  const std::int64_t totals =
      tiles.unrolled() * tiles.channels * (call.conv.channels_last ? threads : threads / 32);
  kernel.launch = {node.shape[0] * tiles.chunks * tiles.turns(), threads, 1,
                   static_cast<int>(totals * itemsize(node.dtype))};

  Step step{.family = "depthwise", .bytes = node.size() * itemsize(node.dtype)};
  call.count(step);
  step.call = std::move(kernel);
  return step;
}

std::vector<Choice> depthwise_choices(const Task& task) {
  const auto& kernels = task.group.kernels;
  const auto* conv = kernels.empty() ? nullptr : config_of<nn::Depthwise>(*kernels[0]);
  if (conv == nullptr) return {};
  const Step step = conv->for_weights() ? filter_sums_step(task) : depthwise_step(task);
  return {{memory_clocks(static_cast<double>(step.bytes)), [step] { return std::vector{step}; }}};
}

std::string_view depthwise_refusal(const Group& group, const Joiner& root, const Gpu&) {
  if (group.kernels.empty() || config_of<nn::Depthwise>(*group.kernels[0]) == nullptr) return "";
  if (smaller_size(root.space) < larger_size(root.space))
    return "a depthwise convolution fuses only elementwise math";
  return root.transposes ? "the next step stores in another order" : "";
}

}  // namespace

extern const Family depthwise_family{.expand = expand_depthwise,
                                     .rewrite = fold_margins,
                                     .refusal = depthwise_refusal,
                                     .choices = depthwise_choices};

}  // namespace warpfuse
