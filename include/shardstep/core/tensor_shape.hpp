#pragma once

// The extents of a tensor.

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/core/error.hpp>

namespace shardstep {
namespace detail {

/// Far beyond any model, and small enough that no padded size or byte count can overflow.
inline constexpr std::size_t most_elements = std::size_t{1} << 56U;

inline std::string list_text(const std::vector<std::size_t>& numbers) {
  std::string list;
  for (const std::size_t number : numbers) {
    list += concat(list.empty() ? "" : ", ", number);
  }
  return "[" + list + "]";
}

}  // namespace detail

/// A tensor's extents, written as `{rows, columns}` in any integer types. `{}` is a scalar.
class tensor_shape {
 public:
  template <std::integral... Extents>
  tensor_shape(Extents... extents)  // NOLINT(google-explicit-constructor): for `.shape = {2, 3}`
      : tensor_shape(std::vector<std::size_t>{checked(extents)...}) {}

  tensor_shape(std::vector<std::size_t> extents)  // NOLINT(google-explicit-constructor): likewise
      : extents_(std::move(extents)),
        size_(std::find(extents_.begin(), extents_.end(), 0) == extents_.end() ? 1 : 0) {
    for (const std::size_t extent : extents_) {
      if (size_ != 0 && extent > detail::most_elements / size_) {
        detail::fail("the shape ", text(), " has more than 2^56 elements; check its extents");
      }
      size_ *= extent;
    }
  }

  [[nodiscard]] const std::vector<std::size_t>& extents() const { return extents_; }

  /// The number of elements.
  [[nodiscard]] std::size_t size() const { return size_; }

  /// For instance "[2, 3]".
  [[nodiscard]] std::string text() const { return detail::list_text(extents_); }

  friend bool operator==(const tensor_shape&, const tensor_shape&) = default;

 private:
  template <std::integral Extent>
  static std::size_t checked(Extent extent) {
    if (std::cmp_less(extent, 0)) {
      detail::fail("a shape has the extent ", extent, "; extents cannot be negative");
    }
    return static_cast<std::size_t>(extent);
  }

  std::vector<std::size_t> extents_;
  std::size_t size_;
};

}  // namespace shardstep
