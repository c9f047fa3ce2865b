// What a kernel compiled for the host asks of the emulator. Both sides include this file, and it
// includes nothing, so that kernels compile quickly.
#pragma once

namespace warpfuse::emulator {

enum class Access : unsigned char { read, write, atomic };

enum class Element : unsigned char { float16, bfloat16, e4m3, e5m2, int8 };

struct Tile {
  unsigned long long descriptor;
  Element element;
  bool transposed = false;
};

/// One thread's part in a wgmma.
struct Product {
  void* sums;  // int for int8, and otherwise float
  int columns;
  Tile a, b;
  bool keep;
  const unsigned* pairs = nullptr;  // in place of `a`; read only when the product is waited for
};

/// One lane's part in an mma.sync of 16 columns.
struct LaneProduct {
  void* sums;
  Element a_element, b_element;
  const unsigned *a, *b;
};

class Machine {
 public:
  // Of the thread that is running.
  int thread_index = 0;
  int block_index = 0;
  int block_rank = 0;  // in its cluster
  int block_threads = 0;
  char* shared_memory = nullptr;

  /// Throws unless the running thread may make this access. The kernel then makes it itself.
  virtual void check(Access access, const void* address, int bytes, int alignment) = 0;
  /// Past the first `wanted`, the bytes become zeros.
  virtual void copy_async(void* to, const void* from, int bytes, int wanted) = 0;
  /// From shared to global memory. It is waited for as a copy is.
  virtual void add_async(float* to, const float* from, int bytes) = 0;
  virtual void commit_copies() = 0;
  virtual void wait_for_copy_groups(int pending) = 0;
  virtual unsigned shared_address(const void* pointer) = 0;
  virtual void send_word(void* to, unsigned word, void* barrier, int rank) = 0;

  virtual unsigned shuffle_xor(unsigned word, int distance) = 0;
  virtual unsigned vote(bool condition) = 0;
  virtual void sync_warp() = 0;
  /// bar.sync, or bar.arrive if it does not wait.
  virtual void sync_named(int name, int threads, bool waits) = 0;
  virtual void cluster_arrive() = 0;
  virtual void cluster_wait() = 0;

  virtual void initialize(void* barrier, int arrivals) = 0;
  virtual void publish_barriers() = 0;
  /// Arrives at the barrier in the same place in block `rank`, which is to expect more bytes.
  virtual void arrive(void* barrier, int rank, int bytes) = 0;
  virtual void wait_for_phase(void* barrier, int parity) = 0;

  /// Into the same place in each block whose bit is set in `ranks`. With `pixel_axes`, it is an
  /// im2col copy, whose offsets follow its corner.
  virtual void tma_load(void* to, const void* map, const int* corner, int pixel_axes, void* barrier,
                        int ranks) = 0;
  virtual void wgmma_fence() = 0;
  virtual void multiply(const Product& product) = 0;
  virtual void wgmma_commit() = 0;
  virtual void wgmma_wait(int pending) = 0;

  virtual void load_matrices(unsigned* words, const char* row, bool transposed) = 0;
  virtual void multiply_fragments(const LaneProduct& product) = 0;
  virtual void multiply_doubles(double* sums, double upper, double lower, double column) = 0;

  virtual void trap(const char* reason) = 0;

 protected:
  ~Machine() = default;
};

/// What WF_KERNEL exports under the kernel's name.
struct Entry {
  void (*run)(const void* arguments);
  Machine** machine;  // to be set before `run`
  int max_threads;
  int argument_bytes;
};

}  // namespace warpfuse::emulator
