// Groups as a policy and at run time: their rates, what stays global, and what is refused.

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "groups/group_job.hpp"
#include "support/catch.hpp"

namespace test::groups {
namespace {

using two_rules = ss::rule_groups<ss::sgd, ss::adamw>;
using two_groups = ss::sharded_optimizer<two_rules, ss::precision::fp32, ss::zero<2>>;

struct own_lamb : ss::lamb {};
static_assert(ss::detail::has_trust_ratio<own_lamb>);

ss::layout two_units() {
  ss::layout model;
  model.add_unit("a", {{.name = "a", .shape = {4}}});
  model.add_unit("b", {{.name = "b", .shape = {4}, .group = 1}});
  return model;
}

void set_to_one(ss::tensor_id /*tensor*/, std::size_t /*first*/, std::span<float> values) {
  std::ranges::fill(values, 1.0F);
}

void give(two_groups& optimizer, std::size_t unit, float gradient) {
  auto gradients = optimizer.gradients(ss::unit_id{unit});
  std::ranges::fill(gradients[0], gradient);
  optimizer.reduce(std::move(gradients));
}

float weight_of(two_groups& optimizer, std::size_t tensor) {
  float value = 0;
  optimizer.read(ss::tensor_id{tensor}, 0, {&value, 1});
  return value;
}

TEST_CASE("the norm, clipping and skipped steps are those of all groups together") {
  ss::single_rank alone;
  two_groups optimizer(two_units(), ss::rule_groups{ss::sgd{.lr = 1}, ss::adamw{}}, alone,
                       {.max_grad_norm = 5});
  optimizer.initialize(set_to_one);
  give(optimizer, 0, 3);
  give(optimizer, 1, std::numeric_limits<float>::quiet_NaN());
  const ss::step_report skipped = optimizer.step({.report_norms = true});
  CHECK(skipped.skipped);
  CHECK(skipped.norms.at(0).gradient == 6);
  CHECK(skipped.norms.at(0).weights == 2);
  CHECK(std::isnan(skipped.norms.at(1).gradient));
  CHECK(weight_of(optimizer, 0) == 1);

  give(optimizer, 0, 3);
  give(optimizer, 1, 4);
  const ss::step_report report = optimizer.step();
  CHECK(report.grad_norm == 10);
  CHECK(report.norms.empty());
  CHECK(std::abs(weight_of(optimizer, 0) + 0.5F) < 1e-6F);
}

TEST_CASE("a unit that is never opened is left alone only with skip_unused") {
  for (const bool skips : {false, true}) {
    ss::single_rank alone;
    two_groups optimizer(two_units(), {ss::sgd{}, ss::adamw{.lr = 0.5, .weight_decay = 1}}, alone,
                         {.skip_unused = skips});
    optimizer.initialize(set_to_one);
    give(optimizer, 0, 1);
    optimizer.step();
    CHECK(weight_of(optimizer, 1) == (skips ? 1.0F : 0.5F));
    CHECK(optimizer.steps_of(ss::tensor_id{1}) == (skips ? 0 : 1));

    // Neither a discarded pass nor a marked tensor counts as a use.
    give(optimizer, 1, 1);
    optimizer.discard_gradients();
    auto gradients = optimizer.gradients(ss::unit_id{1});
    std::ranges::fill(gradients["b"], 7.0F);
    gradients.mark_unused("b");
    CHECK_THAT(error_of([&] { gradients.mark_unused("a"); }), contains("not in 'b'"));
    optimizer.reduce(std::move(gradients));
    CHECK(optimizer.step().grad_norm == 0);
    CHECK(weight_of(optimizer, 1) == (skips ? 1.0F : 0.25F));
  }
}

TEST_CASE("one rate drives all groups, and a refused change changes none") {
  ss::single_rank alone;
  two_groups optimizer(two_units(), {ss::sgd{.lr = 0.5}, ss::adamw{.lr = 2}}, alone);
  optimizer.set_lr(0);
  optimizer.set_lr(0.25);
  CHECK(optimizer.group_lr(1) == 1);
  CHECK_THAT(error_of([&] { optimizer.set_lr(1e38); }), contains("adamw has lr"));
  CHECK_THAT(error_of([&] { optimizer.set_rule({ss::sgd{.lr = 9}, ss::adamw{.beta1 = 2}}); }),
             contains("beta1"));
  CHECK_THAT(error_of([&] { optimizer.set_group_lr(2, 1); }), contains("no group 2 of 2"));
  CHECK(optimizer.lr() == 0.25);

  two_rules rules = optimizer.rule();
  std::get<1>(rules).eps = 0.125;
  optimizer.set_rule(rules);
  CHECK(std::get<ss::adamw>(optimizer.rule()).eps == 0.125);

  two_groups equal(two_units(), {ss::sgd{.lr = 49}, ss::adamw{.lr = 49}}, alone);
  equal.set_lr(1);
  CHECK(equal.group_lr(1) == 1);  // 1 / 49 * 49 is not.

  two_groups cold(two_units(), {ss::sgd{.lr = 0}, ss::adamw{}}, alone);
  CHECK_THAT(error_of([&] { cold.set_lr(1); }), contains("built with a rate of 0"));
}

TEST_CASE("a group that was chosen at run time takes only its own kind of rule") {
  ss::single_rank alone;
  ss::any_optimizer optimizer(two_units(), std::vector<ss::any_rule>{ss::lion{}, ss::adamw{}},
                              ss::precision_id::fp32, ss::zero_stage{1}, alone);
  optimizer.set_group_rule(1, ss::adamw{.lr = 0.75});
  CHECK(optimizer.group_lr(1) == 0.75);
  CHECK_THAT(error_of([&] { optimizer.set_group_rule(0, ss::any_rule{ss::adamw{}}); }),
             contains("rule is lion"));
  CHECK_THAT(error_of([&] { optimizer.set_rule(ss::lion{}); }), contains("use set_group_rule"));
  struct larger_lion : ss::lion {
    double limit = 0;
  };
  CHECK_THAT(error_of([&] { optimizer.set_group_rule(0, larger_lion{}); }),
             contains("another type named lion"));
}

TEST_CASE("groups that make no sense are refused by name") {
  const auto refusal_of = [](const ss::tensor_spec& spec, std::vector<rule> rules) {
    group_job run = at({.model = {}, .rules = std::move(rules)}, 3, 2);
    run.model.add_unit("unit", {spec});
    return error_of([&] { on_cpu(run); });
  };
  CHECK_THAT(refusal_of({.name = "bias", .shape = {8}}, {ss::muon{}}),
             contains("usage_error") && contains("muon needs a matrix, but tensor 'bias'"));
  CHECK_THAT(
      refusal_of({.name = "qkv", .shape = {4, 12}, .matrix = {.splits = {4, 4, 4}}}, {ss::muon{}}),
      contains("'qkv'") && contains("or set inputs_first"));
  CHECK_THAT(refusal_of({.name = "w", .shape = {8}, .group = 1}, {ss::sgd{}}),
             contains("'w' is in group 1"));
  CHECK_THAT(refusal_of({.name = "w", .shape = {8}}, {ss::sgd{}, ss::lamb{}}),
             contains("no tensor is in group 1, whose rule is lamb"));
  CHECK_THAT(refusal_of({.name = "w", .shape = {8}}, {}), contains("list of rules is empty"));
}

TEST_CASE("ranks that differ in their groups, or in what a step reports, are named") {
  const auto errors_with = [](const std::function<void(group_job&)>& change, bool reports) {
    return on_ranks(2, [&](ss::communicator_ref ranks) {
      group_job run = at({}, 2, 2);
      if (ranks.rank() == 1) {
        change(run);
      }
      return error_of([&] {
        run_rank(run, ranks, [&](rank_loop& loop) {
          ss::detail::engine& optimizer = engine_of(loop);
          optimizer.reduce(*optimizer.open_gradients(ss::unit_id{0}, ss::gradient_start::zero));
          optimizer.step({.report_norms = reports && ranks.rank() == 1});
          return results{};
        });
      });
    })[0];
  };
  CHECK_THAT(errors_with([](group_job& run) { run.rules[2] = ss::adamw{}; }, false),
             contains("rule lamb") && contains("rule adamw"));
  CHECK_THAT(errors_with([](group_job& run) { run.options.skip_unused = false; }, false),
             contains("skip_unused"));
  CHECK_THAT(errors_with([](group_job& run) { run.options.ema_decay = 0.5; }, false),
             contains("ema_decay"));
  CHECK_THAT(errors_with([](group_job& run) { std::get<0>(run.rules[0]).nesterov = false; }, false),
             contains("different rates, hyperparameters"));
  CHECK_THAT(errors_with([](group_job& /*run*/) {}, true), contains("report_norms"));
}

}  // namespace
}  // namespace test::groups
