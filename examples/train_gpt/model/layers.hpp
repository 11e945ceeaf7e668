// The layers of a transformer. Each `forward` keeps what its `backward` needs. Each `backward`
// takes dy, the gradient of the loss with respect to the output, adds to the gradients of the
// layer's parameters, and returns dx.
//
// Eigen picks the order of a sum from the address of its operands or its destination, except in a
// matrix product of some size. So other sums are evaluated in Eigen's own aligned matrices, and
// only then added to the caller's memory: results do not depend on where that lies.
#pragma once

#include <Eigen/Core>
#include <cmath>
#include <numbers>
#include <span>
#include <utility>

namespace train_gpt {

/// Activations have a row for each token, one sequence after another.
template <class Real>
using matrix = Eigen::Matrix<Real, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <class Real>
auto as_matrix(std::span<const Real> values, Eigen::Index columns) {
  return Eigen::Map<const matrix<Real>>(values.data(), std::ssize(values) / columns, columns);
}

template <class Real>
auto as_matrix(std::span<Real> values, Eigen::Index columns) {
  return Eigen::Map<matrix<Real>>(values.data(), std::ssize(values) / columns, columns);
}

template <class Real>
auto as_row(std::span<const Real> values) {
  return Eigen::Map<const Eigen::RowVectorX<Real>>(values.data(), std::ssize(values));
}

/// total += the sum of the rows of `terms`
template <class Real>
void add_rows(std::span<Real> total, const matrix<Real>& terms) {
  const Eigen::RowVectorX<Real> sum = terms.colwise().sum();
  as_matrix(total, sum.size()) += sum;
}

/// A layer's parameters (T is const), or their gradients.
template <class T>
struct weight_and_bias {
  std::span<T> weight;
  std::span<T> bias;
};

/// y = x W + b
template <class Real>
class linear {
 public:
  matrix<Real> forward(weight_and_bias<const Real> parameters, matrix<Real> x) {
    x_ = std::move(x);
    matrix<Real> y = x_ * as_matrix(parameters.weight, std::ssize(parameters.bias));
    y.rowwise() += as_row(parameters.bias);
    return y;
  }

  [[nodiscard]] matrix<Real> backward(weight_and_bias<const Real> parameters,
                                      weight_and_bias<Real> grads, const matrix<Real>& dy) const {
    as_matrix(grads.weight, dy.cols()).noalias() += x_.transpose() * dy;
    add_rows(grads.bias, dy);
    return dy * as_matrix(parameters.weight, dy.cols()).transpose();
  }

 private:
  matrix<Real> x_;
};

/// y = n * weight + bias, where n = (x - mean(x)) / sqrt(variance(x) + epsilon) in each row
template <class Real>
class layer_norm {
 public:
  matrix<Real> forward(weight_and_bias<const Real> parameters, const matrix<Real>& x) {
    n_.resizeLike(x);
    inverse_deviation_.resize(x.rows());
    matrix<Real> y(x.rows(), x.cols());
    for (Eigen::Index row = 0; row < x.rows(); ++row) {
      auto n = n_.row(row).array();
      n = x.row(row).array() - x.row(row).mean();
      inverse_deviation_[row] = 1 / std::sqrt(n.square().mean() + epsilon);
      n *= inverse_deviation_[row];
      y.row(row) = n * as_row(parameters.weight).array() + as_row(parameters.bias).array();
    }
    return y;
  }

  /// dx = (dn - mean(dn) - n * mean(dn * n)) / deviation, where dn = dy * weight
  [[nodiscard]] matrix<Real> backward(weight_and_bias<const Real> parameters,
                                      weight_and_bias<Real> grads, matrix<Real> dy) const {
    add_rows<Real>(grads.weight, dy.cwiseProduct(n_));
    add_rows(grads.bias, dy);
    for (Eigen::Index row = 0; row < dy.rows(); ++row) {
      const auto n = n_.row(row).array();
      auto d = dy.row(row).array();  // Becomes dn, then dx.
      d *= as_row(parameters.weight).array();
      d = (d - d.mean() - n * (d * n).mean()) * inverse_deviation_[row];
    }
    return dy;
  }

 private:
  static constexpr Real epsilon = static_cast<Real>(1e-5);

  matrix<Real> n_;
  Eigen::VectorX<Real> inverse_deviation_;
};

/// y = x (1 + t) / 2, where t = tanh(a x + b x^3), a = sqrt(2 / pi) and b = 0.044715 a
template <class Real>
class gelu {
 public:
  matrix<Real> forward(matrix<Real> input) {
    x_ = std::move(input);
    const auto x = x_.array();
    t_ = (a * x + b * x.cube()).tanh();
    return half * x * (one + t_.array());
  }

  /// dx = dy (1 + t + x (1 - t^2) (a + 3 b x^2)) / 2
  [[nodiscard]] matrix<Real> backward(matrix<Real> dy) const {
    const auto x = x_.array();
    const auto t = t_.array();
    dy.array() *= half * (one + t + x * (one - t.square()) * (a + 3 * b * x.square()));
    return dy;
  }

 private:
  static constexpr Real one = 1;
  static constexpr Real half = one / 2;
  static constexpr Real a = std::numbers::sqrt2_v<Real> * std::numbers::inv_sqrtpi_v<Real>;
  static constexpr Real b = static_cast<Real>(0.044715) * a;

  matrix<Real> x_;
  matrix<Real> t_;
};

}  // namespace train_gpt
