// A GPU rank writes the CPU's checkpoints, byte for byte, and goes on from them.

#include <string>

#include "cuda/zero_bits.hpp"
#include "io/calls.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace test::gpu {
namespace {

void check_checkpoints(const job& run, bool in_background = false) {
  CAPTURE(name_of(run), run.how.options.offload.states, run.how.options.offload.weights);
  const scratch_folder from_cpu;
  const scratch_folder from_gpu;
  const outcome expected = train(run, [&](test::trainer& self) {
    self.iterate();
    save(*self.held, from_cpu.path());
    return self.finish();
  });
  const auto detour = [&](trainer& self) {
    self.iterate();
    in_background ? save_in_background(*self.operator->(), from_gpu.path())
                  : static_cast<void>(save(*self.operator->(), from_gpu.path(), 1));
    self.forward();
    self.backward();
    self->step({});
    self.forward();
    self.backward();
    load(*self.operator->(), latest_in(from_cpu.path()));
    return self.finish();
  };
  on_gpu_every_way([&] {
    CHECK(difference_in_training(run, expected, detour) == none);
    // It has the checksums of all the other files.
    CHECK(manifest_apart_from_its_run(latest_in(from_gpu.path())) ==
          manifest_apart_from_its_run(latest_in(from_cpu.path())));
  });
}

TEST_CASE("checkpoints pass between the GPU and the CPU, with any offload") {
  check_checkpoints(job_at(0, 2));
  check_checkpoints(job_at(3, 2));
  check_checkpoints(job_at(3, 1, offload::weights));
  check_checkpoints(job_at(2, 2, offload::states, ss::precision_id::fp32));
  check_checkpoints(job_at(3, 2, offload::none, ss::precision_id::compact));
  check_checkpoints(job_at(1, 2, offload::states, ss::precision_id::compact));
}

TEST_CASE("a GPU's save in the background has the same bytes, with a snapshot or without") {
  for (const offload where : {offload::none, offload::states}) {
    job run = job_at(3, 2, where, ss::precision_id::split);
    check_checkpoints(run, true);
    run.how.options.snapshot_buffer = true;
    check_checkpoints(run, true);
  }
}

}  // namespace
}  // namespace test::gpu
