#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <span>
#include <tuple>
#include <variant>

#include <shardstep/steps.hpp>

#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/isas.hpp"

namespace rule_runs {
namespace {

namespace ss = shardstep;

constexpr std::size_t width = 9;
constexpr std::size_t size = 5 * width;
using matrix = float[size];

template <class... Rules>
struct recorded_run {
  std::variant<Rules...> rule;
  matrix weights[3];  // after each of `snapshot_steps`
  std::size_t state_count;
  matrix states[2];  // after the last
};
using dense_run = recorded_run<ss::sgd, ss::momentum_sgd, ss::lamb>;
using sparse_run = recorded_run<ss::sparse_adam, ss::adagrad, ss::sgd>;

#include "fixtures/rule_runs.inc"

/// A buffer, with the largest magnitude that each element has had. Rounding errors are relative to
/// that, and for a weight also to the rate.
struct tracked {
  std::array<float, size> values{};
  std::array<float, size> peaks{};

  void observe() {
    std::ranges::transform(values, peaks, peaks.begin(),
                           [](float value, float peak) { return std::max(peak, std::abs(value)); });
  }

  void require_close_to(const matrix& expected, std::int64_t step, double rate = 0) const {
    const double roundings = 3 * std::sqrt(static_cast<double>(step));
    for (std::size_t i = 0; i < size; ++i) {
      CAPTURE(step, i);
      const double tolerance = roundings * test::float_epsilon * (peaks.at(i) + rate);
      REQUIRE(std::isfinite(tolerance));
      REQUIRE_THAT(values.at(i), test::WithinAbs(expected[i], tolerance));
    }
  }
};

template <class Rule, class Run, class GradientAt>
void replay(const ss::cpu<>& device, const Rule& rule, const Run& run, GradientAt gradient_at) {
  tracked weights;
  std::array<tracked, Rule::state_count> states;
  std::ranges::copy(initial_weights, weights.values.begin());
  weights.observe();
  std::int64_t step = 0;
  for (std::size_t snapshot = 0; snapshot < std::size(snapshot_steps); ++snapshot) {
    for (; step < snapshot_steps[snapshot]; ++step) {
      std::apply(
          [&](auto&... state) {
            ss::step(device, rule, {.step = step + 1}, std::span<float>{weights.values},
                     gradient_at(step), std::span<float>{state.values}...);
            (weights.observe(), ..., state.observe());
          },
          states);
    }
    weights.require_close_to(run.weights[snapshot], step, rule.lr);
  }
  for (std::size_t k = 0; k < run.state_count; ++k) {
    INFO("state " << k);
    states.at(k).require_close_to(run.states[k], step);
  }
}

template <class Run, std::size_t Count, class GradientAt>
void replay_all(const Run (&runs)[Count], GradientAt gradient_at) {
  for (const ss::cpu<>& device : test::every_isa()) {
    for (const Run& run : runs) {
      INFO(test::name_of(device) << ", run " << &run - runs);
      std::visit([&](const auto& rule) { replay(device, rule, run, gradient_at); }, run.rule);
    }
  }
}

}  // namespace

TEST_CASE("SGD follows PyTorch, and LAMB optax, for 12 steps", "[isa]") {
  replay_all(dense_runs, [](std::int64_t step) { return std::span<const float>{gradients[step]}; });
}

TEST_CASE("sparse steps follow PyTorch through repeated rows and empty lists", "[isa]") {
  replay_all(sparse_runs, [](std::int64_t step) {
    const std::span rows{lists[step]};
    return ss::sparse_gradient{rows, std::span{gradients[step]}.first(rows.size() * width), width};
  });
}

}  // namespace rule_runs
