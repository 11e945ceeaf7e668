#pragma once

// The arithmetic of a gradient reduction: the mean of the ranks' arrays, in rank order.

#include <cstddef>
#include <cstdint>

#include <shardstep/core/attributes.hpp>

namespace shardstep::detail {

/// `count` arrays, `stride` elements apart: one from each rank. If `own_index` is below `count`,
/// that array is read from `own` instead, which saves copying this rank's own data.
template <class T>
struct stacked_arrays {
  const T* first;
  std::size_t stride;
  std::size_t count;
  std::size_t own_index = SIZE_MAX;
  const T* own = nullptr;

  [[nodiscard]] SHARDSTEP_INLINE const T* array(std::size_t index) const {
    return index == own_index ? own : first + (index * stride);
  }
};

/// Stores the mean of the arrays at `i`, or adds it to what is there. They are summed in fp32 from
/// first to last, and the result is rounded once.
template <class Lane, class From, class To>
SHARDSTEP_INLINE void average_lanes(const stacked_arrays<From>& from, To* to, bool accumulate,
                                    std::size_t i) {
  Lane sum = Lane::load(from.array(0) + i);
  for (std::size_t array = 1; array < from.count; ++array) {
    sum += Lane::load(from.array(array) + i);
  }
  const Lane mean = sum / static_cast<float>(from.count);
  (accumulate ? Lane::load(to + i) + mean : mean).store(to + i);
}

}  // namespace shardstep::detail
