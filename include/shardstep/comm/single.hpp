#pragma once

// The communicator for a job that runs alone.

#include <cstddef>
#include <cstring>
#include <span>

#include <shardstep/comm/detail/call_checks.hpp>

namespace shardstep {
namespace detail {

/// Fills `to` from the start of `from`, unless they are the same memory.
inline void copy_bytes(const std::byte* from, std::span<std::byte> to) {
  if (from != to.data() && !to.empty()) {
    std::memcpy(to.data(), from, to.size());
  }
}

}  // namespace detail

/// The `communicator` of a job with one rank. Its collectives check their arguments as any other's
/// do, and copy the input to the output.
struct single_rank {
  static int rank() { return 0; }
  static int size() { return 1; }

  static void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
    detail::check_all_gather(1, mine, all);
    detail::copy_bytes(mine.data(), all);
  }
  static void all_to_all(std::span<const std::byte> from, std::size_t stride,
                         std::span<std::byte> to) {
    detail::check_all_to_all(1, from, stride, to);
    detail::copy_bytes(from.data(), to);
  }
  static void broadcast(std::span<std::byte> bytes, int root) {
    detail::check_broadcast(1, bytes, root);
  }
};

}  // namespace shardstep
