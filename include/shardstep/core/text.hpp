#pragma once

// String helpers for messages and for parsing.

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>
#include <vector>

namespace shardstep::detail {

inline void append(std::string& text, std::string_view piece) { text += piece; }

/// Appends the shortest digits that read back as `value`, whatever the locale.
template <class Number>
  requires std::is_arithmetic_v<Number>
void append(std::string& text, Number value) {
  std::array<char, 32> digits{};
  text.append(digits.data(),
              std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
}

/// Joins strings and numbers.
template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  std::string text;
  (append(text, pieces), ...);
  return text;
}

/// Such as "a, b or c".
inline std::string either_of(std::span<const std::string_view> names) {
  std::string text;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const char* separator = i + 1 == names.size() ? " or " : ", ";
    text += concat(i == 0 ? "" : separator, names[i]);
  }
  return text;
}

inline std::string lower_case(std::string_view text) {
  std::string lower{text};
  for (char& letter : lower) {
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return lower;
}

/// Without blanks and line ends around it.
inline std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\n")));
  return text.substr(0, text.find_last_not_of(" \t\n") + 1);
}

/// Where `typed` is among `names`, which are in lower case.
inline std::optional<std::size_t> position_in_any_case(std::span<const std::string_view> names,
                                                       std::string_view typed) {
  const auto found = std::find(names.begin(), names.end(), lower_case(typed));
  return found == names.end() ? std::nullopt
                              : std::optional{static_cast<std::size_t>(found - names.begin())};
}

/// The non-empty fields of `text`.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> fields;
  while (!text.empty()) {
    const std::size_t end = text.find(separator);
    if (end != 0) {
      fields.push_back(text.substr(0, end));
    }
    text.remove_prefix(end == std::string_view::npos ? text.size() : end + 1);
  }
  return fields;
}

/// Whether `text` is well-formed UTF-8, which is all that JSON can hold.
inline bool is_utf8(std::string_view text) {
  for (std::size_t i = 0; i < text.size();) {
    const auto lead = static_cast<unsigned char>(text[i++]);
    const int length = std::countl_one(lead);
    char32_t code = lead & (0x7fU >> length);
    for (int k = 1; k < length; ++k, ++i) {
      if (i == text.size() || std::countl_one(static_cast<unsigned char>(text[i])) != 1) {
        return false;
      }
      code = code << 6U | (static_cast<unsigned char>(text[i]) & 0x3fU);
    }
    // Each code point has one spelling, the shortest, and surrogates have none.
    constexpr std::array<char32_t, 5> least{0, 0x80, 0x80, 0x800, 0x1'0000};
    if (length > 4 || code < least[static_cast<std::size_t>(length)] || code > 0x10'ffff ||
        (code >= 0xd800 && code <= 0xdfff)) {
      return false;
    }
  }
  return true;
}

/// The positive integer that `text` starts with, after any blanks.
inline std::optional<long> leading_count(std::string_view text) {
  while (text.starts_with(' ')) {
    text.remove_prefix(1);
  }
  long count = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), count);
  return result.ec == std::errc{} && count > 0 ? std::optional{count} : std::nullopt;
}

}  // namespace shardstep::detail
