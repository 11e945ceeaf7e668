#pragma once

// From a config file's bytes, as any editor saves them, to UTF-8 whose lines end in '\n'.

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include <shardstep/core/error.hpp>
#include <shardstep/detail/file/file_errors.hpp>

namespace shardstep::detail::configs {

inline constexpr std::size_t largest_file = std::size_t{1} << 20U;

/// Stops one byte past the limit. It does not ask for the size, so that the file may be a pipe.
inline std::string read_bytes(const std::string& path) {
  const auto close = [](std::FILE* file) { static_cast<void>(std::fclose(file)); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"), close);
  if (!file) {
    fail_on_file("read", path);
  }
  std::string bytes(largest_file + 1, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  if (std::ferror(file.get()) != 0) {
    fail_on_file("read", path);
  }
  return bytes;
}

/// A surrogate that is left without its partner becomes U+FFFD.
inline std::string to_utf8(std::u16string_view units) {
  std::string text;
  for (std::size_t i = 0; i < units.size(); ++i) {
    char32_t code = units[i];
    if (code >> 10U == 0x36 && i + 1 < units.size() && char32_t{units[i + 1]} >> 10U == 0x37) {
      code = 0x1'0000 + ((code & 0x3ffU) << 10U) + (units[++i] & 0x3ffU);
    } else if (code >> 11U == 0x1b) {
      code = 0xfffd;
    }
    unsigned tail = 0;
    for (const char32_t least : {U'\x80', U'\x800', U'\x10000'}) {
      tail += code >= least ? 1 : 0;
    }
    text += static_cast<char>((tail == 0 ? 0 : 0xff80U >> tail) | code >> (6 * tail));
    while (tail-- > 0) {
      text += static_cast<char>(0x80U | (code >> (6 * tail) & 0x3fU));
    }
  }
  return text;
}

inline std::string from_utf16(std::string_view bytes, bool big_endian) {
  std::u16string units(bytes.size() / 2, u'\0');
  for (std::size_t i = 0; i < units.size(); ++i) {
    const auto first = static_cast<unsigned char>(bytes[2 * i]);
    const auto second = static_cast<unsigned char>(bytes[2 * i + 1]);
    units[i] = static_cast<char16_t>(big_endian ? first * 256 + second : second * 256 + first);
  }
  return to_utf8(units);
}

/// Bytes that are not UTF-8, such as Latin-1 in a comment, pass as they are.
inline std::string decode(std::string_view bytes, const std::string& file) {
  if (bytes.size() > largest_file) {
    fail(file, ": the file is larger than 1 MiB, the limit for a config; check the path");
  }
  // Without a byte-order mark, UTF-16 shows in the empty half of the first letter, which is ASCII.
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
