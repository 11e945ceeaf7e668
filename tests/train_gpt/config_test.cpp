// --config, with the real program.
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "program.hpp"
#include "refusals.hpp"
#include "support/catch.hpp"

namespace train_gpt::testing {
namespace {

/// Runs with these keys in ds.json, and with no flag that would override one.
struct config_workspace : workspace {
  explicit config_workspace(const std::string& keys)
      : workspace("--layers 2 --width 15 --heads 3 --context 8 --sample 0 --steps 4") {
    write("ds.json", "{\n" + keys + "\n}");
  }

  [[nodiscard]] training_run configured(const std::string& flags = "") const {
    return train("--config ds.json " + flags);
  }
};

/// LRRangeTest's rate at step t is min_lr (1 + (t - 1)): with these, the flags' own warm-up to 50
/// times a power of two, so that a file can be held to the flags' bits.
const std::string own_warmup = R"("scheduler": {"type": "LRRangeTest", "params":
    {"lr_range_test_min_lr": 0.0009765625, "lr_range_test_step_size": 1}},)";
const std::string own_peak = " --lr 0.048828125";

void check_rates(const training_run& run, const std::vector<double>& expected) {
  const std::vector<double> rates = run.column("lr");
  REQUIRE(rates.size() == expected.size());
  for (std::size_t i = 0; i < rates.size(); ++i) {
    CAPTURE(i, rates[i], expected[i]);
    CHECK(std::abs(rates[i] - expected[i]) < 1e-15);
  }
}

TEST_CASE("a config trains as the flags that say the same", "[train_gpt]") {
  const auto [keys, flags] = GENERATE(table<std::string, std::string>(
      {{R"("optimizer": {"type": "Lion", "params": {"betas": [0.9, 0.99], "weight_decay": 0.5}},
           "fp16": {"enabled": true}, "zero_optimization": {"stage": 2},
           "train_batch_size": 12, "gradient_accumulation_steps": 2)",
        "--optimizer lion --precision fp16 --zero 2 --batch 3 --accumulate 2"},
       {R"("optimizer": {"type": "Adagrad"}, "train_micro_batch_size_per_gpu": 5)",
        "--optimizer adagrad --precision fp32 --zero 0 --batch 5"},
       {R"("optimizer": {"type": "SGD"})", "--optimizer sgd --precision fp32 --zero 0"},
       {R"("optimizer": {"type": "SGD", "params": {"momentum": 0.9}})",
        "--optimizer momentum_sgd --precision fp32 --zero 0"},
       {R"("optimizer": {"type": "AdamW", "params": {"betas": "auto", "weight_decay": "auto"}},
           "bf16": {"enabled": "auto"}, "gradient_clipping": "auto", "train_batch_size": "auto",
           "zero_optimization": {"stage": "auto", "overlap_comm": false})",
        "--no-overlap"},
       {R"("bf16": {"enabled": true}, "zero_optimization":
           {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "swap"}})",
        "--offload nvme"}}));
  CAPTURE(keys);
  const config_workspace here(own_warmup + keys);
  const training_run from_file = here.configured();
  const training_run from_flags = here.train(flags + own_peak);
  CHECK(from_file.column("loss") == from_flags.column("loss"));
  CHECK(from_file.last == from_flags.last);
  CHECK(std::filesystem::exists(here.path() / "swap") == contains(keys, "swap"));
}

TEST_CASE("configs of type Lamb and Muon train, and each of Muon's rates counts", "[train_gpt]") {
  const auto trained = [](const std::string& type, const std::string& params) {
    const training_run run =
        config_workspace(R"("zero_optimization": {"stage": 3}, "optimizer": {"type": ")" + type +
                         R"(", "params": {)" + params + "}}")
            .configured("--steps 20");
    CHECK(run.column("loss").back() < run.column("loss").front() - 0.2);
    return run;
  };
  CHECK(contains(trained("Lamb", R"("lr": 0.3)").output, "lamb in fp32"));
  const training_run muon = trained("Muon", R"("lr": 0.01)");
  CHECK(contains(muon.output, "muon in fp32"));
  CHECK(trained("Muon", R"("muon_lr": 0.01, "adam_lr": 0.01)").hash() == muon.hash());
  CHECK(trained("Muon", R"("muon_lr": 0.02, "adam_lr": 0.01)").hash() != muon.hash());
  CHECK(trained("Muon", R"("muon_lr": 0.01, "adam_lr": 0.02)").hash() != muon.hash());
}

TEST_CASE("each flag that is given overrides the config, and no other", "[train_gpt]") {
  const config_workspace here(R"("optimizer": {"type": "Lion", "params": {"lr": 0.25}},
      "fp16": {"enabled": true}, "train_micro_batch_size_per_gpu": 3,
      "gradient_accumulation_steps": 2, "zero_optimization":
      {"stage": 2, "offload_optimizer": {"device": "nvme", "nvme_path": "swap"}})");
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "lion in fp16: ZeRO stage 2"},
      {"--optimizer adamw", "adamw in fp16: ZeRO stage 2"},
      {"--precision bf16", "lion in bf16: ZeRO stage 2"},
      {"--zero 3", "lion in fp16: ZeRO stage 3"},
      {"--batch 8", "batch 8, accumulate 2"},
      {"--accumulate 1", "batch 3, accumulate 1"},
      {"--offload-dir other", "per rank in other: "}};
  for (const auto& [flag, said] : cases) {
    CAPTURE(flag);
    CHECK(contains(here.configured(flag).output, said));
  }
  CHECK(contains(here.configured().output, "per rank in swap: "));
  CHECK_FALSE(contains(here.configured("--offload none").output, "per rank in "));
  check_rates(here.configured(), {0.25, 0.25, 0.25, 0.25});
  check_rates(here.configured("--lr 0.5"), {0.5, 0.5, 0.5, 0.5});
}

TEST_CASE("a config's schedule takes its auto values from the flags, and resumes", "[train_gpt]") {
  const config_workspace here(R"("scheduler": {"type": "WarmupDecayLR", "params":
      {"warmup_max_lr": "auto", "warmup_num_steps": 2, "warmup_type": "linear",
       "total_num_steps": "auto"}})");
  const std::vector<double> rates{0, 0, 0.02, 0.04, 0.03, 0.02};
  const training_run whole = here.configured("--lr 0.04 --steps 6 --save run --save-every 3");
  check_rates(whole, rates);

  const auto checkpoints = std::filesystem::directory_iterator(here.path() / "run");
  std::filesystem::path first = here.path() / "run/z";
  for (const auto& entry : checkpoints) {
    first = entry.is_directory() && entry.path() < first ? entry.path() : first;
  }
  const training_run resumed = here.configured("--lr 0.04 --steps 6 --resume " + first.string());
  CHECK(contains(resumed.output, "after step 3"));
  check_rates(resumed, rates);
  CHECK(resumed.hash() == whole.hash());
  CHECK_FALSE(contains(resumed.output, ", and is now "));

  // A later end stretches the decay: from step 5 on, which is where a resume must say so.
  CHECK(here.configured("--lr 0.04 --steps 4 --save short").column("lr").size() == 4);
  CHECK(contains(here.configured("--lr 0.04 --steps 6 --resume short").output,
                 "the next step's rate was 0.02, and is now 0.03"));
}

TEST_CASE("a config's clipping and loss scale are used", "[train_gpt]") {
  const auto hash_with = [](const std::string& clipping) {
    return config_workspace(R"("gradient_clipping": )" + clipping).configured().hash();
  };
  CHECK(hash_with("0") == hash_with("1e6"));
  CHECK(hash_with("0") != hash_with("0.01"));

  // So large a scale overflows at every step, and the schedule waits for one that does not.
  const training_run overflowing =
      config_workspace(own_warmup + R"("fp16": {"enabled": true, "initial_scale_power": 40})")
          .configured();
  CHECK(contains(overflowing.output, "4 skipped"));
  check_rates(overflowing, std::vector(4, 0x1p-10));
}

TEST_CASE("keys with no effect are reported once, whatever the ranks", "[train_gpt]") {
  const outcome result = config_workspace("\"steps_per_print\": 10,\n\"gradient_cliping\": 2")
                             .run("--data text.txt --config ds.json --ranks 3");
  CAPTURE(result.errors);
  CHECK(result.status == 0);
  for (const char* part : {"steps_per_print", "gradient_cliping", "mean gradient_clipping",
                           "gradient_clipping: left out"}) {
    CHECK(contains(result.errors, part));
    CHECK(result.errors.find(part) == result.errors.rfind(part));
  }
}

TEST_CASE("offload keys that this trainer leaves without effect are reported", "[train_gpt]") {
  const config_workspace here(R"("zero_optimization": {"stage": 3, "offload_param": "cpu",
      "offload_optimizer": {"device": "nvme", "nvme_path": "swap"}})");
  const outcome result = here.run("--data text.txt --config ds.json --offload-dir other");
  CAPTURE(result.errors);
  CHECK(result.status == 0);
  CHECK(contains(result.errors, "ds.json: offload to cpu: no effect"));
  CHECK(contains(result.errors, "ds.json: nvme_path: no effect: --offload-dir overrides it"));
}

TEST_CASE("a config that cannot be honoured is refused", "[train_gpt]") {
  const config_workspace here(R"("train_batch_size": 8)");
  here.write("onebit.json", "{\n\"optimizer\": {\"type\": \"OneBitAdam\"}}");
  here.write("huge.json", R"({"train_micro_batch_size_per_gpu": 1e6})");
  check_refused(here, 1,
                {{"--config missing.json", "missing.json"},
                 {"--config onebit.json", "onebit.json:2"},
                 {"--config huge.json", "1 micro-batches of 1000000 sequences"},
                 {"--config ds.json --ranks 3", "train_batch_size"},
                 {"--config ds.json --offload nvme", "stage 1 or higher"},
                 {"--config ds.json --log ds.json", "would overwrite the config"}});
}

}  // namespace
}  // namespace train_gpt::testing
