#pragma once

// One matrix product on one thread, by oneDNN. This header is empty unless SHARDSTEP_HAS_ONEDNN is
// defined, as shardstep::muon does where it finds oneDNN.

#if defined(SHARDSTEP_HAS_ONEDNN)

#include <array>
#include <concepts>
#include <cstddef>
#include <map>

#include <omp.h>
#include <oneapi/dnnl/dnnl.hpp>

#include <shardstep/core/error.hpp>
#include <shardstep/core/half.hpp>
#include <shardstep/muon/detail/matrix_view.hpp>

static_assert(DNNL_CPU_RUNTIME == DNNL_RUNTIME_OMP,
              "shardstep: oneDNN must be built for OpenMP; or turn off SHARDSTEP_USE_ONEDNN");

namespace shardstep::detail {

class onednn_products {
 public:
  /// Whether the processor multiplies in bf16. oneDNN would otherwise emulate that, slowly.
  static bool has_bf16() {
    constexpr auto wanted = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
    return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
  }

  /// c = a b, summed in fp32. Each shape is planned once.
  template <class T>
  void multiply(matrix_view<float> c, matrix_view<T> a, matrix_view<T> b) try {
    const one_thread alone;
    const shape key{sizeof(T), c.rows,   c.columns,       a.columns,
                    a.stride,  b.stride, a.is_transposed, b.is_transposed};
    auto found = plans_.find(key);
    if (found == plans_.end()) {
      found = plans_.emplace(key, plan_for(describe(c), describe(a), describe(b))).first;
    }
    found->second.execute(stream_, {{DNNL_ARG_SRC, {describe(a), engine_, a.data}},
                                    {DNNL_ARG_WEIGHTS, {describe(b), engine_, b.data}},
                                    {DNNL_ARG_DST, {describe(c), engine_, c.data}},
                                    {DNNL_ARG_SCRATCHPAD, scratchpad_}});
    stream_.wait();
  } catch (const dnnl::error& failure) {
    fail<resource_error>("oneDNN ", failure.what(), " for muon; set products to fp32 to use Eigen");
  }

 private:
  using shape = std::array<std::size_t, 8>;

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
  static dnnl::memory::desc describe(matrix_view<T> matrix) {
    using dnnl::memory;
    const auto stride = static_cast<memory::dim>(matrix.stride);
    return {{static_cast<memory::dim>(matrix.rows), static_cast<memory::dim>(matrix.columns)},
            std::same_as<T, bf16> ? memory::data_type::bf16 : memory::data_type::f32,
            matrix.is_transposed ? memory::dims{1, stride} : memory::dims{stride, 1}};
  }

  /// oneDNN's own scratchpad would tie a plan to the thread that made it, so this class keeps one.
  dnnl::matmul plan_for(const dnnl::memory::desc& c, const dnnl::memory::desc& a,
                        const dnnl::memory::desc& b) {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
#if DNNL_VERSION_MAJOR >= 3
    const dnnl::matmul::primitive_desc choice(engine_, a, b, c, attributes);
#else
    const dnnl::matmul::primitive_desc choice({a, b, c}, attributes, engine_);
#endif
    if (!scratchpad_ || choice.scratchpad_desc().get_size() > scratchpad_.get_desc().get_size()) {
      scratchpad_ = {choice.scratchpad_desc(), engine_};
    }
    return {choice};
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  dnnl::memory scratchpad_;
  std::map<shape, dnnl::matmul> plans_;
};

}  // namespace shardstep::detail

#endif
