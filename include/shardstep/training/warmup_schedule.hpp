#pragma once

// A learning-rate schedule with a linear warm-up and an optional decay.

#include <cstdint>
#include <string_view>

#include <shardstep/core/error.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/training/schedule_math.hpp>

namespace shardstep {

enum class decay_shape : std::uint8_t { constant, linear, cosine };

/// A learning rate that climbs in equal steps to `peak_lr` at `warmup_steps`, and then stays there,
/// or falls to `final_lr` at `total_steps` and stays there.
struct warmup_schedule {
  double peak_lr = 1e-3;
  std::int64_t warmup_steps = 0;
  decay_shape decay = decay_shape::constant;
  /// These two are for a rate that decays.
  std::int64_t total_steps = 0;
  double final_lr = 0.0;

  /// The rate of update `step`, from 1.
  [[nodiscard]] double operator()(std::int64_t step) const {
    return detail::evaluate_schedule(*this, step, [](const warmup_schedule& s, std::int64_t t) {
      if (t <= s.warmup_steps) {
        return s.peak_lr * detail::step_ratio(t, s.warmup_steps);
      }
      if (s.decay == decay_shape::constant || t >= s.total_steps) {
        return s.decay == decay_shape::constant ? s.peak_lr : s.final_lr;
      }
      const std::int64_t length = s.total_steps - s.warmup_steps;
      const double left = s.decay == decay_shape::linear
                              ? detail::step_ratio(s.total_steps - t, length)
                              : detail::half_cosine(detail::step_ratio(t - s.warmup_steps, length));
      return detail::part_way(s.final_lr, s.peak_lr, left);
    });
  }

  void validate() const {
    constexpr std::string_view name = "warmup_schedule";
    detail::check_non_negative(name, "peak_lr", peak_lr);
    detail::check_non_negative(name, "final_lr", final_lr);
    detail::check_step_count(name, "warmup_steps", warmup_steps, 0);
    if (decay != decay_shape::constant) {
      detail::check_step_count(name, "total_steps", total_steps, warmup_steps + 1);
    } else if (total_steps != 0 || final_lr != 0.0) {
      detail::fail(name, " has total_steps or final_lr, but does not decay; set decay too");
    }
  }
};

}  // namespace shardstep
