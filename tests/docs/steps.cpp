// Runs the snippets of docs/steps.md and docs/precisions.md.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <shardstep/steps.hpp>

#include "docs/reference.hpp"
#include "support/catch.hpp"

namespace ss = shardstep;

namespace docs {
namespace {

/// One tensor's buffers in mixed precision, before its first step.
struct mixed_tensor {
  explicit mixed_tensor(std::size_t size)
      : working(initial_weights<ss::bf16>(size)),
        master(initial_weights<float>(size)),
        gradient(gradients_at<ss::bf16>(size, 1)),
        m(size),
        v(size) {}

  std::vector<ss::bf16> working;
  std::vector<float> master;
  std::vector<ss::bf16> gradient;
  std::vector<float> m, v;
};

void check_tensor(const mixed_tensor& actual, const adamw_reference& expected) {
  check_close(actual.master, expected.w, fp32_error);
  check_close(actual.working, expected.w, bf16_error);
  check_close(actual.m, expected.m, fp32_error);
  check_close(actual.v, expected.v, fp32_error);
}

}  // namespace

TEST_CASE("steps.md: a step on one tensor") {
  constexpr std::size_t size = 1000;
  const ss::cpu<> device;
  const ss::adamw rule{.lr = 0.1, .weight_decay = 0.5};
  const std::int64_t t = 1;
  mixed_tensor tensor(size);
  auto& [w16, w32, g16, m, v] = tensor;
  adamw_reference expected(size);

  SECTION("in fp32") {
    auto w = initial_weights<float>(size);
    auto g = gradients_at<float>(size, t);
    // fp32. The states come last.
    ss::step(device, rule, {.step = t}, std::span{w}, std::span{g}, std::span{m}, std::span{v});

    expected.step(t, t, 1, 0.1, 0.5);
    check_close(w, expected.w, fp32_error);
    check_close(m, expected.m, fp32_error);
    check_close(v, expected.v, fp32_error);
  }
  SECTION("in mixed precision") {
    const double scale = 0.25;
    // Mixed precision in one pass: scale, update the master, write the 16-bit weight.
    ss::step(device, rule, {.step = t, .grad_scale = scale},
             ss::master_weights{std::span{w16}, std::span{w32}}, std::span{g16}, std::span{m},
             std::span{v});

    expected.step(t, t, scale, 0.1, 0.5);
    check_tensor(tensor, expected);
  }
}

TEST_CASE("steps.md: a step on a list") {
  const ss::cpu<> device;
  const ss::adamw rule{.lr = 0.1, .weight_decay = 0.5};
  const std::int64_t t = 1;
  mixed_tensor matrix(1000);
  mixed_tensor bias(30);
  const std::span w16{matrix.working};
  const std::span w32{matrix.master};
  const std::span g16{matrix.gradient};
  const std::span m{matrix.m};
  const std::span v{matrix.v};
  const std::span b16{bias.working};
  const std::span b32{bias.master};
  const std::span gb16{bias.gradient};
  const std::span mb{bias.m};
  const std::span vb{bias.v};

  ss::tensor_list<ss::adamw, ss::precision::mixed_bf16> tensors;
  tensors.add(ss::master_weights{w16, w32}, g16, m, v);
  tensors.add({.lr_factor = 2, .decay_factor = 0}, ss::master_weights{b16, b32}, gb16, mb, vb);

  double scale = 1;
  SECTION("with clipping") {
    if (const double norm = ss::grad_norm(device, tensors); std::isfinite(norm)) {
      ss::step(device, rule, {.step = t, .grad_scale = ss::clip_factor(norm, 1.0)}, tensors);
    }

    scale = 1 / std::hypot(norm_of_gradient(1000, t), norm_of_gradient(30, t));
  }
  SECTION("in parts") {
    const std::size_t workers = 3;
    for (std::size_t worker = 0; worker < workers; ++worker) {
      const ss::part mine{.index = worker, .count = workers};
      ss::step(device, rule, {.step = t}, tensors, mine);  // on the calling thread
    }
  }

  adamw_reference expected_matrix(1000);
  adamw_reference expected_bias(30);
  expected_matrix.step(t, t, scale, 0.1, 0.5);
  expected_bias.step(t, t, scale, 0.2, 0);
  check_tensor(matrix, expected_matrix);
  check_tensor(bias, expected_bias);
}

TEST_CASE("steps.md: a step on some rows") {
  constexpr std::size_t width = 2;
  const ss::cpu<> device;
  const std::int64_t t = 1;
  std::vector<float> w(4 * width);
  std::vector<float> s(w.size());
  const std::vector tokens{3, 1, 3};
  const std::vector<float> g{1, 2, 3, 4, 5, -6};

  // `g` has a row of `width` values for each token.
  const ss::sparse_gradient gradient{std::span{tokens}, std::span{g}, width};
  ss::step(device, ss::adagrad{.lr = 0.5}, {.step = t}, std::span{w}, gradient, std::span{s});

  CHECK(w == std::vector<float>{0, 0, -0.5, -0.5, 0, 0, -0.5, 0.5});
  CHECK(s == std::vector<float>{0, 0, 9, 16, 0, 0, 36, 16});
}

TEST_CASE("precisions.md: each lean precision keeps the bits that the manual says") {
  constexpr std::size_t size = 1000;
  const ss::cpu<> device;
  const ss::adamw rule{.lr = 0.1, .weight_decay = 0.5};
  const std::int64_t t = 1;
  const std::uint64_t id = 7;
  mixed_tensor tensor(size);
  const std::span w16{tensor.working};
  const std::span g16{tensor.gradient};
  std::vector<float> weights(size);
  adamw_reference expected(size);
  expected.step(t, t, 1, 0.1, 0.5);

  const ss::step_context context{.step = t, .seed = 1, .tensor_id = id};

  SECTION("split") {
    const std::span m{tensor.m};
    const std::span v{tensor.v};
    const std::vector<float> initial = initial_weights<float>(size);
    tensor.working.assign(size, ss::bf16(0.0F));
    // split
    ss::buffer<std::int16_t> remainder(device, w16.size());
    const ss::split_weights exact{w16, remainder.span()};
    exact.write(initial);  // from floats; zero remainders mean just the bf16 weights
    ss::step(device, rule, context, exact, g16, m, v);

    exact.read(weights);
    check_close(weights, expected.w, fp32_error);
    check_close(w16, expected.w, bf16_error);
  }
  SECTION("pure-bf16") {
    std::vector<ss::bf16> states(2 * size);
    const auto m16 = std::span{states}.first(size);
    const auto v16 = std::span{states}.last(size);
    // pure-bf16
    ss::step(device, rule, context, w16, g16, m16, v16);

    // Random rounding may take the further neighbour.
    check_close(w16, expected.w, 2 * bf16_error);
    check_close(m16, expected.m, 2 * bf16_error);
  }
  SECTION("compact") {
    // compact
    ss::buffer<std::int8_t> correction(device, w16.size());
    ss::buffer<ss::moment_block> moments(device, ss::moment_block::count_for(w16.size()));
    ss::step(device, rule, context, ss::split_weights{w16, correction.span()}, g16, moments.span());

    ss::split_weights{w16, correction.span()}.read(weights);
    check_close(weights, expected.w, 0x1p-15);
    CHECK_THAT(moments.span()[0].momentum(0), test::WithinAbs(expected.m[0], 0.002));
  }
}

}  // namespace docs
