#pragma once

// The arithmetic of a gradient reduction: the mean of the ranks' arrays, in rank order.

#include <cstddef>
#include <cstdint>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/float_math.hpp>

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

/// `count` arrays of `T`, anywhere in memory.
template <class T>
struct listed_arrays {
  const void* const* starts;
  std::size_t count;

  [[nodiscard]] SHARDSTEP_INLINE const T* array(std::size_t index) const {
    return static_cast<const T*>(starts[index]);
  }
};

/// Stores in `result` the mean of the arrays at `i`, for `Count` lanes. It adds what `earlier` has
/// there, unless that is null. They are summed in fp32 from first to last, and rounded once.
template <class Lane, std::size_t Count, class Arrays, class To>
SHARDSTEP_INLINE void average_into(To* result, const Arrays& from, std::size_t i,
                                   const To* earlier) {
  Lane sums[Count];
  SHARDSTEP_DETAIL_UNROLL
  for (std::size_t n = 0; n < Count; ++n) {
    sums[n] = Lane::load(from.array(0) + i + (n * Lane::width));
  }
  for (std::size_t array = 1; array < from.count; ++array) {
    SHARDSTEP_DETAIL_UNROLL
    for (std::size_t n = 0; n < Count; ++n) {
      sums[n] += Lane::load(from.array(array) + i + (n * Lane::width));
    }
  }
  // A power of two has an exact reciprocal, so the quicker product has the bits of the quotient.
  const auto count = static_cast<float>(static_cast<int>(from.count));
  const bool is_power_of_two = (from.count & (from.count - 1)) == 0;
  const float reciprocal = float_from(0x7f00'0000U - bits_of(count));
  SHARDSTEP_DETAIL_UNROLL
  for (std::size_t n = 0; n < Count; ++n) {
    const Lane mean = is_power_of_two ? sums[n] * reciprocal : sums[n] / count;
    (earlier != nullptr ? Lane::load(earlier + i + (n * Lane::width)) + mean : mean)
        .store(result + (n * Lane::width));
  }
}

/// Stores the mean of the arrays at `i`, or adds it to what is there.
template <class Lane, class Arrays, class To>
SHARDSTEP_INLINE void average_lanes(const Arrays& from, To* to, bool accumulate, std::size_t i) {
  average_into<Lane, 1>(to + i, from, i, accumulate ? to : nullptr);
}

}  // namespace shardstep::detail
