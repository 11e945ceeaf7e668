#pragma once

// Muon's orthogonalisation, written once for every device and matrix library.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/core/matrix_form.hpp>
#include <shardstep/muon/detail/matrix_view.hpp>
#include <shardstep/muon/detail/workspace.hpp>
#include <shardstep/rules/muon.hpp>

namespace shardstep::detail {

/// Each device specialises this, with a constructor from the device and with
///
///   void operator()(const muon&, float* matrix, std::size_t rows, std::size_t columns,
///                   const matrix_form&, std::span<std::byte> workspace);
///
/// That replaces the row-major u with s orthogonalize(u / max(|u|, eps)), each of the form's splits
/// alone. The workspace has at least `orthogonalizer_bytes`. The bits depend neither on addresses
/// nor on the number of threads. `move_to(device)` changes the threads or the stream of later
/// calls, and `check_memory(address)` throws if the device cannot reach the address.
template <class Device>
class orthogonalizer;

/// The coefficients of Jordan et al.
struct quintic {
  static constexpr float a = 3.4445F;
  static constexpr float b = -4.7750F;
  static constexpr float c = 2.0315F;
};

/// 1 / max(|u|, eps), except that a zero matrix stays zero even if eps is 0.
SHARDSTEP_INLINE double normalizing_factor(double norm, double eps) {
  const double divisor = norm < eps ? eps : norm;
  return divisor == 0 ? 0 : 1 / divisor;
}

/// Small singular values grow by a with each step, and the rounding errors in G by a^2. After this
/// many steps, G is therefore computed afresh.
inline constexpr int steps_between_restarts = 3;

/// Takes an aligned matrix from the front of `workspace`.
template <class T>
matrix_view<T> take_matrix(std::span<std::byte>& workspace, std::size_t rows, std::size_t columns) {
  const std::size_t bytes = rows * columns * sizeof(T);
  void* start = workspace.data();
  std::size_t left = workspace.size();
  if (std::align(workspace_alignment, bytes, start, left) == nullptr) {
    fail("muon's workspace is too small; give it orthogonalizer_bytes(rows, columns)");
  }
  workspace = workspace.last(left - bytes);
  return {static_cast<T*>(start), rows, columns, columns};
}

/// Replaces u with `scale` orthogonalize(u / max(|u|, eps)).
///
/// A step is X = P X, where P is a polynomial in the Gram matrix G = X X'. With X turned so that it
/// is wide, G is the smaller of the two, and several steps can be taken on it alone:
///
///   P = a I + b G + c G^2,   Q = Q P,   G = P G P,   and after the last of them   X = Q X.
///
/// This is the Gram iteration (Dao-AILab/gram-newton-schulz). G, P and Q are polynomials in one
/// symmetric matrix, so their products are symmetric, and one triangle of each is enough.
///
/// `Algebra` keeps X in its `element` type, and the squares in fp32. It has
///
///   normalize(x, u, eps)            x = u / max(|u|, eps)
///   copy(u, x, factor)              u = factor x
///   polynomial(p, g)                p = a I + b g + c g^2
///   symmetric_product(c, a, b)      c = a b
///   apply(y, q, x, spare)           y = q x; it may overwrite the square `spare`
template <class Algebra>
void newton_schulz(Algebra& algebra, const muon& rule, matrix_view<float> u, float scale,
                   std::span<std::byte> workspace) {
  const std::size_t n = std::min(u.rows, u.columns);
  auto x = take_matrix<typename Algebra::element>(workspace, u.rows, u.columns);
  auto next_x = take_matrix<typename Algebra::element>(workspace, u.rows, u.columns);
  const auto g = take_matrix<float>(workspace, n, n);
  const auto p = take_matrix<float>(workspace, n, n);
  auto q = take_matrix<float>(workspace, n, n);
  auto spare = take_matrix<float>(workspace, n, n);

  algebra.normalize(x, u, rule.eps);
  if (u.rows > u.columns) {
    x = x.transposed();
    next_x = next_x.transposed();
  }
  for (int left = rule.iterations; left > 0;) {
    // The short run comes first, while the singular values are furthest apart.
    const int steps = ((left - 1) % steps_between_restarts) + 1;
    algebra.symmetric_product(g, x, x.transposed());
    algebra.polynomial(q, g);
    for (int step = 1; step < steps; ++step) {
      const matrix_view<float> last_p = step == 1 ? q : p;
      algebra.symmetric_product(spare, last_p, g);
      algebra.symmetric_product(g, spare, last_p);
      algebra.polynomial(p, g);
      algebra.symmetric_product(spare, q, p);
      std::swap(q, spare);
    }
    algebra.apply(next_x, q, x, spare);
    std::swap(x, next_x);
    left -= steps;
  }
  algebra.copy(u, x.stored(), scale);
}

inline float scale_of(muon_scaling scaling, std::size_t outputs, std::size_t inputs) {
  const double ratio = static_cast<double>(outputs) / static_cast<double>(inputs);
  if (scaling == muon_scaling::match_rms_adamw) {
    return static_cast<float>(0.2 * std::sqrt(static_cast<double>(std::max(outputs, inputs))));
  }
  return static_cast<float>(
      std::sqrt(scaling == muon_scaling::original ? std::max(1.0, ratio) : ratio));
}

/// Does the work of `orthogonalizer` with one `Algebra`.
template <class Algebra>
void orthogonalize(Algebra& algebra, const muon& rule, matrix_view<float> matrix,
                   const matrix_form& form, std::span<std::byte> workspace) {
  if (matrix.rows == 0 || matrix.columns == 0) {
    return;
  }
  const matrix_view<float> by_output = form.inputs_first ? matrix.transposed() : matrix;
  const std::span<const std::size_t> whole(&by_output.rows, 1);
  std::size_t first = 0;
  for (const std::size_t outputs : form.splits.empty() ? whole : std::span{form.splits}) {
    newton_schulz(algebra, rule, by_output.row_block({first, first + outputs}).stored(),
                  scale_of(rule.scaling, outputs, by_output.columns), workspace);
    first += outputs;
  }
}

}  // namespace shardstep::detail
