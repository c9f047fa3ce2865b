#include "kernels/matmul/rewrites.hpp"

#include <algorithm>

#include "kernels/matmul/kernel.hpp"
#include "kernels/tiled.hpp"

namespace warpfuse {
namespace {

/// The side that has two operands, and the side that is reduced, both become the kernel's columns.
bool sides_agree(const Node& first, const Node& second, const Broadcast& space) {
  const auto paired =
      first.operands[0] == second.operands[0] ? Body::Side::columns : Body::Side::rows;
  const MatmulShape shape(first);
  return shape.reduced_side(space).value_or(paired) == paired &&
         shape.fixed_columns.value_or(paired) == paired;
}

/// Whether they differ only in the values and scales of the operand `own`, a or b.
bool are_twins(const Node& first, const Node& second, char own) {
  if (first.kind != second.kind || first.dtype != second.dtype) return false;
  for (std::size_t i = 0; i < first.operands.size(); ++i) {
    const Node &x = *first.operands[i], &y = *second.operands[i];
    const bool may_differ = kernel_info(first)->ports[i].name.starts_with(own);
    if (may_differ ? x.dtype != y.dtype || x.shape != y.shape : &x != &y) return false;
  }
  return true;
}

}  // namespace

std::string_view epilogue_refusal(const Group& group, const Joiner& root, const Gpu&) {
  if (group.kernels.empty() || !has_matmul_kernel(*group.kernels[0]) ||
      root.node.is<kind::Kernel>())
    return "";
  if (root.needs_rows) return "the next step needs a whole row's result";
  const Broadcast& space = root.space;
  const Node& product = *group.kernels[0];
  const auto reduced = MatmulShape(product).reduced_side(space);
  // A batch norm's statistics would take a pass of their own, since no block holds a channel.
  const bool sums_pixels =
      MatmulShape(product).implicit && reduced == Body::Side::rows && product.shape.back() % 8 == 0;
  if (smaller_size(space) < larger_size(space)) {
    if (!reduced) return "the next step reduces more or less than one side of the product";
    if (MatmulShape(product).fixed_columns.value_or(*reduced) != *reduced ||
        MatmulShape(product).groups_columns()) {
      return "the next step reduces along grouped rows, or along quantised weights";
    }
    // The product must then be stored anyway, and one reduce kernel does the rest.
    if (root.returns && !sums_pixels) return "the next step needs whole rows twice";
    if (group.kernels.size() > 1 && !sides_agree(product, *group.kernels[1], space)) {
      return "the next step reduces along the operand that two products share";
    }
  }
  // Columns are reduced by transposing the product, which would scatter its stores. Only a
  // convolution's k is long enough to hide that.
  const auto is_whole = [&](const Node* node) { return node->size() == product.size(); };
  const bool stores_whole =
      reduced ? std::ranges::any_of(group.writes, is_whole) : larger_size(space) == product.size();
  const auto side = reduced ? reduced : MatmulShape(product).reduced_side(group.space);
  // A reduction needs whole packs. In rows that start mid-vector, only a lone 16-bit store has
  // them.
  if (stores_whole && side && MatmulShape(product).n % 8 != 0) {
    std::vector<const Node*> streams{&root.node};
    streams.insert(streams.end(), group.writes.begin(), group.writes.end());
    streams.insert(streams.end(), group.reads.begin(), group.reads.end());
    std::erase_if(streams, std::not_fn(is_whole));
    if (streams.size() != 1 || itemsize(streams[0]->dtype) != 2)
      return "its rows are both reduced and stored, and are not aligned";
  }
  const bool scatters = stores_whole && side == Body::Side::rows && !MatmulShape(product).implicit;
  return scatters ? "its columns are both reduced and stored" : "";
}

bool can_pair(const Group& group, const Node& product, const Broadcast& space,
              const std::function<Buffer(const Node*)>& planned) {
  const Node& first = *group.kernels[0];
  if (!has_matmul_kernel(first) || !has_matmul_kernel(product)) return false;
  // A prologue's 16-bit tile is fetched as one box.
  if (MatmulShape(first).prologue != nullptr) return false;
  const bool same_left = first.operands[0] == product.operands[0];
  if (MatmulShape(first).implicit && !same_left) return false;
  if (first.shape != product.shape || same_left == (first.operands[1] == product.operands[1]) ||
      !are_twins(first, product, same_left ? 'b' : 'a')) {
    return false;
  }
  const auto row_major = [&](const Node& of) {
    const Node* own = of.operands[same_left ? 1 : 0].get();
    return as_tiled(*view_buffer(own, planned(view_source(own))), own->shape)->row_major;
  };
  return row_major(first) == row_major(product) && sides_agree(first, product, space) &&
         sides_agree(first, product, group.space);
}

}  // namespace warpfuse
