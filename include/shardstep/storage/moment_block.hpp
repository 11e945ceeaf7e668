#pragma once

// Adam's two states as 8-bit codes, and their encoding and decoding.

#include <cstddef>
#include <cstdint>
#include <span>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/core/float_environment.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/scalar_ops.hpp>
#include <shardstep/storage/rounding.hpp>

namespace shardstep {

/// Both of Adam's states for 32 elements, in 2.25 bytes each. All zero bytes are states of zero.
///
///   v = variance_scale * ratio(variance_code)
///   m = momentum_scale * momentum_code * root(v)
///
/// `ratio` is an unsigned float with 5 bits of exponent: 255 is 1, each 8 codes below halve it, and
/// 0 is zero. So gradients 60,000 times smaller than their block's largest keep their precision.
/// m / root(v) is of order 1 for every element, so an outlier takes nothing from its neighbours.
struct alignas(8) moment_block {
  static constexpr std::size_t size = 32;

  float momentum_scale;
  float variance_scale;
  std::int8_t momentum_codes[size];
  std::uint8_t variance_codes[size];

  /// How many blocks a tensor needs.
  [[nodiscard]] static constexpr std::size_t count_for(std::size_t elements) {
    return detail::divide_up(elements, size);
  }

  /// In host memory: the states of the block's element `k`.
  [[nodiscard]] float momentum(std::size_t k) const;
  [[nodiscard]] float variance(std::size_t k) const;

  /// In host memory: sets the first elements, rounding to nearest, and the others to zero.
  void assign(std::span<const float> momenta, std::span<const float> variances);
};

static_assert(sizeof(moment_block) == 72 && block_size % moment_block::size == 0);

namespace detail {

/// Reads a subnormal as zero. Intel's CPUs are very slow on subnormals, and a moment
/// that decays without gradients would stick at one for ever. Doing it on loading and not on
/// storing also covers states that come from elsewhere. Hardware flush-to-zero is no use: it gives
/// different results on x86 and AArch64.
template <class Lane>
SHARDSTEP_INLINE Lane flushed(Lane state) {
  return Lane::from_bits(state.bits().zero_without(float_infinity_bits));
}

/// Turns lanes into a block's codes and back. `k` counts in the block, and `i` in the buffers.
/// Arrays have `count` lanes: a whole block, unless they are single elements.
template <class Lane>
class moment_codec {
  using bits_type = typename Lane::bits_type;

 public:
  SHARDSTEP_INLINE static Lane variance(const moment_block& block, std::size_t k) {
    const bits_type code = bits_type::template load<std::uint8_t>(block.variance_codes + k);
    return decoded(if_below(0U, code, (code + code_base) << ratio_shift, 0U), block.variance_scale);
  }

  SHARDSTEP_INLINE static Lane momentum(const moment_block& block, std::size_t k, Lane variance) {
    constexpr float units = 0x1.8p23F;  // A float's last bit counts 1 here.
    // Flipping its sign bit makes a code 128 larger, and unsigned.
    const bits_type code = bits_type::template load<std::uint8_t>(block.momentum_codes + k);
    const Lane value = (Lane::from_bits(code ^ (bits_of(units) | 0x80U)) - (units + 128)) *
                       block.momentum_scale * root(variance);
    // A root is above 2^-64, so only a tiny scale can give a subnormal.
    if (is_tiny(block.momentum_scale, 0x1p-62F)) [[unlikely]] {
      return flushed(value);
    }
    return value;
  }

  /// One of a block's scales, and what a value is multiplied by to get its code.
  struct scale {
    float value;
    float inverse;
  };

  // To store a block, call the next six functions in order. A `largest_` function may see only part
  // of the block. Its `_scale` function then takes the greatest of the parts' results.

  /// The bits of the largest variance. An element whose variance is not finite starts again from
  /// zero, since it would otherwise become the block's scale and ruin all the other elements.
  SHARDSTEP_INLINE static std::uint32_t largest_variance(Lane* m, Lane* v, std::size_t count) {
    std::uint32_t top = largest_bits(v, count, ~0U);
    if (top >= float_infinity_bits) [[unlikely]] {
      for (std::size_t n = 0; n < count; ++n) {
        const bits_type size = v[n].bits() & float_magnitude_mask;
        m[n] = Lane::from_bits(if_below(size, float_infinity_bits, m[n].bits(), 0U));
        v[n] = Lane::from_bits(if_below(size, float_infinity_bits, size, 0U));
      }
      top = largest_bits(v, count, ~0U);
    }
    return top;
  }

  SHARDSTEP_INLINE static scale variance_scale(std::uint32_t top) {
    const float largest = float_from(top);
    const bool vanished = largest < smallest_normal_float;
    return {vanished ? 0.0F : largest, vanished ? 0.0F : exact_quotient(1.0F, largest)};
  }

  /// Stores `v`, and returns `m` divided by the root of the stored value. A variance above zero
  /// never gets code 0: its momentum would be divided by eps alone.
  template <class Key>
  SHARDSTEP_INLINE static Lane store_variance(moment_block& block, std::size_t k, Lane m, Lane v,
                                              scale by, const Key& key, std::size_t i) {
    const auto noise = key.template draw<bits_type, ratio_shift, first_state_buffer + 1>(i);
    const bits_type step = ((v * by.inverse).bits() + noise) >> ratio_shift;
    const bits_type kept = min(max(step, code_base + 1), code_base + 255);
    if_below(0U, v.bits(), kept - code_base, 0U)
        .template store<std::uint8_t>(block.variance_codes + k);
    return m / root(decoded(if_below(0U, v.bits(), kept << ratio_shift, 0U), by.value));
  }

  /// A quotient that is not finite becomes zero, for the same reason.
  SHARDSTEP_INLINE static std::uint32_t largest_momentum(Lane* divided, std::size_t count) {
    std::uint32_t top = largest_bits(divided, count, float_magnitude_mask);
    if (top >= bits_of(largest_float)) [[unlikely]] {
      for (std::size_t n = 0; n < count; ++n) {
        divided[n] = select(abs(divided[n]) < largest_float, divided[n], Lane(0.0F));
      }
      top = largest_bits(divided, count, float_magnitude_mask);
    }
    return top;
  }

  SHARDSTEP_INLINE static scale momentum_scale(std::uint32_t top) {
    constexpr float most = 127.0F;
    const float largest = float_from(top);
    const bool vanished = largest < 0x1p-100F;
    return {vanished ? 0.0F : unfused_product(largest, 1.0F / most),
            vanished ? 0.0F : exact_quotient(most, largest)};
  }

  template <class Key>
  SHARDSTEP_INLINE static void store_momentum(moment_block& block, std::size_t k, Lane divided,
                                              scale by, const Key& key, std::size_t i) {
    // From 512 to 1,024 a float has 14 bits of fraction, and the 8 above those are zero here.
    constexpr float middle = 768.0F;
    const auto noise = key.template draw<bits_type, 14, first_state_buffer>(i);
    const bits_type code = ((divided * by.inverse + middle).bits() + noise) >> 14U;
    (code & 0xffU).template store<std::uint8_t>(block.momentum_codes + k);
  }

 private:
  /// A ratio is a float with its lowest 20 bits cut off, less `code_base`.
  static constexpr unsigned ratio_shift = 20;
  static constexpr std::uint32_t code_base = (bits_of(1.0F) >> ratio_shift) - 255;

  SHARDSTEP_INLINE static bool is_tiny(float value, float limit) {
    return (bits_of(value) & float_magnitude_mask) - 1 < bits_of(limit) - 1;  // Zero wraps round.
  }

  /// A ratio is zero or above 2^-32, so only a tiny scale can give a subnormal.
  SHARDSTEP_INLINE static Lane decoded(bits_type ratio, float largest) {
    const Lane value = Lane::from_bits(ratio) * largest;
    if (is_tiny(largest, 0x1p-94F)) [[unlikely]] {
      return flushed(value);
    }
    return value;
  }

  SHARDSTEP_INLINE static std::uint32_t largest_bits(const Lane* values, std::size_t count,
                                                     std::uint32_t mask) {
    bits_type top = values[0].bits() & mask;
    for (std::size_t n = 1; n < count; ++n) {
      top = max(top, values[n].bits() & mask);
    }
    return top.largest();
  }

  /// Halving a float's bits gives its square root or up to 6% more, and never zero. That is close
  /// enough for what is multiplied back exactly, and keeps the divider free for the rule.
  SHARDSTEP_INLINE static Lane root(Lane variance) {
    return Lane::from_bits((variance.bits() >> 1U) + (bits_of(1.0F) >> 1U));
  }
};

/// Stores `size` elements, at most `Most`, from element `first` of the buffers, which starts
/// `blocks`. It overwrites `m` and `v`. The elements may end inside a block only if `Lane` is a
/// single float. Each scale needs a maximum and a division, which are slow, so all blocks go
/// through one stage before the next, and the CPU overlaps those delays.
template <std::size_t Most, class Lane, class Key>
SHARDSTEP_INLINE void store_moments(moment_block* blocks, std::size_t first, std::size_t size,
                                    Lane* m, Lane* v, const Key& key) {
  using codec = moment_codec<Lane>;
  constexpr std::size_t per_block = moment_block::size / Lane::width;
  const std::size_t count = size / Lane::width;
  const auto lanes_from = [count](std::size_t n) {
    return Lane::width == 1 && count - n < per_block ? count - n : per_block;
  };
  typename codec::scale scales[Most / moment_block::size];

  for (std::size_t n = 0; n < count; n += per_block) {
    scales[n / per_block] =
        codec::variance_scale(codec::largest_variance(m + n, v + n, lanes_from(n)));
    blocks[n / per_block].variance_scale = scales[n / per_block].value;
  }
  for (std::size_t n = 0; n < count; ++n) {
    m[n] = codec::store_variance(blocks[n / per_block], n % per_block * Lane::width, m[n], v[n],
                                 scales[n / per_block], key, first + n * Lane::width);
  }
  for (std::size_t n = 0; n < count; n += per_block) {
    scales[n / per_block] = codec::momentum_scale(codec::largest_momentum(m + n, lanes_from(n)));
    blocks[n / per_block].momentum_scale = scales[n / per_block].value;
  }
  for (std::size_t n = 0; n < count; ++n) {
    codec::store_momentum(blocks[n / per_block], n % per_block * Lane::width, m[n],
                          scales[n / per_block], key, first + n * Lane::width);
  }
}

}  // namespace detail

inline float moment_block::variance(std::size_t k) const {
  return detail::moment_codec<detail::scalar_lane<>>::variance(*this, k).sum_by_halves();
}

inline float moment_block::momentum(std::size_t k) const {
  return detail::moment_codec<detail::scalar_lane<>>::momentum(*this, k, variance(k))
      .sum_by_halves();
}

inline void moment_block::assign(std::span<const float> momenta, std::span<const float> variances) {
  using lane = detail::scalar_lane<>;
  if (momenta.size() != variances.size() || momenta.size() > size) {
    detail::fail("a moment_block cannot take ", momenta.size(), " momenta and ", variances.size(),
                 " variances; give equally many, and at most ", size);
  }
  const detail::default_float_environment mode;
  lane m[size];
  lane v[size];
  for (std::size_t k = 0; k < size; ++k) {
    m[k] = k < momenta.size() ? momenta[k] : 0.0F;
    v[k] = k < momenta.size() ? variances[k] : 0.0F;
  }
  detail::store_moments<size>(this, 0, size, m, v, detail::to_nearest{});
}

}  // namespace shardstep
