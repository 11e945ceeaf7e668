#pragma once

// The tree that a config is parsed into, and helpers for the text in it.

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include <shardstep/core/error.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/text.hpp>
#include <shardstep/detail/file/file_errors.hpp>

namespace shardstep::detail::configs {

/// A value in a config. A scalar keeps its text: the key that it belongs to decides its type.
struct node {
  enum class form : std::uint8_t { bare, quoted, list, object };

  form kind = form::bare;
  /// It is empty for an item of a list.
  std::string key{};
  std::size_t line = 1;
  std::string text{};
  std::vector<node> children{};

  [[nodiscard]] bool is_scalar() const { return kind == form::bare || kind == form::quoted; }
};

/// Whether `text` is `word` in any letter case. `word` must be in lower case.
inline bool is_word(std::string_view text, std::string_view word) {
  return text.size() == word.size() && lower_case(text) == word;
}

/// These two accept Python's spellings too: None, True and False.
inline bool is_null(std::string_view text) { return is_word(text, "null") || text == "None"; }
inline bool is_boolean(std::string_view text) {
  return is_word(text, "true") || is_word(text, "false");
}

/// The number that all of `text` spells. No key has a use for one beyond the range of a float, so
/// those do not count as numbers.
inline std::optional<double> number_in(std::string_view text) {
  text.remove_prefix(text.starts_with('+') ? 1 : 0);
  const char* const last = std::to_address(text.end());
  double value = 0.0;
  const auto [end, fault] = std::from_chars(std::to_address(text.begin()), last, value);
  return fault == std::errc{} && end == last && is_finite_float(value) ? std::optional{value}
                                                                       : std::nullopt;
}

/// The path of a key, such as "fp16.enabled". It is safe to print, whatever the key holds.
inline std::string path_to(std::string_view parent, std::string_view key) {
  return concat(parent, parent.empty() ? "" : ".", excerpt(key));
}

/// How every error and note starts: "ds_config.json:12: fp16.enabled: ".
inline std::string place(std::string_view file, std::size_t line, std::string_view path) {
  return concat(file, ":", line, ": ", excerpt(path), path.empty() ? "" : ": ");
}

}  // namespace shardstep::detail::configs
