// float32 and float64 products on 16- and 8-bit tensor cores, as array math.
//
// Each is emulated only where a guard finds that as accurate as asked. The guard is more array
// math, and gates the products: either the emulation's are skipped, or the native one.
#include "kernels/matmul/rewrites.hpp"

#include <algorithm>

#include "graph/views.hpp"
#include "kernels/matmul/cublas.hpp"
#include "kernels/matmul/kernel.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// The most elements in a block's operands and result together: those of 8,192 cubed.
constexpr std::int64_t max_block_elements = std::int64_t{3} << 26;
/// Each block adds its steps to the plan.
constexpr std::int64_t max_blocks = 64;
constexpr std::int64_t max_block_k = 1 << 16;

/// A batch of products.
struct Extents {
  std::int64_t batch, m, n, k;

  double operands() const { return 1.0 * batch * (m + n) * k; }
  double results() const { return 1.0 * batch * m * n; }
};

/// The longest side is halved until a block fits. Cutting the batch repeats no work, so comes
/// first.
Extents block_of(Extents block) {
  while (block.operands() + block.results() > max_block_elements || block.k > max_block_k) {
    std::int64_t* cut = block.batch > 1 ? &block.batch
                                        : std::max({&block.m, &block.n, &block.k},
                                                   [](auto* a, auto* b) { return *a < *b; });
    if (block.k > max_block_k) cut = &block.k;
    *cut = cut == &block.batch ? ceil_div(*cut, 2) : round_up(ceil_div(*cut, 2), 128);
  }
  return block;
}

/// From seconds for each FLOP, each operand element and each result, fitted to timings on an H200.
bool gains(const Extents& block, DType dtype) {
  const double flops = 2 * block.results() * block.k;
  const double tiled =
      2.0 * block.batch * round_up(block.m, 128) * round_up(block.n, 128) * block.k;
  const bool fills_gpu = block.results() >= 1 << 21;
  const double seconds =
      dtype == float32
          ? tiled / 130e12 + block.operands() * 3.6e-12 + block.results() * 1e-12 + 25e-6
          : tiled / 92e12 + block.operands() * 15e-12 + block.results() * 20e-12 + 150e-6;
  return fills_gpu && block.k >= 512 && seconds < 0.9 * flops / 55e12;
}

/// Along k, a panel of 64 values in bfloat16, then one of what rounding left of them, and so on.
Expr in_pieces(const Expr& x, int pieces) {
  const std::int64_t k = round_up(x.shape()[2], 64);
  Expr rest = reshape(pad(x, {{0, 0}, {0, 0}, {0, k - x.shape()[2]}}),
                      {x.shape()[0], x.shape()[1], -1, 1, 64});
  const Expr number = expand_dims(arange(pieces), 1);
  Expr chosen = rest;
  for (int i = 1; i < pieces; ++i) {
    rest = rest - widened(astype(rest, bfloat16));
    chosen = where(number == i, rest, chosen);
  }
  return reshape(astype(chosen, bfloat16), {x.shape()[0], x.shape()[1], -1});
}

/// The fewest values that count in any row that is not all zeros: those above 2^-10 of the row's
/// largest. NaN unless all are in a range where no piece and no product of two values is subnormal,
/// and no sum overflows.
Expr fewest_that_count(const Expr& x, std::int64_t k) {
  const Expr counts = astype(abs(x) > max(abs(x), -1, true) * 0x1p-10, float32);
  const Expr in_rows = sum(where(is_zero_or_within(x, 0x1p-62, 0x1p54), counts, NAN), -1);
  return min(where(in_rows == 0, k, in_rows));
}

Emulation by_pieces(const Expr& a, const Expr& b, int bits, std::int64_t k, const Gpu& gpu) {
  // Native arithmetic rounds a sum of only a few terms almost correctly, and tensor cores truncate
  // it. With fewer bits asked for, that does not show.
  const Expr terms =
      fewest_that_count(a, k) + fewest_that_count(b, k) - k;  // at least, in any result
  const Expr safe = bits == 24 ? terms >= std::min<std::int64_t>(k, 16) : ~isnan(terms);
  const kind::Matmul how{{}, kind::Matmul::Method::emulated, bits};
  const int pieces = (bits + 7) / 8;
  const Product product{how, float32, {in_pieces(a, pieces)}, {in_pieces(b, pieces).mT()}};
  return {as_kernel(product.result(), gpu, gates_for(safe), pieces), safe};
}

/// The operand itself if it lies along k in whole vectors, and otherwise such a copy. Each pass
/// over it then runs at the speed of memory.
Expr along_k(const Expr& x, const Signature& signature) {
  const Node* source = view_source(x.node().get());
  const auto* input = source->as<kind::Input>();
  const Strides strides =
      input != nullptr ? signature.inputs[input->index].strides : row_major_strides(source->shape);
  const auto buffer = view_buffer(
      x.node().get(), {.dtype = x.dtype(), .layout = Layout::of(source->shape, strides)});
  const std::int64_t lacking = round_up(x.shape()[2], vector_bytes) - x.shape()[2];
  if (lacking == 0 && buffer && as_result(*buffer, x.shape())) return x;
  return materialized(pad(x, {{0, 0}, {0, 0}, {0, lacking}}));
}

/// `a` is [batch, m, k] and `b` is [batch, n, k].
Expr guarded(const Expr& a, const Expr& b, int bits, const Signature& signature, const Gpu& gpu) {
  const Expr rows = along_k(a, signature), columns = along_k(b, signature);
  const auto [values, safe] = a.dtype() == float32
                                  ? by_pieces(rows, columns, bits, a.shape()[2], gpu)
                                  : by_residues(rows, columns, bits, gpu);
  const kind::Matmul how{{}, kind::Matmul::Method::native};
  const Expr native =
      as_kernel(Product{how, a.dtype(), {a}, {b.mT()}}.result(), gpu, gates_for(~safe));
  // Picked by an index that is out of range, a skipped product is not even read.
  return where(safe, values,
               expand_dims(native, 0).at(astype(safe, int32)).get(IndexMode::fill, 0));
}

/// Blocks take turns in the workspace, and each is written to its place before the next begins.
Expr in_blocks(const Expr& a, const Expr& b, const Extents& block, const auto& multiply) {
  Expr result = zeros({a.shape()[0], a.shape()[1], b.shape()[1]}, a.dtype());
  const auto ranges = [](std::int64_t length, std::int64_t step) {
    std::vector<Slice> found;
    for (std::int64_t first = 0; first < length; first += step)
      found.push_back({first, first + step});
    return found;
  };
  for (const Slice& batch : ranges(a.shape()[0], block.batch)) {
    for (const Slice& rows : ranges(a.shape()[1], block.m)) {
      for (const Slice& columns : ranges(b.shape()[1], block.n)) {
        std::optional<Expr> total;
        for (const Slice& k : ranges(a.shape()[2], block.k)) {
          if (total) total = materialized(*total);
          const Expr part = multiply(a(batch, rows, k), b(batch, columns, k));
          total = total ? *total + part : part;
        }
        result = Expr(in_next_turn(result.at(batch, rows, columns).set(*total).node()));
      }
    }
  }
  return result;
}

}  // namespace

std::optional<Expr> emulated(const Product& product, const Signature& signature, const Gpu& gpu) {
  using enum kind::Matmul::Method;
  const DType dtype = product.dtype;
  const auto method = product.how.method;
  if (!gpu.warp_specializes() || itemsize(dtype) < 4 || method == native || method == tf32)
    return std::nullopt;
  const Expr &left = product.a.values, &right = product.b.values;
  const Extents all{element_count(batch_of(left)), rows_in(left), right.shape().back(),
                    rows_in(right)};
  const Extents block = block_of(all);
  const double blocks = 1.0 * ceil_div(all.batch, block.batch) * ceil_div(all.m, block.m) *
                        ceil_div(all.n, block.n) * ceil_div(all.k, block.k);
  const bool has_kernel = all.batch == 1 || block.m * block.n >= 1024;
  if (blocks > max_blocks || !has_kernel || (method == fastest && !gains(block, dtype)))
    return std::nullopt;

  const int bits = method != fastest ? product.how.bits : dtype == float32 ? 24 : 53;
  const Expr a = reshape(left, {all.batch, all.m, all.k});
  const Expr b = reshape(right, {all.batch, all.k, all.n}).mT();
  const auto multiply = [&](const Expr& rows, const Expr& columns) {
    return guarded(rows, columns, bits, signature, gpu);
  };
  const Expr result = blocks > 1 ? in_blocks(a, b, block, multiply) : multiply(a, b);
  return reshape(result, with_matrix(batch_of(left), all.m, all.n));
}

}  // namespace warpfuse
