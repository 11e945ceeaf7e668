// Narrow states follow fp32's over many steps, also where simpler schemes do not.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <utility>

#include "storage/stored.hpp"
#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/refusal.hpp"

namespace test {
namespace {

constexpr std::array narrow_states{storages::pure_bf16, storages::compact};

/// A tensor that starts at zero and its twin in fp32, after steps on the same gradients.
struct twins {
  twins(storages kind, const shardstep::any_rule& rule, std::size_t size)
      : narrow(kind, rule, floats(size)), exact(storages::fp32, rule, floats(size)) {}

  void train(int steps, const floats& gradient) {
    narrow.set_gradient(gradient);
    exact.set_gradient(gradient);
    for (const int end = done + steps; done < end;) {
      narrow.step({.step = ++done});
      exact.step({.step = done});
    }
  }

  /// Takes one step.
  double largest_update(const floats& gradient) {
    floats changes = narrow.weights();
    train(1, gradient);
    std::ranges::transform(changes, narrow.weights(), changes.begin(),
                           [](float before, float after) { return std::fabs(after - before); });
    return std::ranges::max(changes);
  }

  stored narrow;
  stored exact;
  int done = 0;
};

/// The mean of actual / exact, over the elements that are not first in their block.
double mean_ratio(const floats& actual, const floats& exact) {
  double sum = 0;
  double count = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (i % 32 != 0) {
      sum += actual[i] / exact[i];
      ++count;
    }
  }
  return sum / count;
}

/// Values in [0.5, 1] that bf16 holds, times `scale`; the first of each block is `first`.
floats steady_gradient(std::size_t size, float scale, float first) {
  floats gradient = random_floats(7, size);
  for (std::size_t i = 0; i < size; ++i) {
    gradient[i] = i % 32 == 0 ? first : scale * std::round(192 + 64 * gradient[i]) / 256;
  }
  return gradient;
}

TEST_CASE("variance decays as in fp32 at beta2 = 0.999") {
  constexpr std::size_t size = 4096;
  for (const storages kind : narrow_states) {
    // With the block's largest decaying too, and with that one staying, so that codes must fall.
    for (const float lasting : {0.0F, 1.0F}) {
      CAPTURE(name_of(kind), lasting);
      twins run(kind, shardstep::adamw{}, size);
      run.train(500, steady_gradient(size, 1, 1));
      const float before = run.exact.state(1)[1];
      run.train(3000, steady_gradient(size, 0, lasting));
      REQUIRE(run.exact.state(1)[1] < 0.051 * before);
      CHECK(std::fabs(mean_ratio(run.narrow.state(1), run.exact.state(1)) - 1) < 0.05);
    }
  }
}

TEST_CASE("Adagrad's sum grows as in fp32, long after a term is below its last bit") {
  for (const storages kind : narrow_states) {
    twins run(kind, shardstep::adagrad{}, 1024);
    run.train(5000, steady_gradient(1024, 1, 1));
    CHECK(std::fabs(mean_ratio(run.narrow.state(0), run.exact.state(0)) - 1) < 0.02);
  }
}

TEST_CASE("gradients of 1e-9 and of 1e15 leave the states that they do in fp32") {
  for (const storages kind : narrow_states) {
    for (const float scale : {0x1p-30F, 0x1p50F}) {
      CAPTURE(name_of(kind), scale);
      twins run(kind, shardstep::adamw{}, 2048);
      run.train(20, steady_gradient(2048, scale, scale));
      CHECK(std::ranges::min(run.narrow.state(1)) > 0);
      CHECK(std::fabs(mean_ratio(run.narrow.state(0), run.exact.state(0)) - 1) < 0.01);
      CHECK(std::fabs(mean_ratio(run.narrow.state(1), run.exact.state(1)) - 1) < 0.02);
    }
  }
}

TEST_CASE("beside an outlier no Adam update exceeds 5 times the rate") {
  constexpr std::size_t size = 512;
  constexpr shardstep::adamw rule{.weight_decay = 0};
  for (const float outlier : {1e2F, 1e4F, 1e6F, 1e12F}) {
    for (const bool lasts : {true, false}) {
      CAPTURE(outlier, lasts);
      twins run(storages::compact, rule, size);
      double largest = 0;
      for (int step = 0; step < 300; ++step) {
        // A gradient of zero leaves the stored variance alone to divide the momentum.
        floats gradient = random_floats(static_cast<unsigned>(step), size, step % 3 == 2 ? 0 : 1);
        for (std::size_t i = 0; i < size && (lasts || step == 50); i += 32) {
          gradient[i] = outlier;
        }
        largest = std::max(largest, run.largest_update(gradient));
      }
      CHECK(largest < 5 * rule.lr);
    }
  }
}

TEST_CASE("beside an element whose gradient stops, betas are safe or refused") {
  for (const auto& [beta1, beta2] : {std::pair{0.9, 0.82}, {0.99, 0.9802}, {0.9, 0.99999}}) {
    CAPTURE(beta1, beta2);
    const shardstep::adamw rule{.beta1 = beta1, .beta2 = beta2, .eps = 1e-4, .weight_decay = 0};
    twins run(storages::compact, rule, 64);
    double largest = 0;
    for (unsigned step = 0; step < 1200; ++step) {
      floats gradient = random_floats(step, 64, 1e-3F);
      gradient[0] = step < 100 ? gradient[0] : 0;
      largest = std::max(largest, run.largest_update(gradient));
    }
    CHECK(largest < 5 * rule.lr);
  }
  twins run(storages::compact, shardstep::adamw{.beta1 = 0.99, .beta2 = 0.9}, 64);
  CHECK_THAT(refusal([&] { run.train(1, floats(64)); }), contains("at least beta1 squared"));
}

TEST_CASE("beside a lasting outlier of 10,000 times their size, no element stalls") {
  twins run(storages::compact, shardstep::adamw{.weight_decay = 0}, 2048);
  run.train(1000, steady_gradient(2048, 1, 1e4F));
  const floats actual = run.narrow.weights();
  const floats exact = run.exact.weights();
  floats progress(actual.size());
  std::ranges::transform(actual, exact, progress.begin(), std::divides{});
  CHECK(std::ranges::min(progress) > 0.6);
  CHECK(std::fabs(mean_ratio(actual, exact) - 1) < 0.05);
}

TEST_CASE("a block of zeros stays zero, and one that decays gets there") {
  stored tensor(storages::compact, shardstep::adamw{.beta2 = 0.9, .weight_decay = 0},
                floats(80, 0.5F));
  const stored untouched = tensor;
  tensor.step({.step = 1});
  CHECK(tensor == untouched);

  tensor.set_gradient(floats(80, 1e-3F));
  tensor.step({.step = 2});
  tensor.set_gradient(floats(80));
  for (int step = 3; step < 1000; ++step) {
    tensor.step({.step = step});
  }
  CHECK(tensor.state(0) == floats(80));
  CHECK(tensor.state(1) == floats(80));
  CHECK(std::ranges::all_of(tensor.weights(), [](float w) { return w > 0.45F && w < 0.5F; }));
}

TEST_CASE("an element whose variance is not finite does not harm its block") {
  for (const float poison : {1e30F, infinity, quiet_nan}) {
    CAPTURE(poison);
    twins poisoned(storages::compact, shardstep::adamw{}, 40);
    twins clean(storages::compact, shardstep::adamw{}, 40);
    poisoned.train(1, steady_gradient(40, 1, poison));
    clean.train(1, steady_gradient(40, 1, 0));
    CHECK(poisoned.narrow.state(0) == clean.narrow.state(0));
    CHECK(poisoned.narrow.state(1) == clean.narrow.state(1));
    // As in fp32, its own weight shows a gradient that was not finite.
    CHECK(std::isnan(poisoned.narrow.weights()[0]) == std::isnan(poisoned.exact.weights()[0]));
  }
}

}  // namespace
}  // namespace test
