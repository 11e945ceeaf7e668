#pragma once

// The operations behind `lanes` for storages of 16 bits or fewer.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/half.hpp>
#include <shardstep/core/lanes.hpp>
#include <shardstep/core/words.hpp>

namespace shardstep::detail {

/// Twice the lanes of `One`, an ISA's operations on one register: the even elements in one
/// register, and the odd ones in another.
///
/// Two bf16 values fill a 32-bit word. A shift widens the first and a mask the second, and one `or`
/// joins them again. So no value moves between lanes, which costs more than arithmetic does, and a
/// pair can share the hash for its random rounding. It stores no floats, which would have to move.
template <class One>
struct paired_ops {
  using pair_ops = One;
  using word_vector = typename One::word_vector;

  struct native {
    typename One::native even, odd;
  };
  struct mask {
    typename One::mask even, odd;
  };
  using integers = registers<word_vector, 2>;
  static constexpr std::size_t width = 2 * One::width;

  SHARDSTEP_INLINE static native broadcast(float value) {
    return {One::broadcast(value), One::broadcast(value)};
  }

  SHARDSTEP_INLINE static native load(const bf16* from) {
    const word_vector pairs = load_words(from);
    return from_bits({pairs << 16U, pairs & 0xffff'0000U});
  }
  template <element_type T>
  SHARDSTEP_INLINE static native load(const T* from) {
    const auto first = One::load(from);
    const auto second = One::load(from + One::width);
    return {One::evens(first, second), One::odds(first, second)};
  }

  /// The same arithmetic as `bf16(float)`.
  SHARDSTEP_INLINE static void store(bf16* to, native value) {
    const words<paired_ops> bits(to_bits(value));
    auto rounded = bits + 0x7fffU + ((bits >> 16U) & 1U);
    if (!far_from_overflow(lanes<paired_ops>::from_bits(bits))) [[unlikely]] {
      rounded =
          if_below(float_infinity_bits, bits & float_magnitude_mask, bits | 0x0040'0000U, rounded);
    }
    (rounded >> 16U).template store<std::uint16_t>(to);
  }

  template <narrow_integer T>
  SHARDSTEP_INLINE static integers load_integers(const void* from) {
    using lanes_of_t = std::conditional_t<std::is_signed_v<T>,
                                          decltype(word_vector{} < word_vector{}), word_vector>;
    constexpr unsigned bits = 8 * sizeof(T);
    word_vector pairs;
    if constexpr (sizeof(T) == 2) {
      pairs = load_words(from);
    } else {
      using pair = std::conditional_t<std::is_signed_v<T>, std::int16_t, std::uint16_t>;
      pairs = One::template load_integers<pair>(from).at[0];
    }
    const word_vector even = std::is_signed_v<T>
                                 ? word_vector(lanes_of_t(pairs << (32 - bits)) >> (32 - bits))
                                 : pairs & ((1U << bits) - 1);
    return {even, word_vector(lanes_of_t(pairs) >> bits)};
  }
  template <narrow_integer T>
  SHARDSTEP_INLINE static void store_integers(void* to, integers value) {
    const word_vector pairs = value.at[0] | (value.at[1] << (8 * sizeof(T)));
    if constexpr (sizeof(T) == 2) {
      __builtin_memcpy(to, &pairs, sizeof pairs);
    } else {
      One::template store_integers<std::uint16_t>(to, {pairs});
    }
  }

  SHARDSTEP_INLINE static native add(native a, native b) {
    return {One::add(a.even, b.even), One::add(a.odd, b.odd)};
  }
  SHARDSTEP_INLINE static native subtract(native a, native b) {
    return {One::subtract(a.even, b.even), One::subtract(a.odd, b.odd)};
  }
  SHARDSTEP_INLINE static native multiply(native a, native b) {
    return {One::multiply(a.even, b.even), One::multiply(a.odd, b.odd)};
  }
  SHARDSTEP_INLINE static native divide(native a, native b) {
    return {One::divide(a.even, b.even), One::divide(a.odd, b.odd)};
  }
  SHARDSTEP_INLINE static mask less(native a, native b) {
    return {One::less(a.even, b.even), One::less(a.odd, b.odd)};
  }
  SHARDSTEP_INLINE static native sqrt(native a) { return {One::sqrt(a.even), One::sqrt(a.odd)}; }
  SHARDSTEP_INLINE static native abs(native a) { return {One::abs(a.even), One::abs(a.odd)}; }
  SHARDSTEP_INLINE static native select(mask condition, native a, native b) {
    return {One::select(condition.even, a.even, b.even), One::select(condition.odd, a.odd, b.odd)};
  }

  SHARDSTEP_INLINE static integers to_bits(const native& value) {
    return {One::to_bits(value.even).at[0], One::to_bits(value.odd).at[0]};
  }
  SHARDSTEP_INLINE static native from_bits(integers bits) {
    return {One::from_bits({bits.at[0]}), One::from_bits({bits.at[1]})};
  }
  SHARDSTEP_INLINE static std::uint32_t largest(integers value) {
    return One::largest({value.at[0] < value.at[1] ? value.at[1] : value.at[0]});
  }
  SHARDSTEP_INLINE static bool any(integers value, std::uint32_t bits) {
    return One::any({value.at[0] | value.at[1]}, bits);
  }
  SHARDSTEP_INLINE static integers zero_without(integers value, std::uint32_t bits) {
    return {One::zero_without({value.at[0]}, bits).at[0],
            One::zero_without({value.at[1]}, bits).at[0]};
  }

 private:
  SHARDSTEP_INLINE static word_vector load_words(const void* from) {
    word_vector pairs;
    __builtin_memcpy(&pairs, from, sizeof pairs);
    return pairs;
  }
};

}  // namespace shardstep::detail
