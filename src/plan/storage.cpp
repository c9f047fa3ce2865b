#include "plan/storage.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>

#include "graph/order.hpp"
#include "graph/products.hpp"
#include "graph/views.hpp"
#include "kernels/attention/attention.hpp"
#include "kernels/library/matmul.hpp"
#include "kernels/matmul/product.hpp"
#include "kernels/matmul/tiled.hpp"
#include "plan/epilogue.hpp"
#include "plan/rewrite.hpp"
#include "plan/stacks.hpp"
#include "plan/target_reads.hpp"

namespace warpfuse {
namespace {

NodePtr copy_of(const NodePtr& node) {
  return make_node(kind::Map{Op::copy}, node->dtype, node->shape, {node});
}

Buffer argument(const Node& node, int slot, const Placement& placement) {
  return {{slot}, node.dtype, placement.alignment, Layout::of(node.shape, placement.strides)};
}

/// As an opaque node wants its arrays.
bool is_dense(const Node& node, const Buffer& buffer) {
  return buffer.alignment >= vector_bytes && buffer.layout == Layout::row_major(node.shape);
}

bool can_write_directly(const Node& node, const Buffer& buffer, const Gpu& gpu) {
  if (is_opaque_result(node)) return is_dense(node, buffer);
  if (node.is<kind::Matmul>()) return has_matmul_kernel(node, gpu) || as_result(buffer, node.shape);
  if (node.is<kind::FusedAttention, kind::Result>()) return attention_can_write(node, buffer);
  if (node.is<kind::Scatter>()) return buffer.alignment >= itemsize(node.dtype);  // for atomics
  return !node.is<kind::Input>();
}

bool permutes_attention(const Node& node) {
  return is_permutation(node) && view_source(&node)->is<kind::FusedAttention, kind::Result>() &&
         !is_opaque_result(*view_source(&node));
}

/// Places the source of a permutation so that the permuted array lies in `buffer`.
bool place_through(const Node& permuted, Buffer& buffer) {
  const auto outer = buffer.layout.strides_for(permuted.shape);
  if (!outer) return false;
  Strides strides;
  for (const AxisSource& from : permuted.as<kind::View>()->axes) {
    strides.push_back(from.axis < 0 ? 0 : (*outer)[from.axis]);
  }
  buffer.layout = Layout::of(permuted.operands[0]->shape, strides, buffer.layout.offset);
  return true;
}

enum class Reader : std::uint8_t { library, library_rows, tiles, rows_of_tiles };

bool can_read(Reader reader, const Buffer& buffer, const Shape& shape) {
  if (reader == Reader::library) return as_matrix(buffer, shape).has_value();
  if (reader == Reader::library_rows) return as_result(buffer, shape).has_value();
  const auto tiled = as_tiled(buffer, shape);
  return tiled && (tiled->row_major || reader == Reader::tiles);
}

/// Gives products and attention operands that they can read.
class OperandCopies {
 public:
  explicit OperandCopies(Storage& storage) : storage_(storage) {}

  /// The operand itself if the reader can see it through its views, and otherwise a copy.
  NodePtr readable(const NodePtr& operand, Reader reader) {
    const Node* source = view_source(operand.get());
    const auto buffer = view_buffer(operand.get(), storage_.planned(source));
    const bool in_memory = storage_.arguments.contains(source) ||
                           source->is<kind::Matmul, kind::Scatter, kind::FusedAttention>() ||
                           is_opaque_result(*source);
    const Shape& shape = operand->shape;
    const bool strided = buffer && can_read(reader, *buffer, shape);
    NodePtr result = operand;
    if (!strided || (!in_memory && source->size() > operand->size())) {
      // A matrix and its transpose share one copy, as a gradient's two products want them.
      const auto matrix = buffer ? as_matrix(*buffer, shape) : std::nullopt;
      const bool turned = (reader == Reader::library || reader == Reader::tiles) &&
                          (matrix ? matrix->column_stride != 1 : transposes(*operand));
      const NodePtr rows = turned ? Expr(operand).mT().node() : operand;
      NodePtr& copy = copies_[{rows, reader}];
      if (!copy) copy = copy_of(rows);
      if (reader >= Reader::tiles)
        storage_.padded[copy.get()] = padded_layout(rows->shape, rows->dtype);
      result = turned ? Expr(copy).mT().node() : copy;
    }
    storage_.stored.insert(view_source(result.get()));
    return result;
  }

  NodePtr dense(const NodePtr& operand) {
    const Node* source = operand->is<kind::Reshape>() ? operand->operands[0].get() : operand.get();
    const bool can_stay = !source->is<kind::View, kind::Constant, kind::Scalar, kind::Iota>() &&
                          is_dense(*source, storage_.planned(source));
    const NodePtr result = can_stay ? operand : copy_of(operand);
    storage_.stored.insert(view_source(result.get()));
    return result;
  }

  std::vector<NodePtr> of_product(const Node& product, const Gpu& gpu) {
    std::vector<NodePtr> operands = product.operands;
    const auto as_rows = [&](NodePtr& operand, bool turned, Reader reader) {
      NodePtr& known = oriented_[{operand, turned, reader}];  // so that two products still share it
      if (!known)
        known = turned ? Expr(readable(Expr(operand).mT().node(), reader)).mT().node()
                       : readable(operand, reader);
      operand = known;
    };
    const bool has_kernel = has_matmul_kernel(product, gpu);
    for (const int side : {0, 1}) {
      const std::optional<bool> turned =
          has_kernel ? reads_transposed(product, side) : std::nullopt;
      as_rows(operands[side], turned.value_or(false),
              !has_kernel ? Reader::library
              : turned    ? Reader::rows_of_tiles
                          : Reader::tiles);
      const Node* scales = Product::operand(product, Product::first_scales + side);
      if (scales == nullptr) continue;
      // A step reads one scale for each line. They should lie side by side where there are many,
      // unless k is so short that all of a tile's stay in L1.
      const bool many =
          scales->shape[scales->shape.size() - 2 + side] > 1024 && operands[0]->shape.back() > 2048;
      as_rows(operands[Product::first_scales + side], side == 0,
              many ? Reader::library_rows : Reader::library);
    }
    if (const Node* control = Product::operand(product, Product::control_operand))
      storage_.stored.insert(view_source(control));
    return operands;
  }

 private:
  Storage& storage_;
  std::map<std::pair<NodePtr, Reader>, NodePtr> copies_;
  std::map<std::tuple<NodePtr, bool, Reader>, NodePtr> oriented_;
};

/// For each Stage that adds to an earlier one, which has no other use, that earlier one. A total
/// then lies where it will end from its first chunk on.
std::unordered_map<const Node*, const Node*> running_totals(const Storage& storage) {
  std::unordered_map<const Node*, const Node*> earlier;
  if (std::ranges::none_of(storage.order, &Node::is<kind::Stage>)) return earlier;
  std::unordered_map<const Node*, int> uses;
  for (const NodePtr& node : storage.order) {
    for (const NodePtr& operand : node->operands) ++uses[operand.get()];
  }
  const auto is_private = [&](const Node* node) {
    return uses[node] == 1 && !storage.arguments.contains(node);
  };
  for (const NodePtr& node : storage.order) {
    if (!node->is<kind::Stage>() || !is_map(*node->operands[0], Op::add)) continue;
    const Node *sum = node->operands[0].get(), *total = sum->operands[0].get();
    if (total->is<kind::Stage>() && is_private(sum) && is_private(total))
      earlier[node.get()] = total;
  }
  return earlier;
}

}  // namespace

Buffer Storage::planned(const Node* node) const {
  if (const auto found = arguments.find(node); found != arguments.end()) return found->second;
  const auto found = padded.find(node);
  return {.dtype = node->dtype,
          .layout = found != padded.end() ? found->second : Layout::row_major(node->shape)};
}

Storage assign_storage(const std::vector<NodePtr>& outputs, const Signature& signature,
                       const Slots& slots, const std::vector<bool>& delayed, const Gpu& gpu) {
  Epilogues epilogues(gpu);
  if (std::ranges::any_of(outputs, &Node::is<kind::View, kind::Reshape>)) {
    for (const NodePtr& node : topological_order(outputs)) epilogues.add(*node);
  }
  std::vector<NodePtr> roots;
  std::unordered_map<const Node*, Buffer> placed;
  NodeSet last;
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (outputs[i]->size() == 0) continue;
    for (auto [node, buffer] :
         slabs_of(outputs[i], argument(*outputs[i], slots.output(i), signature.outputs[i]))) {
      while (node->is<kind::Reshape>() ||
             ((epilogues.permutes_one(*node) || permutes_attention(*node)) &&
              place_through(*node, buffer))) {
        node = node->operands[0];
      }
      if (delayed[i]) {
        node = copy_of(node->is<kind::Input>() ? copy_of(node) : node);
        last.insert(node.get());
      } else if (placed.contains(node.get()) || !can_write_directly(*node, buffer, gpu)) {
        node = copy_of(node);
      }
      placed[node.get()] = buffer;
      roots.push_back(node);
    }
  }

  // Whatever else reads an array should run before a scatter updates it in place.
  std::ranges::stable_partition(roots, std::not_fn(&Node::is<kind::Scatter>));
  const std::vector<NodePtr> order = topological_order(roots);
  const TargetReads target_reads(order);

  Storage storage;
  OperandCopies copies(storage);
  roots = transform(roots, order, [&](const Node& old, NodePtr node) {
    if (node->is<kind::Matmul, kind::Scatter>()) {
      std::vector<NodePtr> operands = node->operands;
      if (node->is<kind::Matmul>()) {
        operands = copies.of_product(*node, gpu);
      } else {
        // A scatter overwrites its target, which must then be of no use to anything else.
        const Node* target = old.operands[0].get();
        const TargetReads::Found reads = target_reads.of(old);
        const bool reuses =
            target->is<kind::Scatter>() && reads.no_others && !placed.contains(target);
        if (reuses || (target->is<kind::Input>() && !signature.overlaps.empty())) {
          for (const std::size_t i : reads.operands) {
            storage.stored.insert((operands[i] = copy_of(operands[i])).get());
          }
        }
        if (!reuses) operands[0] = copy_of(operands[0]);
        storage.stored.insert(operands[0].get());
      }
      if (operands != node->operands)
        node = make_node(node->kind, node->dtype, node->shape, operands);
      if (node->is<kind::Scatter>()) storage.stored.insert(node.get());
    } else if (node->is<kind::FusedAttention>()) {
      std::vector<NodePtr> operands = node->operands;
      for (NodePtr& operand : std::span(operands).first(fused::statistics)) {
        if (!operand->shape.empty()) operand = copies.readable(operand, Reader::rows_of_tiles);
      }
      if (NodePtr& statistics = operands[fused::statistics]; !statistics->shape.empty()) {
        storage.stored.insert(statistics.get());
      }
      // The kernel changes its sums and its counter, so no other may share them.
      if (NodePtr& sums = operands[fused::sums]; !sums->shape.empty()) {
        storage.stored.insert((sums = copy_of(sums)).get());
      }
      if (NodePtr& taken = operands[fused::taken]; !taken->is<kind::Constant>()) {
        storage.stored.insert((taken = copy_of(taken->operands[0])).get());
      }
      node = make_node(node->kind, node->dtype, node->shape, operands);
      storage.stored.insert(node.get());
    } else if (is_opaque(*node)) {
      std::vector<NodePtr> operands = node->operands;
      for (NodePtr& operand : operands) operand = copies.dense(operand);
      node = make_node(node->kind, node->dtype, node->shape, operands);
    } else if (node->is<kind::Stage, kind::Result, kind::PartialSums>()) {
      storage.stored.insert(node.get());
    } else if (const auto* input = node->as<kind::Input>()) {
      storage.arguments[node.get()] =
          argument(*node, Slots::input(input->index), signature.inputs[input->index]);
    }
    if (const auto output = placed.find(&old); output != placed.end()) {
      storage.arguments[node.get()] = output->second;
      storage.stored.insert(node.get());
    }
    if (last.contains(&old)) {
      storage.last.insert(node.get());
      storage.stored.insert(node->operands[0].get());
    }
    return node;
  });

  storage.order = running_order(roots);
  const auto totals = running_totals(storage);
  for (const NodePtr& node : storage.order | std::views::reverse) {
    if (const auto total = totals.find(node.get()); total != totals.end()) {
      storage.overwritten_by.emplace(total->second, storage.owner(node.get()));
    } else if (node->is<kind::Scatter>()) {
      storage.overwritten_by.emplace(node->operands[0].get(), storage.owner(node.get()));
    } else if (node->kind == Kind(kind::Result{2}) && !is_opaque_result(*node)) {
      storage.overwritten_by.emplace(node->operands[0]->operands[fused::sums].get(), node.get());
    }
  }
  return storage;
}

}  // namespace warpfuse
