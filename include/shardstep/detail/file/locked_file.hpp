#pragma once

// A file that only one job at a time may use.

#include <cerrno>
#include <string>
#include <utility>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <shardstep/detail/file/file_errors.hpp>
#include <shardstep/system/descriptor.hpp>

namespace shardstep::detail {

/// Takes a lock that lasts until the descriptor is closed. Returns false only if someone else holds
/// it: on a file system without locks, we can only go on.
inline bool try_to_lock(int file) {
  return flock(file, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

/// Creates a file if need be, and tries to lock it. The holder of the lock removes the file again,
/// unless it is kept.
class locked_file {
 public:
  /// NFS grants an exclusive lock only on a file that is open for writing.
  explicit locked_file(std::string path)
      : path_(std::move(path)),
        file_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)) {
    if (file_.get() < 0) {
      fail_on_file("create", path_);
    }
    is_held_ = try_to_lock(file_.get()) && has_its_name();
  }

  locked_file(const locked_file&) = delete;
  locked_file& operator=(const locked_file&) = delete;

  ~locked_file() {
    if (is_held_ && !is_kept_) {
      unlink(path_.c_str());
    }
  }

  [[nodiscard]] bool is_held() const { return is_held_; }
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] int descriptor() const { return file_.get(); }
  void keep() { is_kept_ = true; }

 private:
  /// The last holder may have renamed or removed the file between our opening and our locking it.
  [[nodiscard]] bool has_its_name() const {
    struct stat opened{};
    struct stat named{};
    return fstat(file_.get(), &opened) != 0 ||
           (stat(path_.c_str(), &named) == 0 && named.st_ino == opened.st_ino);
  }

  std::string path_;
  owned_descriptor file_;
  bool is_held_ = false;
  bool is_kept_ = false;
};

}  // namespace shardstep::detail
