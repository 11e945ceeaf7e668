#pragma once

// Writes a checkpoint or a file of weights in fixed memory, and leaves nothing in the page cache.

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>
#include <utility>

#include <fcntl.h>
#include <unistd.h>

#include <shardstep/detail/file/double_buffer.hpp>
#include <shardstep/detail/file/locked_file.hpp>
#include <shardstep/system/os.hpp>
#include <shardstep/system/sizes.hpp>

namespace shardstep::detail {

/// Writes a file from start to end, and removes it again unless `finish` succeeds. Do not use a
/// writer again after it has thrown.
// NOLINTNEXTLINE(misc-multiple-inheritance): both are private
class file_writer final : locked_file, open_file {
 public:
  /// Creates or empties the file, locks it, and reserves the `bytes` that it will have.
  file_writer(std::string path, std::size_t bytes)
      : locked_file(std::move(path)),
        open_file(fcntl(locked_file::descriptor(), F_DUPFD_CLOEXEC, 0)),
        buffers_(bytes) {
    if (descriptor() < 0) {
      fail_on_file("create", this->path(), EMFILE);
    }
    if (!is_held()) {
      fail("another job is writing '", this->path(), "'; give each job a path of its own");
    }
    const bool emptied = ftruncate(descriptor(), 0) == 0;
    const int cause = emptied ? reserve(bytes) : errno;
    if (cause == past_size_limit) {
      fail<io_error>("cannot write ", format_bytes(bytes), " to '", this->path(),
                     "': that is past the file-size limit; raise it with ulimit -f");
    }
    // If reserving failed for another reason, the writes may still succeed.
    if (!emptied || cause == ENOSPC || cause == EDQUOT) {
      fail_on_file(concat("reserve ", format_bytes(bytes), " for"), this->path(), cause);
    }
    set_direct(true);
  }

  void append(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const std::span<std::byte> room = buffers_.front().subspan(buffered_);
      const std::size_t count = std::min(bytes.size(), room.size());
      std::memcpy(room.data(), bytes.data(), count);
      bytes = bytes.subspan(count);
      buffered_ += count;
      if (count == room.size()) {
        start_writing();
      }
    }
  }

  /// Returns once all that was appended is on the disk.
  void finish() {
    start_writing();
    buffers_.swap();
    if (!os::make_durable(descriptor())) {
      fail_on_file("write", path());
    }
    os::release_cached_pages(descriptor(), 0, 0);
    keep();
  }

 private:
  using open_file::descriptor;

  void start_writing() {
    buffers_.swap();
    buffers_.start(*this, {io_direction::write, offset_, buffers_.back().first(buffered_)});
    offset_ += std::exchange(buffered_, 0);
  }

  void transfer(io_request request) const override {
    // The file's tail has any length, which direct I/O cannot write. `finish` syncs and releases
    // it.
    const bool is_tail = request.memory.size() < buffers_.capacity();
    if (is_tail) {
      set_direct(false);
    }
    open_file::transfer(request);
    if (!is_tail && !is_direct()) {
      if (!os::write_back(descriptor())) {  // Only clean pages can be released.
        fail_on_file("write", path());
      }
      os::release_cached_pages(descriptor(), request.offset, request.memory.size());
    }
  }

  [[noreturn]] void fail_transfer(const io_request& /*request*/, int cause) const override {
    fail_on_file("write", path(), cause == 0 ? ENOSPC : cause);
  }

  /// Where the front buffer will go in the file, and how much of it is filled.
  std::size_t offset_ = 0;
  std::size_t buffered_ = 0;
  double_buffer buffers_;  // It is last, so that its transfer ends before the rest is destroyed.
};

}  // namespace shardstep::detail
