#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "config/reading.hpp"

namespace {

struct deepspeed_update {
  std::int64_t step;
  double lr;
  double beta1;
  double beta2;
};

struct deepspeed_run {
  std::string_view config;
  std::vector<deepspeed_update> updates;
};

std::vector<deepspeed_run> deepspeed_runs() {
  return {
#include "fixtures/deepspeed_schedules.inc"
  };
}

std::string scheduler(const std::string& type, const std::string& params) {
  return "scheduler: {type: " + type + ", params: {\n" + params + "}}";
}

double rate_at(const ds::config& config, std::int64_t step) {
  return std::visit([](const auto& rule) { return rule.lr; }, config.rule_at(step));
}

}  // namespace

TEST_CASE("each schedule gives every update DeepSpeed's own rate and betas") {
  const std::vector<deepspeed_run> runs = deepspeed_runs();
  REQUIRE(runs.size() == 24);
  for (const auto& [text, updates] : runs) {
    const ds::config config = test::read(text);
    for (const deepspeed_update& expected : updates) {
      CAPTURE(text, expected.step);
      const auto rule = std::get<ss::adamw>(config.rule_at(expected.step));
      CHECK_THAT(rule.lr, test::WithinRel(expected.lr, 1e-14));
      CHECK_THAT(rule.beta1, test::WithinRel(expected.beta1, 1e-14));
      CHECK(rule.beta2 == expected.beta2);
    }
  }
}

TEST_CASE("a schedule's auto takes the optimizer's rate and the trainer's steps") {
  const std::string text =
      "optimizer: {type: Adam, params: {lr: 8}}, " +
      scheduler("warmupdecaylr",
                "warmup_type: LINEAR, warmup_min_lr: auto, warmup_max_lr: auto, "
                "warmup_num_steps: auto, total_num_steps: auto");
  const ds::config config = test::read(text, {.warmup_steps = 4, .total_steps = 12});
  CHECK(rate_at(config, 2) == 0);
  CHECK(rate_at(config, 3) == 2);
  CHECK(rate_at(config, 6) == 8);
  CHECK(rate_at(config, 13) == 1);
  CHECK(config.notes.empty());
  test::check_noted(text, "its 12 steps are fewer than the warm-up's 1000", {.total_steps = 12});
  test::check_refused(text, R"(ds.json:2: scheduler.params.total_num_steps: it is "auto", but)");
}

TEST_CASE("an overridden rate is the schedule's peak") {
  const ds::trainer_values trainer{.rule = ss::adamw{.lr = 8}, .overrides = {.lr = true}};
  CHECK(rate_at(test::read(scheduler("WarmupLR", "warmup_max_lr: 1"), trainer), 2000) == 8);
  CHECK(rate_at(test::read(scheduler("OneCycle", "cycle_min_lr: 0, cycle_max_lr: 1"), trainer),
                2001) == 8);
  CHECK(rate_at(test::read("{}", trainer), 5) == 8);
}

TEST_CASE("an optimizer's rate that its schedule replaces is reported") {
  const std::string optimizer = "optimizer: {type: Adam, params: {lr: 8}}, ";
  const auto replaced_by = [&](const std::string& type, const std::string& key,
                               const std::string& others) {
    test::check_noted(optimizer + scheduler(type, key + ": 2" + others),
                      "ds.json:1: optimizer.params.lr: no effect: the schedule goes by "
                      "scheduler.params." +
                          key + ", which is 2\n");
    CHECK(test::read(optimizer + scheduler(type, key + ": 8" + others)).notes.empty());
  };
  replaced_by("WarmupLR", "warmup_max_lr", "");
  replaced_by("WarmupDecayLR", "warmup_max_lr", ", total_num_steps: 5000");
  replaced_by("OneCycle", "cycle_max_lr", ", cycle_min_lr: 0, cycle_momentum: false");
  replaced_by("LRRangeTest", "lr_range_test_min_lr", "");
  CHECK(test::notes_of(test::read(optimizer + scheduler("WarmupLR", "warmup_max_lr: 2"),
                                  {.overrides = {.rule = true}})) ==
        "ds.json:1: optimizer: no effect: the trainer overrides it\n");
}

TEST_CASE("a schedule's surprises are reported") {
  test::check_noted(scheduler("WarmupDecayLR", "total_num_steps: 5000"),
                    "warmup_max_lr: left out, it is 0.001 as in DeepSpeed, not the optimizer's 8",
                    {.rule = ss::adamw{.lr = 8}});
  const std::string cycle =
      scheduler("OneCycle", "cycle_min_lr: 0, cycle_max_lr: 1, cycle_min_mom: 0");
  test::check_noted(cycle, "the schedule sets beta1, and beta2 is 0.99");
  test::check_noted(cycle, "cycle_min_mom: no effect", {.rule = ss::adagrad{}});
  test::check_noted(scheduler("WarmupCosineLR", "total_num_steps: 5000, warmup_max_lr: 1"),
                    "warmup_max_lr: no effect");
}

TEST_CASE("a schedule that cannot be followed is refused") {
  const auto refuses = [](const std::string& type, const std::string& params,
                          const std::string& why) {
    test::check_refused(scheduler(type, params), why);
  };
  refuses("StepLR", "", "ds.json:1: scheduler.type: 'StepLR' is not supported; use WarmupLR,");
  refuses("WarmupCosineLR", "", "scheduler.params.total_num_steps: this schedule needs that key");
  refuses("OneCycle", "cycle_max_lr: 1", "scheduler.params.cycle_min_lr: this schedule needs");
  refuses("OneCycle", "cycle_min_lr: 0, cycle_max_lr: 1, cycle_max_mom: 1", "must be below 1");
  refuses("WarmupLR", "warmup_type: cosine", "ds.json:2: scheduler.params.warmup_type: 'cosine'");
  refuses("WarmupLR", "warmup_num_steps: 0.1", "warmup_num_steps: expected a whole number");
  refuses("WarmupLR", "last_batch_iteration: 9", "goes by the optimizer's step count");
  CHECK(test::read(scheduler("WarmupLR", "last_batch_iteration: -1")).notes.empty());
}
