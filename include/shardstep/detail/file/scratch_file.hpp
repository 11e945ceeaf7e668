#pragma once

// The temporary file behind an array that is offloaded to disk.

#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <fcntl.h>
#include <unistd.h>

#include <shardstep/detail/file/folders.hpp>
#include <shardstep/detail/file/io_buffer.hpp>
#include <shardstep/detail/file/open_file.hpp>
#include <shardstep/system/os.hpp>

namespace shardstep::detail {

/// A file of zeros whose disk space is reserved. It has no name, so no other job can open it, and
/// it disappears with its process, however that ends.
class scratch_file final : public open_file {
 public:
  /// Makes the folder if need be. `zeros` is an `io_buffer` that still holds zeros. Its size and
  /// `bytes` are multiples of `io_alignment`.
  scratch_file(std::string folder, std::size_t bytes, bool try_direct, std::span<std::byte> zeros)
      : open_file(create_in(folder)), folder_(std::move(folder)), bytes_(bytes) {
    if (descriptor() < 0) {
      fail_to("create", bytes, errno);
    }
    const int cause = reserve(bytes);
    if (cause != 0 && cause != EOPNOTSUPP && cause != ENOSYS && cause != EINVAL) {
      fail_to("reserve", bytes, cause);
    }
    // Where allocating is not supported, only writing the whole file reserves it. Elsewhere one
    // block is written, to learn now whether direct transfers work.
    set_direct(try_direct);
    for_each_chunk({0, cause == 0 ? io_alignment : bytes}, zeros.size(), [&](index_range chunk) {
      transfer({io_direction::write, chunk.begin, zeros.first(chunk.size())});
    });
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// A write through the page cache can fail after it has returned. This throws if one did.
  void confirm_writes() const {
    if (!is_direct() && !os::write_back(descriptor())) {
      fail_to("write", bytes_, errno);
    }
  }

 private:
  /// Returns a descriptor, or -1 with the cause in `errno`.
  static int create_in(const std::string& folder) {
    try {
      make_folders(folder);
    } catch (const io_error&) {  // NOLINT(bugprone-empty-catch): if it matters, opening fails too
    }
    int number = os::open_nameless_file(folder.c_str());
    if (number < 0) {  // Not every file system has nameless files.
      std::string path = folder + "/shardstep-XXXXXX";
      if (number = mkostemp(path.data(), O_CLOEXEC); number >= 0) {
        unlink(path.c_str());
      }
    }
    return number;
  }

  [[noreturn]] void fail_transfer(const io_request& request, int cause) const override {
    fail_to(request.direction == io_direction::read ? "read" : "write", request.memory.size(),
            cause);
  }

  /// `cause` is an error number, `past_size_limit`, or 0 for a transfer that moved nothing.
  [[noreturn]] void fail_to(std::string_view verb, std::size_t bytes, int cause) const {
    const std::string why = cause == 0 ? "it ends too soon" : describe_errno(cause);
    fail<io_error>(
        "cannot ", verb, " ", format_bytes(bytes), " of an offload file in '", folder_,
        "': ", cause == past_size_limit ? "it is past the file-size limit (ulimit -f)" : why, "; ",
        advice_on(cause, "check that folder and its disk, or choose another"));
  }

  std::string folder_;
  std::size_t bytes_;
};

}  // namespace shardstep::detail
