#pragma once

// Whether a job fits a machine, and what would. Nothing here allocates the job's memory.

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include <shardstep/system/memory_limits.hpp>
#include <shardstep/zero/plan.hpp>

namespace shardstep {

/// Where a rank runs.
struct machine {
  std::vector<memory_limit> limits{};
  /// The offload folder is on tmpfs or ramfs, so its files count as memory.
  bool folder_in_memory = false;
};

/// Returns nothing if the job fits. Otherwise it says what the job needs, what is available under
/// which limit, and the nearest settings that would fit. What `download_early` takes does not
/// count, since a job runs without that where it must.
[[nodiscard]] std::optional<std::string> why_it_does_not_fit(const layout& model,
                                                             const job_shape& asked,
                                                             const machine& where);

namespace detail {

/// The bytes that `limit` must have for all the ranks that share it, reserves included.
[[nodiscard]] std::size_t bytes_needed(const memory_limit& limit, const memory_plan& plan,
                                       const job_shape& job, const machine& where);

/// A notice if the job asks for `download_early` and has no room for that; otherwise empty.
[[nodiscard]] std::string why_not_download_early(const layout& model, const job_shape& job,
                                                 const machine& where);

}  // namespace detail
}  // namespace shardstep

#if !defined(SHARDSTEP_DETAIL_COMPILED_ZERO)
#include <shardstep/zero/detail/geometry/fit.ipp>
#endif
