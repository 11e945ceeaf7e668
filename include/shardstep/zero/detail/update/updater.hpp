#pragma once

// Applies the groups' rules to a rank's pieces, wherever they are kept.

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/zero/detail/geometry/topology.hpp>
#include <shardstep/zero/detail/update/gpu_pipeline.hpp>
#include <shardstep/zero/detail/update/owned_pieces.hpp>
#include <shardstep/zero/detail/update/rule_set.hpp>
#include <shardstep/zero/detail/update/update_order.hpp>

namespace shardstep::detail {

/// The CPU threads for a GPU rank's update. A job may have been started by no launcher that says
/// how many ranks share the host, but the ranks have counted themselves.
inline int offload_threads(const offload_options& offload, const topology& ranks,
                           thread_limits limits, int ranks_in_process) {
  const int processes = static_cast<int>(ranks.ranks_on_host) / ranks_in_process;
  limits.local_processes = std::max(limits.local_processes, processes);
  return offload.threads != 0 ? offload.threads : limits.threads_per_rank(ranks_in_process);
}

inline step_site site_on_device(const engine_setup& setup, const checked_queue& queue) {
  return {setup.options.max_micro_batches > 1, setup.ranks.ranks_in_process(),
          queue->memory(tier::device)};
}

/// For each part of the `update_order`, it has a step for each group that has pieces there.
class updater {
 public:
  /// `queue` is the states', and lends its memory.
  updater(const owned_pieces& owned, const array_table& table, const engine_setup& setup,
          const rule_set& rules, const checked_queue& queue)
      : queue_(queue), order_(table), ring_(owned.make_ring(table, queue->memory(tier::host))) {
    const zero_options& options = setup.options;
    step_site site = site_on_device(setup, queue);
    std::vector<piece_list> parts = order_.by_chunk ? owned.chunks(ring_) : owned.waves;
    if (order_.is_backwards) {
      std::ranges::reverse(parts);
    }
    if (order_.by_chunk && setup.on_gpu()) {
      pipeline_.emplace(owned, table, order_, *queue, parts);
      site.host_threads = offload_threads(options.offload, *setup.topology, current_thread_limits(),
                                          site.ranks_in_process);
    }
    site.is_staged = order_.by_chunk;
    for (piece_list& pieces : parts) {
      std::map<std::size_t, piece_list> groups{{0, {}}};  // Even no pieces have their ISA checked.
      for (piece_memory& piece : pieces) {
        groups[table.states.group(piece.tensor)].push_back(std::move(piece));
      }
      auto& steps = steps_.emplace_back();
      for (const auto& [group, its] : groups) {
        site.first_state = step_array::first_state + table.states.of_group(group).begin;
        steps.push_back(rules[group].bind(its, site));
      }
    }
  }

  /// See `gpu_pipeline`. Without one they do nothing.
  void download_early(std::size_t bucket, const transfer_queue& gradients) {
    if (pipeline_) {
      pipeline_->download_early(bucket, gradients);
    }
  }
  void cancel_downloads() {
    if (pipeline_) {
      pipeline_->cancel_downloads();
    }
  }

  /// LAMB's first pass. Adds the norms of this rank's pieces to those of their tensors.
  void measure(const step_inputs& inputs, std::span<trust_norms> norms) {
    const auto measure_part = [&](std::size_t part) {
      const auto read = [&] {
        for (const auto& step : steps_[part]) {
          step->measure(inputs, norms);
        }
      };
      pipeline_ ? pipeline_->look_at(part, read) : read();
    };
    if (pipeline_) {
      pipeline_->start_downloads();
    }
    for_each_part(measure_part, /*writes=*/false);
  }

  /// Calls `publish(wave)` as soon as the compute stream is in order with a wave's new weights, so
  /// that they are sent while later ones are updated. Returns once the CPU has done its part.
  void apply(const step_inputs& inputs, function_ref<void(std::size_t)> publish) {
    auto next = order_.releases.begin();
    const auto publish_after = [&](std::size_t parts) {
      for (; next != order_.releases.end() && next->parts <= parts; ++next) {
        if (pipeline_) {
          pipeline_->await_uploads();
        }
        publish(next->wave);
      }
    };
    const auto update = [&](std::size_t part) {
      const auto run = [&] {
        for (const auto& step : steps_[part]) {
          step->run(inputs);
        }
      };
      pipeline_ ? pipeline_->pass_through(part, run) : run();
      publish_after(part + 1);
    };
    if (pipeline_) {
      pipeline_->start();
    }
    for_each_part(update, /*writes=*/true);
    publish_after(order_.parts);  // A rank whose disk has failed still keeps pace with the others.
  }

  /// Such as "io_uring, direct I/O"; empty if there are no files.
  [[nodiscard]] std::string file_io() const { return ring_ ? ring_->method() : ""; }

 private:
  void for_each_part(function_ref<void(std::size_t)> visit, bool writes) const {
    if (ring_) {
      queue_.use_files([&] { ring_->pass(visit, writes); });
      return;
    }
    for (std::size_t part = 0; part < order_.parts; ++part) {
      visit(part);
    }
  }

  const checked_queue& queue_;
  update_order order_;
  std::optional<file_ring> ring_;
  std::optional<gpu_pipeline> pipeline_;
  std::vector<std::vector<std::unique_ptr<bound_step>>> steps_;
};

}  // namespace shardstep::detail
