#pragma once

// The arithmetic of a gradient reduction: the mean of the ranks' arrays, in a fixed order.

#include <cstddef>
#include <cstdint>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/float_math.hpp>

namespace shardstep::detail {

/// The arrays are added from first to last within each `group` of so many, and the groups' sums
/// likewise. The total is divided by `divisor`, or if that is 0 by the number of arrays.
struct sum_order {
  std::size_t group = SIZE_MAX;
  std::size_t divisor = 0;
};

/// `count` arrays, `stride` elements apart: one from each rank. If `own_index` is below `count`,
/// that array is read from `own` instead, which saves copying this rank's own data.
template <class T>
struct stacked_arrays {
  const T* first;
  std::size_t stride;
  std::size_t count;
  std::size_t own_index = SIZE_MAX;
  const T* own = nullptr;
  sum_order order{};

  [[nodiscard]] SHARDSTEP_INLINE const T* array(std::size_t index) const {
    return index == own_index ? own : first + (index * stride);
  }
};

/// `count` arrays of `T`, anywhere in memory.
template <class T>
struct listed_arrays {
  const void* const* starts;
  std::size_t count;
  sum_order order{};

  [[nodiscard]] SHARDSTEP_INLINE const T* array(std::size_t index) const {
    return static_cast<const T*>(starts[index]);
  }
};

/// Sets `Count` lanes to the sum at `i` of the group of arrays that starts at `first`.
template <class Lane, std::size_t Count, class Arrays>
SHARDSTEP_INLINE void sum_group(Lane (&sums)[Count], const Arrays& from, std::size_t first,
                                std::size_t i) {
  SHARDSTEP_DETAIL_UNROLL
  for (std::size_t n = 0; n < Count; ++n) {
    sums[n] = Lane::load(from.array(first) + i + (n * Lane::width));
  }
  const std::size_t end = from.order.group < from.count ? first + from.order.group : from.count;
  for (std::size_t array = first + 1; array < end; ++array) {
    SHARDSTEP_DETAIL_UNROLL
    for (std::size_t n = 0; n < Count; ++n) {
      sums[n] += Lane::load(from.array(array) + i + (n * Lane::width));
    }
  }
}

/// Stores in `result` the mean of the arrays at `i`, for `Count` lanes. It adds what `earlier` has
/// there, unless that is null. They are summed in fp32, and rounded once.
template <class Lane, std::size_t Count, class Arrays, class To>
SHARDSTEP_INLINE void average_into(To* result, const Arrays& from, std::size_t i,
                                   const To* earlier) {
  Lane sums[Count];
  sum_group(sums, from, 0, i);
  for (std::size_t first = from.order.group; first < from.count; first += from.order.group) {
    Lane partial[Count];
    sum_group(partial, from, first, i);
    SHARDSTEP_DETAIL_UNROLL
    for (std::size_t n = 0; n < Count; ++n) {
      sums[n] += partial[n];
    }
  }
  // A power of two has an exact reciprocal, so the quicker product has the bits of the quotient.
  const std::size_t divisor = from.order.divisor != 0 ? from.order.divisor : from.count;
  const auto count = static_cast<float>(static_cast<int>(divisor));
  const bool is_power_of_two = (divisor & (divisor - 1)) == 0;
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
