#pragma once

// Index ranges, and how tensors are divided among threads and ranks in whole blocks.

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/error.hpp>

namespace shardstep {

/// Tensors are divided among threads and ranks only at multiples of this many elements, so that
/// a result for one block, such as its sum of squares, is the same whoever computes it.
inline constexpr std::size_t block_size = 256;

namespace detail {

SHARDSTEP_INLINE constexpr std::size_t divide_up(std::size_t value, std::size_t divisor) {
  return (value / divisor) + (value % divisor != 0 ? 1 : 0);
}
SHARDSTEP_INLINE constexpr std::size_t round_up(std::size_t value, std::size_t multiple) {
  return divide_up(value, multiple) * multiple;
}

}  // namespace detail

/// The indices [begin, end).
struct index_range {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] constexpr std::size_t size() const { return end - begin; }
  [[nodiscard]] constexpr bool empty() const { return begin == end; }

  /// The indices in both ranges.
  [[nodiscard]] constexpr index_range clipped_to(index_range other) const {
    const std::size_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }

  friend constexpr bool operator==(index_range, index_range) = default;
};

/// One of `count` nearly equal shares of some work.
struct part {
  std::size_t index = 0;
  std::size_t count = 1;

  /// This part's share of `size` elements, cut on block boundaries.
  [[nodiscard]] constexpr index_range of(std::size_t size) const {
    if (index >= count) {
      detail::fail("there is no part ", index, " of ", count, "; parts count from 0");
    }
    const std::size_t blocks = detail::divide_up(size, block_size);
    const auto start = [&](std::size_t i) {
      const std::size_t block = (i * (blocks / count)) + std::min(i, blocks % count);
      return block == blocks ? size : block * block_size;
    };
    return {start(index), start(index + 1)};
  }
};

namespace detail {

/// Calls `visit(chunk)` for consecutive chunks of `range`, of at most `longest`.
template <class Visit>
void for_each_chunk(index_range range, std::size_t longest, Visit visit) {
  for (std::size_t begin = range.begin; begin < range.end; begin += longest) {
    visit(index_range{begin, begin + std::min(longest, range.end - begin)});
  }
}

/// Arrays laid end to end, each padded to whole blocks, so that a list splits like one array.
class block_sequence {
 public:
  void push_back(std::size_t size) { spans_.push_back({padded_size(), padded_size() + size}); }

  /// Lengthens the last array.
  void grow(std::size_t size) { spans_.back().end += size; }

  [[nodiscard]] std::size_t padded_size() const {
    return spans_.empty() ? 0 : round_up(spans_.back().end, block_size);
  }

  /// Where each array lies in the sequence.
  [[nodiscard]] const std::vector<index_range>& spans() const { return spans_; }

  /// Calls `visit(array, range within it)` for each non-empty stretch in `mine`, a range of the
  /// sequence.
  template <class Visit>
  void for_each_in(index_range mine, Visit visit) const {
    auto span = std::partition_point(spans_.begin(), spans_.end(),
                                     [&](index_range s) { return s.end <= mine.begin; });
    for (; span != spans_.end() && span->begin < mine.end; ++span) {
      if (const index_range both = span->clipped_to(mine); !both.empty()) {
        visit(static_cast<std::size_t>(span - spans_.begin()),
              index_range{both.begin - span->begin, both.end - span->begin});
      }
    }
  }

 private:
  std::vector<index_range> spans_;
};

/// Arrays anywhere in memory, which are divided among threads as if they were one array.
template <class T>
struct span_list {
  std::vector<T*> starts;
  block_sequence blocks;

  void push_back(std::span<T> array) {
    starts.push_back(array.data());
    blocks.push_back(array.size());
  }

  /// As `push_back`, but an array that carries on from whole blocks of the last one is joined to
  /// it. The blocks stay the same, and there are fewer arrays to visit.
  void extend(std::span<T> array) {
    const std::size_t last = starts.empty() ? 0 : blocks.spans().back().size();
    if (last > 0 && last % block_size == 0 && starts.back() + last == array.data()) {
      blocks.grow(array.size());
    } else if (!array.empty()) {
      push_back(array);
    }
  }

  /// Calls `visit(span)` for each non-empty stretch that belongs to `share`.
  template <class Visit>
  void for_each_in(part share, Visit visit) const {
    blocks.for_each_in(share.of(blocks.padded_size()), [&](std::size_t array, index_range range) {
      visit(std::span<T>{starts[array] + range.begin, range.size()});
    });
  }
};

}  // namespace detail
}  // namespace shardstep
