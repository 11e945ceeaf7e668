// Every ISA, scalar included, is held to the bits of one plain reference, and so to each other's.

#include <cstddef>
#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include "support/calls.hpp"
#include "support/catch.hpp"
#include "support/float_mode.hpp"
#include "support/floats.hpp"
#include "support/isas.hpp"
#include "support/reference.hpp"

namespace {

namespace ss = shardstep;
using test::recipe;
using test::tensor;

constexpr ss::step_context context{.step = 7, .grad_scale = 0.37};

/// The first difference at any length up to `before`'s and any offset.
std::string sweep(const test::device& device, const recipe& how, const tensor& before,
                  const tensor& expected) {
  for (std::size_t size = 0; size <= before.size(); ++size) {
    for (std::size_t offset = 0; offset < 16; ++offset) {
      tensor actual = before.first(size, {.offset = offset, .skew = size % 3});
      test::step(device, how.rule, context, actual);
      if (const std::string found = difference(actual, expected); found != test::none) {
        return ss::detail::concat("length ", size, ", offset ", offset, ", ", found);
      }
    }
  }
  return std::string{test::none};
}

/// Every triple of special values, of either sign, as weight, gradient and first state.
tensor special_tensor(const recipe& how) {
  std::vector<float> values;
  for (const float magnitude : test::special_magnitudes) {
    values.insert(values.end(), {magnitude, -magnitude});
  }
  const std::size_t n = values.size();
  tensor result = test::fresh_tensor(how, n * n * n, 0.0F, 0.0F);
  for (std::size_t i = 0; i < result.size(); ++i) {
    result.weights.set(i, values[i % n]);
    result.gradient.set(i, values[i / n % n]);
    result.m.set(i, values[i / n / n]);
    result.v.set(i, values[i % (n - 1)]);
  }
  return result;
}

}  // namespace

TEST_CASE("each ISA runs when it is asked for, or is reported as skipped", "[isa]") {
  const std::vector<test::device> devices = test::every_isa();
  REQUIRE(devices.front().active_isa() == ss::isa_id::scalar);
  for (const ss::isa_id id : test::all_isas) {
    REQUIRE(test::device::can_run(id) == ss::detail::cpu_supports(id));
    const test::device device{.force_isa = id};
    if (ss::detail::cpu_supports(id)) {
      REQUIRE(device.active_isa() == id);
      std::cout << name_of(id) << ": tested\n";
    } else {
      REQUIRE_THROWS_AS(device.active_isa(), ss::resource_error);
      std::cout << name_of(id) << ": skipped, because this CPU cannot run it\n";
    }
  }
}

TEST_CASE("the loops for data beyond the cache give the same bits", "[isa]") {
  constexpr std::size_t size = (std::size_t{1} << 21U) + 77;
  const recipe how{test::all_rules[1], test::format::bf16};
  const tensor before = test::random_tensor(how, size);
  const tensor expected = test::reference_step(how.rule, context, before);
  for (const test::device& device : test::every_isa()) {
    CAPTURE(test::name_of(device));
    tensor actual = before.first(size, {.offset = 3, .skew = 1});
    test::step(device, how.rule, context, actual);
    REQUIRE(difference(actual, expected) == test::none);
  }
}

TEST_CASE("lengths 0-257 at offsets 0-15 leave guards and gradients alone", "[isa]") {
  for (const recipe& how : test::all_recipes()) {
    const tensor before = test::random_tensor(how, 257);
    const tensor expected = test::reference_step(how.rule, context, before);
    for (const test::device& device : test::every_isa()) {
      INFO(test::name_of(device) << ", " << name_of(how));
      REQUIRE(sweep(device, how, before, expected) == test::none);
    }
  }
}

TEST_CASE("any weights take any type of gradient, for many steps", "[isa]") {
  for (recipe how : test::all_recipes()) {
    for (const test::format gradient : test::all_formats) {
      how.gradient = gradient;
      const tensor before = test::random_tensor(how, 301).first(301, {.offset = 1, .skew = 2});
      tensor expected = before;
      for (std::int64_t step = 1; step <= 10; ++step) {
        expected = test::reference_step(how.rule, {.step = step}, expected);
      }
      for (const test::device& device : test::every_isa()) {
        INFO(test::name_of(device) << ", " << name_of(how));
        tensor actual = before;
        for (std::int64_t step = 1; step <= 10; ++step) {
          test::step(device, how.rule, {.step = step}, actual);
        }
        REQUIRE(difference(actual, expected) == test::none);
      }
    }
  }
}

TEST_CASE("zeros, subnormals, huge values, infinities and NaN give the same bits", "[isa]") {
  for (const recipe& how : test::all_recipes()) {
    const tensor before = special_tensor(how);
    const tensor expected = test::reference_step(how.rule, context, before);
    for (const test::device& device : test::every_isa()) {
      INFO(test::name_of(device) << ", " << name_of(how));
      tensor actual = before;
      test::step(device, how.rule, context, actual);
      REQUIRE(difference(actual, expected) == test::none);
    }
  }
}

TEST_CASE("the caller's floating-point mode neither changes a step nor is changed", "[isa]") {
  for (const test::any_rule& rule : test::all_rules) {
    const recipe how{rule, test::format::bf16};
    const std::vector before{special_tensor(how), test::random_tensor(how, 301)};
    const std::vector expected{test::reference_step(rule, context, before[0]),
                               test::reference_step(rule, context, before[1])};
    for (const test::device& device : test::every_isa()) {
      for (const test::float_mode mode : test::unusual_float_modes) {
        INFO(test::name_of(device) << ", " << name_of(how) << ", " << mode.name);
        std::vector singly = before;
        std::vector by_parts = before;
        REQUIRE(keeps_mode(mode, [&] {
          test::step(device, rule, context, singly[0]);
          test::step(device, rule, context, singly[1]);
          test::step_list(device, rule, context, by_parts, ss::part{0, 2});
          test::step_list(device, rule, context, by_parts, ss::part{1, 2});
        }));
        for (std::size_t i = 0; i < 2; ++i) {
          REQUIRE(difference(singly[i], expected[i]) == test::none);
          REQUIRE(difference(by_parts[i], expected[i]) == test::none);
        }
      }
    }
  }
}

TEST_CASE("subspans cut anywhere give the bits of the whole", "[isa]") {
  for (const recipe& how : test::all_recipes()) {
    const tensor before = test::random_tensor(how, 1000);
    const tensor expected = test::reference_step(how.rule, context, before);
    for (const test::device& device : test::every_isa()) {
      INFO(test::name_of(device) << ", " << name_of(how));
      tensor actual = before;
      std::size_t begin = 0;
      for (const std::size_t end : {1U, 1U, 8U, 25U, 255U, 257U, 600U, 999U, 1000U}) {
        test::step(device, how.rule, context, actual, ss::index_range{begin, end});
        begin = end;
      }
      REQUIRE(difference(actual, expected) == test::none);
    }
  }
}

TEST_CASE("a list, whole or in any number of parts, applies each tensor's factors", "[isa]") {
  // Factors repeat, change one at a time, and return to 1.
  const std::vector<ss::tensor_factors> factors{{1, 1},   {0.3, 1}, {0.3, 1}, {0.3, 0}, {1, 1},
                                                {2, 0.7}, {0, 1},   {1, 3},   {1, 1}};
  const std::vector<std::size_t> sizes{3, 68, 256, 257, 1, 0, 511, 1300, 17};
  for (const recipe& how : test::all_recipes()) {
    std::vector<tensor> before;
    std::vector<tensor> expected;
    for (std::uint32_t i = 0; i < sizes.size(); ++i) {
      before.push_back(test::random_tensor(how, sizes[i], i).first(sizes[i], {i, i}));
      before.back().factors = factors[i];
      expected.push_back(test::reference_step(how.rule, context, before.back()));
    }
    for (const test::device& device : test::every_isa()) {
      for (const std::size_t parts : {0U, 1U, 2U, 3U, 7U, 20U}) {
        INFO(test::name_of(device) << ", " << name_of(how) << ", " << parts << " parts");
        std::vector<tensor> actual = before;
        if (parts == 0) {
          test::step_list(device, how.rule, context, actual);
        }
        for (std::size_t index = parts; index-- > 0;) {
          test::step_list(device, how.rule, context, actual, ss::part{index, parts});
        }
        for (std::size_t i = 0; i < actual.size(); ++i) {
          CAPTURE(i);
          REQUIRE(difference(actual[i], expected[i]) == test::none);
        }
      }
    }
  }
}
