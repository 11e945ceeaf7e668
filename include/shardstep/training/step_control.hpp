#pragma once

// The decision that each step makes from the gradient norm: to skip, or to unscale and clip.

#include <cstdint>
#include <string>
#include <vector>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/training/clipping.hpp>
#include <shardstep/training/loss_scaler.hpp>

namespace shardstep {

struct step_options {
  /// Multiplies the gradients, before clipping: 1.0 / k averages k micro-batches.
  double grad_scale = 1.0;
  /// Whether a ZeRO step reports each tensor's norms. That reads the gradients and weights once
  /// more.
  bool report_norms = false;
};

/// One tensor's L2 norms, before the update. The gradient's is scaled as `grad_norm` is.
struct tensor_norms {
  double gradient = 0.0;
  double weights = 0.0;
};

/// What a step did. It is the same on every rank.
struct step_report {
  /// Updates made so far, this one included unless it was skipped.
  std::int64_t step = 0;
  /// The global norm, after `grad_scale`, without the loss scale and before clipping.
  double grad_norm = 0.0;
  double clip_factor = 1.0;
  /// The scale that these gradients were made with.
  double loss_scale = 1.0;
  /// A step is skipped, and changes no weight or state, if any gradient is NaN or infinite.
  bool skipped = false;
  /// The first tensor with such a gradient, where tensors have names.
  std::string non_finite_tensor{};
  /// With `report_norms`, those of every tensor, by `index_of` its id.
  std::vector<tensor_norms> norms{};
};

namespace detail {

/// Whether to apply some gradients, and at what scale.
struct step_decision {
  std::int64_t step = 0;
  double grad_norm = 0.0;
  double clip_factor = 1.0;
  double loss_scale = 1.0;
  /// What the update multiplies the stored gradients by.
  double grad_scale = 1.0;
  bool skipped = false;
  /// The gradients overflowed although the loss scale can fall no further.
  bool scale_exhausted = false;

  [[nodiscard]] step_report report() const {
    return {step, grad_norm, clip_factor, loss_scale, skipped};
  }
};

/// Turns a gradient norm into a `step_decision`. It runs on the host, or on a GPU so that nothing
/// waits for the host.
struct step_control {
  double max_grad_norm;
  loss_scaler scaler;
  std::int64_t steps = 0;

  SHARDSTEP_HOST_DEVICE step_decision decide(double stored_norm, bool finite, double grad_scale) {
    // The scale is read before it moves: these gradients were made with the old one.
    const double unscale = grad_scale / scaler.scale();
    step_decision decision{.step = steps,
                           .grad_norm = unfused_product(stored_norm, unscale),
                           .loss_scale = scaler.scale(),
                           .skipped = !finite};
    if (finite) {
      decision.step = ++steps;
      decision.clip_factor = clip_factor(decision.grad_norm, max_grad_norm);
      decision.grad_scale = unscale * decision.clip_factor;
      scaler.record_clean_step();
    } else {
      decision.scale_exhausted = !scaler.record_overflow();
    }
    return decision;
  }
};

[[noreturn]] inline void fail_at_minimum_scale(const std::string& gradient,
                                               const step_decision& decision) {
  fail<loss_scale_error>(gradient, " is not finite even at the minimum loss scale of ",
                         decision.loss_scale, "; weights and states are those of step ",
                         decision.step,
                         "; lower the rate, check the data, check that no weight has outgrown its "
                         "type, or train in bf16");
}

}  // namespace detail
}  // namespace shardstep
