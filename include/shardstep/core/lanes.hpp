#pragma once

// The vector of floats that rules compute on, whatever the ISA or device.

#include <concepts>
#include <cstddef>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/core/words.hpp>

namespace shardstep {
namespace detail {

/// `Ops::width` floats. Every operation is one correctly rounded IEEE operation per lane and none
/// is ever fused, so code written on this type gives the same bits for every `Ops`.
template <class Ops>
class lanes {
  using native = typename Ops::native;

 public:
  static constexpr std::size_t width = Ops::width;
  /// Whether `Ops` has the optional `stream` and `fence`.
  static constexpr bool can_stream = requires { Ops::fence(); };
  /// Whether the even and the odd elements lie in separate registers; see cpu/paired_ops.hpp.
  static constexpr bool is_paired = requires { typename Ops::pair_ops; };

  struct mask {
    typename Ops::mask bits;
  };

  lanes() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): lets equations mix coefficients and lanes
  SHARDSTEP_INLINE lanes(float value) : value_(Ops::broadcast(value)) {}

  /// Widens `width` elements at any alignment.
  template <element_type T>
  SHARDSTEP_INLINE static lanes load(const T* from) {
    return wrap(Ops::load(from));
  }

  /// Rounds to `width` elements at any alignment.
  template <element_type T>
  SHARDSTEP_INLINE void store(T* to) const {
    Ops::store(to, value_);
  }

  /// As `store`, but bypassing the cache where `Ops` can, which saves reading the old values. `to`
  /// must be aligned to the `width` elements, and the thread must call `fence` after its last one.
  template <half_type T>
  SHARDSTEP_INLINE void stream(T* to) const {
    if constexpr (can_stream) {
      Ops::stream(to, value_);
    } else {
      store(to);
    }
  }
  /// Copies whole cache lines in the same way.
  SHARDSTEP_INLINE static void stream_bytes(void* to, const void* from, std::size_t bytes)
    requires can_stream
  {
    Ops::stream_bytes(to, from, bytes);
  }
  SHARDSTEP_INLINE static void fence()
    requires can_stream
  {
    Ops::fence();
  }

  /// The lanes' bits as integers, for storages that split or round floats by hand.
  using bits_type = words<Ops>;
  [[nodiscard]] SHARDSTEP_INLINE bits_type bits() const { return bits_type(Ops::to_bits(value_)); }
  SHARDSTEP_INLINE static lanes from_bits(bits_type bits) {
    return wrap(Ops::from_bits(bits.value()));
  }

  /// Adds the upper half of the lanes to the lower half until one is left.
  [[nodiscard]] SHARDSTEP_INLINE float sum_by_halves() const { return Ops::sum_by_halves(value_); }

  SHARDSTEP_INLINE friend lanes operator+(lanes a, lanes b) {
    return wrap(Ops::add(a.value_, b.value_));
  }
  SHARDSTEP_INLINE friend lanes operator-(lanes a, lanes b) {
    return wrap(Ops::subtract(a.value_, b.value_));
  }
  SHARDSTEP_INLINE friend lanes operator*(lanes a, lanes b) {
    return wrap(Ops::multiply(a.value_, b.value_));
  }
  SHARDSTEP_INLINE friend lanes operator/(lanes a, lanes b) {
    return wrap(Ops::divide(a.value_, b.value_));
  }
  SHARDSTEP_INLINE friend lanes operator-(lanes a) { return a * -1.0F; }

  SHARDSTEP_INLINE lanes& operator+=(lanes other) { return *this = *this + other; }
  SHARDSTEP_INLINE lanes& operator-=(lanes other) { return *this = *this - other; }
  SHARDSTEP_INLINE lanes& operator*=(lanes other) { return *this = *this * other; }
  SHARDSTEP_INLINE lanes& operator/=(lanes other) { return *this = *this / other; }

  /// False where either side is NaN.
  SHARDSTEP_INLINE friend mask operator<(lanes a, lanes b) {
    return {Ops::less(a.value_, b.value_)};
  }
  SHARDSTEP_INLINE friend mask operator>(lanes a, lanes b) { return b < a; }

  SHARDSTEP_INLINE friend lanes select(mask condition, lanes if_true, lanes if_false) {
    return wrap(Ops::select(condition.bits, if_true.value_, if_false.value_));
  }
  SHARDSTEP_INLINE friend lanes sqrt(lanes a) { return wrap(Ops::sqrt(a.value_)); }
  SHARDSTEP_INLINE friend lanes abs(lanes a) { return wrap(Ops::abs(a.value_)); }

  // The minimum and maximum instructions treat NaN and signed zeros differently on each ISA.
  SHARDSTEP_INLINE friend lanes min(lanes a, lanes b) { return select(b < a, b, a); }
  SHARDSTEP_INLINE friend lanes max(lanes a, lanes b) { return select(a < b, b, a); }

  /// 1 or -1; a zero or a NaN stays as it is.
  SHARDSTEP_INLINE friend lanes sign(lanes a) {
    return select(a > 0.0F, 1.0F, select(a < 0.0F, -1.0F, a));
  }

 private:
  SHARDSTEP_INLINE static lanes wrap(native value) {
    lanes result;
    result.value_ = value;
    return result;
  }

  native value_;
};

/// Whether every value is below 2^65 in magnitude, and so is no NaN and far from overflow. Adding
/// 2^40 gives all such values an exponent whose second highest bit is clear, so one `or` tells.
/// Kernels branch on this, so the bound must be one that no healthy run comes near.
template <class... Ops>
SHARDSTEP_INLINE bool far_from_overflow(lanes<Ops>... values) {
  return !((values + 0x1p40F).bits() | ...).any(0x2000'0000U);
}

}  // namespace detail

/// What a rule computes on: one float, or a vector of them. Floats convert to it implicitly.
template <class L>
concept lane_type = std::convertible_to<float, L> && requires(L a, L b) {
  { -a + b - a* b / a } -> std::same_as<L>;
  { select(a < b, sqrt(a), abs(b)) } -> std::same_as<L>;
  { min(a, max(b, sign(a))) } -> std::same_as<L>;
};

}  // namespace shardstep
