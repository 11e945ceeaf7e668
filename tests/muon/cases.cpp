// What Muon's step must do on every device.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <utility>
#include <vector>

#include "muon/reference.hpp"
#include "muon/run.hpp"
#include "support/catch.hpp"
#include "support/floats.hpp"

namespace test {
namespace {

namespace ss = shardstep;
using floats = std::vector<float>;
using ss::matrix_products;

struct pytorch_run {
  ss::muon rule;
  ss::tensor_shape shape;
  ss::matrix_form form;
  floats weights;
  floats momentum;
};

struct pytorch_error {
  double decay;
  double error;
};

#include "fixtures/pytorch_muon.inc"

/// Infinite if the lengths differ or there is a NaN.
template <class T>
double largest_difference(const floats& found, const std::vector<T>& expected) {
  double largest = found.size() == expected.size() ? 0 : HUGE_VAL;
  for (std::size_t k = 0; k < std::min(found.size(), expected.size()); ++k) {
    const double difference = std::abs(double{found[k]} - expected[k]);
    largest = std::isnan(difference) ? HUGE_VAL : std::max(largest, difference);
  }
  return largest;
}

/// orthogonalize(u), as the step from zero weights whose rate undoes the factor s.
floats orthogonalized(const floats& u, std::size_t rows, ss::muon rule) {
  const std::size_t columns = u.size() / rows;
  rule.lr = std::sqrt(std::min(1.0, static_cast<double>(columns) / static_cast<double>(rows)));
  rule.momentum = 0;
  muon_run run{.rule = rule, .shape = {rows, columns}, .weights = floats(u.size()), .gradient = u};
  step_muon(run);
  std::ranges::transform(run.weights, run.weights.begin(), [](float w) { return -w; });
  return run.weights;
}

TEST_CASE("muon follows the plain polynomial in every shape") {
  // The last three have several tiles each way, and partial ones.
  const auto [rows, columns] = GENERATE(table<std::size_t, std::size_t>(
      {{1, 1}, {1, 37}, {37, 1}, {2, 3}, {24, 24}, {131, 263}, {263, 131}, {140, 140}}));
  CAPTURE(rows, columns);
  const floats u = random_floats(1, rows * columns);
  const std::vector expected = plain_newton_schulz(u, rows);
  const double typical = 1 / std::sqrt(static_cast<double>(std::max(rows, columns)));
  CHECK(largest_difference(orthogonalized(u, rows, {.products = matrix_products::fp32}), expected) <
        1e-4 * typical);
  CHECK(largest_difference(orthogonalized(u, rows, {}), expected) < 0.12 * typical);
}

TEST_CASE("muon takes any number of iterations") {
  const int iterations = GENERATE(1, 2, 3, 4, 6, 7, 10);
  const floats u = with_spectrum(12, 20, 2);
  const ss::muon rule{.iterations = iterations, .products = matrix_products::fp32};
  CHECK(largest_difference(orthogonalized(u, 12, rule), plain_newton_schulz(u, 12, iterations)) <
        1e-3);
}

TEST_CASE("muon stays bounded through 99 iterations on a matrix of low rank") {
  const auto products = GENERATE(matrix_products::fastest, matrix_products::fp32);
  const floats x =
      orthogonalized(with_spectrum(12, 20, 30), 12, {.iterations = 99, .products = products});
  CHECK(largest_difference(x, floats(x.size())) < 1.3);
}

TEST_CASE("muon is no further from the polynomial than PyTorch, however ill the condition") {
  const pytorch_error theirs = GENERATE(from_range(pytorch_errors));
  CAPTURE(theirs.decay);
  const floats u = with_spectrum(136, 264, theirs.decay);
  const std::vector expected = plain_newton_schulz(u, 136);
  const auto error_with = [&](matrix_products products) {
    const floats found = orthogonalized(u, 136, {.products = products});
    double squares = 0;
    double differences = 0;
    for (std::size_t k = 0; k < u.size(); ++k) {
      squares += expected[k] * expected[k];
      differences += (found[k] - expected[k]) * (found[k] - expected[k]);
    }
    return std::sqrt(differences / squares);
  };
  CHECK(error_with(matrix_products::fastest) <= theirs.error);
  CHECK(error_with(matrix_products::fp32) <= theirs.error / 100);
}

TEST_CASE("muon takes PyTorch's steps in every form") {
  const pytorch_run theirs = GENERATE(from_range(pytorch_runs));
  muon_run run{theirs.rule, theirs.shape, theirs.form, initial_weights, {}};
  run.rule.products = GENERATE(matrix_products::fastest, matrix_products::fp32);
  CAPTURE(run.shape.text(), run.form.inputs_first, run.form.splits, run.rule.products);
  run.context.grad_scale = 0.25;
  for (const floats& gradient : gradients) {
    run.gradient = gradient;
    std::ranges::transform(gradient, run.gradient.begin(), [](float g) { return 4 * g; });
    step_muon(run);
    ++run.context.step;
  }
  CHECK(largest_difference(run.momentum, theirs.momentum) < 1e-6);
  // The weights move by up to 0.4, and PyTorch's bf16 is good to a few hundredths of that.
  CHECK(largest_difference(run.weights, theirs.weights) < 0.012);
}

TEST_CASE("muon's norm takes zeros, and the largest and smallest floats") {
  const auto products = GENERATE(matrix_products::fastest, matrix_products::fp32);
  const auto [scale, eps] = GENERATE(table<float, double>(
      {{largest_float, 1e-7}, {1e-9F, 1e-7}, {1e-30F, 0.0}, {0x1p-130F, 0.0}}));
  CAPTURE(scale, eps);
  const floats u = random_floats(2, 60, scale);
  const ss::muon rule{.eps = eps, .products = products};
  CHECK(largest_difference(orthogonalized(u, 5, rule), plain_newton_schulz(u, 5, 5, eps)) < 0.02);
  CHECK(orthogonalized(floats(60), 5, rule) == floats(60));
}

TEST_CASE("muon leaves an empty tensor alone") {
  using shape = ss::tensor_shape;
  muon_run run{{}, GENERATE(shape(0, 5), shape(5, 0), shape(0, 2, 3), shape(2, 0, 3)), {}, {}, {}};
  CHECK_NOTHROW(step_muon(run));
}

TEST_CASE("muon steps a batch in every storage, with each matrix's own random rounding") {
  constexpr std::ptrdiff_t size = 60;
  // Every storage holds multiples of 1/64 exactly.
  const auto exact = [](std::uint32_t seed) {
    floats values = random_floats(seed, 3 * size, 64);
    std::ranges::transform(values, values.begin(), [](float x) { return std::round(x) / 64; });
    return values;
  };
  const muon_run start{.rule = {.lr = 0.3},
                       .shape = {3, 6, 10},
                       .weights = exact(1),
                       .gradient = exact(2),
                       .momentum = exact(3),
                       .context = {.step = 4, .seed = 5, .tensor_id = 6, .first_index = 7}};
  muon_run in_fp32 = start;
  step_muon(in_fp32);
  muon_run batch = start;
  batch.storage = GENERATE(muon_storage::fp32, muon_storage::master_fp16, muon_storage::split,
                           muon_storage::pure_bf16);
  CAPTURE(batch.storage);
  step_muon(batch);
  CHECK(largest_difference(batch.weights, in_fp32.weights) <= 0x1p-7);
  CHECK(largest_difference(batch.momentum, in_fp32.momentum) <= 0x1p-8);

  for (std::ptrdiff_t first = 0; first < 3 * size; first += size) {
    const auto part = [&](const floats& all) {
      return floats(all.begin() + first, all.begin() + first + size);
    };
    muon_run alone{start.rule,
                   {6, 10},
                   {},
                   part(start.weights),
                   part(start.gradient),
                   part(start.momentum),
                   start.context,
                   batch.storage};
    alone.context.first_index += static_cast<std::size_t>(first);
    step_muon(alone);
    CHECK(alone.weights == part(batch.weights));
    CHECK(alone.momentum == part(batch.momentum));
  }
}

}  // namespace
}  // namespace test
