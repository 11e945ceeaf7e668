#pragma once

// A zeroed array in a device's memory.

#include <cstddef>
#include <memory_resource>
#include <span>

#include <shardstep/core/element.hpp>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/memory/host_memory.hpp>
#include <shardstep/steps/device.hpp>
#include <shardstep/storage/precision.hpp>

namespace shardstep {

/// An array on a 64-byte boundary. It is zeroed by the same threads, in the same split, as a step
/// over it, so that on a NUMA machine each page lies beside the thread that updates it.
template <class T>
  requires element_type<T> || detail::remainder_type<T> || detail::state_storage<T>
class buffer {
 public:
  buffer() = default;

  /// `memory` is borrowed; null takes the device's own. Throws `resource_error` if it has no room.
  template <compute_device Device>
  buffer(const Device& device, std::size_t size, std::pmr::memory_resource* memory = nullptr)
      : elements_(size, memory != nullptr ? memory : default_memory(device)) {
    detail::backend<Device>::zero(device, span());
  }

  [[nodiscard]] std::size_t size() const { return elements_.size(); }
  [[nodiscard]] std::size_t bytes() const { return elements_.bytes(); }
  [[nodiscard]] std::span<T> span() { return elements_.span(); }
  [[nodiscard]] std::span<const T> span() const { return elements_.span(); }

 private:
  detail::allocation<T> elements_;
};

}  // namespace shardstep
