#pragma once

// system/os.hpp on macOS.

#include <algorithm>
#include <array>
#include <cerrno>

#include <fcntl.h>
#include <mach/mach.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <shardstep/system/sizes.hpp>

namespace shardstep::detail::os {

inline constexpr traits this_system{
    .memory_source = "free, file-backed and purgeable pages in vm_stat",
    .advice_on_open_files = "the whole system has too many files open, so raise kern.maxfiles",
    .obstacle_to_sharing = "macOS has no nameless files for processes to share",
    // A transfer of more than INT_MAX bytes is refused, where Linux would cut it short.
    .longest_transfer = std::size_t{1} << 30U};

inline std::string boot_id() {
  std::array<char, 64> id{};
  std::size_t size = id.size() - 1;
  return sysctlbyname("kern.bootsessionuuid", id.data(), &size, nullptr, 0) == 0 ? id.data() : "";
}

inline std::optional<std::size_t> available_memory(const std::string& /*root*/) {
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t words = HOST_VM_INFO64_COUNT;
  const host_t host = mach_host_self();
  const kern_return_t result =
      host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &words);
  mach_port_deallocate(mach_task_self(), host);
  if (result != KERN_SUCCESS) {
    return std::nullopt;
  }
  // Pages that were read ahead are counted both as free and as file-backed.
  const std::size_t unused = pages.free_count - std::min(pages.free_count, pages.speculative_count);
  return (unused + pages.external_page_count + pages.purgeable_count) * vm_kernel_page_size;
}

inline process_memory memory_in_use() {
  mach_task_basic_info_data_t task{};
  mach_msg_type_number_t words = MACH_TASK_BASIC_INFO_COUNT;
  task_info(mach_task_self(), MACH_TASK_BASIC_INFO, reinterpret_cast<task_info_t>(&task), &words);
  // The kernel holds all mappings against the data-size limit too.
  return {task.resident_size, task.virtual_size, task.virtual_size};
}

inline void withhold_from_children(void* start, std::size_t bytes) {
  minherit(start, bytes, VM_INHERIT_NONE);
}

inline file_system described(const struct statfs& status) {
  const std::string_view type = status.f_fstypename;
  const std::size_t free_bytes = saturating_product(status.f_bavail, status.f_bsize);
  return {.in_memory = type == "tmpfs",
          .is_shared = type == "nfs",
          .free_bytes = status.f_blocks > 0 ? std::optional{free_bytes} : std::nullopt};
}

inline std::optional<file_system> file_system_of(const std::string& path) {
  struct statfs status{};
  return statfs(path.c_str(), &status) == 0 ? std::optional{described(status)} : std::nullopt;
}

inline std::optional<file_system> file_system_of(int file) {
  struct statfs status{};
  return fstatfs(file, &status) == 0 ? std::optional{described(status)} : std::nullopt;
}

inline timespec time_of_last_write(const struct stat& status) { return status.st_mtimespec; }
inline timespec time_of_last_change(const struct stat& status) { return status.st_ctimespec; }

inline int open_nameless_file(const char* /*folder*/) {
  errno = EOPNOTSUPP;
  return -1;
}

/// Whether a failed `fcntl` is one that the file system lacks. Here ENOTSUP is not EOPNOTSUPP.
inline bool is_unsupported(int cause) {
  return cause == ENOTSUP || cause == EOPNOTSUPP || cause == ENOTTY || cause == EINVAL;
}

/// F_PREALLOCATE adds space after all that a file has, so `range` must start at the file's end.
inline bool allocate(int file, index_range range) {
  fstore_t wanted{};
  wanted.fst_flags = F_ALLOCATEALL;
  wanted.fst_posmode = F_PEOFPOSMODE;
  wanted.fst_length = static_cast<off_t>(range.size());
  if (fcntl(file, F_PREALLOCATE, &wanted) == -1) {
    errno = is_unsupported(errno) ? EOPNOTSUPP : errno;
    return false;
  }
  return ftruncate(file, static_cast<off_t>(range.end)) == 0;
}

/// F_NOCACHE promises nothing: the kernel may still put a transfer through the cache, and does so
/// with one that is not aligned. So no file counts as direct, and the flag never has to come off.
inline bool is_direct(int /*file*/) { return false; }

inline bool set_direct(int file, bool direct) {
  if (direct) {
    fcntl(file, F_NOCACHE, 1);
  }
  return false;
}

inline void stop_reading_ahead(int file) { fcntl(file, F_RDAHEAD, 0); }

/// There is no such call for a descriptor. F_NOCACHE has kept the pages out instead.
inline void release_cached_pages(int /*file*/, std::size_t /*offset*/, std::size_t /*size*/) {}

inline bool write_back(int file) { return fsync(file) == 0; }

/// `fsync` leaves the data in the drive's own cache, but it is all that some file systems have.
inline bool make_durable(int file) {
  return fcntl(file, F_FULLFSYNC) != -1 || (is_unsupported(errno) && fsync(file) == 0);
}

}  // namespace shardstep::detail::os
