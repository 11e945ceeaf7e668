// Groups over NCCL. Stand-in only.

#include "cuda/groups.hpp"
#include "cuda/nccl_ranks.hpp"
#include "support/catch.hpp"

namespace test::groups {

TEST_CASE("groups have the same bits over NCCL, in replicas") {
  const group_job base{.precision = ss::precision_id::mixed_bf16, .iterations = 2};
  group_job run = at(base, 3, 4);
  run.options.replicas = 2;
  check_on_gpu(run, on_one_gpu(base), nccl_launcher());
}

TEST_CASE("so do the caller's buffers") {
  const group_job base{.precision = ss::precision_id::mixed_bf16, .iterations = 2};
  check_on_gpu(lent(at(base, 1, 2), lending::flat), on_one_gpu(base), nccl_launcher());
}

TEST_CASE("a matrix product that fails on one rank stops all, and the step is not made twice") {
  const group_job run = at({.precision = ss::precision_id::mixed_bf16}, 1, 2);
  const std::vector<std::string> told = on_ranks(2, [&](ss::communicator_ref ranks) {
    std::string errors;
    run_rank_on_gpu(run, ranks, [&](rank_loop& loop) {
      stand_in::fail_next_call_of(ranks.rank() == 1 ? "cublasSgemm" : "");
      errors = error_of([&] { loop.run_to(1); });
      errors += ", then " + error_of([&] { engine_of(loop).step({}); });
      return results{};
    });
    return errors;
  });
  for (const std::string& errors : told) {
    CHECK_THAT(errors, contains("cublasSgemm gave") && contains("rank 1") &&
                           contains("half made, so the optimizer cannot go on"));
  }
}

}  // namespace test::groups
