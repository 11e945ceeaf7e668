#pragma once

#include <cstddef>
#include <span>
#include <type_traits>

#include <shardstep/core/blocks.hpp>

namespace shardstep::detail {

/// An array takes `bytes` for each group of `elements`, which divides `block_size`.
struct array_width {
  std::size_t bytes = 0;
  std::size_t elements = 1;

  [[nodiscard]] constexpr std::size_t bytes_for(std::size_t count) const {
    return divide_up(count, elements) * bytes;
  }

  /// `range` starts a group.
  [[nodiscard]] constexpr index_range bytes_of(index_range range) const {
    return {bytes_for(range.begin), bytes_for(range.end)};
  }
};

/// The reverse of `as_bytes` and `as_writable_bytes`.
template <class T, class Byte>
auto bytes_as(std::span<Byte> bytes) {
  using element = std::conditional_t<std::is_const_v<Byte>, const T, T>;
  return std::span<element>{reinterpret_cast<element*>(bytes.data()), bytes.size() / sizeof(T)};
}

}  // namespace shardstep::detail
