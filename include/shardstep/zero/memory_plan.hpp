#pragma once

// How many bytes a rank holds, by place and by purpose.

#include <cstddef>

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

  /// The sums without and with the files.
  [[nodiscard]] constexpr memory_use in_memory() const { return device + host + pinned; }
  [[nodiscard]] constexpr memory_use all() const { return in_memory() + disk; }

  /// What the ZeRO paper counts: everything but the buffers.
  [[nodiscard]] constexpr std::size_t model_state_bytes() const {
    return all().total() - all().buffers;
  }

  friend constexpr bool operator==(const memory_plan&, const memory_plan&) = default;
  friend constexpr memory_plan operator+(const memory_plan& a, const memory_plan& b) {
    return {a.device + b.device, a.host + b.host, a.pinned + b.pinned, a.disk + b.disk};
  }
};

}  // namespace shardstep
