#pragma once

// Reads DeepSpeed's ds_config.json and builds the optimizer that it describes. It needs no further
// library.

#include <utility>

#include <shardstep/comm/detail/same_setup.hpp>
#include <shardstep/deepspeed/read_config.hpp>
#include <shardstep/shardstep.hpp>

namespace shardstep::deepspeed {

/// Builds the optimizer that `settings` describes. It is collective: every rank must call it.
/// Throws `usage_error` if the config was read for another number of ranks.
template <compute_device Device = cpu<>>
[[nodiscard]] any_optimizer<Device> make_optimizer(layout model, const config& settings,
                                                   communicator_ref ranks,
                                                   const Device& device = {}) {
  if (settings.ranks != ranks.size()) {
    detail::fail("the config's batch was worked out for ", settings.ranks, " ranks, but there are ",
                 ranks.size(), "; give read_config {.ranks = ", ranks.size(), "}");
  }
  // The optimizer compares its own settings, but each rank may have read another file.
  detail::require_same_setup(
      ranks, detail::concat("a micro-batch of ", settings.micro_batch_size, " in its config"));
  return any_optimizer<Device>(std::move(model), settings.rule, settings.precision, settings.stage,
                               ranks, settings.options, device);
}

}  // namespace shardstep::deepspeed
