#pragma once

// How the ranks of a job are arranged in replicas and groups. This is arithmetic only. See "Groups
// and replicas" in docs/design-notes.md.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <span>

#include <shardstep/comm/detail/transport.hpp>
#include <shardstep/zero/options.hpp>

namespace shardstep::detail {

/// A replica is `shards` consecutive ranks, and a group some consecutive ranks of a replica.
struct topology {
  topology() = default;

  /// `hosts` has a number for each rank's host. The options have been checked. Without `has_teams`,
  /// a transfer among some ranks costs as much as one among all.
  topology(std::size_t own_rank, std::span<const std::uint64_t> hosts, const zero_options& options,
           bool has_teams)
      : rank(own_rank),
        ranks(hosts.size()),
        shards(ranks / static_cast<std::size_t>(options.replicas)),
        is_group_chosen(options.group_size > 0) {
    std::map<std::uint64_t, std::size_t> ranks_on;
    for (const std::uint64_t host : hosts) {
      ++ranks_on[host];
    }
    one_host = ranks_on.size() == 1;
    ranks_on_host = ranks_on[hosts[rank]];
    std::size_t size = shards;
    for (const auto& [host, count] : ranks_on) {
      size = std::gcd(size, count);
    }
    size = is_group_chosen ? std::min(static_cast<std::size_t>(options.group_size), shards) : size;
    sum_group = built_group = size == 1 ? shards : size;  // Groups of one add in the same order.
    for (std::size_t other = 0; other < ranks; ++other) {
      groups_span_hosts = groups_span_hosts || hosts[other] != hosts[other - (other % built_group)];
    }
    sends_by_group = has_teams && built_group < shards && !groups_span_hosts;
  }

  [[nodiscard]] std::size_t replicas() const { return ranks / shards; }

  [[nodiscard]] team everyone() const { return {rank, 1, ranks}; }
  /// The ranks of this replica, and those in all replicas that hold this rank's slices.
  [[nodiscard]] team replica() const { return {rank, 1, shards}; }
  [[nodiscard]] team across_replicas() const { return {rank, shards, replicas()}; }
  /// The ranks of this group, and those that have this rank's place in each of the replica's
  /// groups.
  [[nodiscard]] team group() const { return {rank, 1, built_group}; }
  [[nodiscard]] team across_groups() const { return {rank, built_group, shards / built_group}; }

  std::size_t rank = 0;
  std::size_t ranks = 1;
  std::size_t shards = 1;
  /// Whether the caller set the size of a group.
  bool is_group_chosen = false;
  /// The size of a group as the optimizer was built, and in sums now, which a load may change.
  std::size_t built_group = 1;
  std::size_t sum_group = 1;
  bool one_host = true;
  /// On this rank's host, itself included.
  std::size_t ranks_on_host = 1;
  bool groups_span_hosts = false;
  /// Whether data goes in two steps, within groups and across them, and not straight to each rank.
  bool sends_by_group = false;
  /// Whether the transport adds the gradients.
  bool is_native = false;
};

}  // namespace shardstep::detail
