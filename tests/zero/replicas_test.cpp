// Hybrid sharding: several copies of the model, each sharded over its own ranks.

#include <cstddef>
#include <span>
#include <string>

#include <vector>

#include "comm/mailbox.hpp"
#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/scratch_folder.hpp"
#include "zero/trainer.hpp"
#include "zero/unsharded.hpp"

namespace test {
namespace {

job in_replicas(int stage, int ranks, int replicas) {
  job run = job_at(stage, ranks);
  run.how.options.replicas = replicas;
  run.how.options.max_grad_norm = 2;
  return run;
}

}  // namespace

TEST_CASE("replicas follow the reference, with the same bits at every stage and in files") {
  const auto [ranks, replicas] = GENERATE(table<int, int>({{4, 2}, {6, 3}, {3, 3}, {8, 2}}));
  const int micro_batches = GENERATE(1, 2);
  job run = in_replicas(0, ranks, replicas);
  run.how.options.max_micro_batches = micro_batches;
  run.how.options.group_size = ranks == 8 ? 2 : 0;
  run.how.options.reduce_buffer_bytes = ranks == 4 ? ss::automatic_size : 1;
  run.how.layout.add_unit("long", {{.name = "long", .shape = {9000}}});
  run.micro_batches = {micro_batches, 1, micro_batches};
  run.omits = [](int iteration, int /*batch*/, ss::unit_id unit) {
    return iteration == 1 && unit == ss::unit_id{2};
  };
  const unsharded reference(run);
  const outcome first = train(run);
  outcome last;
  for (const int stage : all_stages) {
    run.how.stage = stage;
    CAPTURE(name_of(run));
    last = train(run);
    CHECK(reference.difference_of(last) == none);
    CHECK((micro_batches > 1 || difference(last, first) == none));
  }
  const scratch_folder folder;
  run.how.options.offload = ss::offload_options::to(ss::tier::disk, ss::zero<3>{}, folder.path());
  CHECK(difference(train(run), last) == none);
}

TEST_CASE("two replicas of two ranks add as two groups do, in resident units too") {
  job run = in_replicas(3, 4, 2);
  run.how.options.buckets.largest_resident_unit = 1536;
  job grouped = run;
  grouped.how.options.replicas = 1;
  grouped.how.options.group_size = 2;
  CHECK(difference(train(run), train(grouped)) == none);
}

TEST_CASE("replicas work on a communicator of the caller's own") {
  job run = in_replicas(3, 4, 2);
  run.how.precision = ss::precision_id::mixed_bf16;
  run.how.layout.add_unit("long", {{.name = "long", .shape = {40'000}}});
  run.how.options.overlap = false;
  std::vector<outcome> found(4);
  mailbox::run(4, [&](mailbox& self) {
    found[static_cast<std::size_t>(self.rank())] = trainer(run, self).finish();
  });
  CHECK(difference(found[3], train(run)) == none);
}

TEST_CASE("replicas hold what one would, and meet once a step however many micro-batches it has") {
  job run = in_replicas(2, 4, 2);
  run.how.layout = {};
  run.how.layout.add_unit("w", {{.name = "w", .shape = {4096}}});
  run.how.options.max_micro_batches = 3;
  run.micro_batches = {3};
  const ss::memory_plan plan = ss::plan_memory(run.how.layout, shape_of(run));
  CHECK(plan.model_state_bytes() == std::size_t{4096} * (4 + (12 / 2)));
  CHECK(on_ranks(4, [&](ss::communicator_ref ranks) {
          trainer self(run, ranks);
          self.iterate();
          return std::to_string(self->memory() == plan ? self->traffic().gradient_bytes : 0);
        })[3] == std::to_string(sizeof(float) * ((3 * 2048) + 2048)));
}

TEST_CASE("a NaN in one replica skips the step in all") {
  job run = in_replicas(GENERATE(1, 3), 4, 2);
  run.gradient = [](const site& at) {
    return at.rank == 3 && at.iteration == 1 && at.index == 29 ? quiet_nan : 0.5F;
  };
  const outcome result = train(run);
  CHECK(result.step_count == 2);
  CHECK(result.reports[1].non_finite_tensor == "wte");
}

TEST_CASE("replicas that do not divide the ranks, or that would start apart, are refused") {
  CHECK_THAT(error_of([] { train(in_replicas(3, 4, 3)); }),
             contains("replicas is 3") && contains("ranks, which is 4"));
  CHECK_THAT(error_of([] { train(in_replicas(3, 4, 0)); }), contains("replicas is 0"));
  for (const std::string& error : on_ranks(4, [](ss::communicator_ref ranks) {
         const auto made = make_optimizer(in_replicas(3, 4, 2).how, ranks);
         return error_of([&] {
           made->initialize(
               [&](auto, auto, std::span<float> values) { values[0] = ranks.rank() == 3 ? 1 : 0; });
         });
       })) {
    CHECK_THAT(error, contains("usage_error") && contains("rank 3 other weights than rank 1"));
  }
}

}  // namespace test
