#pragma once

// One matrix product on one thread, by oneDNN. This header is empty unless SHARDSTEP_HAS_ONEDNN is
// defined, as shardstep::muon does where it finds oneDNN.
//
// It uses oneDNN's C interface, because the C++ header crashes nvcc 13.0 in C++20.

#if defined(SHARDSTEP_HAS_ONEDNN)

#include <array>
#include <concepts>
#include <cstddef>
#include <map>
#include <memory>

#include <omp.h>
#include <oneapi/dnnl/dnnl.h>
#include <oneapi/dnnl/dnnl_debug.h>

#include <shardstep/core/error.hpp>
#include <shardstep/core/half.hpp>
#include <shardstep/muon/detail/matrix_view.hpp>

static_assert(DNNL_CPU_RUNTIME == DNNL_RUNTIME_OMP,
              "shardstep: oneDNN must be built for OpenMP; or turn off SHARDSTEP_USE_ONEDNN");

namespace shardstep::detail {

inline void check_onednn(dnnl_status_t status) {
  if (status != dnnl_success) {
    fail<resource_error>("oneDNN reports ", dnnl_status2str(status),
                         " for muon; set products to fp32 to use Eigen");
  }
}

template <class T>
using onednn_object = std::unique_ptr<T, dnnl_status_t (*)(T*)>;

/// Calls one of oneDNN's functions that create an object, which they return through a first
/// argument.
template <class T, class... Parameters, class... Arguments>
onednn_object<T> create_onednn(dnnl_status_t (*create)(T**, Parameters...),
                               dnnl_status_t (*destroy)(T*), Arguments... arguments) {
  T* object = nullptr;
  check_onednn(create(&object, arguments...));
  return {object, destroy};
}

class onednn_products {
 public:
  /// Whether the processor multiplies in bf16. oneDNN would otherwise emulate that, slowly.
  static bool has_bf16() {
    constexpr auto wanted = static_cast<unsigned>(dnnl_cpu_isa_avx512_core_bf16);
    return (static_cast<unsigned>(dnnl_get_effective_cpu_isa()) & wanted) == wanted;
  }

  /// c = a b, summed in fp32. Each shape is planned once.
  template <class T>
  void multiply(matrix_view<float> c, matrix_view<T> a, matrix_view<T> b) {
    const one_thread alone;
    const shape key{sizeof(T), c.rows,   c.columns,       a.columns,
                    a.stride,  b.stride, a.is_transposed, b.is_transposed};
    auto found = plans_.find(key);
    if (found == plans_.end()) {
      found = plans_.emplace(key, plan_for(c, a, b)).first;
    }
    const plan& matmul = found->second;
    check_onednn(dnnl_memory_set_data_handle(matmul.a.get(), a.data));
    check_onednn(dnnl_memory_set_data_handle(matmul.b.get(), b.data));
    check_onednn(dnnl_memory_set_data_handle(matmul.c.get(), c.data));
    const std::array<dnnl_exec_arg_t, 4> arguments{{{DNNL_ARG_SRC, matmul.a.get()},
                                                    {DNNL_ARG_WEIGHTS, matmul.b.get()},
                                                    {DNNL_ARG_DST, matmul.c.get()},
                                                    {DNNL_ARG_SCRATCHPAD, scratchpad_.get()}}};
    check_onednn(dnnl_primitive_execute(matmul.primitive.get(), stream_.get(),
                                        static_cast<int>(arguments.size()), arguments.data()));
    check_onednn(dnnl_stream_wait(stream_.get()));
  }

 private:
  using shape = std::array<std::size_t, 8>;

  /// The code for one shape, and its operands, which are pointed at each call's matrices.
  struct plan {
    onednn_object<dnnl_primitive> primitive;
    onednn_object<dnnl_memory> c, a, b;
  };

  /// oneDNN plans for as many threads as OpenMP offers the caller. That count belongs to the
  /// calling thread alone, and is put back.
  class one_thread {
   public:
    one_thread() { omp_set_num_threads(1); }
    one_thread(const one_thread&) = delete;
    one_thread& operator=(const one_thread&) = delete;
    ~one_thread() { omp_set_num_threads(callers_); }

   private:
    int callers_ = omp_get_max_threads();
  };

  template <class T>
  static auto describe(matrix_view<T> matrix) {
    const auto stride = static_cast<dnnl_dim_t>(matrix.stride);
    const std::array sizes{static_cast<dnnl_dim_t>(matrix.rows),
                           static_cast<dnnl_dim_t>(matrix.columns)};
    const std::array strides{matrix.is_transposed ? 1 : stride, matrix.is_transposed ? stride : 1};
    const dnnl_data_type_t type = std::same_as<T, bf16> ? dnnl_bf16 : dnnl_f32;
#if DNNL_VERSION_MAJOR >= 3
    return create_onednn(dnnl_memory_desc_create_with_strides, dnnl_memory_desc_destroy, 2,
                         sizes.data(), type, strides.data());
#else
    auto description = std::make_unique<dnnl_memory_desc_t>();
    check_onednn(
        dnnl_memory_desc_init_by_strides(description.get(), 2, sizes.data(), type, strides.data()));
    return description;
#endif
  }

  /// oneDNN's own scratchpad would tie a plan to the thread that made it, so this class keeps one.
  template <class T>
  plan plan_for(matrix_view<float> c, matrix_view<T> a, matrix_view<T> b) {
    const auto attributes = create_onednn(dnnl_primitive_attr_create, dnnl_primitive_attr_destroy);
    check_onednn(
        dnnl_primitive_attr_set_scratchpad_mode(attributes.get(), dnnl_scratchpad_mode_user));
    const std::array operands{describe(c), describe(a), describe(b)};
    const auto& [of_c, of_a, of_b] = operands;
#if DNNL_VERSION_MAJOR >= 3
    const auto choice =
        create_onednn(dnnl_matmul_primitive_desc_create, dnnl_primitive_desc_destroy, engine_.get(),
                      of_a.get(), of_b.get(), nullptr, of_c.get(), attributes.get());
#else
    dnnl_matmul_desc_t product{};
    check_onednn(dnnl_matmul_desc_init(&product, of_a.get(), of_b.get(), nullptr, of_c.get()));
    const auto choice = create_onednn(dnnl_primitive_desc_create, dnnl_primitive_desc_destroy,
                                      &product, attributes.get(), engine_.get(), nullptr);
#endif
    const auto memory = [&](const auto* description, void* data) {
      return create_onednn(dnnl_memory_create, dnnl_memory_destroy, description, engine_.get(),
                           data);
    };
    const auto* scratch = dnnl_primitive_desc_query_md(choice.get(), dnnl_query_scratchpad_md, 0);
    if (const std::size_t bytes = dnnl_memory_desc_get_size(scratch);
        !scratchpad_ || bytes > scratchpad_bytes_) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): oneDNN's macro is such a cast.
      scratchpad_ = memory(scratch, DNNL_MEMORY_ALLOCATE);
      scratchpad_bytes_ = bytes;
    }
    return {create_onednn(dnnl_primitive_create, dnnl_primitive_destroy, choice.get()),
            memory(of_c.get(), c.data), memory(of_a.get(), a.data), memory(of_b.get(), b.data)};
  }

  onednn_object<dnnl_engine> engine_ =
      create_onednn(dnnl_engine_create, dnnl_engine_destroy, dnnl_cpu, std::size_t{0});
  onednn_object<dnnl_stream> stream_ = create_onednn(dnnl_stream_create, dnnl_stream_destroy,
                                                     engine_.get(), dnnl_stream_default_flags);
  onednn_object<dnnl_memory> scratchpad_{nullptr, dnnl_memory_destroy};
  std::size_t scratchpad_bytes_ = 0;
  std::map<shape, plan> plans_;
};

}  // namespace shardstep::detail

#endif
