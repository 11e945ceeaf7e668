#pragma once

// Sums of squares whose result does not depend on how the work is divided.

#include <cstddef>
#include <cstdint>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/core/float_environment.hpp>
#include <shardstep/core/float_math.hpp>

namespace shardstep {
namespace detail {

/// A block's sum of squares is `value` * 2^(-2 * shift): its elements were scaled by 2^shift.
struct block_sum {
  float value;
  int shift;
};

// With these scales, 256 squares neither overflow nor underflow a float.
inline constexpr int shift_for_huge_blocks = -70;
inline constexpr int shift_for_tiny_blocks = 90;

/// Adds a block's squares in one order for every vector width: element i joins column i % 32, and
/// then the upper half of the columns is added to the lower half until one is left.
template <class Lane, bool Scaled, element_type T>
SHARDSTEP_INLINE float add_squares(const T* block, float scale) {
  constexpr std::size_t columns = 32;
  constexpr std::size_t vectors = columns / Lane::width;
  Lane sums[vectors];
  SHARDSTEP_DETAIL_UNROLL
  for (std::size_t row = 0; row < block_size; row += columns) {
    SHARDSTEP_DETAIL_UNROLL
    for (std::size_t v = 0; v < vectors; ++v) {
      Lane x = Lane::load(block + row + (v * Lane::width));
      if constexpr (Scaled) {
        x *= scale;
      }
      sums[v] = row == 0 ? x * x : sums[v] + x * x;
    }
  }
  SHARDSTEP_DETAIL_UNROLL
  for (std::size_t half = vectors / 2; half > 0; half /= 2) {
    SHARDSTEP_DETAIL_UNROLL
    for (std::size_t v = 0; v < half; ++v) {
      sums[v] += sums[v + half];
    }
  }
  return opaque(sums[0].sum_by_halves());
}

/// 0 if a block's unscaled sum neither overflowed nor underflowed. Otherwise the power of two by
/// which to scale its elements before adding them up again.
SHARDSTEP_INLINE int rescue_shift(float sum) {
  const std::uint32_t magnitude = bits_of(sum) & float_magnitude_mask;
  if (magnitude >= float_infinity_bits) {
    return shift_for_huge_blocks;
  }
  return magnitude < bits_of(0x1p-64F) ? shift_for_tiny_blocks : 0;
}

SHARDSTEP_INLINE float power_of_two(int exponent) {
  return float_from(static_cast<std::uint32_t>(127 + exponent) << 23U);
}

/// The sum of squares of one whole block. It is finite if every element is.
template <class Lane, element_type T>
SHARDSTEP_INLINE block_sum sum_block(const T* block) {
  const float sum = add_squares<Lane, false>(block, 1.0F);
  const int shift = rescue_shift(sum);
  if (shift == 0) [[likely]] {
    return {sum, 0};
  }
  return {add_squares<Lane, true>(block, power_of_two(shift)), shift};
}

/// A fixed-point number wide enough to add block sums without rounding. Digits are base 2^32 but
/// 64 bits wide, so 2^32 blocks can be added before any carry is needed.
struct exact_sum {
  static constexpr std::size_t digit_count = 21;
  static constexpr std::uint64_t digit_mask = 0xffff'ffffU;
  static constexpr double least_bit = 0x1p-330;  // 2^(-150 - 2 * shift_for_tiny_blocks)

  std::uint64_t digits[digit_count] = {};
  std::uint64_t infinite_blocks = 0;
  std::uint64_t nan_blocks = 0;

  SHARDSTEP_INLINE void add(block_sum sum) {
    const std::uint32_t bits = bits_of(sum.value) & float_magnitude_mask;
    if (bits >= float_infinity_bits) [[unlikely]] {
      ++(bits == float_infinity_bits ? infinite_blocks : nan_blocks);
    } else if (bits != 0) {  // Scaling leaves no sum subnormal.
      const auto position =
          (bits >> 23U) + static_cast<std::uint32_t>(2 * (shift_for_tiny_blocks - sum.shift));
      const std::uint64_t significand = (bits & 0x007f'ffffU) | 0x0080'0000U;
      const std::uint64_t aligned = significand << (position % 32U);
      digits[position / 32U] += aligned & digit_mask;
      digits[(position / 32U) + 1] += aligned >> 32U;
    }
  }

  /// Adds `other` and propagates the carries.
  SHARDSTEP_INLINE void add(const exact_sum& other) {
    std::uint64_t carry = 0;
    for (std::size_t i = 0; i < digit_count; ++i) {
      const std::uint64_t low = (digits[i] & digit_mask) + (other.digits[i] & digit_mask) + carry;
      carry = (digits[i] >> 32U) + (other.digits[i] >> 32U) + (low >> 32U);
      digits[i] = low & digit_mask;
    }
    infinite_blocks += other.infinite_blocks;
    nan_blocks += other.nan_blocks;
  }
};

}  // namespace detail

/// A sum of squares. Adding two is exact, so a total does not depend on how blocks were divided
/// among threads and ranks. It is trivially copyable, to be sent between ranks.
class squared_norm {
 public:
  squared_norm() = default;
  SHARDSTEP_INLINE explicit squared_norm(const detail::exact_sum& sum) { sum_.add(sum); }

  SHARDSTEP_INLINE squared_norm& operator+=(const squared_norm& other) {
    sum_.add(other.sum_);
    return *this;
  }

  /// Whether every element was finite. Unlike std::isfinite, this holds under -ffast-math.
  [[nodiscard]] SHARDSTEP_INLINE bool finite() const {
    return sum_.infinite_blocks == 0 && sum_.nan_blocks == 0;
  }

  /// The square root: NaN if an element was NaN, else infinity if one was infinite.
  [[nodiscard]] SHARDSTEP_HOST_DEVICE double norm() const {
    if (!finite()) {
      const std::uint32_t quiet_bit = sum_.nan_blocks != 0 ? 0x0040'0000U : 0U;
      return static_cast<double>(detail::float_from(detail::float_infinity_bits | quiet_bit));
    }
#if defined(__CUDA_ARCH__)
    double total = 0.0;
#else
    const detail::default_float_environment mode;
    // Volatile, so that the arithmetic stays between the two changes of mode.
    volatile double total = 0.0;
#endif
    for (std::size_t i = detail::exact_sum::digit_count; i-- > 0;) {
      total = (total * 0x1p32) + static_cast<double>(sum_.digits[i]);
    }
    total = __builtin_sqrt(total * detail::exact_sum::least_bit);
    return total;
  }

 private:
  detail::exact_sum sum_;
};

}  // namespace shardstep
