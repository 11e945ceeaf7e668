#pragma once

// A cuBLAS handle, and its one product on row-major matrices.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <shardstep/core/error.hpp>
#include <shardstep/muon/detail/matrix_view.hpp>
#include <shardstep/rules/muon.hpp>

namespace shardstep::detail {

inline void check_cublas(cublasStatus_t status, std::string_view call) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED || status == CUBLAS_STATUS_NOT_INITIALIZED) {
    fail<resource_error>(call, " gave ", cublasGetStatusName(status),
                         "; muon needs a usable GPU, with some free memory for cuBLAS itself");
  }
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail<device_error>(call, " gave ", cublasGetStatusName(status));
  }
}

/// It belongs to the GPU that is current when it is made.
class cublas {
 public:
  cublas() {
    cublasHandle_t handle = nullptr;
    check_cublas(cublasCreate(&handle), "cublasCreate");
    handle_.reset(handle);
  }

  void prepare(cudaStream_t stream, matrix_products products) {
    check_cublas(cublasSetStream(handle_.get(), stream), "cublasSetStream");
    check_cublas(cublasSetMathMode(handle_.get(), products == matrix_products::fastest
                                                      ? CUBLAS_TF32_TENSOR_OP_MATH
                                                      : CUBLAS_DEFAULT_MATH),
                 "cublasSetMathMode");
  }

  /// Queues c = a b. cuBLAS is column-major, so to it this is c' = b' a'.
  void multiply(matrix_view<float> c, matrix_view<float> a, matrix_view<float> b) {
    if (c.is_transposed) {
      c = c.transposed();
      a = std::exchange(b, a.transposed()).transposed();
    }
    const auto operation = [](matrix_view<float> m) {
      return m.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    };
    const auto count = [](std::size_t n) { return static_cast<std::int64_t>(n); };
    const float one = 1;
    const float zero = 0;
    check_cublas(cublasSgemm_64(handle_.get(), operation(b), operation(a), count(c.columns),
                                count(c.rows), count(a.columns), &one, b.data, count(b.stride),
                                a.data, count(a.stride), &zero, c.data, count(c.stride)),
                 "cublasSgemm");
  }

 private:
  struct destroy {
    void operator()(cublasHandle_t handle) const { static_cast<void>(cublasDestroy(handle)); }
  };

  std::unique_ptr<std::remove_pointer_t<cublasHandle_t>, destroy> handle_;
};

}  // namespace shardstep::detail
