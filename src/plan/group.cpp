// Roots are the nodes that are computed exactly once: reductions, and whatever must be stored. In
// topological order, each root and its cone join a group or start one. A group is open until
// another reads from it, so joining an open group can never make a cycle.
#include "plan/group.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <unordered_map>
#include <utility>

#include "step/layout.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// A node that takes more work than this, or reads two whole arrays, is stored and not recomputed.
constexpr int costly_work = 64;
constexpr int max_group_reductions = 8;
/// Enough that a launch of its own costs little.
constexpr std::int64_t large_points = 1 << 22;

bool reduces(const Broadcast& space) { return std::ranges::any_of(space, &AxisRun::repeats); }

class Grouper {
 public:
  Grouper(const Storage& storage, const Gpu& gpu, Families families)
      : storage_(storage), gpu_(gpu), families_(families), ids_(storage.order.size()) {
    const Nodes& order = storage.order;
    vertices_.reserve(order.size());
    for (const NodePtr& node : order) {
      Vertex vertex{.node = node.get(), .pinned = node->is<kind::Input>()};
      for (const NodePtr& operand : node->operands) vertex.operands.push_back(id_of(operand.get()));
      for (const int operand : vertex.operands) ++vertices_[operand].uses;
      vertex.unstorable =
          node->is<kind::Parameter>() ||
          (!node->is<kind::Kernel>() &&
           std::ranges::any_of(vertex.operands, [&](int id) { return vertices_[id].unstorable; }));
      ids_[node.get()] = static_cast<int>(vertices_.size());
      vertices_.push_back(std::move(vertex));
    }
    last_reader_.resize(order.size(), -1);
    for (const Vertex& vertex : vertices_ | std::views::reverse) {
      if (!vertex.node->is<kind::Map, kind::View, kind::Reshape>()) continue;
      for (const int operand : vertex.operands) {
        Vertex& from = vertices_[operand];
        from.broadcast_size =
            std::max({from.broadcast_size, vertex.broadcast_size, vertex.node->size()});
      }
    }
  }

  std::vector<Group> run() && {
    const NodeSet& stored = storage_.stored;
    const NodeSet& last = storage_.last;
    for (int id = 0; id < std::ssize(vertices_); ++id) {
      estimate_work(vertices_[id]);
      const Node* node = vertices_[id].node;
      if (node->is<kind::Input>() || last.contains(node)) continue;
      if (starts_group(*node)) {
        place_kernel(id);
      } else if (is_opaque(*node)) {
        place_opaque(id);
      } else if (node->is<kind::Result>()) {
        vertices_[id].home = vertices_[vertices_[id].operands[0]].home;
        vertices_[id].pinned = true;
        write(id);
      } else if (node->is<kind::Scatter, kind::Draw>() || has_port_for(*node, Port::Use::spliced)) {
        place(id, true);
      } else if (node->is<kind::Reduce>() || stored.contains(node)) {
        place(id, false);
        if (stored.contains(node)) write(id);
      }
    }
    for (int id = 0; id < std::ssize(vertices_); ++id) {
      if (last.contains(vertices_[id].node)) place(id, true);
    }

    std::ranges::sort(groups_, {}, &Growing::turn);
    std::vector<Group> groups;
    for (Group& group : groups_) {
      if (group.writes.empty()) continue;  // absorbed by another
      if (group.reason.empty()) group.reason = "its results are outputs";
      groups.push_back(std::move(group));
    }
    return groups;
  }

 private:
  /// How points are best walked.
  struct Walk {
    Layout order;
    bool transposes = false;       // some array that it stores wants another order
    std::int64_t stored_step = 1;  // the `densest_step` of its root

    /// Whether the root lies densest along the axis that leads from one row to the next.
    bool interleaves(const Broadcast& space) const {
      const std::int64_t row = larger_size(space) / smaller_size(space);
      std::int64_t step = larger_size(space);
      for (const PlacedRun& run : placed_runs(space, order)) {
        step /= run.length;
        if (run.stride == row) return step == stored_step;
      }
      return false;
    }

    bool crosses(const Walk& other) const {
      const bool same_points = order.span() == other.order.span();
      return transposes || (same_points &&
                            (other.transposes || densest_step(order) != densest_step(other.order)));
    }
  };

  struct Growing : Group {
    Shape shape;  // of its first root's points
    Walk walk;
    bool open = true;
    bool sealed = false;  // not even a reduction may join it
    int turn = 0;         // when it last grew
    int size = 0;
    int reductions = 0;
  };

  /// A root with all that it would bring to a group.
  struct Candidate {
    int id = 0;
    Shape shape;  // of its points
    Broadcast space;
    Cone cone;
    Walk walk;
  };

  int id_of(const Node* node) const { return ids_.at(node); }

  void estimate_work(Vertex& vertex) const {
    int work = own_work(*vertex.node);
    for (const int operand : std::set(vertex.operands.begin(), vertex.operands.end())) {
      const Vertex& from = vertices_[operand];
      work += from.pinned || from.home >= 0 ? load_work : from.work;
    }
    vertex.work = std::min(work, 1 << 20);
  }

  void write(int id) {
    Vertex& vertex = vertices_[id];
    if (!std::exchange(vertex.written, true)) groups_[vertex.home].writes.push_back(vertex.node);
  }

  void read(int group, int id, std::string_view reason) {
    Vertex& vertex = vertices_[id];
    groups_[group].reads.insert(vertex.node);
    vertex.pinned = true;
    if (vertex.home < 0) return;
    write(id);
    Growing& home = groups_[vertex.home];
    if (std::exchange(home.open, false) && home.reason.empty()) home.reason = reason;
  }

  int start_group(Broadcast space, Shape shape, Walk walk) {
    groups_.push_back({{std::move(space)}, std::move(shape), std::move(walk)});
    return static_cast<int>(groups_.size()) - 1;
  }

  void settle(int id, int group) {
    vertices_[id].home = group;
    vertices_[id].pinned = true;
    if (groups_[group].open) groups_[group].turn = ++turns_;
  }

  void stand_alone(int id, std::string reason) {
    Growing& group = groups_[vertices_[id].home];
    group.open = false;
    group.sealed = true;
    group.reason = std::move(reason);
    write(id);
  }

  void place_kernel(int id) {
    const Node& node = *vertices_[id].node;
    lead(id,
         start_group(identity_pattern(node.size()), node.shape, {Layout::row_major(node.shape)}));
  }

  /// Nothing inside what it splices gets a home, since each would be as large as all its points.
  void lead(int id, int group) {
    const Node& node = *vertices_[id].node;
    const KernelInfo& kernel = *kernel_info(node);
    groups_[group].kernels = {&node};
    const std::string reason = fmt::format("{} needs its result in memory", kernel.noun);
    for (std::size_t i = 0; i < kernel.ports.size(); ++i) {
      if (kernel.ports[i].use != Port::Use::spliced)
        read(group, id_of(view_source(node.operands[i].get())), reason);
    }
    settle(id, group);
    if (storage_.stored.contains(&node)) write(id);
    if (!kernel.ends_group.empty()) stand_alone(id, std::string(kernel.ends_group));
  }

  void place_opaque(int id) {
    const int group = start_group(identity_pattern(1), {}, {});
    for (const NodePtr& operand : vertices_[id].node->operands) {
      if (!reads_operand(*vertices_[id].node, *operand)) continue;
      read(group, id_of(view_source(operand.get())), "the next step reads whole arrays");
    }
    settle(id, group);
    groups_[group].open = false;
    groups_[group].sealed = true;
    groups_[group].reason = vertices_[id].node->is<kind::Loop>()
                                ? "a loop fuses with nothing around it"
                                : "a library call fuses with nothing";
  }

  bool can_pair(int first, int second, const Broadcast& space) const {
    return std::ranges::any_of(families_, [&](const Family* family) {
      return family->pairs != nullptr &&
             family->pairs(groups_[first], *groups_[second].kernels[0], space,
                           std::bind_front(&Storage::planned, &storage_));
    });
  }

  /// Joins two Kernels, such as matmuls that share an operand, if the root's cone meets both.
  void pair_kernels(const Candidate& root) {
    int first = -1;
    for (const Cone::Member& leaf : root.cone.leaves | std::views::reverse) {
      const int second = vertices_[leaf.vertex].home;
      if (second < 0 || second == first || groups_[second].kernels.size() != 1 ||
          !groups_[second].open || !refusal(second, root).empty()) {
        continue;
      }
      if (first < 0 || groups_[second].size > 0 || !can_pair(first, second, root.space)) {
        first = second;
        continue;
      }
      Growing absorbed = std::exchange(groups_[second], {});
      Growing& group = groups_[first];
      group.kernels.push_back(absorbed.kernels[0]);
      group.reads.merge(absorbed.reads);
      group.writes.insert(group.writes.end(), absorbed.writes.begin(), absorbed.writes.end());
      groups_[second].open = false;
      return settle(leaf.vertex, first);
    }
  }

  /// Places a root, and before it those that its cone must be cut at.
  void place(int first, bool alone) {
    std::vector<Cone::Cut> stack{{first, {}}};
    while (!stack.empty()) {
      const auto [id, reason] = stack.back();
      if (vertices_[id].home >= 0) {
        vertices_[id].pinned = true;
        Growing& home = groups_[vertices_[id].home];
        if (home.reason.empty()) home.reason = reason;
        stack.pop_back();
      } else if (const Candidate root = candidate(id); root.cone.cuts.empty()) {
        join(root, alone && id == first);
      } else {
        stack.insert(stack.end(), root.cone.cuts.begin(), root.cone.cuts.end());
      }
    }
  }

  Candidate candidate(int id) const {
    const Vertex& vertex = vertices_[id];
    std::vector tops{id};
    const bool sums_columns = has_port_for(*vertex.node, Port::Use::summed);
    if (vertex.node->is<kind::Reduce>() || sums_columns) tops = vertex.operands;
    if (vertex.node->is<kind::Scatter>())
      tops.assign(++vertex.operands.begin(), vertex.operands.end());
    if (const auto spliced = ports_for(*vertex.node, Port::Use::spliced); !spliced.empty()) {
      tops.clear();
      for (const std::size_t i : spliced) tops.push_back(vertex.operands[i]);
    }
    const Node& top = *vertices_[tops[0]].node;
    Broadcast space = identity_pattern(top.size());
    if (vertex.node->is<kind::Reduce>()) space = reduce_pattern(*vertex.node);
    if (sums_columns) {  // it is made a row at a time
      const std::int64_t columns = vertex.node->shape[1];
      space = pattern_of({{top.size() / columns, false}, {columns, true}});
    }
    const MemoryOrders& orders = storage_.memory_orders;
    Walk walk{&top == vertex.node ? orders.of_sources(top) : orders.of(top)};
    walk.stored_step = densest_step(orders.of(top));
    walk.transposes = densest_step(walk.order) != walk.stored_step;
    return {id, top.shape, std::move(space), find_cone(vertices_, id, tops, walk.order), walk};
  }

  /// Why the root cannot join an open group; empty if it can.
  std::string_view refusal(int group_id, const Candidate& root) const {
    const Growing& group = groups_[group_id];
    const std::int64_t points = larger_size(root.space);
    const bool every_point = points == larger_size(group.space);
    if (!every_point && (reduces(root.space) || points != smaller_size(group.space))) {
      return "the next step has another shape";
    }
    if (reduces(root.space) && reduces(group.space) && root.space != group.space) {
      return "the next step reduces other axes";
    }
    bool late = false;
    for (const auto& [id, pattern] : root.cone.leaves) {
      if (vertices_[id].home != group_id) continue;
      if (vertices_[id].node->is<kind::Materialize>()) return "the next step is of a later chunk";
      const KernelInfo* kernel = kernel_info(*vertices_[id].node);
      if (kernel != nullptr && !kernel->ends_group.empty()) return kernel->ends_group;
      const bool same_size = vertices_[id].node->size() == points;
      if (pattern != (same_size ? identity_pattern(points) : group.space)) {
        return "the next step reads its result at other positions";
      }
      late = late || vertices_[id].late;
    }
    const Vertex& vertex = vertices_[root.id];
    const Joiner joiner{
        *vertex.node,
        root.space,
        every_point && late,
        vertex.broadcast_size >= points,
        in_memory_order(reduces(root.space) ? root.space : group.space, group.walk.order),
        every_point && points >= min_staged_points && group.walk.crosses(root.walk),
        every_point && root.walk.order == group.walk.order && root.walk.interleaves(group.space)};
    for (const Family* family : families_) {
      if (family->refusal == nullptr) continue;
      if (const auto why = family->refusal(group, joiner, gpu_); !why.empty()) return why;
    }
    const bool too_large = group.size + root.cone.size > max_group_nodes ||
                           group.reads.size() + root.cone.leaves.size() > max_group_loads ||
                           group.writes.size() >= max_group_loads ||
                           (reduces(root.space) && group.reductions == max_group_reductions);
    return too_large ? "one kernel would be too large" : "";
  }

  /// An unrelated map would only give such a group more streams than memory serves well. Kept
  /// apart, the groups of an optimiser's parameters also have one source, and so can share a
  /// launch.
  static bool streams_enough(const Group& group) {
    const auto is_whole = [&](const Node* node) {
      return node->size() >= larger_size(group.space);
    };
    return std::ranges::count_if(group.reads, is_whole) + std::ssize(group.writes) >= 6;
  }

  /// Whether the root reads all of a leaf in step with its points. A reduction is taken to, even if
  /// it also reads some elsewhere.
  bool walks_whole(const Candidate& root, const Cone::Member& leaf) const {
    const std::int64_t points = larger_size(root.space);
    return leaf.pattern == identity_pattern(points) ||
           (reduces(root.space) && vertices_[leaf.vertex].node->size() == points);
  }

  /// A closed group keeps its turn. It can still take a reduction whose operands are ready by then,
  /// which saves a pass and holds only a small result for longer.
  bool is_within_reach(int id, const Candidate& root) const {
    const Growing& group = groups_[id];
    const auto is_ready = [&](const Cone::Member& leaf) {
      const int home = vertices_[leaf.vertex].home;
      return home < 0 || groups_[home].turn <= group.turn;
    };
    return group.open || (!group.sealed && group.kernels.empty() && group.space == root.space &&
                          vertices_[root.id].node->is<kind::Reduce>() &&
                          std::ranges::all_of(root.cone.leaves, is_ready));
  }

  /// The open group that feeds the root; or else one of its shape that shares an operand with it,
  /// or that reduces in the same way.
  int choose_group(const Candidate& root, std::map<int, std::string_view>& refusals) const {
    const auto accepts = [&](int group) {
      if (group < 0 || refusals.contains(group) || !is_within_reach(group, root)) return false;
      return (refusals[group] = refusal(group, root)).empty();
    };
    for (const Cone::Member& leaf : root.cone.leaves) {
      if (accepts(vertices_[leaf.vertex].home)) return vertices_[leaf.vertex].home;
    }
    for (const Cone::Member& leaf : root.cone.leaves) {
      const int group = last_reader_[leaf.vertex];
      if (group < 0 || !walks_whole(root, leaf)) continue;
      const bool same_walk = groups_[group].shape == root.shape ||
                             (reduces(root.space) && groups_[group].space == root.space);
      if (groups_[group].kernels.empty() && same_walk && accepts(group)) return group;
    }
    const auto alike = latest_.find({root.shape, root.space});
    if (alike != latest_.end() && !reduces(root.space) && streams_enough(groups_[alike->second]))
      return -1;
    // Large column sums lose by reading several arrays at once, and would keep them all alive.
    const bool sums_columns = root.space.size() == 2 && root.space[0].repeats;
    if (sums_columns && larger_size(root.space) >= large_points) return -1;
    // These wait for the reductions along their own rows.
    if (has_port_for(*vertices_[root.id].node, Port::Use::summed)) return -1;
    const bool joins =
        alike != latest_.end() && groups_[alike->second].open && accepts(alike->second);
    return joins ? alike->second : -1;
  }

  void join(const Candidate& root, bool alone) {
    std::map<int, std::string_view> refusals;
    if (!alone) pair_kernels(root);
    int id = alone ? -1 : choose_group(root, refusals);
    if (id < 0) id = start_group(root.space, root.shape, root.walk);
    Growing& group = groups_[id];
    if (reduces(root.space)) group.space = root.space;
    group.walk.transposes = group.walk.crosses(root.walk);
    group.size += root.cone.size;
    group.reductions += static_cast<int>(reduces(root.space));
    if (!alone && group.space == root.space && group.kernels.empty())
      latest_[{root.shape, root.space}] = id;

    for (const Cone::Member& member : root.cone.leaves) {
      const int leaf = member.vertex, home = vertices_[leaf].home;
      if (home != id) {
        read(id, leaf, refusals.contains(home) ? refusals[home] : "the next step cannot join it");
      }
      if (walks_whole(root, member)) last_reader_[leaf] = id;
    }
    const Vertex& vertex = vertices_[root.id];
    if (vertex.node->is<kind::Scatter>()) read(id, vertex.operands[0], "a scatter updates it next");
    if (has_port_for(*vertex.node, Port::Use::spliced)) return lead(root.id, id);
    adopt_inside(root, id);
    settle(root.id, id);
    if (reduces(root.space)) vertices_[root.id].late = true;
    if (alone) {
      stand_alone(root.id, vertex.node->is<kind::Scatter>() ? "a scatter fuses only its operands"
                           : vertex.node->is<kind::Draw>()  ? "one thread advances the random state"
                                                            : "an output overlaps an input");
    }
  }

  /// Gives costly nodes a home, so that a later group reads them instead of computing them again.
  void adopt_inside(const Candidate& root, int group) {
    struct Needs {
      bool late = false;
      int array = -1;  // a leaf at least as large as the root, if it reads one
      bool several_arrays = false;
    };
    const std::int64_t points = larger_size(root.space);
    std::unordered_map<int, Needs> needs;
    for (const auto& [id, pattern] : root.cone.leaves) {
      needs[id] = {vertices_[id].home == group && vertices_[id].late,
                   vertices_[id].node->size() >= points ? id : -1};
    }
    for (const auto& [id, pattern] : root.cone.inside | std::views::reverse) {
      Vertex& vertex = vertices_[id];
      Needs mine;
      for (const int operand : vertex.operands) {
        const Needs its = needs[operand];
        mine.late |= its.late;
        mine.several_arrays |=
            its.several_arrays || (its.array >= 0 && mine.array >= 0 && its.array != mine.array);
        mine.array = std::max(mine.array, its.array);
      }
      needs[id] = mine;
      const bool costly = mine.several_arrays || vertex.work > costly_work;
      if (id == root.id || (costly && vertex.home < 0 && worth_storing(*vertex.node) &&
                            pattern == identity_pattern(points))) {
        vertex.home = group;
        vertex.late = mine.late;
      }
    }
  }

  /// A view or a wider copy of a value is better made again from the stored value.
  static bool worth_storing(const Node& node) {
    if (only_rearranges(node)) return false;
    return node.operands.size() != 1 || itemsize(node.dtype) <= itemsize(node.operands[0]->dtype);
  }

  const Storage& storage_;
  const Gpu& gpu_;
  Families families_;
  std::vector<Vertex> vertices_;
  std::unordered_map<const Node*, int> ids_;
  std::vector<Growing> groups_;
  std::vector<int> last_reader_;                       // by vertex
  std::map<std::pair<Shape, Broadcast>, int> latest_;  // the last group that such a root joined
  int turns_ = 0;
};

}  // namespace

std::vector<Group> make_groups(const Storage& storage, const Gpu& gpu, Families families) {
  return Grouper(storage, gpu, families).run();
}

}  // namespace warpfuse
