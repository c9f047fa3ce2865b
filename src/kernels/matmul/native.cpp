#include <algorithm>

#include "kernels/matmul/cublas.hpp"
#include "lower/source.hpp"
#include "support.hpp"

namespace warpfuse {

Step gated_native_step(const MatmulCall& product, Address gate) {
  constexpr int side = 128, block_threads = 256, depth = 4;
  const int shared_bytes = depth * 2 * side * 20 * itemsize(product.dtype);
  const Matrix &a = product.a, &b = product.b, &c = product.c;
  const bool a_along_k = a.column_stride == 1, b_along_k = b.row_stride == 1;
  const std::int64_t down = ceil_div(product.m, side), across = ceil_div(product.n, side);

  KernelArguments arguments;
  arguments.from_slot("gate", "const float*", gate);
  arguments.from_slot("a", "const Element*", a.address);
  arguments.from_slot("b", "const Element*", b.address);
  arguments.from_slot("c", "Element*", c.address);
  arguments.numbers("batch_strides", {a.batch_stride, b.batch_stride, c.batch_stride});
  arguments.numbers("strides", {a_along_k ? a.row_stride : a.column_stride,
                                b_along_k ? b.column_stride : b.row_stride, c.row_stride});
  arguments.number("m", int32, product.m);
  arguments.number("n", int32, product.n);
  arguments.number("k", int32, product.k);
  arguments.divider("matrix_tiles", int32, down * across);
  arguments.band_order("order", down, std::min<std::int64_t>(down, 12), across);

  const std::string constants =
      fmt::format(R"(  using Element = {};
  static constexpr bool a_along_k = {};
  static constexpr bool b_along_k = {};
  static constexpr int shared_bytes = {};
  static constexpr int depth = {};
)",
                  device_type(product.dtype), a_along_k, b_along_k, shared_bytes, depth);
  KernelCall call =
      kernel_call("native_matmul", "run_native_matmul", block_threads, 1, constants, arguments);
  call.launch = {product.batch * down * across, block_threads, 1, shared_bytes};
  return {.family = "matmul",
          .reason = "it runs only where the guard refuses the emulation",
          .bytes = product.bytes(),
          .flops = product.flops(),
          .demands = {.float64 = true},
          .precision = fmt::format("native {}", name(product.dtype)),
          .gate = Gate{.address = gate, .usually_shut = true},
          .call = std::move(call)};
}

}  // namespace warpfuse
