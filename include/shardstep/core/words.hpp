#pragma once

// The vector of 32-bit integers in which storages work on the bits of floats.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <shardstep/core/attributes.hpp>

namespace shardstep::detail {

/// The type of `Ops::integers`: `Count` registers of 32-bit integers. A `Register` is a
/// std::uint32_t or the compiler's vector of them: both have the built-in operators, so that no ISA
/// has to spell them out.
template <class Register, std::size_t Count = 1>
struct registers {
  static constexpr std::size_t count = Count;

  Register at[Count];
};

/// An integer of 8 or 16 bits.
template <class T>
concept narrow_integer = std::integral<T> && sizeof(T) <= 2;

template <class Ops, class Registers = std::make_index_sequence<Ops::integers::count>>
class words;

/// `Ops::width` unsigned 32-bit integers, such as the bits of a `lanes<Ops>`. Arithmetic wraps.
template <class Ops, std::size_t... R>
class words<Ops, std::index_sequence<R...>> {
  using native = typename Ops::integers;

 public:
  using ops = Ops;

  words() = default;
  SHARDSTEP_INLINE explicit words(native value) : value_(value) {}

  // NOLINTNEXTLINE(google-explicit-constructor): lets expressions mix constants and words
  SHARDSTEP_INLINE words(std::uint32_t value) : value_{{(native{}.at[R] + value)...}} {}

  /// 0, `Stride`, 2 `Stride`, and so on.
  template <std::uint32_t Stride>
  SHARDSTEP_INLINE static words multiples() {
    constexpr auto table = [] {
      registers<std::uint32_t, Ops::width> values{};
      for (std::uint32_t k = 0; k < Ops::width; ++k) {
        values.at[k] = k * Stride;
      }
      return values;
    }();
    return words(__builtin_bit_cast(native, table));
  }

  /// Widens `Ops::width` values of `T`, with their signs if `T` has one.
  template <narrow_integer T>
  SHARDSTEP_INLINE static words load(const void* from) {
    return words(Ops::template load_integers<T>(from));
  }

  /// Narrows to `Ops::width` values of `T`. Each word must fit in a `T`.
  template <narrow_integer T>
    requires std::unsigned_integral<T>
  SHARDSTEP_INLINE void store(void* to) const {
    Ops::template store_integers<T>(to, value_);
  }

  [[nodiscard]] SHARDSTEP_INLINE native value() const { return value_; }
  [[nodiscard]] SHARDSTEP_INLINE std::uint32_t largest() const { return Ops::largest(value_); }
  /// Whether any word has one of these bits. Only paired words have it.
  [[nodiscard]] SHARDSTEP_INLINE bool any(std::uint32_t bits) const {
    return Ops::any(value_, bits);
  }

  /// Zero for each word that has none of `bits`, which leave out the sign.
  [[nodiscard]] SHARDSTEP_INLINE words zero_without(std::uint32_t bits) const {
    if constexpr (requires { Ops::zero_without(value_, bits); }) {
      return words(Ops::zero_without(value_, bits));
    } else {
      return if_below(0U, *this & bits, *this, 0U);
    }
  }

  SHARDSTEP_INLINE friend words operator+(words a, words b) {
    return of((a.value_.at[R] + b.value_.at[R])...);
  }
  SHARDSTEP_INLINE friend words operator-(words a, words b) {
    return of((a.value_.at[R] - b.value_.at[R])...);
  }
  SHARDSTEP_INLINE friend words operator*(words a, words b) {
    return of((a.value_.at[R] * b.value_.at[R])...);
  }
  SHARDSTEP_INLINE friend words operator&(words a, words b) {
    return of((a.value_.at[R] & b.value_.at[R])...);
  }
  SHARDSTEP_INLINE friend words operator|(words a, words b) {
    return of((a.value_.at[R] | b.value_.at[R])...);
  }
  SHARDSTEP_INLINE friend words operator^(words a, words b) {
    return of((a.value_.at[R] ^ b.value_.at[R])...);
  }
  SHARDSTEP_INLINE friend words operator<<(words a, unsigned bits) {
    return of((a.value_.at[R] << bits)...);
  }
  SHARDSTEP_INLINE friend words operator>>(words a, unsigned bits) {
    return of((a.value_.at[R] >> bits)...);
  }

  SHARDSTEP_INLINE friend words min(words a, words b) {
    return of((a.value_.at[R] < b.value_.at[R] ? a.value_.at[R] : b.value_.at[R])...);
  }
  SHARDSTEP_INLINE friend words max(words a, words b) {
    return of((a.value_.at[R] < b.value_.at[R] ? b.value_.at[R] : a.value_.at[R])...);
  }

  /// a < limit ? then : otherwise. Both are below 2^31, since AVX2 compares only signed integers.
  SHARDSTEP_INLINE friend words if_below(words a, words limit, words then, words otherwise) {
    return of((as_signed(a.value_.at[R]) < as_signed(limit.value_.at[R])
                   ? then.value_.at[R]
                   : otherwise.value_.at[R])...);
  }

 private:
  template <class... Register>
  SHARDSTEP_INLINE static words of(Register... each) {
    return words(native{{each...}});
  }

  template <class Register>
  SHARDSTEP_INLINE static auto as_signed(Register x) {
    using result = std::conditional_t<std::integral<Register>, std::int32_t, decltype(x < x)>;
    return __builtin_bit_cast(result, x);
  }

  native value_;
};

}  // namespace shardstep::detail
