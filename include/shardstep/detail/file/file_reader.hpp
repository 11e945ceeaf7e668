#pragma once

// Reads a checkpoint or a file of weights in fixed memory, and leaves nothing in the page cache.

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include <fcntl.h>
#include <sys/stat.h>

#include <shardstep/core/checksum.hpp>
#include <shardstep/detail/file/double_buffer.hpp>
#include <shardstep/detail/file/file_errors.hpp>
#include <shardstep/system/host.hpp>
#include <shardstep/system/os.hpp>

namespace shardstep::detail {

/// A file's size and time of modification, which tell whether it has been rewritten.
struct file_stamp {
  std::size_t bytes = 0;
  std::array<std::int64_t, 2> modified{};

  friend bool operator==(const file_stamp&, const file_stamp&) = default;
};

/// A missing or short file is a `damaged_file_error`. Any other failure is an `io_error`, even EIO,
/// which network file systems give for sound files. Do not use a reader again after it has thrown.
class file_reader final : open_file {
 public:
  explicit file_reader(std::string path)
      : open_file(open_to_read(path)),
        path_(std::move(path)),
        size_(stamp().bytes),
        buffers_(size_) {
    set_direct(true);
    // The kernel's own reading ahead would cache pages that we never release.
    os::stop_reading_ahead(descriptor());
  }

  [[nodiscard]] const std::string& path() const { return path_; }
  /// The size that the file had when it was opened.
  [[nodiscard]] std::size_t size() const { return size_; }

  /// The stamp that the file has now.
  [[nodiscard]] file_stamp stamp() const {
    struct stat status{};
    if (descriptor() < 0 || fstat(descriptor(), &status) != 0) {
      fail_to_read(errno);
    }
    if (!S_ISREG(status.st_mode)) {
      fail_damaged(path_, "it is not a regular file");
    }
    const timespec written = os::time_of_last_write(status);
    return {static_cast<std::size_t>(status.st_size), {written.tv_sec, written.tv_nsec}};
  }

  /// A checksum that two ranks have in common only if they have opened one and the same file, as it
  /// is now. Hosts number their mounts of a network file system differently, so only there the
  /// host and the device are left out.
  [[nodiscard]] std::uint64_t identity() const {
    struct stat status{};
    const std::optional<os::file_system> system = os::file_system_of(descriptor());
    if (!system || fstat(descriptor(), &status) != 0) {
      fail_to_read(errno);
    }
    const timespec changed = os::time_of_last_change(status);
    return checksum(concat(system->is_shared ? "" : concat(host_id(), " ", status.st_dev), " ",
                           status.st_ino, " ", status.st_size, " ", changed.tv_sec, " ",
                           changed.tv_nsec));
  }

  /// Calls `take(span)` with consecutive parts of the range `bytes`. If the caller will go on
  /// reading up to the offset `wanted_until`, this reads ahead that far.
  template <class Take>
  void visit(index_range bytes, std::size_t wanted_until, Take take) {
    if (bytes.end > size_) {
      fail_damaged(path_, "it ends too soon, after ", size_, " bytes");
    }
    while (!bytes.empty()) {
      if (bytes.begin < in_front_.begin || bytes.begin >= in_front_.end) {
        bring_to_front(bytes.begin / io_alignment * io_alignment,
                       std::clamp(wanted_until, bytes.end, size_));
      }
      const index_range part = bytes.clipped_to(in_front_);
      take(std::span<const std::byte>{buffers_.front()}.subspan(part.begin - in_front_.begin,
                                                                part.size()));
      bytes.begin = part.end;
    }
  }

  /// Fills `to` with the bytes from `offset` on, and reads ahead as `visit` does.
  void read(std::size_t offset, std::span<std::byte> to, std::size_t wanted_until = 0) {
    visit({offset, offset + to.size()}, wanted_until, [&](std::span<const std::byte> part) {
      std::memcpy(to.data(), part.data(), part.size());
      to = to.subspan(part.size());
    });
  }

 private:
  /// O_NONBLOCK keeps a FIFO from blocking the open. It also makes the open of a regular file fail
  /// while a server such as Samba holds a lease on it; that one is worth waiting for.
  static int open_to_read(const std::string& path) {
    const int number = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK, 0);
    return number < 0 && errno == EWOULDBLOCK ? open(path.c_str(), O_RDONLY | O_CLOEXEC, 0)
                                              : number;
  }

  /// Makes the front buffer start at `begin`, and reads ahead if it ends before `until`.
  void bring_to_front(std::size_t begin, std::size_t until) {
    if (in_back_.empty() || in_back_.begin != begin) {
      start_reading(begin, until);
    }
    buffers_.swap();
    in_front_ = std::exchange(in_back_, {});
    if (in_front_.end < until) {
      start_reading(in_front_.end, until);
    }
  }

  void start_reading(std::size_t begin, std::size_t until) {
    const std::span<std::byte> memory = buffers_.back();
    const std::size_t size = std::min(memory.size(), round_up(until - begin, io_alignment));
    in_back_ = {begin, std::min(size_, begin + size)};
    buffers_.start(*this, {io_direction::read, begin, memory.first(size), size - in_back_.size()});
  }

  void transfer(io_request request) const override {
    open_file::transfer(request);
    if (!is_direct()) {
      os::release_cached_pages(descriptor(), request.offset, request.memory.size());
    }
  }

  [[noreturn]] void fail_transfer(const io_request& /*request*/, int cause) const override {
    if (cause == 0) {
      fail_damaged(path_, "it shrank while it was being read");
    }
    fail_to_read(cause);
  }

  [[noreturn]] void fail_to_read(int cause) const {
    if (cause == ENOENT || cause == ENOTDIR) {
      fail_damaged(path_, describe_errno(cause));
    }
    fail_on_file("read", path_, cause);
  }

  std::string path_;
  std::size_t size_;
  /// The bytes of the file that each buffer holds, or is being filled with.
  index_range in_front_;
  index_range in_back_;
  double_buffer buffers_;  // It is last, so that its transfer ends before the rest is destroyed.
};

}  // namespace shardstep::detail
