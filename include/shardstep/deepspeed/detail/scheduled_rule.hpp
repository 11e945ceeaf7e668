#pragma once

// What a config's schedule does to a rule.

#include <cstdint>
#include <optional>
#include <variant>

#include <shardstep/training/deepspeed_schedules.hpp>

namespace shardstep::detail::configs {

using optional_schedule = std::optional<deepspeed::any_schedule>;

template <class Rule>
concept has_betas = requires(Rule rule) { rule.beta1; };

/// The schedule, if it is one that sets the betas too.
inline const deepspeed::one_cycle* momentum_cycle(const optional_schedule& schedule) {
  const auto* cycle = schedule ? std::get_if<deepspeed::one_cycle>(&*schedule) : nullptr;
  return cycle != nullptr && cycle->cycle_momentum ? cycle : nullptr;
}

inline double rate_at(const deepspeed::any_schedule& schedule, std::int64_t step) {
  return std::visit([step](const auto& chosen) { return chosen(step); }, schedule);
}

/// `rule` with the rate and betas of update `step`.
template <class... Rules>
std::variant<Rules...> scheduled(std::variant<Rules...> rule, const optional_schedule& schedule,
                                 std::int64_t step) {
  const auto follow = [&]<class Rule>(Rule& now) {
    now.lr = schedule ? rate_at(*schedule, step) : now.lr;
    if constexpr (has_betas<Rule>) {
      if (const deepspeed::one_cycle* cycle = momentum_cycle(schedule)) {
        now.beta1 = cycle->beta1(step);
        now.beta2 = deepspeed::one_cycle::beta2;
      }
    }
  };
  std::visit(follow, rule);
  return rule;
}

}  // namespace shardstep::detail::configs
