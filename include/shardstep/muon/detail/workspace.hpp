#pragma once

// The memory and the work that one orthogonalisation takes. This is arithmetic only, so that a plan
// needs no matrix library.

#include <algorithm>
#include <cstddef>

namespace shardstep::detail {

/// Each array in a workspace starts at a multiple of this. Libraries choose their kernels by the
/// alignment of the operands, which would otherwise make the bits depend on addresses.
inline constexpr std::size_t workspace_alignment = 256;

/// The bytes that `orthogonalizer` needs beside a matrix of this shape, however it is split: two
/// copies of the matrix, four squares of its shorter side, and a little for alignment and a norm.
constexpr std::size_t orthogonalizer_bytes(std::size_t rows, std::size_t columns) {
  const std::size_t n = std::min(rows, columns);
  return (sizeof(float) * ((2 * rows * columns) + (4 * n * n))) + (8 * workspace_alignment);
}

/// In proportion to the multiplications of five steps of the Gram iteration.
constexpr double orthogonalizer_cost(std::size_t rows, std::size_t columns) {
  const auto n = static_cast<double>(std::min(rows, columns));
  const auto m = static_cast<double>(std::max(rows, columns));
  return n * n * ((6 * m) + (14 * n));
}

}  // namespace shardstep::detail
