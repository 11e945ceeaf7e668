#pragma once

// The plan is the sum of the table from which the engine allocates.

#include <shardstep/zero/detail/geometry/array_table.hpp>
#include <shardstep/zero/plan.hpp>

namespace shardstep {

SHARDSTEP_DETAIL_BODY memory_plan plan_memory(const layout& model, const job_shape& job) {
  detail::check_offload(job.options.offload, job.stage);
  detail::check_lending(job.options, job.stage);
  const partition split(model, job.stage, 0, detail::checked_shards(job.options, job.ranks),
                        detail::buckets_for(job.options, job.on_gpu));
  return detail::array_table(split, job, detail::stores::all).plan();
}

}  // namespace shardstep
