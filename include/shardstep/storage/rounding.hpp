#pragma once

// Random rounding. A value is rounded up or down at random, and the nearer neighbour is the more
// likely. So the result is right on average, and changes too small to store still add up.

#include <cstddef>
#include <cstdint>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/half.hpp>

namespace shardstep::detail {

/// The output function of SplitMix64 (Steele, Lea and Flood, 2014).
SHARDSTEP_INLINE constexpr std::uint64_t scrambled(std::uint64_t x) {
  x += 0x9e37'79b9'7f4a'7c15U;
  x = (x ^ (x >> 30U)) * 0xbf58'476d'1ce4'e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d0'49bb'1331'11ebU;
  return x ^ (x >> 31U);
}

/// The buffers that a step rounds are numbered: the weights, then each state.
inline constexpr unsigned weights_buffer = 0;
inline constexpr unsigned first_state_buffer = 1;

/// `Bits` random bits for buffer number `Buffer`. An element is hashed only once: the hash seeds a
/// multiplicative generator, and each buffer takes the upper bits of one of its outputs.
template <unsigned Bits, unsigned Buffer, class Words>
SHARDSTEP_INLINE Words draw_from(Words hash) {
  constexpr std::uint32_t multiplier = [] {
    std::uint32_t product = 1;
    for (unsigned k = 0; k <= Buffer; ++k) {
      product *= 0x93d7'65ddU;
    }
    return product;
  }();
  return (hash * multiplier) >> (32U - Bits);
}

/// A counter-based generator for one tensor in one step. A draw is a pure function of seed, step,
/// tensor, index and buffer, so it is the same whoever computes it. It repeats every 2^32 elements.
class rounding_key {
 public:
  rounding_key() = default;

  /// Element 0 of the buffers is element `first_index` of the tensor.
  SHARDSTEP_INLINE constexpr rounding_key(std::uint64_t seed, std::int64_t step,
                                          std::uint64_t tensor, std::uint64_t first_index)
      : rounding_key(
            scrambled(scrambled(scrambled(seed) + static_cast<std::uint64_t>(step)) + tensor),
            first_index) {}

  /// The hashes of the elements from `i`.
  template <class Words>
  [[nodiscard]] SHARDSTEP_INLINE Words hash(std::size_t i) const {
    Words x =
        Words::template multiples<stride>() + (start_ + static_cast<std::uint32_t>(i) * stride);
    x = (x ^ (x >> 16U)) * 0x7feb'352dU;
    return x ^ (x >> 15U) ^ salt_;
  }

  /// `Bits` uniform random bits for each of the elements from `i`.
  template <class Words, unsigned Bits, unsigned Buffer>
  [[nodiscard]] SHARDSTEP_INLINE Words draw(std::size_t i) const {
    return draw_from<Bits, Buffer>(hash<Words>(i));
  }

 private:
  static constexpr std::uint32_t stride = 0x9e37'79b9U;

  SHARDSTEP_INLINE constexpr rounding_key(std::uint64_t key, std::uint64_t first_index)
      : start_(static_cast<std::uint32_t>(key + first_index * stride)),
        salt_(static_cast<std::uint32_t>(key >> 32U)) {}

  std::uint32_t start_;
  std::uint32_t salt_;
};

/// A `rounding_key`'s hashes of some elements, for a kernel that visits them more than once.
template <class Lane, std::size_t Size>
struct saved_hashes {
  std::size_t first;
  typename Lane::bits_type hashes[Size / Lane::width];

  template <class Words, unsigned Bits, unsigned Buffer>
  [[nodiscard]] SHARDSTEP_INLINE Words draw(std::size_t i) const {
    return draw_from<Bits, Buffer>(hashes[(i - first) / Lane::width]);
  }
};

/// Stands in for a `rounding_key` outside steps: it rounds to nearest, ties away from zero.
struct to_nearest {
  template <class Words, unsigned Bits, unsigned Buffer>
  [[nodiscard]] SHARDSTEP_INLINE static Words draw(std::size_t /*i*/) {
    return 1U << (Bits - 1U);
  }
};

/// The bits of `value` plus noise, so that cutting off the lowest `Dropped` bits rounds it. No
/// noise is added from `largest` up, infinity and NaN included, where a carry would overflow or
/// reach the sign. A NaN survives the cut, because arithmetic sets the highest bit of its fraction.
template <unsigned Dropped, unsigned Buffer, class Lane, class Key>
SHARDSTEP_INLINE auto dithered_bits(Lane value, const Key& key, std::size_t i,
                                    float largest = largest_float) {
  using bits_type = typename Lane::bits_type;
  const bits_type bits = value.bits();
  return bits + if_below(bits & float_magnitude_mask, bits_of(largest) >> Dropped << Dropped,
                         key.template draw<bits_type, Dropped, Buffer>(i), 0U);
}

/// Stores the elements from `i` of an array, at random if they must be rounded.
template <unsigned Buffer, class Lane, class Key>
SHARDSTEP_INLINE void store_rounded(float* array, std::size_t i, Lane value, const Key& /*key*/) {
  value.store(array + i);
}

template <unsigned Buffer, class Lane, class Key>
SHARDSTEP_INLINE void store_rounded(bf16* array, std::size_t i, Lane value, const Key& key) {
  (dithered_bits<16, Buffer>(value, key, i) >> 16U).template store<std::uint16_t>(array + i);
}

/// Below 2^-14, fp16's values are as far apart as just above it. So those are lifted by 2^-14,
/// rounded there, and let down again. Beyond fp16's range the result is infinite, as in `fp16`.
template <unsigned Buffer, class Lane, class Key>
SHARDSTEP_INLINE void store_rounded(fp16* array, std::size_t i, Lane value, const Key& key) {
  constexpr float smallest_normal = 0x1p-14F;
  constexpr float largest = 65504.0F;
  const Lane size = abs(value);
  const Lane lift = select(size < smallest_normal, smallest_normal, Lane(0.0F));
  const auto lifted = dithered_bits<13, Buffer>(size + lift, key, i, largest) >> 13U << 13U;
  const Lane rounded = Lane::from_bits(lifted) - lift;
  Lane::from_bits(rounded.bits() | (value.bits() & ~float_magnitude_mask)).store(array + i);
}

}  // namespace shardstep::detail
