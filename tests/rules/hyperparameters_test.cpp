#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "support/calls.hpp"
#include "support/catch.hpp"
#include "support/float_mode.hpp"
#include "support/refusal.hpp"

namespace {

namespace ss = shardstep;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// Checks that a tensor, a list and a part of a list each refuse the step, with nothing changed.
void check_refused(const test::any_rule& rule, const ss::step_context& context,
                   const std::string& message) {
  const test::tensor before = test::random_tensor({rule, test::format::bf16}, 40);
  std::vector tensors{before};
  for (const std::string& said :
       {test::refusal([&] { test::step({}, rule, context, tensors[0]); }),
        test::refusal([&] { test::step_list({}, rule, context, tensors); }),
        test::refusal([&] { test::step_list({}, rule, context, tensors, ss::part{}); })}) {
    CHECK_THAT(said, test::contains(message));
  }
  CHECK(difference(tensors[0], before) == test::none);
}

template <class Rule>
void check_range(double Rule::* member, const std::string& name) {
  std::vector<std::pair<double, std::string>> bad{{-0.25, "-0.25"},      {-1e-300, "-1e-300"},
                                                  {not_a_number, "nan"}, {infinity, "inf"},
                                                  {-infinity, "-inf"},   {1e39, "1e+39"}};
  if (name.starts_with("beta")) {
    bad.insert(bad.end(), {{1.0, "1"}, {1.5, "1.5"}});
  }
  Rule rule;
  for (const auto& [value, text] : bad) {
    rule.*member = value;
    check_refused(rule, {.step = 1},
                  ss::detail::concat(Rule::name, " has ", name, " = ", text, "; it must be"));
  }
  rule.*member = 0;
  test::tensor tensor = test::random_tensor({rule}, 40);
  CHECK_NOTHROW(test::step({}, rule, {.step = 1}, tensor));
}

}  // namespace

TEST_CASE("a refused step can be caught as ss::error or std::runtime_error, with its message") {
  test::tensor tensor = test::random_tensor({ss::lion{}}, 40);
  const auto with_bad_rate = [&] { test::step({}, ss::lion{.lr = -1}, {.step = 1}, tensor); };
  CHECK_THAT(test::refusal<ss::error>(with_bad_rate), test::contains("lr = -1"));
  CHECK_THAT(test::refusal<std::runtime_error>(with_bad_rate), test::contains("lr = -1"));

  // No CPU has both.
  const ss::isa_id absent =
      test::device::can_run(ss::isa_id::neon) ? ss::isa_id::avx2 : ss::isa_id::neon;
  const auto on_absent_isa = [&] {
    test::step({.force_isa = absent}, ss::lion{}, {.step = 1}, tensor);
  };
  const std::string message = test::refusal<ss::resource_error>(on_absent_isa);
  CHECK_THAT(message, test::contains(std::string{ss::name_of(absent)}));
  CHECK(test::refusal<ss::error>(on_absent_isa) == message);
  CHECK(test::refusal<std::runtime_error>(on_absent_isa) == message);
}

TEMPLATE_TEST_CASE("each of Adam's hyperparameters is checked", "", ss::adam, ss::adamw) {
  check_range(&TestType::lr, "lr");
  check_range(&TestType::beta1, "beta1");
  check_range(&TestType::beta2, "beta2");
  check_range(&TestType::eps, "eps");
  check_range(&TestType::weight_decay, "weight_decay");
}

TEST_CASE("each of Lion's hyperparameters is checked") {
  check_range(&ss::lion::lr, "lr");
  check_range(&ss::lion::beta1, "beta1");
  check_range(&ss::lion::beta2, "beta2");
  check_range(&ss::lion::weight_decay, "weight_decay");
}

TEST_CASE("each of Adagrad's hyperparameters is checked") {
  check_range(&ss::adagrad::lr, "lr");
  check_range(&ss::adagrad::eps, "eps");
  check_range(&ss::adagrad::weight_decay, "weight_decay");
  check_range(&ss::adagrad::lr_decay, "lr_decay");
}

TEST_CASE("a step before the first, or a scale that is not finite, is refused") {
  for (const test::any_rule& rule : test::all_rules) {
    check_refused(rule, {}, "step is 0; steps count from 1");
    check_refused(rule, {.step = -3}, "step is -3");
    check_refused(rule, {.step = 1, .grad_scale = not_a_number}, "grad_scale is nan");
    check_refused(rule, {.step = 1, .grad_scale = -infinity}, "grad_scale is -inf");
    check_refused(rule, {.step = 1, .grad_scale = 1e39}, "grad_scale is 1e+39");
  }
}

TEST_CASE("a rate too large for a float is refused in any floating-point mode") {
  for (const test::float_mode mode : test::unusual_float_modes) {
    INFO(mode.name);
    const ss::lion rule{.lr = 1e39};
    test::tensor tensor = test::random_tensor({rule}, 40);
    std::string said;
    CHECK(keeps_mode(
        mode, [&] { said = test::refusal([&] { test::step({}, rule, {.step = 1}, tensor); }); }));
    CHECK_THAT(said, test::contains("lr = 1e+39"));
  }
}
