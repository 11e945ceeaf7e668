#pragma once

// The base of the file layer: an open file, and the one loop that reads and writes it.
//
//   offload       file_array (any range), file_ring (a whole pass)    on scratch_file
//   checkpoints   file_reader, file_writer                            with a double_buffer
//   both          open_file, io_buffer, io_queue
//
// Files use direct I/O where they can, because the page cache counts against a container's memory.
// They are never mapped, so that a disk's failure is an exception and not a signal.

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>

#include <unistd.h>

#include <shardstep/system/descriptor.hpp>
#include <shardstep/system/memory_limits.hpp>
#include <shardstep/system/os.hpp>

namespace shardstep::detail {

enum class io_direction : std::uint8_t { read, write };

/// A transfer between `memory` and the bytes of a file that start at `offset`.
struct io_request {
  io_direction direction = io_direction::read;
  std::size_t offset = 0;
  std::span<std::byte> memory{};
  /// This many bytes at the end of `memory` lie past the end of the file. They only give a direct
  /// read its aligned length.
  std::size_t padding = 0;

  /// Leaves what is still to do after `bytes` have been transferred.
  void advance(std::size_t bytes) {
    offset += bytes;
    memory = memory.subspan(bytes);
  }
};

/// Owns a file descriptor. Each kind of file derives from it, and words its own errors.
class open_file {
 public:
  explicit open_file(int descriptor) : file_(descriptor) {}
  virtual ~open_file() = default;

  [[nodiscard]] int descriptor() const { return file_.get(); }
  [[nodiscard]] bool is_direct() const { return os::is_direct(descriptor()); }

  /// Carries out all of `request`, or throws `io_error`. Some file systems accept O_DIRECT and then
  /// refuse the transfers; the file then goes through the page cache from here on.
  virtual void transfer(io_request request) const {
    while (request.memory.size() > request.padding) {
      const std::span<std::byte> memory =
          request.memory.first(std::min(request.memory.size(), os::this_system.longest_transfer));
      const auto offset = static_cast<off_t>(request.offset);
      const ssize_t moved = request.direction == io_direction::read
                                ? pread(descriptor(), memory.data(), memory.size(), offset)
                                : pwrite(descriptor(), memory.data(), memory.size(), offset);
      const int cause = moved < 0 ? errno : 0;
      if (moved > 0) {
        request.advance(static_cast<std::size_t>(moved));
      } else if (cause != EINTR && (cause != EINVAL || !set_direct(false))) {
        fail_transfer(request, cause);
      }
    }
  }

 protected:
  static constexpr int past_size_limit = -1;

  /// Turns direct I/O on or off, if the file system allows. Returns whether that changed anything.
  bool set_direct(bool direct) const {  // NOLINT(modernize-use-nodiscard): few callers care
    return os::set_direct(descriptor(), direct);
  }

  /// Reserves disk space for an empty file to have `bytes`. Returns 0, an error number, or
  /// `past_size_limit` if a file of that size would get the process killed by SIGXFSZ.
  [[nodiscard]] int reserve(std::size_t bytes) const {
    if (bytes > soft_limit(RLIMIT_FSIZE).value_or(SIZE_MAX)) {
      return past_size_limit;
    }
    while (!os::allocate(descriptor(), {0, bytes})) {
      if (errno != EINTR) {
        return errno;
      }
    }
    return 0;
  }

 private:
  /// Throws `io_error`. `cause` is an error number, or 0 if the call succeeded but moved nothing.
  [[noreturn]] virtual void fail_transfer(const io_request& request, int cause) const = 0;

  owned_descriptor file_;
};

}  // namespace shardstep::detail
