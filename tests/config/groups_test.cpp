// The types SGD, Lamb and Muon, and what a schedule does to two rates. The defaults are those of
// DeepSpeed's FusedLamb and MuonWithAuxAdam, and of torch.optim.SGD.

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "config/reading.hpp"

namespace {

ds::grouped_config read_optimizer(const std::string& keys, const ds::trainer_values& trainer = {}) {
  return test::read_grouped("gradient_clipping: 0, optimizer: {" + keys + "}", trainer);
}

std::string rules_in(const std::string& keys, const ds::trainer_values& trainer = {}) {
  const ds::grouped_config config = read_optimizer(keys, trainer);
  std::string text;
  for (const ss::builtin_rule& rule : config.rules) {
    text += test::text_of(rule) + "\n";
  }
  return text + test::notes_of(config);
}

template <class Rule>
Rule first_rule_in(const std::string& keys, const ds::trainer_values& trainer = {}) {
  const ds::grouped_config config = read_optimizer(keys, trainer);
  CHECK(config.notes.empty());
  return std::get<Rule>(config.rules.front());
}

void check_optimizer_refused(const std::string& keys, const std::string& why) {
  CHECK_THAT(test::refusal([&] { read_optimizer(keys); }), test::contains(why));
}

ds::grouped_config scheduled_muon(const std::string& scheduler,
                                  const ds::trainer_values& trainer = {}) {
  return test::read_grouped(
      "gradient_clipping: 0, optimizer: {type: Muon, params: {muon_lr: 8, adam_lr: 2}}, "
      "scheduler: {" +
          scheduler + "}",
      trainer);
}

struct optimizer_with_two_rates {
  std::int64_t steps = 0;
  std::vector<double> rates{-1, -1};
  [[nodiscard]] std::int64_t step_count() const { return steps; }
  void set_group_rule(std::size_t /*group*/, const ss::builtin_rule& /*rule*/) { rates.clear(); }
  void set_group_lr(std::size_t group, double lr) { rates.at(group) = lr; }
};

std::vector<double> rates_at(const ds::grouped_config& config, std::int64_t step) {
  optimizer_with_two_rates optimizer{.steps = step - 1};
  config.apply_schedule(optimizer);
  return optimizer.rates;
}

}  // namespace

TEST_CASE("only a program that reads groups gets the types that a config cannot hold") {
  for (const std::string type : {"SGD", "Lamb", "Muon"}) {
    test::check_refused("optimizer: {type: " + type + "}",
                        "'" + type + "' is not supported; use Adam, AdamW, Lion or Adagrad");
  }
  test::check_refused("{}", "call read_grouped_config", {.rules = {ss::lamb{}}});
  check_optimizer_refused("type: Moon",
                          "(did you mean Muon?); use Adam, AdamW, Lion, Adagrad, SGD,");
  for (const std::string type : {"Adam", "AdamW", "Lion", "Adagrad"}) {
    CHECK(rules_in("type: " + type) ==
          test::text_of(test::read("optimizer: {type: " + type + "}").rule) + "\n");
  }
}

TEST_CASE("SGD has a state only with momentum") {
  CHECK(rules_in("type: SGD") == "sgd lr=0.001 weight_decay=0\n");
  CHECK(rules_in("type: SGD, params: {lr: 2, weight_decay: 3, momentum: 0, nesterov: false}") ==
        "sgd lr=2 weight_decay=3\n");
  const auto damped =
      first_rule_in<ss::momentum_sgd>("type: SGD, params: {momentum: 0.5, dampening: 0.25}");
  CHECK((damped.momentum == 0.5 && damped.dampening == 0.25 && !damped.nesterov));
  const auto ahead =
      first_rule_in<ss::momentum_sgd>("type: SGD, params: {momentum: auto, nesterov: true}",
                                      {.rules = {ss::momentum_sgd{.momentum = 0.75}}});
  CHECK((ahead.momentum == 0.75 && ahead.dampening == 0 && ahead.nesterov));

  CHECK_THAT(rules_in("type: SGD, params: {betas: [0.8, 0.9], dampening: 0.5}"),
             test::contains("betas: no effect: sgd has no such setting") &&
                 test::contains("dampening: no effect: there is no momentum"));
  check_optimizer_refused("type: SGD, params: {nesterov: true}", R"(it needs a "momentum")");
  check_optimizer_refused("type: SGD, params: {momentum: 0.5, dampening: 0.5, nesterov: true}",
                          "nesterov: momentum_sgd has nesterov");
  check_optimizer_refused("type: SGD, params: {maximize: true}", "only false");
}

TEST_CASE("Lamb is DeepSpeed's variant") {
  CHECK(rules_in("type: Lamb") == "lamb lr=0.001 beta1=0.9 beta2=0.999 eps=1e-08 weight_decay=0\n");
  const auto usual = first_rule_in<ss::lamb>("type: Lamb, params: {bias_correction: true}");
  CHECK((usual.min_trust == 0.01 && usual.max_trust == 10 && !usual.eps_inside_sqrt));
  CHECK(usual.correction == ss::bias_correction::rate);

  const auto tuned = first_rule_in<ss::lamb>(
      "type: Lamb, params: {min_coeff: 20, max_coeff: 30, bias_correction: false, "
      "eps_inside_sqrt: true, eps: 0.5, betas: [0.25, 0.75]}");
  CHECK((tuned.min_trust == 20 && tuned.max_trust == 30 && tuned.eps_inside_sqrt));
  CHECK((tuned.eps == 0.5 && tuned.beta1 == 0.25 && tuned.beta2 == 0.75));
  CHECK(tuned.correction == ss::bias_correction::none);

  check_optimizer_refused("type: Lamb, params: {min_coeff: 20}",
                          "min_coeff is 20, above max_coeff = 10");
  check_optimizer_refused("type: Lamb, params: {amsgrad: true}", "only false");
  CHECK_THAT(rules_in("type: AdamW, params: {max_coeff: 1, muon_lr: 1}"),
             test::contains("max_coeff: no effect: adamw has no such") &&
                 test::contains("muon_lr: no effect: adamw has no such"));
}

TEST_CASE("Muon is two rules, which share lr and weight_decay") {
  CHECK(rules_in("type: Muon") ==
        "muon lr=0.02 eps=1e-07 weight_decay=0\n"
        "adamw lr=3e-04 beta1=0.9 beta2=0.95 eps=1e-10 weight_decay=0\n");
  CHECK(rules_in("type: Muon, params: {lr: 2, muon_lr: 3, weight_decay: 4, betas: [0.25, 0.5], "
                 "eps: 5, adam_w_mode: false}") ==
        "muon lr=3 eps=1e-07 weight_decay=4\n"
        "adam lr=2 beta1=0.25 beta2=0.5 eps=5 weight_decay=4\n");
  CHECK_THAT(rules_in("type: Muon, params: {lr: 2, adam_lr: 3}"),
             test::contains("muon lr=2 ") && test::contains("adamw lr=3 "));
  const auto usual = first_rule_in<ss::muon>("type: Muon, params: {per_head_muon: false}");
  CHECK((usual.momentum == 0.95 && usual.nesterov && usual.iterations == 5));
  CHECK(usual.scaling == ss::muon_scaling::original);
  CHECK(first_rule_in<ss::muon>("type: Muon, params: {momentum: 0.5}").momentum == 0.5);

  CHECK_THAT(
      rules_in("type: Muon, params: {lr: 1, muon_lr: 2, adam_lr: 3, ns_method: gram, nesterov: 0}"),
      test::contains("lr: no effect: muon_lr and adam_lr are given too") &&
          test::contains("ns_method: no effect") && test::contains("nesterov: no effect"));
  CHECK_THAT(test::notes_of(test::read_grouped("optimizer: {type: Muon}")),
             test::contains("clipped before Muon orthogonalises it"));
  check_optimizer_refused("type: Muon, params: {ns_method: svd}", "use gram or standard");
  check_optimizer_refused("type: Muon, params: {per_head_muon: true}", "matrix.splits");
  check_optimizer_refused("type: Muon, params: {momentum: 2}", "momentum: muon has momentum = 2");
}

TEST_CASE("each of Muon's rules takes auto from the trainer's, and both follow its override") {
  const std::vector<ss::builtin_rule> rules{ss::muon{.lr = 4}, ss::adamw{.lr = 0.5}};
  CHECK_THAT(rules_in("type: Muon, params: {lr: auto}", {.rules = rules}),
             test::contains("muon lr=4 ") && test::contains("adamw lr=0.5 ") &&
                 !test::contains("ds.json"));
  CHECK_THAT(rules_in("type: Muon, params: {lr: auto}"),
             test::contains("which the trainer gave for adam"));
  CHECK_THAT(rules_in("type: Muon, params: {muon_lr: 8, adam_lr: 2}",
                      {.overrides = {.lr = true}, .rules = rules}),
             test::contains("muon lr=4 ") && test::contains("adamw lr=1 ") &&
                 test::contains("adam_lr: no effect: the trainer overrides it"));
  CHECK(read_optimizer("type: Lion", {.overrides = {.rule = true}, .rules = rules}).has_muon());
}

TEST_CASE("Muon takes the tensors that it takes in DeepSpeed") {
  const ds::grouped_config muon = read_optimizer("type: Muon");
  CHECK(muon.group_of({.name = "h.0.mlp.weight", .shape = {4, 8}}) == 0);
  CHECK(muon.group_of({.name = "experts", .shape = {2, 4, 8}}) == 0);
  CHECK(muon.group_of({.name = "wte.weight", .shape = {4, 8}}) == 0);
  CHECK(muon.group_of({.name = "h.0.mlp.bias", .shape = {8}}) == 1);
  CHECK(muon.group_of({.name = "Word_Embeddings.weight", .shape = {4, 8}}) == 1);
  CHECK(muon.group_of({.name = "lm_head.weight", .shape = {4, 8}}) == 1);
  CHECK(read_optimizer("type: Lamb").group_of({.name = "bias", .shape = {8}}) == 0);
}

TEST_CASE("a schedule scales both of Muon's rates, unless it has a rate of its own") {
  const std::string warmup = "type: WarmupLR, params: {warmup_type: linear, warmup_num_steps: 4";
  CHECK(rates_at(scheduled_muon(""), 4) == std::vector{8.0, 2.0});
  for (const std::string peak : {"}", ", warmup_max_lr: auto}"}) {
    const ds::grouped_config scaled = scheduled_muon(warmup + peak);
    CHECK(scaled.notes.empty());
    CHECK(rates_at(scaled, 1) == std::vector{0.0, 0.0});
    CHECK(rates_at(scaled, 4) == std::vector{4.0, 1.0});
    CHECK(rates_at(scaled, 9) == std::vector{8.0, 2.0});
  }

  const ds::grouped_config shared =
      scheduled_muon(warmup + ", warmup_max_lr: 8, warmup_min_lr: 4}");
  CHECK(rates_at(shared, 4) == std::vector{6.0, 6.0});
  CHECK(test::notes_of(shared) ==
        "ds.json:1: optimizer.params.adam_lr: no effect: the schedule goes by "
        "scheduler.params.warmup_max_lr, which is 8\n");

  CHECK_THAT(test::notes_of(scheduled_muon(warmup + ", warmup_min_lr: 1}")),
             test::contains("warmup_min_lr: it is the first group's"));
  CHECK_THAT(test::refusal([] {
               test::read_grouped(
                   "optimizer: {type: Muon, params: {muon_lr: 0}}, scheduler: {type: WarmupLR}");
             }),
             test::contains("muon_lr: a schedule scales every group by this rate"));
}

TEST_CASE("OneCycle cycles Lamb's momentum, and neither SGD's nor Muon's") {
  const auto cycled = [](const std::string& optimizer) {
    return test::read_grouped("optimizer: {" + optimizer + "}, scheduler: {type: OneCycle, " +
                              "params: {cycle_min_lr: 1, cycle_max_lr: 3, cycle_momentum: true}}");
  };
  CHECK_THAT(test::text_of(cycled("type: Lamb").rules_at(1).front()),
             test::contains("beta1=0.8 beta2=0.99"));
  CHECK_THAT(test::text_of(cycled("type: Muon").rules_at(1).back()),
             test::contains("beta1=0.9 beta2=0.95"));
  for (const std::string other : {"type: Muon", "type: SGD, params: {momentum: 0.5}"}) {
    CHECK_THAT(test::notes_of(cycled(other)), test::contains("cycle_momentum: no effect"));
  }
}
