// The C example's interface, as a C++17 caller sees it.

#include <cmath>
#include <cstddef>
#include <string>
#include <thread>
#include <vector>

#include "steps.h"
#include "support/catch.hpp"

static_assert(__cplusplus == 201703L, "C++20 has leaked out of c_steps");

namespace {

constexpr steps_adamw_rule rule{0.1, 0.8, 0.9, 0.01, 0.5};

struct buffers {
  std::vector<float> w{1, -2, 3}, g{3, -4, 12}, m{0.5, 0, -1}, v{1, 2, 0};

  steps_status step(steps_adamw_rule with, int64_t number, double grad_scale) {
    return steps_adamw(with, number, grad_scale, w.size(), w.data(), g.data(), m.data(), v.data());
  }
};

}  // namespace

TEST_CASE("every argument reaches AdamW and the norm") {
  const buffers before;
  buffers after;
  REQUIRE(after.step(rule, 2, 0.25) == STEPS_OK);
  for (std::size_t i = 0; i < before.w.size(); ++i) {
    const double g = 0.25 * before.g[i];
    const double m = 0.8 * before.m[i] + 0.2 * g;
    const double v = 0.9 * before.v[i] + 0.1 * g * g;
    const double w = 0.95 * before.w[i] - 0.1 * m / (1 - 0.64) / (std::sqrt(v / (1 - 0.81)) + 0.01);
    CHECK_THAT(after.m[i], test::WithinAbs(m, 1e-6));
    CHECK_THAT(after.v[i], test::WithinAbs(v, 1e-6));
    CHECK_THAT(after.w[i], test::WithinAbs(w, 1e-6));
  }
  double norm = 0;
  CHECK(steps_grad_norm(3, before.g.data(), &norm) == STEPS_OK);
  CHECK(norm == 13);
  CHECK(steps_adamw(rule, 1, 1, 0, nullptr, nullptr, nullptr, nullptr) == STEPS_OK);
}

TEST_CASE("errors cross as a code, and a message for the calling thread") {
  buffers b;
  CHECK(b.step(rule, 0, 1) == STEPS_BAD_ARGUMENT);
  CHECK_THAT(steps_last_error(), test::contains("steps count from 1"));
  CHECK(b.step({0.1, 1.5, 0.9, 0, 0}, 1, 1) == STEPS_BAD_ARGUMENT);
  CHECK_THAT(steps_last_error(), test::contains("beta1 = 1.5"));
  CHECK(steps_adamw(rule, 1, 1, 3, b.w.data(), b.g.data(), nullptr, b.v.data()) ==
        STEPS_BAD_ARGUMENT);
  CHECK_THAT(steps_last_error(), test::contains("m is NULL"));
  CHECK(b.w == buffers{}.w);

  std::string elsewhere;
  std::thread([&] {
    steps_grad_norm(3, b.g.data(), nullptr);
    elsewhere = steps_last_error();
  }).join();
  CHECK_THAT(elsewhere, test::contains("norm is NULL"));
  CHECK_THAT(steps_last_error(), test::contains("m is NULL"));
}

TEST_CASE("an ISA that cannot run has a code of its own", "[.absent]") {
  CHECK(buffers{}.step(rule, 1, 1) == STEPS_UNAVAILABLE);
  CHECK_THAT(steps_last_error(), test::contains("SHARDSTEP_ISA asks for"));
}
