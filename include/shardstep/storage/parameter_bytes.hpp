#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <type_traits>
#include <variant>

#include <shardstep/core/array_width.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/storage/precision_id.hpp>

namespace shardstep {

/// The bytes that one parameter takes in each array. The defaults are Adam's in mixed precision.
struct parameter_bytes {
  std::size_t weight = 2;
  /// 4 for a master copy, 2 or 1 for the remainder of `split_weights`, or else 0.
  std::size_t master = 4;
  std::size_t gradient = 2;
  /// Two states of 1 byte are in a `moment_block`, whose scales come on top.
  std::size_t state = 4;
  std::size_t state_count = 2;
  /// Whether the rule is Muon, which also needs room for one whole matrix and its products.
  bool orthogonalizes = false;

  /// In all arrays together.
  [[nodiscard]] constexpr double total() const;

  template <precision_policy Precision>
  [[nodiscard]] static constexpr parameter_bytes of(std::size_t states) {
    using extra = typename detail::weight_access<typename Precision::weights>::extra_type;
    parameter_bytes bytes{sizeof(typename Precision::working), 0,
                          sizeof(typename Precision::gradient), sizeof(typename Precision::state),
                          states};
    if constexpr (!std::is_void_v<extra>) {
      bytes.master = sizeof(extra);
    }
    if constexpr (std::same_as<typename Precision::state, moment_block>) {
      bytes.state = states == 2 ? 1 : sizeof(bf16);
    }
    return bytes;
  }
  template <optimizer_rule Rule, precision_policy Precision>
  [[nodiscard]] static constexpr parameter_bytes of() {
    parameter_bytes bytes = of<Precision>(Rule::state_count);
    bytes.orthogonalizes = detail::is_matrix_rule<Rule>;
    return bytes;
  }
  [[nodiscard]] static parameter_bytes of(precision_id precision, std::size_t states) {
    return std::visit([&]<class Precision>(Precision /*policy*/) { return of<Precision>(states); },
                      detail::policy_of(precision));
  }
  template <optimizer_rule... Rules>
  [[nodiscard]] static parameter_bytes of(precision_id precision,
                                          const std::variant<Rules...>& rule) {
    constexpr std::array<std::size_t, sizeof...(Rules)> states{Rules::state_count...};
    constexpr std::array<bool, sizeof...(Rules)> is_muon{detail::is_matrix_rule<Rules>...};
    parameter_bytes bytes = of(precision, states.at(rule.index()));
    bytes.orthogonalizes = is_muon.at(rule.index());
    return bytes;
  }
};

namespace detail {

// The plan knows storages only by their widths.

/// Whether there is an fp32 master copy. Without one, a step reads the working weights too.
constexpr bool has_master(parameter_bytes bytes) { return bytes.master == sizeof(float); }

constexpr bool has_moment_blocks(parameter_bytes bytes) {
  return bytes.state == 1 && bytes.state_count == 2;
}
constexpr std::size_t state_array_count(parameter_bytes bytes) {
  return has_moment_blocks(bytes) ? 1 : bytes.state_count;
}
constexpr array_width state_width(parameter_bytes bytes) {
  return has_moment_blocks(bytes) ? array_width{sizeof(moment_block), moment_block::size}
                                  : array_width{bytes.state};
}

}  // namespace detail

constexpr double parameter_bytes::total() const {
  const std::size_t block = detail::state_width(*this).bytes_for(block_size);
  return static_cast<double>(weight + master + gradient) +
         static_cast<double>(detail::state_array_count(*this) * block) / block_size;
}

}  // namespace shardstep
