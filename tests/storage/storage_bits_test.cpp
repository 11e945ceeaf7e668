// Every storage, on every ISA, keeps a neighbour of what fp32 computes, and the same one.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include "storage/stored.hpp"
#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/isas.hpp"

namespace test {
namespace {

constexpr std::array<shardstep::any_rule, 4> lean_rules{
    shardstep::adamw{.lr = 0.03, .beta1 = 0.8, .beta2 = 0.95, .eps = 1e-3, .weight_decay = 0.1},
    shardstep::adam{.lr = 0.03, .beta1 = 0.8, .beta2 = 0.95, .eps = 1e-3, .weight_decay = 0.1},
    shardstep::lion{.lr = 0.03, .beta1 = 0.8, .beta2 = 0.95, .weight_decay = 0.1},
    shardstep::adagrad{.lr = 0.03, .eps = 1e-3, .weight_decay = 0.1, .lr_decay = 0.05}};

constexpr shardstep::step_context third_step{
    .step = 3, .grad_scale = 0.75, .seed = 11, .tensor_id = 5};

/// Calls `check(kind, tensor)` on tensors that have had two steps, and have a third gradient.
template <class Check>
void for_each_trained_tensor(std::size_t size, Check check) {
  for (const storages kind : lean_storages) {
    for (std::size_t rule = 0; rule < (kind <= storages::compact ? lean_rules.size() : 1); ++rule) {
      CAPTURE(name_of(kind), rule, size);
      stored tensor(kind, lean_rules.at(rule), random_floats(1, size));
      for (unsigned step = 1; step <= 3; ++step) {
        floats gradient = random_floats(1 + step, size);
        for (std::size_t i = 0; i < size; ++i) {
          gradient[i] = i % 13 == 0 ? 0 : std::ldexp(gradient[i], -static_cast<int>(i % 11));
        }
        tensor.set_gradient(gradient);
        if (step < 3) {
          tensor.step({.step = step});
        }
      }
      check(kind, tensor);
    }
  }
}

/// The first element that is not `exact` rounded up or down to so many significant bits.
std::ptrdiff_t first_stray(const floats& actual, const floats& exact, int bits,
                           int least_exponent = -126) {
  const auto is_neighbour = [&](float found, float value) {
    const double step = std::ldexp(1.0, std::max(std::ilogb(value), least_exponent) + 1 - bits);
    return found == std::floor(value / step) * step || found == std::ceil(value / step) * step;
  };
  const auto stray = std::ranges::mismatch(actual, exact, is_neighbour).in1;
  return stray == actual.end() ? -1 : stray - actual.begin();
}

/// The same for a `moment_block`, by its definition.
std::ptrdiff_t first_stray_moment(const stored& actual, const stored& exact) {
  const floats m = actual.state(0);
  const floats v = actual.state(1);
  const floats exact_m = exact.state(0);
  const floats exact_v = exact.state(1);
  for (std::size_t first = 0; first < m.size(); first += 32) {
    const std::size_t end = std::min(first + 32, m.size());
    double largest_v = 0;
    double largest_m = 0;
    for (std::size_t i = first; i < end; ++i) {
      largest_v = std::max<double>(largest_v, exact_v[i]);
      largest_m = std::max(largest_m, v[i] > 0 ? std::fabs(exact_m[i]) / std::sqrt(v[i]) : 0.0);
    }
    for (std::size_t i = first; i < end; ++i) {
      const double ratio = std::max(exact_v[i] / largest_v, 0x1.4p-32);
      const double step = exact_v[i] > 0 ? std::ldexp(largest_v, std::ilogb(ratio) - 3) : 0;
      const double wanted = exact_v[i] > 0 ? ratio * largest_v : 0;
      if (!(std::fabs(v[i] - wanted) <= 1.001 * step) ||
          !(std::fabs(m[i] - exact_m[i]) <= 1.07 * std::sqrt(v[i]) * largest_m / 127)) {
        return static_cast<std::ptrdiff_t>(i);
      }
    }
  }
  return -1;
}

TEST_CASE("every storage keeps a neighbour of fp32's result", "[isa]") {
  for_each_trained_tensor(1001, [](storages kind, stored tensor) {
    stored exact = tensor.in_fp32();
    exact.step(third_step);
    tensor.step(third_step);

    const int bits = std::array{24, 24, 8, 16, 11, 24}.at(static_cast<std::size_t>(kind));
    CHECK(first_stray(tensor.weights(), exact.weights(), bits,
                      kind == storages::fp16_alone ? -14 : -126) == -1);
    if (tensor.has_blocks()) {
      CHECK(first_stray_moment(tensor, exact) == -1);
      return;
    }
    for (std::size_t k = 0; k < tensor.state_count(); ++k) {
      CHECK(first_stray(tensor.state(k), exact.state(k), kind == storages::split ? 24 : 8) == -1);
    }
  });
}

TEST_CASE("random rounding has the same bits on every ISA, and however a tensor is cut", "[isa]") {
  for (const std::size_t size : {0U, 1U, 9U, 31U, 32U, 33U, 57U, 127U, 300U, 601U}) {
    for_each_trained_tensor(size, [&](storages /*kind*/, const stored& before) {
      stored expected = before;
      expected.step(third_step, every_isa().front());
      for (const auto& on : every_isa()) {
        CAPTURE(name_of(on));
        stored whole = before;
        whole.step(third_step, on);
        CHECK(whole == expected);

        stored pieces = before;
        for (std::size_t first = 0; first < size; first += 96) {
          shardstep::step_context context = third_step;
          context.first_index = first;
          pieces.step(context, on, {{first, std::min(first + 96, size)}});
        }
        CHECK(pieces == expected);
      }
    });
  }
}

TEST_CASE("pairs have the bits of scalar code from an odd index, and beside large values",
          "[isa]") {
  constexpr std::size_t size = 1001;
  floats values = random_floats(5, size);
  for (std::size_t i = 100; i < size; i += 171) {
    values[i] *= std::array{0x1p60F, 8.0F, 0x1p70F, -0x1p40F}.at(i % 4);
  }
  for (const storages kind : lean_storages) {
    stored before(kind, lean_rules[0], values);
    std::ranges::reverse(values);
    before.set_gradient(values);
    shardstep::step_context context = third_step;
    context.first_index = before.has_blocks() ? 32 : 33;
    stored expected = before;
    expected.step(context, every_isa().front());
    for (const auto& on : every_isa()) {
      CAPTURE(name_of(kind), name_of(on));
      stored tensor = before;
      tensor.step(context, on);
      CHECK(tensor == expected);
    }
  }
}

TEST_CASE("a NaN stays one, and the largest values stay finite, in every storage and ISA",
          "[isa]") {
  constexpr std::size_t size = 75;
  for (const auto& on : every_isa()) {
    for (const storages kind : lean_storages) {
      CAPTURE(name_of(on), name_of(kind));
      // All bits set: adding anything to these would carry into the sign, and leave a zero.
      for (const std::uint32_t bits : {0x7fff'ffffU, 0xffff'ffffU, 0x7f80'0001U}) {
        stored tensor(kind, shardstep::adamw{}, floats(size, float_from(bits)));
        for (int step = 1; step <= 2; ++step) {
          CHECK(std::ranges::all_of(tensor.working(), [](float w) { return std::isnan(w); }));
          CHECK(std::ranges::all_of(tensor.weights(), [](float w) { return std::isnan(w); }));
          tensor.step({.step = step}, on);
        }
      }
    }

    // The step adds a quarter of the way from the largest value to infinity.
    const auto beyond_largest = [&](storages kind, float largest, double gap) {
      stored tensor(kind, shardstep::adamw{.lr = gap / 4, .beta1 = 0, .weight_decay = 0},
                    floats(size, -largest));
      tensor.set_gradient(floats(size, 1.0F));
      tensor.step({.step = 1}, on);
      return tensor.weights() == floats(size, -largest);
    };
    CHECK(beyond_largest(storages::pure_bf16, 0x1.fep127F, 0x1p120));
    CHECK(beyond_largest(storages::compact, 0x1.fffep127F, 0x1p112));
    CHECK(beyond_largest(storages::fp16_alone, 65504.0F, 32));
  }
}

TEST_CASE("one largest value among ordinary ones stays finite, in any lane", "[isa]") {
  constexpr std::size_t size = 64;
  const float largest = GENERATE(0x1.fep127F, -0x1.fep127F);
  // The step adds three quarters of the way from that value to infinity.
  const shardstep::adamw rule{.lr = 0x1.8p119, .beta1 = 0, .weight_decay = 0};
  for (const auto& on : every_isa()) {
    for (std::size_t i = 0; i < size; ++i) {
      CAPTURE(name_of(on), i);
      floats weights(size, 3.0F);
      floats gradient(size, 0.0F);
      weights[i] = largest;
      gradient[i] = -std::copysign(1.0F, largest);
      stored tensor(storages::pure_bf16, rule, weights);
      tensor.set_gradient(gradient);
      tensor.step({.step = 1}, on);
      REQUIRE(tensor.weights() == weights);
    }
  }
}

}  // namespace
}  // namespace test
