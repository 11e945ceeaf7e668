#pragma once

// DeepSpeed's five schedules, with its names and defaults. Each maps an update, from 1, to the rate
// that DeepSpeed's engine gives it. Its counter is -1 at the first update and 0 at the second, so a
// warm-up begins with two updates at the lowest rate.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <variant>

#include <shardstep/core/float_math.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/training/one_cycle.hpp>
#include <shardstep/training/schedule_math.hpp>

namespace shardstep {
namespace deepspeed {

enum class warmup_shape : std::uint8_t { log, linear };

}  // namespace deepspeed

namespace detail {

/// Where an update lies in one of DeepSpeed's warm-ups, none of which is shorter than 2 steps.
struct warmup_position {
  template <class Schedule>
  warmup_position(const Schedule& schedule, std::int64_t step)
      : counter(std::max<std::int64_t>(0, step - 2)),
        length(std::max<std::int64_t>(2, schedule.warmup_num_steps)),
        shape(schedule.warmup_type) {}

  [[nodiscard]] bool is_over() const { return counter >= length; }

  /// From 0 to 1.
  [[nodiscard]] double progress() const {
    if (is_over() || shape == deepspeed::warmup_shape::linear) {
      return step_ratio(std::min(counter, length), length);
    }
    return portable_log(static_cast<double>(counter + 1)) /
           portable_log(static_cast<double>(length));
  }

  /// The steps that are left for a decay.
  [[nodiscard]] std::int64_t steps_until(std::int64_t total) const {
    return std::max<std::int64_t>(1, total - length);
  }

  std::int64_t counter;
  std::int64_t length;
  deepspeed::warmup_shape shape;
};

}  // namespace detail

namespace deepspeed {

/// WarmupLR: from `warmup_min_lr` to `warmup_max_lr`, and then constant.
struct warmup_lr {
  double warmup_min_lr = 0.0;
  double warmup_max_lr = 1e-3;
  std::int64_t warmup_num_steps = 1000;
  warmup_shape warmup_type = warmup_shape::log;

  [[nodiscard]] double operator()(std::int64_t step) const {
    return detail::evaluate_schedule(*this, step, [](const warmup_lr& s, std::int64_t t) {
      return detail::part_way(s.warmup_min_lr, s.warmup_max_lr,
                              detail::warmup_position(s, t).progress());
    });
  }

  void validate() const {
    detail::check_non_negative("WarmupLR", "warmup_min_lr", warmup_min_lr);
    detail::check_non_negative("WarmupLR", "warmup_max_lr", warmup_max_lr);
    detail::check_step_count("WarmupLR", "warmup_num_steps", warmup_num_steps, 0);
  }
};

/// WarmupDecayLR: the same warm-up, and then a straight line back to `warmup_min_lr`.
struct warmup_decay_lr {
  std::int64_t total_num_steps = 0;
  double warmup_min_lr = 0.0;
  double warmup_max_lr = 1e-3;
  std::int64_t warmup_num_steps = 1000;
  warmup_shape warmup_type = warmup_shape::log;

  [[nodiscard]] double operator()(std::int64_t step) const {
    return detail::evaluate_schedule(*this, step, [](const warmup_decay_lr& s, std::int64_t t) {
      const detail::warmup_position at(s, t);
      const std::int64_t left = std::max<std::int64_t>(0, s.total_num_steps - at.counter);
      return detail::part_way(s.warmup_min_lr, s.warmup_max_lr,
                              at.is_over()
                                  ? detail::step_ratio(left, at.steps_until(s.total_num_steps))
                                  : at.progress());
    });
  }

  void validate() const {
    constexpr std::string_view name = "WarmupDecayLR";
    detail::check_step_count(name, "total_num_steps", total_num_steps, 1);
    detail::check_non_negative(name, "warmup_min_lr", warmup_min_lr);
    detail::check_non_negative(name, "warmup_max_lr", warmup_max_lr);
    detail::check_step_count(name, "warmup_num_steps", warmup_num_steps, 0);
  }
};

/// WarmupCosineLR: shares of `lr`, the optimizer's rate. The first update's rate is 0.
struct warmup_cosine_lr {
  double lr = 1e-3;
  std::int64_t total_num_steps = 0;
  double warmup_min_ratio = 0.0;
  std::int64_t warmup_num_steps = 1000;
  double cos_min_ratio = 1e-4;
  warmup_shape warmup_type = warmup_shape::log;

  [[nodiscard]] double operator()(std::int64_t step) const {
    return detail::evaluate_schedule(*this, step, [](const warmup_cosine_lr& s, std::int64_t t) {
      const detail::warmup_position at(s, t);
      if (!at.is_over()) {
        return t == 1 ? 0.0 : s.lr * detail::part_way(s.warmup_min_ratio, 1.0, at.progress());
      }
      const std::int64_t length = at.steps_until(s.total_num_steps);
      const double done = detail::step_ratio(std::min(at.counter - at.length + 1, length), length);
      return s.lr * detail::part_way(s.cos_min_ratio, 1.0, detail::half_cosine(done));
    });
  }

  void validate() const {
    constexpr std::string_view name = "WarmupCosineLR";
    detail::check_non_negative(name, "lr", lr);
    detail::check_step_count(name, "total_num_steps", total_num_steps, 1);
    detail::check_non_negative(name, "warmup_min_ratio", warmup_min_ratio);
    detail::check_step_count(name, "warmup_num_steps", warmup_num_steps, 0);
    detail::check_non_negative(name, "cos_min_ratio", cos_min_ratio);
  }
};

/// LRRangeTest: a rate that grows without end, to find the highest one that trains.
struct lr_range_test {
  double lr_range_test_min_lr = 1e-3;
  std::int64_t lr_range_test_step_size = 2000;
  double lr_range_test_step_rate = 1.0;
  bool lr_range_test_staircase = false;

  [[nodiscard]] double operator()(std::int64_t step) const {
    return detail::evaluate_schedule(*this, step, [](const lr_range_test& s, std::int64_t t) {
      const double intervals = detail::step_ratio(t - 1, s.lr_range_test_step_size);
      const double counted = s.lr_range_test_staircase ? std::floor(intervals) : intervals;
      return s.lr_range_test_min_lr * (1.0 + unfused_product(s.lr_range_test_step_rate, counted));
    });
  }

  void validate() const {
    constexpr std::string_view name = "LRRangeTest";
    detail::check_non_negative(name, "lr_range_test_min_lr", lr_range_test_min_lr);
    detail::check_step_count(name, "lr_range_test_step_size", lr_range_test_step_size, 1);
    detail::check_non_negative(name, "lr_range_test_step_rate", lr_range_test_step_rate);
  }
};

using any_schedule =
    std::variant<warmup_lr, warmup_decay_lr, warmup_cosine_lr, one_cycle, lr_range_test>;

}  // namespace deepspeed
}  // namespace shardstep
