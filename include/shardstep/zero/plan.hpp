#pragma once

// How much memory a job will take, worked out without running it.

#include <shardstep/zero/layout.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/reports.hpp>

namespace shardstep {

/// What each rank of an optimizer with these arguments will hold: its `memory()`, given that
/// `job.one_host` is right. This is pure arithmetic, in time proportional to the number of tensors.
[[nodiscard]] memory_plan plan_memory(const layout& model, const job_shape& job);

}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_ZERO)
#include <shardstep/zero/detail/geometry/plan.ipp>
#endif
