#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/system/descriptor.hpp>
#include <shardstep/system/memory_limits.hpp>

namespace shardstep::detail {

/// Direct I/O wants addresses, offsets and lengths aligned to the device's blocks or to pages.
/// This is a multiple of both, also where pages are 64 KiB.
inline constexpr std::size_t io_alignment = std::size_t{1} << 16U;

/// Zeroed host memory that is fit for direct I/O, from a resource that promises less.
class io_buffer {
 public:
  io_buffer() = default;
  io_buffer(std::size_t bytes, std::pmr::memory_resource* memory)
      : storage_(footprint(bytes), memory) {
    if (bytes > 0) {
      std::memset(storage_.data(), 0, storage_.size());
      const auto address = reinterpret_cast<std::uintptr_t>(storage_.data());
      aligned_ = storage_.span().subspan(round_up(address, io_alignment) - address, bytes);
    }
  }

  static constexpr std::size_t footprint(std::size_t bytes) {
    return bytes == 0 ? 0 : bytes + io_alignment;
  }

  [[nodiscard]] std::span<std::byte> span() const { return aligned_; }
  [[nodiscard]] std::size_t bytes() const { return storage_.bytes(); }

 private:
  allocation<std::byte> storage_;
  std::span<std::byte> aligned_;
};

enum class io_direction : std::uint8_t { read, write };

/// A file of zeros whose space is reserved, and which has no name: no other job can open it, and it
/// goes when its process does, however that ends. It is never mapped, so no failure is a signal.
class scratch_file {
 public:
  /// `bytes` and the size of `zeros` are multiples of `io_alignment`. Makes the folder if need be.
  scratch_file(std::string folder, std::size_t bytes, bool try_direct, std::span<std::byte> zeros)
      : folder_(std::move(folder)), bytes_(bytes), file_(create()) {
    // Going past this limit raises SIGXFSZ.
    if (bytes > soft_limit(RLIMIT_FSIZE).value_or(SIZE_MAX)) {
      fail_to("reserve", bytes, "it is past the file-size limit (ulimit -f)");
    }
    direct_ = try_direct && start_direct_io(zeros.first(io_alignment));
    reserve(zeros);
  }

  [[nodiscard]] int descriptor() const { return file_.get(); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] bool is_direct() const { return direct_; }

  /// Reads or writes all of `memory`. It, its size and `offset` are aligned.
  void transfer(io_direction direction, std::size_t offset, std::span<std::byte> memory) const {
    while (!memory.empty()) {
      const auto position = static_cast<off_t>(offset);
      const ssize_t moved = direction == io_direction::read
                                ? pread(descriptor(), memory.data(), memory.size(), position)
                                : pwrite(descriptor(), memory.data(), memory.size(), position);
      if (moved > 0) {
        offset += static_cast<std::size_t>(moved);
        memory = memory.subspan(static_cast<std::size_t>(moved));
      } else if (moved == 0 || errno != EINTR) {
        fail_to(direction, memory.size(), moved == 0 ? "it ends too soon" : describe_errno(errno));
      }
    }
  }

  /// Through the page cache, a write can fail after it has returned. This is where that shows.
  void confirm_writes() const {
    if (!direct_ && fdatasync(descriptor()) != 0) {
      fail_to(io_direction::write, bytes_, describe_errno(errno));
    }
  }

  [[noreturn]] void fail_to(io_direction direction, std::size_t bytes,
                            std::string_view cause) const {
    fail_to(direction == io_direction::read ? "read" : "write", bytes, cause);
  }

 private:
  [[noreturn]] void fail_to(std::string_view verb, std::size_t bytes,
                            std::string_view cause) const {
    fail<io_error>("cannot ", verb, " ", format_bytes(bytes), " of an offload file in '", folder_,
                   "': ", cause, "; check that folder and its disk, or choose another");
  }

  [[nodiscard]] int create() const {
    for (std::size_t end = 0; end != std::string::npos;) {
      end = folder_.find('/', end + 1);
      mkdir(folder_.substr(0, end).c_str(), 0777);  // If this matters, opening says why it failed.
    }
    int number = open(folder_.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (number < 0) {  // Not every file system has nameless files.
      std::string path = folder_ + "/shardstep-XXXXXX";
      number = mkostemp(path.data(), O_CLOEXEC);
      if (number < 0) {
        fail_to("create", bytes_, describe_errno(errno));
      }
      unlink(path.c_str());
    }
    return number;
  }

  /// Some file systems accept the flag and refuse the transfers, so one is tried.
  [[nodiscard]] bool start_direct_io(std::span<std::byte> zeros) const {
    const int flags = fcntl(descriptor(), F_GETFL);
    if (fcntl(descriptor(), F_SETFL, flags | O_DIRECT) == 0 &&
        std::cmp_equal(pwrite(descriptor(), zeros.data(), zeros.size(), 0), zeros.size())) {
      return true;
    }
    fcntl(descriptor(), F_SETFL, flags);
    return false;
  }

  void reserve(std::span<std::byte> zeros) const {
    int result = 0;
    do {
      result = fallocate(descriptor(), 0, 0, static_cast<off_t>(bytes_));
    } while (result != 0 && errno == EINTR);
    if (result != 0 && errno != EOPNOTSUPP && errno != ENOSYS) {
      fail_to("reserve", bytes_, describe_errno(errno));
    }
    if (result != 0) {
      for_each_chunk({0, bytes_}, zeros.size(), [&](index_range chunk) {
        transfer(io_direction::write, chunk.begin, zeros.first(chunk.size()));
      });
    }
  }

  std::string folder_;
  std::size_t bytes_;
  owned_descriptor file_;
  bool direct_ = false;
};

}  // namespace shardstep::detail
