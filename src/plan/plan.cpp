#include "plan/plan.hpp"

#include <algorithm>
#include <ranges>

#include "graph/products.hpp"
#include "kernels/attention/attention.hpp"
#include "kernels/library/matmul.hpp"
#include "kernels/map/map.hpp"
#include "kernels/matmul/matmul.hpp"
#include "kernels/matmul/native.hpp"
#include "kernels/reduce/columns.hpp"
#include "kernels/reduce/reduce.hpp"
#include "kernels/stencil/stencil.hpp"
#include "lower/lower.hpp"
#include "nn/attention_definition.hpp"
#include "plan/batches.hpp"
#include "plan/epilogue.hpp"
#include "plan/opaque.hpp"
#include "plan/overlap.hpp"
#include "plan/precision.hpp"
#include "plan/products.hpp"
#include "plan/rewrite.hpp"
#include "plan/storage.hpp"
#include "plan/workspace.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The names of what a group computes, in order and each once.
std::vector<std::string> operations_of(const Group& group) {
  std::vector<std::string> names;
  NodeSet seen;
  const auto visit = [&](const auto& self, const Node* node) -> void {
    if (group.reads.contains(node) || !seen.insert(node).second) return;
    for (const NodePtr& operand : node->operands) self(self, operand.get());
    const bool plumbing = node->is<kind::Constant, kind::Scalar, kind::View, kind::Reshape>() ||
                          is_map(*node, Op::convert) || node->is<kind::Stage>() ||
                          (node->is<kind::Result>() && node->shape.size() > 4);
    if (!plumbing && std::ranges::count(names, name(*node)) == 0) names.emplace_back(name(*node));
  };
  for (const Node* node : group.writes) visit(visit, node);
  if (names.empty()) names.emplace_back("copy");
  return names;
}

/// What the group reads at no place but each point's own.
std::vector<const Node*> read_in_place(const Group& group) {
  std::vector<const Node*> in_place;
  std::array<NodeSet, 2> seen;  // elsewhere, and at the point
  const auto visit = [&](const auto& self, const Node* node, bool at_point) -> void {
    if (!seen[at_point ? 1 : 0].insert(node).second) return;
    if (group.reads.contains(node)) return in_place.push_back(node);
    const bool stays = node->is<kind::Reduce, kind::PartialSums>() ||
                       (at_point && node->is<kind::Map, kind::Reshape, kind::Stage>());
    for (const NodePtr& operand : node->operands) self(self, operand.get(), stays);
  };
  for (const Node* node : group.writes) visit(visit, node, true);
  std::erase_if(in_place, [&](const Node* node) { return seen[0].contains(node); });
  return in_place;
}

/// Turns groups into steps, giving each intermediate its room for as long as it is read.
class Planner {
 public:
  Planner(Storage storage, const Signature& signature, const Slots& slots, const Gpu& gpu)
      : gpu_(gpu),
        signature_(signature),
        storage_(std::move(storage)),
        groups_(make_groups(storage_, gpu)),
        overlaps_(signature, slots),
        batches_(signature, slots),
        plan_{slots} {
    around_.buffer = [this](const Node* node) -> const Buffer& { return buffer(node); };
    around_.same_memory = std::bind_front(&OverlapCheck::same_memory, &overlaps_);
    around_.slots = slots;
    around_.rounded = rounded_nodes(storage_.order, describe_intermediates());
    NodeSet arguments;
    for (const auto& [node, buffer] : storage_.arguments) arguments.insert(node);
    around_.approximate = approximate_nodes(storage_.order, arguments, around_.rounded);
    for (const Group& group : groups_) add(group);
    join();
    plan_.steps = batches_.merged(std::move(plan_.steps));
    plan_.workspace_bytes = workspace_.bytes();
  }

  Plan& plan() { return plan_; }
  const std::set<int>& unsafe_outputs() const { return overlaps_.unsafe_outputs(); }

 private:
  struct Intermediate {
    Buffer buffer;
    bool allocated = false;
    int readers = 0;  // still to come
  };

  const Buffer& buffer(const Node* node) const {
    node = storage_.owner(node);
    const auto argument = storage_.arguments.find(node);
    return argument != storage_.arguments.end() ? argument->second : intermediates_.at(node).buffer;
  }
  Intermediate* intermediate(const Node* node) {
    const auto found = intermediates_.find(storage_.owner(node));
    return found == intermediates_.end() ? nullptr : &found->second;
  }

  /// Returns the nodes that are stored in their own type. A statistic, which is smaller than the
  /// work around it, costs next to nothing to keep unrounded: a float16 sum may overflow.
  NodeSet describe_intermediates() {
    NodeSet statistics;
    for (const Group& group : groups_) {
      const auto note = [&](const Node* node) {
        if (node->size() < larger_size(group.space)) statistics.insert(node);
      };
      std::ranges::for_each(group.writes, note);
      std::ranges::for_each(group.reads, note);
    }
    NodeSet in_own_type;
    for (const Group& group : groups_) {
      for (const Node* node : group.writes) {
        const bool wide = statistics.contains(node) && !storage_.stored.contains(node) &&
                          !node->is<kind::Matmul>();
        if (!wide) in_own_type.insert(node);
        if (storage_.arguments.contains(storage_.owner(node))) continue;
        Buffer& buffer = intermediates_[storage_.owner(node)].buffer = storage_.planned(node);
        if (wide) buffer.dtype = compute_type(node->dtype);
      }
      for (const Node* node : group.reads) {
        if (Intermediate* found = intermediate(node)) ++found->readers;
      }
    }
    return in_own_type;
  }

  /// An intermediate whose room the group can write `node` over, as it reads it for the last time.
  /// Passes over a row cannot get in the way, since a body stores only in its last.
  Intermediate* replaceable(const Group& group, const Node& node, const Buffer& buffer) {
    if (node.size() != larger_size(group.space) || !node.is<kind::Map, kind::Stage>())
      return nullptr;
    for (const Node* read : read_in_place(group)) {
      Intermediate* found = intermediate(read);
      if (found != nullptr && found->readers == 1 && read->size() == node.size() &&
          itemsize(found->buffer.dtype) == itemsize(buffer.dtype) &&
          found->buffer.layout == buffer.layout) {
        return found;
      }
    }
    return nullptr;
  }

  static const Node* opaque_node(const Group& group) {
    return is_opaque_result(*group.writes[0]) ? group.writes[0]->operands[0].get() : nullptr;
  }

  /// Whether it needs what is in flight. Two groups' collectives may deadlock if they run at once,
  /// and a loop's steps repeat.
  bool must_wait(const Group& group) const {
    const Node* opaque = opaque_node(group);
    return std::ranges::any_of(in_flight_, [&](const Group* sent) {
      if (group.reads.contains(sent->writes[0])) return true;
      const auto* next = opaque != nullptr ? opaque->as<kind::Collective>() : nullptr;
      return next != nullptr ? next->ranks != opaque_node(*sent)->as<kind::Collective>()->ranks
                             : opaque != nullptr && opaque->is<kind::Loop>();
    });
  }

  void join() {
    if (in_flight_.empty()) return;
    plan_.steps.back().joins = true;
    batches_.pin(plan_.steps.size() - 1);
    for (const Group* sent : std::exchange(in_flight_, {})) finish_reading(*sent);
  }

  void finish_reading(const Group& group) {
    for (const Node* node : group.reads) {
      Intermediate* found = intermediate(node);
      if (found != nullptr && --found->readers == 0) workspace_.release(found->buffer.address);
    }
  }

  void add(const Group& group) {
    if (must_wait(group)) join();
    for (const Node* node : group.writes) {
      Intermediate* found = intermediate(node);
      if (found == nullptr || std::exchange(found->allocated, true)) continue;
      Buffer& buffer = found->buffer;
      Intermediate* dying = replaceable(group, *node, buffer);
      buffer.address = dying != nullptr
                           ? dying->buffer.address
                           : workspace_.allocate(buffer.layout.span() * itemsize(buffer.dtype));
      if (dying != nullptr) dying->readers = 0;  // so that its room is not released
    }
    for (Step& step : steps_of(group)) {
      if (step.operations.empty()) step.operations = operations_of(group);
      if (step.reason.empty()) step.reason = group.reason;
      plan_.steps.push_back(std::move(step));
    }
    workspace_.release_scratch();
    const Node* opaque = opaque_node(group);
    if (opaque == nullptr || !opaque->is<kind::Collective>()) return finish_reading(group);
    in_flight_.push_back(&group);
    const int sent = viewed(opaque->operands[0]).address.slot;
    const auto overwrites_it = [&](const Overlap& overlap) {
      return Slots::input(overlap.input) == sent;
    };
    if (std::ranges::any_of(signature_.overlaps, overwrites_it)) join();
  }

  Buffer viewed(const NodePtr& node) const {
    return *view_buffer(node.get(), buffer(view_source(node.get())));
  }

  /// cuBLASLt takes the products that have no kernel of ours, and those with no epilogue whose
  /// rows are aligned.
  std::optional<Step> by_library(const Group& group) {
    const Node& product = *group.products[0];
    const Node* result = group.writes[0];
    const bool is_bare =
        result == &product || (result->is<kind::Stage>() && result->operands[0].get() == &product);
    const Product parts = Product::of(product);
    const bool gated = parts.how.control == kind::Matmul::Control::gate;
    if (group.writes.size() > 1 || !is_bare || parts.is_quantized() || (parts.control && !gated))
      return {};
    if (parts.how.parts > 1) return {};
    const auto a = as_matrix(viewed(product.operands[0]), product.operands[0]->shape);
    const auto b = as_matrix(viewed(product.operands[1]), product.operands[1]->shape);
    const auto c = as_result(buffer(result), product.shape);
    if (!a || !b || !c) return {};
    // Even with padded rows, an odd length gets a kernel of a sixth of the speed.
    const ProductShape shape(product);
    const bool aligned = c->alignment >= vector_bytes && shape.k % 8 == 0 && shape.n % 8 == 0 &&
                         (a->column_stride == 1 || shape.m % 8 == 0);
    if (has_matmul_kernel(product, gpu_) && !aligned) return {};
    overlaps_.add_result(c->address);
    const MatmulCall call = as_call(product, *a, *b, *c);
    return gated ? gated_native_step(call, viewed(parts.control->node()).start())
                 : library_step(call, workspace_);
  }

  std::vector<Step> by_kernel(const Group& group) {
    const Factors factors(group.products, std::bind_front(&Planner::viewed, this));
    Body body = *lower(group, around_);
    auto steps = matmul_steps(body, *group.products[0], factors, gpu_, workspace_);
    overlaps_.add(body);
    return steps;
  }

  Step attend(const Group& group) {
    const Node& node = *group.writes[0];
    AttentionArrays arrays{.out = buffer(&node)};
    for (const Node* result : group.writes) {
      if (result->kind == Kind(kind::Result{1})) arrays.second = buffer(result);
      if (result->kind == Kind(kind::Result{3})) arrays.softmax = buffer(result);
    }
    if (const Node* taken = node.operands[fused::taken].get(); !taken->is<kind::Constant>()) {
      arrays.taken = buffer(taken).address;
    }
    Body rules = *lower(group, around_);
    arrange_rules(rules);
    for (const Node* result : group.writes) overlaps_.add_result(buffer(result).address);
    overlaps_.add(rules);
    const bool forward = node.as<kind::FusedAttention>()->pass == Pass::forward;
    for (int i = fused::q; i <= (forward ? fused::v : fused::d_out); ++i) {
      arrays.inputs[i] = *as_tiled(viewed(node.operands[i]), node.operands[i]->shape);
      overlaps_.add_operand(arrays.inputs[i].address);
    }
    if (forward) return attention_step(node, rules, arrays, gpu_);
    arrays.statistics = buffer(node.operands[fused::statistics].get()).address;
    if (const Node* sums = node.operands[fused::sums].get(); !sums->shape.empty()) {
      arrays.sums = buffer(sums);
    }
    return attention_gradient_step(node, rules, arrays, gpu_);
  }

  std::optional<Step> as_stencil(const Group& group, const Body& plain) {
    std::optional<Body> body = may_be_stencil(plain) ? lower_stencil(group, around_) : std::nullopt;
    if (!body) return {};
    arrange_stencil(*body);
    auto step = stencil_step(*body, groups_.size() == 1 ? signature_.time_steps : 1, gpu_);
    if (!step) return {};
    plan_.time_steps = step->time_steps;
    overlaps_.add(*body);
    for (const Window& window : body->windows) overlaps_.add_operand(window.start);
    return step;
  }

  /// The group writes only the results that are used.
  std::vector<Step> of_opaque(const Group& group) {
    const Node& node = *opaque_node(group);
    OpaqueArrays arrays;
    for (const auto& [shape, dtype] : result_specs(node)) {
      const Kind wanted = kind::Result{static_cast<int>(arrays.results.size())};
      const auto used = std::ranges::find(group.writes, wanted, &Node::kind);
      arrays.results.push_back(used != group.writes.end()
                                   ? buffer(*used).address
                                   : workspace_.scratch(element_count(shape) * itemsize(dtype)));
      overlaps_.add_result(arrays.results.back());
    }
    for (const NodePtr& operand : node.operands) {
      overlaps_.add_operand(arrays.operands.emplace_back(viewed(operand).address));
    }
    return opaque_steps(node, arrays, {plan_.slots, gpu_, signature_.deterministic, workspace_});
  }

  std::vector<Step> steps_of(const Group& group) {
    if (opaque_node(group) != nullptr) return of_opaque(group);
    if (group.writes[0]->is<kind::FusedAttention>()) return {attend(group)};
    if (!group.products.empty()) {
      std::optional<Step> library = by_library(group);
      std::vector<Step> steps = library ? std::vector{std::move(*library)} : by_kernel(group);
      for (const Node* product : group.products) {
        for (const NodePtr& operand : product->operands) {
          if (!operand->shape.empty()) overlaps_.add_operand(viewed(operand).address);
        }
      }
      return steps;
    }
    std::optional<Body> body = lower(group, around_);
    if (!body) return {};
    if (std::optional<Step> stencil = as_stencil(group, *body)) return {std::move(*stencil)};
    arrange(*body);
    overlaps_.add(*body);
    if (!body->column_sums.empty()) return {rows_and_columns_step(*body, gpu_)};
    if (body->reduced_axes() != 0) return reduce_steps(*body, gpu_, workspace_);
    batches_.offer(plan_.steps.size(), *body);
    return {map_step(*body)};
  }

  const Gpu& gpu_;
  const Signature& signature_;
  Storage storage_;
  std::vector<Group> groups_;
  OverlapCheck overlaps_;
  Batches batches_;
  Surroundings around_;
  std::unordered_map<const Node*, Intermediate> intermediates_;
  std::vector<const Group*> in_flight_;  // collectives, whose operands keep their room
  Workspace workspace_;
  Plan plan_;
};

}  // namespace

Signature row_major_signature(const Graph& graph) {
  Signature signature;
  for (const Spec& in : graph.inputs) signature.inputs.push_back({row_major_strides(in.shape)});
  for (const NodePtr& out : graph.outputs) {
    signature.outputs.push_back({row_major_strides(out->shape)});
  }
  return signature;
}

Plan make_plan(const Graph& graph, const Signature& signature, Gpu gpu) {
  gpu.portable |= signature.portable;
  const Slots slots{static_cast<int>(graph.inputs.size()), static_cast<int>(graph.outputs.size()),
                    graph.scalar_count};
  const std::vector<NodePtr> expanded = expand_attention(graph.outputs, [&](const Node& node) {
    return fuse_attention(node, gpu, signature.deterministic);
  });
  const std::vector<NodePtr> outputs = share_column_sums(
      rewrite_for_epilogues(
          contract(rewrite(rewrite_products(expanded, signature, gpu), signature.deterministic)),
          gpu),
      gpu);

  // Outputs are written in place unless that proves unsafe. Delaying some may regroup the others,
  // so a third attempt delays all that overlap anything.
  std::vector<bool> delayed(outputs.size());
  for (bool first = true;; first = false) {
    Planner planner(assign_storage(outputs, signature, slots, delayed, gpu), signature, slots, gpu);
    planner.plan().partners = graph.partners;
    if (planner.unsafe_outputs().empty()) return std::move(planner.plan());
    for (const Overlap& overlap : signature.overlaps) {
      if (!first || planner.unsafe_outputs().contains(overlap.output)) {
        delayed[overlap.output] = true;
      }
    }
  }
}

}  // namespace warpfuse
