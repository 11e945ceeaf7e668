#pragma once

// The operations behind `lanes` on AVX2.

#if defined(__AVX2__)

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <immintrin.h>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/core/half.hpp>
#include <shardstep/core/words.hpp>
#include <shardstep/cpu/xsimd_ops.hpp>

namespace shardstep::detail {

SHARDSTEP_INLINE float sum_eight_by_halves(__m256 eight) {
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

SHARDSTEP_INLINE std::uint32_t largest_of_eight(__m256i eight) {
  const __m128i four =
      _mm_max_epu32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
  const __m128i two = _mm_max_epu32(four, _mm_shuffle_epi32(four, 0x4e));
  return static_cast<std::uint32_t>(
      _mm_cvtsi128_si32(_mm_max_epu32(two, _mm_shuffle_epi32(two, 0xb1))));
}

using eight_words = std::uint32_t __attribute__((vector_size(32)));

/// Eight lanes. The fp16 conversions are assembly so that -mavx2 is enough: their intrinsics need
/// -mf16c as well, although `cpu_supports` has checked for F16C.
struct avx2_single_ops : xsimd_ops<xsimd::avx2, eight_words> {
  using xsimd_ops::load;
  using xsimd_ops::store;

  SHARDSTEP_INLINE static native load(const bf16* from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(from)), 16));
  }

  SHARDSTEP_INLINE static native load(const fp16* from) {
    __m256 widened;
    asm("vcvtph2ps {%1, %0|%0, %1}" : "=x"(widened) : "x"(load_halves(from)));
    return widened;
  }

  template <half_type Half>
  SHARDSTEP_INLINE static void store(Half* to, native value) {
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(to), narrow(Half{}, value));
  }

  template <narrow_integer T>
  SHARDSTEP_INLINE static integers load_integers(const void* from) {
    __m256i wide;
    if constexpr (sizeof(T) == 2) {
      const __m128i narrow = load_halves(from);
      wide = std::is_signed_v<T> ? _mm256_cvtepi16_epi32(narrow) : _mm256_cvtepu16_epi32(narrow);
    } else {
      const __m128i narrow = _mm_loadl_epi64(static_cast<const __m128i_u*>(from));
      wide = std::is_signed_v<T> ? _mm256_cvtepi8_epi32(narrow) : _mm256_cvtepu8_epi32(narrow);
    }
    return {word_vector(wide)};
  }

  template <narrow_integer T>
  SHARDSTEP_INLINE static void store_integers(void* to, integers value) {
    const __m128i halves = pack_halves(__m256i(value.at[0]));
    if constexpr (sizeof(T) == 2) {
      _mm_storeu_si128(static_cast<__m128i_u*>(to), halves);
    } else {
      _mm_storel_epi64(static_cast<__m128i_u*>(to), _mm_packus_epi16(halves, halves));
    }
  }

  SHARDSTEP_INLINE static std::uint32_t largest(integers value) {
    return largest_of_eight(__m256i(value.at[0]));
  }

  SHARDSTEP_INLINE static bool any(integers value, std::uint32_t bits) {
    return _mm256_testz_si256(__m256i(value.at[0]), __m256i(word_vector{} + bits)) == 0;
  }
  SHARDSTEP_INLINE static integers zero_without(integers value, std::uint32_t bits) {
    return {word_vector(_mm256_sign_epi32(__m256i(value.at[0]), __m256i(value.at[0] & bits)))};
  }

  /// The even and the odd lanes of two vectors end to end.
  SHARDSTEP_INLINE static native evens(native a, native b) {
    return in_order(_mm256_shuffle_ps(a, b, 0x88));
  }
  SHARDSTEP_INLINE static native odds(native a, native b) {
    return in_order(_mm256_shuffle_ps(a, b, 0xdd));
  }

  SHARDSTEP_INLINE static __m128i pack_halves(__m256i lanes) {
    return _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  }

  /// The same arithmetic as `bf16(float)`, for values that are not NaN. Each result is in the lower
  /// half of its lane.
  SHARDSTEP_INLINE static __m256i round_to_bf16(native value) {
    const __m256i bits = _mm256_castps_si256(value);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    return _mm256_srli_epi32(
        _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd), 16);
  }

  SHARDSTEP_INLINE static __m128i narrow(bf16 /*type*/, native value) {
    const __m256i quiet = _mm256_or_si256(_mm256_srli_epi32(_mm256_castps_si256(value), 16),
                                          _mm256_set1_epi32(0x0040));
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
    return pack_halves(_mm256_blendv_epi8(round_to_bf16(value), quiet, is_nan));
  }

  SHARDSTEP_INLINE static __m128i narrow(fp16 /*type*/, native value) {
    __m128i narrowed;
    asm("vcvtps2ph {$0, %1, %0|%0, %1, 0}" : "=x"(narrowed) : "x"(value.data));  // 0: to nearest
    return narrowed;
  }

 private:
  SHARDSTEP_INLINE static __m256 in_order(__m256 shuffled) {
    return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(shuffled), 0xd8));
  }
  SHARDSTEP_INLINE static __m128i load_halves(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i_u*>(from));
  }
};

/// Sixteen lanes, a cache line of floats, in two vectors. Their long chains of dependent operations
/// then run side by side, and they share the packing to bf16.
struct avx2_ops {
  /// The operations for what is left of a tensor after its last whole cache line.
  using remainder_ops = avx2_single_ops;
  using one = avx2_single_ops;

  struct native {
    one::native low, high;
  };
  struct mask {
    one::mask low, high;
  };
  using integers = registers<one::word_vector, 2>;
  static constexpr std::size_t width = 2 * one::width;

  SHARDSTEP_INLINE static native broadcast(float value) {
    return {one::broadcast(value), one::broadcast(value)};
  }
  template <element_type T>
  SHARDSTEP_INLINE static native load(const T* from) {
    return {one::load(from), one::load(from + one::width)};
  }
  SHARDSTEP_INLINE static void store(float* to, native value) {
    one::store(to, value.low);
    one::store(to + one::width, value.high);
  }
  template <half_type Half>
  SHARDSTEP_INLINE static void store(Half* to, native value) {
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(to), narrow<Half>(value));
  }
  template <half_type Half>
  SHARDSTEP_INLINE static void stream(Half* to, native value) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), narrow<Half>(value));
  }
  SHARDSTEP_INLINE static void stream_bytes(void* to, const void* from, std::size_t bytes) {
    for (std::size_t k = 0; k < bytes / sizeof(__m256i); ++k) {
      _mm256_stream_si256(static_cast<__m256i*>(to) + k, static_cast<const __m256i*>(from)[k]);
    }
  }
  SHARDSTEP_INLINE static void fence() { _mm_sfence(); }

  SHARDSTEP_INLINE static native add(native a, native b) {
    return {one::add(a.low, b.low), one::add(a.high, b.high)};
  }
  SHARDSTEP_INLINE static native subtract(native a, native b) {
    return {one::subtract(a.low, b.low), one::subtract(a.high, b.high)};
  }
  SHARDSTEP_INLINE static native multiply(native a, native b) {
    return {one::multiply(a.low, b.low), one::multiply(a.high, b.high)};
  }
  SHARDSTEP_INLINE static native divide(native a, native b) {
    return {one::divide(a.low, b.low), one::divide(a.high, b.high)};
  }
  SHARDSTEP_INLINE static native sqrt(native a) { return {one::sqrt(a.low), one::sqrt(a.high)}; }
  SHARDSTEP_INLINE static native abs(native a) { return {one::abs(a.low), one::abs(a.high)}; }
  SHARDSTEP_INLINE static mask less(native a, native b) {
    return {one::less(a.low, b.low), one::less(a.high, b.high)};
  }
  SHARDSTEP_INLINE static native select(mask condition, native a, native b) {
    return {one::select(condition.low, a.low, b.low), one::select(condition.high, a.high, b.high)};
  }
  SHARDSTEP_INLINE static float sum_by_halves(native value) {
    return sum_eight_by_halves(one::add(value.low, value.high));
  }

  SHARDSTEP_INLINE static integers to_bits(const native& value) {
    return {one::to_bits(value.low).at[0], one::to_bits(value.high).at[0]};
  }
  SHARDSTEP_INLINE static native from_bits(integers bits) {
    return {one::from_bits({bits.at[0]}), one::from_bits({bits.at[1]})};
  }
  template <narrow_integer T>
  SHARDSTEP_INLINE static integers load_integers(const void* from) {
    return {one::load_integers<T>(from).at[0],
            one::load_integers<T>(static_cast<const T*>(from) + one::width).at[0]};
  }
  template <narrow_integer T>
  SHARDSTEP_INLINE static void store_integers(void* to, integers value) {
    const __m256i halves = pack_halves(__m256i(value.at[0]), __m256i(value.at[1]));
    if constexpr (sizeof(T) == 2) {
      _mm256_storeu_si256(static_cast<__m256i_u*>(to), halves);
    } else {
      _mm_storeu_si128(
          static_cast<__m128i_u*>(to),
          _mm_packus_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
    }
  }
  SHARDSTEP_INLINE static std::uint32_t largest(integers value) {
    return largest_of_eight(_mm256_max_epu32(__m256i(value.at[0]), __m256i(value.at[1])));
  }
  SHARDSTEP_INLINE static integers zero_without(integers value, std::uint32_t bits) {
    return {one::zero_without({value.at[0]}, bits).at[0],
            one::zero_without({value.at[1]}, bits).at[0]};
  }

 private:
  /// Packing interleaves the two vectors' halves, and the permutation undoes that.
  SHARDSTEP_INLINE static __m256i pack_halves(__m256i low, __m256i high) {
    return _mm256_permute4x64_epi64(_mm256_packus_epi32(low, high), 0xd8);
  }

  template <half_type Half>
  SHARDSTEP_INLINE static __m256i narrow(native value) {
    if constexpr (std::is_same_v<Half, bf16>) {
      if (_mm256_movemask_ps(_mm256_cmp_ps(value.low, value.high, _CMP_UNORD_Q)) == 0) [[likely]] {
        return pack_halves(one::round_to_bf16(value.low), one::round_to_bf16(value.high));
      }
    }
    return _mm256_set_m128i(one::narrow(Half{}, value.high), one::narrow(Half{}, value.low));
  }
};

}  // namespace shardstep::detail

#endif
