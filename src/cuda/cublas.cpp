// Matrix products by cuBLASLt.
#include <cublasLt.h>

#include <algorithm>
#include <map>
#include <memory>

#include "cuda/libraries.hpp"
#include "support.hpp"

namespace warpfuse::cuda {
namespace {

// Larger products are launched in pieces: some of cuBLAS's kernels put the batch on a grid axis of
// 65,535 blocks, and its lengths are 32-bit.
constexpr std::int64_t max_batch = 1 << 15;
constexpr std::int64_t max_rows = 1 << 30;

struct Api {
  SharedLibrary library{"libcublasLt.so.13"};
  WARPFUSE_IMPORT(cublasLtCreate);
  WARPFUSE_IMPORT(cublasLtGetStatusString);
  WARPFUSE_IMPORT(cublasLtMatmul);
  WARPFUSE_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  WARPFUSE_IMPORT(cublasLtMatmulDescCreate);
  WARPFUSE_IMPORT(cublasLtMatmulDescDestroy);
  WARPFUSE_IMPORT(cublasLtMatmulDescSetAttribute);
  WARPFUSE_IMPORT(cublasLtMatmulPreferenceCreate);
  WARPFUSE_IMPORT(cublasLtMatmulPreferenceDestroy);
  WARPFUSE_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  WARPFUSE_IMPORT(cublasLtMatrixLayoutCreate);
  WARPFUSE_IMPORT(cublasLtMatrixLayoutDestroy);
  WARPFUSE_IMPORT(cublasLtMatrixLayoutSetAttribute);
};

const Api& api() {
  static const Api instance;
  return instance;
}

void check_cublas(cublasStatus_t status, const MatmulCall& call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const auto describe = [](const Matrix& matrix) {
    return fmt::format("strides [{}, {}, {}] and alignment {}", matrix.batch_stride,
                       matrix.row_stride, matrix.column_stride, matrix.alignment);
  };
  fail("matmul: cuBLASLt failed ({}) on {} {} products of [{}, {}] with {} by [{}, {}] with {}",
       api().cublasLtGetStatusString(status), call.batch, name(call.dtype), call.m, call.k,
       describe(call.a), call.k, call.n, describe(call.b));
}

cudaDataType data_type(DType dtype) {
  switch (dtype) {
    case float16: return CUDA_R_16F;
    case bfloat16: return CUDA_R_16BF;
    case float32: return CUDA_R_32F;
    case float64: return CUDA_R_64F;
    default: fail("matmul: cuBLASLt does not multiply {}", name(dtype));
  }
}

bool rows_are_dense(const Matrix& matrix, std::int64_t columns) {
  return matrix.column_stride == 1 && matrix.row_stride >= columns;
}

/// A product of one size, with its algorithm. cuBLAS is column-major, and a row-major matrix is its
/// own transpose there, so it is asked for c' = b' a'.
class LoadedMatmul {
 public:
  LoadedMatmul(cublasLtHandle_t handle, const MatmulCall& call)
      : handle_(handle),
        call_(call),
        a_(layout(call.a, call.m, call.k)),
        b_(layout(call.b, call.k, call.n)),
        c_(layout(call.c, call.m, call.n)) {
    operation_ = describe(vector_bytes);  // the heuristic reads only the bias's alignment
    choose_algorithm();
  }

  std::int64_t scratch_bytes() const { return call_.scratch_bytes; }

  void launch(const void* a, const void* b, void* c, const void* bias, void* scratch,
              Stream stream) const {
    static constexpr std::array<float, 2> floats = {0, 1};
    static constexpr std::array<double, 2> doubles = {0, 1};
    const auto number = [&](int value) {
      return call_.dtype == float64 ? static_cast<const void*>(&doubles[value]) : &floats[value];
    };
    // A description holds its bias's address, and other threads may be launching this product.
    const Operation operation =
        call_.bias ? describe(reinterpret_cast<std::uintptr_t>(bias)) : operation_;
    check_cublas(api().cublasLtMatmul(handle_, operation.get(), number(1), b, b_.get(), a, a_.get(),
                                      number(0), c, c_.get(), c, c_.get(), &algorithm_, scratch,
                                      call_.scratch_bytes, stream),
                 call_);
  }

 private:
  using Layout = std::shared_ptr<cublasLtMatrixLayoutOpaque_t>;
  using Operation = std::shared_ptr<cublasLtMatmulDescOpaque_t>;

  Operation describe(std::uintptr_t bias) const {
    // CUBLAS_COMPUTE_32F is true float32. TF32 has a compute type of its own.
    const bool wide = call_.dtype == float64;
    const cublasComputeType_t narrow =
        call_.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t created = nullptr;
    check_cublas(api().cublasLtMatmulDescCreate(&created, wide ? CUBLAS_COMPUTE_64F : narrow,
                                                wide ? CUDA_R_64F : CUDA_R_32F),
                 call_);
    Operation result(created, api().cublasLtMatmulDescDestroy);
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
      check_cublas(api().cublasLtMatmulDescSetAttribute(created, attribute, &value, sizeof(value)),
                   call_);
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, rows_are_dense(call_.b, call_.n) ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, rows_are_dense(call_.a, call_.k) ? CUBLAS_OP_N : CUBLAS_OP_T);
    if (call_.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    }
    return result;
  }

  Layout layout(const Matrix& matrix, std::int64_t rows, std::int64_t columns) const {
    const bool by_rows = rows_are_dense(matrix, columns);
    cublasLtMatrixLayout_t created = nullptr;
    check_cublas(api().cublasLtMatrixLayoutCreate(
                     &created, data_type(call_.dtype), by_rows ? columns : rows,
                     by_rows ? rows : columns, by_rows ? matrix.row_stride : matrix.column_stride),
                 call_);
    Layout result(created, api().cublasLtMatrixLayoutDestroy);
    const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
      check_cublas(
          api().cublasLtMatrixLayoutSetAttribute(created, attribute, &value, sizeof(value)), call_);
    };
    if (call_.batch > 1) {
      set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(call_.batch));
      set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
    }
    return result;
  }

  void choose_algorithm() {
    cublasLtMatmulPreference_t preference = nullptr;
    check_cublas(api().cublasLtMatmulPreferenceCreate(&preference), call_);
    const std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> cleanup(
        preference, api().cublasLtMatmulPreferenceDestroy);
    const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_cublas(
          api().cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(value)),
          call_);
    };
    // Unless told, it assumes no scratch, 256-byte alignment, and that split-K may sum in 16 bits.
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<std::uint64_t>(call_.scratch_bytes));
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, static_cast<std::uint32_t>(call_.b.alignment));
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, static_cast<std::uint32_t>(call_.a.alignment));
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, static_cast<std::uint32_t>(call_.c.alignment));
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, static_cast<std::uint32_t>(call_.c.alignment));
    if (itemsize(call_.dtype) == 2) {
      set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
          static_cast<std::uint32_t>(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    }

    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check_cublas(
        api().cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), b_.get(), a_.get(),
                                             c_.get(), c_.get(), preference, 1, &best, &found),
        call_);
    check_cublas(found > 0 ? best.state : CUBLAS_STATUS_NOT_SUPPORTED, call_);
    algorithm_ = best.algo;
    call_.scratch_bytes = static_cast<std::int64_t>(best.workspaceSize);
  }

  cublasLtHandle_t handle_;
  MatmulCall call_;
  Layout a_, b_, c_;
  Operation operation_;
  cublasLtMatmulAlgo_t algorithm_{};
};

struct Piece {
  std::shared_ptr<const LoadedMatmul> product;
  Address a, b, c;
};

std::vector<Piece> pieces_of(cublasLtHandle_t handle, const MatmulCall& call) {
  std::vector<Piece> pieces;
  std::map<std::pair<std::int64_t, std::int64_t>, std::shared_ptr<const LoadedMatmul>> products;
  for (std::int64_t batch = 0; batch < call.batch; batch += max_batch) {
    for (std::int64_t row = 0; row < call.m; row += max_rows) {
      MatmulCall part = call;
      part.batch = std::min(max_batch, call.batch - batch);
      part.m = std::min(max_rows, call.m - row);
      auto& product = products[{part.batch, part.m}];
      if (!product) product = std::make_shared<LoadedMatmul>(handle, part);
      const auto start = [&](const Matrix& matrix, std::int64_t first_row) {
        const std::int64_t elements = batch * matrix.batch_stride + first_row * matrix.row_stride;
        return Address{matrix.address.slot,
                       matrix.address.offset + elements * itemsize(call.dtype)};
      };
      pieces.push_back({product, start(call.a, row), start(call.b, 0), start(call.c, row)});
    }
  }
  return pieces;
}

}  // namespace

Device::LibraryCall Cublas::load(MatmulCall& call) {
  const ContextScope scope(context_);
  const OutsideCapture outside;
  {
    const std::scoped_lock lock(creating_);
    if (handle_ == nullptr) check_cublas(api().cublasLtCreate(&handle_), call);
  }
  std::vector<Piece> pieces = pieces_of(handle_, call);
  call.scratch_bytes = 0;
  for (const Piece& piece : pieces)
    call.scratch_bytes = std::max(call.scratch_bytes, piece.product->scratch_bytes());
  return [context = context_, pieces = std::move(pieces), scratch = call.scratch, bias = call.bias](
             std::span<const std::uint64_t> slots, Stream stream) {
    const ContextScope current(context);
    const OutsideCapture may_load;  // cuBLAS loads each kernel when it first launches it
    for (const Piece& piece : pieces) {
      piece.product->launch(piece.a.in(slots), piece.b.in(slots), piece.c.in(slots),
                            bias ? bias->in(slots) : nullptr, scratch.in(slots), stream);
    }
  };
}

}  // namespace warpfuse::cuda
