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

}  // namespace test::groups
