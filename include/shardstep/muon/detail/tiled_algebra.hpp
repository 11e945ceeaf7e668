#pragma once

// The operations of `newton_schulz` on the CPU. Each cuts its result into tiles that depend only on
// the shape, and one thread computes a whole tile, so the bits do not depend on the threads.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <exception>
#include <numeric>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/cpu/parallel.hpp>
#include <shardstep/muon/detail/matrix_view.hpp>
#include <shardstep/muon/detail/newton_schulz.hpp>

namespace shardstep::detail {

inline constexpr std::size_t tile_side = 192;

struct tile {
  index_range rows;
  index_range columns;
  std::size_t index;
};

template <class Device, class Products>
class tiled_algebra {
 public:
  using element = float;
  explicit tiled_algebra(const Device& device) : device_(device) {}

  void normalize(matrix_view<float> x, matrix_view<float> u, double eps) {
    double sum = 0;
    for (std::size_t i = 0; i < u.rows; ++i) {
      for (std::size_t j = 0; j < u.columns; ++j) {
        sum += double{u(i, j)} * u(i, j);
      }
    }
    const double factor = sum == 0 ? 0 : 1 / std::max(std::sqrt(sum), eps);
    for (std::size_t i = 0; i < u.rows; ++i) {
      for (std::size_t j = 0; j < u.columns; ++j) {
        x(i, j) = static_cast<float>(factor * u(i, j));
      }
    }
  }

  void symmetric_product(matrix_view<float> c, matrix_view<float> a, matrix_view<float> b,
                         product_terms terms) {
    for_each_product(a, b, true, [&](std::size_t i, std::size_t j, float ab) {
      if (j <= i) {
        c(i, j) = c(j, i) =
            (terms.product * ab) + (terms.left * a(i, j)) + (i == j ? terms.identity : 0);
      }
    });
  }

  void apply(matrix_view<float> y, matrix_view<float> q, matrix_view<float> x, float scale,
             matrix_view<float> /*spare*/) {
    for_each_product(q, x, false,
                     [&](std::size_t i, std::size_t j, float qx) { y(i, j) = scale * qx; });
  }

 private:
  template <class Store>
  void for_each_product(matrix_view<float> a, matrix_view<float> b, bool lower, Store store) {
    const std::size_t across = (b.columns + tile_side - 1) / tile_side;
    const std::size_t count = across * ((a.rows + tile_side - 1) / tile_side);
    std::atomic<std::size_t> next = 0;
    in_parallel(device_, count * elements_per_thread, [&](part /*share*/) {
      std::vector<float> memory(tile_side * tile_side);
      for (std::size_t k = next++; k < count; k = next++) {
        const std::size_t top = k / across * tile_side;
        const std::size_t left = k % across * tile_side;
        if (lower && left > top) {
          continue;
        }
        const auto rows = a.row_block({top, std::min(a.rows, top + tile_side)});
        const auto columns = b.column_block({left, std::min(b.columns, left + tile_side)});
        const matrix_view<float> ab{memory.data(), rows.rows, columns.columns, columns.columns};
        Products::multiply(ab, rows, columns);
        for (std::size_t i = 0; i < ab.rows; ++i) {
          for (std::size_t j = 0; j < ab.columns; ++j) {
            store(top + i, left + j, ab(i, j));
          }
        }
      }
    });
  }

  Device device_;
};

}  // namespace shardstep::detail
