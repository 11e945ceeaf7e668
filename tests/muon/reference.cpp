#include "muon/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace test {
namespace {

using doubles = std::vector<double>;

doubles product(const doubles& a, const doubles& b, std::size_t rows) {
  const std::size_t depth = a.size() / rows;
  const std::size_t columns = b.size() / depth;
  doubles c(rows * columns);
  for (std::size_t i = 0; i < rows; ++i) {
    for (std::size_t k = 0; k < depth; ++k) {
      for (std::size_t j = 0; j < columns; ++j) {
        c[i * columns + j] += a[i * depth + k] * b[k * columns + j];
      }
    }
  }
  return c;
}

doubles transposed(const doubles& a, std::size_t rows) {
  const std::size_t columns = a.size() / rows;
  doubles result(a.size());
  for (std::size_t k = 0; k < a.size(); ++k) {
    result[k % columns * rows + k / columns] = a[k];
  }
  return result;
}

/// The first `count` vectors of a cosine transform, which are orthogonal, as rows times k^-decay.
doubles cosines(std::size_t count, std::size_t size, double decay) {
  doubles rows;
  for (std::size_t k = 0; k < count; ++k) {
    const double frequency =
        std::numbers::pi / static_cast<double>(size) * (static_cast<double>(k) + 0.5);
    for (std::size_t i = 0; i < size; ++i) {
      rows.push_back(std::cos(frequency * (static_cast<double>(i) + 0.5)) *
                     std::pow(static_cast<double>(k + 1), -decay));
    }
  }
  return rows;
}

}  // namespace

doubles plain_newton_schulz(std::span<const float> u, std::size_t rows, int iterations,
                            double eps) {
  doubles x(u.begin(), u.end());
  const double norm = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
  for (double& value : x) {
    value /= std::max(norm, eps);
  }
  for (int step = 0; step < iterations; ++step) {
    const doubles gram = product(x, transposed(x, rows), rows);
    const doubles cubic = product(gram, x, rows);
    const doubles quintic = product(gram, cubic, rows);
    for (std::size_t k = 0; k < x.size(); ++k) {
      x[k] = 3.4445 * x[k] - 4.7750 * cubic[k] + 2.0315 * quintic[k];
    }
  }
  return x;
}

std::vector<float> with_spectrum(std::size_t rows, std::size_t columns, double decay) {
  const doubles u =
      product(transposed(cosines(rows, rows, decay), rows), cosines(rows, columns, 0), rows);
  return {u.begin(), u.end()};
}

}  // namespace test
