#pragma once

// The operations behind `lanes` that all vector ISAs share.

#include <cstddef>

#include <xsimd/xsimd.hpp>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/words.hpp>

static_assert(XSIMD_VERSION_MAJOR >= 8, "shardstep needs xsimd 8.0 or later; upgrade it");

namespace shardstep::detail {

/// The float operations that xsimd provides. Each ISA adds the narrow types, which it lacks.
/// `Words` is the compiler's vector of as many std::uint32_t.
template <class Arch, class Words>
struct xsimd_ops {
  using native = xsimd::batch<float, Arch>;
  using mask = xsimd::batch_bool<float, Arch>;
  using word_vector = Words;
  using integers = registers<Words>;
  static constexpr std::size_t width = native::size;

  SHARDSTEP_INLINE static native broadcast(float value) { return native(value); }
  SHARDSTEP_INLINE static native load(const float* from) { return native::load_unaligned(from); }
  SHARDSTEP_INLINE static void store(float* to, native value) { value.store_unaligned(to); }

  SHARDSTEP_INLINE static integers to_bits(native value) { return {Words(value.data)}; }
  SHARDSTEP_INLINE static native from_bits(integers bits) {
    return typename native::register_type(bits.at[0]);
  }

  SHARDSTEP_INLINE static native add(native a, native b) { return a + b; }
  SHARDSTEP_INLINE static native subtract(native a, native b) { return a - b; }
  SHARDSTEP_INLINE static native multiply(native a, native b) { return opaque((a * b).data); }
  SHARDSTEP_INLINE static native divide(native a, native b) { return a / b; }
  SHARDSTEP_INLINE static native sqrt(native a) { return xsimd::sqrt(a); }
  SHARDSTEP_INLINE static native abs(native a) { return xsimd::abs(a); }
  SHARDSTEP_INLINE static mask less(native a, native b) { return a < b; }
  SHARDSTEP_INLINE static native select(mask condition, native a, native b) {
    return xsimd::select(condition, a, b);
  }
};

}  // namespace shardstep::detail
