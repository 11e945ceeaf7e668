#pragma once

// A matrix in memory that something else owns.

#include <cstddef>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/blocks.hpp>

namespace shardstep::detail {

/// A row-major matrix whose rows start `stride` elements apart, or the transpose of one.
template <class T>
struct matrix_view {
  T* data;
  std::size_t rows;
  std::size_t columns;
  std::size_t stride;
  bool is_transposed = false;

  [[nodiscard]] SHARDSTEP_INLINE T& operator()(std::size_t row, std::size_t column) const {
    return data[is_transposed ? (column * stride) + row : (row * stride) + column];
  }

  /// The start of a row in memory, which is a column of a transposed view.
  [[nodiscard]] SHARDSTEP_INLINE T* row(std::size_t index) const { return data + (index * stride); }

  [[nodiscard]] matrix_view transposed() const {
    return {data, columns, rows, stride, !is_transposed};
  }

  /// The same elements as they lie in memory, which is row-major.
  [[nodiscard]] matrix_view stored() const { return is_transposed ? transposed() : *this; }

  [[nodiscard]] matrix_view row_block(index_range range) const {
    return {&(*this)(range.begin, 0), range.size(), columns, stride, is_transposed};
  }
  [[nodiscard]] matrix_view column_block(index_range range) const {
    return transposed().row_block(range).transposed();
  }
};

}  // namespace shardstep::detail
