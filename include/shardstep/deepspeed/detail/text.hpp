#pragma once

// Turns a config file's bytes, as any editor saves them, into UTF-8 whose lines end in '\n'.

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include <iconv.h>

#include <shardstep/core/error.hpp>
#include <shardstep/system/memory_limits.hpp>

namespace shardstep::detail::configs {

inline constexpr std::size_t largest_file = std::size_t{1} << 20U;

/// Converts UTF-16 to UTF-8. A surrogate without its partner becomes the replacement character,
/// U+FFFD, and an odd byte at the end is dropped.
inline std::string from_utf16(std::string bytes, bool big_endian) {
  auto* const converter = iconv_open("UTF-8", big_endian ? "UTF-16BE" : "UTF-16LE");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    fail<resource_error>("iconv cannot convert UTF-16 here: ", describe_errno(errno),
                         "; save the config as UTF-8 without \\u escapes, or install the C "
                         "library's gconv modules");
  }
  std::string text(bytes.size() / 2 * 3, '\0');  // No unit becomes more than three bytes.
  char* in = bytes.data();
  char* out = text.data();
  std::size_t in_left = bytes.size() / 2 * 2;
  std::size_t out_left = text.size();
  // The output always fits, so iconv stops early only at a lone surrogate, with `in` pointing to
  // it.
  while (iconv(converter, &in, &in_left, &out, &out_left) == SIZE_MAX) {
    out = std::copy_n("\xef\xbf\xbd", 3, out);
    out_left -= 3;
    in += 2;
    in_left -= 2;
  }
  iconv_close(converter);
  return {text.data(), out};
}

/// `file` names the file in errors. Bytes that are not valid UTF-8, such as Latin-1 in a comment,
/// are kept as they are.
inline std::string decode(std::string_view bytes, const std::string& file) {
  if (bytes.size() > largest_file) {
    fail(file, ": the file is larger than 1 MiB, the limit for a config; check the path");
  }
  // A config starts with an ASCII character. In UTF-16 without a byte-order mark, one of its first
  // two bytes is therefore zero.
  const bool big = bytes.starts_with("\xfe\xff") || bytes.starts_with('\0');
  const bool little = bytes.starts_with("\xff\xfe") || bytes.find('\0') == 1;
  const std::string utf8 = big || little ? from_utf16(std::string{bytes}, big) : std::string{bytes};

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
