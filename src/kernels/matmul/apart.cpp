// The other way to run a product with an epilogue: store the product, and let another family's
// kernel do the rest.
#include "kernels/matmul/kernel.hpp"

#include <algorithm>

#include "kernels/tiled.hpp"
#include "lower/packing.hpp"

namespace warpfuse {
namespace {

/// The epilogue must see the same sums either way, so they are stored unrounded unless it rounds
/// them.
DType stored_type(const Task& task) {
  const Node* product = task.group.kernels[0];
  return task.around.rounded.contains(product) ? product->dtype : compute_type(product->dtype);
}

std::vector<Step> steps_apart(const Task& task) {
  const Node* product = task.group.kernels[0];
  const bool is_written = std::ranges::count(task.group.writes, product) > 0;
  Buffer stored{.dtype = stored_type(task),
                .layout = tma_reader.copy_layout(product->shape, stored_type(task))};
  if (is_written) {
    stored = task.around.buffer(product);
  } else {
    stored.address = task.workspace.scratch(stored.layout.span() * itemsize(stored.dtype));
  }
  Surroundings around = task.around;
  around.buffer = [&](const Node* node) -> const Buffer& {
    return node == product ? stored : task.around.buffer(node);
  };

  const Group first{identity_pattern(product->size()), {product}, task.group.reads, {product}};
  Group rest = task.group;
  rest.kernels.clear();
  rest.reads.insert(product);
  std::erase(rest.writes, product);
  const auto steps_for = [&](const Group& group) {
    Task part{group, around, task.gpu, task.workspace, task.families, task.deterministic};
    return cheapest_steps(part);
  };
  std::vector<Step> steps = steps_for(first);
  steps.back().operations = {std::string(name(*product))};
  steps.back().reason = "its epilogue is faster as a kernel of its own";
  std::ranges::move(steps_for(rest), std::back_inserter(steps));
  return steps;
}

}  // namespace

std::optional<Choice> epilogue_apart(const Task& task, const Body& epilogue) {
  const Node& product = *task.group.kernels[0];
  const MatmulShape shape(product);
  // A group that stores nothing as large as its product may exist to save that memory.
  const bool stores_whole = std::ranges::any_of(
      task.group.writes, [&](const Node* node) { return node->size() == product.size(); });
  const bool is_bare = task.group.writes == std::vector{&product};
  if (task.group.kernels.size() > 1 || !stores_whole || is_bare || shape.gated ||
      config_of<MatmulConfig>(product)->splits > 1 || product.size() < 1 << 20) {
    return {};
  }
  const double bytes = 1.0 * product.size() * itemsize(stored_type(task));
  const double instructions = 1.0 * product.size() * (5 + work_per_point(epilogue));
  const double rest =
      std::max(memory_clocks(bytes + epilogue.bytes()), instructions / (100 * task.gpu.sm_count));
  return Choice{bare_clocks(shape, stored_type(task), task.gpu) + launch_clocks + rest,
                [&task] { return steps_apart(task); }};
}

}  // namespace warpfuse
