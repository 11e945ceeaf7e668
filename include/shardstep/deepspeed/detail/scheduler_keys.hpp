#pragma once

// Reads the section "scheduler": the schedule of the learning rate.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include <shardstep/deepspeed/detail/entry.hpp>
#include <shardstep/deepspeed/detail/optimizer_keys.hpp>
#include <shardstep/deepspeed/grouped_config.hpp>

namespace shardstep::detail::configs {

inline bool rates_differ(const rule_list& rules) {
  return std::ranges::adjacent_find(rules, std::not_equal_to{}, rate_of) != rules.end();
}

/// Fills each kind of schedule from its "params". A field whose key is missing keeps its default.
class schedule_reader {
 public:
  /// `rate_keys` are where the file gives the rates of the `rules`.
  schedule_reader(entry params, std::vector<entry> rate_keys, rule_list& rules,
                  const deepspeed::trainer_values& trainer)
      : params_(std::move(params)),
        rate_keys_(std::move(rate_keys)),
        rules_(&rules),
        lr_(rate_of(rules.front())),
        trainer_(&trainer) {}

  void operator()(deepspeed::warmup_lr& schedule) const {
    read_warmup(schedule);
    schedule.warmup_max_lr = peak(params_["warmup_max_lr"], std::nullopt);
    schedule.warmup_min_lr = lowest(params_["warmup_min_lr"]);
  }

  void operator()(deepspeed::warmup_decay_lr& schedule) const {
    read_warmup(schedule);
    schedule.total_num_steps = total_steps(schedule.warmup_num_steps);
    const entry given = params_["warmup_max_lr"];
    schedule.warmup_max_lr = peak(given, schedule.warmup_max_lr);
    schedule.warmup_min_lr = lowest(params_["warmup_min_lr"]);
    if (!given.is_present() && schedule.warmup_max_lr != lr_) {
      given.note(concat("left out, it is 0.001 as in DeepSpeed, not the optimizer's ", lr_));
    }
  }

  void operator()(deepspeed::warmup_cosine_lr& schedule) const {
    read_warmup(schedule);
    schedule.lr = lr_;
    schedule.total_num_steps = total_steps(schedule.warmup_num_steps);
    read_number(schedule.warmup_min_ratio, "warmup_min_ratio");
    read_number(schedule.cos_min_ratio, "cos_min_ratio");
  }

  void operator()(deepspeed::one_cycle& schedule) const {
    const entry least = required("cycle_min_lr");
    schedule.cycle_max_lr = peak(required("cycle_max_lr"), std::nullopt);
    schedule.cycle_min_lr = lowest(least);
    read_number(schedule.decay_lr_rate, "decay_lr_rate");
    const std::int64_t first = steps("cycle_first_step_size", schedule.cycle_first_step_size, 1);
    schedule.cycle_first_step_size = first;
    schedule.cycle_second_step_size = steps("cycle_second_step_size", first, 0);
    const std::int64_t stairs = steps("cycle_first_stair_count", 0, 0);
    schedule.cycle_first_stair_count = stairs;
    schedule.cycle_second_stair_count = steps("cycle_second_stair_count", stairs, 0);
    if (stairs > 0 || schedule.cycle_second_stair_count > 0) {
      params_[stairs > 0 ? "cycle_first_stair_count" : "cycle_second_stair_count"].note(
          "the rate moves in stairs, as in DeepSpeed 0.20.3; older ones ignored the counts, so "
          "write 0 for that");
    }
    schedule.decay_step_size = steps("decay_step_size", 0, 0);

    const entry cycles = params_["cycle_momentum"];
    schedule.cycle_momentum = cycles.flag(true) && can_cycle_momentum();
    if (schedule.cycle_momentum) {
      read_number(schedule.cycle_min_mom, "cycle_min_mom");
      read_number(schedule.cycle_max_mom, "cycle_max_mom");
      read_number(schedule.decay_mom_rate, "decay_mom_rate");
      cycles.note("it is on, so as in DeepSpeed the schedule sets beta1, and beta2 is 0.99");
      return;
    }
    if (cycles.flag(false)) {
      cycles.no_effect(std::holds_alternative<adagrad>(rules_->front())
                           ? "adagrad has no momentum"
                           : "DeepSpeed cycles it only for Adam, AdamW, Lion and Lamb");
    }
    for (const std::string_view key : {"cycle_min_mom", "cycle_max_mom", "decay_mom_rate"}) {
      params_[key].no_effect("momentum is not cycled");
    }
  }

  void operator()(deepspeed::lr_range_test& schedule) const {
    schedule.lr_range_test_min_lr =
        peak(params_["lr_range_test_min_lr"], schedule.lr_range_test_min_lr);
    schedule.lr_range_test_step_size =
        steps("lr_range_test_step_size", schedule.lr_range_test_step_size, 1);
    read_number(schedule.lr_range_test_step_rate, "lr_range_test_step_rate");
    schedule.lr_range_test_staircase = params_["lr_range_test_staircase"].flag(false);
  }

 private:
  void read_number(double& value, std::string_view key) const {
    value = params_[key].number(value);
  }

  [[nodiscard]] bool can_cycle_momentum() const {
    const auto with_betas = []<class Rule>(const Rule& /*rule*/) { return has_betas<Rule>; };
    return rules_->size() == 1 && std::visit(with_betas, rules_->front());
  }

  [[nodiscard]] std::int64_t steps(std::string_view key, std::int64_t otherwise,
                                   std::int64_t least) const {
    return params_[key].whole(otherwise, least, most_schedule_steps);
  }

  [[nodiscard]] entry required(std::string_view key) const {
    entry given = params_[key];
    if (!given.is_present()) {
      given.refuse("this schedule needs that key; add it, or check its spelling");
    }
    return given;
  }

  /// Reads the schedule's peak rate, which is the one that "auto" or the trainer's override
  /// replaces with the optimizer's. As in DeepSpeed, a rate of the schedule's own is every group's.
  [[nodiscard]] double peak(const entry& given, std::optional<double> if_missing) const {
    if (trainer_->overrides.lr) {
      given.give_way_to_trainer();
      return lr_;
    }
    if (given.is_auto() || (!given.is_present() && !if_missing)) {
      return lr_;
    }
    const double rate = given.number(if_missing.value_or(lr_));
    for (std::size_t group = 0; group < rules_->size(); ++group) {
      builtin_rule& rule = (*rules_)[group];
      if (rate_of(rule) != rate) {
        rate_keys_[group].no_effect(
            concat("the schedule goes by ", given.path(), ", which is ", rate));
      }
      if (rules_->size() > 1) {
        std::visit([&](auto& chosen) { chosen.lr = rate; }, rule);
      }
    }
    return rate;
  }

  /// Reads the schedule's lowest rate, once its peak is read. It is refused if the trainer's
  /// override puts the peak below it.
  [[nodiscard]] double lowest(const entry& given) const {
    const double rate = given.number(0.0);
    if (trainer_->overrides.lr && rate > lr_) {
      given.refuse(concat("it is above the trainer's peak rate of ", lr_, "; lower it too"));
    }
    if (rate > 0.0 && rates_differ(*rules_)) {
      given.note(
          "it is the first group's, and the others keep their ratio to it; in DeepSpeed all "
          "groups start from it");
    }
    return rate;
  }

  template <class Schedule>
  void read_warmup(Schedule& schedule) const {
    const bool automatic = params_["warmup_num_steps"].is_auto();
    schedule.warmup_num_steps = steps(
        "warmup_num_steps", automatic ? trainer_->warmup_steps : schedule.warmup_num_steps, 0);
    if (const entry shape = params_["warmup_type"]; shape.is_set()) {
      constexpr std::array<std::string_view, 2> names{"log", "linear"};
      schedule.warmup_type = static_cast<deepspeed::warmup_shape>(shape.choice(names));
    }
  }

  [[nodiscard]] std::int64_t total_steps(std::int64_t warmup) const {
    const entry given = required("total_num_steps");
    if (given.is_auto() && !trainer_->total_steps) {
      given.refuse(R"(it is "auto", but the trainer gave no total_steps; write a number)");
    }
    const std::int64_t total = steps("total_num_steps", trainer_->total_steps.value_or(0), 1);
    if (total < warmup) {
      given.note(concat("its ", total, " steps are fewer than the warm-up's ", warmup));
    }
    return total;
  }

  entry params_;
  std::vector<entry> rate_keys_;
  rule_list* rules_;
  double lr_;
  const deepspeed::trainer_values* trainer_;
};

inline void read_schedule(const entry& top, const deepspeed::trainer_values& trainer,
                          deepspeed::grouped_config& out) {
  namespace ds = deepspeed;
  const entry section = top["scheduler"];
  const entry type = type_in(section);
  const entry params = section["params"];
  if (!type.is_present()) {
    return;
  }
  constexpr std::array<std::string_view, 5> names{"WarmupLR", "WarmupDecayLR", "WarmupCosineLR",
                                                  "OneCycle", "LRRangeTest"};
  const std::array<ds::any_schedule, 5> kinds{ds::warmup_lr{}, ds::warmup_decay_lr{},
                                              ds::warmup_cosine_lr{}, ds::one_cycle{},
                                              ds::lr_range_test{}};
  ds::any_schedule schedule = kinds[type.choice(names)];
  // If the trainer overrides the optimizer, that section has a note already, and its keys get none.
  const entry optimizer = top["optimizer"];
  std::vector<entry> rate_keys;
  rate_keys.reserve(out.rules.size());
  for (std::size_t group = 0; group < out.rules.size(); ++group) {
    rate_keys.push_back(trainer.overrides.rule ? optimizer
                                               : rate_key_of(optimizer["params"], out, group));
  }
  std::visit(schedule_reader{params, rate_keys, out.rules, trainer}, schedule);
  if (rates_differ(out.rules) && rate_of(out.rules.front()) == 0.0) {
    rate_keys.front().refuse("a schedule scales every group by this rate, so give one above 0");
  }
  params.with_key_context(
      [&] { std::visit([](const auto& chosen) { chosen.validate(); }, schedule); });
  if (const entry start = params["last_batch_iteration"]; start.is_set() && !start.is("-1")) {
    start.refuse("a schedule goes by the optimizer's step count; remove this key");
  }
  out.schedule = schedule;
}

}  // namespace shardstep::detail::configs
