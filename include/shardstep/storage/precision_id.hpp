#pragma once

// The built-in precisions as values, for flags and configs.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <variant>

#include <shardstep/core/error.hpp>
#include <shardstep/core/text.hpp>
#include <shardstep/storage/precision.hpp>

namespace shardstep {

/// A built-in precision, chosen at run time.
enum class precision_id : std::uint8_t { fp32, mixed_bf16, mixed_fp16, split, pure_bf16, compact };

/// In the order of `precision_id`.
inline constexpr std::array<std::string_view, 6> precision_names{"fp32",  "bf16",      "fp16",
                                                                 "split", "pure-bf16", "compact"};

namespace detail {

using any_precision = std::variant<precision::fp32, precision::mixed_bf16, precision::mixed_fp16,
                                   precision::split, precision::pure_bf16, precision::compact>;

inline any_precision policy_of(precision_id id) {
  constexpr std::array<any_precision, precision_names.size()> policies{
      precision::fp32{},  precision::mixed_bf16{}, precision::mixed_fp16{},
      precision::split{}, precision::pure_bf16{},  precision::compact{}};
  if (static_cast<std::size_t>(id) >= policies.size()) {
    fail("there is no precision_id ", static_cast<int>(id));
  }
  return policies[static_cast<std::size_t>(id)];
}

}  // namespace detail

[[nodiscard]] inline std::string_view name_of(precision_id id) {
  return precision_names[detail::policy_of(id).index()];
}

/// The inverse of `name_of`, in any letter case. Throws `usage_error` on any other name.
[[nodiscard]] inline precision_id parse_precision(std::string_view name) {
  if (const auto found = detail::position_in_any_case(precision_names, name)) {
    return static_cast<precision_id>(*found);
  }
  detail::fail("unknown precision '", name, "'; use ", detail::either_of(precision_names));
}

}  // namespace shardstep
