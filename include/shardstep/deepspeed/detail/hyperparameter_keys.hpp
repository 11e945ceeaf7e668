#pragma once

// Reads "optimizer.params" into one rule.

#include <array>
#include <string_view>
#include <utility>
#include <variant>

#include <shardstep/deepspeed/detail/entry.hpp>
#include <shardstep/rules/any_rule.hpp>
#include <shardstep/rules/rule.hpp>

namespace shardstep::detail::configs {

/// The keys that only some rules have.
inline constexpr std::array<std::string_view, 11> keys_of_some_rules{
    "betas",           "eps",       "lr_decay",  "momentum",  "dampening",    "nesterov",
    "eps_inside_sqrt", "min_coeff", "max_coeff", "ns_method", "per_head_muon"};

inline double hyperparameter_of(const builtin_rule& rule, std::string_view name, double otherwise) {
  const auto look = [&](std::string_view found, double value) {
    otherwise = found == name ? value : otherwise;
  };
  const auto look_in = [&](const auto& chosen) {
    for_each_hyperparameter(chosen, look);
    if constexpr (requires { chosen.momentum; }) {
      look("momentum", chosen.momentum);
    }
  };
  std::visit(look_in, rule);
  return otherwise;
}

/// Fills each kind of rule. A field whose key is missing keeps its value, and one whose key is
/// "auto" takes that of the `automatic` rule if it has one. Each of the `keys_of_some_rules` that
/// it uses is settled, so that the caller can report the rest.
class hyperparameter_reader {
 public:
  hyperparameter_reader(entry params, entry rate_key, const builtin_rule& automatic)
      : params_(std::move(params)), rate_key_(std::move(rate_key)), automatic_(automatic) {}

  template <class Rule>
  void operator()(Rule& rule) const {
    read(rule, rule.lr, "lr", rate_key_);
    read(rule, rule.weight_decay, "weight_decay", params_["weight_decay"]);
    read_own(rule);
  }

 private:
  [[nodiscard]] entry use(std::string_view key) const {
    entry given = params_[key];
    given.settle();
    return given;
  }

  template <class Rule>
  void read(const Rule& rule, double& field, std::string_view name, const entry& given) const {
    field = given.number(field, hyperparameter_of(automatic_, name, field));
    given.with_key_context([&] { check_rule(rule); });
  }

  template <class Rule>
  void read_betas(Rule& rule) const {
    const entry betas = use("betas");
    if (betas.is_set()) {
      betas.require(betas.is_list() && betas.children().size() == 2,
                    "two numbers, as [0.9, 0.999]");
    }
    // If the key itself is missing or "auto", so are both items.
    read(rule, rule.beta1, "beta1", betas.is_set() ? betas.inner(betas.children()[0]) : betas);
    read(rule, rule.beta2, "beta2", betas.is_set() ? betas.inner(betas.children()[1]) : betas);
  }

  /// This one is for Adam and AdamW.
  template <class Rule>
  void read_own(Rule& rule) const {
    read_betas(rule);
    read(rule, rule.eps, "eps", use("eps"));
  }

  void read_own(lion& rule) const { read_betas(rule); }

  void read_own(adagrad& rule) const {
    read(rule, rule.lr_decay, "lr_decay", use("lr_decay"));
    read(rule, rule.eps, "eps", use("eps"));
  }

  void read_own(sgd& /*rule*/) const {
    if (const entry nesterov = use("nesterov"); nesterov.flag(false)) {
      nesterov.refuse(R"(it needs a "momentum" above 0; add one)");
    }
    if (params_["momentum"].number(0.0) == 0.0) {
      params_["momentum"].settle();
    }
    params_["dampening"].no_effect("there is no momentum");
  }

  void read_own(momentum_sgd& rule) const {
    read(rule, rule.momentum, "momentum", use("momentum"));
    read(rule, rule.dampening, "dampening", use("dampening"));
    const entry nesterov = use("nesterov");
    rule.nesterov = nesterov.flag(rule.nesterov);
    nesterov.with_key_context([&] { check_rule(rule); });
  }

  void read_own(lamb& rule) const {
    read_betas(rule);
    read(rule, rule.eps, "eps", use("eps"));
    rule.eps_inside_sqrt = use("eps_inside_sqrt").flag(rule.eps_inside_sqrt);
    if (const entry corrects = params_["bias_correction"]; corrects.is_set()) {
      rule.correction = corrects.flag(true) ? bias_correction::rate : bias_correction::none;
    }
    // The two limits are checked together, since either may pass the other's default.
    const entry least = use("min_coeff");
    const entry most = use("max_coeff");
    rule.min_trust = least.number(rule.min_trust);
    rule.max_trust = most.number(rule.max_trust);
    (most.is_set() ? most : least).with_key_context([&] {
      if (rule.min_trust > rule.max_trust && rule.max_trust >= 0) {
        fail("min_coeff is ", rule.min_trust, ", above max_coeff = ", rule.max_trust,
             "; set both, with min_coeff the smaller");
      }
      check_rule(rule);
    });
  }

  void read_own(muon& rule) const {
    read(rule, rule.momentum, "momentum", use("momentum"));
    const entry method = params_["ns_method"];
    if (method.is_set()) {
      constexpr std::array<std::string_view, 2> names{"gram", "standard"};
      static_cast<void>(method.choice(names));
    }
    method.no_effect("both methods compute one polynomial, and the library chooses how");
    if (const entry per_head = use("per_head_muon"); per_head.flag(false)) {
      per_head.refuse(
          "the heads are not known here; remove this key, and list them in each "
          "projection's matrix.splits");
    }
  }

  entry params_;
  entry rate_key_;
  builtin_rule automatic_;
};

}  // namespace shardstep::detail::configs
