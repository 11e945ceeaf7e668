#include <array>
#include <cstddef>
#include <string>

#include "config/reading.hpp"

namespace {

std::string zero_section(const std::string& keys) { return "zero_optimization: {" + keys + "}"; }

/// The tiers of states, weights and gradients, and the folder.
std::string offload_in(const std::string& keys, const ds::trainer_values& trainer = {}) {
  const ss::offload_options offload = test::read(zero_section(keys), trainer).options.offload;
  std::string text;
  for (const ss::tier where : {offload.states, offload.weights, offload.gradients}) {
    text += std::array{"- ", "host ", "disk "}[static_cast<std::size_t>(where)];
  }
  return text + offload.folder;
}

}  // namespace

TEST_CASE("the stage has several spellings") {
  const auto stage_in = [](const std::string& value, bool overridden = false) {
    return test::read("zero_optimization: " + value,
                      {.stage = ss::zero<2>{}, .overrides = {.stage = overridden}})
        .stage.number();
  };
  CHECK(stage_in("{stage: 3}") == 3);
  CHECK(stage_in("{}") == 0);
  CHECK(stage_in("true") == 1);
  CHECK(stage_in("false") == 0);
  CHECK(stage_in("{stage: auto}") == 2);
  CHECK(stage_in("{stage: UNFILLED}", true) == 2);
  test::check_refused("zero_optimization: {\nstage: 4}",
                      "ds.json:2: zero_optimization.stage: expected a whole number from 0 to 3");
}

TEST_CASE("offload acts at the stages where DeepSpeed's does") {
  const std::string both = ", offload_optimizer: {device: cpu}, offload_param: {device: CPU}";
  CHECK(offload_in("stage: 0" + both) == "- - - ");
  CHECK(offload_in("stage: 2" + both) == "host - - ");
  CHECK(offload_in("stage: 3" + both) == "host host - ");
  CHECK(offload_in("stage: 3, cpu_offload: true, cpu_offload_param: true") == "host host - ");
  CHECK(offload_in("stage: 3, cpu_offload: false, offload_param: {device: none}") == "- - - ");
  CHECK(offload_in("stage: 1, cpu_offload: true, offload_optimizer: {}") == "- - - ");
  test::check_noted(zero_section("stage: 0" + both), "offload_optimizer: no effect: it acts from");
  test::check_noted(zero_section("stage: 2" + both),
                    "offload_param: no effect: it acts at stage 3");
  test::check_noted(zero_section("stage: 1, cpu_offload: true, offload_optimizer: {}"),
                    "cpu_offload: no effect: zero_optimization.offload_optimizer is given too");
  test::check_refused(zero_section("stage: 1, offload_optimizer: {device: gpu}"),
                      "'gpu' is not supported (did you mean cpu?); use none, cpu or nvme");
}

TEST_CASE("offloaded weights take the states along, and files share one folder") {
  const std::string weights = "stage: 3, offload_param: {device: nvme, nvme_path: '/w'}";
  const std::string states = ", offload_optimizer: {device: nvme, nvme_path: '/s'}";
  CHECK(offload_in(weights) == "disk disk disk /w");
  CHECK(offload_in(weights + states) == "disk disk disk /s");
  CHECK(offload_in(weights + ", offload_optimizer: {device: nvme}") == "disk disk disk /w");
  CHECK(offload_in("stage: 3, offload_param: {device: cpu}" + states) == "disk host - /s");
  test::check_noted(zero_section(weights), "offload_param: the optimizer's states go there too");
  test::check_noted(zero_section(weights + states), "offload_param.nvme_path: no effect");

  const std::string nowhere = "stage: 1, offload_optimizer: {device: nvme}";
  CHECK(offload_in(nowhere, {.options = {.offload = {.folder = "/t"}}}) == "disk - - /t");
  test::check_refused(zero_section(nowhere),
                      "offload_optimizer: offloading to nvme needs a folder");
}

TEST_CASE("the trainer's offload stands in for auto, or overrides the file") {
  ds::trainer_values trainer;
  trainer.options.offload = ss::offload_options::to(ss::tier::disk, ss::zero<3>{}, "/t");
  CHECK(offload_in("stage: 3", trainer) == "- - - /t");
  CHECK(offload_in("stage: 3, offload_optimizer: {device: auto}", trainer) == "disk - - /t");
  for (const std::string key : {"offload_optimizer", "offload_param"}) {
    test::check_noted(zero_section("stage: 3"), key + ": left out, so the trainer's offload is not",
                      trainer);
  }
  CHECK(test::read(zero_section("stage: 3, offload_optimizer: auto, offload_param: none"), trainer)
            .notes.empty());
  trainer.overrides.offload = true;
  CHECK(offload_in("stage: 3, cpu_offload: true", trainer) == "disk disk disk /t");
  CHECK(offload_in("stage: 2", trainer) == "disk - - /t");
  test::check_refused("{}", "zero_optimization.stage: offloading states needs ZeRO stage 1",
                      trainer);
}

TEST_CASE("sizes count elements, and auto leaves the trainer's") {
  const std::string sizes = zero_section(
      "stage: 3, overlap_comm: false, reduce_bucket_size: 1e3, stage3_prefetch_bucket_size: 0.9e2, "
      "param_persistence_threshold: 0, stage3_model_persistence_threshold: 1e30");
  const ss::zero_options wide = test::read(sizes).options;
  CHECK(!wide.overlap);
  CHECK(wide.reduce_buffer_bytes == 4000);
  CHECK(wide.prefetch_bytes == 360);
  CHECK(wide.buckets.largest_resident_unit == 0);
  CHECK(wide.buckets.resident_total == std::size_t{1} << 56U);
  const ss::zero_options narrow = test::read("bf16: true, " + sizes).options;
  CHECK(narrow.reduce_buffer_bytes == 2000);
  CHECK(narrow.prefetch_bytes == 180);

  const ss::zero_options kept =
      test::read(zero_section("stage: 3, reduce_bucket_size: auto, prefetch_bucket_size: auto"),
                 {.options = {.max_open_gradients = 7, .reduce_buffer_bytes = 9}})
          .options;
  CHECK(kept.overlap);
  CHECK(kept.reduce_buffer_bytes == 9);
  CHECK(!kept.prefetch_bytes);
  CHECK(kept.max_open_gradients == 7);

  const ds::config early = test::read(zero_section("stage: 2, stage3_prefetch_bucket_size: 5"));
  CHECK(!early.options.prefetch_bytes);
  CHECK_THAT(test::notes_of(early), test::contains("no effect: it acts at stage 3 only"));
}
