#pragma once

// What an engine is built from, with the types of its precision and its device erased.

#include <cstddef>
#include <functional>
#include <memory>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/cpu/device.hpp>
#include <shardstep/system/device_hooks.hpp>
#include <shardstep/zero/detail/geometry/formats.hpp>
#include <shardstep/zero/options.hpp>

namespace shardstep {
struct memory_limit;

namespace detail {

class transfer_queue;
struct engine_setup;
struct topology;
class lent_tensors;

/// All that the engine knows of a device.
struct device_ops {
  /// Makes a queue that can record so many events, which count from 0.
  std::function<std::unique_ptr<transfer_queue>(const engine_setup&, std::size_t)> make_queue;
  /// Null for the CPU.
  memory_limit (*free_gpu_memory)() = nullptr;
  device_hooks hooks{};
  /// The GPU that is current as the engine is built.
  int gpu = 0;
};

/// It borrows the options, and lasts only until the engine is built.
struct engine_setup {
  communicator_ref ranks;
  const zero_options& options;
  storage_formats formats;
  device_ops device;
  /// The memory that all ranks map, once the engine has chosen the in-place exchange.
  std::byte* shared = nullptr;
  /// The engine's own, once it has found the hosts.
  const detail::topology* topology = nullptr;
  /// The caller's buffers, once they have been checked.
  const lent_tensors* lent = nullptr;

  [[nodiscard]] bool on_gpu() const { return device.free_gpu_memory != nullptr; }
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
    const bool forced = device.force_isa != isa_id::automatic;
    return make_cpu_ops(cpu<>{device.threads, forced ? device.force_isa : Isa::id});
  }
};

template <class Precision, class Device>
engine_setup setup_of(communicator_ref ranks, const zero_options& options, const Device& device,
                      std::size_t state_count = 0) {
  return {ranks, options, storage_formats::of<Precision>(state_count),
          zero_backend<Device>::ops(device)};
}

}  // namespace detail
}  // namespace shardstep
