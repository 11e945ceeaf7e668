#pragma once

// A partition is the public face of a placement.

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include <shardstep/zero/detail/geometry/placement.hpp>
#include <shardstep/zero/partition.hpp>

namespace shardstep {
namespace detail {

inline std::size_t checked_rank(int rank, int world_size) {
  if (rank < 0 || rank >= world_size) {
    fail("there is no rank ", rank, " of ", world_size, "; ranks count from 0");
  }
  return static_cast<std::size_t>(rank);
}

}  // namespace detail

SHARDSTEP_DETAIL_BODY partition::partition(shardstep::layout model, zero_stage stage, int rank,
                                           int world_size, const bucket_options& buckets)
    : stage_(stage),
      rank_(rank),
      world_size_(world_size),
      placement_(std::make_shared<const detail::placement>(
          std::move(model), stage, detail::checked_rank(rank, world_size),
          static_cast<std::size_t>(world_size), buckets)) {}

SHARDSTEP_DETAIL_BODY const layout& partition::layout() const { return placement_->model; }

SHARDSTEP_DETAIL_BODY index_range partition::slice_of(tensor_id tensor, int rank) const {
  return placement_->piece_of(tensor, detail::checked_rank(rank, world_size_)).range;
}

SHARDSTEP_DETAIL_BODY std::vector<piece> partition::owned_pieces() const {
  std::vector<piece> pieces;
  for (const tensor_id tensor : layout().tensors()) {
    const tensor_spec& spec = layout().tensor(tensor);
    const index_range range =
        stage_.shards_states() ? slice_of(tensor, rank_) : index_range{0, spec.size()};
    if (!spec.frozen && !range.empty()) {
      pieces.push_back({tensor, range});
    }
  }
  return pieces;
}

}  // namespace shardstep
