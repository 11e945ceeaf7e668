#pragma once

// A rule without its type, for ranks to compare and for checkpoints to record.

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <shardstep/comm/detail/same_setup.hpp>
#include <shardstep/rules/rule.hpp>

namespace shardstep::detail {

struct hyperparameter {
  std::string name;
  double value;
};

struct rule_summary {
  std::string name;
  std::size_t state_count = 0;
  /// The standard ones that it has.
  std::vector<hyperparameter> hyperparameters{};
};

template <update_rule Rule>
rule_summary summary_of(const Rule& rule) {
  rule_summary summary{std::string{Rule::name}, Rule::state_count};
  for_each_hyperparameter(rule, [&](std::string_view name, double value) {
    summary.hyperparameters.push_back({std::string{name}, value});
  });
  return summary;
}

/// Checks a rule, and gives the lines by which ranks compare it.
template <update_rule Rule>
std::string describe_rule(const Rule& rule) {
  check_rule(rule);
  std::string text = concat("rule ", Rule::name, "\n");
  for_each_hyperparameter(
      rule, [&](std::string_view name, double value) { text += concat(name, " = ", value, "\n"); });
  return text;
}

template <class T>
using bytes_of = std::array<unsigned char, sizeof(T)>;

/// Whether a byte of `T` is known to belong to a field: padding has no value at compile time.
template <class T, std::size_t Byte>
concept holds_a_value = requires {
  typename std::integral_constant<unsigned char, std::bit_cast<bytes_of<T>>(T{})[Byte]>;
};

/// A checksum of a rule's fields, to compare across ranks. It covers the standard hyperparameters,
/// and all fields if the rule has no pointers and `Rule{}` is a constant expression.
template <update_rule Rule>
std::uint64_t checksum_of_rule(const Rule& rule) {
  auto fields = std::bit_cast<bytes_of<Rule>>(rule);
  [&]<std::size_t... Byte>(std::index_sequence<Byte...> /*bytes*/) {
    ((fields[Byte] = holds_a_value<Rule, Byte> ? fields[Byte] : 0), ...);
  }(std::make_index_sequence<sizeof(Rule)>{});
  std::uint64_t sum = checksum(as_bytes(std::span{fields}));
  for_each_hyperparameter(rule, [&](std::string_view /*name*/, double value) {
    sum = checksum(as_bytes(std::span{&value, 1}), sum);
  });
  return sum;
}

}  // namespace shardstep::detail
