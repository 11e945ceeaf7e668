#pragma once

// All that the engine knows of a device.

#include <cstddef>
#include <functional>
#include <memory>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/cpu/device.hpp>
#include <shardstep/zero/options.hpp>

namespace shardstep {
struct memory_limit;
}  // namespace shardstep

namespace shardstep::detail {

class transfer_queue;

struct device_ops {
  /// Makes a queue that can record so many events, which count from 0.
  std::function<std::unique_ptr<transfer_queue>(communicator_ref, const zero_options&,
                                                std::size_t events)>
      make_queue;
  /// Null for the CPU.
  memory_limit (*free_gpu_memory)() = nullptr;

  [[nodiscard]] bool is_gpu() const { return free_gpu_memory != nullptr; }
};

/// Each device specialises it with `static device_ops ops(const Device&)`.
template <class Device>
struct zero_backend;

/// `Cpu` is always `cpu<>`. This is a template because that type depends on the file's own flags.
template <class Cpu>
device_ops make_cpu_ops(const Cpu& device);

template <class Isa>
struct zero_backend<cpu<Isa>> {
  static device_ops ops(const cpu<Isa>& device) {
    return make_cpu_ops(
        cpu<>{device.threads, device.force_isa == isa_id::automatic ? Isa::id : device.force_isa});
  }
};

}  // namespace shardstep::detail
