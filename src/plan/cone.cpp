#include "plan/group.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <set>
#include <unordered_map>

#include "graph/kernel.hpp"
#include "graph/pads.hpp"

namespace warpfuse {
namespace {

/// At the speed of a copy, a Hopper has time for about this many instructions for each element.
constexpr double spare_work = 32;
/// And for this many in all, in the time of a launch.
constexpr double launch_work = 1e8;
/// Fewer come from a margin, as when a long part is computed at each point of its join.
constexpr double least_repeats = 0.25;

/// Numbers the different ways in which the root's points lead to a node's elements.
class Routes {
 public:
  explicit Routes(const Layout& order) : order_(order) { named(identity_pattern(order.span())); }

  const std::optional<Broadcast>& pattern(int route) const { return routes_[route].pattern; }
  /// The share of the points at which a value on this route is computed.
  double share(int route) const { return routes_[route].share; }

  /// A route that so few points take that its cost does not count.
  int rare() {
    routes_.push_back({std::nullopt, 0});
    return static_cast<int>(routes_.size()) - 1;
  }

  /// The route to one of a node's operands.
  int through(int route, const Vertex& vertex, std::size_t operand) {
    const Node& node = *vertex.node;
    const bool moves =
        node.is<kind::View, kind::Concat>() || (node.is<kind::Gather, kind::Pad>() && operand == 0);
    if (!moves) return route;
    if (node.is<kind::View>() && pattern(route)) {
      const auto broadcast = broadcast_pattern(node);
      const auto composed = broadcast ? compose(*pattern(route), *broadcast) : std::nullopt;
      if (composed) return named(*composed);
    }
    const bool frames = node.is<kind::Pad>() && !only_rearranges(node);
    const double part = frames ? 1.0 * node.operands[0]->size() / node.size() : 1;
    routes_.push_back({std::nullopt, share(route) * part});
    return static_cast<int>(routes_.size()) - 1;
  }

 private:
  struct Route {
    std::optional<Broadcast> pattern;
    double share = 1;
  };

  int named(const Broadcast& pattern) {
    const auto [place, fresh] = by_pattern_.try_emplace(pattern, routes_.size());
    if (!fresh) return place->second;
    // What is the same along the innermost axis is computed once for a whole pack.
    const Broadcast walked = in_memory_order(pattern, order_);
    const double run = !walked.empty() && walked.back().repeats ? walked.back().length : 1;
    routes_.push_back({pattern, 1 / std::min(run, 8.0)});
    return place->second;
  }

  const Layout& order_;
  std::vector<Route> routes_;
  std::map<Broadcast, int> by_pattern_;
};

/// To store a value and read it back moves it twice, so reading so many arrays again for it loses.
constexpr double most_reread_arrays = 4;

/// The first node inside the cone that reads that many, and that another cone needs too. Those at
/// the root's own points need no cut, since they get a home in its group.
std::optional<int> costly_to_reread(const std::vector<Vertex>& vertices, const Cone& cone, int root,
                                    std::int64_t points) {
  if (cone.leaves.size() < 2) return {};
  std::unordered_map<int, int> uses;
  for (const Cone::Member& member : cone.inside) {
    for (const int operand : vertices[member.vertex].operands) ++uses[operand];
  }
  if (cone.inside.empty() || cone.inside.front().vertex != root) {
    for (const int operand : vertices[root].operands) ++uses[operand];
  }
  std::unordered_map<int, std::map<int, std::int64_t>> reads;  // elements of each leaf, by vertex
  for (const auto& [id, pattern] : cone.leaves) reads[id] = {{id, vertices[id].node->size()}};
  for (const auto& [id, pattern] : cone.inside | std::views::reverse) {
    const Vertex& vertex = vertices[id];
    const Node& node = *vertex.node;
    std::map<int, std::int64_t>& own = reads[id];
    for (const int operand : vertex.operands) {
      for (const auto& [leaf, count] : reads[operand])
        own[leaf] = std::max(own[leaf], std::min(count, node.size()));
    }
    const bool is_whole = node.size() <= 2 * points && 2 * node.size() >= points;
    if (id == root || !is_whole || vertex.uses == uses[id] || vertex.unstorable ||
        only_rearranges(node) || pattern == identity_pattern(points)) {
      continue;
    }
    double bytes = 0;
    for (const auto& [leaf, count] : own)
      bytes += static_cast<double>(count) * itemsize(vertices[leaf].node->dtype);
    if (bytes >
        (most_reread_arrays - 0.5) * static_cast<double>(node.size()) * itemsize(node.dtype))
      return id;
  }
  return {};
}

}  // namespace

bool only_rearranges(const Node& node) {
  if (node.is<kind::Pad>()) return node.operands.size() == 1 || uniform_source(node.operands[1]);
  return node.is<kind::View, kind::Reshape>();
}

int own_work(const Node& node) {
  // Arithmetic among float arguments is in float64, whatever the type of the kernel around it.
  const int slowness = node.dtype == float64 && node.size() == 1 ? 8 : 1;
  if (const auto* map = node.as<kind::Map>()) return slowness * info(map->op).cost;
  return node.is<kind::Concat, kind::Gather>() ? 2 * static_cast<int>(node.operands.size()) : 0;
}

Cone find_cone(const std::vector<Vertex>& vertices, int root, const std::vector<int>& tops,
               const Layout& order) {
  Cone cone;
  const std::int64_t points = order.span();
  Routes routes(order);
  // Consumers come first, so that a node's routes are all known when its turn comes.
  std::map<int, std::set<int>, std::greater<>> pending;
  int loads = 0;  // pending routes and those of leaves
  const auto want = [&](int id, int route) {
    if (!vertices[id].node->is<kind::Constant, kind::Scalar, kind::Iota>() || id == root) {
      loads += static_cast<int>(pending[id].insert(route).second);
    }
  };
  const Node& top = *vertices[root].node;
  const std::vector<std::size_t> spliced = ports_for(top, Port::Use::spliced);
  const bool splices = !spliced.empty();
  const std::size_t rank = vertices[tops[0]].node->shape.size();
  for (std::size_t i = 0; i < tops.size(); ++i) {
    want(tops[i], splices && kernel_info(top)->ports[spliced[i]].rare ? routes.rare() : 0);
  }

  while (!pending.empty()) {
    const auto entry = pending.extract(pending.begin());
    const int id = entry.key();
    const std::set<int>& ways = entry.mapped();
    const Vertex& vertex = vertices[id];
    const Node& node = *vertex.node;
    const Cone::Member member{id, ways.size() == 1 ? routes.pattern(*ways.begin()) : std::nullopt};

    if (id != root) {
      // Picking a few elements of a costly node is cheaper than storing all of them.
      const bool provided = vertex.pinned || (vertex.home >= 0 && points >= node.size() / 4);
      if (provided) {
        cone.leaves.push_back(member);
        continue;
      }
      double repeats = -static_cast<double>(node.size()) / static_cast<double>(points);
      for (const int route : ways) repeats += routes.share(route);
      const bool is_view = only_rearranges(node);
      // Splicing exists to store nothing that spans a whole tile, as attention's scores do.
      const bool spans_tiles = splices && rank >= 2 && node.shape.size() >= rank &&
                               std::min(node.shape[rank - 2], node.shape[rank - 1]) > 1;
      const int slack = splices ? 4 : is_view ? 2 : 1;
      if (!vertex.unstorable &&
          (cone.size >= slack * max_group_nodes || loads >= slack * max_group_loads)) {
        cone.cuts.push_back({id, "one kernel would be too large"});
        continue;
      }
      // A small array, such as each channel's scale, is stored for the price of a launch.
      const double wasted = repeats * std::max(vertex.work - load_work, 0);
      const bool outweighs_launch = !splices && node.size() <= points / 16 && repeats > 0.5 &&
                                    wasted >= 2 * load_work && wasted * points > launch_work;
      if (!is_view && !spans_tiles && !vertex.unstorable && repeats > least_repeats &&
          (wasted > spare_work || outweighs_launch)) {
        cone.cuts.push_back({id, "its result is used many times, and is costly to recompute"});
        continue;
      }
    }
    cone.inside.push_back(member);
    cone.size += static_cast<int>(ways.size());
    loads -= static_cast<int>(ways.size());
    for (const int route : ways) {
      for (std::size_t i = 0; i < vertex.operands.size(); ++i) {
        want(vertex.operands[i], routes.through(route, vertex, i));
      }
    }
  }
  if (cone.cuts.empty() && !splices) {
    if (const auto id = costly_to_reread(vertices, cone, root, points))
      cone.cuts.push_back({*id, "its result is used again, and reads several arrays"});
  }
  return cone;
}

}  // namespace warpfuse
