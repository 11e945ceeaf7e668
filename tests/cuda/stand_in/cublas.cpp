// The calls of cuBLAS that Muon makes. TF32 is as coarse as its format: operands keep 10 bits.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <cublas_v2.h>

#include "cuda/stand_in/runtime.hpp"

struct cublasContext {  // NOLINT(readability-identifier-naming): the type behind the handle
  int gpu = stand_in::current_gpu();
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

namespace stand_in {
namespace {

/// op(A), for a column-major A.
struct blas_operand {
  const float* data;
  cublasOperation_t operation;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t leading;

  [[nodiscard]] bool is_plain() const { return operation == CUBLAS_OP_N; }

  /// Whether the leading dimension holds a column, and one allocation on the GPU holds them all.
  [[nodiscard]] bool is_valid(runtime& cuda) const {
    const std::int64_t height = is_plain() ? rows : columns;
    const std::int64_t span = (((is_plain() ? columns : rows) - 1) * leading) + height;
    const runtime::place found = cuda.locate(data);
    return rows > 0 && columns > 0 && leading >= height && found.on_device() &&
           static_cast<std::size_t>(span) * sizeof(float) <= found.room;
  }

  /// Column by column, without gaps.
  [[nodiscard]] std::vector<float> read(cublasMath_t math) const {
    std::vector<float> values;
    for (std::int64_t j = 0; j < columns; ++j) {
      for (std::int64_t i = 0; i < rows; ++i) {
        const float value = data[is_plain() ? (j * leading) + i : (i * leading) + j];
        const std::uint32_t rounded = (std::bit_cast<std::uint32_t>(value) + 0x1000U) & ~0x1fffU;
        const bool rounds = math == CUBLAS_TF32_TENSOR_OP_MATH && !std::isnan(value);
        values.push_back(rounds ? std::bit_cast<float>(rounded) : value);
      }
    }
    return values;
  }
};

cublasStatus_t begin_cublas_call(const char* name, cublasHandle_t handle) {
  if (handle == nullptr) {
    return CUBLAS_STATUS_NOT_INITIALIZED;
  }
  return injected_failure(name) || handle->gpu != current_gpu() ? CUBLAS_STATUS_EXECUTION_FAILED
                                                                : CUBLAS_STATUS_SUCCESS;
}

}  // namespace
}  // namespace stand_in

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  if (stand_in::call("cublasCreate", [](stand_in::runtime& cuda) {
        return cuda.refuse_in_capture();
      }) != cudaSuccess) {
    return CUBLAS_STATUS_NOT_INITIALIZED;
  }
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  const cublasStatus_t status = stand_in::begin_cublas_call("cublasSetStream", handle);
  if (status == CUBLAS_STATUS_SUCCESS) {
    handle->stream = stream;
  }
  return status;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  const cublasStatus_t status = stand_in::begin_cublas_call("cublasSetMathMode", handle);
  if (status == CUBLAS_STATUS_SUCCESS) {
    handle->math = mode;
  }
  return status;
}

cublasStatus_t cublasSgemm_64(cublasHandle_t handle, cublasOperation_t transa,
                              cublasOperation_t transb, std::int64_t m, std::int64_t n,
                              std::int64_t k, const float* alpha, const float* a, std::int64_t lda,
                              const float* b, std::int64_t ldb, const float* beta, float* c,
                              std::int64_t ldc) {
  if (const cublasStatus_t status = stand_in::begin_cublas_call("cublasSgemm", handle);
      status != CUBLAS_STATUS_SUCCESS) {
    return status;
  }
  const stand_in::blas_operand left{a, transa, m, k, lda};
  const stand_in::blas_operand right{b, transb, k, n, ldb};
  const stand_in::blas_operand result{c, CUBLAS_OP_N, m, n, ldc};
  stand_in::runtime& cuda = stand_in::state();
  const std::scoped_lock lock(cuda.mutex);
  if (!left.is_valid(cuda) || !right.is_valid(cuda) || !result.is_valid(cuda) || c == a || c == b) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  // The scalars are on the host, and are read before the call returns.
  const auto work = [=, math = handle->math, of_product = *alpha, of_old = *beta] {
    const std::vector<float> columns = left.read(math);
    const std::vector<float> factors = right.read(math);
    for (std::int64_t j = 0; j < n; ++j) {
      float* out = c + (j * ldc);
      std::transform(out, out + m, out, [=](float old) { return of_old == 0 ? 0 : of_old * old; });
      for (std::int64_t l = 0; l < k; ++l) {
        const float factor = of_product * factors[static_cast<std::size_t>((j * k) + l)];
        std::transform(out, out + m, columns.begin() + (l * m), out,
                       [=](float sum, float value) { return sum + (factor * value); });
      }
    }
  };
  return cuda.enqueue(cuda.resolve(handle->stream), work) == cudaSuccess
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_EXECUTION_FAILED;
}

const char* cublasGetStatusName(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "CUBLAS_STATUS_INVALID_VALUE" : "a cuBLAS error";
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
