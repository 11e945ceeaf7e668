#pragma once

// Fixed and dynamic loss scaling.

#include <algorithm>
#include <cstdint>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/core/float_math.hpp>

namespace shardstep {

/// How the loss is scaled so that fp16 gradients do not underflow. The defaults are DeepSpeed's.
struct loss_scaling {
  /// Whether the scale follows overflows; if not, it stays at `initial`.
  bool dynamic = true;
  double initial = 65536.0;
  /// The scale doubles on clean step `window` + 1 after an overflow, and every `window` after that.
  std::int64_t window = 1000;
  /// The scale halves once there have been this many overflows since it last doubled, and again on
  /// each further one.
  int hysteresis = 2;
  /// Whether any clean step restarts that count, so that only overflows in a row add up.
  bool consecutive_hysteresis = false;
  double minimum = 1.0;

  [[nodiscard]] static constexpr loss_scaling fixed(double scale) {
    return {.dynamic = false, .initial = scale};
  }
};

/// All of a `loss_scaler` that changes in training.
struct loss_scaler_state {
  double scale = 1.0;
  /// The overflow that takes this to 0 halves the scale.
  int overflows_left = 1;
  /// Steps with finite gradients since the last overflow.
  std::int64_t clean_steps = 0;
};

/// The loss scale, and the history that moves it.
class loss_scaler {
 public:
  explicit loss_scaler(const loss_scaling& settings = {})
      : settings_(settings), scale_(settings.initial), overflows_left_(settings.hysteresis) {
    check_scale("initial", settings.initial);
    if (!settings.dynamic) {
      return;
    }
    check_scale("minimum", settings.minimum);
    if (settings.initial < settings.minimum) {
      detail::fail("the initial loss scale ", settings.initial, " is below the minimum ",
                   settings.minimum, "; raise one or lower the other");
    }
    if (settings.window < 1 || settings.hysteresis < 1) {
      detail::fail("loss scaling has window = ", settings.window,
                   " and hysteresis = ", settings.hysteresis, "; each must be at least 1");
    }
  }

  /// What to multiply the next loss by.
  [[nodiscard]] SHARDSTEP_HOST_DEVICE double scale() const { return scale_; }

  [[nodiscard]] const loss_scaling& settings() const { return settings_; }

  [[nodiscard]] loss_scaler_state state() const { return {scale_, overflows_left_, clean_steps_}; }

  /// Goes on from an earlier `state()`, as far as these settings allow. A fixed scale stays.
  void restore(const loss_scaler_state& earlier) {
    if (settings_.dynamic) {
      scale_ = std::min(largest_scale, std::max(settings_.minimum, earlier.scale));
      overflows_left_ = std::clamp(earlier.overflows_left, 1, settings_.hysteresis);
      clean_steps_ = earlier.clean_steps;
    }
  }

  /// Records a step whose gradients were finite.
  SHARDSTEP_HOST_DEVICE void record_clean_step() {
    if (!settings_.dynamic) {
      return;
    }
    const bool grows = clean_steps_ > 0 && clean_steps_ % settings_.window == 0;
    ++clean_steps_;
    if (grows || settings_.consecutive_hysteresis) {
      overflows_left_ = settings_.hysteresis;
    }
    if (grows && 2.0 * scale_ <= largest_scale) {
      scale_ *= 2.0;
    }
  }

  /// Records a step whose gradients were not finite. Returns false, and changes nothing, if the
  /// scale should halve but is already at its minimum: no scale can then rescue the run.
  [[nodiscard]] SHARDSTEP_HOST_DEVICE bool record_overflow() {
    if (!settings_.dynamic) {
      return true;
    }
    if (overflows_left_ > 1) {
      --overflows_left_;
    } else if (scale_ > settings_.minimum) {
      scale_ = scale_ / 2.0 > settings_.minimum ? scale_ / 2.0 : settings_.minimum;
    } else {
      return false;
    }
    clean_steps_ = 0;
    return true;
  }

 private:
  // A scale and its reciprocal must both be normal floats.
  static constexpr double largest_scale = 0x1p126;

  static void check_scale(const char* name, double scale) {
    if (!detail::is_finite_float(scale) || scale < 1.0 / largest_scale || scale > largest_scale) {
      detail::fail("the ", name, " loss scale is ", scale, "; it must be in [2^-126, 2^126]");
    }
  }

  loss_scaling settings_;
  double scale_;
  int overflows_left_;
  std::int64_t clean_steps_ = 0;
};

}  // namespace shardstep
