#pragma once

// Host memory that is aligned for direct I/O.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <memory_resource>
#include <new>
#include <span>

#include <sys/mman.h>

#include <shardstep/core/blocks.hpp>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/system/os/basics.hpp>

namespace shardstep::detail {

/// Direct I/O needs addresses, offsets and lengths that are aligned to the disk's blocks or to
/// pages. This is a multiple of both, even where pages are 64 KiB.
inline constexpr std::size_t io_alignment = std::size_t{1} << 16U;

/// Owns aligned bytes, which start as zeros.
class io_buffer {
 public:
  /// Takes `footprint(bytes)` from `memory`, and uses an aligned part of that.
  io_buffer(std::size_t bytes, std::pmr::memory_resource* memory)
      : allocated_(footprint(bytes), memory) {
    if (bytes > 0) {
      std::memset(allocated_.data(), 0, allocated_.size());
      const auto address = reinterpret_cast<std::uintptr_t>(allocated_.data());
      aligned_ = allocated_.span().subspan(round_up(address, io_alignment) - address, bytes);
    }
  }

  /// Maps pages from the kernel, for a short-lived buffer. An allocator would keep such large
  /// blocks after they are freed, and the process would grow with each checkpoint.
  explicit io_buffer(std::size_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
      throw std::bad_alloc();
    }
    mapped_ = {start, unmap{bytes}};
    aligned_ = {static_cast<std::byte*>(start), bytes};
    os::prefer_huge_pages(start, bytes);  // A transfer then has fewer pages to pin.
  }

  static constexpr std::size_t footprint(std::size_t bytes) {
    return bytes == 0 ? 0 : bytes + io_alignment;
  }

  [[nodiscard]] std::span<std::byte> span() const { return aligned_; }

 private:
  struct unmap {
    std::size_t bytes;
    void operator()(void* start) const { munmap(start, bytes); }
  };

  allocation<std::byte> allocated_;
  std::unique_ptr<void, unmap> mapped_;
  std::span<std::byte> aligned_;
};

}  // namespace shardstep::detail
