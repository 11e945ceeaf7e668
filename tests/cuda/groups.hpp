#pragma once

#include "cuda/trainer.hpp"
#include "groups/group_job.hpp"

namespace test::groups {

/// One rank of a job on the current GPU. It has the `mixed_rules` in mixed_bf16 or compact, or LAMB
/// alone in mixed_bf16.
results run_rank_on_gpu(const group_job& run, ss::communicator_ref ranks,
                        const script& steps = &rank_loop::finish);

results on_one_gpu(const group_job& run);

/// Checks every rank's results, under each of the stand-in's ways of being awkward.
void check_on_gpu(const group_job& run, const results& expected,
                  const gpu::launcher& launch = gpu::on_threads);

}  // namespace test::groups
