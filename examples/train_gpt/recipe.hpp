// How the weights are trained: the optimizer, the batch and the schedule, from the flags and from
// --config. The library's description of a DeepSpeed config has room for all of it.
#pragma once

#include <cstddef>
#include <cstdint>

#include <shardstep/deepspeed/grouped_config.hpp>

#include "settings.hpp"

namespace train_gpt {

using recipe = shardstep::deepspeed::grouped_config;

/// `run` has its model's shape and its number of ranks.
recipe choose_recipe(const settings& run);

/// `run` with what was chosen in place of its flags' values, for the loop and for reports.
settings with_recipe(settings run, const recipe& chosen);

/// A group's rate that follows `done` steps, of which `updates` were not skipped. A
/// config's schedule is DeepSpeed's, which counts only those.
double next_rate(const settings& run, const recipe& chosen, std::uint64_t done,
                 std::int64_t updates, std::size_t group = 0);

}  // namespace train_gpt
