// Built without shardstep_add_kernels, by flags that let the compiler fuse every multiply and add.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <shardstep/steps.hpp>

#include "support/arguments.hpp"
#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/isas.hpp"
#include "support/reference.hpp"
#include "support/refusal.hpp"
#include "support/require_cpu.hpp"

#if defined(SHARDSTEP_DISPATCH)
#error "this file tests the kernels that a plain include instantiates"
#endif

namespace {

namespace ss = shardstep;

constexpr std::size_t size = 1003;
constexpr ss::step_context context{.step = 7, .grad_scale = 0.37};

/// A user's own rule: SGD with momentum, on gradients limited to [-limit, limit].
struct clamped_sgd {
  double lr = 0.1;
  double beta1 = 0.9;
  float limit = 0.25F;

  static constexpr std::string_view name = "clamped_sgd";
  static constexpr std::size_t state_count = 1;

  void validate() const {
    if (limit <= 0) {
      throw ss::usage_error("the limit must be positive");
    }
  }

  [[nodiscard]] auto at_step(std::int64_t /*step*/) const {
    return [rate = static_cast<float>(lr), beta = static_cast<float>(beta1),
            bound = limit]<ss::lane_type L>(L& w, L g, L& m) {
      m = beta * m + min(max(g, -L(bound)), bound);
      w -= rate * m;
    };
  }
};

/// Stores the number of lanes that updated each weight.
struct lane_probe {
  double lr = 0;

  static constexpr std::string_view name = "lane_probe";
  static constexpr std::size_t state_count = 0;

  [[nodiscard]] static auto at_step(std::int64_t /*step*/) {
    return []<ss::lane_type L>(L& w, L /*g*/) { w = static_cast<float>(L::width); };
  }
};

/// A value that the compiler cannot fold, or fuse with what follows.
template <class T>
T stored(T value) {
  const volatile T memory = value;
  return memory;
}

/// As `test::every_isa`, but the ISAs that this build leaves out are another build's to test.
std::vector<ss::cpu<>> built_isas() {
  std::vector<ss::cpu<>> devices;
  for (const ss::isa_id id : test::all_isas) {
    if (ss::cpu<>::can_run(id)) {
      devices.push_back({.force_isa = id});
    }
  }
  return devices;
}

template <class Rule, class Element>
void check_against_reference(std::size_t rule_index, test::format type) {
  const test::recipe how{test::all_rules.at(rule_index), type};
  const test::tensor before = test::random_tensor(how, size);
  const test::tensor expected = test::reference_step(how.rule, context, before);
  for (const ss::cpu<>& device : built_isas()) {
    CAPTURE(test::name_of(device), name_of(how));
    test::tensor actual = before;
    test::with_arguments<Rule, Element, Element>(actual, {0, size}, [&](auto... buffers) {
      ss::step(device, std::get<Rule>(how.rule), context, buffers...);
    });
    CHECK(difference(actual, expected) == test::none);
    CHECK(ss::grad_norm(device, actual.gradient.as<Element>()) ==
          test::reference_norm(before.gradient));
  }
}

}  // namespace

TEST_CASE("a build that may fuse gives the bits of one that cannot") {
  check_against_reference<ss::adam, ss::fp16>(0, test::format::fp16);
  check_against_reference<ss::adamw, ss::bf16>(1, test::format::bf16);
  check_against_reference<ss::lion, float>(2, test::format::fp32);
  check_against_reference<ss::adagrad, float>(3, test::format::fp32);
}

TEST_CASE("coefficients are not fused either") {
  // x^2 = 1 - 2^-29 + 2^-60, and only a fused subtraction keeps the last term.
  const double x = stored(1 - 0x1p-30);
  CHECK(1 - ss::unfused_product(x, x) == 0x1p-29);
  CHECK(1 - ss::integer_power(x, 2) == 0x1p-29);
  CHECK(1 - ss::integer_power(x, 3) == 3 * 0x1p-30);
}

TEST_CASE("a user's own rule runs on every ISA") {
  const test::recipe shapes{ss::lion{}};
  const test::tensor before = test::random_tensor(shapes, size);
  test::tensor expected = before;
  for (std::size_t i = 0; i < size; ++i) {
    const float gradient = std::clamp(stored(before.gradient[i] * 0.37F), -0.25F, 0.25F);
    expected.m.set(i, stored(0.9F * before.m[i]) + gradient);
    expected.weights.set(i, before.weights[i] - stored(0.1F * expected.m[i]));
  }
  for (const ss::cpu<>& device : built_isas()) {
    INFO(test::name_of(device));
    test::tensor actual = before;
    const auto step = [&](const clamped_sgd& rule) {
      ss::step(device, rule, context, actual.weights.as<float>(), actual.gradient.as<float>(),
               actual.m.as<float>());
    };
    CHECK_THAT(test::refusal([&] { step({.beta1 = 1}); }),
               test::contains("clamped_sgd has beta1 = 1"));
    CHECK(test::refusal([&] { step({.limit = 0}); }) == "the limit must be positive");
    step({});
    CHECK(difference(actual, expected) == test::none);
  }
}

TEST_CASE("each ISA computes on vectors of its own width") {
  constexpr std::array widths{0.0F, 1.0F, 16.0F, 16.0F, 4.0F};  // by isa_id; AVX2 takes two
  std::vector<float> weights(size);
  const std::vector<float> gradient(size);
  for (const ss::cpu<>& device : built_isas()) {
    ss::step(device, lane_probe{}, context, std::span{weights}, std::span{gradient});
    CHECK(weights[size / 2] == widths.at(static_cast<std::size_t>(device.force_isa)));
  }
#if defined(__AVX512F__)
  CHECK(built_isas().size() == 3);
#elif defined(__AVX2__) || defined(__aarch64__)
  CHECK(built_isas().size() == 2);
#endif
}

namespace {

/// Another library's 16-bit type, over the same memory as ours.
struct foreign_half {
  std::uint16_t bits;
};

template <class Half>
[[gnu::noinline]] std::uint16_t after_foreign_write(Half* ours, foreign_half* theirs) {
  *ours = Half::from_bits(1);
  theirs->bits = 2;
  return ours->bits();
}

}  // namespace

TEST_CASE("an optimised build sees a write to a 16-bit value through another library's type") {
  foreign_half value{};
  foreign_half* volatile theirs = &value;
  CHECK(after_foreign_write(reinterpret_cast<ss::bf16*>(&value), theirs) == 2);
  CHECK(after_foreign_write(reinterpret_cast<ss::fp16*>(&value), theirs) == 2);
}
