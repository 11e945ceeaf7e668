#pragma once

// The system calls of ZeRO and checkpoints that differ between Linux and macOS. This file states
// their contracts, and os/ has a file for each system. Other headers use only what both have.
//
// A function that returns false, -1 or nothing for a failure leaves the cause in `errno`.

#include <cstddef>
#include <ctime>
#include <optional>
#include <string>
#include <string_view>

#include <sys/stat.h>

#include <shardstep/core/blocks.hpp>

namespace shardstep::detail::os {

/// Bytes of this process, as each kind of limit counts them.
struct process_memory {
  std::size_t resident = 0;
  std::size_t address_space = 0;
  std::size_t data = 0;
};

struct file_system {
  /// Its files take memory.
  bool in_memory = false;
  /// Hosts that mount it see the same inode numbers.
  bool is_shared = false;
  /// What an ordinary user may still write, if it has a size.
  std::optional<std::size_t> free_bytes{};
};

/// What differs between the systems in messages and in limits.
struct traits {
  /// Where `available_memory` comes from.
  std::string_view memory_source;
  /// What to do about ENFILE.
  std::string_view advice_on_open_files;
  /// Why processes cannot map a `shared_file`. It is empty if they can.
  std::string_view obstacle_to_sharing;
  /// The most bytes that may be asked of one `pread` or `pwrite`.
  std::size_t longest_transfer;
};

/// It is the same for all processes on a machine until that restarts. It is empty if unknown.
inline std::string boot_id();

/// What can be allocated without swapping. A system that keeps this in files has them under `root`.
inline std::optional<std::size_t> available_memory(const std::string& root);
/// All are zero if they cannot be read.
inline process_memory memory_in_use();
/// Leaves a mapping out of any child that is forked later.
inline void withhold_from_children(void* start, std::size_t bytes);

inline std::optional<file_system> file_system_of(const std::string& path);
inline std::optional<file_system> file_system_of(int file);
inline timespec time_of_last_write(const struct stat& status);
/// This also moves when a file is renamed, or its times are set.
inline timespec time_of_last_change(const struct stat& status);

/// Opens a new file on the file system of `folder`, which never has a name.
inline int open_nameless_file(const char* folder);
/// Allocates the space for a range, and grows the file to its end. EOPNOTSUPP means that this file
/// system cannot.
inline bool allocate(int file, index_range range);

/// Whether transfers are sure to bypass the page cache, so that a write has met any error by the
/// time it returns. Such transfers must be aligned.
inline bool is_direct(int file);
/// Asks for transfers that bypass the page cache, or for ones that need no alignment. Returns
/// whether `is_direct` has changed.
inline bool set_direct(int file, bool direct);
inline void stop_reading_ahead(int file);
/// Drops the clean pages of a range from the page cache. A size of 0 means "to the end".
inline void release_cached_pages(int file, std::size_t offset, std::size_t size);

/// Sends cached writes to the drive, and so learns whether they fail.
inline bool write_back(int file);
/// Returns once a file, or a folder's list of names, would outlast a loss of power.
inline bool make_durable(int file);

}  // namespace shardstep::detail::os

#if defined(__linux__)
#include <shardstep/system/os/linux.ipp>
#elif defined(__APPLE__)
#include <shardstep/system/os/macos.ipp>
#else
#error \
    "shardstep's ZeRO and checkpoints need Linux or macOS; <shardstep/steps.hpp> has the steps alone"
#endif
