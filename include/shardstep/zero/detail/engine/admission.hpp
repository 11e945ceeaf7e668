#pragma once

// What the ranks establish before any of them allocates: that they have the same settings,
// how they lie on hosts, whether they can share memory, and that the job fits every one of them.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/comm/detail/shared_memory.hpp>
#include <shardstep/system/host.hpp>
#include <shardstep/training/step_control.hpp>
#include <shardstep/zero/detail/engine/setup.hpp>
#include <shardstep/zero/detail/geometry/array_table.hpp>
#include <shardstep/zero/detail/geometry/placement.hpp>
#include <shardstep/zero/detail/geometry/topology.hpp>
#include <shardstep/zero/detail/lockstep/lockstep.hpp>
#include <shardstep/zero/detail/update/rule_set.hpp>
#include <shardstep/zero/fit.hpp>
#include <shardstep/zero/partition.hpp>

namespace shardstep::detail {

// Settings are compared as text, so that the error can quote the first line that differs.

inline std::string describe_update(const rule_set& rules, const step_control& control,
                                   std::uint64_t rounding_seed) {
  std::string text;
  for (std::size_t group = 0; group < rules.size(); ++group) {
    const rule_summary rule = rules[group].summary();
    text += concat("rule ", rule.name, "\n");
    for (const auto& [name, value] : rule.hyperparameters) {
      text += concat(name, " = ", value, "\n");
    }
  }
  const loss_scaling scaling = control.scaler.settings();
  return text + concat("max_grad_norm = ", control.max_grad_norm,
                       "\nrounding_seed = ", rounding_seed, "\n",
                       scaling.dynamic ? "dynamic" : "fixed", " loss scale ", scaling.initial,
                       " (window ", scaling.window, ", hysteresis ", scaling.hysteresis,
                       scaling.consecutive_hysteresis ? " in a row" : "", ", minimum ",
                       scaling.minimum, ")\n");
}

inline const char* on_or_off(bool is_on) { return is_on ? "on" : "off"; }

inline std::string describe_stores(stores held, const storage_formats& formats,
                                   const zero_options& options) {
  std::string text =
      concat("max_micro_batches = ", held == stores::states ? 0 : options.max_micro_batches, "\n");
  if (includes(held, stores::weights)) {
    text += concat(format_name(formats.working), " weights\n", formats.bytes.master,
                   " more bytes for each weight\nmax_gathered_units = ", options.max_gathered_units,
                   "\noverlap ", on_or_off(options.overlap), "\nprefetch_bytes = ",
                   options.prefetch_bytes ? concat(*options.prefetch_bytes) : "unset", "\n");
  }
  if (includes(held, stores::gradients)) {
    text += concat(
        format_name(formats.gradient),
        " gradients\nmax_open_gradients = ", options.max_open_gradients, "\nreduce_buffer_bytes = ",
        options.reduce_buffer_bytes == automatic_size ? "automatic"
                                                      : concat(options.reduce_buffer_bytes),
        "\nreduce_at_step ", on_or_off(options.reduce_at_step), "\nskip_unused ",
        on_or_off(options.skip_unused), "\n");
  }
  text +=
      concat("replicas = ", options.replicas, "\ngroup_size = ", options.group_size, "\n",
             options.reduction == reduction_method::native ? "native" : "ordered", " reduction\n");
  if (options.buffers) {
    text += is_flat(*options.buffers) ? "the caller's flat buffers\n"
                                      : "a list of the caller's buffers\n";
  }
  text += options.poison_released ? "poison_released on\n" : "";
  if (held == stores::all) {
    text +=
        concat("share_memory ", on_or_off(options.share_memory),
               "\nema_decay = ", options.ema_decay ? concat(*options.ema_decay) : "unset", "\n");
  }
  if (includes(held, stores::states)) {
    text += concat(formats.bytes.state_count, " states in ",
                   format_name(state_format(formats.bytes)), "\n");
  }
  // Files change when the ranks check on each other.
  const auto place = [](tier where) { return where == tier::disk ? " on disk\n" : " in memory\n"; };
  return text + concat("states", place(options.offload.states), "weights",
                       place(options.offload.weights), "gradients",
                       place(options.offload.gradients));
}

inline std::string describe_partition(const partition& split) {
  const placement& places = placement_of(split);
  std::string text = concat("ZeRO stage ", places.stage.number(),
                            "\nlargest_resident_unit = ", places.options.largest_resident_unit,
                            "\nresident_total = ", places.options.resident_total,
                            "\nupdate_wave = ", places.options.update_wave, "\n");
  for (const unit_id unit : places.model.units()) {
    text += concat("unit '", places.model.unit(unit).name, "'\n");
    for (const tensor_id tensor : places.model.unit(unit).tensors) {
      const tensor_spec& spec = places.model.tensor(tensor);
      text += concat(spec.frozen ? "frozen " : "", spec.keep_fp32 ? "fp32 " : "", "tensor '",
                     spec.name, "' ", spec.shape.text(), " with factors ", spec.lr_factor, " and ",
                     spec.decay_factor, spec.group > 0 ? concat(" in group ", spec.group) : "",
                     spec.matrix != matrix_form{} ? " as " + describe(spec.matrix) : "", "\n");
    }
  }
  return text;
}

/// Collective. Sets how many ranks share each limit.
inline void count_sharers(communicator_ref ranks, const std::string& host,
                          std::vector<memory_limit>& limits) {
  const std::vector<std::size_t> counts = gather_values(ranks, limits.size());
  std::vector<std::uint64_t> mine(*std::max_element(counts.begin(), counts.end()));
  for (std::size_t i = 0; i < limits.size(); ++i) {
    mine[i] = checksum(limits[i].scope, checksum(host));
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
/// returns, and starts to allocate, before all have looked at their limits. Returns this rank's.
inline machine require_fit(lockstep& ranks, const layout& model, const job_shape& job,
                           const device_ops& device) {
  machine here;
  ranks.all_or_none([&] {
    try {
      here = survey(job, job.on_gpu ? std::optional{device.free_gpu_memory()} : std::nullopt);
    } catch (const error& cause) {
      throw resource_error(cause.what());
    }
  });
  ranks.communicate([&] { count_sharers(ranks.ranks(), host_id(), here.limits); });
  ranks.all_or_none([&] {
    if (const auto problem = why_it_does_not_fit(model, job, here)) {
      fail<resource_error>(*problem);
    }
  });
  return here;
}

/// Collective. Has the transport set up every transfer that the job is going to make. A rule that
/// needs `whole_tensors` has every rank send to every other.
inline void prepare_transfers(transport& own, const topology& arranged, const placement& places,
                              bool on_gpu, stores held, bool whole_tensors) {
  std::size_t largest = 0;
  for (std::size_t bucket = 0; bucket < places.buckets(); ++bucket) {
    for (const segment kind : all_segments) {
      largest = std::max(largest, places.slice(kind, bucket).size() * places.world_size);
    }
  }
  const auto prepare = [&](team among, collective kind) {
    // A host's gathers by group use the teams of the all-to-all.
    const bool is_used =
        kind == collective::all_gather || !on_gpu || includes(held, stores::gradients);
    if (among.size > 1 && is_used) {
      own.prepare(among, kind, largest * sizeof(float));
    }
  };
  const collective sum = arranged.is_native ? collective::reduce_scatter : collective::all_to_all;
  prepare(arranged.replica(), collective::all_gather);
  prepare(arranged.across_replicas(), collective::all_gather);
  prepare(arranged.across_replicas(), sum);
  // A GPU's gathers and native sums do not go by group, and unused connections would take memory.
  if (arranged.sends_by_group && !(on_gpu && arranged.is_native)) {
    prepare(arranged.group(), collective::all_to_all);
    prepare(arranged.across_groups(), collective::all_to_all);
  }
  if (!arranged.sends_by_group || arranged.is_native) {
    prepare(arranged.replica(), sum);
  }
  if (whole_tensors) {
    prepare(arranged.everyone(), collective::all_to_all);
  }
  const bool exports = held == stores::all && places.stage.shards_states();
  own.prepare_to_read(exports ? arranged.shards : 1);
}

/// Collective. Finds the ranks' hosts, and has the transport set up their teams. If the transport
/// cannot reduce, it changes the job's reduction, and rank 0 says so.
inline topology arrange_ranks(lockstep& ranks, const placement& places, stores held,
                              bool whole_tensors, job_shape& job) {
  const communicator_ref all = ranks.ranks();
  if (all.size() == 1) {
    return {};
  }
  transport* own =
      job.on_gpu && threads_of(all) == nullptr ? gpu_transport_of(all) : host_transport_of(all);
  std::vector<std::uint64_t> hosts;
  ranks.communicate([&] { hosts = gather_values(all, checksum(host_on_network())); });
  topology arranged(static_cast<std::size_t>(all.rank()), hosts, job.options, own != nullptr);
  if (job.options.reduction == reduction_method::native) {
    arranged.is_native = own != nullptr && own->reduces();
    if (!arranged.is_native) {
      job.options.reduction = reduction_method::ordered;
      if (all.rank() == 0) {
        print_line(
            "shardstep: only MPI and NCCL have a native reduction, so these ranks will use the "
            "ordered one");
      }
    }
  }
  if (own != nullptr) {
    ranks.communicate(
        [&] { prepare_transfers(*own, arranged, places, job.on_gpu, held, whole_tensors); });
  }
  return arranged;
}

/// Collective. Why these ranks would not expect to share memory; empty if they would.
inline std::string reason_to_copy(lockstep& ranks, const topology& arranged, const job_shape& job) {
  for (const auto& [holds, reason] :
       {std::pair{job.on_gpu, "the ranks are on GPUs"},
        {!job.options.share_memory, "share_memory is off"},
        {job.options.buffers.has_value(), "the buffers are the caller's"},
        {!arranged.one_host, "the ranks are on several hosts"},
        {arranged.replicas() > 1, "there are several replicas"},
        {arranged.is_native, "the reduction is native"}}) {
    if (holds) {
      return reason;
    }
  }
  std::string reason = host_transport_of(ranks.ranks()) != nullptr
                           ? ""
                           : "the communicator is neither threads nor MPI";
  ranks.communicate([&] { reason = broadcast_first_nonempty(ranks.ranks(), reason); });
  return reason;
}

/// Collective. The shared memory of ranks that could expect to have some, or the obstacle. Throws
/// if the job fits with neither exchange.
inline shared_memory try_to_share(lockstep& ranks, const partition& split, const job_shape& copying,
                                  const device_ops& device) {
  shared_memory shared;
  ranks.communicate([&] {
    shared.obstacle = broadcast_first_nonempty(
        ranks.ranks(), copying.options.memory != nullptr ? "options.memory is set" : "");
  });
  if (!shared.obstacle.empty()) {
    return shared;
  }
  job_shape sharing = copying;
  sharing.one_host = true;
  try {
    require_fit(ranks, split.layout(), sharing, device);
  } catch (const resource_error& too_large) {
    // Sharing takes less memory than copying, but each process maps all of it.
    try {
      require_fit(ranks, split.layout(), copying, device);
    } catch (const resource_error&) {
      throw resource_error(too_large);
    }
    return {{}, "sharing takes more address space than a rank may have (ulimit -v)"};
  }
  const array_table table(split, sharing, stores::all);
  // Offload files that are kept in memory may well be in the same folder.
  std::size_t files = 0;
  ranks.all_or_none([&] {
    const offload_options& offload = sharing.options.offload;
    if (offload.states == tier::disk && current_folder_limits(offload.folder).in_memory) {
      files = table.plan().disk.total() * table.places.world_size;
    }
  });
  ranks.communicate([&] {
    shared = share_memory(ranks.ranks(), table.shared_bytes, table.own_shared_parts(), files);
  });
  return shared;
}

/// Collective. Turns `download_early` off unless every rank has room for it, and rank 0 says so.
inline void settle_downloads(lockstep& ranks, const layout& model, job_shape& job,
                             const machine& here) {
  std::string notice = why_not_download_early(model, job, here);
  ranks.communicate([&] { notice = broadcast_first_nonempty(ranks.ranks(), notice); });
  if (!notice.empty()) {
    job.options.offload.download_early = false;
    if (ranks.ranks().rank() == 0) {
      print_line(concat("shardstep: ", notice,
                        ". To run without this notice, set offload.download_early to false"));
    }
  }
}

/// Collective. Chooses the exchange by setting `job.one_host`, and throws unless the job then fits.
/// If ranks that could expect to share memory cannot, rank 0 says so.
inline shared_memory admit(lockstep& ranks, const partition& split, const topology& arranged,
                           job_shape& job, const device_ops& device) {
  shared_memory shared{{}, job.ranks > 1 ? reason_to_copy(ranks, arranged, job) : ""};
  if (job.ranks > 1 && shared.obstacle.empty()) {
    shared = try_to_share(ranks, split, job, device);
    job.one_host = shared.obstacle.empty();
    if (!job.one_host && split.rank() == 0) {
      print_line(
          concat("shardstep: the ranks will copy their weights and gradients, which is slower "
                 "than sharing memory, because ",
                 shared.obstacle, ". To copy without this notice, set share_memory to false"));
    }
  }
  if (!job.one_host) {
    const machine here = require_fit(ranks, split.layout(), job, device);
    if (job.on_gpu) {
      settle_downloads(ranks, split.layout(), job, here);
    }
  }
  return shared;
}

}  // namespace shardstep::detail
