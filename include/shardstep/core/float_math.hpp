#pragma once

// Scalar floating-point operations that give the same bits under any compiler and flags.

#include <concepts>
#include <cstdint>

#include <shardstep/core/attributes.hpp>

namespace shardstep {
namespace detail {

/// Returns `value`, hiding from the optimiser how it was made. This costs no instruction. It stops
/// a product from being fused into a later sum, and stops -ffast-math from assuming it is finite.
template <class Register>
SHARDSTEP_INLINE Register opaque(Register value) {
#if defined(__CUDA_ARCH__)
  // Device code uses the rounding intrinsics instead, which nvcc never fuses.
#elif defined(__x86_64__)
  asm("" : "+v"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#else
  asm("" : "+m"(value));
#endif
  return value;
}

// std::bit_cast is a real call at -O0, which kernels must not make: see SHARDSTEP_INLINE.
SHARDSTEP_INLINE constexpr std::uint32_t bits_of(float value) {
  return __builtin_bit_cast(std::uint32_t, value);
}
SHARDSTEP_INLINE constexpr float float_from(std::uint32_t bits) {
  return __builtin_bit_cast(float, bits);
}

inline constexpr std::uint32_t float_magnitude_mask = 0x7fff'ffffU;
inline constexpr std::uint32_t float_infinity_bits = 0x7f80'0000U;
inline constexpr float smallest_normal_float = 0x1p-126F;
inline constexpr float largest_float = 0x1.fffffep127F;

/// Returns `bits`, with the highest bit of the fraction set if they are a NaN. It is then still a
/// NaN after its lower bits are cut off.
SHARDSTEP_INLINE constexpr std::uint32_t quieted(std::uint32_t bits) {
  return (bits & float_magnitude_mask) > float_infinity_bits ? bits | 0x0040'0000U : bits;
}

/// a / b, correctly rounded whatever nvcc's -prec-div says.
SHARDSTEP_INLINE float exact_quotient(float a, float b) {
#if defined(__CUDA_ARCH__)
  return __fdiv_rn(a, b);
#else
  return a / b;
#endif
}

/// Whether `value` is within a float's range. Comparing bits, out of the optimiser's sight, makes
/// this hold under -ffast-math and in any rounding mode, where std::isfinite of a cast does not.
inline bool is_finite_float(double value) {
  auto bits = __builtin_bit_cast(std::uint64_t, value);  // NOLINT(misc-const-correctness): asm
  asm("" : "+r"(bits));
  return (bits << 1U) <= (__builtin_bit_cast(std::uint64_t, double{largest_float}) << 1U);
}

}  // namespace detail

/// a * b, rounded on its own. Compilers fuse a bare `a * b + c` where the target has FMA, so a rule
/// that wants the same coefficients in every build multiplies with this.
template <std::floating_point T>
SHARDSTEP_INLINE T unfused_product(T a, T b) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::same_as<T, float>) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  return detail::opaque(a * b);
#endif
}

/// base^exponent by repeated squaring, for exponent >= 0. std::pow differs between libraries.
SHARDSTEP_INLINE double integer_power(double base, std::int64_t exponent) {
  double result = 1.0;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) {
      result = unfused_product(result, base);
    }
    base = unfused_product(base, base);
  }
  return result;
}

}  // namespace shardstep
