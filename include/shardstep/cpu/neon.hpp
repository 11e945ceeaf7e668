#pragma once

// The operations behind `lanes` on NEON.

#if defined(__aarch64__)

#include <cstdint>
#include <type_traits>

#include <arm_neon.h>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/half.hpp>
#include <shardstep/core/words.hpp>
#include <shardstep/cpu/xsimd_ops.hpp>

namespace shardstep::detail {

using four_words = std::uint32_t __attribute__((vector_size(16)));

/// Four lanes, with what every AArch64 CPU has.
struct neon_ops : xsimd_ops<xsimd::neon64, four_words> {
  using one = neon_ops;
  using xsimd_ops::load;
  using xsimd_ops::store;

  SHARDSTEP_INLINE static native load(const bf16* from) {
    return vreinterpretq_f32_u32(vshll_n_u16(load_halves(from), 16));
  }

  SHARDSTEP_INLINE static native load(const fp16* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(load_halves(from)));
  }

  /// The same arithmetic as `bf16(float)`.
  SHARDSTEP_INLINE static void store(bf16* to, native value) {
    const uint32x4_t bits = vreinterpretq_u32_f32(value);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    const uint32x4_t rounded = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7fff)), odd);
    const uint32x4_t quiet = vorrq_u32(bits, vdupq_n_u32(0x0040'0000));
    store_halves(to, vshrn_n_u32(vbslq_u32(vceqq_f32(value, value), rounded, quiet), 16));
  }

  SHARDSTEP_INLINE static void store(fp16* to, native value) {
    store_halves(to, vreinterpret_u16_f16(vcvt_f16_f32(value)));
  }

  /// The even and the odd lanes of two vectors end to end.
  SHARDSTEP_INLINE static native evens(native a, native b) { return vuzp1q_f32(a, b); }
  SHARDSTEP_INLINE static native odds(native a, native b) { return vuzp2q_f32(a, b); }

  // xsimd refines an estimate for these two, and the result is not correctly rounded.
  SHARDSTEP_INLINE static native divide(native a, native b) { return vdivq_f32(a, b); }
  SHARDSTEP_INLINE static native sqrt(native a) { return vsqrtq_f32(a); }

  SHARDSTEP_INLINE static float sum_by_halves(native value) {
    return vpadds_f32(vadd_f32(vget_low_f32(value), vget_high_f32(value)));
  }

  template <narrow_integer T>
  SHARDSTEP_INLINE static integers load_integers(const void* from) {
    uint16x4_t halves;
    if constexpr (sizeof(T) == 2) {
      halves = load_halves(from);
    } else {
      std::uint32_t four = 0;
      __builtin_memcpy(&four, from, sizeof four);
      halves = std::is_signed_v<T> ? vreinterpret_u16_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))))
                                   : vget_low_u16(vmovl_u8(vcreate_u8(four)));
    }
    return {std::is_signed_v<T> ? word_vector(vmovl_s16(vreinterpret_s16_u16(halves)))
                                : word_vector(vmovl_u16(halves))};
  }

  template <narrow_integer T>
  SHARDSTEP_INLINE static void store_integers(void* to, integers value) {
    const uint16x4_t halves = vmovn_u32(uint32x4_t(value.at[0]));
    if constexpr (sizeof(T) == 2) {
      store_halves(to, halves);
    } else {
      const std::uint32_t four =
          vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0);
      __builtin_memcpy(to, &four, sizeof four);
    }
  }

  SHARDSTEP_INLINE static std::uint32_t largest(integers value) {
    return vmaxvq_u32(uint32x4_t(value.at[0]));
  }
  SHARDSTEP_INLINE static bool any(integers value, std::uint32_t bits) {
    return largest({value.at[0] & bits}) != 0;
  }
  SHARDSTEP_INLINE static integers zero_without(integers value, std::uint32_t bits) {
    return {value.at[0] & word_vector(vtstq_u32(uint32x4_t(value.at[0]), vdupq_n_u32(bits)))};
  }

 private:
  SHARDSTEP_INLINE static uint16x4_t load_halves(const void* from) {
    uint16x4_t halves;
    __builtin_memcpy(&halves, from, sizeof halves);
    return halves;
  }
  SHARDSTEP_INLINE static void store_halves(void* to, uint16x4_t halves) {
    __builtin_memcpy(to, &halves, sizeof halves);
  }
};

}  // namespace shardstep::detail

#endif
