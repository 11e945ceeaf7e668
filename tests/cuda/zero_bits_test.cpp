// ZeRO on the GPU, offloaded or not, has the bits of ZeRO on the CPU.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/zero_bits.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace test::gpu {
namespace {

TEST_CASE("thread ranks on one GPU have the CPU's bits at every stage and offload") {
  for (const int ranks : {1, 2, 3}) {
    check_stages(ranks, on_threads);
  }
}

TEST_CASE("fp32 weights, which have no master on the GPU, have the CPU's bits") {
  for (const offload what : {offload::none, offload::states, offload::weights}) {
    check_bits(eventful(job_at(3, 2, what, ss::precision_id::fp32)));
  }
  check_bits(accumulating(eventful(job_at(1, 2, offload::states, ss::precision_id::fp32))));
}

TEST_CASE("split weights, random rounding and moment blocks have the CPU's bits") {
  const scratch_folder folder;
  for (const ss::precision_id precision : lean_precisions) {
    job on_device = eventful(job_at(2, 2, offload::none, precision));
    on_device.how.layout.add_unit("tiles", {{.name = "tiles", .shape = {17'001}}});
    on_device.how.options.rounding_seed = 5;
    check_bits(on_device);
    check_bits(accumulating(eventful(job_at(1, 2, offload::states, precision))));
    check_bits(eventful(job_at(3, 1, offload::weights, precision)));

    job in_files = eventful(job_at(2, 1, offload::none, precision));
    in_files.how.options.offload =
        ss::offload_options::to(ss::tier::disk, ss::zero<2>{}, folder.path());
    check_bits(in_files);
  }
}

TEST_CASE("so do moment blocks in which one variance overflows, or all vanish") {
  job run = job_at(2, 1, offload::none, ss::precision_id::compact);
  run.how.options.max_grad_norm = 0;
  run.gradient = [plain = run](const site& at) {
    const bool overflows = at.iteration == 1 && at.index % 97 == 3;
    return overflows ? 1e30F : plain.gradient_at(at) * (at.index / 64 % 3 == 0 ? 1e-22F : 1.0F);
  };
  const outcome expected = train(run);
  on_gpu([&] { CHECK(difference_in_training(run, expected) == none); });
}

TEST_CASE("the offload's chunk size changes no bit, nor when gradients go down") {
  for (const std::size_t chunk_size : {std::size_t{1}, std::size_t{1000}, SIZE_MAX}) {
    job run = eventful(job_at(2, 1, offload::states));
    run.how.options.offload.chunk_size = chunk_size;
    check_bits(run);
    run.how.options.offload.download_early = false;
    check_bits(run);
  }
}

TEST_CASE("resident units, waves and deep prefetching have the CPU's bits") {
  for (const int stage : {1, 2, 3}) {
    job run = eventful(job_at(stage, 2, stage == 2 ? offload::states : offload::none));
    run.how.options.buckets = {.largest_resident_unit = 512, .update_wave = 1};
    run.how.options.prefetch_bytes = SIZE_MAX;
    check_bits(stage == 2 ? accumulating(run) : run);
  }
}

TEST_CASE("a GPU rank that offloads to files has the CPU's bits") {
  const scratch_folder folder;
  for (int choice = 0; choice < 5; ++choice) {
    const auto precision = choice % 3 == 0 ? ss::precision_id::fp32 : ss::precision_id::mixed_fp16;
    job run =
        eventful(job_at(std::min(1 + choice, 3), choice == 4 ? 1 : 2, offload::none, precision));
    if (choice == 0 || choice == 4) {  // More chunks and windows than the rings hold.
      run.how.options.buckets.update_wave = 1;
      run.how.layout.add_unit("large",
                              {{.name = "large", .shape = {choice == 0 ? 330'000U : 150'000U}}});
    }
    ss::offload_options& files = run.how.options.offload;
    files = ss::offload_options::to(ss::tier::disk, ss::zero_stage{run.how.stage}, folder.path());
    if (choice == 2) {
      files.weights = ss::tier::host;
      files.gradients = ss::tier::device;
    }
    check_bits(choice == 3 ? accumulating(run) : run);
  }
}

TEST_CASE("a rank that owns nothing keeps pace") {
  job run = eventful(job_at(3, 3, offload::weights));
  run.how.layout = {};
  run.how.layout.add_unit("tiny", {{.name = "three", .shape = {3}}});
  run.how.layout.add_unit("frozen", {{.name = "base", .shape = {5}, .frozen = true}});
  const outcome expected = train(run);
  on_gpu_every_way([&] { CHECK(difference_in_training(run, expected) == none); });
}

TEST_CASE("discarded gradients and rewritten weights are ordered with the work around them") {
  for (const int stage : {1, 3}) {
    const job run = job_at(stage, 2);
    const outcome expected = train(run);
    on_gpu_every_way([&] { CHECK(difference_in_training(run, expected, interrupted) == none); });
  }
}

}  // namespace
}  // namespace test::gpu
