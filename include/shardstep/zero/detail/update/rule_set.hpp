#pragma once

// The rules of an optimizer's groups.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <shardstep/core/checksum.hpp>
#include <shardstep/zero/detail/update/rule_ops.hpp>

namespace shardstep::detail {

class rule_set {
 public:
  /// Takes the rule of the next group.
  void add(std::unique_ptr<rule_ops> rule) {
    built_rates_.push_back(rule->lr());
    rules_.push_back(std::move(rule));
  }

  [[nodiscard]] std::size_t size() const { return rules_.size(); }

  /// Throws if there is no such group.
  [[nodiscard]] rule_ops& operator[](std::size_t group) const {
    if (group >= size()) {
      fail("there is no group ", group, " of ", size(), "; groups count from 0");
    }
    return *rules_[group];
  }

  /// The rate of each group when the optimizer was built.
  [[nodiscard]] const std::vector<double>& built_rates() const { return built_rates_; }

  /// Gives the first group this rate, and the others the ratios to it that they were built with.
  /// If any is refused, none changes.
  void set_lr(double lr) const {
    if (size() > 1 && built_rates_[0] == 0.0) {
      fail("set_lr keeps the ratios of the groups' rates, but the first group was built with a ",
           "rate of 0; build it with its peak rate, or call set_group_lr for each");
    }
    const auto rate_of = [&](std::size_t group) {
      return group == 0 ? lr : lr * (built_rates_[group] / built_rates_[0]);
    };
    for (std::size_t group = 0; group < size(); ++group) {
      rules_[group]->check_lr(rate_of(group));
    }
    for (std::size_t group = 0; group < size(); ++group) {
      rules_[group]->set_lr(rate_of(group));
    }
  }

  /// Of all rules' fields, for ranks to compare at each step.
  [[nodiscard]] std::uint64_t checksum() const {
    std::uint64_t sum = 0;
    for (const auto& rule : rules_) {
      sum = detail::checksum(rule->checksum(), sum);
    }
    return sum;
  }

  [[nodiscard]] std::vector<parameter_bytes> bytes() const {
    std::vector<parameter_bytes> all(size());
    std::ranges::transform(rules_, all.begin(), &rule_ops::bytes);
    return all;
  }

  [[nodiscard]] bool has_trust_ratio() const {
    return std::ranges::any_of(rules_, &rule_ops::has_trust_ratio);
  }

 private:
  std::vector<std::unique_ptr<rule_ops>> rules_;
  std::vector<double> built_rates_;
};

}  // namespace shardstep::detail
