#pragma once

// How the ranks of one host come to map the same memory.

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <shardstep/comm/detail/rendezvous.hpp>
#include <shardstep/comm/detail/same_setup.hpp>
#include <shardstep/core/function_ref.hpp>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/memory/host_memory.hpp>

#include <shardstep/system/shared_file.hpp>

namespace shardstep::detail {

/// The memory lasts until the last rank lets go of it, so a rank may leave while another is reading
/// its part. Without it, `obstacle` says why there is none, in the same words on every rank.
struct shared_memory {
  std::shared_ptr<std::byte> start{};
  std::string obstacle{};
};

/// Collective. Runs `work`, and returns the first rank's error; empty if there was none.
inline std::string obstacle_in(communicator_ref ranks, function_ref<void()> work) {
  std::string mine;
  try {
    work();
  } catch (const error& obstacle) {
    mine = obstacle.what();
  }
  return broadcast_first_nonempty(ranks, mine);
}

inline shared_memory share_among_threads(communicator_ref ranks, std::size_t bytes) {
  shared_memory made;
  made.obstacle = obstacle_in(ranks, [&] {
    if (ranks.rank() == 0) {
      const auto owner = std::make_shared<allocation<std::byte>>(bytes, host_memory());
      made.start = {owner, owner->data()};
    }
  });
  // In a meeting, rank 0 cannot unwind while another rank is copying its pointer.
  shared_memory shared;
  threads_of(ranks)->meet(
      static_cast<std::size_t>(ranks.rank()),
      {{"all_gather"}, reinterpret_cast<const std::byte*>(&made)}, [&](auto offers) {
        shared.start = reinterpret_cast<const shared_memory*>(offers[0].data)->start;
      });
  shared.obstacle = made.obstacle;
  return shared;
}

inline shared_memory share_among_processes(communicator_ref ranks, std::size_t bytes,
                                           std::span<const index_range> own_parts,
                                           std::size_t spoken_for) {
  std::optional<shared_file> file;
  shared_file::address address;
  shared_memory shared;
  shared.obstacle = obstacle_in(ranks, [&] {
    if (ranks.rank() == 0) {
      const std::string shortage = shortage_of_shared_memory(
          saturating_sum(bytes, spoken_for), static_cast<std::size_t>(ranks.size()));
      address = shortage.empty() ? file.emplace(bytes).where() : throw resource_error(shortage);
    }
  });
  if (shared.obstacle.empty()) {
    address = gather_values(ranks, address)[0];
    shared.obstacle = obstacle_in(ranks, [&] {
      const shared_file& opened = file ? *file : file.emplace(address, bytes);
      shared.start = opened.map();
      for (const index_range part : own_parts) {
        opened.reserve(part);
      }
    });
  }
  return shared.obstacle.empty() ? shared : shared_memory{{}, shared.obstacle};
}

/// Collective, for threads or MPI processes on one host. The ranks' `own_parts` together cover all
/// `bytes`. Each rank reserves its own, so that they count against its limits and lie on its NUMA
/// node. Processes leave room in /dev/shm for the bytes that are `spoken_for`.
inline shared_memory share_memory(communicator_ref ranks, std::size_t bytes,
                                  std::span<const index_range> own_parts, std::size_t spoken_for) {
  return threads_of(ranks) != nullptr ? share_among_threads(ranks, bytes)
                                      : share_among_processes(ranks, bytes, own_parts, spoken_for);
}

}  // namespace shardstep::detail
