// A stand-in for the calls of cuBLAS that the library makes, for tests only. A product waits on its
// stream like a kernel. It refuses what cuBLAS refuses, and what would break the contract: a
// compute type that may use TF32, and a product without a workspace, for which cuBLAS allocates.
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>

// From driver.cc.
CUresult enqueue_library_work(CUstream stream, std::function<void()> work);

namespace {

enum Status {
  SUCCESS,
  NOT_INITIALIZED,
  INVALID_VALUE = 7,
  EXECUTION_FAILED = 13,
  NOT_SUPPORTED = 15
};
enum { R_32F, R_64F, COMPUTE_32F_PEDANTIC = 69, COMPUTE_64F, GEMM_DEFAULT = -1 };

struct Handle {
  CUcontext context;
  CUstream stream = nullptr;
  char* workspace = nullptr;
  size_t workspace_size = 0;
};

struct Matrix {
  void* data;
  int transposed;
  int64_t step, batch_step;

  template <class T>
  T& at(int batch, int64_t row, int64_t column) const {
    const int64_t within = transposed ? column + row * step : row + column * step;
    return static_cast<T*>(data)[batch * batch_step + within];
  }
};

// As in BLAS, `c` is not read if `beta` is 0.
template <class T>
std::function<void()> product(Matrix a, Matrix b, Matrix c, int m, int n, int k, int batches,
                              const void* alpha_at, const void* beta_at) {
  const T alpha = *static_cast<const T*>(alpha_at), beta = *static_cast<const T*>(beta_at);
  return [=] {
    for (int batch = 0; batch < batches; ++batch) {
      for (int column = 0; column < n; ++column) {
        for (int row = 0; row < m; ++row) {
          T sum = 0, &to = c.at<T>(batch, row, column);
          for (int i = 0; i < k; ++i) sum += a.at<T>(batch, row, i) * b.at<T>(batch, i, column);
          to = beta == 0 ? alpha * sum : alpha * sum + beta * to;
        }
      }
    }
  };
}

std::atomic<void (*)()> hook;

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))
#define REQUIRE(condition, status) \
  if (!(condition)) return status

// The next product calls this before it is queued, so a test can act in the middle of a call.
EXPORT void stand_in_before_next_product(void (*function)()) { hook = function; }

EXPORT const char* cublasGetStatusName(Status status) {
#define NAME(code) \
  if (status == code) return "CUBLAS_STATUS_" #code
  NAME(NOT_INITIALIZED);
  NAME(INVALID_VALUE);
  NAME(EXECUTION_FAILED);
  NAME(NOT_SUPPORTED);
  return "<unknown>";
}

// It allocates, so it needs a context and cannot be captured.
EXPORT Status cublasCreate_v2(Handle** handle) {
  CUcontext context;
  CUdeviceptr memory;
  REQUIRE(cuMemAlloc(&memory, 1) == CUDA_SUCCESS, NOT_INITIALIZED);
  cuCtxGetCurrent(&context);
  *handle = new Handle{context};
  return SUCCESS;
}

EXPORT Status cublasSetStream_v2(Handle* handle, CUstream stream) {
  REQUIRE(handle, NOT_INITIALIZED);
  *handle = {handle->context, stream};
  return SUCCESS;
}

EXPORT Status cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t size) {
  REQUIRE(handle, NOT_INITIALIZED);
  REQUIRE(reinterpret_cast<uintptr_t>(workspace) % 256 == 0, INVALID_VALUE);
  handle->workspace = static_cast<char*>(workspace), handle->workspace_size = size;
  return SUCCESS;
}

EXPORT Status cublasGemmStridedBatchedEx(Handle* handle, int a_op, int b_op, int m, int n, int k,
                                         const void* alpha, void* a, int a_type, int lda,
                                         long long a_step, void* b, int b_type, int ldb,
                                         long long b_step, const void* beta, void* c, int c_type,
                                         int ldc, long long c_step, int batches, int compute,
                                         int algorithm) {
  REQUIRE(handle, NOT_INITIALIZED);
  if (const auto function = hook.exchange(nullptr)) function();
  REQUIRE(0 <= std::min({a_op, b_op, m, n, k, batches}) && a_op <= 2 && b_op <= 2, INVALID_VALUE);
  REQUIRE(lda >= std::max(1, a_op ? k : m) && ldb >= std::max(1, b_op ? n : k), INVALID_VALUE);
  REQUIRE(ldc >= std::max(1, m) && alpha && beta, INVALID_VALUE);
  REQUIRE(a_type == c_type && b_type == c_type && algorithm == GEMM_DEFAULT, NOT_SUPPORTED);
  const bool single = c_type == R_32F && compute == COMPUTE_32F_PEDANTIC;
  REQUIRE(single || (c_type == R_64F && compute == COMPUTE_64F), NOT_SUPPORTED);
  constexpr size_t LEAST_WORKSPACE = 16 << 10;
  REQUIRE(handle->workspace_size >= LEAST_WORKSPACE, NOT_SUPPORTED);
  CUcontext context;
  REQUIRE(cuCtxGetCurrent(&context) == CUDA_SUCCESS && context == handle->context,
          EXECUTION_FAILED);

  const auto multiply =
      (single ? product<float> : product<double>)({a, a_op, lda, a_step}, {b, b_op, ldb, b_step},
                                                  {c, 0, ldc, c_step}, m, n, k, batches, alpha,
                                                  beta);
  char *first = handle->workspace, *last = first + handle->workspace_size - LEAST_WORKSPACE;
  const auto work = [=] {
    // Spoils both ends of the workspace, in case anything else is kept there.
    for (char* end : {first, last}) std::memset(end, 0xff, LEAST_WORKSPACE);
    multiply();
  };
  return enqueue_library_work(handle->stream, work) == CUDA_SUCCESS ? SUCCESS : EXECUTION_FAILED;
}
