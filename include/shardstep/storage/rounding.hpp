#pragma once

// Random rounding. A value is rounded up or down at random, and the nearer neighbour is the more
// likely. So the result is right on average, and changes too small to store still add up.

#include <cstddef>
#include <cstdint>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/half.hpp>
#include <shardstep/core/words.hpp>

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

/// The random stream that this release rounds with. Checkpoints record it.
inline constexpr int rounding_stream = 2;

/// Words whose even and odd elements lie in separate registers.
template <class Words>
concept paired_words = requires { typename Words::ops::pair_ops; };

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

  /// Whether element `i` of the buffers has an even index in its tensor.
  [[nodiscard]] SHARDSTEP_INLINE bool starts_pair(std::size_t i) const {
    return (counter(i) & 1U) == 0;
  }

  /// The hashes of the elements from `i`, for `draw_from`. Paired words must start a pair, and get
  /// one hash for each pair. Other words get one for each element: the pair's for an odd element,
  /// and for an even one the pair's shifted left by 16 bits. The upper half of its product with any
  /// multiplier is then the lower half of the pair's, so both kinds of words draw the same bits.
  template <class Words>
  [[nodiscard]] SHARDSTEP_INLINE auto hash(std::size_t i) const {
    if constexpr (paired_words<Words>) {
      return mixed(words<typename Words::ops::pair_ops>::template multiples<2 * stride>() +
                   counter(i));
    } else {
      const Words own = Words::template multiples<stride>() + counter(i);
      const Words is_odd = own & 1U;
      const Words of_pair = mixed(if_below(0U, is_odd, own - stride, own));
      return if_below(0U, is_odd, of_pair, of_pair << 16U);
    }
  }

  /// `Bits` random bits for buffer number `Buffer`. Two neighbours are hashed only once: the hash
  /// seeds a multiplicative generator, and each buffer takes one of its outputs. Of that, the even
  /// element takes the lower half and the odd one the upper. Bits past 16 come from the key.
  template <class Words, unsigned Bits, unsigned Buffer, class Hash>
  [[nodiscard]] SHARDSTEP_INLINE Words draw_from(Hash hashed) const {
    constexpr std::uint32_t multiplier = [] {
      std::uint32_t product = 1;
      for (unsigned k = 0; k != Buffer; ++k) {
        product *= 0x93d7'65ddU;
      }
      return product;
    }();
    const Hash output = hashed * multiplier;
    Words drawn;
    if constexpr (!paired_words<Words>) {
      drawn = output >> (32 - Bits);
    } else if constexpr (Bits > 16) {
      drawn = Words({(output << (Bits - 16)).value().at[0], (output >> (32 - Bits)).value().at[0]});
    } else {
      drawn = Words(
          {((output << 16U) >> (32 - Bits)).value().at[0], (output >> (32 - Bits)).value().at[0]});
    }
    if constexpr (Bits > 16) {
      drawn = (drawn & (0xffffU << (Bits - 16))) | (salt_ >> (48 - Bits));
    }
    return drawn;
  }

  /// `Bits` uniform random bits for each of the elements from `i`.
  template <class Words, unsigned Bits, unsigned Buffer>
  [[nodiscard]] SHARDSTEP_INLINE Words draw(std::size_t i) const {
    return draw_from<Words, Bits, Buffer>(hash<Words>(i));
  }

 private:
  static constexpr std::uint32_t stride = 0x9e37'79b9U;

  SHARDSTEP_INLINE constexpr rounding_key(std::uint64_t key, std::uint64_t first_index)
      : start_(static_cast<std::uint32_t>(2 * key + first_index * stride)),
        salt_(static_cast<std::uint32_t>(key >> 32U)) {}

  /// It is odd where the index in the tensor is, since the stride is odd and the key is doubled.
  [[nodiscard]] SHARDSTEP_INLINE std::uint32_t counter(std::size_t i) const {
    return start_ + static_cast<std::uint32_t>(i) * stride;
  }

  template <class Words>
  [[nodiscard]] SHARDSTEP_INLINE Words mixed(Words x) const {
    x = (x ^ (x >> 16U)) * 0x7feb'352dU;
    return x ^ (x >> 15U) ^ salt_;
  }

  std::uint32_t start_;
  std::uint32_t salt_;
};

/// A `rounding_key`'s hashes of some elements, for a kernel that visits them more than once.
template <class Lane, std::size_t Size>
struct saved_hashes {
  rounding_key key;
  std::size_t first;
  decltype(rounding_key{}.hash<typename Lane::bits_type>(0)) hashes[Size / Lane::width];

  template <class Words, unsigned Bits, unsigned Buffer>
  [[nodiscard]] SHARDSTEP_INLINE Words draw(std::size_t i) const {
    return key.draw_from<Words, Bits, Buffer>(hashes[(i - first) / Lane::width]);
  }
};

/// Stands in for a `rounding_key` outside steps: it rounds to nearest, ties away from zero.
struct to_nearest {
  template <class Words, unsigned Bits, unsigned Buffer>
  [[nodiscard]] SHARDSTEP_INLINE static Words draw(std::size_t /*i*/) {
    return 1U << (Bits - 1U);
  }
};

/// Borrows a key, for values that are `far_from_overflow`. They round the same without the guards.
template <class Key>
struct unguarded {
  const Key& key;

  template <class Words, unsigned Bits, unsigned Buffer>
  [[nodiscard]] SHARDSTEP_INLINE Words draw(std::size_t i) const {
    return key.template draw<Words, Bits, Buffer>(i);
  }
};

template <class Key>
inline constexpr bool needs_guards = true;
template <class Key>
inline constexpr bool needs_guards<unguarded<Key>> = false;

/// The bits of `value` plus noise, so that cutting off the lowest `Dropped` bits rounds it. No
/// noise is added from `largest` up, infinity and NaN included, where a carry would overflow or
/// reach the sign. A NaN survives the cut, because arithmetic sets the highest bit of its fraction.
template <unsigned Dropped, unsigned Buffer, class Lane, class Key>
SHARDSTEP_INLINE auto dithered_bits(Lane value, const Key& key, std::size_t i,
                                    [[maybe_unused]] float largest = largest_float) {
  using bits_type = typename Lane::bits_type;
  const bits_type bits = value.bits();
  const auto noise = key.template draw<bits_type, Dropped, Buffer>(i);
  if constexpr (needs_guards<Key>) {
    return bits +
           if_below(bits & float_magnitude_mask, bits_of(largest) >> Dropped << Dropped, noise, 0U);
  } else {
    return bits + noise;
  }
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
