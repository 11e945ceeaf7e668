#pragma once

// Conversions between counts of elements and of bytes, for arrays whose type is known at run time.

#include <cstddef>
#include <span>
#include <type_traits>

#include <shardstep/core/blocks.hpp>

namespace shardstep::detail {

/// The size of an array's elements: `bytes` for each group of `elements`. A group is one element
/// except in moment blocks, and its length always divides `block_size`.
struct array_width {
  std::size_t bytes = 0;
  std::size_t elements = 1;

  [[nodiscard]] constexpr std::size_t bytes_for(std::size_t count) const {
    return divide_up(count, elements) * bytes;
  }

  /// The bytes that hold `range`, which must begin at the start of a group.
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
