#pragma once

// Applies a rule to a rank's pieces, wherever they are kept.

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <shardstep/zero/detail/update/gpu_pipeline.hpp>
#include <shardstep/zero/detail/update/owned_pieces.hpp>

namespace shardstep::detail {

/// With all arrays on the device there is one step for each wave. With any offloaded there is one
/// for each chunk, and they all run in the first wave, so that files stream without a pause.
class updater {
 public:
  /// `queue` is the states', and lends its memory.
  updater(const owned_pieces& owned, const array_table& table, const engine_setup& setup,
          const rule_ops& rule, const checked_queue& queue)
      : queue_(queue), ring_(owned.make_ring(table, queue->memory(tier::host))) {
    const zero_options& options = setup.options;
    step_site site{options.max_micro_batches > 1, setup.ranks.ranks_in_process(),
                   queue->memory(tier::device)};
    by_chunk_ = is_offloaded(options.offload.states, setup.on_gpu());
    std::vector<piece_list> parts = by_chunk_ ? owned.chunks(ring_) : owned.waves;
    if (by_chunk_ && setup.on_gpu()) {
      pipeline_.emplace(owned, table, setup, parts);
      site.host_threads = options.offload.threads;
    }
    for (const piece_list& pieces : parts) {
      steps_.push_back(rule.bind(pieces, site));
    }
  }

  /// Returns once the CPU has done its part. On a GPU the compute stream waits for the rest.
  void apply(const step_context& context, std::size_t wave) {
    if (!by_chunk_) {
      steps_[wave]->run(context);
    } else if (wave == 0) {
      apply_to_chunks(context);
    }
  }

  /// Such as "io_uring, direct I/O"; empty if there are no files.
  [[nodiscard]] std::string file_io() const { return ring_ ? ring_->method() : ""; }

 private:
  void apply_to_chunks(const step_context& context) {
    const auto update = [&](std::size_t chunk) {
      const auto run = [&] { steps_[chunk]->run(context); };
      pipeline_ ? pipeline_->pass_through(chunk, run) : run();
    };
    if (pipeline_) {
      pipeline_->start();
    }
    if (ring_) {
      queue_.use_files([&] { ring_->pass(update); });
    } else {
      for (std::size_t chunk = 0; chunk < steps_.size(); ++chunk) {
        update(chunk);
      }
    }
    if (pipeline_) {
      pipeline_->finish();
    }
  }

  const checked_queue& queue_;
  bool by_chunk_ = false;
  std::optional<file_ring> ring_;
  std::optional<gpu_pipeline> pipeline_;
  std::vector<std::unique_ptr<bound_step>> steps_;
};

}  // namespace shardstep::detail
