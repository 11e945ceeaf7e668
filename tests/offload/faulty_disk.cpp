#include "offload/faulty_disk.hpp"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <mutex>
#include <system_error>

#include <fcntl.h>
#include <unistd.h>

// With --wrap, the linker sends the library's calls to `wrapped_*`, and `real_*` to the C library.
ssize_t wrapped_pread(int file, void* to, size_t bytes, off_t offset) asm("__wrap_pread");
ssize_t real_pread(int file, void* to, size_t bytes, off_t offset) asm("__real_pread");
ssize_t wrapped_pwrite(int file, const void* from, size_t bytes, off_t offset) asm("__wrap_pwrite");
ssize_t real_pwrite(int file, const void* from, size_t bytes, off_t offset) asm("__real_pwrite");
int wrapped_fallocate(int file, int mode, off_t offset, off_t bytes) asm("__wrap_fallocate");
int real_fallocate(int file, int mode, off_t offset, off_t bytes) asm("__real_fallocate");
int wrapped_fdatasync(int file) asm("__wrap_fdatasync");
int wrapped_open(const char* path, int flags, mode_t mode) asm("__wrap_open");
int real_open(const char* path, int flags, ...) asm("__real_open");

namespace {

struct disk_state {
  std::mutex mutex;
  test::disk_faults faults;
  std::size_t transfers = 0;
  std::size_t misaligned = 0;
} the_disk;

std::atomic<int> stalls = 0;

int failure(int code) {
  errno = code;
  return -1;
}

bool take_space(std::size_t bytes) {
  const bool has_room = bytes <= the_disk.faults.space;
  the_disk.faults.space -= has_room ? bytes : 0;
  return has_room;
}

/// Counts a transfer. Returns how many of its bytes may move, or -1 with `errno` set.
ssize_t admit(int file, const void* memory, std::size_t bytes, off_t offset, bool writes) {
  const std::scoped_lock lock(the_disk.mutex);
  const test::disk_faults& faults = the_disk.faults;
  const auto all = reinterpret_cast<std::uintptr_t>(memory) | bytes | static_cast<size_t>(offset);
  the_disk.misaligned += all % 65536 == 0 ? 0 : 1;
  if (++the_disk.transfers == faults.failing_transfer) {
    return failure(EIO);
  }
  if (faults.refuses_direct_io && (fcntl(file, F_GETFL) & O_DIRECT) != 0) {
    return failure(EINVAL);
  }
  if (faults.longest_transfer != SIZE_MAX && the_disk.transfers % 3 == 0) {
    return failure(EINTR);
  }
  if (writes && !faults.has_fallocate && !take_space(bytes)) {
    return failure(ENOSPC);
  }
  return static_cast<ssize_t>(std::min(bytes, faults.longest_transfer));
}

}  // namespace

ssize_t wrapped_pread(int file, void* to, size_t bytes, off_t offset) {
  const ssize_t allowed = admit(file, to, bytes, offset, false);
  return allowed < 0 ? allowed : real_pread(file, to, static_cast<size_t>(allowed), offset);
}

ssize_t wrapped_pwrite(int file, const void* from, size_t bytes, off_t offset) {
  while (stalls > 0 &&
         std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file)).extension() ==
             ".safetensors") {
    usleep(200);
  }
  const ssize_t allowed = admit(file, from, bytes, offset, true);
  return allowed < 0 ? allowed : real_pwrite(file, from, static_cast<size_t>(allowed), offset);
}

int wrapped_fallocate(int file, int mode, off_t offset, off_t bytes) {
  const std::scoped_lock lock(the_disk.mutex);
  if (!the_disk.faults.has_fallocate) {
    return failure(the_disk.faults.fallocate_error);
  }
  return take_space(static_cast<size_t>(bytes)) ? real_fallocate(file, mode, offset, bytes)
                                                : failure(ENOSPC);
}

int wrapped_open(const char* path, int flags, mode_t mode) {
  const std::scoped_lock lock(the_disk.mutex);
  const bool refused = (flags & O_TMPFILE) == O_TMPFILE && !the_disk.faults.has_nameless_files;
  return refused ? failure(EOPNOTSUPP) : real_open(path, flags, mode);
}

int wrapped_fdatasync(int /*file*/) {
  const std::scoped_lock lock(the_disk.mutex);
  return the_disk.faults.loses_writes ? failure(EIO) : 0;
}

namespace test {

void faulty_disk::set(const disk_faults& faults) {
  const std::scoped_lock lock(the_disk.mutex);
  the_disk.faults = faults;
  the_disk.transfers = the_disk.misaligned = 0;
}

std::size_t faulty_disk::transfers() {
  const std::scoped_lock lock(the_disk.mutex);
  return the_disk.transfers;
}

std::size_t faulty_disk::misaligned_transfers() {
  const std::scoped_lock lock(the_disk.mutex);
  return the_disk.misaligned;
}

stalled_disk::stalled_disk() { ++stalls; }
stalled_disk::~stalled_disk() { --stalls; }

std::vector<int> descriptors_in(const std::string& folder) {
  const std::string prefix = std::filesystem::canonical(folder).string() + "/";
  std::vector<int> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    if (std::error_code closed; read_symlink(entry.path(), closed).string().starts_with(prefix)) {
      found.push_back(std::stoi(entry.path().filename()));
    }
  }
  return found;
}

}  // namespace test
