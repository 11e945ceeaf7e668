// A GPU rank's plan, its budget, and pinning. Stand-in only.

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <string>
#include <vector>

#include "cuda/on_stand_in.hpp"
#include "cuda/trainer.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"
#include "support/standard_error.hpp"

namespace test::gpu {
namespace {

ss::memory_plan plan_of(const job& run) {
  ss::job_shape shape = shape_of(run);
  shape.on_gpu = true;
  return ss::plan_memory(run.how.layout, shape);
}

job with_parameters(job run, std::size_t count) {
  run.how.layout = {};
  run.how.layout.add_unit("w", {{.name = "w", .shape = {count}}});
  return run;
}

TEST_CASE("a GPU rank pins what the plan says, in every tier and precision") {
  const scratch_folder folder;
  const ss::tier where = GENERATE(ss::tier::device, ss::tier::host, ss::tier::disk);
  job run = job_at(
      GENERATE(1, 3), 1, offload::none,
      GENERATE(ss::precision_id::fp32, ss::precision_id::mixed_fp16, ss::precision_id::compact));
  run.how.options.max_micro_batches = GENERATE(1, 2);
  run.how.options.offload =
      ss::offload_options::to(where, ss::zero_stage{run.how.stage}, folder.path());
  CAPTURE(name_of(run), where);
  on_gpu([&] {
    const stream queue;
    ss::single_rank alone;
    const std::size_t before = stand_in::count().pinned_bytes;
    const auto held = make_optimizer(run.how, alone, queue);
    CHECK(held->memory() == plan_of(run));
    CHECK(stand_in::count().pinned_bytes - before == plan_of(run).pinned.total());
  });
}

TEST_CASE("65 MiB of states pin 65 MiB, and not the next power of two") {
  constexpr std::size_t bytes = std::size_t{65} << 20U;
  const job run = with_parameters(job_at(2, 1, offload::states), bytes / 12);
  on_stand_in({.timing = stand_in::pace::eager}, [&] {
    const stream queue;
    ss::single_rank alone;
    const std::size_t before = stand_in::count().pinned_bytes;
    job coarse = run;
    coarse.how.options.offload.chunk_size = 1 << 16;
    coarse.how.options.offload.download_early = false;
    const auto held = make_optimizer(coarse.how, alone, queue);
    CHECK_THAT(static_cast<double>(stand_in::count().pinned_bytes - before),
               WithinRel(1.0 * bytes, 0.02));
  });
}

TEST_CASE("a job that has no room for all gradients on the host runs without, and says so") {
  job run = job_at(2, 2, offload::states);
  job lean = run;
  lean.how.options.offload.download_early = false;
  run.how.options.budget.host = 2 * plan_of(lean).pinned.total();
  on_gpu([&] {
    std::vector<std::string> fits;
    const std::string notice = standard_error_of([&] {
      fits = on_ranks(2, [&](ss::communicator_ref ranks) {
        const stream queue;
        return make_optimizer(run.how, ranks, queue)->memory() == plan_of(lean) ? "yes" : "no";
      });
    });
    CHECK(fits == std::vector<std::string>(2, "yes"));
    CHECK_THAT(notice, contains("the memory budget") && contains("download_early"));
    CHECK(std::ranges::count(notice, '\n') == 1);
  });
}

TEST_CASE("when pinning fails, pageable memory gives the same bits after one warning") {
  const job run = job_at(3, 2, offload::weights);
  const outcome expected = train(run);
  on_stand_in({.pinned_limit = stand_in::count().pinned_bytes + 10'000}, [&] {
    std::string found;
    const std::string warnings =
        standard_error_of([&] { found = difference_in_training(run, expected); });
    CHECK(found == none);
    CHECK_THAT(warnings, contains("warning: cannot pin") && contains("pageable"));
    CHECK(std::count(warnings.begin(), warnings.end(), '\n') == 1);
  });
}

TEST_CASE("ranks that share a GPU are refused together, before either allocates") {
  // The stand-in's GPU has 16 GiB, and each rank would take 10 GB.
  const job run = with_parameters(job_at(1, 2), 1'000'000'000);
  on_gpu([&] {
    const auto errors = on_ranks(2, [&](ss::communicator_ref ranks) {
      const stream queue;
      return error_of([&] { make_optimizer(run.how, ranks, queue); });
    });
    CHECK_THAT(errors[0],
               contains("of GPU memory for 2 ranks") && contains("free memory of GPU 0"));
    CHECK(errors[1] == errors[0]);
    CHECK(stand_in::count().allocations == 0);
  });
}

TEST_CASE("a GPU budget leaves room for its reserve") {
  job run = job_at(3, 1);
  run.how.options.budget.gpu = plan_of(run).device.total();
  const auto construct = [&] {
    const stream queue;
    ss::single_rank alone;
    make_optimizer(run.how, alone, queue);
  };
  on_gpu([&] {
    CHECK(error_of(construct) == no_error);
    run.how.options.budget.gpu_reserve = 1;
    CHECK_THAT(error_of(construct), contains("under the GPU budget"));
  });
}

}  // namespace
}  // namespace test::gpu
