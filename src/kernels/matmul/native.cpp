#include <algorithm>

#include "kernels/matmul/cublas.hpp"
#include "lower/arguments.hpp"
#include "support.hpp"

namespace warpfuse {

Step gated_native_step(const MatmulCall& product, Address gate) {
  constexpr int side = 128, block_threads = 256, shared_bytes = 4 * side * 20 * 8;
  const Matrix &a = product.a, &b = product.b, &c = product.c;
  const bool a_along_k = a.column_stride == 1, b_along_k = b.row_stride == 1;
  const std::int64_t down = ceil_div(product.m, side), across = ceil_div(product.n, side);

  KernelArguments arguments;  // in the order of NativeProduct's members
  arguments.from_slot("gate", "", gate);
  arguments.from_slot("a", "", a.address);
  arguments.from_slot("b", "", b.address);
  arguments.from_slot("c", "", c.address);
  arguments.numbers("batch_strides", {a.batch_stride, b.batch_stride, c.batch_stride});
  arguments.numbers("strides", {a_along_k ? a.row_stride : a.column_stride,
                                b_along_k ? b.column_stride : b.row_stride, c.row_stride});
  arguments.number("m", int32, product.m);
  arguments.number("n", int32, product.n);
  arguments.number("k", int32, product.k);
  arguments.divider("matrix_tiles", int32, down * across);
  arguments.band_order("order", down, std::min<std::int64_t>(down, 12), across);

  KernelCall call{
      .body = fmt::format(
          "#include \"native_matmul.cuh\"\n\nusing Product = wf::NativeProduct<{}, {}, {}>;\n",
          device_type(product.dtype), a_along_k, b_along_k),
      .entry = {"warpfuse_native_matmul", "arguments.run();", block_threads, 1, "Product"},
      .launch = {product.batch * down * across, block_threads, 1, shared_bytes}};
  arguments.fill(call);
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
