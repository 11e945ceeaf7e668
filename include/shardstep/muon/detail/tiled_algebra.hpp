#pragma once

// The operations of `newton_schulz` on the CPU. Each cuts its result into tiles that depend only on
// the shape, and one thread computes a whole tile, so the bits do not depend on the threads.

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <exception>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/function_ref.hpp>
#include <shardstep/cpu/device.hpp>
#include <shardstep/cpu/parallel.hpp>
#include <shardstep/muon/detail/matrix_view.hpp>
#include <shardstep/muon/detail/newton_schulz.hpp>

namespace shardstep::detail {

/// A larger tile packs its operands fewer times. A smaller one wastes less on the diagonal of a
/// symmetric product, and keeps more threads busy.
inline constexpr std::size_t symmetric_tile_side = 128;
inline constexpr std::size_t full_tile_side = 256;

struct tile {
  index_range rows;
  index_range columns;
};

/// Row by row, the tiles of this height and width that cover a matrix.
template <class T>
std::vector<tile> tiles_of(matrix_view<T> matrix, std::size_t height, std::size_t width) {
  std::vector<tile> tiles;
  for (std::size_t top = 0; top < matrix.rows; top += height) {
    for (std::size_t left = 0; left < matrix.columns; left += width) {
      tiles.push_back({{top, std::min(top + height, matrix.rows)},
                       {left, std::min(left + width, matrix.columns)}});
    }
  }
  return tiles;
}

/// What one thread keeps from tile to tile. `Products` has `multiply(c, a, b)`.
template <class Products>
class tile_worker {
 public:
  /// One tile of a b, which is valid until the next call.
  template <class T>
  matrix_view<float> product(matrix_view<T> a, matrix_view<T> b, tile at) {
    const std::size_t width = at.columns.size();
    memory_.resize(std::max(memory_.size(), at.rows.size() * width));
    const matrix_view<float> c{memory_.data(), at.rows.size(), width, width};
    products_.multiply(c, a.row_block(at.rows), b.column_block(at.columns));
    return c;
  }

 private:
  Products products_;
  std::vector<float> memory_;
};

/// With bf16 for `Element`, only the products with X are in 16 bits. The Gram iteration is unstable
/// in bf16, so those among the squares stay in fp32.
template <class Products, class Element>
class tiled_algebra {
 public:
  using element = Element;
  using worker = tile_worker<Products>;

  /// `workers` is borrowed, and gets one for each thread.
  tiled_algebra(int threads, std::vector<worker>& workers) {
    workers.resize(static_cast<std::size_t>(threads));
    workers_ = workers;
  }

  void normalize(matrix_view<element> x, matrix_view<float> u, double eps) {
    // The square of a float neither overflows nor underflows a double.
    const auto square = [](double value) { return value * value; };
    std::vector<double> sums((u.rows + band - 1) / band);
    for_each_row(u, [&](std::size_t i) {
      double& sum = sums[i / band];
      sum = std::transform_reduce(u.row(i), u.row(i) + u.columns, sum, std::plus{}, square);
    });
    const double norm = std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0));
    copy(x, u, normalizing_factor(norm, eps));
  }

  template <class To, class From, class Factor>
  void copy(matrix_view<To> to, matrix_view<From> from, Factor factor) {
    for_each_row(from, [&](std::size_t i) {
      std::transform(from.row(i), from.row(i) + from.columns, to.row(i), [factor](From value) {
        return static_cast<To>(static_cast<float>(factor * static_cast<float>(value)));
      });
    });
  }

  template <class T>
  void symmetric_product(matrix_view<float> c, matrix_view<T> a, matrix_view<T> b) {
    by_lower_tiles(c, [&](worker& own, tile at) { return own.product(a, b, at); });
  }

  void polynomial(matrix_view<float> p, matrix_view<float> g) {
    by_lower_tiles(p, [&](worker& own, tile at) {
      const matrix_view<float> sum = own.product(g, g, at);
      const matrix_view<float> linear = block_of(g, at);
      for (std::size_t i = 0; i < sum.rows; ++i) {
        std::transform(linear.row(i), linear.row(i) + sum.columns, sum.row(i), sum.row(i),
                       [](float g1, float g2) { return (quintic::b * g1) + (quintic::c * g2); });
        if (at.rows.begin == at.columns.begin) {
          sum(i, i) += quintic::a;
        }
      }
      return sum;
    });
  }

  /// The diagonal of q is much larger than the rest, and so would be its errors in 16 bits. It
  /// stays out of the library's product, and is multiplied in fp32.
  void apply(matrix_view<element> y, matrix_view<float> q, matrix_view<element> x,
             matrix_view<float> spare) {
    const matrix_view<element> rest{reinterpret_cast<element*>(spare.data), q.rows, q.rows, q.rows};
    copy(rest, q, 1.0F);
    std::vector<float> diagonal(q.rows);
    for (std::size_t i = 0; i < q.rows; ++i) {
      diagonal[i] = q(i, i);
      rest(i, i) = element{};
    }

    // Tiles follow the memory. Where that holds X', the result is X' Q, since Q is symmetric.
    const bool turned = x.is_transposed;
    for_each(tiles_of(y.stored(), full_tile_side, full_tile_side), [&](worker& own, tile at) {
      const auto sum = turned ? own.product(x.stored(), rest, at) : own.product(rest, x, at);
      const matrix_view<element> from = block_of(x.stored(), at);
      const matrix_view<element> to = block_of(y.stored(), at);
      std::array<float, full_tile_side> same{};
      for (std::size_t i = 0; i < sum.rows; ++i) {
        if (!turned) {
          same.fill(diagonal[at.rows.begin + i]);
        }
        const float* factors = turned ? &diagonal[at.columns.begin] : same.data();
        add_products(to.row(i), sum.row(i), factors, from.row(i), sum.columns);
      }
    });
  }

 private:
  /// The rows that one thread takes at a time, in order.
  static constexpr std::size_t band = 128;

  template <class T>
  static matrix_view<T> block_of(matrix_view<T> matrix, tile at) {
    return matrix.row_block(at.rows).column_block(at.columns);
  }

  static void add_products(element* to, const float* sums, const float* factors, const element* x,
                           std::size_t size) {
    for (std::size_t j = 0; j < size; ++j) {
      to[j] = static_cast<element>(sums[j] + (factors[j] * static_cast<float>(x[j])));
    }
  }

  /// Fills the symmetric c from `compute(worker, tile)` for the tiles of its lower triangle.
  template <class Compute>
  void by_lower_tiles(matrix_view<float> c, const Compute& compute) {
    std::vector<tile> tiles = tiles_of(c, symmetric_tile_side, symmetric_tile_side);
    std::erase_if(tiles, [](tile at) { return at.columns.begin > at.rows.begin; });
    for_each(tiles, [&](worker& own, tile at) {
      const matrix_view<float> values = compute(own, at);
      const matrix_view<float> lower = block_of(c, at);
      const matrix_view<float> upper = block_of(c, {at.columns, at.rows});
      for (std::size_t i = 0; i < values.rows; ++i) {
        std::copy_n(values.row(i), values.columns, lower.row(i));
      }
      for (std::size_t j = 0; j < values.columns; ++j) {
        for (std::size_t i = lower.data == upper.data ? j : 0; i < values.rows; ++i) {
          upper.row(j)[i] = values.row(i)[j];
        }
      }
    });
  }

  template <class T, class Work>
  void for_each_row(matrix_view<T> matrix, const Work& work) {
    for_each(tiles_of(matrix, band, matrix.columns), [&](worker& /*own*/, tile at) {
      for (std::size_t i = at.rows.begin; i < at.rows.end; ++i) {
        work(i);
      }
    });
  }

  /// Calls `work(worker, tile)` for each tile, on whichever thread is free. A library may throw,
  /// and a thread must not, so the first exception is thrown again afterwards.
  void for_each(const std::vector<tile>& tiles, function_ref<void(worker&, tile)> work) {
    std::atomic<std::size_t> next = 0;
    std::atomic_flag failed;
    std::exception_ptr failure;
    const cpu<> threads{static_cast<int>(workers_.size())};
    in_parallel(threads, tiles.size() * elements_per_thread, [&](part share) {
      try {
        for (std::size_t k = next++; k < tiles.size(); k = next++) {
          work(workers_[share.index], tiles[k]);
        }
      } catch (...) {
        if (!failed.test_and_set()) {
          failure = std::current_exception();
        }
      }
    });
    if (failure) {
      std::rethrow_exception(failure);
    }
  }

  std::span<worker> workers_;
};

}  // namespace shardstep::detail
