#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <utility>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <shardstep/detail/file/file_errors.hpp>
#include <shardstep/detail/file/streaming.hpp>
#include <shardstep/system/descriptor.hpp>
#include <shardstep/system/sizes.hpp>

namespace shardstep::detail {

/// Takes a lock that ends with the descriptor or its process. False only if someone else has it:
/// where a file system has no locks, there is nothing to do but go on.
inline bool try_to_lock(int file) {
  return flock(file, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

/// A file that is removed again unless it is finished.
class file_writer {
 public:
  /// Creates or empties the file, and reserves the `bytes` that it will have.
  file_writer(std::string path, std::size_t bytes) : file_(std::move(path)), buffers_(bytes) {
    if (bytes > soft_limit(RLIMIT_FSIZE).value_or(SIZE_MAX)) {  // That would raise SIGXFSZ.
      fail<io_error>("cannot write ", format_bytes(bytes), " to '", file_.path,
                     "': that is past the file-size limit; raise it with ulimit -f");
    }
    // If the space cannot be reserved for any other reason, the writes will tell.
    if (ftruncate(file_.get(), 0) != 0 ||
        (fallocate(file_.get(), 0, 0, static_cast<off_t>(bytes)) != 0 &&
         (errno == ENOSPC || errno == EDQUOT))) {
      const int cause = errno;
      fail_on_file(concat("reserve ", format_bytes(bytes), " for"), file_.path, cause);
    }
    set_direct_io(file_.get(), true);
  }

  void append(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const std::span<std::byte> room = buffers_.callers().subspan(waiting_);
      const std::size_t count = std::min(bytes.size(), room.size());
      std::memcpy(room.data(), bytes.data(), count);
      bytes = bytes.subspan(count);
      waiting_ += count;
      if (count == room.size()) {
        send();
      }
    }
  }

  /// Returns once all that was appended is on the disk.
  void finish() {
    send();
    buffers_.swap();
    if (fsync(file_.get()) != 0) {
      fail_on_file("write", file_.path);
    }
    release_cached_pages(file_.get(), {});
    file_.finished = true;
  }

 private:
  struct locked_file {
    explicit locked_file(std::string name)
        : path(std::move(name)),
          descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)) {
      if (get() < 0) {
        fail_on_file("create", path);
      }
      if (!try_to_lock(get()) || was_renamed()) {
        fail("another job is writing '", path, "'; give each job a path of its own");
      }
    }
    locked_file(const locked_file&) = delete;
    locked_file(locked_file&&) = delete;
    locked_file& operator=(const locked_file&) = delete;
    locked_file& operator=(locked_file&&) = delete;
    ~locked_file() {
      if (!finished) {
        unlink(path.c_str());
      }
    }

    [[nodiscard]] int get() const { return descriptor.get(); }

    /// By the job whose lock we have just inherited.
    [[nodiscard]] bool was_renamed() const {
      struct stat opened{};
      struct stat named{};
      return fstat(get(), &opened) == 0 &&
             (stat(path.c_str(), &named) != 0 || named.st_ino != opened.st_ino);
    }

    std::string path;
    owned_descriptor descriptor;
    bool finished = false;
  };

  void send() {
    buffers_.swap();
    buffers_.start([this, offset = sent_, from = buffers_.moving().first(waiting_)] {
      transfer(offset, from);
    });
    sent_ += std::exchange(waiting_, 0);
  }

  void transfer(std::size_t offset, std::span<const std::byte> from) const {
    const bool is_tail = from.size() < buffers_.capacity();
    if (is_tail) {
      set_direct_io(file_.get(), false);
    }
    for (std::size_t done = 0; done < from.size();) {
      const ssize_t moved = pwrite(file_.get(), from.data() + done, from.size() - done,
                                   static_cast<off_t>(offset + done));
      if (moved == 0) {
        errno = ENOSPC;
      }
      if (moved <= 0 && !worth_retrying(file_.get())) {
        fail_on_file("write", file_.path);
      }
      done += static_cast<std::size_t>(std::max<ssize_t>(moved, 0));
    }
    if (!is_tail && !has_direct_io(file_.get())) {
      if (fdatasync(file_.get()) != 0) {  // Only clean pages can be released.
        fail_on_file("write", file_.path);
      }
      release_cached_pages(file_.get(), {offset, offset + from.size()});
    }
  }

  locked_file file_;
  std::size_t sent_ = 0;
  std::size_t waiting_ = 0;
  double_buffer buffers_;
};

}  // namespace shardstep::detail
