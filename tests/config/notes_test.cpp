// Every key that is not honoured is reported or refused.

#include <string>
#include <string_view>

#include "config/reading.hpp"

TEST_CASE("keys without effect are reported once each, in the file's order") {
  CHECK(test::notes_of(test::read(R"({
    "zero_optimization": {"stage": 1, "sub_group_size": 1e14,
                          "offload_param": {"device": "cpu", "nonsense": 1}},
    "wandb": {"enabled": true, "team": UNFILLED},
    "colour": {"of": "sky"},
    "zero_optimization.stage": 3
  })")) ==
        "ds.json:2: zero_optimization.sub_group_size: no effect: the update works in place, or in "
        "offload_options' chunks\n"
        "ds.json:3: zero_optimization.offload_param: no effect: it acts at stage 3 only\n"
        "ds.json:4: wandb: no effect: logging is the trainer's\n"
        "ds.json:5: colour: no effect: unknown key\n"
        "ds.json:6: zero_optimization.stage: no effect: unknown key\n");
}

TEST_CASE("a misspelt or misplaced key gets a suggestion") {
  const auto suggests = [](std::string_view text, const std::string& key) {
    test::check_noted(text, "; did you mean " + key + "?\n");
  };
  suggests("zero_optimisation: {}", "zero_optimization");
  suggests("FP16: true", "fp16");
  suggests("gradient_cliping: 1", "gradient_clipping");
  suggests("max_grad_norm: 1", "gradient_clipping");
  suggests("micro_batch_size: 1", "train_micro_batch_size_per_gpu");
  suggests("steps_per_prints: 1", "steps_per_print");
  suggests("bf16: {enable: true}", "enabled");
  suggests("optimizer: {type: Adam, params: {weight_dacay: 1}}", "weight_decay");
  suggests("optimizer: {type: Adam, lr: 1}", "optimizer.params.lr");
  suggests("scheduler: {type: WarmupLR, params: {warmup_steps: 1}}", "warmup_num_steps");
  suggests("zero_optimization: {stage: 1, offload_optimizer: {devise: cpu}}", "device");
  suggests("optimizer: {type: Adam, params: {learning_rate: 1}}", "lr");
  suggests("optimizer: {type: Adam, params: {Epsilon: 1}}", "eps");
  suggests("learning_rate: 1", "optimizer.params.lr");
  suggests("stage: 2", "zero_optimization.stage");
  suggests("offload_optimizer: {}", "zero_optimization.offload_optimizer");
  suggests("zero_optimization: {gradient_clipping: 1}", "gradient_clipping, at the top level");
  test::check_noted("optimizer: {type: Adam, params: {xy: 1}}", "xy: no effect: unknown key\n");
}

TEST_CASE("a key of another optimizer or schedule is not called unknown") {
  test::check_noted("optimizer: {type: Lion, params: {adam_w_mode: true}}",
                    R"(adam_w_mode: no effect: it goes with "type": "Adam")");
  test::check_noted("scheduler: {type: WarmupLR, params: {total_num_steps: 9}}",
                    "total_num_steps: no effect: it belongs to another type of schedule");
}

TEST_CASE("a feature that would change the training is refused, unless it is off") {
  for (const std::string on :
       {"amp: {enabled: true}", "amp: 1", "sparse_attention: {mode: fixed}",
        "sequence_parallel_size: 2", "tensor_parallel: {autotp_size: 4}",
        "tensor_parallel: {tp: {tp_size: 2}}",
        "compression_training: {a: {enabled: false}, b: {c: {enabled: true}}}"}) {
    test::check_refused(on, "ds.json:1: " + on.substr(0, on.find(':')) + ": this is not supported");
    CHECK_THAT(test::notes_of(parse(ss::detail::configs::purpose::memory, on, "f", {})),
               test::contains("(planning without it)"));
  }
  for (const std::string_view off :
       {"amp: {enabled: false, opt_level: O1}", "amp: {enabled: auto}", "amp: false", "amp: 0",
        "sparse_attention: {}", "sequence_parallel_size: 1", "tensor_parallel: {autotp_size: 1}",
        "compression_training: {a: {b: {enabled: false}}}"}) {
    test::check_noted(off, "no effect: it is turned off");
  }
}

TEST_CASE("for memory, only what may bear on it is reported") {
  const ds::grouped_config config = parse(ss::detail::configs::purpose::memory, R"({
    optimizer: {type: Lion, params: {lr: RATE, amsgrad: true}}, scheduler: 7, steps_per_print: 1
    fp16: {enabled: true, hysteresis: -1}, gradient_clipping: CLIP
    zero_optimization: {stage: 3, mics_shard_size: 8, reduce_scatter: true}
  })",
                                          "f", {});
  CHECK(std::holds_alternative<ss::lion>(config.rules.front()));
  CHECK(config.precision == ss::precision_id::mixed_fp16);
  CHECK(test::notes_of(config) ==
        "f:4: zero_optimization.mics_shard_size: no effect: it does not divide the 1 rank\n");
}

TEST_CASE("mics_shard_size gives the replicas, unless the trainer overrides it") {
  const auto read = [](const std::string& size, bool overrides = false) {
    const ds::grouped_config config =
        parse(ss::detail::configs::purpose::memory,
              "{zero_optimization: {stage: 3, mics_shard_size: " + size + "}}", "f",
              {.ranks = 12, .options = {.replicas = 2}, .overrides = {.replicas = overrides}});
    return std::to_string(config.options.replicas) + " " + test::notes_of(config);
  };
  CHECK(read("4") == "3 ");
  CHECK(read("12") == "1 ");
  CHECK(read("-1") == "2 ");
  CHECK(read("\"auto\"") == "2 ");
  CHECK_THAT(read("8"), test::contains("2 f:1:") && test::contains("does not divide the 12 ranks"));
  CHECK_THAT(read("GPUS"), test::contains("2 f:1:") && test::contains("no effect"));
  CHECK_THAT(read("4", true), test::contains("2 f:1:") && test::contains("no effect"));
}

TEST_CASE("what older releases of DeepSpeed did otherwise gets a note") {
  const auto all_notes = [](const char* text) {
    return test::notes_of(parse(ss::detail::configs::purpose::one_rule, text, "f", {}));
  };
  CHECK_THAT(all_notes("{}"),
             test::contains("gradient_clipping: left out, it is 1 as in DeepSpeed since 0.19.3"));
  CHECK(all_notes(R"({"gradient_clipping": 1})").empty());
  test::check_noted(
      R"({"scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0, "cycle_max_lr": 1, "cycle_first_stair_count": 5}}})",
      "cycle_first_stair_count: the rate moves in stairs");
}

TEST_CASE("the short spellings of DeepSpeed's keys are known") {
  const std::string notes =
      test::notes_of(test::read(R"({"deterministic_mode": true, "zero_optimization": {
      "module_granularity_threshold": 0, "use_all_reduce_for_fetch_params": false, "allgather_sequential": false}})"));
  CHECK_THAT(notes,
             test::contains("allgather_sequential: no effect") && !test::contains("unknown key"));
}

TEST_CASE("a Git LFS pointer in place of a config says how to get the file") {
  test::check_refused("version https://git-lfs.github.com/spec/v1\noid sha256:0123\n",
                      "run git lfs pull");
}
