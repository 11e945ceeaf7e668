// When ranks compare their calls, and which calls a rank may make alone.

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "zero/trainer.hpp"
#include "zero/unsharded.hpp"

namespace test {

TEST_CASE("an iteration in the order of the last one compares only its step") {
  job run = copying(job_at(GENERATE(0, 1, 2, 3), 4));
  run.how.options.replicas = GENERATE(1, 2);
  run.how.options.overlap = run.how.options.replicas == 1;
  run.micro_batches.assign(9, 1);
  CAPTURE(name_of(run));
  const tensors expected = train(run).weights;
  const std::string checks = on_ranks(4, [&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    std::string each;
    for (int iteration = 0; iteration < 9; ++iteration) {
      const ss::traffic_counters before = self->traffic();
      if (iteration == 4) {  // All ranks evaluate, which changes the order.
        self->gather(self.unit("block"));
        (void)ss::gather_values(ranks, 0);
      }
      self.iterate();
      each += (self->traffic() - before).checks == 1 ? '1' : '+';
    }
    return each + " " + difference(self.snapshot().weights, expected);
  })[0];
  CHECK_THAT(checks, Catch::Matchers::Matches(run.how.stage < 2 ? "\\+\\+1111111 none"
                                                                : "\\+.11\\+..11 none"));
}

TEST_CASE("at stages 0 and 1 one rank may gather alone") {
  job run = job_at(GENERATE(0, 1), 3);
  run.how.options.share_memory = GENERATE(true, false);
  const outcome found = train(run, [](trainer& self) {
    self.iterate();
    for (int sample = 0; sample < 2000 && self.rank() == 0; ++sample) {
      self->gather(self.unit("head"));
    }
    return self.finish();
  });
  CHECK(difference(found, train(run)) == none);
}

TEST_CASE("at stages 0 and 1 ranks may have their own micro-batches and units") {
  job run = job_at(GENERATE(0, 1), 4);
  ss::zero_options& options = run.how.options;
  options.share_memory = GENERATE(true, false);
  options.replicas = options.share_memory ? 1 : 2;
  options.reduce_at_step = GENERATE(true, false);
  options.max_micro_batches = options.reduce_at_step ? 3 : 4;
  run.micro_batches = {3, 3};
  // Rank 0 has no micro-batch if that is allowed, and each other rank leaves out one unit.
  const auto runs = [&](int rank, int batch, ss::unit_id unit) {
    return batch < (options.reduce_at_step ? rank : std::max(rank, 1)) &&
           ss::index_of(unit) + 1 != static_cast<std::size_t>(rank);
  };
  run.gradient = [&](const site& at) {
    return runs(at.rank, at.micro_batch, run.how.layout.unit_of(at.tensor)) ? noise(at) : 0;
  };
  CAPTURE(name_of(run), options.reduce_at_step);
  const outcome found = train(run, [&](trainer& self) {
    for (int iteration = 0; iteration < 2; ++iteration) {
      for (int batch = 0; batch < 3; ++batch) {
        for (const ss::unit_id unit : run.how.layout.units()) {
          runs(self.rank(), batch, unit) ? self.backward(unit, batch) : void();
        }
      }
      self.step();
    }
    outcome seen = self.snapshot();
    seen.gathered_hash = 0;
    return seen;
  });
  CHECK(unsharded(run).difference_of(found) == none);
}

TEST_CASE("reduce_at_step changes no bit, needs whole gradients, and needs some rank to have any") {
  job run = job_at(1, 3);
  const outcome expected = train(run);
  run.how.options.reduce_at_step = true;
  CHECK(difference(train(run,
                         [](trainer& self) {
                           return error_of([&] {
                                    self->step({});
                                  }).find("no gradients were reduced") != std::string::npos
                                      ? self.finish()
                                      : outcome{};
                         }),
                   expected) == none);
  run.how.stage = 2;
  CHECK_THAT(error_of([&] { train(run); }), contains("usage_error") && contains("stage 0 or 1"));
}

}  // namespace test
