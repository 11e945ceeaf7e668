#pragma once

// Muon's orthogonalisation on a GPU. All of it is queued on the device's stream.

#include <cstddef>
#include <span>

#include <shardstep/core/squared_norm.hpp>
#include <shardstep/cuda/backend.cuh>
#include <shardstep/muon/detail/cublas.cuh>
#include <shardstep/muon/detail/matrix_view.hpp>
#include <shardstep/muon/detail/newton_schulz.hpp>

namespace shardstep::detail {

/// Calls `visit(row, column)` for the elements of a matrix that fall to this group.
template <class Group, class Visit>
SHARDSTEP_INLINE void for_each_element(const Group& group, const matrix_view<float>& matrix,
                                       Visit visit) {
  group.each_thread([&](unsigned thread) {
    for (std::size_t k = (group.index() * threads_per_group) + thread;
         k < matrix.rows * matrix.columns; k += group.count() * threads_per_group) {
      visit(k / matrix.columns, k % matrix.columns);
    }
  });
}

/// to = factor from.
struct matrix_copy_body {
  struct shared {};

  matrix_view<float> to;
  matrix_view<float> from;
  float factor;

  template <class Group>
  SHARDSTEP_INLINE void operator()(const Group& group, shared& /*memory*/) const {
    for_each_element(group, to,
                     [&](std::size_t i, std::size_t j) { to(i, j) = factor * from(i, j); });
  }
};

/// x = x / max(|x|, eps).
struct normalize_body {
  struct shared {
    double factor;
  };

  matrix_view<float> x;
  const exact_sum* squares;
  double eps;

  template <class Group>
  SHARDSTEP_INLINE void operator()(const Group& group, shared& memory) const {
    group.each_thread([&](unsigned thread) {
      if (thread == 0) {
        memory.factor = normalizing_factor(squared_norm(*squares).norm(), eps);
      }
    });
    for_each_element(group, x, [&](std::size_t i, std::size_t j) {
      x(i, j) = static_cast<float>(memory.factor * x(i, j));
    });
  }
};

/// Copies the lower triangle of c to the upper. If there is a g, c holds g^2, and becomes the
/// quintic's a I + b g + c g^2 on the way.
struct mirror_body {
  struct shared {};

  matrix_view<float> c;
  matrix_view<float> g{};

  template <class Group>
  SHARDSTEP_INLINE void operator()(const Group& group, shared& /*memory*/) const {
    for_each_element(group, c, [&](std::size_t i, std::size_t j) {
      if (j <= i) {
        float value = c(i, j);
        if (g.data != nullptr) {
          value = (quintic::b * g(i, j)) + (quintic::c * value) + (i == j ? quintic::a : 0.0F);
        }
        c(i, j) = value;
        c(j, i) = value;
      }
    });
  }
};

/// The operations of `newton_schulz`. cuBLAS computes both triangles of a symmetric product,
/// because it promises tensor cores only for whole products.
struct cublas_algebra {
  using element = float;

  cudaStream_t stream;
  cublas* products;
  exact_sum* squares;

  void normalize(matrix_view<float> x, matrix_view<float> u, double eps) const {
    copy(x, u, 1.0F);
    backend<cuda>::zero({stream}, std::span{squares, 1});
    launch_norm<float>(stream, one_tensor<const float*>::of(x.data, x.rows * x.columns), squares);
    launch_over(x, normalize_body{x, squares, eps});
  }

  void copy(matrix_view<float> to, matrix_view<float> from, float factor) const {
    launch_over(to, matrix_copy_body{to, from, factor});
  }

  void symmetric_product(matrix_view<float> c, matrix_view<float> a, matrix_view<float> b) const {
    products->multiply(c, a, b);
    launch_over(c, mirror_body{c});
  }

  void polynomial(matrix_view<float> p, matrix_view<float> g) const {
    products->multiply(p, g, g);
    launch_over(p, mirror_body{p, g});
  }

  void apply(matrix_view<float> y, matrix_view<float> q, matrix_view<float> x,
             matrix_view<float> /*spare*/) const {
    products->multiply(y, q, x);
  }

 private:
  template <class Body>
  void launch_over(matrix_view<float> matrix, const Body& body) const {
    constexpr std::size_t groups = 4096;  // Enough to fill any GPU.
    launch_tiles(stream, divide_up(matrix.rows * matrix.columns, threads_per_group), body, groups);
  }
};

template <>
class orthogonalizer<cuda> {
 public:
  explicit orthogonalizer(const cuda& device) : device_(device) {}

  void move_to(const cuda& device) { device_ = device; }

  static void check_memory(const void* address) { check_reachable(address); }

  void operator()(const muon& rule, float* matrix, std::size_t rows, std::size_t columns,
                  const matrix_form& form, std::span<std::byte> workspace) {
    products_.prepare(device_.stream, rule.products);
    const cublas_algebra algebra{device_.stream, &products_,
                                 take_matrix<exact_sum>(workspace, 1, 1).data};
    orthogonalize(algebra, rule, {matrix, rows, columns, columns}, form, workspace);
  }

 private:
  cuda device_;
  cublas products_;
};

}  // namespace shardstep::detail
