#pragma once

// What an update rule must provide, and the checks on its hyperparameters.

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/lanes.hpp>
#include <shardstep/core/scalar_ops.hpp>

namespace shardstep {
namespace detail {

/// What `rule.at_step(t)` returns: one step's coefficients, and the arithmetic that uses them.
template <class Rule>
using update_of = decltype(std::declval<const Rule&>().at_step(std::int64_t{1}));

template <class Update, std::size_t... State>
constexpr bool updates_lanes(std::index_sequence<State...> /*states*/) {
  using lane = scalar_lane<>;
  return std::invocable<const Update&, lane&, lane,
                        std::conditional_t<(State >= 0), lane&, void>...>;
}

/// Whether a rule works on whole matrices, as Muon does, and not element by element.
template <class Rule>
inline constexpr bool is_matrix_rule = false;

/// Whether a rule scales each tensor's rate by `trust_ratio(norm of w, norm of u)`, as LAMB does.
/// Its update then gives u as `direction(w, g, m, v)`.
template <class Rule>
inline constexpr bool has_trust_ratio = false;

}  // namespace detail

/// An optimizer's hyperparameters and arithmetic. `rule.at_step(t)` gives an object that is called
/// as `update(weight&, gradient, states&...)` on any `lane_type`. States start at zero.
template <class Rule>
concept update_rule = std::is_trivially_copyable_v<Rule> && requires(Rule rule) {
  { Rule::name } -> std::convertible_to<std::string_view>;
  { Rule::state_count } -> std::convertible_to<std::size_t>;
  { rule.lr } -> std::same_as<double&>;
  requires std::is_trivially_copyable_v<detail::update_of<Rule>>;
} && detail::updates_lanes<detail::update_of<Rule>>(std::make_index_sequence<Rule::state_count>{});

/// What can update a group of tensors: an `update_rule`, or `muon`.
template <class Rule>
concept optimizer_rule = detail::is_matrix_rule<Rule> || update_rule<Rule>;

/// Multiplies a rule's `lr` and `weight_decay` for one tensor.
struct tensor_factors {
  double lr_factor = 1.0;
  double decay_factor = 1.0;

  friend constexpr bool operator==(tensor_factors, tensor_factors) = default;
};

namespace detail {

/// A rule declares `keeps_moments` if its two states are a mean of gradients and a mean of their
/// squares, in that order. They can then be stored in a `moment_block`.
template <class Rule>
concept keeps_moments = Rule::state_count == 2 && requires { requires Rule::keeps_moments; };

constexpr tensor_factors larger_of(tensor_factors a, tensor_factors b) {
  return {std::max(a.lr_factor, b.lr_factor), std::max(a.decay_factor, b.decay_factor)};
}

template <class Rule>
SHARDSTEP_INLINE Rule with_factors(Rule rule, tensor_factors factors) {
  rule.lr = unfused_product(rule.lr, factors.lr_factor);
  if constexpr (requires { rule.weight_decay; }) {
    rule.weight_decay = unfused_product(rule.weight_decay, factors.decay_factor);
  }
  return rule;
}

/// Calls `visit(name, value)` for each of the standard hyperparameters that `rule` has. The value
/// is a reference to the field.
template <class Rule, class Visit>
  requires optimizer_rule<std::remove_cvref_t<Rule>>
void for_each_hyperparameter(Rule&& rule, Visit visit) {
  visit("lr", rule.lr);
  if constexpr (requires { rule.beta1; }) {
    visit("beta1", rule.beta1);
  }
  if constexpr (requires { rule.beta2; }) {
    visit("beta2", rule.beta2);
  }
  if constexpr (requires { rule.eps; }) {
    visit("eps", rule.eps);
  }
  if constexpr (requires { rule.weight_decay; }) {
    visit("weight_decay", rule.weight_decay);
  }
  if constexpr (requires { rule.lr_decay; }) {
    visit("lr_decay", rule.lr_decay);
  }
}

inline void check_non_negative(std::string_view owner, std::string_view name, double value) {
  if (!is_finite_float(value) || value < 0.0) {
    fail(owner, " has ", name, " = ", value, "; it must be at least 0 and finite as a float");
  }
}

inline void check_fraction(std::string_view owner, std::string_view name, double value) {
  if (!is_finite_float(value) || value < 0.0 || value > 1.0) {
    fail(owner, " has ", name, " = ", value, "; it must be in [0, 1]");
  }
}

inline void check_beta(std::string_view owner, std::string_view name, double value) {
  if (!is_finite_float(value) || value < 0.0 || value >= 1.0) {
    fail(owner, " has ", name, " = ", value, "; it must be in [0, 1)");
  }
}

inline void check_factors(std::string_view owner, tensor_factors factors) {
  check_non_negative(owner, "lr_factor", factors.lr_factor);
  check_non_negative(owner, "decay_factor", factors.decay_factor);
}

/// Checks the standard hyperparameters, then calls the rule's own `validate()` if it has one.
template <optimizer_rule Rule>
void check_rule(const Rule& rule) {
  for_each_hyperparameter(rule, [](std::string_view name, double value) {
    (name.starts_with("beta") ? check_beta : check_non_negative)(Rule::name, name, value);
  });
  if constexpr (requires { rule.validate(); }) {
    rule.validate();
  }
}

/// Checks the rule, and also that no tensor's factors take the rate or the decay out of range.
template <optimizer_rule Rule>
void check_rule(const Rule& rule, tensor_factors largest) {
  check_rule(rule);
  check_rule(with_factors(rule, largest));
}

}  // namespace detail
}  // namespace shardstep
