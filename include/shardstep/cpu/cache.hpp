#pragma once

// What the CPU device assumes about caches. It affects speed, never results.

#include <cstddef>
#include <cstdint>

#include <shardstep/core/attributes.hpp>

namespace shardstep::detail {

inline constexpr std::size_t cache_line_bytes = 64;
inline constexpr std::size_t floats_per_line = cache_line_bytes / sizeof(float);

/// A call on this many elements, about 32 MiB of buffers, is taken to run from main memory. A
/// smaller call neither prefetches, which would only cost time, nor bypasses the cache, where the
/// next forward pass may find the 16-bit weights.
inline constexpr std::size_t elements_beyond_cache = std::size_t{1} << 21U;

/// Streaming stores need an aligned start and a fence at the end. They are worth that on a stretch
/// of at least this many elements.
inline constexpr std::size_t long_stretch = std::size_t{1} << 15U;

SHARDSTEP_INLINE bool starts_cache_line(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % cache_line_bytes == 0;
}

/// Starts loading a line into cache `Level`, for use `Distance` elements later.
///
/// Not a lambda: GCC deletes a call to a function that only prefetches, unless it inlines it first.
template <int Level, std::size_t Distance>
struct prefetch {
  static constexpr std::size_t distance = Distance;

  SHARDSTEP_INLINE void operator()([[maybe_unused]] const void* address) const {
#if !defined(__CUDA_ARCH__)
    __builtin_prefetch(address, 0, 4 - Level);
#endif
  }
};

/// For lists of short tensors: far enough ahead to cover a page walk and a miss. It loads into the
/// second-level cache, which is faster for such lists than the first.
using far_prefetch = prefetch<2, 512>;

/// For a long stretch, which the hardware's own prefetcher already brings into an outer cache.
using near_prefetch = prefetch<1, 256>;

/// For arrays of one or two bytes an element.
using narrow_prefetch = prefetch<1, 512>;

/// For a pass that only reads: a page ahead, since Intel's own prefetcher stops at the end of one.
template <class T>
using page_prefetch = prefetch<1, 4096 / sizeof(T)>;

}  // namespace shardstep::detail
