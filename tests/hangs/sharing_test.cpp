// Ranks on one host share memory where they can, and otherwise copy and say why.

#include <array>
#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "hangs/ranks.hpp"
#include "memory/counting_resource.hpp"
#include "support/catch.hpp"
#include "zero/trainer.hpp"

namespace test {
namespace {

/// What all of three ranks return, or what differs.
std::string from_every_rank(const std::function<std::string(ss::communicator_ref)>& work) {
  const auto results = launch_ranks(3, std::chrono::seconds{60},
                                    [&](auto ranks, const auto&) { return work(ranks); });
  return results == std::vector(3, results[0]) ? results[0] : results[1] + " beside " + results[2];
}

}  // namespace

TEST_CASE("ranks on one host exchange in place, send no weights, and hold what was planned") {
  job run = job_at(GENERATE(1, 2, 3), 3, ss::precision_id::mixed_bf16);
  run.how.options.share_memory = GENERATE(true, false);
  CAPTURE(name_of(run));
  const ss::memory_plan plan = ss::plan_memory(run.how.layout, shape_of(run));
  CHECK((plan.shared > 0) == run.how.options.share_memory);
  CHECK(from_every_rank([&](ss::communicator_ref ranks) {
          trainer self(run, ranks);
          self.iterate();
          return self->exchange() + (self->traffic().weight_bytes > 0 ? ", sent" : "") +
                 (self->memory() == plan ? "" : ", unplanned");
        }) == (plan.shared > 0 ? "in place" : "copying, because share_memory is off, sent"));
}

TEST_CASE("all ranks copy if one of them lends its memory") {
  const job run = job_at(2, 3);
  const outcome expected = train(run);
  CHECK(from_every_rank([&](ss::communicator_ref ranks) {
          counting_resource lent;
          job mine = run;
          mine.how.options.memory = ranks.rank() == 2 ? &lent : nullptr;
          trainer self(mine, ranks);
          return self->exchange() + "; " + difference(self.finish(), expected);
        }) == "copying, because options.memory is set; none");
}

TEST_CASE("the budget counts shared weights once") {
  job run = job_at(2, 3);
  run.how.layout.add_unit("ice", {{.name = "ice", .shape = {300'000}, .frozen = true}});
  const std::size_t total = 3 * ss::plan_memory(run.how.layout, shape_of(run)).host.total();
  REQUIRE(total < sizeof(float) * 2 * 300'000);
  const auto within = [](job limited, std::size_t bytes) {
    limited.how.options.budget.host = bytes;
    return from_every_rank(
        [&](auto ranks) { return error_of([&] { make_optimizer(limited.how, ranks); }); });
  };
  CHECK(within(run, total) == no_error);
  CHECK_THAT(within(run, total - 1), contains("resource_error"));
  CHECK_THAT(within(copying(run), total), contains("resource_error"));
}

TEST_CASE("shared weights outlast a rank that has finished") {
  const job run = job_at(3, 3);
  const std::vector<float> expected = train(run).working.at(0);
  CHECK(from_every_rank([&](ss::communicator_ref ranks) {
          trainer self(run, ranks);
          self.finish();
          const handle weights = self->gather(ss::unit_id{0});
          if (ranks.rank() != 2) {
            self.held.reset();
          }
          (void)ss::gather_values(ranks, 0);
          return ranks.rank() != 2 || weights->values(ss::tensor_id{0}) == expected ? "kept"
                                                                                    : "lost";
        }) == "kept");
}

}  // namespace test
