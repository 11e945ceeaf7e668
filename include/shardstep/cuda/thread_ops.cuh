#pragma once

// The operations behind `lanes` for one GPU thread.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/core/lanes.hpp>
#include <shardstep/core/scalar_ops.hpp>

namespace shardstep::detail {

inline constexpr std::size_t access_bytes = 16;

/// What one load or store instruction moves.
struct __attribute__((aligned(access_bytes), may_alias)) gpu_word {
  std::uint32_t x, y, z, w;
};

/// nvcc can split a plain assignment into narrow stores. The address is generic, not global as in
/// __stwb, because it may be in shared memory.
SHARDSTEP_INLINE void store_whole(gpu_word* to, gpu_word word) {
#if defined(__CUDA_ARCH__)
  asm volatile("st.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
               : "memory");
#else
  *to = word;
#endif
}

/// What one load or store of eight one-byte values moves.
struct __attribute__((aligned(access_bytes / 2), may_alias)) gpu_half_word {
  std::uint64_t bits;
};

SHARDSTEP_INLINE void store_whole(gpu_half_word* to, gpu_half_word word) { *to = word; }

/// One GPU thread's arithmetic on one float. The intrinsics round correctly whatever -fmad,
/// -prec-div and -prec-sqrt say.
struct gpu_scalar_ops : scalar_ops<void> {
#if defined(__CUDA_ARCH__)
  SHARDSTEP_INLINE static float add(float a, float b) { return __fadd_rn(a, b); }
  SHARDSTEP_INLINE static float subtract(float a, float b) { return __fsub_rn(a, b); }
  SHARDSTEP_INLINE static float sqrt(float a) { return __fsqrt_rn(a); }
#endif

  // CUDA's conversions are one instruction each, and have the same results on the host.
  using scalar_ops::load;
  using scalar_ops::store;
  SHARDSTEP_INLINE static float load(const fp16* from) {
    return __half2float(__half(__half_raw{from->bits()}));
  }
  SHARDSTEP_INLINE static void store(fp16* to, float value) {
    *to = fp16::from_bits(__half_raw(__float2half_rn(value)).x);
  }
  SHARDSTEP_INLINE static void store(bf16* to, float value) {
    *to = bf16::from_bits(__nv_bfloat16_raw(__float2bfloat16_rn(value)).x);
  }
};

/// `Width` consecutive floats in one thread's registers. Memory moves 16 bytes at a time, or 8
/// for 8-bit values, and addresses must be multiples of that.
template <std::size_t Width>
struct gpu_vector_ops {
  template <class T>
  struct values {
    T at[Width];
  };
  using native = values<float>;
  using mask = values<bool>;
  using integers = registers<std::uint32_t, Width>;
  using one = gpu_scalar_ops;
  static constexpr std::size_t width = Width;

  SHARDSTEP_INLINE static native broadcast(float value) {
    return each([&](std::size_t /*k*/) { return value; });
  }

  template <element_type T>
  SHARDSTEP_INLINE static native load(const T* from) {
    const values<T> elements = read<T>(from);
    return each([&](std::size_t k) { return one::load(&elements.at[k]); });
  }

  template <element_type T>
  SHARDSTEP_INLINE static void store(T* to, native value) {
    values<T> elements;
    for (std::size_t k = 0; k < Width; ++k) {
      one::store(&elements.at[k], value.at[k]);
    }
    write(to, elements);
  }

  SHARDSTEP_INLINE static integers to_bits(native value) {
    return __builtin_bit_cast(integers, value);
  }
  SHARDSTEP_INLINE static native from_bits(integers bits) {
    return __builtin_bit_cast(native, bits);
  }

  template <narrow_integer T>
  SHARDSTEP_INLINE static integers load_integers(const void* from) {
    const values<T> elements = read<T>(from);
    return __builtin_bit_cast(
        integers, each([&](std::size_t k) { return static_cast<std::uint32_t>(elements.at[k]); }));
  }
  template <narrow_integer T>
  SHARDSTEP_INLINE static void store_integers(void* to, integers value) {
    write(to, each([&](std::size_t k) { return static_cast<T>(value.at[k]); }));
  }
  SHARDSTEP_INLINE static std::uint32_t largest(integers value) {
    std::uint32_t top = 0;
    for (const std::uint32_t word : value.at) {
      top = top < word ? word : top;
    }
    return top;
  }

  SHARDSTEP_INLINE static native add(native a, native b) {
    return each([&](std::size_t k) { return one::add(a.at[k], b.at[k]); });
  }
  SHARDSTEP_INLINE static native subtract(native a, native b) {
    return each([&](std::size_t k) { return one::subtract(a.at[k], b.at[k]); });
  }
  SHARDSTEP_INLINE static native multiply(native a, native b) {
    return each([&](std::size_t k) { return one::multiply(a.at[k], b.at[k]); });
  }
  SHARDSTEP_INLINE static native divide(native a, native b) {
    return each([&](std::size_t k) { return one::divide(a.at[k], b.at[k]); });
  }
  SHARDSTEP_INLINE static native sqrt(native a) {
    return each([&](std::size_t k) { return one::sqrt(a.at[k]); });
  }
  SHARDSTEP_INLINE static native abs(native a) {
    return each([&](std::size_t k) { return one::abs(a.at[k]); });
  }
  SHARDSTEP_INLINE static mask less(native a, native b) {
    return each([&](std::size_t k) { return a.at[k] < b.at[k]; });
  }
  SHARDSTEP_INLINE static native select(mask condition, native a, native b) {
    return each([&](std::size_t k) { return condition.at[k] ? a.at[k] : b.at[k]; });
  }
  SHARDSTEP_INLINE static float sum_by_halves(native a) {
    if constexpr (Width == 1) {
      return a.at[0];
    } else {
      using half = gpu_vector_ops<Width / 2>;
      typename half::native sums;
      for (std::size_t k = 0; k < Width / 2; ++k) {
        sums.at[k] = one::add(a.at[k], a.at[k + Width / 2]);
      }
      return half::sum_by_halves(sums);
    }
  }

 private:
  template <class T>
  struct packed {
    using word = std::conditional_t<Width * sizeof(T) < access_bytes, gpu_half_word, gpu_word>;
    static constexpr std::size_t count = Width * sizeof(T) / sizeof(word);

    word at[count];
  };

  template <class T>
  SHARDSTEP_INLINE static values<T> read(const void* from) {
    packed<T> raw;
    for (std::size_t w = 0; w < packed<T>::count; ++w) {
      raw.at[w] = static_cast<const typename packed<T>::word*>(from)[w];
    }
    return __builtin_bit_cast(values<T>, raw);
  }

  template <class T>
  SHARDSTEP_INLINE static void write(void* to, values<T> elements) {
    const auto raw = __builtin_bit_cast(packed<T>, elements);
    for (std::size_t w = 0; w < packed<T>::count; ++w) {
      store_whole(static_cast<typename packed<T>::word*>(to) + w, raw.at[w]);
    }
  }

  template <class Compute>
  SHARDSTEP_INLINE static auto each(Compute compute) {
    values<decltype(compute(0))> result;
    for (std::size_t k = 0; k < Width; ++k) {
      result.at[k] = compute(k);
    }
    return result;
  }
};

using gpu_scalar_lane = lanes<gpu_scalar_ops>;

/// The fewest elements that make every access to each of these types 16 bytes wide.
template <class... Elements>
using gpu_vector_lane = lanes<gpu_vector_ops<((sizeof(Elements) != sizeof(float)) || ...) ? 8 : 4>>;

SHARDSTEP_INLINE bool is_vector_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % access_bytes == 0;
}

}  // namespace shardstep::detail
