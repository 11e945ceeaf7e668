#include <string>

#include "config/reading.hpp"

namespace {

std::string batch_keys(const std::string& total, const std::string& micro,
                       const std::string& steps) {
  return "train_batch_size: " + total + "\ntrain_micro_batch_size_per_gpu: " + micro +
         "\ngradient_accumulation_steps: " + steps;
}

/// A trainer on 2 ranks whose own micro-batch is 3 and whose own accumulation is 5.
ds::trainer_values batch_trainer() {
  return {.ranks = 2, .micro_batch_size = 3, .accumulation_steps = 5};
}

std::string batch_of(const std::string& total, const std::string& micro, const std::string& steps,
                     const ds::trainer_values& trainer = batch_trainer()) {
  const ds::config config = test::read(batch_keys(total, micro, steps), trainer);
  CHECK(config.options.max_micro_batches == config.accumulation_steps);
  return ss::detail::concat(config.micro_batch_size, " x ", config.accumulation_steps);
}

}  // namespace

TEST_CASE("any two batch sizes give the third, and one alone means no accumulation") {
  CHECK(batch_of("120", "6", "10") == "6 x 10");
  CHECK(batch_of("120", "6", "null") == "6 x 10");
  CHECK(batch_of("120", "null", "10") == "6 x 10");
  CHECK(batch_of("null", "6", "10") == "6 x 10");
  CHECK(batch_of("1.2e2", "null", "null") == "60 x 1");
  CHECK(batch_of("null", "6", "null") == "6 x 1");
}

TEST_CASE("the trainer's batch fills only what the file's figures leave open") {
  CHECK(batch_of("auto", "auto", "auto") == "3 x 5");
  CHECK(batch_of("null", "null", "null") == "3 x 5");
  CHECK(batch_of("auto", "6", "auto") == "6 x 5");
  CHECK(batch_of("null", "null", "10") == "3 x 10");
  CHECK(batch_of("120", "6", "auto") == "6 x 10");
  CHECK(batch_of("120", "auto", "10") == "6 x 10");
  CHECK(batch_of("120", "auto", "auto") == "12 x 5");
  CHECK(batch_of("120", "auto", "null") == "3 x 20");
}

TEST_CASE("an overridden batch size keeps the file's total if it can") {
  ds::trainer_values trainer = batch_trainer();
  trainer.overrides.micro_batch_size = true;
  CHECK(batch_of("120", "6", "null", trainer) == "3 x 20");
  CHECK(batch_of("120", "6", "10", trainer) == "3 x 10");
  test::check_noted(batch_keys("120", "6", "10"), "train_batch_size: no effect", trainer);
  trainer.overrides.accumulation_steps = true;
  CHECK(batch_of("A", "B", "C", trainer) == "3 x 5");
}

TEST_CASE("batch sizes that cannot hold are refused") {
  const auto refuses = [](const std::string& keys, const std::string& why) {
    test::check_refused(keys, why, batch_trainer());
  };
  refuses(batch_keys("240", "6", "10"),
          "ds.json:1: train_batch_size: 240 is not micro-batch 6 x accumulation 10 x 2 ranks; "
          R"(make them agree, or write "auto", or run on 4 ranks)");
  refuses(batch_keys("7", "null", "null"), "7 is not micro-batch 4 x accumulation 1 x 2 ranks");
  refuses(batch_keys("4", "6", "null"), "4 is not micro-batch 6 x accumulation 1 x 2 ranks");
  refuses(batch_keys("1e9", "1e9", "1e9"), "is not micro-batch 1000000000");
  refuses(batch_keys("8", "0", "1"), "ds.json:2: train_micro_batch_size_per_gpu: expected a whole");
  refuses(batch_keys("8", "4", "1.5"), "ds.json:3: gradient_accumulation_steps: expected a whole");
  test::check_refused("{}", "trainer_values.ranks is 0", {.ranks = 0});
}

TEST_CASE("for memory, batch sizes only have to agree on some number of ranks") {
  const auto steps_in = [](const std::string& keys) {
    return parse(ss::detail::configs::purpose::memory, keys, "f", batch_trainer())
        .options.max_micro_batches;
  };
  CHECK(steps_in(batch_keys("960", "6", "10")) == 10);
  CHECK(steps_in(batch_keys("18", "6", "null")) == 2);
  CHECK(steps_in(batch_keys("6", "6", "null")) == 1);
  for (const std::string& keys : {batch_keys("4", "4", "4"), batch_keys("999", "6", "10"),
                                  batch_keys("13", "6", "null"), batch_keys("13", "null", "2")}) {
    CHECK_THAT(test::refusal([&] { steps_in(keys); }),
               test::contains("no number of ranks satisfies these batch sizes"));
    test::check_refused(keys, "no number of ranks satisfies", batch_trainer());
  }
  CHECK(steps_in(batch_keys("null", "6", "null")) == 1);
  CHECK(steps_in(batch_keys("TOTAL", "{{micro}}", "$STEPS")) == 5);
}
