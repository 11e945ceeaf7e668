// The optimizer, clipping, precision and loss scaling.

#include <string>
#include <string_view>

#include "config/reading.hpp"

namespace {

std::string rule_in(const std::string& optimizer, const ds::trainer_values& trainer = {}) {
  return test::text_of(test::read("optimizer: {" + optimizer + "}", trainer).rule);
}

std::string scaling_in(const std::string& keys, const ds::trainer_values& trainer = {}) {
  const ss::loss_scaling scaling = test::read("fp16: {enabled: true, " + keys + "}", trainer)
                                       .options.loss_scale.value_or(ss::loss_scaling::fixed(-1));
  if (!scaling.dynamic) {
    return ss::detail::concat("fixed ", scaling.initial);
  }
  return ss::detail::concat(scaling.initial, " ", scaling.window, " ", scaling.hysteresis,
                            scaling.consecutive_hysteresis ? " in a row " : " ", scaling.minimum);
}

constexpr ss::adam trainers_rule{
    .lr = 0.5, .beta1 = 0.25, .beta2 = 0.75, .eps = 2, .weight_decay = 3};

}  // namespace

TEST_CASE("an empty config has DeepSpeed's defaults, not the trainer's") {
  const ds::config config = test::read(
      "{}",
      {.precision = ss::precision_id::mixed_bf16, .stage = ss::zero<3>{}, .max_grad_norm = 5});
  CHECK(test::text_of(config.rule) ==
        "adamw lr=0.001 beta1=0.9 beta2=0.999 eps=1e-08 weight_decay=0");
  CHECK(config.precision == ss::precision_id::fp32);
  CHECK(config.stage.number() == 0);
  CHECK(config.options.max_grad_norm == 1);
  CHECK(!config.schedule);
  CHECK(config.notes.empty());
}

TEST_CASE("each optimizer has DeepSpeed's meaning and defaults") {
  const std::string usual = " lr=0.001 beta1=0.9 beta2=0.999 eps=1e-08 weight_decay=";
  const ds::trainer_values unused{.rule = trainers_rule};
  CHECK(rule_in("type: Adam", unused) == "adamw" + usual + "0");
  CHECK(rule_in("type: adamw", unused) == "adamw" + usual + "0");
  CHECK(rule_in("type: Adam, params: {adam_w_mode: false}") == "adam" + usual + "0");
  CHECK(rule_in("type: AdamW, params: {adam_w_mode: false}") == "adamw" + usual + "0");
  CHECK(rule_in("type: Adam, params: {torch_adam: true}") == "adamw" + usual + "0.01");
  CHECK(rule_in("type: Lion") == "lion lr=0.001 beta1=0.9 beta2=0.999 weight_decay=0");
  CHECK(rule_in("type: ADAGRAD") == "adagrad lr=0.01 eps=1e-10 weight_decay=0 lr_decay=0");

  const std::string all =
      ", params: {lr: 1, betas: [0.2, 0.3], eps: 4, weight_decay: 5, lr_decay: 6}";
  CHECK(rule_in("type: AdamW" + all) == "adamw lr=1 beta1=0.2 beta2=0.3 eps=4 weight_decay=5");
  CHECK(rule_in("type: Lion" + all) == "lion lr=1 beta1=0.2 beta2=0.3 weight_decay=5");
  CHECK(rule_in("type: Adagrad" + all) == "adagrad lr=1 eps=4 weight_decay=5 lr_decay=6");
  test::check_noted("optimizer: {type: Lion" + all + "}",
                    "params.eps: no effect: lion has no such");
}

TEST_CASE("auto takes the trainer's hyperparameter, or else the default") {
  const std::string all = "params: {lr: auto, betas: AUTO, eps: auto, weight_decay: auto}";
  CHECK(rule_in("type: AdamW, " + all, {.rule = trainers_rule}) ==
        "adamw lr=0.5 beta1=0.25 beta2=0.75 eps=2 weight_decay=3");
  CHECK(rule_in("type: AdamW, " + all, {.rule = ss::adagrad{}}) ==
        "adamw lr=0.01 beta1=0.9 beta2=0.999 eps=1e-10 weight_decay=0");
  CHECK(rule_in("type: Lion, params: {betas: [0.1, auto]}", {.rule = trainers_rule}) ==
        "lion lr=0.001 beta1=0.1 beta2=0.75 weight_decay=0");
  CHECK(rule_in("", {.rule = trainers_rule}) == test::text_of(trainers_rule));

  const ds::trainer_values clipping{.max_grad_norm = 5};
  CHECK(test::read("gradient_clipping: auto", clipping).options.max_grad_norm == 5);
  CHECK(test::read("gradient_clipping: 0", clipping).options.max_grad_norm == 0);
  CHECK(test::read("gradient_clipping: auto").options.max_grad_norm == 1);
  CHECK(test::read("gradient_clipping: auto", {.options = {.overlap = false}})
            .options.max_grad_norm == 1);
  CHECK(test::read("gradient_clipping: -1").options.max_grad_norm == 0);
  CHECK(test::read("gradient_clipping: false").options.max_grad_norm == 0);
}

TEST_CASE("the trainer can override the rule or its rate") {
  CHECK(rule_in("type: Lamb", {.rule = trainers_rule, .overrides = {.rule = true}}) ==
        test::text_of(trainers_rule));
  const ds::trainer_values rate{.rule = trainers_rule, .overrides = {.lr = true}};
  CHECK(rule_in("type: Lion, params: {lr: 7}", rate) ==
        "lion lr=0.5 beta1=0.9 beta2=0.999 weight_decay=0");
  test::check_noted("optimizer: {type: Lion, params: {lr: 7}}",
                    "optimizer.params.lr: no effect: the trainer overrides it", rate);
  CHECK(test::notes_of(test::read("optimizer: {type: Lion, params: {lr: auto}}", rate)).empty());
}

TEST_CASE("an optimizer that would train differently is refused") {
  const auto refuses = [](const std::string& params, const std::string& why) {
    test::check_refused("optimizer: {type: Adam, params: {\n" + params + "}}",
                        "ds.json:2: optimizer.params." + why);
  };
  refuses("amsgrad: true", "amsgrad: only false is supported");
  refuses("maximize: true", "maximize: only false");
  refuses("bias_correction: false", "bias_correction: only true");
  refuses("initial_accumulator_value: 0.1", "initial_accumulator_value: only 0");
  refuses("max_grad_norm: 1", "max_grad_norm: an optimizer does not clip");
  refuses("lr: -1", "lr: expected a number, 0 or more, not '-1'");
  refuses("lr: nan", "lr: expected a number");
  refuses("lr: 1e999", "lr: expected a number");
  refuses("lr: [1]", "lr: expected a number, 0 or more, not a list of 1");
  refuses("betas: [0.9]", "betas: expected two numbers");
  refuses("betas: [0.9, 1]", "betas: adamw has beta2 = 1; it must be in [0, 1)");
  CHECK(test::read("optimizer: {type: Adam, params: {amsgrad: false}}").notes.empty());

  test::check_refused(
      "\noptimizer: {type: SGD}",
      "ds.json:2: optimizer.type: 'SGD' is not supported; use Adam, AdamW, Lion or");
  test::check_refused("optimizer: {type: Adagrd}", "(did you mean Adagrad?)");
  test::check_refused("optimizer: {params: {lr: 1}}", R"(it has "params" but no "type")");
  test::check_refused("optimizer: AdamW", "optimizer: expected an object");
  test::check_refused("gradient_allreduce_op: sum", "ranks are always averaged");
}

TEST_CASE("the precision is the file's, or the trainer's where the file leaves it open") {
  const auto check = [](std::string_view text, std::string_view expected) {
    std::string found;
    for (const std::string_view name : {"fp32", "bf16", "fp16"}) {
      found += name_of(test::read(text, {.precision = ss::parse_precision(name)}).precision);
      found += ' ';
    }
    CAPTURE(text);
    CHECK(found == expected);
  };
  check("fp16: {}, bf16: false", "fp32 fp32 fp32 ");
  check("bfloat16: {enabled: true}", "bf16 bf16 bf16 ");
  check("fp16: {enabled: true}, bf16: {enabled: auto}", "fp16 fp16 fp16 ");
  check("fp16: {enabled: auto}, bf16: {enabled: auto}", "fp32 bf16 fp16 ");
  check("fp16: {enabled: auto}", "fp32 bf16 fp16 ");
  check("fp16: {enabled: auto}, bf16: {enabled: false}", "fp32 fp32 fp16 ");

  constexpr std::string_view both = "fp16: true\nbf16: {enabled: true}";
  test::check_refused(both, "ds.json:2: bf16.enabled: fp16 is enabled too");
  CHECK(test::read(both, {.overrides = {.precision = true}}).precision == ss::precision_id::fp32);
  test::check_refused("fp16: {enabled: yes}", "expected true or false, not 'yes'");
}

TEST_CASE("loss scaling follows the fp16 section") {
  CHECK(scaling_in("loss_scale: 0") == "65536 1000 2 1");
  CHECK(scaling_in("initial_scale_power: 32, loss_scale_window: 5e2, hysteresis: 3, "
                   "consecutive_hysteresis: true, min_loss_scale: 0.5") ==
        "4294967296 500 3 in a row 0.5");
  CHECK(scaling_in("min_loss_scale: 0") == "65536 1000 2 1.1754943508222875e-38");
  CHECK(scaling_in("loss_scale: 128, hysteresis: 0") == "fixed 128");

  const ds::trainer_values fixed{.options = {.loss_scale = ss::loss_scaling::fixed(4)}};
  CHECK(scaling_in("loss_scale: auto", fixed) == "fixed 4");
  CHECK(scaling_in("loss_scale: 0", fixed) == "65536 1000 2 1");

  CHECK(!test::read("fp16: {enabled: false, loss_scale: 128}").options.loss_scale);
  test::check_noted("fp16: {loss_scale: 128}", "loss_scale: no effect: the precision is not fp16");
  test::check_refused("fp16: {enabled: true, hysteresis: 0}", "fp16.hysteresis: expected a whole");
  test::check_refused("fp16: {enabled: true, initial_scale_power: 1, min_loss_scale: 4}",
                      "ds.json:1: fp16: the initial loss scale 2 is below the minimum 4");
}
