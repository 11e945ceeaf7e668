#pragma once

// How the buffers that hold whole units are sized. This is arithmetic only.

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/zero/layout.hpp>

namespace shardstep::detail {

/// Buffers end to end, measured in elements. The largest units each have a dedicated one, and all
/// other units take turns in a pool whose buffers fit any of them. So one large embedding does not
/// set the size of every buffer, and no order of calls can leave a unit without one that fits.
class unit_buffers {
 public:
  unit_buffers() = default;

  /// `sizes` has each unit's elements, or 0 if it needs no buffer. It dedicates buffers so that the
  /// total is least for a pool of `pool_size`. The caller then adds the pool's buffers.
  unit_buffers(std::span<const std::size_t> sizes, std::size_t pool_size)
      : dedicated_(sizes.size()) {
    std::vector<std::size_t> sorted(sizes.begin(), sizes.end());
    std::ranges::sort(sorted, std::greater{});
    sorted.push_back(0);
    double least = 0;
    double larger = 0;  // A double, since a huge pool of huge units must not wrap round.
    for (std::size_t i = 0; i < sorted.size(); larger += static_cast<double>(sorted[i++])) {
      const double total = larger + static_cast<double>(pool_size) * static_cast<double>(sorted[i]);
      if (i == 0 || total < least) {
        least = total;
        largest_pooled_ = sorted[i];
      }
    }
    for (std::size_t unit = 0; unit < sizes.size(); ++unit) {
      if (sizes[unit] > largest_pooled_) {
        dedicated_[unit] = count();
        add(1, sizes[unit]);
      }
    }
    first_pooled_ = count();
  }

  void add(std::size_t buffers, std::size_t size) {
    for (std::size_t i = 0; i < buffers; ++i) {
      extents_.push_back({elements(), elements() + size});
    }
  }

  /// The size of the largest unit that has no buffer of its own.
  [[nodiscard]] std::size_t largest_pooled() const { return largest_pooled_; }

  // Buffers are numbered from 0, the dedicated ones first.

  [[nodiscard]] std::optional<std::size_t> dedicated_to(unit_id unit) const {
    return dedicated_[index_of(unit)];
  }
  [[nodiscard]] std::size_t first_pooled() const { return first_pooled_; }
  [[nodiscard]] std::size_t count() const { return extents_.size(); }
  [[nodiscard]] index_range extent(std::size_t buffer) const { return extents_[buffer]; }
  [[nodiscard]] std::size_t elements() const { return extents_.empty() ? 0 : extents_.back().end; }

 private:
  std::vector<std::optional<std::size_t>> dedicated_;
  std::vector<index_range> extents_;
  std::size_t largest_pooled_ = 0;
  std::size_t first_pooled_ = 0;
};

}  // namespace shardstep::detail
