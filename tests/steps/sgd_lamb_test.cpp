#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <tuple>
#include <vector>

#include <shardstep/steps.hpp>

#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/isas.hpp"
#include "support/packed_tensor.hpp"
#include "support/refusal.hpp"

namespace sgd_lamb {
namespace {

namespace ss = shardstep;

using doubles = std::vector<double>;

constexpr ss::sgd plain{.lr = 0.1, .weight_decay = 0.2};
constexpr ss::momentum_sgd nesterov{.lr = 0.1, .weight_decay = 0.2, .nesterov = true};
constexpr ss::lamb layerwise{.lr = 0.1, .eps = 1e-3, .weight_decay = 0.2};

double norm_of(const doubles& x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

/// The equations in fp64.
struct reference {
  doubles w;
  doubles m = doubles(w.size());
  doubles v = doubles(w.size());

  void step(const ss::sgd& rule, double /*t*/, const doubles& g) {
    for (std::size_t i = 0; i < w.size(); ++i) {
      w[i] -= rule.lr * (g[i] + rule.weight_decay * w[i]);
    }
  }

  void step(const ss::momentum_sgd& rule, double /*t*/, const doubles& g) {
    for (std::size_t i = 0; i < w.size(); ++i) {
      const double d = g[i] + rule.weight_decay * w[i];
      m[i] = rule.momentum * m[i] + d;
      w[i] -= rule.lr * (d + rule.momentum * m[i]);
    }
  }

  /// Returns the trust ratio.
  double step(const ss::lamb& rule, double t, const doubles& g) {
    const double c1 = 1 - std::pow(rule.beta1, t);
    const double c2 = 1 - std::pow(rule.beta2, t);
    const bool in_moments = rule.correction == ss::bias_correction::moments;
    doubles u(w.size());
    for (std::size_t i = 0; i < w.size(); ++i) {
      m[i] = rule.beta1 * m[i] + (1 - rule.beta1) * g[i];
      v[i] = rule.beta2 * v[i] + (1 - rule.beta2) * g[i] * g[i];
      const double square = in_moments ? v[i] / c2 : v[i];
      const double root =
          rule.eps_inside_sqrt ? std::sqrt(square + rule.eps) : std::sqrt(square) + rule.eps;
      u[i] = (in_moments ? m[i] / c1 : m[i]) / root + rule.weight_decay * w[i];
    }
    const double ratio = norm_of(w) == 0 || norm_of(u) == 0
                             ? 1.0
                             : std::clamp(norm_of(w) / norm_of(u), rule.min_trust, rule.max_trust);
    const double k = rule.correction == ss::bias_correction::rate ? std::sqrt(c2) / c1 : 1.0;
    for (std::size_t i = 0; i < w.size(); ++i) {
      w[i] -= rule.lr * k * ratio * u[i];
    }
    return ratio;
  }

  /// How many weights are further from these than `tolerance`.
  [[nodiscard]] int misses(const std::vector<float>& weights, double tolerance) const {
    int count = 0;
    for (std::size_t i = 0; i < w.size(); ++i) {
      count += std::abs(weights[i] - w[i]) <= tolerance ? 0 : 1;
    }
    return count;
  }
};

template <class Tensor>
reference reference_for(Tensor& tensor) {
  const std::vector<float> weights = tensor.weights();
  return {{weights.begin(), weights.end()}};
}

template <class Tensor>
doubles gradient_of(Tensor& tensor, double scale = 1) {
  doubles scaled;
  for (const auto value : tensor.gradient()) {
    scaled.push_back(static_cast<float>(value) * scale);
  }
  return scaled;
}

template <class Rule, class Tensor>
void step(const ss::cpu<>& device, const Rule& rule, const ss::step_context& context, Tensor& on) {
  on.with_buffers([&](auto... buffers) { ss::step(device, rule, context, buffers...); });
}

/// Three steps of a tensor that is large enough for three threads, and ends inside a block.
template <class Precision, class Rule>
void check_storage(const Rule& rule, double tolerance) {
  INFO(Rule::name << " within " << tolerance);
  test::packed_tensor<Precision, Rule::state_count> tensor(1, 100'003, 1);
  reference expected = reference_for(tensor);
  for (std::uint32_t t = 1; t <= 3; ++t) {
    const ss::step_context context{.step = t, .grad_scale = 0.5, .seed = 7};
    tensor.draw_gradient(10 + t);
    expected.step(rule, t, gradient_of(tensor, 0.5));
    const auto before = tensor;
    step({.threads = 1, .force_isa = ss::isa_id::scalar}, rule, context, tensor);
    for (const ss::cpu<>& device : test::every_isa(static_cast<int>(t))) {
      INFO(test::name_of(device) << " on " << t << " threads");
      auto other = before;
      step(device, rule, context, other);
      REQUIRE(other.has_bits_of(tensor));
    }
  }
  CHECK(expected.misses(tensor.weights(), tolerance) == 0);
}

}  // namespace

TEST_CASE("SGD and LAMB are right in every storage, with the same bits on any ISA and threads") {
  check_storage<ss::precision::mixed_bf16>(plain, 1e-6);
  check_storage<ss::precision::compact>(plain, 1e-4);
  check_storage<ss::precision::split>(nesterov, 1e-6);
  check_storage<ss::precision::pure_bf16>(nesterov, 0.02);
  check_storage<ss::precision::fp32>(layerwise, 1e-6);
  check_storage<ss::precision::mixed_fp16>(layerwise, 1e-6);
  check_storage<ss::precision::split>(layerwise, 1e-6);
  check_storage<ss::precision::pure_bf16>(layerwise, 0.02);
  check_storage<ss::precision::compact>(layerwise, 0.02);
}

TEST_CASE("DeepSpeed's LAMB corrects the rate, and clamps the ratio unless a norm is zero") {
  ss::lamb rule = layerwise;
  rule.min_trust = 0.01;
  rule.max_trust = 10;
  rule.correction = GENERATE(ss::bias_correction::rate, ss::bias_correction::none);
  rule.eps_inside_sqrt = GENERATE(false, true);
  rule.weight_decay = 0.01;
  // The size of the weights, and bounds on the first ratio.
  const auto [size, least, most] =
      GENERATE(std::tuple{1.0F, 0.02, 9.0}, std::tuple{1e-4F, 0.01, 0.01},
               std::tuple{1e3F, 10.0, 10.0}, std::tuple{0.0F, 1.0, 1.0});
  CAPTURE(rule.correction, rule.eps_inside_sqrt, size);

  test::packed_tensor<ss::precision::fp32, 2> tensor(1, 777);
  tensor.set_weights(test::random_floats(1, 777, size));
  reference expected = reference_for(tensor);
  for (std::uint32_t t = 1; t <= 3; ++t) {
    tensor.draw_gradient(10 + t);
    const double ratio = expected.step(rule, t, gradient_of(tensor));
    REQUIRE((t > 1 || (least <= ratio && ratio <= most)));
    step({}, rule, {.step = t}, tensor);
    REQUIRE(expected.misses(tensor.weights(), 1e-6 * std::ranges::max(expected.w)) == 0);
  }
}

TEST_CASE("LAMB leaves a tensor with no direction alone") {
  test::packed_tensor<ss::precision::fp32, 2> tensor(1, 300);
  const auto before = tensor;
  step({}, ss::lamb{}, {.step = 1}, tensor);
  CHECK(tensor.has_bits_of(before));
}

TEST_CASE("in a list, each tensor has its own trust ratio and factors") {
  using tensor = test::packed_tensor<ss::precision::pure_bf16, 2>;
  const auto factors_of = [](std::size_t k) {
    return k % 3 == 0 ? ss::tensor_factors{2, 0} : ss::tensor_factors{};
  };
  // Enough tensors for the list to sort itself, and one that threads must share.
  std::vector<tensor> alone;
  for (std::uint32_t k = 0; k < 20; ++k) {
    alone.emplace_back(k, k == 5 ? 100'001 : 61 * k, k % 2).draw_gradient(100 + k);
  }
  std::vector<tensor> listed = alone;
  ss::tensor_list<ss::lamb, ss::precision::pure_bf16> list;
  for (std::size_t k = 0; k < 20; ++k) {
    listed[19 - k].with_buffers([&](auto... buffers) { list.add(factors_of(k), buffers...); });
  }
  for (int t = 1; t <= 3; ++t) {
    ss::step(ss::cpu<>{.threads = t}, layerwise, {.step = t}, list);
    for (std::size_t k = 0; k < 20; ++k) {
      CAPTURE(t, k);
      ss::lamb own = layerwise;
      own.lr *= factors_of(k).lr_factor;
      own.weight_decay *= factors_of(k).decay_factor;
      step({}, own, {.step = t, .tensor_id = k}, alone[19 - k]);
      REQUIRE(listed[19 - k].has_bits_of(alone[19 - k]));
    }
  }
}

TEST_CASE("a list for SGD takes no states, and may be stepped in parts") {
  test::packed_tensor<ss::precision::compact, 0> alone(1, 1000);
  alone.draw_gradient(2);
  auto listed = alone;
  ss::tensor_list<ss::sgd, ss::precision::compact> list;
  listed.with_buffers([&](auto... buffers) { list.add(buffers...); });
  for (std::size_t worker = 0; worker < 2; ++worker) {
    ss::step(ss::cpu<>{}, plain, {.step = 1}, list, {worker, 2});
  }
  step({}, plain, {.step = 1}, alone);
  CHECK(listed.has_bits_of(alone));
}

TEST_CASE("bad settings of SGD and LAMB are refused by name") {
  const auto refusal = []<class Rule>(const Rule& rule, ss::step_context context = {.step = 1}) {
    test::packed_tensor<ss::precision::fp32, Rule::state_count> tensor(1, 40);
    tensor.draw_gradient(2);
    const auto before = tensor;
    const auto message = test::refusal([&] { step({}, rule, context, tensor); });
    return tensor.has_bits_of(before) ? message : "(the tensor changed)";
  };
  using test::contains;
  CHECK_THAT(refusal(ss::sgd{.weight_decay = -1}), contains("sgd has weight_decay = -1"));
  CHECK_THAT(refusal(ss::momentum_sgd{.momentum = test::quiet_nan}), contains("has momentum = "));
  CHECK_THAT(refusal(ss::momentum_sgd{.dampening = 1.5}), contains("has dampening = 1.5"));
  CHECK_THAT(refusal(ss::momentum_sgd{.momentum = 0, .nesterov = true}), contains("nesterov"));
  CHECK_THAT(refusal(ss::momentum_sgd{.dampening = 0.5, .nesterov = true}), contains("nesterov"));
  CHECK_THAT(refusal(ss::lamb{.beta2 = 1}), contains("lamb has beta2 = 1"));
  CHECK_THAT(refusal(ss::lamb{.min_trust = -1}), contains("has min_trust = -1"));
  CHECK_THAT(refusal(ss::lamb{.max_trust = test::quiet_nan}), contains("has max_trust = "));
  CHECK_THAT(refusal(ss::lamb{.min_trust = 2, .max_trust = 1}), contains("above max_trust = 1"));
  CHECK_THAT(refusal(ss::lamb{}, {.step = 1, .first_index = 256}), contains("whole tensors"));
}

TEMPLATE_TEST_CASE("the moving average follows the full-precision weights", "", ss::precision::fp32,
                   ss::precision::mixed_bf16, ss::precision::mixed_fp16, ss::precision::split,
                   ss::precision::pure_bf16, ss::precision::compact) {
  using storage = typename TestType::weights;
  test::packed_tensor<TestType, 0> tensor(1, 70'003, 1);
  const std::vector<float> weights = tensor.weights();
  const std::vector<float> before = test::random_floats(2, weights.size());
  for (const float rate : {0.125F, 1.0F}) {
    std::vector<float> expected = weights;
    for (std::size_t i = 0; rate != 1 && i < weights.size(); ++i) {
      expected[i] = before[i] + (rate * (weights[i] - before[i]));  // The product is exact.
    }
    for (const ss::cpu<>& device : test::every_isa(2)) {
      std::vector<float> ema = before;
      tensor.with_buffers([&](auto w, auto /*gradient*/) {
        ss::detail::backend<ss::cpu<>>::update_ema<storage>(
            device, {ss::detail::weight_access<storage>::of(w), ema.data(), rate}, ema.size());
      });
      CAPTURE(test::name_of(device), rate);
      CHECK(std::ranges::equal(ema, expected));
    }
  }
}

}  // namespace sgd_lamb
