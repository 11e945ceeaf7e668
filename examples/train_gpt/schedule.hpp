// The learning-rate schedule of a run without --config.
#pragma once

#include <shardstep/training/warmup_schedule.hpp>

namespace train_gpt {

/// The share of the peak rate at each step. It ignores where the run will stop, so a short run is
/// the exact beginning of a long one.
inline constexpr shardstep::warmup_schedule rate_factor{.peak_lr = 1.0,
                                                        .warmup_steps = 50,
                                                        .decay = shardstep::decay_shape::linear,
                                                        .total_steps = 1000,
                                                        .final_lr = 0.1};

}  // namespace train_gpt
