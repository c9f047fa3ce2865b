// The source of one kernel: a struct `Body`, which holds the kernel's arguments and whose member
// functions are what a skeleton calls.
#pragma once

#include <map>
#include <string>

#include "lower/arguments.hpp"
#include "lower/packing.hpp"

namespace warpfuse {

class Code;

/// The accesses that pass through shared memory. Each has a slot: the bytes that a pack of each
/// earlier one takes.
struct Staging {
  std::map<ValueId, int> slots;
  std::map<ValueId, int> kept_in;  // for those that are arithmetic, the pass that computes them
  int bytes = 0;

  void add(ValueId id, int pack_bytes) {
    slots[id] = bytes;
    bytes += pack_bytes;
  }
};

/// In a loop, an access of one element that shares a vector with others: with those of its block,
/// or with itself in the batch's other steps. All is in elements.
struct Run {
  ValueId first = no_value;  // of the accesses that share it
  int size = 0;
  int offset = 0;
  int step = 0;  // from one step to the next, or zero if that leaves the vector
};

/// The type in which a float value is staged: its own if it has just been rounded to 16 bits.
DType kept_type(const Body& body, ValueId id);

class Source {
 public:
  /// `steps` is how many of the skeleton's units lie along each axis.
  Source(const Body& body, const Packing& packing, const Shape& steps, Staging staging = {});

  const Body& body;
  const Packing packing;
  const Staging staging;
  KernelArguments arguments;
  /// Values that the skeleton carries from function to function, in `row`.
  std::vector<ValueId> carried;
  /// For an access, another with the same strides, whose arguments it takes. The compiler then
  /// finds their offset once.
  std::map<ValueId, ValueId> strides_of;
  std::map<ValueId, Run> runs;  // see recurrence/steps.cuh
  /// The axes along which a point may lie past an edge. Packs can share a load that follows none.
  AxisSet masked_axes = ~AxisSet{0};
  int resident_blocks = 0;  // on an SM, which sets a thread's registers; zero leaves that open

  void constant(std::string_view name, int value);
  void flag(std::string_view name, bool value);
  void alias(std::string_view name, std::string_view type);
  void declare_constants(std::string_view text) { constants_ += text; }
  void declare(std::string_view text) { members_ += text; }
  /// Makes another body's struct, of this `type`, a member of this one.
  void nest(std::string_view type, std::string name, Source& inner);
  void function(std::string_view signature, Code& code, bool inlined = true);

  /// A function of a point, and of more parameters as given, that returns a value in each element.
  void result(std::string_view name, ValueId id, DType dtype, std::string_view parameters = "",
              bool from_staging = false, bool inlined = true);

  /// Sets `carried`, and prints the `Row` that holds them, and `enter`, which makes one.
  void print_row(std::vector<ValueId> values);

  /// One pass over the points: `load` starts every load that the pass needs and returns them in a
  /// `Loaded<pass>`, and `apply` does the arithmetic. Each takes more parameters as given.
  /// The body's `results` go to a parameter of that name, side by side for each element.
  void print_pass(int pass, std::string_view load_parameters, std::string_view apply_parameters);

  /// How a value is held in a variable: one for all elements, packed, or unpacked.
  std::string variable_type(ValueId id) const;
  std::string element_type(ValueId id) const;
  std::string state_type(ValueId reduced) const;

  /// `run` is the skeleton's function, from "`name`.cuh". The caller fills in the launch. The
  /// kernel's name is a pure function of its source, such as "warpfuse_reduce_max_exp_sum_3fa9".
  KernelCall finish(std::string_view name, std::string_view run, int max_threads);

 private:
  void alias_points();

  std::string constants_;
  std::string members_;
};

/// What `Source::finish` gives, for a kernel that has no user's math in it.
KernelCall kernel_call(std::string_view name, std::string_view run, int max_threads,
                       int resident_blocks, std::string_view constants,
                       const KernelArguments& arguments, std::string_view members = "",
                       std::string_view words = "");

}  // namespace warpfuse
