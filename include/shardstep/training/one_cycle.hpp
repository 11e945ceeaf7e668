#pragma once

// DeepSpeed's OneCycle schedule, of both the rate and the momentum.

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

#include <shardstep/core/error.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/training/schedule_math.hpp>

namespace shardstep::deepspeed {

/// OneCycle: up to `cycle_max_lr` and down again, then a slow decay. `beta1` moves the other way.
struct one_cycle {
  double cycle_min_lr = 0.0;
  double cycle_max_lr = 0.0;
  double decay_lr_rate = 0.0;
  std::int64_t cycle_first_step_size = 2000;
  /// If unset, this and `cycle_second_stair_count` take the values of the cycle's first half.
  std::optional<std::int64_t> cycle_second_step_size{};
  /// 0 is a smooth slope.
  std::int64_t cycle_first_stair_count = 0;
  std::optional<std::int64_t> cycle_second_stair_count{};
  /// 0 is no decay.
  std::int64_t decay_step_size = 0;
  /// Whether `config::rule_at` uses `beta1` and `beta2`.
  bool cycle_momentum = true;
  double cycle_min_mom = 0.8;
  double cycle_max_mom = 0.9;
  double decay_mom_rate = 0.0;

  /// DeepSpeed puts this in place of the optimizer's own while it cycles momentum.
  static constexpr double beta2 = 0.99;

  [[nodiscard]] double operator()(std::int64_t step) const {
    return detail::evaluate_schedule(*this, step, [](const one_cycle& s, std::int64_t t) {
      return t - 1 <= s.length() ? detail::part_way(s.cycle_min_lr, s.cycle_max_lr, s.height(t - 1))
                                 : s.cycle_min_lr / s.growth(s.decay_lr_rate, t - 1);
    });
  }

  /// As in DeepSpeed, the first update has the least momentum, and the second nearly the most.
  [[nodiscard]] double beta1(std::int64_t step) const {
    return detail::evaluate_schedule(*this, step, [](const one_cycle& s, std::int64_t t) {
      if (t == 1) {
        return s.cycle_min_mom;
      }
      return t - 1 <= s.length()
                 ? detail::part_way(s.cycle_max_mom, s.cycle_min_mom, s.height(t - 1))
                 : s.cycle_max_mom * s.growth(s.decay_mom_rate, t - 1);
    });
  }

  void validate() const {
    constexpr std::string_view name = "OneCycle";
    detail::check_non_negative(name, "cycle_min_lr", cycle_min_lr);
    detail::check_non_negative(name, "cycle_max_lr", cycle_max_lr);
    detail::check_non_negative(name, "decay_lr_rate", decay_lr_rate);
    detail::check_step_count(name, "cycle_first_step_size", cycle_first_step_size, 1);
    detail::check_step_count(name, "cycle_second_step_size", cycle_second_step_size.value_or(0), 0);
    detail::check_step_count(name, "cycle_first_stair_count", cycle_first_stair_count, 0);
    detail::check_step_count(name, "cycle_second_stair_count", cycle_second_stair_count.value_or(0),
                             0);
    detail::check_step_count(name, "decay_step_size", decay_step_size, 0);
    detail::check_non_negative(name, "cycle_min_mom", cycle_min_mom);
    detail::check_non_negative(name, "cycle_max_mom", cycle_max_mom);
    detail::check_non_negative(name, "decay_mom_rate", decay_mom_rate);
    if (cycle_min_mom >= 1.0 || cycle_max_mom >= 1.0) {
      detail::fail(name, " has cycle_min_mom = ", cycle_min_mom,
                   " and cycle_max_mom = ", cycle_max_mom, "; each must be below 1");
    }
  }

 private:
  [[nodiscard]] std::int64_t length() const {
    return cycle_first_step_size + cycle_second_step_size.value_or(cycle_first_step_size);
  }

  /// 0 at the cycle's ends and 1 at its peak, after `done` updates.
  [[nodiscard]] double height(std::int64_t done) const {
    if (done == length()) {
      return 0.0;
    }
    const bool rising = done <= cycle_first_step_size;
    const auto climbed = static_cast<double>(rising ? done : length() - done);
    const auto slope =
        static_cast<double>(rising ? cycle_first_step_size : length() - cycle_first_step_size);
    const auto stairs =
        static_cast<double>(rising ? cycle_first_stair_count
                                   : cycle_second_stair_count.value_or(cycle_first_stair_count));
    return stairs > 0.0 ? std::floor(climbed * stairs / slope) / stairs : climbed / slope;
  }

  [[nodiscard]] double growth(double rate, std::int64_t done) const {
    return decay_step_size == 0
               ? 1.0
               : 1.0 + unfused_product(rate, detail::step_ratio(done - length(), decay_step_size));
  }
};

}  // namespace shardstep::deepspeed
