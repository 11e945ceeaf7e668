#pragma once

// Sizes as people type and read them.

#include <array>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

#include <shardstep/core/error.hpp>

namespace shardstep {
namespace detail {

/// Sizes that would overflow stay at the largest, which nothing has room for.
constexpr std::size_t saturating_sum(std::size_t a, std::size_t b) {
  return a > SIZE_MAX - b ? SIZE_MAX : a + b;
}
constexpr std::size_t saturating_product(std::size_t a, std::size_t b) {
  return b != 0 && a > SIZE_MAX / b ? SIZE_MAX : a * b;
}

/// A number times what `factor_of(unit)` says, where the unit is in lower case and has no blanks
/// around it. `kind` and `examples` are for the error.
template <class FactorOf>
double parse_quantity(std::string_view text, std::string_view kind, std::string_view examples,
                      FactorOf factor_of) {
  const std::string_view typed = trimmed(text);
  const char* const last = typed.data() + typed.size();
  double number = 0;
  const auto [end, status] = std::from_chars(last - typed.size(), last, number);
  const std::string unit = lower_case(trimmed({end, static_cast<std::size_t>(last - end)}));
  const std::optional<double> factor = factor_of(unit);
  if (status == std::errc::invalid_argument || !factor || !std::isfinite(number) ||
      typed.starts_with('-')) {
    fail("'", text, "' is not ", kind, "; write it like ", examples);
  }
  if (status != std::errc{} || number * *factor >= 0x1p63) {
    fail("'", text, "' is out of range for ", kind, "; it must be below 2^63");
  }
  return number * *factor;
}

/// `base` for "k", its square for "m", and so on.
inline std::optional<double> power_of_prefix(char prefix, double base) {
  const std::size_t position = std::string_view("kmgtp").find(prefix);
  if (position == std::string_view::npos) {
    return std::nullopt;
  }
  return std::pow(base, static_cast<double>(position + 1));
}

}  // namespace detail

/// Reads "64GiB", "64 GB", "1.5g" or "7.5e9", in any letter case. GB is 10^9 bytes. GiB is 2^30,
/// and so are Gi and a bare G, as for Docker and Slurm. A fraction of a byte is dropped.
[[nodiscard]] inline std::size_t parse_bytes(std::string_view text) {
  const auto factor_of = [](std::string_view unit) -> std::optional<double> {
    if (unit.empty() || unit == "b") {
      return 1.0;
    }
    const std::string_view rest = unit.substr(1);
    if (!rest.empty() && rest != "b" && rest != "i" && rest != "ib") {
      return std::nullopt;
    }
    return detail::power_of_prefix(unit[0], rest == "b" ? 1000 : 1024);
  };
  // A decimal fraction such as 2.01 is stored a little low, which must not cost a byte.
  const double bytes = detail::parse_quantity(text, "a size", "64GiB, 64 GB or 1.5g", factor_of);
  return static_cast<std::size_t>(bytes + 0x1p-6);
}

/// Reads "7B", "125M", "7.5e9" or "1000". K, M, B (or G) and T are powers of 1000.
[[nodiscard]] inline std::size_t parse_count(std::string_view text) {
  const auto factor_of = [](std::string_view unit) -> std::optional<double> {
    if (unit.size() != 1) {
      return unit.empty() ? std::optional{1.0} : std::nullopt;
    }
    return detail::power_of_prefix(unit == "b" ? 'g' : unit[0], 1000);
  };
  const double count = detail::parse_quantity(text, "a count", "7B, 125M or 7.5e9", factor_of);
  if (std::abs(count - std::round(count)) > count * 0x1p-50) {
    detail::fail("'", text, "' is not a whole number");
  }
  return static_cast<std::size_t>(std::round(count));
}

/// Such as "512 B" or "1.5 MiB".
[[nodiscard]] inline std::string format_bytes(std::size_t bytes) {
  constexpr std::array units{" KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
  if (bytes < 1024) {
    return detail::concat(bytes, " B");
  }
  double scaled = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; scaled >= 1023.95; ++unit) {
    scaled /= 1024;
  }
  const auto tenths = static_cast<std::size_t>(std::round(10 * scaled));
  return detail::concat(tenths / 10, ".", tenths % 10, units[unit]);
}

}  // namespace shardstep
