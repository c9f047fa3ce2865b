// `a @ b + c @ d` is `[a c] @ [b; d]`. Where k is short, as in a weight's gradient over steps or
// chunks, copying the operands side by side costs less than storing each product and reading it.
#include "kernels/matmul/rewrites.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "graph/transform.hpp"
#include "graph/views.hpp"
#include "step/layout.hpp"

namespace warpfuse {
namespace {

/// From here on, a product takes longer than adding it to a total in memory does.
constexpr std::int64_t long_k = 1024;
/// A launch takes as long as writing and reading so many elements.
constexpr double launch_elements = 1 << 20;

bool wraps(const Node& node) {
  return node.is<kind::Reshape>() || is_permutation(node) || is_map(node, Op::convert);
}

const Node& unwrapped(const Node& term) {
  const Node* inner = &term;
  while (wraps(*inner)) inner = inner->operands[0].get();
  return *inner;
}

std::int64_t k_of(const NodePtr& term) { return unwrapped(*term).operands[0]->shape.back(); }

bool are_alike(const Node& a, const Node& b) {
  return a.kind == b.kind && a.dtype == b.dtype && a.shape == b.shape &&
         (!wraps(a) || are_alike(*a.operands[0], *b.operands[0]));
}

NodePtr rewrapped(const NodePtr& term, const NodePtr& product) {
  return wraps(*term) ? with_operands(term, {rewrapped(term->operands[0], product)}) : product;
}

/// One side of all the products. The copy transposes nothing.
NodePtr side_by_side(const Nodes& terms, int side) {
  const bool turned = transposes(*unwrapped(*terms[0]).operands[side]);
  Nodes parts;
  for (const NodePtr& term : terms) {
    const NodePtr& part = unwrapped(*term).operands[side];
    parts.push_back(turned ? Expr(part).mT().node() : part);
  }
  const auto rank = static_cast<int>(parts[0]->shape.size());
  const NodePtr whole = join(parts, rank - (turned == (side == 0) ? 2 : 1));
  return turned ? Expr(whole).mT().node() : whole;
}

/// The last terms of a sum.
struct ShortProducts {
  NodePtr rest;  // of the sum, or null
  Nodes terms;
  std::int64_t k = 0;

  bool takes(const Node& term) const {
    return k < long_k && terms.size() < kind::Concat::max_operands && are_alike(*terms[0], term);
  }

  bool gain_by_joining() const {
    const Node& first = unwrapped(*terms[0]);
    const auto count = static_cast<double>(terms.size());
    const std::int64_t lines =
        (first.operands[0]->size() + first.operands[1]->size()) / k_of(terms[0]);
    const double copied = static_cast<double>(lines) * static_cast<double>(k);
    const double saved = (count - 1) * static_cast<double>(first.size());
    return 2 * copied < saved + (count - 3) * launch_elements;
  }

  NodePtr joined() const {
    const Node& first = unwrapped(*terms[0]);
    return rewrapped(terms[0], make_node(first.kind, first.dtype, first.shape,
                                         {side_by_side(terms, 0), side_by_side(terms, 1)}));
  }
};

}  // namespace

Nodes join_summed_products(const Nodes& outputs) {
  const Nodes order = topological_order(outputs);
  if (std::ranges::count_if(order, &Node::is<kind::Matmul>) < 2) return outputs;
  std::unordered_map<const Node*, int> uses(order.size());
  for (const NodePtr& output : outputs) ++uses[output.get()];
  for (const NodePtr& node : order) {
    for (const NodePtr& operand : node->operands) ++uses[operand.get()];
  }
  // A wide type is left alone, since one long sum rounds worse than several short ones.
  const auto is_short = [&](const Node* term) {
    while (uses[term] == 1 && wraps(*term)) term = term->operands[0].get();
    return uses[term] == 1 && term->is<kind::Matmul>() && term->operands.size() == 2 &&
           itemsize(term->dtype) == 2 && !Product::of(*term).is_quantized() &&
           term->operands[0]->shape.back() < long_k;
  };

  std::unordered_map<const Node*, ShortProducts> sums;
  return transform(outputs, order, [&](const Node& old, const NodePtr& node) {
    if (!is_map(old, Op::add)) return node;
    const int last = is_short(old.operands[1].get()) ? 1 : 0;
    if (!is_short(old.operands[last].get())) return node;
    const Node* before = old.operands[1 - last].get();
    const NodePtr &rest = node->operands[1 - last], &term = node->operands[last];
    ShortProducts sum;
    if (is_short(before)) sum = {nullptr, {rest}, k_of(rest)};
    if (uses[before] == 1 && sums.contains(before)) sum = std::move(sums.extract(before).mapped());
    if (sum.terms.empty() || !sum.takes(*term)) sum = {rest};
    sum.terms.push_back(term);
    sum.k += k_of(term);
    sums[&old] = sum;
    if (sum.terms.size() < 2 || !sum.gain_by_joining()) return node;
    return sum.rest ? with_operands(node, {sum.rest, sum.joined()}) : sum.joined();
  });
}

}  // namespace warpfuse
