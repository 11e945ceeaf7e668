#pragma once

// Whether a job fits a machine, and the search for settings that would.

#include <array>
#include <climits>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <shardstep/system/sizes.hpp>
#include <shardstep/zero/detail/geometry/option_checks.hpp>
#include <shardstep/zero/fit.hpp>

namespace shardstep {
namespace detail {

SHARDSTEP_DETAIL_BODY std::size_t bytes_needed(const memory_limit& limit, const memory_plan& plan,
                                               const job_shape& job, const machine& where) {
  const memory_budget& budget = job.options.budget;
  const std::size_t host = saturating_sum((plan.host + plan.pinned).total(), budget.host_reserve);
  const std::size_t gpu = job.on_gpu ? saturating_sum(plan.device.total(), budget.gpu_reserve) : 0;
  const std::size_t files = plan.disk.total();
  // In the order of `resource`.
  const std::array each{saturating_sum(host, where.folder_in_memory ? files : 0), host, gpu, files};
  const std::size_t own =
      saturating_product(each.at(static_cast<std::size_t>(limit.kind)), limit.ranks);
  // A process also maps what the other processes share.
  const std::size_t others = less_or_zero(static_cast<std::size_t>(job.ranks), limit.ranks);
  return limit.kind == resource::address_space
             ? saturating_sum(own, saturating_product(plan.shared, others))
             : own;
}

/// The limit that the job exceeds by the largest factor, or null.
inline const memory_limit* tightest_exceeded(const memory_plan& plan, const job_shape& job,
                                             const machine& where) {
  const memory_limit* tightest = nullptr;
  double worst = 0;
  for (const memory_limit& limit : where.limits) {
    const std::size_t needed = bytes_needed(limit, plan, job, where);
    const double excess = static_cast<double>(needed) / (static_cast<double>(limit.available) + 1);
    if (needed > limit.available && excess > worst) {
      tightest = &limit;
      worst = excess;
    }
  }
  return tightest;
}

SHARDSTEP_DETAIL_BODY std::string why_not_download_early(const layout& model, const job_shape& job,
                                                         const machine& where) {
  if (!downloads_gradients_early(job)) {
    return "";
  }
  const memory_plan plan = plan_memory(model, job);
  for (const memory_limit& limit : where.limits) {
    const std::size_t needed = bytes_needed(limit, plan, job, where);
    if (limit.kind != resource::gpu_memory && needed > limit.available) {
      return concat(
          "gradients go to the host in the step, since sending them in the backward pass needs ",
          format_bytes(needed), " under ", limit.source);
    }
  }
  return "";
}

/// The offloads that keep at least as much off the device as `job` does, cheapest first.
inline std::vector<offload_options> further_offloads(const job_shape& job, zero_stage stage) {
  const offload_options& now = job.options.offload;
  std::vector<offload_options> all{now};
  const auto add = [&](tier states, tier weights, tier gradients) {
    const bool further =
        states >= now.states && weights >= now.weights && gradients >= now.gradients;
    if (further && (weights == tier::device ? stage.shards_states() : stage.shards_weights())) {
      all.push_back(now);
      all.back().states = states;
      all.back().weights = weights;
      all.back().gradients = gradients;
    }
  };
  if (job.on_gpu) {
    add(tier::host, tier::device, tier::device);
    add(tier::host, tier::host, tier::device);
  }
  add(tier::disk, tier::device, tier::device);
  add(tier::disk, tier::disk, tier::disk);
  return all;
}

/// How `other` differs from `job`, as in "ZeRO stage 3 with the states offloaded to disk".
inline std::string describe_change(const job_shape& job, const job_shape& other) {
  const offload_options& was = job.options.offload;
  const offload_options& is = other.options.offload;
  std::string text = concat("ZeRO stage ", other.stage.number());
  if (other.options.replicas != job.options.replicas) {
    text += concat(" in ", other.options.replicas,
                   other.options.replicas == 1 ? " replica" : " replicas");
  }
  if (other.ranks != job.ranks) {
    text += concat(" on ", other.ranks, " ranks, with no more on each host");
  }
  if (is.states != was.states || is.weights != was.weights || is.gradients != was.gradients) {
    text += concat(" with ", is.gradients == tier::disk ? "everything" : "the states",
                   is.weights == tier::host ? " and weights" : "", " offloaded to ",
                   is.states == tier::disk ? "disk" : "the host");
  }
  if (other.options.overlap != job.options.overlap) {
    text += " and overlap off";
  }
  return text;
}

inline int highest_stage(const job_shape& job) { return job.options.buffers ? 1 : 3; }

/// The job on the same ranks, with each setting that may hold less: higher stages first, then fewer
/// replicas.
inline std::vector<job_shape> leaner_jobs(const job_shape& job) {
  std::vector<job_shape> candidates;
  for (int replicas = job.options.replicas; replicas > 0; --replicas) {
    for (int stage = job.stage.number();
         stage <= highest_stage(job) && job.options.replicas % replicas == 0; ++stage) {
      for (const offload_options& offload : further_offloads(job, zero_stage{stage})) {
        for (const bool overlap : {job.options.overlap, false}) {
          job_shape& other = candidates.emplace_back(job);
          other.options.replicas = replicas;
          other.stage = zero_stage{stage};
          other.options.offload = offload;
          other.options.overlap = overlap;
        }
      }
    }
  }
  return candidates;
}

/// The advice considers up to this many times the ranks.
inline constexpr int most_growth = 1024;

/// The cheapest change that fits on these ranks, then the fewest ranks that fit.
inline std::vector<job_shape> nearest_fits(const layout& model, const job_shape& job,
                                           const machine& where) {
  const auto fits = [&](const job_shape& other) {
    return tightest_exceeded(plan_memory(model, other), other, where) == nullptr;
  };
  const std::vector<job_shape> candidates = leaner_jobs(job);
  // Sharding more costs less speed than offloading more.
  std::vector<job_shape> found;
  for (const tier states : {tier::device, tier::host, tier::disk}) {
    for (const job_shape& other : candidates) {
      if (found.empty() && other.options.offload.states == states && fits(other)) {
        found.push_back(other);
      }
    }
  }
  // If a higher stage alone is enough, more ranks are news only at a stage below that one.
  const bool needs_only_a_stage =
      !found.empty() &&
      describe_change(job, found[0]) == concat("ZeRO stage ", found[0].stage.number());
  const int highest = needs_only_a_stage ? found[0].stage.number() - 1 : highest_stage(job);
  for (job_shape other = job;
       other.ranks / job.ranks < most_growth && other.ranks <= INT_MAX / 2;) {
    other.ranks *= 2;
    other.one_host = false;
    for (int stage = job.stage.number(); stage <= highest; ++stage) {
      other.stage = zero_stage{stage};
      if (fits(other)) {
        found.push_back(other);
        return found;
      }
    }
  }
  return found;
}

/// In the order of `resource`.
inline constexpr std::array resource_names{"memory", "memory", "GPU memory", "file space"};

}  // namespace detail

SHARDSTEP_DETAIL_BODY std::optional<std::string> why_it_does_not_fit(const layout& model,
                                                                     const job_shape& asked,
                                                                     const machine& where) {
  using namespace detail;
  job_shape job = asked;
  job.options.offload.download_early = false;
  const memory_plan plan = plan_memory(model, job);
  const memory_limit* limit = tightest_exceeded(plan, job, where);
  if (limit == nullptr) {
    return std::nullopt;
  }
  const auto exactly = [](std::size_t bytes) {
    return concat(format_bytes(bytes), " (", bytes, " bytes)");
  };
  const bool counts_files =
      limit->kind == resource::memory && where.folder_in_memory && plan.disk.total() > 0;
  const std::string text = concat(
      "the job does not fit: it needs ", exactly(bytes_needed(*limit, plan, job, where)), " of ",
      resource_names.at(static_cast<std::size_t>(limit->kind)), " for ", limit->ranks,
      limit->ranks == 1 ? " rank" : " ranks",
      counts_files
          ? concat(", counting the files in '", job.options.offload.folder, "', which is in memory")
          : "",
      ", but ", exactly(limit->available), " are available under ", limit->source, ". ");
  std::string advice;
  job_shape ungrouped = job;
  ungrouped.options.group_size = 0;  // It takes no memory, and may not divide other ranks.
  for (const job_shape& other : nearest_fits(model, ungrouped, where)) {
    const std::size_t disk = plan_memory(model, other).disk.total();
    advice += concat(advice.empty() ? "It would fit at " : ", or at ", describe_change(job, other),
                     disk > 0 ? concat(" (", format_bytes(disk), " of files for each rank)") : "");
  }
  return text + (advice.empty() ? concat("No other stage or offload would fit, nor ", most_growth,
                                         " times the ranks; use smaller units, reserve less, or "
                                         "put fewer ranks on each host")
                                : advice);
}

}  // namespace shardstep
