#pragma once

// Counters of a rank's communication.

#include <chrono>
#include <cstdint>

namespace shardstep {

/// What one rank has asked of its communicator since construction. Subtract two for an interval.
struct traffic_counters {
  /// Bytes sent to other ranks to gather weights, and to reduce gradients. As many were received.
  std::uint64_t weight_bytes = 0;
  std::uint64_t gradient_bytes = 0;
  /// The gathers and reductions that those bytes went in.
  std::uint64_t transfers = 0;
  /// How often the ranks compared their calls, in one small message.
  std::uint64_t checks = 0;
  /// How long the calling thread was kept from its own work by all of that.
  std::chrono::duration<double> waiting{};

  friend constexpr traffic_counters operator-(traffic_counters a, traffic_counters b) {
    return {a.weight_bytes - b.weight_bytes, a.gradient_bytes - b.gradient_bytes,
            a.transfers - b.transfers, a.checks - b.checks, a.waiting - b.waiting};
  }
};

}  // namespace shardstep
