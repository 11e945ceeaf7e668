// Steps through the C API, against the C++ one.

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "c/job.hpp"
#include "muon/compiled.hpp"
#include "support/catch.hpp"

namespace test::c {
namespace {

namespace ss = shardstep;

constexpr std::size_t rows = 6;
constexpr std::size_t width = 64;
constexpr std::size_t elements = rows * width;
constexpr ss::step_context cpp_context{
    .step = 3, .grad_scale = 0.25, .seed = 5, .tensor_id = 6, .first_index = 64};

/// Bytes that are small, normal, positive numbers in every element type.
struct raw_array {
  alignas(8) std::array<std::uint8_t, 4 * elements> bytes{};

  explicit raw_array(std::size_t seed) {
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      bytes[i] = static_cast<std::uint8_t>(i % 2 == 0 ? i * seed : 0x3c + (i / 2 + seed) % 3);
    }
  }
  template <class T>
  std::span<T> as(std::size_t size = elements) {
    return {reinterpret_cast<T*>(bytes.data()), size};
  }
  bool operator==(const raw_array&) const = default;
};

struct raw_tensor {
  raw_array w{3}, master{5}, g{7}, m{11}, v{13};

  shardstep_arrays arrays(bool has_master, int states) {
    return {elements,
            &w,
            has_master ? &master : nullptr,
            &g,
            {states > 0 ? &m : nullptr, states > 1 ? &v : nullptr}};
  }
  bool operator==(const raw_tensor&) const = default;
};

shardstep_context c_context() {
  shardstep_context context = shardstep_default_context(3);
  context.grad_scale = 0.25;
  context.seed = 5;
  context.tensor_id = 6;
  context.first_index = 64;
  return context;
}

raw_tensor stepped_in_c(const shardstep_rule& rule, const shardstep_context& context,
                        shardstep_precision precision, int states) {
  raw_tensor t;
  const bool has_master = precision != SHARDSTEP_FP32 && precision != SHARDSTEP_PURE_BF16;
  const shardstep_arrays arrays = t.arrays(has_master, states);
  ok(shardstep_step(shardstep_cpu(), &rule, &context, precision, &arrays));
  REQUIRE(t != raw_tensor{});
  return t;
}

template <class Rule>
void check_in_fp32(const shardstep_rule& in_c, const Rule& rule) {
  CAPTURE(Rule::name);
  raw_tensor t;
  const auto step = [&](auto... states) {
    ss::step(ss::cpu<>{}, rule, {.step = 3}, t.w.as<float>(), t.g.as<float>(), states...);
  };
  if constexpr (Rule::state_count == 2) {
    step(t.m.as<float>(), t.v.as<float>());
  } else if constexpr (Rule::state_count == 1) {
    step(t.m.as<float>());
  } else {
    step();
  }
  CHECK(stepped_in_c(in_c, shardstep_default_context(3), SHARDSTEP_FP32, Rule::state_count) == t);
}

shardstep_rule rule_with(shardstep_rule_kind kind, double lr, double weight_decay) {
  shardstep_rule rule = shardstep_default_rule(kind);
  rule.lr = lr;
  rule.weight_decay = weight_decay;
  return rule;
}

}  // namespace

TEST_CASE("each field of each rule reaches its step") {
  shardstep_rule rule = rule_with(SHARDSTEP_ADAMW, 0.1, 0.2);
  rule.beta1 = 0.3;
  rule.beta2 = 0.4;
  rule.eps = 0.5;
  check_in_fp32(rule, ss::adamw{0.1, 0.3, 0.4, 0.5, 0.2});
  rule.kind = SHARDSTEP_ADAM;
  check_in_fp32(rule, ss::adam{0.1, 0.3, 0.4, 0.5, 0.2});
  rule.kind = SHARDSTEP_LAMB;
  rule.correction = SHARDSTEP_CORRECT_RATE;
  rule.eps_inside_sqrt = true;
  for (const double trust : {1e-3, 1e3}) {
    rule.min_trust = trust;
    rule.max_trust = 2 * trust;
    check_in_fp32(
        rule, ss::lamb{0.1, 0.3, 0.4, 0.5, 0.2, trust, 2 * trust, ss::bias_correction::rate, true});
  }

  check_in_fp32(rule_with(SHARDSTEP_LION, 0.1, 0.2), ss::lion{.lr = 0.1, .weight_decay = 0.2});
  check_in_fp32(rule_with(SHARDSTEP_SGD, 0.1, 0.2), ss::sgd{.lr = 0.1, .weight_decay = 0.2});
  rule = rule_with(SHARDSTEP_ADAGRAD, 0.1, 0);
  rule.lr_decay = 0.6;
  check_in_fp32(rule, ss::adagrad{.lr = 0.1, .lr_decay = 0.6});
  rule = rule_with(SHARDSTEP_MOMENTUM_SGD, 0.1, 0);
  rule.momentum = 0.7;
  rule.dampening = 0.8;
  check_in_fp32(rule, ss::momentum_sgd{.lr = 0.1, .momentum = 0.7, .dampening = 0.8});
  rule.dampening = 0;
  rule.nesterov = true;
  check_in_fp32(rule, ss::momentum_sgd{.lr = 0.1, .momentum = 0.7, .nesterov = true});
}

TEST_CASE("each precision's arrays have the types that the header says") {
  using ss::bf16;
  raw_tensor t;
  const auto check = [&](shardstep_precision precision, auto weights, auto g, auto... states) {
    CAPTURE(precision);
    t = {};
    ss::step(ss::cpu<>{}, ss::adamw{}, cpp_context, weights, g, states...);
    CHECK(stepped_in_c(shardstep_default_rule(SHARDSTEP_ADAMW), c_context(), precision,
                       sizeof...(states)) == t);
  };
  const auto w = t.w.as<bf16>();
  const auto g = t.g.as<bf16>();
  const auto m = t.m.as<float>();
  const auto v = t.v.as<float>();
  check(SHARDSTEP_MIXED_BF16, ss::master_weights{w, t.master.as<float>()}, g, m, v);
  check(SHARDSTEP_MIXED_FP16, ss::master_weights{t.w.as<ss::fp16>(), t.master.as<float>()},
        t.g.as<ss::fp16>(), m, v);
  check(SHARDSTEP_SPLIT, ss::split_weights{w, t.master.as<std::int16_t>()}, g, m, v);
  check(SHARDSTEP_PURE_BF16, w, g, t.m.as<bf16>(), t.v.as<bf16>());
  check(SHARDSTEP_COMPACT, ss::split_weights{w, t.master.as<std::int8_t>()}, g,
        t.m.as<ss::moment_block>(SHARDSTEP_MOMENT_BYTES(elements) / sizeof(ss::moment_block)));
}

TEST_CASE("listed rows and Muon's matrices are stepped as in C++") {
  raw_tensor in_c;
  raw_tensor t;
  const shardstep_context context = c_context();
  const std::array<std::int64_t, 3> listed{4, 1, 4};
  const shardstep_rule sparse = shardstep_default_rule(SHARDSTEP_SPARSE_ADAM);
  shardstep_arrays arrays = in_c.arrays(false, 2);
  ok(shardstep_step_rows(shardstep_cpu(), &sparse, &context, SHARDSTEP_FP32, &arrays, listed.data(),
                         listed.size(), width));
  ss::step(ss::cpu<>{}, ss::sparse_adam{}, cpp_context, t.w.as<float>(),
           ss::sparse_gradient{std::span{listed}, t.g.as<float>(3 * width), width}, t.m.as<float>(),
           t.v.as<float>());
  CHECK(in_c == t);

  const std::array shape{rows, width};
  const shardstep_tensor_spec spec = shardstep_default_tensor_spec("w", shape.data(), 2);
  shardstep_muon_scratch* scratch = nullptr;
  ok(shardstep_muon_scratch_create(shardstep_cpu(), &spec, 1, &scratch));
  shardstep_rule muon = shardstep_default_rule(SHARDSTEP_MUON);
  muon.iterations = 2;
  muon.scaling = SHARDSTEP_SCALE_MATCH_RMS_ADAMW;
  muon.products = SHARDSTEP_PRODUCTS_FP32;
  arrays = in_c.arrays(false, 1);
  CHECK(shardstep_step_muon(scratch, &muon, &context, SHARDSTEP_FP32, &arrays, &spec) ==
        SHARDSTEP_OK);
  shardstep_muon_scratch_destroy(scratch);
  ss::muon_scratch cpp_scratch(ss::cpu<>{}, {{rows, width}});
  const ss::muon cpp_muon{.iterations = 2,
                          .scaling = ss::muon_scaling::match_rms_adamw,
                          .products = ss::matrix_products::fp32};
  ss::step(ss::cpu<>{}, cpp_muon, cpp_context, t.w.as<float>(), t.g.as<float>(), t.m.as<float>(),
           cpp_scratch, {rows, width});
  CHECK(in_c == t);
}

TEST_CASE("conversions, norms and the clip factor have their known values") {
  shardstep_device* made = nullptr;
  ok(shardstep_device_create_cpu(1, &made));
  const handle<shardstep_device> device(made, shardstep_device_destroy);
  const std::vector<float> values{3, -4, 12};
  std::vector<std::uint16_t> bf16(3);
  std::vector<std::uint16_t> fp16(3);
  ok(shardstep_convert(made, SHARDSTEP_FLOAT, values.data(), SHARDSTEP_BF16, bf16.data(), 3));
  ok(shardstep_convert(made, SHARDSTEP_BF16, bf16.data(), SHARDSTEP_FP16, fp16.data(), 3));
  CHECK(bf16 == std::vector<std::uint16_t>{0x4040, 0xc080, 0x4140});
  CHECK(fp16 == std::vector<std::uint16_t>{0x4200, 0xc400, 0x4a00});
  double norm = 0;
  ok(shardstep_grad_norm(made, SHARDSTEP_FP16, fp16.data(), 3, &norm));
  CHECK(norm == 13);
  CHECK(shardstep_clip_factor(norm, 2) == 2 / (13 + 1e-6));
  ok(shardstep_grad_norm(made, SHARDSTEP_FLOAT, nullptr, 0, &norm));
  CHECK(norm == 0);
}

}  // namespace test::c
