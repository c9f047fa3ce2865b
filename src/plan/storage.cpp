#include "plan/storage.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>

#include "graph/transform.hpp"
#include "kernels/epilogues.hpp"
#include "warpfuse/expr.hpp"

namespace warpfuse {
namespace {

NodePtr copy_of(const NodePtr& node) {
  return make_node(kind::Map{Op::copy}, node->dtype, node->shape, {node});
}

Buffer argument(const Node& node, int slot, const Placement& placement) {
  return {{slot},
          node.dtype,
          placement.alignment,
          Layout::of(node.shape, placement.strides),
          placement.row};
}

/// As an opaque node wants its arrays.
bool is_dense(const Node& node, const Buffer& buffer) {
  return buffer.alignment >= vector_bytes && buffer.layout == Layout::row_major(node.shape);
}

/// The Kernel that makes the node, or null.
const KernelInfo* maker_of(const Node& node) {
  return kernel_info(node.is<kind::Result>() ? *node.operands[0] : node);
}

const Node* unreshaped(const NodePtr& node) {
  return (node->is<kind::Reshape>() ? node->operands[0] : node).get();
}

bool is_record(const Node& node) {
  const auto* loop = node.is<kind::Result>() ? node.operands[0]->as<kind::Loop>() : nullptr;
  return loop != nullptr && node.as<kind::Result>()->index >= loop->states;
}

/// A loop takes any strides for its arrays, but for its states, if their last axis is dense.
/// With `or_steps`, their first may be instead, alone or with the second as one run.
bool has_dense_rows(const Node& node, const Buffer& buffer, bool or_steps = false) {
  const auto strides = buffer.layout.strides_for(node.shape);
  if (buffer.alignment < vector_bytes || buffer.layout.offset != 0 || !strides || strides->empty())
    return false;
  const bool in_runs =
      strides->size() > 1 && (*strides)[1] == 1 && strides->front() == node.shape[1];
  return strides->back() == 1 || (or_steps && (strides->front() == 1 || in_runs));
}

bool can_write_directly(const Node& node, const Buffer& buffer) {
  if (is_record(node) && has_dense_rows(node, buffer, true)) return true;
  if (is_opaque_result(node)) return is_dense(node, buffer);
  if (const KernelInfo* kernel = maker_of(node))
    return kernel->can_write == nullptr || kernel->can_write(node, buffer);
  if (node.is<kind::Scatter>()) return buffer.alignment >= itemsize(node.dtype);  // for atomics
  return !node.is<kind::Input>();
}

bool permutes_kernel(const Node& node) {
  const KernelInfo* kernel = is_permutation(node) ? maker_of(*view_source(&node)) : nullptr;
  return kernel != nullptr && kernel->permutes_results;
}

/// The maps with one reader that come of a reduction along their last axis, as a softmax does. To
/// share that reduction's kernel, one must be stored itself, and not through a permutation.
NodeSet row_finishers(const Nodes& order) {
  std::unordered_map<const Node*, Broadcast> spaces;  // of a reduction that each comes of
  std::unordered_map<const Node*, int> uses;
  for (const NodePtr& node : order) {
    if (node->is<kind::Reduce>()) spaces[node.get()] = reduce_pattern(*node);
    const bool passes_on = node->is<kind::Map, kind::Reshape>() ||
                           (node->is<kind::View>() && broadcast_pattern(*node));
    for (const NodePtr& operand : node->operands) {
      ++uses[operand.get()];
      if (const auto space = spaces.find(operand.get()); passes_on && space != spaces.end())
        spaces.emplace(node.get(), space->second);
    }
  }
  NodeSet found;
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): it only fills a set
  for (const auto& [node, space] : spaces) {
    if (node->is<kind::Map>() && uses[node] == 1 && space.size() == 2 && space[1].repeats &&
        larger_size(space) == node->size() && space[1].length == node->shape.back()) {
      found.insert(node);
    }
  }
  return found;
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

/// Gives Kernels and opaque nodes operands that they can read.
class OperandCopies {
 public:
  explicit OperandCopies(Storage& storage) : storage_(storage) {}

  NodePtr at_port(const NodePtr& operand, const Port& port) {
    if (port.use == Port::Use::spliced || port.use == Port::Use::summed) return operand;
    NodePtr result = operand;
    if (port.use == Port::Use::updated) result = copy_of(operand);
    if (port.reader != nullptr) {
      // Remembered, so that two Kernels still share it.
      NodePtr& known = oriented_[{operand, port.transposed, port.reader}];
      if (!known) {
        known = port.transposed
                    ? Expr(readable(Expr(operand).mT().node(), *port.reader)).mT().node()
                    : readable(operand, *port.reader);
      }
      result = known;
    }
    storage_.stored.insert(view_source(result.get()));
    return result;
  }

  NodePtr dense(const NodePtr& operand) {
    const Node* source = unreshaped(operand);
    const bool can_stay = !source->is<kind::View, kind::Constant, kind::Scalar, kind::Iota>() &&
                          is_dense(*source, storage_.planned(source));
    const NodePtr result = can_stay ? operand : copy_of(operand);
    storage_.stored.insert(view_source(result.get()));
    return result;
  }

 private:
  /// The operand itself if the reader can see it through its views, and otherwise a copy.
  NodePtr readable(const NodePtr& operand, const Reader& reader) {
    const Node* source = view_source(operand.get());
    const auto buffer = view_buffer(operand.get(), storage_.planned(source));
    const bool in_memory = storage_.arguments.contains(source) ||
                           source->is<kind::Kernel, kind::Scatter, kind::Materialize>() ||
                           is_opaque_result(*source);
    const bool strided = buffer && reader.can_read(*buffer, operand->shape);
    if (strided && (in_memory || source->size() <= operand->size())) return operand;
    // A matrix and its transpose share one copy, as a gradient's two products want them.
    const bool turned = reader.copies_transposed != nullptr &&
                        reader.copies_transposed(*operand, buffer ? &*buffer : nullptr);
    const NodePtr rows = turned ? Expr(operand).mT().node() : operand;
    NodePtr& copy = copies_[{rows, &reader}];
    if (!copy) copy = copy_of(rows);
    if (reader.copy_layout != nullptr)
      storage_.layouts[copy.get()] = reader.copy_layout(rows->shape, rows->dtype);
    return turned ? Expr(copy).mT().node() : copy;
  }

  Storage& storage_;
  std::map<std::pair<NodePtr, const Reader*>, NodePtr> copies_;
  std::map<std::tuple<NodePtr, bool, const Reader*>, NodePtr> oriented_;
};

/// The layouts of maps that a Kernel can read only with padded rows, and that other work reads too.
/// A padded copy would have such a map written twice.
std::unordered_map<const Node*, Layout> padded_for_all(const Nodes& order) {
  std::unordered_map<const Node*, Layout> layouts;
  NodeSet read_by_others;
  for (const NodePtr& node : order) {
    if (node->is<kind::View, kind::Reshape>()) continue;
    const KernelInfo* kernel = kernel_info(*node);
    for (std::size_t i = 0; i < node->operands.size(); ++i) {
      const Node* source = view_source(node->operands[i].get());
      const Reader* reader = kernel != nullptr ? kernel->ports[i].reader : nullptr;
      if (reader == nullptr) read_by_others.insert(source);
      if (reader == nullptr || reader->copy_layout == nullptr || !source->is<kind::Map>() ||
          source->shape.empty() || source->size() != node->operands[i]->size()) {
        continue;
      }
      const NodePtr read =
          kernel->ports[i].transposed ? Expr(node->operands[i]).mT().node() : node->operands[i];
      const auto is_readable = [&](const Layout& layout) {
        const auto buffer = view_buffer(read.get(), {.dtype = source->dtype, .layout = layout});
        return buffer && reader->can_read(*buffer, read->shape);
      };
      const Layout padded = reader->copy_layout(source->shape, source->dtype);
      if (!is_readable(Layout::row_major(source->shape)) && is_readable(padded))
        layouts.emplace(source, padded);
    }
  }
  std::erase_if(layouts, [&](const auto& entry) { return !read_by_others.contains(entry.first); });
  return layouts;
}

/// Finds what a scatter's own operands read of its target, as in `y.at[t].set(y[t - 1] * a)`.
class TargetReads {
 public:
  explicit TargetReads(const Nodes& order) {
    if (std::ranges::none_of(order, &Node::is<kind::Scatter>)) return;
    for (const NodePtr& node : order) {
      entries_.emplace(node.get(), Entry{entries_.size()});
      for (const NodePtr& operand : node->operands) ++entries_[operand.get()].uses;
    }
  }

  struct Found {
    std::vector<std::size_t> operands;  // those that read it
    bool no_others = false;             // once they are stored, only the scatter needs the target
  };

  Found of(const Node& scatter) const {
    const Node* target = scatter.operands[0].get();
    std::map<const Node*, bool> reads{{target, true}};
    std::map<const Node*, int> uses{{target, 1}};
    const auto visit = [&](const auto& self, const Node* node) -> bool {
      ++uses[node];
      if (const auto known = reads.find(node); known != reads.end()) return known->second;
      bool any = reads[node] = false;
      if (reads.size() > max_visits || entry(node).position < entry(target).position) return any;
      for (const NodePtr& operand : node->operands) any |= self(self, operand.get());
      return reads[node] = any;
    };
    Found found;
    for (std::size_t i = 1; i < scatter.operands.size(); ++i) {
      if (visit(visit, scatter.operands[i].get())) found.operands.push_back(i);
    }
    found.no_others = std::ranges::all_of(reads, [&](const auto& node) {
      return !node.second || (uses[node.first] == entry(node.first).uses);
    });
    return found;
  }

 private:
  static constexpr std::size_t max_visits = 256;  // beyond which the target is copied
  struct Entry {
    std::size_t position = 0;
    int uses = 0;
  };
  const Entry& entry(const Node* node) const { return entries_.at(node); }
  std::unordered_map<const Node*, Entry> entries_;
};

/// For each Materialize that adds to an earlier one, which has no other use, that earlier one. A
/// total then lies where it will end from its first chunk on.
std::unordered_map<const Node*, const Node*> running_totals(const Storage& storage) {
  std::unordered_map<const Node*, const Node*> earlier;
  if (std::ranges::none_of(storage.order, &Node::is<kind::Materialize>)) return earlier;
  auto uses = use_counts(storage.order);
  const auto is_private = [&](const Node* node) {
    return uses[node] == 1 && !storage.arguments.contains(node);
  };
  for (const NodePtr& node : storage.order) {
    if (!node->is<kind::Materialize>() || !is_map(*node->operands[0], Op::add)) continue;
    const Node* sum = node->operands[0].get();
    for (const NodePtr& total : sum->operands) {
      if (total->is<kind::Materialize>() && is_private(sum) && is_private(total.get()))
        earlier.emplace(node.get(), total.get());
    }
  }
  return earlier;
}

}  // namespace

Buffer Storage::planned(const Node* node) const {
  if (const auto found = arguments.find(node); found != arguments.end()) return found->second;
  const auto found = layouts.find(node);
  return {.dtype = node->dtype,
          .layout = found != layouts.end() ? found->second : Layout::row_major(node->shape)};
}

Storage assign_storage(const Nodes& outputs, const Signature& signature, const Slots& slots,
                       const std::vector<bool>& delayed) {
  Epilogues epilogues;
  NodeSet finishers;
  if (std::ranges::any_of(outputs, &Node::is<kind::View, kind::Reshape, kind::Concat>)) {
    const Nodes all = topological_order(outputs);
    for (const NodePtr& node : all) epilogues.add(*node);
    finishers = row_finishers(all);
  }
  const auto is_stored_unpermuted = [&](const Node& node) {
    return epilogues.permutes_one(node) || permutes_kernel(node) ||
           (is_permutation(node) && (finishers.contains(node.operands[0].get()) ||
                                     is_record(*unreshaped(node.operands[0]))));
  };
  Nodes roots;
  std::unordered_map<const Node*, Buffer> placed;
  NodeSet last;
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (outputs[i]->size() == 0) continue;
    const Buffer whole = argument(*outputs[i], slots.output(i), signature.outputs[i]);
    if (whole.row) {
      placed[roots.emplace_back(copy_of(outputs[i])).get()] = whole;
      continue;
    }
    for (auto [node, buffer] : slabs_of(outputs[i], whole, epilogues)) {
      while (node->is<kind::Reshape>() ||
             (is_stored_unpermuted(*node) && place_through(*node, buffer))) {
        node = node->operands[0];
      }
      if (delayed[i]) {
        node = copy_of(node->is<kind::Input>() ? copy_of(node) : node);
        last.insert(node.get());
      } else if (placed.contains(node.get()) || !can_write_directly(*node, buffer)) {
        node = copy_of(node);
      }
      placed[node.get()] = buffer;
      roots.push_back(node);
    }
  }

  // Whatever else reads an array should run before a scatter updates it in place.
  std::ranges::stable_partition(roots, std::not_fn(&Node::is<kind::Scatter>));
  const Nodes order = topological_order(roots);
  const TargetReads target_reads(order);
  const auto padded = padded_for_all(order);

  Storage storage;
  OperandCopies copies(storage);
  roots = transform(roots, order, [&](const Node& old, NodePtr node) {
    if (const KernelInfo* kernel = kernel_info(*node)) {
      Nodes operands = node->operands;
      for (std::size_t i = 0; i < operands.size(); ++i)
        operands[i] = copies.at_port(operands[i], kernel->ports[i]);
      node = with_operands(node, operands);
      if (!starts_group(*node)) storage.stored.insert(node.get());
    } else if (node->is<kind::Scatter>()) {
      // A scatter overwrites its target, which must then be of no use to anything else.
      Nodes operands = node->operands;
      const Node* target = old.operands[0].get();
      const TargetReads::Found reads = target_reads.of(old);
      const bool reuses =
          target->is<kind::Scatter>() && reads.no_others && !placed.contains(target);
      if (reuses || (target->is<kind::Input>() && !signature.overlaps.empty())) {
        for (const std::size_t i : reads.operands)
          storage.stored.insert((operands[i] = copy_of(operands[i])).get());
      }
      if (!reuses) operands[0] = copy_of(operands[0]);
      storage.stored.insert(operands[0].get());
      node = with_operands(node, operands);
      storage.stored.insert(node.get());
    } else if (is_opaque(*node)) {
      Nodes operands = node->operands;
      const auto* loop = node->as<kind::Loop>();
      for (int i = 0; i < std::ssize(operands); ++i) {
        NodePtr& operand = operands[i];
        const auto argument = storage.arguments.find(unreshaped(operand));
        const bool can_stay = loop != nullptr && i >= loop->states &&
                              argument != storage.arguments.end() &&
                              has_dense_rows(*operand, argument->second);
        if (!can_stay && reads_operand(*node, *operand)) operand = copies.dense(operand);
      }
      node = make_node(node->kind, node->dtype, node->shape, operands);
    } else if (node->is<kind::Materialize, kind::Result>()) {
      storage.stored.insert(node.get());
    } else if (const auto* input = node->as<kind::Input>()) {
      storage.arguments[node.get()] =
          argument(*node, Slots::input(input->index), signature.inputs[input->index]);
    }
    if (const auto output = placed.find(&old); output != placed.end()) {
      storage.arguments[node.get()] = output->second;
      storage.stored.insert(node.get());
    } else if (const auto layout = padded.find(&old); layout != padded.end()) {
      storage.layouts[node.get()] = layout->second;
    }
    if (last.contains(&old)) {
      storage.last.insert(node.get());
      storage.stored.insert(node->operands[0].get());
    }
    return node;
  });

  // A record must join the group that makes its value before a product ends that.
  NodeSet records;
  for (const NodePtr& root : roots) {
    if (storage.planned(root.get()).row) records.insert(root.get());
  }
  storage.order = running_order(roots, records);
  choose_layouts(storage);
  const auto totals = running_totals(storage);
  for (const NodePtr& node : storage.order | std::views::reverse) {
    if (const auto total = totals.find(node.get()); total != totals.end()) {
      storage.overwritten_by.emplace(total->second, storage.owner(node.get()));
    } else if (node->is<kind::Scatter>()) {
      storage.overwritten_by.emplace(node->operands[0].get(), storage.owner(node.get()));
    } else if (const auto* result = node->as<kind::Result>()) {
      const Node& kernel = *node->operands[0];
      for (const std::size_t i : ports_for(kernel, Port::Use::updated)) {
        if (kernel_info(kernel)->ports[i].result == result->index)
          storage.overwritten_by.emplace(kernel.operands[i].get(), node.get());
      }
    }
  }
  return storage;
}

}  // namespace warpfuse
