#pragma once

// Which rank owns which elements of a layout.

#include <memory>
#include <vector>

#include <shardstep/zero/layout.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/stage.hpp>

namespace shardstep {
namespace detail {
class placement;
}  // namespace detail

/// A layout divided among ranks, as one of them sees it. It holds no arrays, and is cheap to copy.
class partition {
 public:
  /// Throws `usage_error` unless `rank` is one of `world_size`. Not collective.
  partition(shardstep::layout model, zero_stage stage, int rank, int world_size,
            const bucket_options& buckets = {});

  /// What it was built from.
  [[nodiscard]] const shardstep::layout& layout() const;
  [[nodiscard]] zero_stage stage() const { return stage_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int world_size() const { return world_size_; }

  /// The elements of `tensor` in the slice of `rank`. The ranks' ranges tile the tensor, in order.
  [[nodiscard]] index_range slice_of(tensor_id tensor, int rank) const;

  /// What this rank updates, in layout order: its slices of the trained tensors, or all of them at
  /// stage 0. No piece is empty.
  [[nodiscard]] std::vector<piece> owned_pieces() const;

  friend const detail::placement& placement_of(const partition& split) { return *split.placement_; }

 private:
  zero_stage stage_;
  int rank_;
  int world_size_;
  std::shared_ptr<const detail::placement> placement_;
};

}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_ZERO)
#include <shardstep/zero/detail/geometry/partition.ipp>
#endif
