#pragma once

// Memory that several processes of one host map: a file in /dev/shm that never has a name. So it
// goes with the last process that maps it, however the job ends.

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/system/descriptor.hpp>
#include <shardstep/system/memory_limits.hpp>
#include <shardstep/system/os.hpp>

namespace shardstep::detail {

inline constexpr const char* shared_folder = "/dev/shm";

/// Why `bytes` of shared memory are not to be had for so many processes; empty if they are. MPI
/// keeps sparse files in the same folder, and dies of SIGBUS if it finds no room to fill them.
inline std::string shortage_of_shared_memory(std::size_t bytes, std::size_t processes) {
  constexpr std::size_t left_for_mpi = std::size_t{16} << 20U;
  if (!os::this_system.obstacle_to_sharing.empty()) {
    return std::string(os::this_system.obstacle_to_sharing);
  }
  const folder_limits folder = current_folder_limits(shared_folder);
  if (!folder.in_memory) {
    return concat(shared_folder, " is not a folder in memory");
  }
  const std::size_t needed = saturating_sum(bytes, processes * left_for_mpi);
  for (const memory_limit& limit : folder.limits) {
    if (needed > limit.available) {
      return concat("sharing takes ", format_bytes(needed), " of ", shared_folder, ", which has ",
                    format_bytes(limit.available), " free (in Docker, raise --shm-size)");
    }
  }
  return {};
}

/// Its members throw `resource_error`, whose message is a cause that can follow "because".
class shared_file {
 public:
  /// How another process finds the file, while the one that made it still has it open.
  struct address {
    std::int64_t process = 0;
    std::int64_t descriptor = 0;
    std::uint64_t device = 0;
    std::uint64_t inode = 0;
  };

  /// Makes a file of zeros, none of which is reserved yet.
  explicit shared_file(std::size_t bytes)
      : file_(os::open_nameless_file(shared_folder)), bytes_(bytes) {
    check(file_.get() >= 0, "make a file in");
    require_size_allowed();
    check(ftruncate(file_.get(), static_cast<off_t>(bytes)) == 0, "grow a file in");
  }

  /// Opens another process's file.
  shared_file(const address& other, std::size_t bytes) : file_(open_at(other)), bytes_(bytes) {
    check(file_.get() >= 0, "open rank 0's file in");
    require_size_allowed();
  }

  [[nodiscard]] address where() const {
    struct stat status{};
    check(fstat(file_.get(), &status) == 0, "look at a file in");
    return {getpid(), file_.get(), static_cast<std::uint64_t>(status.st_dev), status.st_ino};
  }

  /// Allocates the pages of a range now. Touching one that the folder has no room for is SIGBUS.
  void reserve(index_range range) const {
    // A signal undoes a whole call, so short calls get through where a long one never might.
    for_each_chunk(range, std::size_t{1} << 22U, [&](index_range part) {
      while (!os::allocate(file_.get(), part)) {
        check(errno == EINTR, "reserve memory in");
      }
    });
  }

  /// The mapping outlives this object. A forked child does not inherit it, so the child can neither
  /// change its parent's arrays nor keep them in memory.
  [[nodiscard]] std::shared_ptr<std::byte> map() const {
    void* start = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
    check(start != MAP_FAILED, "map a file in");
    os::withhold_from_children(start, bytes_);
    return {static_cast<std::byte*>(start),
            [size = bytes_](std::byte* memory) { munmap(memory, size); }};
  }

 private:
  /// In another container the same process id is someone else's, whose files must not be opened.
  static int open_at(const address& other) {
    const std::string path = concat("/proc/", other.process, "/fd/", other.descriptor);
    if (identity_of(path) != concat(other.device, ":", other.inode)) {
      throw resource_error(
          "the ranks cannot see each other's files in /proc, as in separate containers");
    }
    return open(path.c_str(), O_RDWR | O_CLOEXEC, 0);
  }

  /// Past that limit the process would be killed by SIGXFSZ.
  void require_size_allowed() const {
    if (bytes_ > soft_limit(RLIMIT_FSIZE).value_or(SIZE_MAX)) {
      throw resource_error(concat("sharing takes a file of ", format_bytes(bytes_),
                                  ", which is past the file-size limit (ulimit -f)"));
    }
  }

  static void check(bool succeeded, const char* action) {
    if (!succeeded) {
      throw resource_error(
          concat("a rank cannot ", action, " ", shared_folder, ": ", describe_errno(errno)));
    }
  }

  owned_descriptor file_;
  std::size_t bytes_;
};

}  // namespace shardstep::detail
