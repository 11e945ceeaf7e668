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
  switch (id) {
    case precision_id::fp32:
      return precision::fp32{};
    case precision_id::mixed_bf16:
      return precision::mixed_bf16{};
    case precision_id::mixed_fp16:
      return precision::mixed_fp16{};
    case precision_id::split:
      return precision::split{};
    case precision_id::pure_bf16:
      return precision::pure_bf16{};
    case precision_id::compact:
      return precision::compact{};
  }
  fail("there is no precision_id ", static_cast<int>(id));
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
