#pragma once

// A DeepSpeed config whose optimizer may be of any built-in type.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <shardstep/core/text.hpp>
#include <shardstep/deepspeed/config.hpp>
#include <shardstep/deepspeed/detail/scheduled_rule.hpp>
#include <shardstep/rules/any_rule.hpp>
#include <shardstep/zero/tensor_spec.hpp>

namespace shardstep {
namespace detail::configs {

inline double rate_of(const builtin_rule& rule) {
  return std::visit([](const auto& chosen) { return chosen.lr; }, rule);
}

/// Gives the first rule the rate `lr`, and the others the same multiple of it as they had. A first
/// rate of 0 has no multiples, so the rules whose rate differs from it keep their own.
inline void set_rates(std::vector<builtin_rule>& rules, double lr) {
  const double first = rate_of(rules.at(0));
  const auto scale = [&](auto& chosen) {
    if (chosen.lr == first) {
      chosen.lr = lr;
    } else if (first != 0.0) {
      chosen.lr = lr * (chosen.lr / first);
    }
  };
  for (builtin_rule& rule : rules) {
    std::visit(scale, rule);
  }
}

}  // namespace detail::configs

namespace deepspeed {

/// A `config` with a rule for each group of tensors, which can hold the types SGD, Lamb and Muon
/// too. Its other fields mean what they do there.
struct grouped_config {
  /// Muon is two rules: `muon`, and then Adam or AdamW. Every other type is one.
  std::vector<builtin_rule> rules{adamw{}};
  precision_id precision = precision_id::fp32;
  zero_stage stage{0};
  zero_options options{};
  int ranks = 1;
  int micro_batch_size = 1;
  int accumulation_steps = 1;
  /// It gives the first group's rate. The others keep their ratio to that one.
  std::optional<any_schedule> schedule{};
  std::vector<std::string> notes{};

  /// Whether `rules` is Muon and then a rule for the tensors that Muon does not take.
  [[nodiscard]] bool has_muon() const {
    return rules.size() > 1 && std::holds_alternative<muon>(rules.front());
  }

  /// The group that DeepSpeed would put a tensor in. Its Muon takes those of two or more dimensions
  /// whose name has neither "embed" nor "lm_head", in any letter case.
  [[nodiscard]] std::size_t group_of(const tensor_spec& tensor) const {
    const std::string name = detail::lower_case(tensor.name);
    const bool is_hidden_matrix = tensor.shape.extents().size() >= 2 &&
                                  name.find("embed") == std::string::npos &&
                                  name.find("lm_head") == std::string::npos;
    return has_muon() && !is_hidden_matrix ? 1 : 0;
  }

  /// `rules` as the schedule has them at update `step`, counted from 1. As in DeepSpeed, it cycles
  /// momentum only if there is one rule.
  [[nodiscard]] std::vector<builtin_rule> rules_at(std::int64_t step) const {
    if (rules.size() == 1) {
      return {detail::configs::scheduled(rules.front(), schedule, step)};
    }
    std::vector<builtin_rule> now = rules;
    if (schedule) {
      detail::configs::set_rates(now, detail::configs::rate_at(*schedule, step));
    }
    return now;
  }

  /// As `config::apply_schedule`, for every group of an `any_optimizer`.
  template <class Optimizer>
    requires requires(Optimizer& optimizer, const builtin_rule& rule) {
      { optimizer.step_count() } -> std::convertible_to<std::int64_t>;
      optimizer.set_group_lr(0, 0.0);
      optimizer.set_group_rule(0, rule);
    }
  void apply_schedule(Optimizer& optimizer) const {
    const std::vector<builtin_rule> next = rules_at(optimizer.step_count() + 1);
    for (std::size_t group = 0; group < next.size(); ++group) {
      if (detail::configs::momentum_cycle(schedule) == nullptr) {
        optimizer.set_group_lr(group, detail::configs::rate_of(next[group]));
      } else {
        optimizer.set_group_rule(group, next[group]);
      }
    }
  }
};

}  // namespace deepspeed
}  // namespace shardstep
