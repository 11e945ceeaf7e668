#pragma once

// One group's rule behind the engine's interface.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include <shardstep/core/checksum.hpp>
#include <shardstep/rules/detail/own_fields.hpp>
#include <shardstep/zero/detail/update/rule_set.hpp>
#include <shardstep/zero/detail/update/typed_matrices.hpp>
#include <shardstep/zero/detail/update/typed_step.hpp>
#include <shardstep/zero/layout.hpp>

namespace shardstep::detail {

/// It reaches the precision through function pointers, so that it is compiled once for a rule.
template <optimizer_rule Rule, compute_device Device>
class typed_rule final : public rule_ops {
 public:
  template <precision_policy Precision>
  typed_rule(const Rule& rule, Precision /*policy*/, const layout& model, std::size_t group,
             const Device& device)
      : rule_(rule),
        device_(device),
        check_storage_([](const Rule& next) { check_moment_blocks<Precision>(next); }),
        new_step_(new_step<Rule, precision_for_states<Precision, Rule::state_count>, Device>),
        new_matrix_ops_(
            new_matrix_ops<Rule, precision_for_states<Precision, Rule::state_count>, Device>) {
    require_suitable_storage<Rule,
                             storage_for_states<typename Precision::state, Rule::state_count>>();
    name = Rule::name;
    type_size = sizeof(Rule);
    bytes = parameter_bytes::of<Rule, Precision>();
    has_trust_ratio = detail::has_trust_ratio<Rule>;
    for (const tensor_id tensor : model.tensors()) {
      if (const tensor_spec& spec = model.tensor(tensor); spec.group == group) {
        largest_factors_ = larger_of(largest_factors_, {spec.lr_factor, spec.decay_factor});
      }
    }
    check(rule);
  }

  [[nodiscard]] const Rule& get() const { return rule_; }
  void check(const Rule& rule) const {
    check_rule(rule, largest_factors_);
    check_storage_(rule);
  }
  void set(const Rule& rule) {
    check(rule);
    rule_ = rule;
  }

  [[nodiscard]] double lr() const override { return rule_.lr; }
  void check_lr(double lr) const override { check(with_lr(lr)); }
  void set_lr(double lr) override { set(with_lr(lr)); }

  [[nodiscard]] rule_summary summary() const override {
    rule_summary summary{std::string{Rule::name}, Rule::state_count};
    for_each_hyperparameter(rule_, [&](std::string_view field, double value) {
      summary.hyperparameters.push_back({std::string{field}, value});
    });
    summary.own_fields = own_fields(rule_);
    return summary;
  }

  /// It covers the standard hyperparameters, and all other fields too if the rule has no pointers
  /// and `Rule{}` is a constant expression.
  [[nodiscard]] std::uint64_t checksum() const override {
    const auto fields = value_bytes(rule_);
    std::uint64_t sum = detail::checksum(as_bytes(std::span{fields}));
    for_each_hyperparameter(rule_, [&](std::string_view /*name*/, double value) {
      sum = detail::checksum(std::bit_cast<std::uint64_t>(value), sum);
    });
    return sum;
  }

  [[nodiscard]] std::unique_ptr<bound_step> bind(const piece_list& pieces,
                                                 const step_site& site) const override {
    return std::unique_ptr<bound_step>(new_step_(rule_, device_, pieces, site));
  }

  [[nodiscard]] std::unique_ptr<matrix_ops> bind_matrices(const step_site& site) const override {
    return std::unique_ptr<matrix_ops>(new_matrix_ops_(rule_, device_, site));
  }

  [[nodiscard]] double trust_ratio([[maybe_unused]] double weight_norm,
                                   [[maybe_unused]] double direction_norm) const override {
    if constexpr (detail::has_trust_ratio<Rule>) {
      return rule_.trust_ratio(weight_norm, direction_norm);
    } else {
      return 1.0;
    }
  }

 private:
  [[nodiscard]] Rule with_lr(double lr) const {
    Rule changed = rule_;
    changed.lr = lr;
    return changed;
  }

  Rule rule_;
  Device device_;
  tensor_factors largest_factors_{0.0, 0.0};
  void (*check_storage_)(const Rule&);
  bound_step* (*new_step_)(const Rule&, const Device&, const piece_list&, const step_site&);
  matrix_ops* (*new_matrix_ops_)(const Rule&, const Device&, const step_site&);
};

/// Adds the rule of the next group.
template <class Precision, class Rule, class Device>
void add_rule(rule_set& rules, const Rule& rule, const layout& model, const Device& device) {
  rules.add(std::unique_ptr<rule_ops>(
      new typed_rule<Rule, Device>(rule, Precision{}, model, rules.size(), device)));
}

}  // namespace shardstep::detail
