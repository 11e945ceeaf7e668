// Keys that are fine alone, but not with what the trainer brings or with each other.

#include "config/reading.hpp"

namespace {

TEST_CASE("an overriding rate below the schedule's lowest is refused") {
  const ds::trainer_values slow{.rule = ss::adamw{.lr = 1e-4}, .overrides = {.lr = true}};
  test::check_refused("scheduler: {type: WarmupLR, params: {warmup_min_lr: 1e-3}}",
                      "warmup_min_lr: it is above the trainer's peak rate", slow);
  test::check_refused("scheduler: {type: OneCycle, params: {cycle_min_lr: 1, cycle_max_lr: 2}}",
                      "cycle_min_lr: it is above the trainer's peak rate", slow);
}

TEST_CASE("betas that a step would refuse are refused at their key") {
  const ds::trainer_values compact{
      .precision = ss::precision_id::compact, .total_steps = 10, .overrides = {.precision = true}};
  test::check_refused("optimizer: {type: AdamW, params: {betas: [0.95, 0.9]}}",
                      "ds.json:1: optimizer: adamw has beta1 = 0.95", compact);

  const char* const rising =
      R"(scheduler: {type: OneCycle, params: {cycle_min_lr: 0, cycle_max_lr: 1,
      cycle_first_step_size: 2, cycle_max_mom: 0.99, decay_step_size: 1, decay_mom_rate: 0.0015}})";
  test::check_refused(rising, "at least beta1 squared", compact);
  CHECK(test::read(rising, {.total_steps = 10}).schedule.has_value());
  test::check_refused(rising, "ds.json:1: scheduler: adamw has beta1", {.total_steps = 100});
}

TEST_CASE("an automatic rate that was meant for another optimizer gets a note") {
  test::check_noted("optimizer: {type: Lion, params: {lr: auto}}", "the trainer gave for adam");
  CHECK(
      test::read("optimizer: {type: Adam, params: {lr: auto, adam_w_mode: false}}").notes.empty());
}

TEST_CASE("features are on or off as DeepSpeed has them") {
  test::check_noted("torch_autocast: {dtype: bfloat16}", "torch_autocast: no effect");
  test::check_refused("zero_optimization: {stage: 2, zenflow: {}}", "zenflow");
  CHECK(test::read("zero_optimization: {stage: 2, cpu_offload: 1}").options.offload.states ==
        ss::tier::host);
}

}  // namespace
