#pragma once

// Several rules as one policy.

#include <tuple>

#include <shardstep/rules/rule.hpp>

namespace shardstep {

/// A rule for each group of tensors, in the order of `tensor_spec::group`. It is a tuple, so
/// `std::get` gives a group's rule:
///
///   rule_groups rules{muon{.lr = 0.02}, adamw{.lr = 3e-4}};
///   std::get<1>(rules).weight_decay = 0;
template <optimizer_rule... Rules>
  requires(sizeof...(Rules) > 0)
struct rule_groups : std::tuple<Rules...> {
  using std::tuple<Rules...>::tuple;
};

template <optimizer_rule... Rules>
rule_groups(Rules...) -> rule_groups<Rules...>;

namespace detail {

template <class T>
inline constexpr bool is_rule_groups = false;
template <class... Rules>
inline constexpr bool is_rule_groups<rule_groups<Rules...>> = true;

/// The groups of a `rule_policy`.
template <optimizer_rule Rule>
std::tuple<Rule> as_groups(const Rule& rule) {
  return {rule};
}
template <class... Rules>
std::tuple<Rules...> as_groups(const rule_groups<Rules...>& rules) {
  return static_cast<const std::tuple<Rules...>&>(rules);
}

}  // namespace detail

/// The rule of a `sharded_optimizer`: one `optimizer_rule`, or `rule_groups`.
template <class Policy>
concept rule_policy = detail::is_rule_groups<Policy> || optimizer_rule<Policy>;

}  // namespace shardstep
