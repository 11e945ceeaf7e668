#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <unistd.h>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/detail/same_setup.hpp>
#include <shardstep/system/memory_limits.hpp>
#include <shardstep/zero/fit.hpp>
#include <shardstep/zero/team.hpp>

namespace shardstep::detail {

/// The same in every container on a host, and different on any other.
inline std::string this_host() {
  std::string id = read_text("/proc/sys/kernel/random/boot_id");
  if (std::array<char, 256> name{}; id.empty() && gethostname(name.data(), name.size() - 1) == 0) {
    id = name.data();
  }
  return id;
}

/// Collective. Sets how many ranks share each limit.
inline void count_sharers(communicator_ref ranks, const std::string& host,
                          std::vector<memory_limit>& limits) {
  const std::vector<std::size_t> counts = gather_values(ranks, limits.size());
  std::vector<std::uint64_t> mine(*std::max_element(counts.begin(), counts.end()));
  for (std::size_t i = 0; i < limits.size(); ++i) {
    const std::string scope = concat(host, limits[i].scope);
    mine[i] = checksum(as_bytes(std::span{scope}));
  }
  std::vector<std::uint64_t> all(mine.size() * counts.size());
  ranks.all_gather(as_bytes(std::span{mine}), as_writable_bytes(std::span{all}));
  for (std::size_t i = 0; i < limits.size(); ++i) {
    const auto in = [&](const auto& scopes) {
      return static_cast<std::size_t>(std::count(scopes.begin(), scopes.end(), mine[i]));
    };
    // A cgroup that is mounted twice is listed twice.
    limits[i].ranks = in(all) / in(mine);
  }
}

/// This rank's limits. `gpu` is its GPU's free memory, if it has one.
inline machine survey(const job_shape& job, const std::optional<memory_limit>& gpu) {
  const memory_budget& budget = job.options.budget;
  machine here;
  if (job.options.offload.states == tier::disk) {
    folder_limits folder = current_folder_limits(job.options.offload.folder);
    here = {budget.check_machine ? std::move(folder.limits) : here.limits, folder.in_memory};
  }
  if (budget.check_machine) {
    const std::vector<memory_limit> memory = current_memory_limits();
    here.limits.insert(here.limits.end(), memory.begin(), memory.end());
    // The caller's own pool may hold all of the GPU's memory already.
    if (gpu && job.options.memory == nullptr) {
      here.limits.push_back(*gpu);
    }
  }
  if (budget.host) {
    here.limits.push_back({resource::memory, "the memory budget", *budget.host, 1, "budget"});
  }
  if (budget.gpu && gpu) {
    here.limits.push_back(
        {resource::gpu_memory, "the GPU budget", *budget.gpu, 1, "budget of " + gpu->scope});
  }
  return here;
}

/// Collective. Throws the same `resource_error` on every rank unless the job fits on each. No rank
/// returns, and starts to allocate, before all have looked at their limits.
template <class SurveyGpu>
void require_fit(const team& members, const job_shape& job, SurveyGpu survey_gpu) {
  const memory_plan plan = plan_memory(members.places(), job);
  machine here;
  members.fail_together<resource_error>([&] { here = survey(job, survey_gpu()); });
  count_sharers(members.ranks(), this_host(), here.limits);
  members.fail_together<resource_error>([&] {
    if (const auto problem = why_it_does_not_fit(members.model(), plan, job, here)) {
      fail<resource_error>(*problem);
    }
  });
}

}  // namespace shardstep::detail
