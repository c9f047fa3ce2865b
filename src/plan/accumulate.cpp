// Elementwise math waits until its result is needed, so a long sum would keep every one of its
// terms in memory until the last is made. This stores the total so far, unrounded, every few terms.
#include "plan/rewrite.hpp"

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>

#include "graph/kernel.hpp"
#include "graph/views.hpp"
#include "step/layout.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// Terms that take less in all are not worth a thought, and more are never left waiting.
constexpr double least_held_bytes = 16 << 20;
constexpr double most_held_bytes = 1 << 30;
/// A launch takes as long as moving this.
constexpr double launch_bytes = 4 << 20;

double bytes_of(const Node& node, DType dtype) {
  return static_cast<double>(node.size()) * itemsize(dtype);
}
DType total_type(const Node& node) {
  return is_narrow_float(node.dtype) ? compute_type(node.dtype) : node.dtype;
}

bool joins_terms(const Node& node) {
  const auto* map = node.as<kind::Map>();
  return map != nullptr && is_among(map->op, {Op::add, Op::subtract, Op::multiply_add, Op::maximum,
                                              Op::minimum, Op::logaddexp});
}

/// Some arrays in the workspace.
struct Terms {
  double bytes = 0;
  double spare_bytes = 0;  // of further traffic, which would add little to their time

  void add(const Terms& other) {
    bytes += other.bytes;
    spare_bytes += other.spare_bytes;
  }
};

/// Cuts the graph into expressions: trees of elementwise nodes that have one use each.
class Accumulation {
 public:
  Accumulation(const Nodes& outputs, const Nodes& order) : facts_(order.size()) {
    for (const NodePtr& node : order) note_uses(*node);
    for (const NodePtr& output : outputs) {
      facts_[output.get()].uses += 2;
      facts_[view_source(output.get())].is_output = true;
    }
    for (const NodePtr& node : order | std::views::reverse) {
      Facts& own = facts_[node.get()];
      if (own.top == nullptr) own.top = node.get();
      for (const NodePtr& operand : node->operands) {
        Facts& its = facts_[operand.get()];
        if (is_elementwise(*node) && is_elementwise(*operand) && its.uses == 1 && !its.is_stored)
          its.top = own.top;
      }
    }
    for (const NodePtr& node : order) find_terms(*node);
    for (const NodePtr& node : order | std::views::reverse) {
      Facts& own = facts_[node.get()];
      const double total = bytes_of(*node, total_type(*node));
      own.is_long |= own.held_bytes >= least_held_bytes &&
                     own.held_bytes >= total + std::min(2 * total, most_held_bytes);
      if (own.is_long && own.so_far >= 0 && is_within(*node->operands[own.so_far], own))
        facts_[node->operands[own.so_far].get()].is_long = true;
    }
  }

  /// `node` is `old` with its operands' totals stored.
  NodePtr operator()(const Node& old, const NodePtr& node) {
    Facts& own = facts_[&old];
    Nodes operands = node->operands;
    for (int i = 0; i < std::ssize(own.terms); ++i) {
      const Node& operand = *old.operands[i];
      Terms waiting = own.terms[i];
      if (is_within(operand, own)) waiting = facts_[&operand].waiting;
      if (i == own.so_far && own.is_long && joins_terms(old) && repays(waiting, operand, own)) {
        operands[i] = stored_unrounded(operands[i]);
      } else {
        own.waiting.add(waiting);
      }
    }
    return with_operands(node, operands);
  }

 private:
  struct Facts {
    int uses = 0;
    int shifted_uses = 0;
    bool is_stored = false;
    bool is_output = false;
    bool is_spliced = false;      // it exists only inside a Kernel
    const Node* top = nullptr;    // of its expression
    const Node* array = nullptr;  // in the workspace, which later expressions read to get it
    std::vector<Terms> terms;     // that each operand is the first in the expression to need
    double held_bytes = 0;        // of all those
    int so_far = -1;              // the operand that has most of them
    bool is_long = false;
    Terms waiting;  // those that are in no stored total yet
  };

  static bool is_elementwise(const Node& node) {
    return node.is<kind::Map, kind::Reshape>() || is_permutation(node);
  }
  bool is_within(const Node& operand, const Facts& user) {
    return facts_[&operand].top == user.top;
  }

  void note_uses(const Node& node) {
    const bool reads_arrays = starts_group(node) || is_opaque(node);
    Facts& own = facts_[&node];
    own.is_stored = node.is<kind::Kernel, kind::Result, kind::Reduce, kind::Scatter>();
    own.is_spliced = node.is<kind::Parameter>();
    for (const NodePtr& operand : node.operands) {
      Facts& its = facts_[operand.get()];
      ++its.uses;
      own.is_spliced |= its.is_spliced && !node.is<kind::Kernel>();
      if (reads_arrays) facts_[view_source(operand.get())].is_stored = true;
      // A stencil's operand is stored, or each step would repeat all those before.
      const bool shifts = node.is<kind::View, kind::Pad, kind::Gather>() &&
                          node.size() <= 2 * operand->size() && 2 * node.size() > operand->size();
      if (shifts && ++its.shifted_uses > 1) its.is_stored = true;
    }
  }

  /// A sum moves each term twice, and may grow by a quarter. A product's time grows with its inner
  /// length, and an epilogue's traffic hides behind it.
  Terms as_term(const Node& array, const Node& operand) {
    Terms term{bytes_of(array, array.dtype), bytes_of(array, array.dtype) / 2};
    if (!starts_group(array)) return term;
    const bool fuses =
        &operand == &array && kernel_info(array)->takes_epilogue && facts_[&array].uses == 1;
    const double length_for_a_byte = fuses || itemsize(array.operands[0]->dtype) > 2 ? 128 : 2048;
    term.spare_bytes += static_cast<double>(array.size()) *
                        static_cast<double>(array.operands[0]->shape.back()) / length_for_a_byte;
    if (fuses && array.operands[0]->shape.back() >= 1024) term.spare_bytes += launch_bytes;
    return term;
  }

  void find_terms(const Node& node) {
    Facts& own = facts_[&node];
    if (node.is<kind::View, kind::Pad, kind::Gather>() && !is_elementwise(node))
      own.array = facts_[node.operands[0].get()].array;
    for (std::size_t i = 0; is_elementwise(node) && i < node.operands.size(); ++i) {
      const Facts& its = facts_[node.operands[i].get()];
      const bool counts = its.array != nullptr && its.array->size() <= 2 * node.size() &&
                          2 * its.array->size() >= node.size();
      Terms& terms = own.terms.emplace_back();
      if (is_within(*node.operands[i], own)) {
        terms.bytes = its.held_bytes;
      } else if (counts && counted_.emplace(own.top, its.array).second) {
        terms = as_term(*its.array, *node.operands[i]);
      }
      // Grouping stores what mixes arrays, if several expressions need it.
      if (counts) own.array = own.array == nullptr || own.array == its.array ? its.array : &node;
      own.held_bytes += terms.bytes;
    }
    if (own.held_bytes > 0) {
      own.so_far = static_cast<int>(std::ranges::max_element(own.terms, {}, &Terms::bytes) -
                                    own.terms.begin());
    }
    if (own.is_stored) own.array = &node;
    // A composition that takes turns has seen to its own memory.
    if (own.is_output || node.is<kind::Input, kind::Constant, kind::Materialize>())
      own.array = nullptr;
  }

  /// Whether to store `total`, for which these terms are waiting, before `sum` takes in more.
  bool repays(const Terms& waiting, const Node& total, const Facts& sum) {
    const Facts& its = facts_[&total];
    const double so_far = sum.terms[sum.so_far].bytes;
    const bool is_stored = its.array != nullptr && view_source(&total) == its.array &&
                           its.is_stored && total_type(total) == total.dtype;
    if (is_stored || its.is_spliced || so_far == sum.held_bytes ||
        2 * (facts_[sum.top].held_bytes - so_far) < waiting.bytes) {
      return false;
    }
    return waiting.bytes >= most_held_bytes ||
           waiting.spare_bytes >= 2 * bytes_of(total, total_type(total)) + launch_bytes;
  }

  static NodePtr stored_unrounded(const NodePtr& x) {
    const auto as = [](const NodePtr& value, DType dtype) {
      return value->dtype == dtype
                 ? value
                 : make_node(kind::Map{Op::convert}, dtype, value->shape, {value});
    };
    const NodePtr wide = as(x, total_type(*x));
    return as(make_node(kind::Materialize{.serial = -1}, wide->dtype, x->shape, {wide}), x->dtype);
  }

  std::unordered_map<const Node*, Facts> facts_;
  std::set<std::pair<const Node*, const Node*>> counted_;  // an expression's top, and an array
};

}  // namespace

Nodes accumulate(const Nodes& outputs, const Signature&, const Gpu&) {
  const Nodes order = topological_order(outputs);
  Accumulation accumulation(outputs, order);
  return transform(outputs, order, std::ref(accumulation));
}

}  // namespace warpfuse
