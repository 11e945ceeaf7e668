#pragma once

// The operations behind `lanes` for one float at a time.

#include <cstddef>
#include <cstdint>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/lanes.hpp>

namespace shardstep::detail {

/// A vector of one lane. `Owner` is the ISA whose kernels use it for their last few elements: it
/// gives each ISA's instantiations their own symbols, which the linker then cannot mix up.
template <class Owner>
struct scalar_ops {
  using one = scalar_ops;
  using native = float;
  using mask = bool;
  using integers = registers<std::uint32_t>;
  static constexpr std::size_t width = 1;

  SHARDSTEP_INLINE static float broadcast(float value) { return value; }

  template <element_type T>
  SHARDSTEP_INLINE static float load(const T* from) {
    return static_cast<float>(*from);
  }
  template <element_type T>
  SHARDSTEP_INLINE static void store(T* to, float value) {
    *to = static_cast<T>(value);
  }

  SHARDSTEP_INLINE static float add(float a, float b) { return a + b; }
  SHARDSTEP_INLINE static float subtract(float a, float b) { return a - b; }
  SHARDSTEP_INLINE static float multiply(float a, float b) { return unfused_product(a, b); }
  SHARDSTEP_INLINE static float divide(float a, float b) { return exact_quotient(a, b); }
  SHARDSTEP_INLINE static float sqrt(float a) { return __builtin_sqrtf(a); }
  SHARDSTEP_INLINE static float abs(float a) { return __builtin_fabsf(a); }
  SHARDSTEP_INLINE static bool less(float a, float b) { return a < b; }
  SHARDSTEP_INLINE static float select(bool condition, float a, float b) {
    return condition ? a : b;
  }
  SHARDSTEP_INLINE static float sum_by_halves(float a) { return a; }

  SHARDSTEP_INLINE static integers to_bits(float value) { return {bits_of(value)}; }
  SHARDSTEP_INLINE static float from_bits(integers bits) { return float_from(bits.at[0]); }

  // `from` and `to` are aligned for `T`, but may point to another type, such as bf16.
  template <narrow_integer T>
  SHARDSTEP_INLINE static integers load_integers(const void* from) {
    using aliasing __attribute__((may_alias)) = T;
    return {static_cast<std::uint32_t>(*static_cast<const aliasing*>(from))};
  }
  template <narrow_integer T>
  SHARDSTEP_INLINE static void store_integers(void* to, integers value) {
    using aliasing __attribute__((may_alias)) = T;
    *static_cast<aliasing*>(to) = static_cast<T>(value.at[0]);
  }
  SHARDSTEP_INLINE static std::uint32_t largest(integers value) { return value.at[0]; }
};

template <class Owner = void>
using scalar_lane = lanes<scalar_ops<Owner>>;

}  // namespace shardstep::detail
