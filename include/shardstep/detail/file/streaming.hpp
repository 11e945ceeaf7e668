#pragma once

// Files are read or written through two fixed buffers: the caller works on one while a second
// thread moves the other. Direct I/O keeps them out of the page cache, which counts against a
// container's memory. Where a file system refuses it, each buffer's pages are released at once.

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <new>
#include <span>

#include <fcntl.h>
#include <sys/mman.h>

#include <shardstep/core/blocks.hpp>
#include <shardstep/detail/file/scratch_file.hpp>
#include <shardstep/system/serial_worker.hpp>

namespace shardstep::detail {

inline bool has_direct_io(int file) { return (fcntl(file, F_GETFL) & O_DIRECT) != 0; }

/// Returns whether that changed anything.
inline bool set_direct_io(int file, bool direct) {
  const int flags = fcntl(file, F_GETFL);
  const int wanted = direct ? flags | O_DIRECT : flags & ~O_DIRECT;
  return wanted != flags && fcntl(file, F_SETFL, wanted) == 0;
}

/// Whether to repeat a transfer that has just failed. Some file systems refuse direct I/O only now.
inline bool worth_retrying(int file) {
  return errno == EINTR || (errno == EINVAL && set_direct_io(file, false));
}

inline void release_cached_pages(int file, index_range bytes) {
  posix_fadvise(file, static_cast<off_t>(bytes.begin), static_cast<off_t>(bytes.size()),
                POSIX_FADV_DONTNEED);
}

/// Pages straight from the kernel, which go straight back. An allocator would keep large aligned
/// blocks like these, in ever new places, and the process would grow with each checkpoint.
class fresh_pages {
 public:
  explicit fresh_pages(std::size_t bytes)
      : start_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
        bytes_(bytes) {
    if (start_ == MAP_FAILED) {
      throw std::bad_alloc();
    }
    madvise(start_, bytes, MADV_HUGEPAGE);  // Fewer pages for each transfer to pin.
  }
  fresh_pages(const fresh_pages&) = delete;
  fresh_pages(fresh_pages&&) = delete;
  fresh_pages& operator=(const fresh_pages&) = delete;
  fresh_pages& operator=(fresh_pages&&) = delete;
  ~fresh_pages() { munmap(start_, bytes_); }

  [[nodiscard]] std::span<std::byte> span() const {
    return {static_cast<std::byte*>(start_), bytes_};
  }

 private:
  void* start_;
  std::size_t bytes_;
};

/// The two buffers, and the thread. A file that fits one buffer needs no thread.
class double_buffer {
 public:
  explicit double_buffer(std::size_t file_bytes)
      : size_(std::clamp(round_up(file_bytes, io_alignment), io_alignment, largest)),
        threaded_(file_bytes > size_),
        memory_(2 * size_) {
    if (threaded_) {
      thread_.start();
    }
  }

  [[nodiscard]] std::size_t capacity() const { return size_; }
  [[nodiscard]] std::span<std::byte> callers() const { return half(callers_); }
  [[nodiscard]] std::span<std::byte> moving() const { return half(1 - callers_); }

  /// Waits for the transfers so far, throws if one failed, and exchanges the buffers.
  void swap() {
    thread_.wait();
    callers_ = 1 - callers_;
  }

  template <class Transfer>
  void start(const Transfer& transfer) {
    if (threaded_) {
      thread_.post(transfer);
    } else {
      transfer();
    }
  }

 private:
  static constexpr std::size_t largest = std::size_t{4} << 20U;

  [[nodiscard]] std::span<std::byte> half(std::size_t which) const {
    return memory_.span().subspan(which * size_, size_);
  }

  std::size_t size_;
  bool threaded_;
  std::size_t callers_ = 0;
  fresh_pages memory_;
  serial_worker thread_;  // Last, so that it ends before the memory goes.
};

}  // namespace shardstep::detail
