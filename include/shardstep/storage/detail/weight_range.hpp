#pragma once

// A finite weight must not become infinite by being stored.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <shardstep/core/element.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/core/float_math.hpp>

namespace shardstep::detail {

/// It has a type of its own so that it is not taken for an exception of the caller's.
class weight_range_error : public usage_error {
 public:
  using usage_error::usage_error;
};

/// The first finite value that rounds to infinity as a `T`, or null.
template <element_type T>
const float* first_too_large(std::span<const float> values) {
  if constexpr (!std::same_as<T, float>) {
    // Halfway from the largest value to the next power of two: 65,520 and 3.396e38.
    constexpr std::uint32_t least = std::same_as<T, fp16> ? 0x477f'f000U : 0x7f7f'8000U;
    const auto is_too_large = [](float value) {
      return (bits_of(value) & float_magnitude_mask) - least < float_infinity_bits - least;
    };
    // Every save looks at every weight. A loop of fixed length with no exit is vectorised.
    constexpr std::size_t stride = 64;
    for (; values.size() >= stride; values = values.subspan(stride)) {
      std::uint32_t found = 0;
      for (std::size_t i = 0; i < stride; ++i) {
        found |= is_too_large(values[i]) ? 1U : 0U;
      }
      if (found != 0) {
        break;
      }
    }
    for (const float& value : values) {
      if (is_too_large(value)) {
        return &value;
      }
    }
  }
  return nullptr;
}

/// `what` names the weights, as in "tensor 'wte'".
[[noreturn]] inline void fail_too_large(std::string_view what, double value,
                                        std::string_view type) {
  fail<weight_range_error>(what, " would hold ", value, ", which is too large for ", type,
                           "; check the value, or use a type with a wider range");
}

}  // namespace shardstep::detail
