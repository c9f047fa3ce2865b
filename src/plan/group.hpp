// Cuts a graph into groups. A root's cone is all that a kernel would compute for it, down to what
// other roots provide.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "graph/broadcasts.hpp"
#include "kernels/family.hpp"
#include "plan/storage.hpp"

namespace warpfuse {

/// The most that one kernel takes on. Larger ones compile slowly, and run out of registers.
constexpr int max_group_nodes = 512;
constexpr int max_group_loads = 64;

/// What grouping knows of a node. Vertices are numbered in topological order.
struct Vertex {
  const Node* node = nullptr;
  std::vector<int> operands;
  int uses = 0;             // as an operand
  int home = -1;            // the group that computes it once, if it is a root or costly to repeat
  bool pinned = false;      // it is never computed anywhere else
  bool written = false;     // its home stores it
  bool unstorable = false;  // it depends on a Parameter, which exists only inside a Kernel
  bool late = false;        // in its home, it is known only after a reduction
  std::int64_t broadcast_size = 0;  // of the largest array that it spreads over, through maps
  int work = 0;  // roughly the instructions that it takes for each element, from memory on
};

struct Cone {
  struct Member {
    int vertex = 0;
    /// How its elements lie over the root's points, if that is one plain broadcast.
    std::optional<Broadcast> pattern;
  };
  struct Cut {
    int vertex = 0;
    std::string_view reason;
  };
  std::vector<Member> leaves;  // inputs, and nodes with a home; operands last
  std::vector<Member> inside;
  std::vector<Cut> cuts;  // must become roots first; then the cone is found again
  int size = 0;           // nodes, each counted once for every place where it is wanted
};

/// The instructions that a node takes by itself, and that a load does.
int own_work(const Node& node);
constexpr int load_work = 4;

/// Whether it only rearranges one array, so that it is better made again from that one than stored.
bool only_rearranges(const Node& node);

/// The cone of `tops`, whose points are walked in this order. It expands `root` even if that has
/// a home.
Cone find_cone(const std::vector<Vertex>& vertices, int root, const std::vector<int>& tops,
               const Layout& order);

/// The groups, in an order that can run.
std::vector<Group> make_groups(const Storage& storage, const Gpu& gpu, Families families);

/// Fills in what reports say of one of the group's steps. One whose family has named its
/// operations goes on from an earlier step, and so does not read the group's arrays.
void label(const Group& group, Step& step);

}  // namespace warpfuse
