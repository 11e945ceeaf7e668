#pragma once

// The positions that an array has room for, if it leaves some out.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <shardstep/core/blocks.hpp>

namespace shardstep::detail {

/// Runs of positions, which the array stores end to end.
class coverage {
 public:
  /// Every position.
  coverage() : runs_{{{0, SIZE_MAX}, 0}} {}

  /// The `ranges`, which ascend, each widened to multiples of `granule`. A position thus keeps its
  /// alignment to a granule, and no granule is shared by two that were far apart.
  coverage(const std::vector<index_range>& ranges, std::size_t granule) {
    for (const index_range range : ranges) {
      const index_range wide{range.begin / granule * granule, round_up(range.end, granule)};
      if (!runs_.empty() && wide.begin <= runs_.back().positions.end) {
        runs_.back().positions.end = wide.end;
      } else {
        runs_.push_back({wide, before(wide.begin)});
      }
    }
  }

  /// How many positions it has before this one, which for one that it has is where that is stored.
  [[nodiscard]] std::size_t before(std::size_t position) const {
    const auto next = std::partition_point(runs_.begin(), runs_.end(), [&](const run& each) {
      return each.positions.begin < position;
    });
    if (next == runs_.begin()) {
      return 0;
    }
    const run& last = *(next - 1);
    return last.start + (std::min(position, last.positions.end) - last.positions.begin);
  }

  /// Where it stores those of `positions` that it has.
  [[nodiscard]] index_range stored(index_range positions) const {
    return {before(positions.begin), before(positions.end)};
  }

 private:
  struct run {
    index_range positions;
    std::size_t start;
  };

  std::vector<run> runs_;
};

}  // namespace shardstep::detail
