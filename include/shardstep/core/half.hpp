#pragma once

// The two 16-bit floating-point types, bf16 and fp16.

#include <cstdint>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/float_math.hpp>

namespace shardstep {

/// bfloat16: the upper half of an IEEE float. Narrowing rounds to nearest, ties to even.
///
/// `bf16` and `fp16` are `may_alias`, because steps read and write spans of another library's
/// 16-bit type through them.
class __attribute__((may_alias)) bf16 {
 public:
  bf16() = default;
  SHARDSTEP_INLINE constexpr explicit bf16(float value) : bits_(narrow(detail::bits_of(value))) {}

  SHARDSTEP_INLINE constexpr explicit operator float() const {
    return detail::float_from(std::uint32_t{bits_} << 16U);
  }

  [[nodiscard]] SHARDSTEP_INLINE static constexpr bf16 from_bits(std::uint16_t bits) {
    return __builtin_bit_cast(bf16, bits);
  }
  [[nodiscard]] SHARDSTEP_INLINE constexpr std::uint16_t bits() const { return bits_; }

 private:
  SHARDSTEP_INLINE static constexpr std::uint16_t narrow(std::uint32_t bits) {
    // Rounding could carry a NaN into infinity or the sign, so a NaN is truncated and made quiet.
    const bool is_nan = (bits & detail::float_magnitude_mask) > detail::float_infinity_bits;
    const std::uint32_t rounded = bits + 0x7fffU + ((bits >> 16U) & 1U);
    return static_cast<std::uint16_t>((is_nan ? detail::quieted(bits) : rounded) >> 16U);
  }

  std::uint16_t bits_;
};

/// IEEE binary16. Narrowing rounds to nearest, ties to even, and overflows to infinity.
class __attribute__((may_alias)) fp16 {
 public:
  fp16() = default;
  SHARDSTEP_INLINE constexpr explicit fp16(float value) : bits_(narrow(detail::bits_of(value))) {}

  SHARDSTEP_INLINE constexpr explicit operator float() const {
    const std::uint32_t sign = (bits_ & 0x8000U) << 16U;
    return detail::float_from(sign | widen_magnitude(bits_ & 0x7fffU));
  }

  [[nodiscard]] SHARDSTEP_INLINE static constexpr fp16 from_bits(std::uint16_t bits) {
    return __builtin_bit_cast(fp16, bits);
  }
  [[nodiscard]] SHARDSTEP_INLINE constexpr std::uint16_t bits() const { return bits_; }

 private:
  static constexpr std::uint32_t dropped_bits = 23 - 10;
  static constexpr std::uint32_t bias_difference = (127U - 15U) << 23U;
  static constexpr std::uint32_t infinity_bits = 0x7c00;

  SHARDSTEP_INLINE static constexpr std::uint32_t widen_magnitude(std::uint32_t half) {
    if (half >= infinity_bits) {
      return detail::float_infinity_bits | (half << dropped_bits);
    }
    if (half < 0x0400U) {  // A subnormal counts units of 2^-24.
      return detail::bits_of(static_cast<float>(half) * 0x1p-24F);
    }
    return (half << dropped_bits) + bias_difference;
  }

  // Integer arithmetic throughout, so that the caller's rounding mode has no effect.
  SHARDSTEP_INLINE static constexpr std::uint32_t narrow_magnitude(std::uint32_t single) {
    if (single > detail::float_infinity_bits) {
      return 0x7e00U | ((single >> dropped_bits) & 0x03ffU);
    }
    if (single >= detail::bits_of(0x1p16F)) {
      return infinity_bits;
    }
    if (single >= detail::bits_of(0x1p-14F)) {
      return shift_to_nearest_even(single - bias_difference, dropped_bits);
    }
    if (single > detail::bits_of(0x1p-25F)) {
      const std::uint32_t significand = (single & 0x007f'ffffU) | 0x0080'0000U;
      return shift_to_nearest_even(significand, 126U - (single >> 23U));
    }
    return 0;
  }

  SHARDSTEP_INLINE static constexpr std::uint32_t shift_to_nearest_even(std::uint32_t value,
                                                                        std::uint32_t shift) {
    return (value + (1U << (shift - 1U)) - 1U + ((value >> shift) & 1U)) >> shift;
  }

  SHARDSTEP_INLINE static constexpr std::uint16_t narrow(std::uint32_t bits) {
    const std::uint32_t sign = (bits >> 16U) & 0x8000U;
    return static_cast<std::uint16_t>(sign | narrow_magnitude(bits & detail::float_magnitude_mask));
  }

  std::uint16_t bits_;
};

}  // namespace shardstep
