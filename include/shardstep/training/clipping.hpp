#pragma once

// Gradient clipping by the global norm.

#include <shardstep/core/attributes.hpp>

namespace shardstep {

/// What to multiply gradients by so that their finite `norm` is at most `limit`, as in PyTorch's
/// clip_grad_norm_: min(1, limit / (norm + 1e-6)). A limit of 0 turns clipping off.
[[nodiscard]] SHARDSTEP_INLINE constexpr double clip_factor(double norm, double limit) {
  const double factor = limit / (norm + 1e-6);
  return limit > 0.0 && factor < 1.0 ? factor : 1.0;
}

}  // namespace shardstep
