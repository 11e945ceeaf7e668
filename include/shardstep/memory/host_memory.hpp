#pragma once

// The CPU device's default memory resource.

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <new>

#include <shardstep/cpu/cache.hpp>
#include <shardstep/cpu/device.hpp>
#include <shardstep/system/os/basics.hpp>

namespace shardstep {
namespace detail {

/// Memory for arrays that are streamed side by side. Large ones ask for huge pages, which save
/// page walks. Each starts further into its page than the one before it, so that equal
/// indices of different arrays do not compete for one cache set.
class streaming_resource final : public std::pmr::memory_resource {
  static constexpr std::size_t huge_page = std::size_t{2} << 20U;
  /// A prime, so that few numbers of tensors bring one tensor's arrays to the same offset.
  static constexpr std::size_t stagger_steps = 37;

  static bool is_large(std::size_t bytes, std::size_t alignment) {
    return bytes >= huge_page && stagger_step % alignment == 0;
  }

  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    if (!is_large(bytes, alignment)) {
      return ::operator new(bytes, std::align_val_t{alignment});
    }
    void* base = ::operator new(bytes + stagger_steps * stagger_step, std::align_val_t{huge_page});
    os::prefer_huge_pages(base, bytes);
    // Each thread counts for itself, since thread ranks allocate at the same time.
    thread_local std::size_t allocated = 0;
    return static_cast<std::byte*>(base) + ((allocated++ % stagger_steps) * stagger_step);
  }

  void do_deallocate(void* memory, std::size_t bytes, std::size_t alignment) override {
    if (!is_large(bytes, alignment)) {
      ::operator delete(memory, std::align_val_t{alignment});
      return;
    }
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(memory) % huge_page;
    ::operator delete(static_cast<std::byte*>(memory) - offset, std::align_val_t{huge_page});
  }

  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }
};

/// The process's `streaming_resource`. This is a function because a variable's start-up code would
/// be built into every ISA's file that sees this header.
inline std::pmr::memory_resource* host_memory() {
  static streaming_resource resource;
  return &resource;
}

}  // namespace detail

/// Where a device's buffers come from unless the caller lends an allocator.
template <detail::isa_policy Isa>
[[nodiscard]] std::pmr::memory_resource* default_memory(const cpu<Isa>& /*device*/) {
  return detail::host_memory();
}

}  // namespace shardstep
