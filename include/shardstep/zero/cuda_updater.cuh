#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include <shardstep/cuda/backend.cuh>
#include <shardstep/zero/cuda_queue.cuh>
#include <shardstep/zero/offloaded_update.cuh>
#include <shardstep/zero/shard_updater.hpp>

namespace shardstep::detail {

/// A launch on the caller's stream for each wave. If the states are offloaded, the CPU's kernels
/// update everything in the first.
template <class Rule>
class shard_updater<Rule, cuda> {
 public:
  struct kernels {
    step_maker<Rule, cuda> on_device;
    step_maker<Rule, cpu<>> on_host;
  };
  template <class Precision>
  static kernels kernels_for() {
    return {&make_step<Rule, Precision, cuda>, &make_step<Rule, Precision, cpu<>>};
  }

  shard_updater(const cuda& device, communicator_ref ranks, const zero_options& options,
                const owned_memory& owned, kernels make)
      : queue_(device, ranks, options) {
    if (options.offload.states != tier::device) {
      offloaded_.emplace(device, ranks, options, owned, make.on_host);
      return;
    }
    for (const piece_list& pieces : owned.waves) {
      on_device_.push_back(make.on_device(device, pieces, queue_.memory()));
    }
  }

  void apply(const Rule& rule, const step_context& context, std::size_t wave) const {
    if (!offloaded_) {
      on_device_[wave]->run(queue_.main(), rule, context);
    } else if (wave == 0) {
      offloaded_->apply(rule, context);
    }
  }

  [[nodiscard]] memory_plan memory() const {
    return offloaded_ ? offloaded_->memory() : memory_plan{};
  }
  [[nodiscard]] std::string file_io() const { return offloaded_ ? offloaded_->file_io() : ""; }

 private:
  side_queue<cuda> queue_;
  std::vector<step_pointer<Rule, cuda>> on_device_;
  std::optional<offloaded_update<Rule>> offloaded_;
};

}  // namespace shardstep::detail
