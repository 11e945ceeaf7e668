// The learning-rate schedule of a run without --config.
#pragma once

#include <algorithm>
#include <cstdint>

namespace train_gpt {

inline constexpr std::int64_t warmup_steps = 50;

/// The share of the peak rate at `step` (from 1): a linear warm-up, a linear decay, then a floor.
/// It ignores where the run will stop, so a short run is the exact beginning of a long one.
constexpr double rate_factor(std::uint64_t step) {
  constexpr double warmed_up = warmup_steps;
  constexpr double decayed = 1000;
  constexpr double floor = 0.1;

  const auto t = static_cast<double>(step);
  if (t <= warmed_up) {
    return t / warmed_up;
  }
  return floor + ((1 - floor) * std::max(0.0, (decayed - t) / (decayed - warmed_up)));
}

}  // namespace train_gpt
