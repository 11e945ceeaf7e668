#pragma once

// One matrix product on one thread, by Eigen.

#include <algorithm>

#include <Eigen/Core>

#include <shardstep/muon/detail/matrix_view.hpp>

static_assert(EIGEN_VERSION_AT_LEAST(3, 4, 0), "shardstep needs Eigen 3.4 or later; upgrade it");

namespace shardstep::detail {

struct eigen_products {
  /// c = a b, where c is row-major without gaps, and at most one of a and b is transposed.
  static void multiply(matrix_view<float> c, matrix_view<float> a, matrix_view<float> b) {
    std::fill_n(c.data, c.rows * c.columns, 0.0F);
    if (a.is_transposed) {
      add_product<Eigen::ColMajor, Eigen::RowMajor>(c, a, b);
    } else if (b.is_transposed) {
      add_product<Eigen::RowMajor, Eigen::ColMajor>(c, a, b);
    } else {
      add_product<Eigen::RowMajor, Eigen::RowMajor>(c, a, b);
    }
  }

 private:
  /// This is the routine behind Eigen's `a * b`. The operator would start threads of its own, and
  /// the only switch for those is global.
  template <int LeftOrder, int RightOrder>
  static void add_product(matrix_view<float> c, matrix_view<float> a, matrix_view<float> b) {
    using Eigen::Dynamic;
    using Eigen::Index;
    const auto rows = static_cast<Index>(c.rows);
    const auto columns = static_cast<Index>(c.columns);
    const auto depth = static_cast<Index>(a.columns);
    Eigen::internal::gemm_blocking_space<Eigen::RowMajor, float, float, Dynamic, Dynamic, Dynamic>
        blocking(rows, columns, depth, /*num_threads=*/1, /*l3_blocking=*/true);
    Eigen::internal::general_matrix_matrix_product<Index, float, LeftOrder, false, float,
                                                   RightOrder, false, Eigen::RowMajor,
                                                   1>::run(rows, columns, depth, a.data,
                                                           static_cast<Index>(a.stride), b.data,
                                                           static_cast<Index>(b.stride), c.data, 1,
                                                           columns, 1.0F, blocking);
  }
};

}  // namespace shardstep::detail
