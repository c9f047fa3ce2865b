// A plan is immutable data: a tree of the launches of one function for one signature on one kind of
// GPU.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "graph/node.hpp"
#include "step/gpu.hpp"

namespace warpfuse {

/// The widest access that a kernel makes, and so the most alignment that matters.
constexpr int vector_bytes = 16;
/// What an allocator must give the workspace.
constexpr int workspace_alignment = 256;

/// Where a loop's record goes: one of `count` rows, which an int64 input with no axes names.
struct RecordRow {
  int input = 0;
  std::int64_t count = 1;
  std::int64_t stride = 0;
  bool operator==(const RecordRow&) const = default;
};

/// How an argument lies in memory.
struct Placement {
  Strides strides;
  int alignment = vector_bytes;       // of its first element: a power of two, at most vector_bytes
  std::optional<RecordRow> row = {};  // the planner's, for an output
  bool operator==(const Placement&) const = default;
};

/// An output whose bytes may overlap an input's.
struct Overlap {
  int output = 0;
  int input = 0;
  bool identical = false;  // the same address, type, shape and strides
  bool operator==(const Overlap&) const = default;
};

/// What a plan depends on besides the graph and the GPU.
struct Signature {
  std::vector<Placement> inputs;
  std::vector<Placement> outputs;
  std::vector<Overlap> overlaps;
  bool deterministic = false;
  bool portable = false;
  /// The planner's: if the graph is a plain stencil, its kernel may apply it up to so many times.
  int time_steps = 1;
  bool operator==(const Signature&) const = default;
};

/// For arguments that are all row-major and aligned, and do not overlap.
Signature row_major_signature(const Graph& graph);

/// A call supplies one 64-bit word for each slot: an address, or a float argument's bits.
struct Slots {
  static constexpr int none = 0;          // of an Address that nothing uses
  static constexpr int fault = 1;         // the Faults, which the host can read at any time
  static constexpr int random_state = 2;  // one int64 on the device
  int input_count = 0;
  int output_count = 0;
  int scalar_count = 0;

  static int input(int index) { return 3 + index; }
  int output(int index) const { return input(input_count) + index; }
  int scalar(int index) const { return output(output_count) + index; }
  int count() const { return scalar(scalar_count); }
  /// Each of a plan's rooms has a slot too, after all those.
  int room(int index) const { return count() + index; }
};

/// Where kernels report an index out of range: one word, written whole, zero while all is well.
/// The axis length plus one is in the high half and the index in the low, both clamped to 32 bits.
using Fault = std::uint64_t;
/// One for each OutOfRange that is reported.
using Faults = std::array<Fault, static_cast<std::size_t>(OutOfRange::ignore)>;

/// A slot's word is added to the eight bytes at `position` in a kernel's arguments.
struct Patch {
  int position = 0;
  int slot = 0;
};

struct Launch {
  std::int64_t blocks = 1;  // one-dimensional, and a multiple of `cluster`
  int threads = 1;
  int cluster = 1;
  int shared_bytes = 0;  // dynamic
};

/// Four axes of 8- or 16-bit elements, the innermost first, to be copied in boxes of `box_rows`
/// rows of 128 bytes. The arguments hold the array's address at `position`, and a launch replaces
/// that with the 128 bytes of a tensor map.
struct TensorMap {
  static constexpr int bytes = 128;
  int position = 0;
  std::array<std::int64_t, 4> lengths{};
  std::array<std::int64_t, 3> strides{};  // of the outer axes, in bytes: multiples of 16
  int box_rows = 0;
  /// L2 also fetches each row's next 128 bytes. That only adds work if another box is doing so.
  bool reads_ahead = false;
  int element_bytes = 2;

  /// The pixels that a box visits along one axis of an image: from `lower`, by `stride`, up to
  /// `length - 1 + upper`.
  struct PixelAxis {
    int length = 1, lower = 0, upper = 0, stride = 1;
  };
  /// If there are any, the innermost first, it is an im2col map. Its rows are then the pixels of
  /// whole images, and it has no third or fourth axis.
  std::vector<PixelAxis> im2col = {};

  int box_width() const { return 128 / element_bytes; }
};

/// A kernel's extern "C" function, whose one parameter is called `arguments`.
struct Entry {
  std::string name;
  std::string statements;
  int max_threads = 0;
  int resident_blocks = 0;  // on an SM, which sets a thread's registers; zero leaves that open
  std::string parameter = "wf::Body";  // its type
};

struct KernelCall {
  std::string includes;    // only of device_headers()
  std::string definition;  // of its struct `Body`, which goes in the namespace `wf`
  std::string body;        // any other source before the entry
  Entry entry;
  Launch launch;
  std::vector<std::byte> arguments;  // its one parameter, a struct
  std::vector<Patch> patches;
  std::vector<TensorMap> tensor_maps;
  /// If not zero, so many threads could do its work in the launch of another kernel.
  std::int64_t riding_threads = 0;

  std::string source() const;
};

/// Bytes past a slot's address.
struct Address {
  int slot = 0;
  std::int64_t offset = 0;
  /// Given a call's word for each slot.
  std::byte* in(std::span<const std::uint64_t> slots) const {
    return reinterpret_cast<std::byte*>(slots[slot] + offset);
  }
  auto operator<=>(const Address&) const = default;
};

/// One of the two strides is 1, and the other is at least the length of that one's axis.
struct Matrix {
  Address address;
  int alignment = vector_bytes;  // in bytes, of every row or column in every batch
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  std::int64_t batch_stride = 0;  // zero broadcasts
};

/// c = a b, summed in float32 (float64 for float64) and in TF32 only if asked. `c` is row-major.
struct MatmulCall {
  DType dtype{};
  std::int64_t batch = 1, m = 0, n = 0, k = 0;
  Matrix a, b, c;
  Address scratch;
  std::int64_t scratch_bytes = 0;
  bool tf32 = false;
  std::optional<Address>
      bias;  // n aligned values of `dtype`, added to each row before it is rounded

  std::int64_t flops() const { return 2 * batch * m * n * k; }
  std::int64_t bytes() const {
    const auto count = [&](const Matrix& matrix) { return matrix.batch_stride == 0 ? 1 : batch; };
    return (count(a) * m * k + count(b) * k * n + batch * m * n) * itemsize(dtype);
  }
};

/// An opaque node's work, in a library. Its arrays are row-major and aligned, and none that it
/// writes lies on another.
struct OpaqueCall {
  struct Array {
    Spec spec;
    Address address;

    std::int64_t bytes() const { return element_count(spec.shape) * itemsize(spec.dtype); }
  };
  Kind kind;
  std::vector<Array> operands;
  std::vector<Array> results;
  Address scratch;
  std::int64_t scratch_bytes = 0;
  bool deterministic = false;
};

/// Lets the GPU skip a step's product.
struct Gate {
  Address address;         // of a float, which is then zero
  std::int64_t bytes = 0;  // that the step still moves
  bool usually_shut = false;
};

/// What a step asks of a GPU besides its bytes and FLOPs, for reports.
struct Demands {
  double instructions = 0;  // of arithmetic, roughly, over all threads
  bool float64 = false;     // some of that is in float64
  bool unaligned = false;   // the rows of a large array do not all start on a vector's boundary
  double tensor_cost = 1;   // of a FLOP on tensor cores, against one in 16 bits

  void add(const Demands& other) {
    instructions += other.instructions;
    float64 |= other.float64;
    unaligned |= other.unaligned;
  }
};

struct Step;
struct LoopCall {
  std::vector<Step> steps;
  std::int64_t times = 1;
  /// Of a bool. If set, the steps repeat for as long as that is true, and count as one run.
  std::optional<Address> condition;
};

struct Read {
  Address array;
  /// The slots of the step's writes that could lie exactly on it: each thread would then overwrite
  /// only what it alone has read.
  std::vector<int> in_place_of = {};
};

struct Step {
  /// "map", "reduce", "recurrence", "matmul", "depthwise", "attention" or "library".
  std::string family;
  std::vector<std::string> operations;  // what was fused
  std::string reason;                   // why the group ended
  std::int64_t bytes = 0;               // read and written in global memory
  std::int64_t flops = 0;
  Demands demands;
  std::int64_t tiles = 0;  // of a matmul, whose blocks stay on their SMs and share these out
  std::string precision;   // of a product
  std::optional<Gate> gate;
  int time_steps = 1;  // that a stencil takes in one pass
  /// The arguments and intermediates that it touches. Where a group takes several steps, the last
  /// lists them for all.
  std::vector<Read> reads;
  std::vector<Address> writes;
  /// A collective runs beside the steps that follow it. After a step that joins, all are complete.
  bool joins = false;
  /// Whether it may trade places with independent neighbours, and also share their launch.
  enum class Sharing : std::uint8_t { none, order, launch } sharing{};
  /// For reports: the arrays that its group reads and writes, and its operations' origins.
  std::vector<Spec> read_specs, written_specs;
  std::vector<OriginPtr> origins;
  NodePtr kernel;  // the Kernel that it runs, if its work depends on data
  std::variant<KernelCall, MatmulCall, OpaqueCall, LoopCall> call;

  /// Adds the costs and arrays of a step that shares its launch.
  void count_too(const Step& other);
  const kind::Collective* collective() const {
    const auto* opaque = std::get_if<OpaqueCall>(&call);
    return opaque != nullptr ? std::get_if<kind::Collective>(&opaque->kind) : nullptr;
  }
};

/// The part of the workspace that holds an intermediate, or a step's scratch.
struct Room {
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

struct Plan {
  Slots slots;
  std::vector<Step> steps;
  std::int64_t workspace_bytes = 0;
  std::vector<dist::Partner> partners;
  int time_steps = 1;  // of those that the signature allows
  std::vector<Room> rooms;
};

/// A step that is no loop, and how often it runs in a call.
struct Leaf {
  const Step& step;
  std::int64_t runs = 1;
};
std::vector<Leaf> leaves_of(std::span<const Step> steps);

}  // namespace warpfuse
