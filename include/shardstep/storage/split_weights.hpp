#pragma once

// Weights stored as a bf16 and an integer remainder, in place of a master copy.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/core/scalar_ops.hpp>
#include <shardstep/storage/rounding.hpp>
#include <shardstep/storage/weights.hpp>

namespace shardstep {
namespace detail {

/// The integer types that can hold the bits of a weight that its bf16 half lacks.
template <class T>
concept remainder_type = std::same_as<T, std::int16_t> || std::same_as<T, std::int8_t>;

}  // namespace detail

/// A full-precision weight as the nearest bf16, which the model computes with, and the signed
/// distance of its bits from that. A 16-bit remainder makes it exactly an fp32 master. An 8-bit one
/// leaves 24 bits, to which steps round at random. Remainders of zero mean just the bf16 weights.
template <detail::remainder_type Remainder>
struct split_weights {
  std::span<bf16> working;
  std::span<Remainder> remainder;

  template <detail::writable_span Working>
    requires std::same_as<detail::stored_t<typename Working::value_type>, bf16>
  split_weights(Working halves, std::span<Remainder> remainders)
      : working(detail::as_stored(halves)), remainder(remainders) {}

  /// Sets all weights, rounding to nearest. The spans must be in host memory.
  void write(std::span<const float> values) const;
  /// Gets all weights in full precision. The spans must be in host memory.
  void read(std::span<float> values) const;
};

template <class Working, class Remainder, std::size_t Extent>
split_weights(Working, std::span<Remainder, Extent>) -> split_weights<Remainder>;

namespace detail {

template <remainder_type Remainder>
struct weight_access<split_weights<Remainder>> {
  using argument = split_weights<Remainder>;
  using working_type = bf16;
  using extra_type = Remainder;

  /// The bits of a float that are not stored.
  static constexpr unsigned dropped = 16 - 8 * sizeof(Remainder);

  bf16* working;
  Remainder* remainder;

  static weight_access of(argument weights) {
    return {weights.working.data(), weights.remainder.data()};
  }

  template <class Visit>
  static void for_each_buffer(argument weights, Visit visit) {
    visit("the 16-bit weights", weights.working);
    visit("the remainders", weights.remainder);
  }

  /// A caller may zero a working weight, as a pruning mask does. A negative remainder would then
  /// borrow from the sign and make a NaN, of a kind that `store` never writes; so it is left out.
  template <class Lane>
  [[nodiscard]] SHARDSTEP_INLINE Lane load(std::size_t i) const {
    const auto high = Lane::load(working + i).bits();
    const auto sum = high + (Lane::bits_type::template load<Remainder>(remainder + i) << dropped);
    return Lane::from_bits(if_below(sum & float_magnitude_mask, 0x7fff'8000U, sum, high));
  }

  /// Ties go away from zero, because a remainder can hold minus half of bf16's last place but not
  /// plus half. Past the largest bf16 the working half is infinite, as with `bf16(float)`, but the
  /// pair still holds the full value.
  template <class Lane, class Key>
  SHARDSTEP_INLINE void store(std::size_t i, Lane weight, const Key& key,
                              bool /*deferring*/) const {
    using low_type = std::make_unsigned_t<Remainder>;
    auto bits = weight.bits();
    if constexpr (dropped > 0) {
      bits = dithered_bits<dropped, weights_buffer>(weight, key, i);
    }
    // A NaN loses its lower half, which could carry it into the sign and leave a zero.
    if constexpr (needs_guards<Key>) {
      bits = if_below(weight.bits() & float_magnitude_mask, float_infinity_bits, bits,
                      bits & 0xffff'0000U);
    }
    ((bits + 0x8000U) >> 16U).template store<std::uint16_t>(working + i);
    ((bits & 0xffffU) >> dropped).template store<low_type>(remainder + i);
  }

  template <class Visit>
  SHARDSTEP_INLINE void for_each_array(std::size_t i, Visit visit, bool /*inputs_only*/) const {
    visit(working + i);
    visit(remainder + i);
  }
};

template <remainder_type Remainder>
auto checked_access(split_weights<Remainder> weights, std::size_t values) {
  if (weights.working.size() != values || weights.remainder.size() != values) {
    fail("lengths differ: ", values, " values, ", weights.working.size(), " 16-bit weights and ",
         weights.remainder.size(), " remainders; pass buffers of one length");
  }
  return weight_access<split_weights<Remainder>>::of(weights);
}

}  // namespace detail

template <detail::remainder_type Remainder>
void split_weights<Remainder>::write(std::span<const float> values) const {
  const auto access = detail::checked_access(*this, values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const detail::scalar_lane<> value =
        detail::float_from(detail::quieted(detail::bits_of(values[i])));
    access.store(i, value, detail::to_nearest{}, false);
  }
}

template <detail::remainder_type Remainder>
void split_weights<Remainder>::read(std::span<float> values) const {
  const auto access = detail::checked_access(*this, values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    access.template load<detail::scalar_lane<>>(i).store(&values[i]);
  }
}

}  // namespace shardstep
