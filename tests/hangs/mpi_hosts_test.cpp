// Four MPI processes that pretend to be on two hosts. network.sh has hosts with links of their own.

#include <chrono>
#include <cstddef>
#include <string>
#include <vector>

#include "hangs/on_mpi.hpp"
#include "support/catch.hpp"
#include "zero/trainer.hpp"
#include "zero/unsharded.hpp"

namespace test {
namespace {

job on_two_hosts(int stage, int replicas) {
  job run = job_at(stage, 4, stage == 3 ? ss::precision_id::mixed_bf16 : ss::precision_id::fp32);
  run.hosts = {0, 0, 1, 1};
  run.how.layout.add_unit("large", {{.name = "large", .shape = {50'001}}});
  run.how.options.replicas = replicas;
  run.how.options.reduce_buffer_bytes = 100'000;
  run.how.options.max_micro_batches = stage == 2 ? 2 : 1;
  run.micro_batches = {run.how.options.max_micro_batches, 1, 1};
  return run;
}

}  // namespace

TEST_CASE("groups and replicas on MPI give the bits of thread ranks", "[.][hosts]") {
  const job run = on_two_hosts(GENERATE(0, 1, 2, 3), GENERATE(1, 2));
  const ss::mpi_options options{.largest_message = run.how.stage % 2 == 0 ? 1U << 30U : 9000U};
  CAPTURE(name_of(run));
  const outcome expected = train(run);
  CHECK(launch_mpi(4, options, [&](ss::communicator_ref ranks, const auto&) {
          return difference(trainer(run, ranks).finish(), expected);
        }) == std::vector(4, std::string{none}));
}

TEST_CASE("MPI's own reduction follows the reference, and says what it gives up", "[.][hosts]") {
  job run = on_two_hosts(GENERATE(0, 2, 3), GENERATE(1, 2));
  run.how.precision = run.how.options.replicas == 1 ? run.how.precision : ss::precision_id::fp32;
  run.how.options.reduction = ss::reduction_method::native;
  CAPTURE(name_of(run));
  const unsharded reference(run);
  for (const std::string& result : launch_mpi(4, {}, [&](ss::communicator_ref ranks, const auto&) {
         trainer self(run, ranks);
         return self->exchange() + ": " + reference.difference_of(self.finish());
       })) {
    CHECK_THAT(result, contains("native sums, whose bits may differ between runs: none"));
  }
}

TEST_CASE("a rank that strays or stalls in another team is named on every rank", "[.][hosts]") {
  job run = on_two_hosts(3, GENERATE(1, 2));
  run.how.options.reduction = GENERATE(ss::reduction_method::ordered, ss::reduction_method::native);
  run.micro_batches.assign(4, 1);
  const bool stalls = GENERATE(false, true);
  const auto work = [&](ss::communicator_ref ranks, const auto& stall) {
    trainer self(run, ranks);
    const std::string error = error_of([&] {
      for (int iteration = 0; iteration < 4; ++iteration) {
        if (iteration == 3 && ranks.rank() == 3) {
          stalls ? stall() : (void)self->gather(self.unit("block"));
        }
        self.iterate();
      }
    });
    return error + " after " + std::to_string(self->step_count());
  };
  for (const std::string& error :
       launch_mpi(4, {.timeout = std::chrono::seconds{stalls ? 2 : 60}}, work)) {
    CHECK_THAT(error, contains(stalls ? ": rank 3 did not join" : "rank 3 is gathering block") &&
                          contains("after 3"));
  }
}

}  // namespace test
