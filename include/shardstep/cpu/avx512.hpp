#pragma once

// The operations behind `lanes` on AVX-512.

#if defined(__AVX512F__)

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <immintrin.h>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/core/half.hpp>
#include <shardstep/core/words.hpp>
#include <shardstep/cpu/avx2.hpp>
#include <shardstep/cpu/xsimd_ops.hpp>

namespace shardstep::detail {

using sixteen_words = std::uint32_t __attribute__((vector_size(64)));

/// Sixteen lanes, with AVX-512F alone. The AVX512_BF16 conversion is of no use: it flushes
/// subnormals, so its bits differ from every other ISA's.
///
/// Intrinsics are called with a full zeroing mask, which compiles to the unmasked instruction. The
/// unmasked ones make GCC 12 report an uninitialised value in the user's build (GCC bug 105593).
struct avx512_ops : xsimd_ops<xsimd::avx512f, sixteen_words> {
  using one = avx512_ops;
  using xsimd_ops::load;
  using xsimd_ops::store;

  SHARDSTEP_INLINE static native load(const bf16* from) {
    const __m512i widened = _mm512_maskz_cvtepu16_epi32(all, load_halves(from));
    return _mm512_castsi512_ps(_mm512_maskz_slli_epi32(all, widened, 16));
  }

  SHARDSTEP_INLINE static native load(const fp16* from) {
    return _mm512_maskz_cvtph_ps(all, load_halves(from));
  }

  template <half_type Half>
  SHARDSTEP_INLINE static void store(Half* to, native value) {
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(to), narrow(Half{}, value));
  }

  template <half_type Half>
  SHARDSTEP_INLINE static void stream(Half* to, native value) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), narrow(Half{}, value));
  }
  SHARDSTEP_INLINE static void stream_bytes(void* to, const void* from, std::size_t bytes) {
    for (std::size_t k = 0; k < bytes / sizeof(__m512i); ++k) {
      _mm512_stream_si512(static_cast<__m512i*>(to) + k, static_cast<const __m512i*>(from)[k]);
    }
  }
  SHARDSTEP_INLINE static void fence() { _mm_sfence(); }

  /// The even and the odd lanes of two vectors end to end.
  SHARDSTEP_INLINE static native evens(native a, native b) {
    return _mm512_permutex2var_ps(a, __m512i(even_lanes()), b);
  }
  SHARDSTEP_INLINE static native odds(native a, native b) {
    return _mm512_permutex2var_ps(a, __m512i(even_lanes() + 1), b);
  }

  SHARDSTEP_INLINE static native sqrt(native a) { return _mm512_maskz_sqrt_ps(all, a); }

  SHARDSTEP_INLINE static float sum_by_halves(native value) {
    const __m512d pairs = _mm512_castps_pd(value);
    return sum_eight_by_halves(
        _mm256_add_ps(_mm256_castpd_ps(_mm512_maskz_extractf64x4_pd(0xf, pairs, 0)),
                      _mm256_castpd_ps(_mm512_maskz_extractf64x4_pd(0xf, pairs, 1))));
  }

  template <narrow_integer T>
  SHARDSTEP_INLINE static integers load_integers(const void* from) {
    __m512i wide;
    if constexpr (sizeof(T) == 2) {
      wide = std::is_signed_v<T> ? _mm512_maskz_cvtepi16_epi32(all, load_halves(from))
                                 : _mm512_maskz_cvtepu16_epi32(all, load_halves(from));
    } else {
      const __m128i bytes = _mm_loadu_si128(static_cast<const __m128i_u*>(from));
      wide = std::is_signed_v<T> ? _mm512_maskz_cvtepi8_epi32(all, bytes)
                                 : _mm512_maskz_cvtepu8_epi32(all, bytes);
    }
    return {word_vector(wide)};
  }

  template <narrow_integer T>
  SHARDSTEP_INLINE static void store_integers(void* to, integers value) {
    const auto wide = __m512i(value.at[0]);
    if constexpr (sizeof(T) == 2) {
      _mm256_storeu_si256(static_cast<__m256i_u*>(to), _mm512_maskz_cvtepi32_epi16(all, wide));
    } else {
      _mm_storeu_si128(static_cast<__m128i_u*>(to), _mm512_maskz_cvtepi32_epi8(all, wide));
    }
  }

  SHARDSTEP_INLINE static std::uint32_t largest(integers value) {
    const auto wide = __m512i(value.at[0]);
    return largest_of_eight(_mm256_max_epu32(_mm512_maskz_extracti64x4_epi64(0xf, wide, 0),
                                             _mm512_maskz_extracti64x4_epi64(0xf, wide, 1)));
  }

  SHARDSTEP_INLINE static bool any(integers value, std::uint32_t bits) {
    return having(value, bits) != 0;
  }
  SHARDSTEP_INLINE static integers zero_without(integers value, std::uint32_t bits) {
    return {word_vector(_mm512_maskz_mov_epi32(having(value, bits), __m512i(value.at[0])))};
  }

 private:
  static constexpr __mmask16 all = 0xffff;

  SHARDSTEP_INLINE static __mmask16 having(integers value, std::uint32_t bits) {
    return _mm512_test_epi32_mask(__m512i(value.at[0]), __m512i(word_vector{} + bits));
  }

  SHARDSTEP_INLINE static word_vector even_lanes() {
    return word_vector{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  }

  /// The same arithmetic as `bf16(float)`.
  SHARDSTEP_INLINE static __m256i narrow(bf16 /*type*/, native value) {
    const __m512i bits = _mm512_castps_si512(value);
    const __m512i odd = _mm512_and_si512(upper_halves(bits), _mm512_set1_epi32(1));
    const __m512i rounded =
        _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
    const __mmask16 is_nan = _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q);
    const __m512i chosen =
        _mm512_mask_or_epi32(rounded, is_nan, bits, _mm512_set1_epi32(0x0040'0000));
    return _mm512_maskz_cvtepi32_epi16(all, upper_halves(chosen));
  }

  SHARDSTEP_INLINE static __m256i narrow(fp16 /*type*/, native value) {
    return _mm512_maskz_cvtps_ph(all, value, _MM_FROUND_TO_NEAREST_INT);
  }

  SHARDSTEP_INLINE static __m512i upper_halves(__m512i bits) {
    return _mm512_maskz_srli_epi32(all, bits, 16);
  }
  SHARDSTEP_INLINE static __m256i load_halves(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i_u*>(from));
  }
};

}  // namespace shardstep::detail

#endif
