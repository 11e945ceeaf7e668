#pragma once

// Reads the section "optimizer": the rule of each group of tensors.

#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include <shardstep/deepspeed/detail/entry.hpp>
#include <shardstep/deepspeed/detail/hyperparameter_keys.hpp>
#include <shardstep/deepspeed/grouped_config.hpp>

namespace shardstep::detail::configs {

using rule_list = std::vector<builtin_rule>;

inline constexpr std::array<std::string_view, 7> optimizer_types{"Adam", "AdamW", "Lion", "Adagrad",
                                                                 "SGD",  "Lamb",  "Muon"};
/// How many of those, from the first, an `any_rule` can hold.
inline constexpr std::size_t one_rule_types = 4;

inline rule_list rules_of(const deepspeed::trainer_values& trainer) {
  const auto widen = [](const auto& rule) { return rule_list{rule}; };
  return trainer.rules.empty() ? std::visit(widen, trainer.rule) : trainer.rules;
}

inline std::string_view name_of_rule(const builtin_rule& rule) {
  return std::visit([](const auto& chosen) { return chosen.name; }, rule);
}

/// The "type" of an optimizer or a scheduler, which must be there if it has "params".
inline entry type_in(const entry& section) {
  entry type = section["type"];
  if (!type.is_present() && !section["params"].children().empty()) {
    section.refuse(R"(it has "params" but no "type"; add one)");
  }
  return type;
}

/// The rules of a `type`, which must be among the first of `optimizer_types` that are `accepted`.
/// They have DeepSpeed's defaults, which often differ from the usual ones.
inline rule_list rules_named_by(const entry& type, std::span<const std::string_view> accepted) {
  const std::array<rule_list, optimizer_types.size()> rules{{
      {adamw{.weight_decay = 0.0}},
      {adamw{.weight_decay = 0.0}},
      {lion{.lr = 1e-3, .beta2 = 0.999}},
      {adagrad{}},
      {sgd{}},
      {lamb{
          .eps = 1e-8, .min_trust = 0.01, .max_trust = 10.0, .correction = bias_correction::rate}},
      {muon{.lr = 0.02, .weight_decay = 0.0},
       adamw{.lr = 3e-4, .beta2 = 0.95, .eps = 1e-10, .weight_decay = 0.0}},
  }};
  return rules[type.choice(accepted)];
}

/// SGD has a state only if it has momentum.
inline builtin_rule sgd_of(const entry& params, const builtin_rule& automatic) {
  const double momentum =
      params["momentum"].number(0.0, hyperparameter_of(automatic, "momentum", 0.0));
  return momentum == 0.0 ? builtin_rule{sgd{}} : momentum_sgd{};
}

/// DeepSpeed's "Adam" decouples its decay unless told not to. With "torch_adam" it builds PyTorch's
/// optimizer, and so takes that one's default decay.
inline builtin_rule adam_of(const entry& type, const entry& params) {
  const entry mode = params["adam_w_mode"];
  const bool from_torch = params["torch_adam"].flag(false);
  if (!mode.flag(true)) {
    if (type.is("adam")) {
      return adam{};
    }
    mode.no_effect("AdamW always decouples its decay");
  }
  return from_torch ? adamw{} : adamw{.weight_decay = 0.0};
}

/// Muon's Adam has its own defaults, which "torch_adam" does not change.
inline builtin_rule adam_beside_muon(const entry& params, const adamw& usual) {
  if (params["adam_w_mode"].flag(true)) {
    return usual;
  }
  return adam{usual.lr, usual.beta1, usual.beta2, usual.eps, usual.weight_decay};
}

inline void refuse_variants(const entry& params, const builtin_rule& rule) {
  const auto only = [&](std::string_view key, bool supported) {
    if (const entry given = params[key]; given.flag(supported) != supported) {
      given.refuse(concat("only ", supported ? "true" : "false", " is supported; remove this key"));
    }
  };
  if (!std::holds_alternative<lamb>(rule)) {
    only("bias_correction", true);
  }
  only("amsgrad", false);
  only("maximize", false);
  if (const entry start = params["initial_accumulator_value"]; start.number(0.0) != 0.0) {
    start.refuse("only 0 is supported; remove this key");
  }
  if (const entry clip = params["max_grad_norm"]; clip.is_present()) {
    clip.refuse(R"(an optimizer does not clip; write "gradient_clipping" at the top level)");
  }
}

/// Adam and AdamW are one family, since about the same learning rate suits both.
inline std::string_view family_of(const builtin_rule& rule) {
  return std::holds_alternative<adamw>(rule) ? adam::name : name_of_rule(rule);
}

/// The key that gives a group's rate. Each half of Muon has one of its own, which wins over "lr".
inline entry rate_key_of(const entry& params, const deepspeed::grouped_config& out,
                         std::size_t group) {
  if (!out.has_muon()) {
    return params["lr"];
  }
  const entry own = params[group == 0 ? "muon_lr" : "adam_lr"];
  return own.is_present() ? own : params["lr"];
}

/// Notes each key that the `rules` have not used.
inline void report_other_params(const entry& params, const deepspeed::grouped_config& out) {
  const auto lacks = [&](std::string_view key) {
    params[key].no_effect(
        concat(name_of_rule(out.rules.front()), " has no such setting in a config"));
  };
  for (const std::string_view key : keys_of_some_rules) {
    lacks(key);
  }
  if (!out.has_muon()) {
    lacks("muon_lr");
    lacks("adam_lr");
  } else if (params["muon_lr"].is_present() && params["adam_lr"].is_present()) {
    params["lr"].no_effect("muon_lr and adam_lr are given too");
  }
}

inline void read_params(const entry& params, const deepspeed::trainer_values& trainer,
                        deepspeed::grouped_config& out) {
  const rule_list trainers = rules_of(trainer);
  for (std::size_t group = 0; group < out.rules.size(); ++group) {
    const builtin_rule& automatic = group < trainers.size() ? trainers[group] : trainers.back();
    const entry rate_key = rate_key_of(params, out, group);
    if (rate_key.is_auto() && !trainer.overrides.lr &&
        family_of(out.rules[group]) != family_of(automatic)) {
      rate_key.note(concat("it is ", rate_of(automatic), ", which the trainer gave for ",
                           family_of(automatic), ", not for this optimizer; write a rate here"));
    }
    std::visit(hyperparameter_reader{params, rate_key, automatic}, out.rules[group]);
  }
  report_other_params(params, out);
  if (trainer.overrides.lr) {
    for (std::size_t group = 0; group < out.rules.size(); ++group) {
      rate_key_of(params, out, group).give_way_to_trainer();
    }
    set_rates(out.rules, rate_of(trainers.front()));
  }
}

inline void read_rules(const entry& section, std::span<const std::string_view> accepted,
                       const deepspeed::trainer_values& trainer, deepspeed::grouped_config& out) {
  out.rules = rules_of(trainer);
  if (trainer.overrides.rule) {
    section.give_way_to_trainer();
    return;
  }
  const entry type = type_in(section);
  const entry params = section["params"];
  if (type.is_set()) {
    out.rules = rules_named_by(type, accepted);
  }
  if (builtin_rule& last = out.rules.back(); type.is("adam") || type.is("adamw")) {
    last = adam_of(type, params);
  } else if (type.is("sgd")) {
    last = sgd_of(params, rules_of(trainer).front());
  } else if (type.is("muon")) {
    last = adam_beside_muon(params, std::get<adamw>(last));
  }
  refuse_variants(params, out.rules.front());
  read_params(params, trainer, out);
}

/// Only the kinds of the rules affect memory, so nothing here is an error.
inline rule_list read_rules_for_memory(const entry& section,
                                       const deepspeed::trainer_values& trainer) {
  rule_list rules = rules_of(trainer);
  const builtin_rule usual = rules.front();
  const auto read = [&] {
    const entry type = section["type"];
    if (type.is("sgd")) {
      rules = {momentum_sgd{}};
      section.tolerate([&] { rules = {sgd_of(section["params"], usual)}; },
                       "planning with momentum");
    } else if (type.is_set()) {
      rules = rules_named_by(type, optimizer_types);
    }
  };
  if (!trainer.overrides.rule) {
    section.tolerate(read, concat("planning for ", name_of_rule(usual)));
  }
  section.settle();
  return rules;
}

}  // namespace shardstep::detail::configs
