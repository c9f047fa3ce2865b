#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "warpfuse/tensor.hpp"

namespace warpfuse {

/// The most that a GPU does in a second.
struct Ceilings {
  double bytes = 0;          // read and written by a copy
  double tensor_flops = 0;   // in a 16-bit matrix product
  double float32_flops = 0;  // in a product, with no TF32
  double float64_flops = 0;
  std::string origin;  // "measured", "recorded", "published" or "estimated"
};

/// Where the user's Python asked for an operation.
struct Origin {
  std::string module;  // its path in a PyTorch model, such as "layers.0.mlp"; or empty
  std::string file;    // empty if PyTorch kept no stack
  int line = 0;
  bool operator==(const Origin&) const = default;
};

/// One launch of a plan.
struct StepReport {
  /// "map", "reduce", "recurrence", "matmul", "depthwise", "attention" or "library".
  std::string family;
  std::vector<std::string> operations;  // what was fused
  std::string reason;                   // why the group ended
  std::int64_t bytes = 0;               // read and written in global memory
  std::int64_t flops = 0;               // attention counts only the scores that its mask shows
  std::string precision;  // of a product, such as "native float32" or "53 bits, from int8 residues"
  /// An emulation's guard left its product out. `explain` expects that of the native one.
  bool skipped = false;
  std::int64_t runs = 1;  // in a call: more inside `iterate`. The other figures are of one run
  int time_steps = 1;     // of `iterate`, that one run takes

  /// The arrays in memory that its fused operations start from and end in, in their traced types.
  std::vector<Spec> reads, writes;
  std::vector<Origin> origins;  // of those operations, each once

  double seconds = 0;  // measured by `profile`, predicted by `explain`
  /// The ceiling that it meets first: "memory", "tensor", "float32", "float64" or "link".
  std::string bound;
  /// Of that ceiling. None if `bytes` or `flops` overstate the work; a hint then says why.
  std::optional<double> share;
  std::vector<std::string> hints;  // what keeps it from the ceiling

  // Of a collective: what each rank sends, and how long that takes at a link's published rate.
  std::int64_t sent_bytes = 0;
  std::optional<double> nvlink_seconds;  // none if the GPU has no NVLink
  double infiniband_seconds = 0;

  // The rest is zero or empty for a library step.
  std::string kernel;  // its name in a profiler
  std::int64_t blocks = 0;
  int threads = 0;
  int cluster = 0;
  int registers = 0;     // for each thread
  int spill_bytes = 0;   // stored by each thread
  int shared_bytes = 0;  // static and dynamic, for each block
  std::string source;
  double occupancy = 0;    // the share of the GPU's threads that it holds at once
  std::int64_t waves = 0;  // of blocks; in matmul and attention, of tiles
  double idle = 0;         // the share of the last wave's places that stay empty
};

/// An array that a forward pass keeps for its backward pass.
struct KeptValue {
  std::string name;  // "input 0", "output 1", or the operation that makes it
  Spec spec;
  std::int64_t extra_bytes = 0;  // none for an input or output
};

/// What a call did on one GPU, or would do.
struct Report {
  std::string target;
  std::string architecture;
  std::vector<StepReport> steps;
  std::int64_t workspace_bytes = 0;

  // Only for a call whose backward pass runs later.
  std::vector<KeptValue> kept;
  std::shared_ptr<const Report> backward;

  Ceilings ceilings;
  bool measured = false;        // by `profile`; otherwise the times are predicted
  bool made_up_inputs = false;  // `profile` filled in for specs

  /// Over all the steps, without the backward pass.
  double seconds() const;
  /// The time that the steps would take at their ceilings, over `seconds`. None if a step has none.
  std::optional<double> share() const;
  /// The roofline, with a point for each step of both passes.
  std::string svg() const;
};

/// One roofline with a named point for each report, which must all be of one GPU.
std::string roofline_svg(const std::vector<std::pair<std::string, Report>>& reports);

/// A table with a row for each step.
std::string to_string(const Report& report);
std::ostream& operator<<(std::ostream& stream, const Report& report);

}  // namespace warpfuse
