// What a step asks of a GPU besides its bytes and FLOPs, for reports.
#pragma once

namespace warpfuse {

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

}  // namespace warpfuse
