#include "plan/plan.hpp"

#include <algorithm>

#include "plan/group.hpp"
#include "plan/overlap.hpp"
#include "plan/rewrite.hpp"
#include "plan/schedule.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// What the group reads at no place but each point's own.
std::vector<const Node*> read_in_place(const Group& group) {
  std::vector<const Node*> in_place;
  std::array<NodeSet, 2> seen;  // elsewhere, and at the point
  const auto visit = [&](const auto& self, const Node* node, bool at_point) -> void {
    if (!seen[at_point ? 1 : 0].insert(node).second) return;
    if (group.reads.contains(node)) return in_place.push_back(node);
    const bool stays = node->is<kind::Reduce>() || has_port_for(*node, Port::Use::summed) ||
                       (at_point && node->is<kind::Map, kind::Reshape, kind::Materialize>());
    for (const NodePtr& operand : node->operands) self(self, operand.get(), stays);
  };
  for (const Node* node : group.writes) visit(visit, node, true);
  std::erase_if(in_place, [&](const Node* node) { return seen[0].contains(node); });
  return in_place;
}

/// Turns groups into steps, giving each intermediate its room for as long as it is read.
class Planner {
 public:
  Planner(const Storage& storage, std::vector<Group> groups, const Signature& signature,
          const Slots& slots, const Gpu& gpu, Families families)
      : gpu_(gpu),
        families_(families),
        signature_(signature),
        storage_(storage),
        groups_(std::move(groups)),
        overlaps_(signature, slots),
        workspace_(slots.room(0)),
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
    workspace_.compact();
    plan_.workspace_bytes = workspace_.bytes();
    plan_.rooms = workspace_.rooms();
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
      const std::int64_t work = larger_size(group.space);
      for (const Node* node : group.writes) {
        if (node->size() < work) statistics.insert(node);
      }
      for (const Node* node : group.reads) {
        // As one of the few that a join takes.
        const bool is_large_part = node->size() >= (1 << 20) && node->size() > work / 8;
        if (node->size() < work && !is_large_part) statistics.insert(node);
      }
    }
    NodeSet in_own_type;
    for (const Group& group : groups_) {
      for (const Node* node : group.writes) {
        const bool wide = statistics.contains(node) && !storage_.stored.contains(node) &&
                          !node->is<kind::Kernel>();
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
    if (node.size() != larger_size(group.space) || !node.is<kind::Map, kind::Materialize>())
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

  /// Whether it needs what is in flight. Two groups' collectives may deadlock if they run at once,
  /// and a loop's steps repeat.
  bool must_wait(const Group& group) const {
    const Node* opaque = group.opaque();
    return std::ranges::any_of(in_flight_, [&](const Group* sent) {
      if (group.reads.contains(sent->writes[0])) return true;
      const auto* next = opaque != nullptr ? opaque->as<kind::Collective>() : nullptr;
      return next != nullptr ? next->ranks != sent->opaque()->as<kind::Collective>()->ranks
                             : opaque != nullptr && opaque->is<kind::Loop>();
    });
  }

  void join() {
    if (in_flight_.empty()) return;
    plan_.steps.back().joins = true;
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
    Task task{group,
              around_,
              gpu_,
              workspace_,
              families_,
              signature_.deterministic,
              groups_.size() == 1 ? signature_.time_steps : 1};
    for (Step& step : steps_of(task)) {
      label(group, step);
      plan_.time_steps = step.time_steps;
      plan_.steps.push_back(std::move(step));
    }
    workspace_.release_scratch();
    const Node* opaque = group.opaque();
    if (opaque == nullptr || !opaque->is<kind::Collective>()) return finish_reading(group);
    in_flight_.push_back(&group);
    const int sent = task.viewed(opaque->operands[0]).address.slot;
    const auto overwrites_it = [&](const Overlap& overlap) {
      return Slots::input(overlap.input) == sent;
    };
    if (std::ranges::any_of(signature_.overlaps, overwrites_it)) join();
  }

  std::vector<Step> steps_of(Task& task) {
    const Group& group = task.group;
    const Node* opaque = group.opaque();
    std::vector<Step> steps =
        opaque != nullptr && opaque->is<kind::Loop>() ? loop_steps(task) : cheapest_steps(task);
    if (steps.empty()) return steps;
    // A family has noted what its body touches. Any thread may touch any of the rest.
    Step& last = steps.back();
    for (const Node* node : opaque != nullptr ? std::vector{opaque} : group.kernels) {
      for (std::size_t i = 0; i < node->operands.size(); ++i) {
        const Port::Use use = node == opaque ? Port::Use::read : kernel_info(*node)->ports[i].use;
        if (use == Port::Use::spliced || !reads_operand(*node, *node->operands[i])) continue;
        const Address array = task.viewed(node->operands[i]).address;
        last.reads.push_back({array});
        if (use == Port::Use::updated) last.writes.push_back(array);
      }
    }
    for (const Node* node : group.writes) {
      if (node->is<kind::Kernel, kind::Result>()) last.writes.push_back(buffer(node).address);
    }
    overlaps_.add(last);
    return steps;
  }

  const Gpu& gpu_;
  Families families_;
  const Signature& signature_;
  const Storage& storage_;
  std::vector<Group> groups_;
  OverlapCheck overlaps_;
  Surroundings around_;
  std::unordered_map<const Node*, Intermediate> intermediates_;
  std::vector<const Group*> in_flight_;  // collectives, whose operands keep their room
  Workspace workspace_;
  Plan plan_;
};

/// Storage, grouping and steps. Outputs are written in place unless that proves unsafe. Delaying
/// some may regroup the others, so a third attempt delays all that overlap anything.
Plan plan_steps(const Nodes& outputs, const Signature& signature, const Slots& slots,
                const Gpu& gpu, Families families) {
  std::vector<bool> delayed(outputs.size());
  for (bool first = true;; first = false) {
    const Storage storage = assign_storage(outputs, signature, slots, delayed);
    auto groups = scheduled(make_groups(storage, gpu, families), storage, signature, slots);
    Planner planner(storage, std::move(groups), signature, slots, gpu, families);
    if (planner.unsafe_outputs().empty()) return std::move(planner.plan());
    for (const Overlap& overlap : signature.overlaps) {
      if (!first || planner.unsafe_outputs().contains(overlap.output)) {
        delayed[overlap.output] = true;
      }
    }
  }
}

}  // namespace

Plan make_plan(const Graph& graph, const Signature& signature, Gpu gpu, Families families) {
  gpu.portable |= signature.portable;
  const Slots slots{static_cast<int>(graph.inputs.size()), static_cast<int>(graph.outputs.size()),
                    graph.scalar_count};
  Nodes outputs = graph.outputs;
  const auto apply = [&](Rewrite pass) {
    if (pass != nullptr) outputs = pass(outputs, signature, gpu);
  };
  apply(normalize);
  for (const Family* family : families) apply(family->expand);
  apply(simplify);
  apply(contract);
  for (const Family* family : families) apply(family->rewrite);
  apply(accumulate);
  Plan plan = plan_steps(outputs, signature, slots, gpu, families);
  for (const Family* family : families) {
    if (family->merge != nullptr)
      plan.steps = family->merge(std::move(plan.steps), signature, slots);
  }
  plan.partners = graph.partners;
  return plan;
}

}  // namespace warpfuse
