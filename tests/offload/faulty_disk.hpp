#pragma once

// Injects disk faults, by standing between the library and its system calls.

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace test {

/// The faults of this process's file calls. Transfers through io_uring are not affected.
struct disk_faults {
  /// Longer reads and writes are cut short, and every third is interrupted.
  std::size_t longest_transfer = SIZE_MAX;
  bool refuses_direct_io = false;
  bool has_fallocate = true;
  bool has_nameless_files = true;
  /// Bytes that can be reserved, by fallocate or else by writing.
  std::size_t space = SIZE_MAX;
  /// This read or write, counted from 1, fails with EIO.
  std::size_t failing_transfer = 0;
  /// fdatasync fails, as it does when an earlier write failed in the page cache.
  bool loses_writes = false;
  /// How fallocate fails without `has_fallocate`.
  int fallocate_error = EOPNOTSUPP;
};

/// Applies the faults for as long as it lives.
class faulty_disk {
 public:
  explicit faulty_disk(const disk_faults& faults = {}) { set(faults); }
  faulty_disk(const faulty_disk&) = delete;
  faulty_disk& operator=(const faulty_disk&) = delete;
  ~faulty_disk() { set({}); }

  /// Replaces the faults, and resets the two counts below.
  static void set(const disk_faults& faults);
  static std::size_t transfers();
  /// Transfers whose address, offset or length is no multiple of 64 KiB.
  static std::size_t misaligned_transfers();
};

/// For as long as it lives, writes to a checkpoint's parts wait.
class stalled_disk {
 public:
  stalled_disk();
  stalled_disk(const stalled_disk&) = delete;
  stalled_disk& operator=(const stalled_disk&) = delete;
  ~stalled_disk();
};

/// This process's descriptors of files in `folder`.
std::vector<int> descriptors_in(const std::string& folder);

}  // namespace test
