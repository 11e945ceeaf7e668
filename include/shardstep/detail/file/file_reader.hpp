#pragma once

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <utility>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <shardstep/core/blocks.hpp>
#include <shardstep/detail/file/file_errors.hpp>
#include <shardstep/detail/file/streaming.hpp>
#include <shardstep/system/descriptor.hpp>

namespace shardstep::detail {

/// Changes when a file is rewritten.
struct file_stamp {
  std::size_t bytes = 0;
  std::array<std::int64_t, 2> modified{};

  friend bool operator==(const file_stamp&, const file_stamp&) = default;
};

class file_reader {
 public:
  /// A FIFO would block without O_NONBLOCK, which means nothing to a regular file.
  explicit file_reader(std::string path)
      : path_(std::move(path)),
        file_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK, 0)),
        size_(stamp().bytes),
        buffers_(size_) {
    set_direct_io(file_.get(), true);
    posix_fadvise(file_.get(), 0, 0, POSIX_FADV_RANDOM);  // No pages but those that we release.
  }

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  [[nodiscard]] file_stamp stamp() const {
    struct stat status{};
    if (file_.get() < 0 || fstat(file_.get(), &status) != 0) {
      fail_to_read();
    }
    if (!S_ISREG(status.st_mode)) {
      fail_damaged(path_, "it is not a regular file");
    }
    return {static_cast<std::size_t>(status.st_size),
            {status.st_mtim.tv_sec, status.st_mtim.tv_nsec}};
  }

  /// Calls `take(some)` for consecutive parts of `bytes`. Reads ahead as far as `wanted_until`, and
  /// no further.
  template <class Take>
  void visit(index_range bytes, std::size_t wanted_until, Take take) {
    if (bytes.end > size_) {
      fail_damaged(path_, "it ends too soon, after ", size_, " bytes");
    }
    while (!bytes.empty()) {
      if (bytes.begin < held_.begin || bytes.begin >= held_.end) {
        advance(bytes.begin / io_alignment * io_alignment,
                std::clamp(wanted_until, bytes.end, size_));
      }
      const index_range some = bytes.clipped_to(held_);
      take(std::span<const std::byte>{buffers_.callers()}.subspan(some.begin - held_.begin,
                                                                  some.size()));
      bytes.begin = some.end;
    }
  }

  void read(std::size_t offset, std::span<std::byte> to, std::size_t wanted_until = 0) {
    visit({offset, offset + to.size()}, wanted_until, [&](std::span<const std::byte> some) {
      std::memcpy(to.data(), some.data(), some.size());
      to = to.subspan(some.size());
    });
  }

 private:
  [[noreturn]] void fail_to_read() const {
    if (errno == ENOENT || errno == ENOTDIR || errno == EIO) {
      fail_damaged(path_, describe_errno(errno));
    }
    fail_on_file("read", path_);
  }

  void advance(std::size_t begin, std::size_t until) {
    if (coming_.empty() || coming_.begin != begin) {
      fetch(begin, until);
    }
    buffers_.swap();
    held_ = std::exchange(coming_, {});
    if (held_.end < until) {
      fetch(held_.end, until);
    }
  }

  void fetch(std::size_t begin, std::size_t until) {
    const std::span<std::byte> memory = buffers_.moving();
    const std::size_t aligned = std::min(memory.size(), round_up(until - begin, io_alignment));
    coming_ = {begin, std::min(size_, begin + aligned)};
    buffers_.start([this, bytes = coming_, to = memory.first(aligned)] { transfer(bytes, to); });
  }

  /// `to` may reach past the end of the file.
  void transfer(index_range bytes, std::span<std::byte> to) const {
    for (std::size_t done = 0; done < bytes.size();) {
      const ssize_t moved = pread(file_.get(), to.data() + done, to.size() - done,
                                  static_cast<off_t>(bytes.begin + done));
      if (moved == 0) {
        fail_damaged(path_, "it shrank while it was being read");
      }
      if (moved < 0 && !worth_retrying(file_.get())) {
        fail_to_read();
      }
      done += static_cast<std::size_t>(std::max<ssize_t>(moved, 0));
    }
    if (!has_direct_io(file_.get())) {
      release_cached_pages(file_.get(), {bytes.begin, bytes.begin + to.size()});
    }
  }

  std::string path_;
  owned_descriptor file_;
  std::size_t size_;
  index_range held_;
  index_range coming_;
  double_buffer buffers_;
};

}  // namespace shardstep::detail
