#pragma once

// What the manual's snippets should compute, worked out without the library.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "support/catch.hpp"

namespace docs {

/// How far an element may be from the reference, as a share of the larger of 1 and its size.
inline constexpr double fp32_error = 1e-5;
inline constexpr double bf16_error = 0x1p-8;

/// From 1 to 2, and exact in bf16.
inline float initial_weight(std::size_t i) { return 1 + static_cast<float>(i % 8) / 8; }

/// Never zero, and exact in bf16 even as a mean over a few ranks.
inline float gradient_at(std::size_t i, std::int64_t t) {
  return static_cast<float>((i + 3 * static_cast<std::size_t>(t)) % 7) - 2.5F;
}

inline double norm_of_gradient(std::size_t size, std::int64_t t) {
  double squares = 0;
  for (std::size_t i = 0; i < size; ++i) {
    squares += gradient_at(i, t) * gradient_at(i, t);
  }
  return std::sqrt(squares);
}

template <class T>
std::vector<T> initial_weights(std::size_t size) {
  std::vector<T> values;
  values.reserve(size);
  for (std::size_t i = 0; i < size; ++i) {
    values.push_back(static_cast<T>(initial_weight(i)));
  }
  return values;
}

template <class T>
std::vector<T> gradients_at(std::size_t size, std::int64_t t) {
  std::vector<T> values;
  values.reserve(size);
  for (std::size_t i = 0; i < size; ++i) {
    values.push_back(static_cast<T>(gradient_at(i, t)));
  }
  return values;
}

/// One tensor under AdamW with the default betas and eps, in doubles.
struct adamw_reference {
  explicit adamw_reference(std::size_t size) : w(initial_weights<double>(size)), m(size), v(size) {}

  /// Update `t`, on `scale` times the gradient of step `gradient_step`.
  void step(std::int64_t t, std::int64_t gradient_step, double scale, double lr, double decay) {
    const double m_correction = 1 - std::pow(0.9, t);
    const double v_correction = 1 - std::pow(0.999, t);
    for (std::size_t i = 0; i < w.size(); ++i) {
      const double g = scale * gradient_at(i, gradient_step);
      m[i] = 0.9 * m[i] + 0.1 * g;
      v[i] = 0.999 * v[i] + 0.001 * g * g;
      w[i] -= lr * (decay * w[i] + m[i] / m_correction / (std::sqrt(v[i] / v_correction) + 1e-8));
    }
  }

  std::vector<double> w, m, v;
};

/// Checks every element, and reports the first that is further off than `error`.
template <class Values>
void check_close(const Values& actual, const std::vector<double>& expected, double error) {
  REQUIRE(actual.size() == expected.size());
  const auto is_close = [&](std::size_t i) {
    return std::fabs(static_cast<float>(actual[i]) - expected[i]) <=
           error * std::fmax(1.0, std::fabs(expected[i]));
  };
  std::size_t i = 0;
  while (i + 1 < expected.size() && is_close(i)) {
    ++i;
  }
  CAPTURE(i, static_cast<float>(actual[i]), expected[i]);
  CHECK(is_close(i));
}

}  // namespace docs
