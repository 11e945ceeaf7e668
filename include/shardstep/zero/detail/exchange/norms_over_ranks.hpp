#pragma once

// The norms of many tensors whose pieces lie on different ranks.

#include <cstddef>
#include <span>
#include <vector>

#include <shardstep/core/squared_norm.hpp>
#include <shardstep/zero/detail/geometry/topology.hpp>
#include <shardstep/zero/detail/lockstep/checked_queue.hpp>

namespace shardstep::detail {

/// Collective. Adds each of `mine` over the ranks of the first replica, exactly, and returns the
/// roots. Each rank adds a share of the list and then announces it, so a rank sends about as much
/// as it has, however many ranks there are.
inline std::vector<double> norms_over_ranks(const checked_queue& queue, const topology& ranks,
                                            std::vector<squared_norm> mine) {
  const std::size_t count = mine.size();
  const std::size_t share = divide_up(count, ranks.ranks);
  mine.resize(share * ranks.ranks);
  std::vector<squared_norm> parts(mine.size());
  std::vector<double> own(share);
  std::vector<double> all(mine.size());
  queue.communicate([&](communicator_ref everyone) {
    everyone.all_to_all(as_bytes(std::span{mine}), share * sizeof(squared_norm),
                        as_writable_bytes(std::span{parts}));
    for (std::size_t i = 0; i < share; ++i) {
      squared_norm sum;
      for (std::size_t rank = 0; rank < ranks.shards; ++rank) {
        sum += (rank == ranks.rank ? mine : parts)[(rank * share) + i];
      }
      own[i] = sum.norm();
    }
    everyone.all_gather(as_bytes(std::span{own}), as_writable_bytes(std::span{all}));
  });
  all.resize(count);
  return all;
}

}  // namespace shardstep::detail
