// The programs' command lines. A program lists its flags in a table, and CLI11 parses them and
// writes the help. CLI11 is slow to compile, so only flags.cpp includes it.
#pragma once

#include <charconv>
#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>
#include <vector>

namespace cli {

class flag_error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// The kind of value that a flag takes, bound to the variable that receives it.
struct flag_value {
  std::string placeholder;  ///< For the help text, such as "N". Empty if it takes none.
  std::string initial;      ///< The default for the help text; may be empty.
  std::string expected;     ///< For errors, such as "a whole number from 1 to 8".
  std::function<bool(std::string_view)> assign;  ///< False, or throws, for a bad value.
};

struct flag {
  std::string name;
  flag_value value;
  std::string help;
};

/// Numbers are decimal. CLI11's own conversion would read 010 as 8, and -1 as 2^64 - 1.
template <std::integral T>
flag_value whole_number(T& target, std::type_identity_t<T> least, std::type_identity_t<T> most) {
  return {
      .placeholder = "N",
      .initial = std::to_string(target),
      .expected = "a whole number from " + std::to_string(least) + " to " + std::to_string(most),
      .assign = [&target, least, most](std::string_view text) {
        const char* const last = std::to_address(text.end());
        const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, target);
        return error == std::errc{} && end == last && target >= least && target <= most;
      }};
}

flag_value real_number(double& target, std::string_view placeholder, double least, double most);
flag_value real_number(std::optional<double>& target, std::string_view placeholder, double least,
                       double most);
flag_value file_name(std::string& target);
flag_value folder_name(std::string& target);
/// Bytes such as "64GiB", and a positive count such as "7B".
flag_value size(std::optional<std::size_t>& target);
flag_value count(std::optional<std::size_t>& target);
/// For a flag that takes no value.
flag_value present(bool& target);
flag_value one_of(std::string& target, const std::vector<std::string_view>& choices);
/// One of `shardstep::precision_names`.
flag_value precision(std::string& target);

using flag_names = std::set<std::string, std::less<>>;

/// Assigns each `--flag value` or `--flag=value` in turn, so the last of a repeated flag counts.
/// Throws flag_error, naming the argument, for anything else. Returns the flags that were given.
flag_names parse_flags(std::span<const flag> flags, std::span<const std::string_view> arguments);

/// The text for `--help`.
std::string describe_flags(const std::string& program, const std::string& purpose,
                           std::span<const flag> flags);

}  // namespace cli
