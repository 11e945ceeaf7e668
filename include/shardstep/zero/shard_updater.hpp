#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/detail/file/file_ring.hpp>
#include <shardstep/memory/host_memory.hpp>
#include <shardstep/zero/memory_plan.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/prepared_step.hpp>

namespace shardstep::detail {

/// Applies a rule to a rank's pieces. This is the CPU's version: a step for each wave, or, if there
/// are files, a step for each of their chunks, all in the first wave.
template <class Rule, class Device>
class shard_updater {
 public:
  /// All that it knows of the precision.
  using kernels = step_maker<Rule, Device>;
  template <class Precision>
  static kernels kernels_for() {
    return &make_step<Rule, Precision, Device>;
  }

  shard_updater(const Device& device, communicator_ref /*ranks*/, const zero_options& options,
                const owned_memory& owned, kernels make)
      : device_(device),
        ring_(owned.make_ring(options.offload.io_uring, options.memory != nullptr
                                                            ? options.memory
                                                            : default_memory(device))) {
    for (const piece_list& pieces : ring_ ? owned.chunks(ring_) : owned.waves) {
      steps_.push_back(make(device, pieces, nullptr));
    }
    // An ISA that cannot run is refused now, not after the first backward pass.
    static_cast<void>(device.active_isa());
  }

  void apply(const Rule& rule, const step_context& context, std::size_t wave) const {
    const auto update = [&](std::size_t k) { steps_[k]->run(device_, rule, context); };
    if (!ring_) {
      update(wave);
    } else if (wave == 0) {
      ring_->pass(update);
    }
  }

  [[nodiscard]] memory_plan memory() const {
    return {.host = {.buffers = ring_ ? ring_->bytes() : 0}};
  }
  [[nodiscard]] std::string file_io() const { return ring_ ? ring_->method() : ""; }

 private:
  Device device_;
  std::optional<file_ring> ring_;
  std::vector<step_pointer<Rule, Device>> steps_;
};

}  // namespace shardstep::detail
