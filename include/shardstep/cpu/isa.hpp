#pragma once

// The instruction sets as types, and which of them this build has kernels for.

#include <concepts>

#include <shardstep/system/cpu_features.hpp>

// Which kernels this file can reach. shardstep_add_kernels defines SHARDSTEP_DISPATCH and builds
// every ISA of the architecture; otherwise the compiler's flags decide. xsimd does not compile
// under nvcc, so a CUDA file reaches vector kernels only through shardstep_add_kernels.
#if defined(SHARDSTEP_DISPATCH) && defined(__x86_64__)
#define SHARDSTEP_DETAIL_BUILD dispatched
#define SHARDSTEP_DETAIL_ISAS avx512, avx2, scalar
#elif defined(SHARDSTEP_DISPATCH) && defined(__aarch64__)
#define SHARDSTEP_DETAIL_BUILD dispatched
#define SHARDSTEP_DETAIL_ISAS neon, scalar
#elif defined(__AVX512F__) && !defined(__CUDACC__)
#define SHARDSTEP_DETAIL_BUILD up_to_avx512
#define SHARDSTEP_DETAIL_ISAS avx512, avx2, scalar
#elif defined(__AVX2__) && !defined(__CUDACC__)
#define SHARDSTEP_DETAIL_BUILD up_to_avx2
#define SHARDSTEP_DETAIL_ISAS avx2, scalar
#elif defined(__aarch64__) && !defined(__CUDACC__)
#define SHARDSTEP_DETAIL_BUILD up_to_neon
#define SHARDSTEP_DETAIL_ISAS neon, scalar
#else
#define SHARDSTEP_DETAIL_BUILD scalar_only
#define SHARDSTEP_DETAIL_ISAS scalar
#define SHARDSTEP_DETAIL_SCALAR_ONLY
#endif

#if defined(SHARDSTEP_DETAIL_SCALAR_ONLY) && defined(__OPTIMIZE__) && \
    (defined(__x86_64__) || defined(__aarch64__)) && !defined(SHARDSTEP_ALLOW_SCALAR)
// Clang hides #pragma message in system headers, and GCC's #warning would fail a -Werror build.
// clang-format off
#if defined(__clang__)
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wpedantic"
#pragma clang diagnostic warning "-W#warnings"
#warning "shardstep: this file gets only scalar CPU kernels; call shardstep_add_kernels(<target>) in CMake, pass -mavx2, or define SHARDSTEP_ALLOW_SCALAR"
#pragma clang diagnostic pop
#else
#pragma message("shardstep: this file gets only scalar CPU kernels; call shardstep_add_kernels(<target>) in CMake, pass -mavx2, or define SHARDSTEP_ALLOW_SCALAR")
#endif
// clang-format on
#endif

namespace shardstep {
namespace detail {

template <class... Isas>
struct isa_list {
  template <class Isa>
  static constexpr bool contains = (std::same_as<Isa, Isas> || ...);
};

}  // namespace detail

namespace isa {

struct scalar {
  static constexpr isa_id id = isa_id::scalar;
  using candidates = detail::isa_list<scalar>;
};
struct avx2 {
  static constexpr isa_id id = isa_id::avx2;
  using candidates = detail::isa_list<avx2>;
};
struct avx512 {
  static constexpr isa_id id = isa_id::avx512;
  using candidates = detail::isa_list<avx512>;
};
struct neon {
  static constexpr isa_id id = isa_id::neon;
  using candidates = detail::isa_list<neon>;
};

// Files built with different flags get different types here. Otherwise the linker would give them
// all the same `step`, and one of them would silently get the wrong ISA.
inline namespace SHARDSTEP_DETAIL_BUILD {

/// The fastest ISA that was built and that the CPU runs.
struct automatic {
  static constexpr isa_id id = isa_id::automatic;
  using candidates = detail::isa_list<SHARDSTEP_DETAIL_ISAS>;
};

}  // namespace SHARDSTEP_DETAIL_BUILD
}  // namespace isa

namespace detail {

/// One of the types in namespace `isa`.
template <class Isa>
concept isa_policy = requires {
  { Isa::id } -> std::convertible_to<isa_id>;
  typename Isa::candidates;
};

}  // namespace detail
}  // namespace shardstep
