#include "emulator/matmul.hpp"

#include <fmt/ranges.h>

#include <cstring>

#include "cpu/evaluator.hpp"
#include "emulator/violation.hpp"

namespace warpfuse::emulator {
namespace {

struct Operand {
  char name;
  const Matrix& matrix;
  Access access;
  Shape shape;  // batch, rows, columns

  Strides strides() const { return {matrix.batch_stride, matrix.row_stride, matrix.column_stride}; }

  Touch extent(DType dtype, void* data) const {
    const Strides steps = strides();
    return whole({data, dtype, shape, steps}, access, matrix.alignment);
  }

  void check_layout(DType dtype) const {
    const bool row_major = matrix.column_stride == 1 && matrix.row_stride >= shape[2];
    const bool column_major = matrix.row_stride == 1 && matrix.column_stride >= shape[1];
    if (!row_major && (!column_major || access != Access::read)) {
      violate("gives {}, of shape {}, the strides {}", name, shape, strides());
    }
    const auto aligned = [&](int axis) {
      return shape[axis] == 1 || strides()[axis] * itemsize(dtype) % matrix.alignment == 0;
    };
    if (!aligned(0) || !((row_major && aligned(1)) || (column_major && aligned(2)))) {
      violate("claims an alignment of {} for {}, with strides {}", matrix.alignment, name,
              strides());
    }
  }
};

}  // namespace

void run_matmul(const MatmulCall& call, std::span<const std::uint64_t> slots,
                const GlobalMemory& global) {
  const std::array<Operand, 3> operands = {{
      {'a', call.a, Access::read, {call.batch, call.m, call.k}},
      {'b', call.b, Access::read, {call.batch, call.k, call.n}},
      {'c', call.c, Access::write, {call.batch, call.m, call.n}},
  }};
  std::vector<cpu::HostArray> arrays;
  std::vector<Touch> extents;
  for (const Operand& operand : operands) {
    operand.check_layout(call.dtype);
    arrays.push_back({operand.matrix.address.in(slots), operand.strides()});
    extents.push_back(operand.extent(call.dtype, arrays.back().data));
    global.check(extents.back());
  }
  // The evaluator would get an overlap right, and the library would not.
  for (const Touch& input : std::span(extents).first(2)) {
    const Touch& c = extents[2];
    if (input.address < c.address + c.bytes && c.address < input.address + input.bytes) {
      violate("writes c over one of its operands");
    }
  }
  if (call.scratch_bytes > 0) {
    char* scratch = reinterpret_cast<char*>(call.scratch.in(slots));
    global.check({Access::write, scratch, call.scratch_bytes, workspace_alignment});
    std::memset(scratch, poison, call.scratch_bytes);
  }

  const auto& [a, b, c] = operands;
  Graph graph{.inputs = {{a.shape, call.dtype}, {b.shape, call.dtype}},
              .outputs = {make_node(kind::Matmul{}, call.dtype, c.shape,
                                    {make_node(kind::Input{0}, call.dtype, a.shape),
                                     make_node(kind::Input{1}, call.dtype, b.shape)})}};
  std::vector inputs{arrays[0], arrays[1]};
  if (call.bias) {
    inputs.push_back({call.bias->in(slots), {0, 0, 1}});
    global.check({Access::read, static_cast<char*>(inputs[2].data), call.n * itemsize(call.dtype),
                  vector_bytes});
    graph.inputs.push_back({c.shape, call.dtype});
    graph.outputs[0] =
        make_node(kind::Map{Op::add}, call.dtype, c.shape,
                  {graph.outputs[0], make_node(kind::Input{2}, call.dtype, c.shape)});
  }
  std::int64_t no_random_state = 0;
  cpu::evaluate(graph, inputs, std::span(arrays).last(1), {}, no_random_state);
}

}  // namespace warpfuse::emulator
