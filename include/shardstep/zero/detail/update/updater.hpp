#pragma once

// Applies a rule to a rank's pieces, wherever they are kept.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <shardstep/zero/detail/geometry/topology.hpp>
#include <shardstep/zero/detail/update/gpu_pipeline.hpp>
#include <shardstep/zero/detail/update/owned_pieces.hpp>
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

/// It has one step for each part of the `update_order`.
class updater {
 public:
  /// `queue` is the states', and lends its memory.
  updater(const owned_pieces& owned, const array_table& table, const engine_setup& setup,
          const rule_ops& rule, const checked_queue& queue)
      : queue_(queue), order_(table), ring_(owned.make_ring(table, queue->memory(tier::host))) {
    const zero_options& options = setup.options;
    step_site site{options.max_micro_batches > 1, setup.ranks.ranks_in_process(),
                   queue->memory(tier::device)};
    std::vector<piece_list> parts = order_.by_chunk ? owned.chunks(ring_) : owned.waves;
    if (order_.is_backwards) {
      std::ranges::reverse(parts);
    }
    if (order_.by_chunk && setup.on_gpu()) {
      pipeline_.emplace(owned, table, order_, *queue, parts);
      site.host_threads = offload_threads(options.offload, *setup.topology, current_thread_limits(),
                                          site.ranks_in_process);
    }
    for (const piece_list& pieces : parts) {
      steps_.push_back(rule.bind(pieces, site));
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

  /// Calls `publish(wave)` as soon as the compute stream is in order with a wave's new weights, so
  /// that they are sent while later ones are updated. Returns once the CPU has done its part.
  void apply(const step_context& context, function_ref<void(std::size_t)> publish) {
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
      const auto run = [&] { steps_[part]->run(context); };
      pipeline_ ? pipeline_->pass_through(part, run) : run();
      publish_after(part + 1);
    };
    if (pipeline_) {
      pipeline_->start();
    }
    if (ring_) {
      queue_.use_files([&] { ring_->pass(update); });
      publish_after(
          order_.parts);  // A rank whose disk has failed still keeps pace with the others.
    } else {
      for (std::size_t part = 0; part < order_.parts; ++part) {
        update(part);
      }
    }
  }

  /// Such as "io_uring, direct I/O"; empty if there are no files.
  [[nodiscard]] std::string file_io() const { return ring_ ? ring_->method() : ""; }

 private:
  const checked_queue& queue_;
  update_order order_;
  std::optional<file_ring> ring_;
  std::optional<gpu_pipeline> pipeline_;
  std::vector<std::unique_ptr<bound_step>> steps_;
};

}  // namespace shardstep::detail
