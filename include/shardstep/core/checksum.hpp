#pragma once

// A checksum by which ranks notice that they differ by mistake. Unlike std::hash, it is the same in
// every build. It is never stored, so it may change from one release to the next.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

namespace shardstep::detail {

/// Adds one word to `sum`.
constexpr std::uint64_t checksum(std::uint64_t word, std::uint64_t sum) {
  sum = (sum + word + 1) * 0x9e37'79b9'7f4a'7c15U;
  return sum ^ (sum >> 29U);
}

/// Adds bytes to `sum`, and their number, which keeps ("ab", "c") apart from ("a", "bc").
inline std::uint64_t checksum(std::span<const std::byte> bytes, std::uint64_t sum = 0) {
  for (std::size_t i = 0; i < bytes.size(); i += sizeof sum) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[i], std::min(sizeof word, bytes.size() - i));
    sum = checksum(word, sum);
  }
  return checksum(bytes.size(), sum);
}

inline std::uint64_t checksum(std::string_view text, std::uint64_t sum = 0) {
  return checksum(as_bytes(std::span{text}), sum);
}

}  // namespace shardstep::detail
