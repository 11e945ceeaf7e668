#pragma once

// Turns a config file's bytes, as any editor saves them, into UTF-8 whose lines end in '\n'.

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include <shardstep/core/error.hpp>
#include <shardstep/detail/file/file_errors.hpp>

namespace shardstep::detail::configs {

inline constexpr std::size_t largest_file = std::size_t{1} << 20U;

/// Converts UTF-16 to UTF-8. A surrogate without its partner becomes the replacement character,
/// U+FFFD, and an odd byte at the end is dropped.
inline std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit_at = [&](std::size_t i) {
    const auto byte = [&](bool first) {
      return static_cast<unsigned char>(bytes[2 * i + (first ? 0 : 1)]);
    };
    return i < bytes.size() / 2 ? static_cast<char16_t>(byte(big_endian) * 256 + byte(!big_endian))
                                : u'\0';
  };
  const auto starts_pair = [&](std::size_t i) {
    return unit_at(i) >> 10U == 0x36 && unit_at(i + 1) >> 10U == 0x37;
  };
  std::u16string units;
  for (std::size_t i = 0; i < bytes.size() / 2; ++i) {
    const bool is_lone = unit_at(i) >> 11U == 0x1b && !starts_pair(i) && !starts_pair(i - 1);
    units += is_lone ? u'\xfffd' : unit_at(i);
  }
  // A path is the standard library's one converter that needs neither a locale nor iconv's modules.
  return std::filesystem::path(units).string();
}

/// `file` names the file in errors. Bytes that are not valid UTF-8, such as Latin-1 in a comment,
/// are kept as they are.
inline std::string decode(std::string_view bytes, const std::string& file) {
  if (bytes.size() > largest_file) {
    fail(file, ": the file is larger than 1 MiB, the limit for a config; check the path");
  }
  if (bytes.starts_with(git_lfs_pointer)) {
    fail(file, ":1: this is a Git LFS pointer, and not the config itself; run git lfs pull");
  }
  // A config starts with an ASCII character. In UTF-16 without a byte-order mark, one of its first
  // two bytes is therefore zero.
  const bool big = bytes.starts_with("\xfe\xff") || bytes.starts_with('\0');
  const bool little = bytes.starts_with("\xff\xfe") || bytes.find('\0') == 1;
  const std::string utf8 = big || little ? from_utf16(bytes, big) : std::string{bytes};

  std::string text;
  char previous = '\0';
  for (const char letter :
       std::string_view{utf8}.substr(utf8.starts_with("\xef\xbb\xbf") ? 3 : 0)) {
    if (letter == '\0') {
      fail(file, ":", std::ranges::count(text, '\n') + 1,
           ": this is not text; check the path, or save the file as UTF-8");
    }
    if (std::exchange(previous, letter) != '\r' || letter != '\n') {
      text += letter == '\r' ? '\n' : letter;
    }
  }
  return text;
}

}  // namespace shardstep::detail::configs
