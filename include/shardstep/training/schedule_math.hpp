#pragma once

// What schedules share. `cos` and `log` differ between maths libraries, and ranks compare their
// rates bit for bit, so these use only operations that IEEE 754 rounds one way.

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

#include <shardstep/core/error.hpp>
#include <shardstep/core/float_environment.hpp>
#include <shardstep/core/float_math.hpp>

namespace shardstep::detail {

/// A double holds every count up to this exactly, and also the sum of two such counts.
inline constexpr std::int64_t most_schedule_steps = std::int64_t{1} << 52U;

/// ln x for x >= 1, as e ln 2 + 2 artanh((m - 1) / (m + 1)), where x = m 2^e and m is near 1.
inline double portable_log(double x) {
  int exponent = 0;
  double m = std::frexp(x, &exponent);
  if (m < std::numbers::sqrt2 / 2) {
    m += m;
    --exponent;
  }
  const double s = (m - 1.0) / (m + 1.0);
  const double square = unfused_product(s, s);
  double series = 0.0;
  for (int k = 23; k >= 1; k -= 2) {
    series = 2.0 / k + unfused_product(square, series);
  }
  return unfused_product(static_cast<double>(exponent), std::numbers::ln2) +
         unfused_product(s, series);
}

/// (1 + cos(pi x)) / 2 for x in [0, 1], from the sine of half the angle to the nearer end.
inline double half_cosine(double x) {
  const double angle = unfused_product(std::numbers::pi / 2, x <= 0.5 ? x : 1.0 - x);
  const double square = unfused_product(angle, angle);
  double series = 1.0;
  for (int k = 18; k >= 2; k -= 2) {
    series = 1.0 - unfused_product(square, series) / (k * (k + 1));
  }
  const double sine = unfused_product(angle, series);
  const double sine_squared = unfused_product(sine, sine);
  return x <= 0.5 ? 1.0 - sine_squared : sine_squared;
}

inline double step_ratio(std::int64_t part, std::int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

/// `share` of the way between two values.
inline double part_way(double from, double to, double share) {
  return from + unfused_product(to - from, share);
}

inline void check_step_count(std::string_view owner, std::string_view name, std::int64_t value,
                             std::int64_t least) {
  if (value < least || value > most_schedule_steps) {
    fail(owner, " has ", name, " = ", value, "; it must be from ", least, " to 2^52");
  }
}

/// Checks the schedule and the step, and evaluates `formula(schedule, step)` in the default
/// floating-point mode.
template <class Schedule, class Formula>
double evaluate_schedule(const Schedule& schedule, std::int64_t step, Formula formula) {
  schedule.validate();
  if (step < 1 || step > most_schedule_steps) {
    fail("a schedule has no step ", step, "; steps count from 1, to 2^52");
  }
  const default_float_environment mode;
  // Compilers move arithmetic across a change of mode, but not across a volatile access.
  const Schedule* const volatile pinned_schedule = &schedule;
  const volatile std::int64_t pinned_step = step;
  const volatile double result = formula(*pinned_schedule, pinned_step);
  return result;
}

}  // namespace shardstep::detail
