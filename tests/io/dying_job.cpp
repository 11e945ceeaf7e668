// dying_job threads|mpi|background|exit FOLDER RANK CALL: two ranks save twice, keeping one
// checkpoint. RANK's process prints each call of the second save that changes the disk, and is
// killed before the CALL-th. With `background` or `exit` that save is in the background, and the
// program returns or calls exit without finishing it.

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include <sys/types.h>
#include <unistd.h>

#include "io/calls.hpp"
#include "zero/trainer.hpp"
#ifdef SHARDSTEP_TEST_MPI
#include <shardstep/mpi.hpp>
#endif

// The linker sends the library's calls to the first of each pair.
ssize_t wrapped_pwrite(int file, const void* from, size_t bytes, off_t offset) asm("__wrap_pwrite");
ssize_t real_pwrite(int file, const void* from, size_t bytes, off_t offset) asm("__real_pwrite");
int wrapped_fsync(int file) asm("__wrap_fsync");
int wrapped_mkdir(const char* path, mode_t mode) asm("__wrap_mkdir");
int real_mkdir(const char* path, mode_t mode) asm("__real_mkdir");
int wrapped_rename(const char* from, const char* to) asm("__wrap_rename");
int real_rename(const char* from, const char* to) asm("__real_rename");
int wrapped_unlink(const char* path) asm("__wrap_unlink");
int real_unlink(const char* path) asm("__real_unlink");
int wrapped_rmdir(const char* path) asm("__wrap_rmdir");
int real_rmdir(const char* path) asm("__real_rmdir");

namespace {

namespace fs = std::filesystem;
namespace ss = shardstep;

std::atomic<bool> armed = false;
std::atomic<int> calls_left = 0;

void note(const char* call, const fs::path& path) {
  if (!armed) {
    return;
  }
  if (--calls_left == 0) {
    std::raise(SIGKILL);
  }
  std::printf("%s %s\n", call, path.filename().c_str());
}

fs::path path_of(int file) { return fs::read_symlink("/proc/self/fd/" + std::to_string(file)); }

}  // namespace

ssize_t wrapped_pwrite(int file, const void* from, size_t bytes, off_t offset) {
  const ssize_t half = real_pwrite(file, from, bytes / 2, offset);
  note("write", path_of(file));
  return half < 0 ? half : real_pwrite(file, from, bytes, offset);
}

// A killed process loses nothing for want of a sync, so only the order of these is of interest.
int wrapped_fsync(int file) {
  note("sync", path_of(file));
  usleep(armed ? 1000 : 0);  // So that a program which did not wait would end first.
  return 0;
}

int wrapped_mkdir(const char* path, mode_t mode) {
  note("mkdir", path);
  return real_mkdir(path, mode);
}

int wrapped_rename(const char* from, const char* to) {
  note("rename", from);
  return real_rename(from, to);
}

int wrapped_unlink(const char* path) {
  note("unlink", path);
  return real_unlink(path);
}

int wrapped_rmdir(const char* path) {
  note("rmdir", path);
  return real_rmdir(path);
}

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  const auto work = [&](ss::communicator_ref ranks) {
    test::trainer self(test::short_job(3, 2), ranks);
    self.iterate();
    test::save(*self.held, words.at(2), 1);
    self.iterate();
    if (ranks.rank() == std::stoi(words.at(3))) {
      calls_left = std::stoi(words.at(4));
      armed = true;
    }
    if (words.at(1) == "threads" || words.at(1) == "mpi") {
      test::save(*self.held, words.at(2), 1);
      return;
    }
    test::save_in_background(*self.held, words.at(2));
    if (words.at(1) == "exit") {
      std::exit(0);  // NOLINT(concurrency-mt-unsafe): users' ranks do this too
    }
  };
#ifdef SHARDSTEP_TEST_MPI
  if (words.at(1) == "mpi") {
    ss::run_mpi([&](ss::mpi_communicator& ranks) { work(ranks); });
    return 0;
  }
#endif
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) { work(ranks); });
}
