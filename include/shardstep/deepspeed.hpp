#pragma once

// Reads DeepSpeed's ds_config.json and builds the optimizer that it describes. It needs no further
// library.

#include <concepts>
#include <utility>

#include <shardstep/comm/detail/same_setup.hpp>
#include <shardstep/deepspeed/read_config.hpp>
#include <shardstep/shardstep.hpp>

namespace shardstep {
namespace detail::configs {

template <class Config>
void require_read_for(communicator_ref ranks, const Config& settings) {
  if (settings.ranks != ranks.size()) {
    fail("the config's batch was worked out for ", settings.ranks, " ranks, but there are ",
         ranks.size(), "; give read_config {.ranks = ", ranks.size(), "}");
  }
  // The optimizer compares its own settings, but each rank may have read another file.
  require_same_setup(ranks,
                     concat("a micro-batch of ", settings.micro_batch_size, " in its config"));
}

}  // namespace detail::configs

namespace deepspeed {

/// Builds the optimizer that `settings` describes. It is collective: every rank must call it.
/// Throws `usage_error` if the config was read for another number of ranks.
template <compute_device Device = cpu<>>
[[nodiscard]] any_optimizer<Device> make_optimizer(layout model, const config& settings,
                                                   communicator_ref ranks,
                                                   const Device& device = {}) {
  detail::configs::require_read_for(ranks, settings);
  return any_optimizer<Device>(std::move(model), settings.rule, settings.precision, settings.stage,
                               ranks, settings.options, device);
}

/// The same for a `grouped_config`, which needs <shardstep/muon.hpp>. Each tensor of `model` names
/// its group, such as the one that `settings.group_of` gives. The type is deduced so that a
/// braced list still means a `config`.
template <compute_device Device = cpu<>, std::same_as<grouped_config> Config>
[[nodiscard]] any_optimizer<Device> make_optimizer(layout model, const Config& settings,
                                                   communicator_ref ranks,
                                                   const Device& device = {}) {
  detail::configs::require_read_for(ranks, settings);
  return any_optimizer<Device>(std::move(model), settings.rules, settings.precision, settings.stage,
                               ranks, settings.options, device);
}

}  // namespace deepspeed
}  // namespace shardstep
