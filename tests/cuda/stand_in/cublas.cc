// A stand-in for the calls of cuBLAS that the library makes, for tests only. A product waits on its
// stream like a kernel. It refuses what cuBLAS refuses, and what would break the contract: a
// compute type that leaves TF32 to the environment, sums in halves, and a product without a
// workspace, for which cuBLAS allocates. Asked for TF32, it rounds the factors as tensor cores do.
//
//   STAND_IN_REFUSE_TF32=1   a product that asks for TF32 fails
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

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
enum { R_32F, R_64F, R_16F, R_16BF = 14 };
enum { COMPUTE_32F = 68, COMPUTE_32F_PEDANTIC, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 77 };
enum { GEMM_DEFAULT = -1, POINTER_MODE_DEVICE = 1, DISALLOW_REDUCED_PRECISION_REDUCTION = 16 };

struct Handle {
  CUcontext context;
  CUstream stream = nullptr;
  char* workspace = nullptr;
  size_t workspace_size = 0;
  int math_mode = 0;
  int pointer_mode = 0;
};

// Rounds to nearest, ties to even, so that the lowest `dropped` bits are zeros.
float shorten(float value, int dropped) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  bits = value != value ? 0x7fc00000 : bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
  bits = bits >> dropped << dropped;
  std::memcpy(&value, &bits, sizeof bits);
  return value;
}

struct Matrix {
  void* data;
  int type;
  int transposed;
  int64_t step, batch_step;

  template <class T>
  T& at(int batch, int64_t row, int64_t column) const {
    const int64_t within = transposed ? column + row * step : row + column * step;
    return static_cast<T*>(data)[batch * batch_step + within];
  }

  double get(int batch, int64_t row, int64_t column) const {
    if (type == R_64F) return at<double>(batch, row, column);
    if (type == R_16F) return at<_Float16>(batch, row, column);
    if (type == R_32F) return at<float>(batch, row, column);
    const uint32_t bits = uint32_t(at<uint16_t>(batch, row, column)) << 16;
    float value;
    std::memcpy(&value, &bits, sizeof bits);
    return value;
  }

  template <class Real>
  void set(int batch, int64_t row, int64_t column, Real value) const {
    if (type == R_16F) {
      at<_Float16>(batch, row, column) = _Float16(value);
    } else if (type == R_16BF) {
      const float rounded = shorten(value, 16);
      uint32_t bits;
      std::memcpy(&bits, &rounded, sizeof bits);
      at<uint16_t>(batch, row, column) = uint16_t(bits >> 16);
    } else {
      at<Real>(batch, row, column) = value;
    }
  }
};

// alpha or beta: read at the call if it is on the host, and when the product runs if on the device.
template <class Real>
std::function<Real()> scalar(const void* at, bool on_device) {
  if (on_device) return [at] { return *static_cast<const Real*>(at); };
  return [value = *static_cast<const Real*>(at)] { return value; };
}

struct Product {
  Matrix a, b, c;
  int m, n, k, batches;
  bool tf32;

  // As in BLAS, `c` is not read if `beta` is 0.
  template <class Real>
  void run(Real alpha, Real beta) const {
    const auto factor = [&](double value) { return tf32 ? shorten(value, 13) : Real(value); };
    std::vector<Real> left(size_t(m) * k), right(k);
    for (int batch = 0; batch < batches; ++batch) {
      for (size_t i = 0; i < left.size(); ++i) left[i] = factor(a.get(batch, i / k, i % k));
      for (int column = 0; column < n; ++column) {
        for (int i = 0; i < k; ++i) right[i] = factor(b.get(batch, i, column));
        for (int row = 0; row < m; ++row) {
          Real sum = 0;
          for (int i = 0; i < k; ++i) sum += left[size_t(row) * k + i] * right[i];
          const Real before = beta == 0 ? 0 : beta * Real(c.get(batch, row, column));
          c.set(batch, row, column, alpha * sum + before);
        }
      }
    }
  }

  template <class Real>
  std::function<void()> work(const void* alpha_at, const void* beta_at, bool on_device) const {
    return [*this, alpha = scalar<Real>(alpha_at, on_device),
            beta = scalar<Real>(beta_at, on_device)] { run(alpha(), beta()); };
  }
};

bool keeps_the_contract(int factors, int result, int compute, int math_mode) {
  if (factors == R_64F) return result == R_64F && compute == COMPUTE_64F;
  if (factors == R_32F)
    return result == R_32F && (compute == COMPUTE_32F_PEDANTIC || compute == COMPUTE_32F_FAST_TF32);
  // By default, cuBLAS may add the parts of a split sum in the type of the result.
  const bool wide_sums =
      result == R_32F || (result == factors && math_mode == DISALLOW_REDUCED_PRECISION_REDUCTION);
  return (factors == R_16F || factors == R_16BF) && compute == COMPUTE_32F && wide_sums;
}

bool is_on_device(const void* at) {
  int ordinal;
  return cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                               reinterpret_cast<CUdeviceptr>(at)) == CUDA_SUCCESS;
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
  handle->stream = stream, handle->workspace = nullptr, handle->workspace_size = 0;
  return SUCCESS;
}

EXPORT Status cublasSetMathMode(Handle* handle, int mode) {
  REQUIRE(handle, NOT_INITIALIZED);
  handle->math_mode = mode;
  return SUCCESS;
}

EXPORT Status cublasSetPointerMode_v2(Handle* handle, int mode) {
  REQUIRE(handle, NOT_INITIALIZED);
  REQUIRE(mode == 0 || mode == POINTER_MODE_DEVICE, INVALID_VALUE);
  handle->pointer_mode = mode;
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
  REQUIRE(a_type == b_type && algorithm == GEMM_DEFAULT, NOT_SUPPORTED);
  REQUIRE(keeps_the_contract(a_type, c_type, compute, handle->math_mode), NOT_SUPPORTED);
  REQUIRE(compute != COMPUTE_32F_FAST_TF32 || !std::getenv("STAND_IN_REFUSE_TF32"), NOT_SUPPORTED);
  const bool on_device = handle->pointer_mode == POINTER_MODE_DEVICE;
  REQUIRE(on_device || !(is_on_device(alpha) || is_on_device(beta)), EXECUTION_FAILED);
  constexpr size_t LEAST_WORKSPACE = 16 << 10;
  REQUIRE(handle->workspace_size >= LEAST_WORKSPACE, NOT_SUPPORTED);
  CUcontext context;
  REQUIRE(cuCtxGetCurrent(&context) == CUDA_SUCCESS && context == handle->context,
          EXECUTION_FAILED);

  const Product product{{a, a_type, a_op, lda, a_step},
                        {b, b_type, b_op, ldb, b_step},
                        {c, c_type, 0, ldc, c_step},
                        m,
                        n,
                        k,
                        batches,
                        compute == COMPUTE_32F_FAST_TF32};
  const auto multiply = compute == COMPUTE_64F ? product.work<double>(alpha, beta, on_device)
                                               : product.work<float>(alpha, beta, on_device);
  char *first = handle->workspace, *last = first + handle->workspace_size - LEAST_WORKSPACE;
  const auto work = [=] {
    // Spoils both ends of the workspace, in case anything else is kept there.
    for (char* end : {first, last}) std::memset(end, 0xff, LEAST_WORKSPACE);
    multiply();
  };
  return enqueue_library_work(handle->stream, work) == CUDA_SUCCESS ? SUCCESS : EXECUTION_FAILED;
}
