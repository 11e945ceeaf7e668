#pragma once

// What goes into reading a DeepSpeed config, `trainer_values`, and what comes out, `config`.

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <shardstep/core/error.hpp>
#include <shardstep/deepspeed/detail/scheduled_rule.hpp>
#include <shardstep/rules/any_rule.hpp>
#include <shardstep/storage/precision_id.hpp>
#include <shardstep/training/deepspeed_schedules.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/stage.hpp>

namespace shardstep::deepspeed {

/// What the training program supplies to a config: its number of ranks, and the value of each key
/// that the file sets to "auto".
struct trainer_values {
  int ranks = 1;
  /// It is also used if the config has no "optimizer".
  any_rule rule = adamw{.weight_decay = 0.0};
  precision_id precision = precision_id::fp32;
  zero_stage stage{0};
  /// These two are also used if the config gives no batch size.
  int micro_batch_size = 1;
  int accumulation_steps = 1;
  std::int64_t warmup_steps = 1000;
  /// It has no default: a schedule that leaves its end to "auto" is refused without it.
  std::optional<std::int64_t> total_steps{};
  double max_grad_norm = 1.0;
  /// It also supplies every option that a config has no key for, such as the budget. Its own
  /// `max_grad_norm` is ignored, so that setting another option cannot turn clipping off.
  zero_options options{};

  /// Which of the above win over the file, as flags on a command line should.
  struct {
    bool rule = false;
    /// The (first) rule's learning rate, which is then the schedule's peak too.
    bool lr = false;
    bool precision = false;
    bool stage = false;
    bool micro_batch_size = false;
    bool accumulation_steps = false;
    /// The folder and tiers of `options.offload`. Weights and gradients move only at stage 3.
    bool offload = false;
    /// `options.replicas`, which otherwise follows from "mics_shard_size".
    bool replicas = false;
  } overrides{};

  /// For `read_grouped_config` only: a rule for each group. Unless empty, it replaces `rule`.
  std::vector<builtin_rule> rules{};
};

/// A DeepSpeed config in this library's terms. `options` and `schedule` are worked out from the
/// precision, stage, batch and rate as the file is read, so change those through
/// `trainer_values::overrides`, not here.
struct config {
  any_rule rule{};
  precision_id precision = precision_id::fp32;
  zero_stage stage{0};
  zero_options options{};
  int ranks = 1;
  /// The samples that each rank takes in each of a step's `accumulation_steps` backward passes.
  int micro_batch_size = 1;
  int accumulation_steps = 1;
  std::optional<any_schedule> schedule{};
  /// One line for each key that has no effect, or not quite the effect that it has in DeepSpeed.
  /// Show them to the user.
  std::vector<std::string> notes{};

  /// `rule` with the rate and momentum that the schedule gives update `step`, counted from 1.
  [[nodiscard]] any_rule rule_at(std::int64_t step) const {
    return detail::configs::scheduled(rule, schedule, step);
  }

  /// Gives the optimizer the rate and momentum of its next update; call it before each `step`. It
  /// uses the optimizer's own step count, so a skipped step does not advance the schedule, and
  /// loading a checkpoint restores it.
  template <class Optimizer>
    requires requires(Optimizer& optimizer) {
      { optimizer.step_count() } -> std::convertible_to<std::int64_t>;
      optimizer.set_lr(0.0);
    }
  void apply_schedule(Optimizer& optimizer) const {
    const auto apply = [&]<class Rule>(const Rule& next) {
      if (!detail::configs::has_betas<Rule> ||
          detail::configs::momentum_cycle(schedule) == nullptr) {
        optimizer.set_lr(next.lr);
      } else if constexpr (requires { optimizer.set_rule(next); }) {
        optimizer.set_rule(next);
      } else {
        detail::fail("OneCycle cycles momentum, but this optimizer has no set_rule for ", next.name,
                     R"(; set "cycle_momentum": false in scheduler.params)");
      }
    };
    std::visit(apply, rule_at(optimizer.step_count() + 1));
  }
};

}  // namespace shardstep::deepspeed
