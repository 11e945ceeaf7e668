#pragma once

// system/os.hpp on Linux.

#include <algorithm>
#include <array>
#include <cstdint>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <shardstep/system/cgroup.hpp>
#include <shardstep/system/sizes.hpp>

namespace shardstep::detail::os {

inline constexpr traits this_system{
    .memory_source = "MemAvailable in /proc/meminfo",
    .advice_on_open_files = "the whole system has too many files open, so raise fs.file-max",
    .obstacle_to_sharing = "",
    .longest_transfer = SIZE_MAX};

inline std::string boot_id() { return read_text("/proc/sys/kernel/random/boot_id"); }

inline std::optional<std::size_t> available_memory(const std::string& root) {
  const auto kib = number_after(read_text(root + "/proc/meminfo"), "MemAvailable:");
  return kib ? std::optional{saturating_product(*kib, 1024)} : std::nullopt;
}

inline process_memory memory_in_use() {
  const std::string status = read_text("/proc/self/status");
  const auto bytes = [&](const char* key) { return number_after(status, key).value_or(0) * 1024; };
  return {bytes("VmRSS:"), bytes("VmSize:"), bytes("VmData:")};
}

inline void withhold_from_children(void* start, std::size_t bytes) {
  madvise(start, bytes, MADV_DONTFORK);
}

inline file_system described(const struct statfs& status) {
  constexpr std::uint32_t tmpfs = 0x0102'1994;
  constexpr std::uint32_t ramfs = 0x8584'58f6;
  // NFS, Lustre, GPFS, BeeGFS and CephFS.
  constexpr std::array<std::uint32_t, 5> shared{0x6969, 0x0bd0'0bd0, 0x4750'4653, 0x1983'0326,
                                                0x00c3'6400};
  const auto type = static_cast<std::uint32_t>(status.f_type);
  const std::size_t free_bytes =
      saturating_product(status.f_bavail, static_cast<std::size_t>(status.f_frsize));
  return {.in_memory = type == tmpfs || type == ramfs,
          .is_shared = std::ranges::count(shared, type) > 0,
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

inline timespec time_of_last_write(const struct stat& status) { return status.st_mtim; }
inline timespec time_of_last_change(const struct stat& status) { return status.st_ctim; }

inline int open_nameless_file(const char* folder) {
  return open(folder, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
}

inline bool allocate(int file, index_range range) {
  return fallocate(file, 0, static_cast<off_t>(range.begin), static_cast<off_t>(range.size())) == 0;
}

inline bool is_direct(int file) { return (fcntl(file, F_GETFL) & O_DIRECT) != 0; }

inline bool set_direct(int file, bool direct) {
  const int flags = fcntl(file, F_GETFL);
  const int wanted = direct ? flags | O_DIRECT : flags & ~O_DIRECT;
  return wanted != flags && fcntl(file, F_SETFL, wanted) == 0;
}

inline void stop_reading_ahead(int file) { posix_fadvise(file, 0, 0, POSIX_FADV_RANDOM); }

inline void release_cached_pages(int file, std::size_t offset, std::size_t size) {
  posix_fadvise(file, static_cast<off_t>(offset), static_cast<off_t>(size), POSIX_FADV_DONTNEED);
}

inline bool write_back(int file) { return fdatasync(file) == 0; }
inline bool make_durable(int file) { return fsync(file) == 0; }

}  // namespace shardstep::detail::os
