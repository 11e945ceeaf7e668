#pragma once

// What an optimizer tells about itself: how many bytes a rank holds, and how many it has sent.

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace shardstep {

/// Bytes, by what they are for.
struct memory_use {
  std::size_t weights = 0;
  std::size_t gradients = 0;
  /// Optimizer states, and master weights or remainders.
  std::size_t states = 0;
  /// Buffers for gathered units, open gradients, messages and whatever streams through memory.
  std::size_t buffers = 0;

  [[nodiscard]] constexpr std::size_t total() const {
    return weights + gradients + states + buffers;
  }

  friend constexpr bool operator==(memory_use, memory_use) = default;
  friend constexpr memory_use operator+(memory_use a, memory_use b) {
    return {a.weights + b.weights, a.gradients + b.gradients, a.states + b.states,
            a.buffers + b.buffers};
  }
};

/// What one rank holds, by where it is. All of it is taken at construction.
struct memory_plan {
  /// On the GPU.
  memory_use device{};
  /// Ordinary host memory, which for the CPU device is all that is not in files.
  memory_use host{};
  /// Host memory that a GPU rank pins.
  memory_use pinned{};
  memory_use disk{};
  /// How much of `host` the other ranks map too. Weights that they share count as an equal part for
  /// each rank, so the ranks' plans add up to what their host holds.
  std::size_t shared = 0;

  /// The sums without and with the files.
  [[nodiscard]] constexpr memory_use in_memory() const { return device + host + pinned; }
  [[nodiscard]] constexpr memory_use all() const { return in_memory() + disk; }

  /// What the ZeRO paper counts: everything but the buffers.
  [[nodiscard]] constexpr std::size_t model_state_bytes() const {
    return all().total() - all().buffers;
  }

  friend constexpr bool operator==(const memory_plan&, const memory_plan&) = default;
  friend constexpr memory_plan operator+(const memory_plan& a, const memory_plan& b) {
    return {a.device + b.device, a.host + b.host, a.pinned + b.pinned, a.disk + b.disk,
            a.shared + b.shared};
  }
};

/// What one rank has asked of its communicator since construction. Subtract two for an interval.
struct traffic_counters {
  /// Bytes sent to other ranks to gather weights, and to reduce gradients. As many were received.
  /// Gradients that they read in place count as sent, and weights that they share do not.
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
