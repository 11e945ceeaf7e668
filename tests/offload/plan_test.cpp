// The plan is what an optimizer really takes, and advice that is given really fits.

#include <array>
#include <cstddef>
#include <random>
#include <string>
#include <variant>
#include <vector>

#include "memory/counting_resource.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"
#include "zero/trainer.hpp"

namespace test {
namespace {

constexpr std::size_t gib = std::size_t{1} << 30U;

ss::layout equal_blocks(std::size_t count, std::size_t size) {
  ss::layout model;
  for (std::size_t unit = 0; unit < count; ++unit) {
    model.add_unit(std::to_string(unit), {{.name = std::to_string(unit), .shape = {size}}});
  }
  return model;
}

job varied_job(unsigned seed, const std::string& folder) {
  std::mt19937 engine(seed);
  const auto below = [&](std::size_t limit) { return engine() % limit; };
  job run =
      job_at(static_cast<int>(below(4)), 1 + static_cast<int>(below(4)), all_precisions[below(3)]);
  run.how.rule = busy_rules[below(4)];
  run.how.layout.add_unit("large", {{.name = "large", .shape = {below(400'000)}}});
  ss::zero_options& options = run.how.options;
  options.max_micro_batches = 1 + static_cast<int>(below(2));
  options.max_gathered_units = 1 + static_cast<int>(below(5));
  options.max_open_gradients = 1 + static_cast<int>(below(5));
  options.reduce_buffer_bytes = below(100'000);
  options.overlap = below(3) != 0;
  options.buckets.largest_resident_unit = below(3000);
  if (below(2) == 0) {
    options.prefetch_bytes = below(30'000);
  }
  if (run.how.stage > 0 && below(2) == 0) {
    options.offload =
        ss::offload_options::to(ss::tier::disk, ss::zero_stage{run.how.stage}, folder);
    options.offload.gradients = below(2) == 0 ? options.offload.gradients : ss::tier::device;
  }
  return run;
}

std::string problem_of(const ss::layout& model, const ss::job_shape& job,
                       const ss::machine& where) {
  return ss::why_it_does_not_fit(model, job, where).value_or("it fits");
}

}  // namespace

TEST_CASE("an optimizer takes exactly its plan, at construction") {
  const auto seed = GENERATE(range(0U, 120U));
  const scratch_folder folder;
  const job run = copying(varied_job(seed, folder.path()));
  CAPTURE(seed, name_of(run));
  const ss::memory_plan plan = ss::plan_memory(run.how.layout, shape_of(run));
  const auto flaws = on_ranks(run.ranks, [&](ss::communicator_ref ranks) {
    counting_resource counted;
    setup how = run.how;
    how.options.memory = &counted;
    const auto made = make_optimizer(how, ranks);
    const std::size_t requests = counted.requests();
    made->write(ss::tensor_id{0}, 0, std::array{1.0F});
    made->bare_backward();
    made->step({});
    return std::to_string(counted.peak()) + (made->memory() == plan ? "" : " in other places") +
           (counted.requests() == requests ? "" : " and later");
  });
  CHECK(flaws == std::vector(flaws.size(), std::to_string(plan.in_memory().total())));
}

TEST_CASE("the plan reproduces the ZeRO paper's table") {
  struct row {
    std::size_t units, unit_size;
    int ranks;
    std::array<double, 4> gigabytes;
  };
  // 7.5 billion, 128 billion and a trillion parameters; the paper rounds to three digits.
  for (const row& paper : {row{30, 250'000'000, 64, {120, 31.4, 16.6, 1.88}},
                           row{30, 250'000'000, 4, {120, 52.5, 41.3, 30}},
                           row{100, 1'280'000'000, 256, {2048, 518, 263, 8}},
                           row{125, 8'000'000'000, 1024, {16000, 4011, 2013, 15.6}}}) {
    const ss::layout model = equal_blocks(paper.units, paper.unit_size);
    for (const int stage : all_stages) {
      const auto plan =
          ss::plan_memory(model, {.stage = ss::zero_stage{stage}, .ranks = paper.ranks});
      CHECK_THAT(static_cast<double>(plan.model_state_bytes()) / 1e9,
                 WithinRel(paper.gigabytes.at(static_cast<std::size_t>(stage)), 0.003));
    }
  }
}

TEST_CASE("one large embedding does not set the size of every buffer") {
  // SmolLM2-135M.
  constexpr std::size_t embedding = std::size_t{49'152} * 576;
  constexpr std::size_t layer = 3'540'992;  // With its padding on 8 ranks.
  ss::layout model = equal_blocks(30, layer);
  model.add_unit("embedding", {{.name = "embedding", .shape = {embedding}}});
  const auto plan = [&](int stage, int ranks) {
    return ss::plan_memory(model, {.stage = ss::zero_stage{stage}, .ranks = ranks}).host;
  };
  CHECK(plan(1, 2).total() > plan(2, 2).total());
  CHECK(plan(2, 2).total() > plan(3, 2).total());
  // For weights and for gradients: the embedding and three layers. Then the receive buffer.
  CHECK(plan(3, 8).buffers == (2 * sizeof(ss::bf16) * (embedding + 3 * layer)) + (4U << 20U));
  CHECK(
      ss::plan_memory(model, {.stage = ss::zero<3>{}, .ranks = 8, .on_gpu = true}).device.buffers <
      200'000'000);
}

TEST_CASE("a job fits to the byte, reserves and sharing ranks included") {
  const ss::layout model = equal_blocks(8, 1 << 20);
  ss::job_shape job{.stage = ss::zero_stage{3}, .ranks = 4};
  job.options.budget.host_reserve = 1000;
  const std::size_t needed = 2 * (ss::plan_memory(model, job).host.total() + 1000);
  const auto within = [&](std::size_t bytes) {
    return problem_of(model, job,
                      {{{ss::resource::memory, "roomy", 8 * needed, 2},
                        {ss::resource::memory, "the box", bytes, 2}}});
  };
  CHECK(within(needed) == "it fits");
  CHECK_THAT(within(needed - 1),
             contains("(" + std::to_string(needed) + " bytes) of memory for 2 ranks") &&
                 contains("(" + std::to_string(needed - 1) + " bytes)") &&
                 contains("under the box") && contains("overlap off"));
  job.options.budget.host_reserve = SIZE_MAX;
  CHECK_THAT(within(SIZE_MAX - 1), contains("No other stage or offload would fit"));
}

TEST_CASE("the advice is the cheapest change that fits") {
  const ss::layout model = equal_blocks(32, 1 << 27);  // 64 GiB of model state
  const auto advice = [&](std::size_t gpu, std::size_t host) {
    return problem_of(model, {.ranks = 4, .on_gpu = true},
                      {{{ss::resource::gpu_memory, "the GPU", gpu * gib, 1},
                        {ss::resource::memory, "the host", host * gib, 4}}});
  };
  CHECK(advice(65, 1) == "it fits");
  CHECK_THAT(advice(29, 1),
             contains("of GPU memory") && Catch::Matchers::EndsWith("fit at ZeRO stage 1"));
  CHECK_THAT(advice(24, 1), contains("fit at ZeRO stage 2, or at ZeRO stage 1 on 8 ranks"));
  CHECK_THAT(advice(18, 1), contains("fit at ZeRO stage 3, "));
  CHECK_THAT(advice(12, 64), contains("stage 2 with the states offloaded to the host"));
  CHECK_THAT(advice(4, 64), contains("stage 3 with the states and weights offloaded to the host"));
  CHECK_THAT(advice(12, 8),
             contains("stage 2 with the states offloaded to disk (12.0 GiB of files"));
  CHECK_THAT(advice(2, 8), contains("stage 3 with everything offloaded to disk"));
}

TEST_CASE("replicas are planned as one is, and the advice is to have fewer before offloading") {
  const ss::layout model = equal_blocks(32, 1 << 27);  // 64 GiB of model state
  const ss::job_shape job{
      .stage = ss::zero_stage{3}, .ranks = 32, .on_gpu = true, .options = {.replicas = 8}};
  CHECK(ss::plan_memory(model, job).model_state_bytes() == 16 * gib);
  CHECK_THAT(problem_of(model, job, {{{ss::resource::gpu_memory, "the GPU", 8 * gib, 1}}}),
             contains("fit at ZeRO stage 3 in 2 replicas, or at ZeRO stage 3 on 128 ranks"));
}

TEST_CASE("a folder of 64 MB in memory is named, and counts as memory") {
  const ss::layout model = equal_blocks(8, 1 << 20);
  ss::job_shape job{.stage = ss::zero_stage{3}};
  job.options.offload = ss::offload_options::to(ss::tier::disk, job.stage, "/dev/shm/job");
  const ss::memory_limit space{ss::resource::disk, "the free space in '/dev/shm/job'", 64'000'000};
  CHECK_THAT(problem_of(model, job, {{space}, true}),
             contains("128.0 MiB") && contains("/dev/shm/job") && contains("64000000 bytes"));

  const ss::memory_limit memory{ss::resource::memory, "the host", 100 << 20};
  CHECK(problem_of(model, job, {{memory}, false}) == "it fits");
  CHECK_THAT(problem_of(model, job, {{memory}, true}),
             contains("'/dev/shm/job', which is in memory"));
}

}  // namespace test
