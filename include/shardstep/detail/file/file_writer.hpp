#pragma once

// Writes a checkpoint or a file of weights in fixed memory, and leaves nothing in the page cache.

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <shardstep/detail/file/double_buffer.hpp>
#include <shardstep/detail/file/file_errors.hpp>
#include <shardstep/system/sizes.hpp>

namespace shardstep::detail {

/// Takes a lock that lasts until the descriptor is closed. Returns false only if someone else holds
/// it: on a file system without locks, we can only go on.
inline bool try_to_lock(int file) {
  return flock(file, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

/// Writes a file from start to end, and removes it again unless `finish` succeeds. Do not use a
/// writer again after it has thrown.
class file_writer final : open_file {
 public:
  /// Creates or empties the file, locks it, and reserves the `bytes` that it will have.
  file_writer(std::string path, std::size_t bytes)
      : open_file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)),
        path_(std::move(path)),
        unfinished_(claim_path()),
        buffers_(bytes) {
    const bool emptied = ftruncate(descriptor(), 0) == 0;
    const int cause = emptied ? reserve(bytes) : errno;
    if (cause == past_size_limit) {
      fail<io_error>("cannot write ", format_bytes(bytes), " to '", path_,
                     "': that is past the file-size limit; raise it with ulimit -f");
    }
    // If reserving failed for another reason, the writes may still succeed.
    if (!emptied || cause == ENOSPC || cause == EDQUOT) {
      fail_on_file(concat("reserve ", format_bytes(bytes), " for"), path_, cause);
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
    if (fsync(descriptor()) != 0) {
      fail_on_file("write", path_);
    }
    release_cached_pages(0, 0);
    unfinished_.release();  // NOLINT(bugprone-unused-return-value): the file is to stay
  }

 private:
  struct remove_file {
    void operator()(const char* path) const { unlink(path); }
  };

  /// Locks the file and returns its path, which is then ours to remove.
  [[nodiscard]] const char* claim_path() const {
    if (descriptor() < 0) {
      fail_on_file("create", path_);
    }
    if (!try_to_lock(descriptor()) || was_renamed()) {
      fail("another job is writing '", path_, "'; give each job a path of its own");
    }
    return path_.c_str();
  }

  /// Whether another job published this file between our opening it and our locking it.
  [[nodiscard]] bool was_renamed() const {
    struct stat opened{};
    struct stat named{};
    return fstat(descriptor(), &opened) == 0 &&
           (stat(path_.c_str(), &named) != 0 || named.st_ino != opened.st_ino);
  }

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
      if (fdatasync(descriptor()) != 0) {  // Only clean pages can be released.
        fail_on_file("write", path_);
      }
      release_cached_pages(request.offset, request.memory.size());
    }
  }

  [[noreturn]] void fail_transfer(const io_request& /*request*/, int cause) const override {
    fail_on_file("write", path_, cause == 0 ? ENOSPC : cause);
  }

  std::string path_;
  std::unique_ptr<const char, remove_file> unfinished_;
  /// Where the front buffer will go in the file, and how much of it is filled.
  std::size_t offset_ = 0;
  std::size_t buffered_ = 0;
  double_buffer buffers_;  // It is last, so that its transfer ends before the rest is destroyed.
};

}  // namespace shardstep::detail
