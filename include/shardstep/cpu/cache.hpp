#pragma once

// What the CPU device assumes about caches. It affects speed, never results.

#include <cstddef>
#include <cstdint>

#include <shardstep/core/attributes.hpp>

namespace shardstep::detail {

inline constexpr std::size_t cache_line_bytes = 64;
inline constexpr std::size_t floats_per_line = cache_line_bytes / sizeof(float);

/// A call on this many elements, about 32 MiB of buffers, is taken to run from main memory. A
/// smaller call does not bypass the cache, where the next forward pass may find the 16-bit weights.
inline constexpr std::size_t elements_beyond_cache = std::size_t{1} << 21U;

/// Streaming stores need an aligned start and a fence at the end. They are worth that on a stretch
/// of at least this many elements.
inline constexpr std::size_t long_stretch = std::size_t{1} << 15U;

/// Arrays that are streamed side by side start multiples of this apart, so that their equal indices
/// fall in different cache sets at every level.
inline constexpr std::size_t stagger_step = 4096 + (5 * cache_line_bytes);

SHARDSTEP_INLINE bool starts_cache_line(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % cache_line_bytes == 0;
}

/// How a kernel asks for memory before it needs it. What pays differs from one CPU to the next, so
/// cpu/prefetch_tuner.hpp measures it.
///
/// Not a lambda: GCC deletes a call to a function that only prefetches, unless it inlines it first.
struct prefetch {
  /// The cache to load into, 1 or 2. With 0, kernels never call it, and leave all to the hardware.
  std::uint32_t level = 0;
  /// How far ahead, in the widest array.
  std::uint32_t bytes = 0;

  SHARDSTEP_INLINE void operator()([[maybe_unused]] const void* address) const {
#if !defined(__CUDA_ARCH__)
    if (level == 1) {
      __builtin_prefetch(address, 0, 3);
    } else {
      __builtin_prefetch(address, 0, 2);
    }
#endif
  }
};

}  // namespace shardstep::detail
