#pragma once

// Reads the section "optimizer": the rule and its hyperparameters.

#include <array>
#include <string_view>
#include <variant>

#include <shardstep/deepspeed/config.hpp>
#include <shardstep/deepspeed/detail/entry.hpp>
#include <shardstep/rules/rule.hpp>

namespace shardstep::detail::configs {

inline constexpr std::string_view overridden = "the trainer overrides it";

inline double hyperparameter_of(const any_rule& rule, std::string_view name, double otherwise) {
  const auto look = [&](std::string_view found, double value) {
    otherwise = found == name ? value : otherwise;
  };
  std::visit([&](const auto& chosen) { for_each_hyperparameter(chosen, look); }, rule);
  return otherwise;
}

/// The "type" of an optimizer or a scheduler, which must be there if it has "params".
inline entry type_in(const entry& section) {
  entry type = section["type"];
  if (!type.is_present() && !section["params"].children().empty()) {
    section.refuse(R"(it has "params" but no "type"; add one)");
  }
  return type;
}

/// The rule has DeepSpeed's defaults, which differ from the usual ones for AdamW's decay and for
/// Lion.
inline any_rule rule_named_by(const entry& type) {
  constexpr std::array<std::string_view, 4> names{"Adam", "AdamW", "Lion", "Adagrad"};
  const std::array<any_rule, 4> rules{adamw{.weight_decay = 0.0}, adamw{.weight_decay = 0.0},
                                      lion{.lr = 1e-3, .beta2 = 0.999}, adagrad{}};
  return rules[type.choice(names)];
}

/// DeepSpeed's "Adam" decouples its decay unless told not to. With "torch_adam" it builds PyTorch's
/// optimizer, and so takes that one's default decay.
inline any_rule adam_of(const entry& type, const entry& params) {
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

inline void refuse_variants(const entry& params) {
  const auto only = [&](std::string_view key, bool supported) {
    if (const entry given = params[key]; given.flag(supported) != supported) {
      given.refuse(concat("only ", supported ? "true" : "false", " is supported; remove this key"));
    }
  };
  only("bias_correction", true);
  only("amsgrad", false);
  only("maximize", false);
  if (const entry start = params["initial_accumulator_value"]; start.number(0.0) != 0.0) {
    start.refuse("only 0 is supported; remove this key");
  }
  if (const entry clip = params["max_grad_norm"]; clip.is_present()) {
    clip.refuse(R"(an optimizer does not clip; write "gradient_clipping" at the top level)");
  }
}

/// The two items of "betas". If the key itself is missing or "auto", so are both items.
inline std::array<entry, 2> betas_in(const entry& params) {
  const entry betas = params["betas"];
  if (!betas.is_set()) {
    return {betas, betas};
  }
  betas.require(betas.is_list() && betas.children().size() == 2, "two numbers, as [0.9, 0.999]");
  return {betas.inner(betas.children()[0]), betas.inner(betas.children()[1])};
}

template <update_rule Rule>
void read_hyperparameters(Rule& rule, const entry& params, const any_rule& automatic) {
  const auto read = [&](double& value, std::string_view name, const entry& given) {
    value = given.number(value, hyperparameter_of(automatic, name, value));
    given.with_key_context([&] { check_rule(rule); });
  };
  const auto lacks = [&](std::string_view key) {
    params[key].no_effect(concat(Rule::name, " has no such setting"));
  };
  read(rule.lr, "lr", params["lr"]);
  read(rule.weight_decay, "weight_decay", params["weight_decay"]);
  if constexpr (requires { rule.beta1; }) {
    const auto [first, second] = betas_in(params);
    read(rule.beta1, "beta1", first);
    read(rule.beta2, "beta2", second);
    lacks("lr_decay");
  } else {
    read(rule.lr_decay, "lr_decay", params["lr_decay"]);
    lacks("betas");
  }
  if constexpr (requires { rule.eps; }) {
    read(rule.eps, "eps", params["eps"]);
  } else {
    lacks("eps");
  }
}

/// Adam and AdamW are one family, since about the same learning rate suits both.
inline std::string_view family_of(const any_rule& rule) {
  const std::string_view name = std::visit([](const auto& chosen) { return chosen.name; }, rule);
  return name == adamw::name ? adam::name : name;
}

inline any_rule read_rule(const entry& section, const deepspeed::trainer_values& trainer) {
  if (trainer.overrides.rule) {
    section.no_effect(overridden);
    return trainer.rule;
  }
  const entry type = type_in(section);
  const entry params = section["params"];
  any_rule rule = type.is_set() ? rule_named_by(type) : trainer.rule;
  if (type.is("adam") || type.is("adamw")) {
    rule = adam_of(type, params);
  }
  refuse_variants(params);
  if (params["lr"].is_auto() && !trainer.overrides.lr &&
      family_of(rule) != family_of(trainer.rule)) {
    params["lr"].note(concat("it is ", hyperparameter_of(trainer.rule, "lr", 0.0),
                             ", which the trainer gave for ", family_of(trainer.rule),
                             ", not for this optimizer"));
  }
  std::visit(
      [&](auto& chosen) {
        read_hyperparameters(chosen, params, trainer.rule);
        if (trainer.overrides.lr) {
          params["lr"].no_effect(overridden);
          chosen.lr = hyperparameter_of(trainer.rule, "lr", chosen.lr);
        }
      },
      rule);
  return rule;
}

/// Only the number of states affects memory, so nothing here is an error.
inline any_rule read_rule_for_memory(const entry& section,
                                     const deepspeed::trainer_values& trainer) {
  any_rule rule = trainer.rule;
  const auto read = [&] {
    if (const entry type = section["type"]; type.is_set()) {
      rule = rule_named_by(type);
    }
  };
  if (!trainer.overrides.rule) {
    const std::string_view name = std::visit([](const auto& usual) { return usual.name; }, rule);
    section.tolerate(read, concat("planning for ", name));
  }
  section.settle();
  return rule;
}

}  // namespace shardstep::detail::configs
