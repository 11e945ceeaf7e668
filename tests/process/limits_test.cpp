// Sandboxes and limits that a process may run under. Each is set in a child, for that child alone.

#include <array>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <shardstep/deepspeed/read_config.hpp>

#include "io/calls.hpp"
#include "process/child.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

constexpr const char* cannot_be_set_up = "this limit cannot be set here";

/// Makes every later call of io_uring_enter in this process fail.
bool refuse_io_uring_enter(unsigned error) {
  std::array<sock_filter, 4> filter{{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                     {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, SYS_io_uring_enter},
                                     {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | error},
                                     {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW}}};
  const sock_fprog program{filter.size(), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

void set_limit(decltype(RLIMIT_NOFILE) which, rlim_t value) {
  rlimit limit{};
  getrlimit(which, &limit);
  limit.rlim_cur = value;
  setrlimit(which, &limit);
}

void check_no_difference(const char* limit, const std::string& result) {
  if (result == cannot_be_set_up) {
    WARN("skipped: " << limit << ", since " << result);
  } else {
    CHECK(result == none);
  }
}

TEST_CASE("training goes on with the same bits when io_uring_enter keeps failing") {
  static const outcome expected = train(large_job());
  const bool from_the_start = GENERATE(true, false);
  const unsigned error = GENERATE(as<unsigned>{}, EPERM, EAGAIN);
  const scratch_folder folder;
  check_no_difference(
      "a refused io_uring_enter", in_child([&]() -> std::string {
        if (from_the_start && !refuse_io_uring_enter(error)) {
          return cannot_be_set_up;
        }
        ss::single_rank rank;
        trainer self(in_files(large_job(), folder.path()), rank);
        self.iterate();
        if (!from_the_start &&
            (!self->file_io().starts_with("io_uring") || !refuse_io_uring_enter(error))) {
          return cannot_be_set_up;
        }
        const std::string result = difference(self.finish(), expected);
        return self->file_io().starts_with("plain reads and writes (") ? result : self->file_io();
      }));
}

TEST_CASE("steps, saves and loads need no new thread") {
  const outcome expected = train(large_job());
  check_no_difference(
      "a limit on threads", in_child([&]() -> std::string {
        constexpr uid_t nobody = 65534;  // The limit does not bind root.
        if ((geteuid() == 0 && setuid(nobody) != 0) || access("/dev/shm", W_OK) != 0) {
          return cannot_be_set_up;
        }
        const scratch_folder folder("/dev/shm");  // On tmpfs, io_uring needs workers.
        ss::single_rank rank;
        trainer self(in_files(large_job(), folder.path()), rank);
        set_limit(RLIMIT_NPROC, 0);
        self.iterate();
        load(*self.held, save(*self.held, folder.path()));
        return difference(self.finish(), expected);
      }));
}

TEST_CASE("too many open files names the limit, in every call that opens one") {
  if (std::getenv("UBSAN_OPTIONS") != nullptr) {  // NOLINT(concurrency-mt-unsafe): one thread
    WARN("skipped: a limit of no open files, since UBSan opens a pipe to check each virtual call");
    return;
  }
  const alone here;
  const std::string saved = save(*here, here.folder);
  job unchecked = in_files(job_at(3, 1), here.folder);
  unchecked.how.options.budget.check_machine = false;
  ss::single_rank rank;
  const std::vector<std::function<void()>> calls{
      [&] { save(*here, here.folder); },
      [&] { load(*here, saved); },
      [&] { load_latest(*here, here.folder); },
      [&] { load_weights(*here, saved); },
      [&] { export_weights(*here, here.at("model.safetensors")); },
      [&] { make_optimizer(job_at(3, 1).how, rank); },
      [&] { make_optimizer(unchecked.how, rank); },
      [&] { (void)ss::deepspeed::read_config(saved + "/manifest.json"); }};
  for (const auto& call : calls) {
    const std::string error = in_child([&] {
      set_limit(RLIMIT_NOFILE, 0);
      return error_of(call);
    });
    CHECK_THAT(error, contains("ulimit -n") && !contains("permissions") && !contains("its disk"));
  }
}

TEST_CASE("a file on which a server holds a lease is waited for") {
  alone here;
  const std::string file = here.at("model.safetensors");
  export_weights(*here, file);
  const tensors weights = here.self.snapshot().weights;
  check_no_difference(
      "a lease on a file", in_child([&]() -> std::string {
        static const int server = open(file.c_str(), O_RDWR | O_CLOEXEC);
        // The holder is told when someone opens the file, and gives up the lease a little later.
        static_cast<void>(signal(SIGIO, [](int) { fcntl(server, F_SETLEASE, F_UNLCK); }));
        if (fcntl(server, F_SETLEASE, F_WRLCK) != 0) {
          return cannot_be_set_up;
        }
        here.self->initialize([](auto&&...) {});
        load_weights(*here, file);
        return difference(here.self.snapshot().weights, weights);
      }));
}

TEST_CASE("Slurm's limit on memory counts, even with no cgroup") {
  const auto under = [](const char* name, const char* mib) {
    return in_child([&] {
      // NOLINTBEGIN(concurrency-mt-unsafe): the child has one thread
      setenv(name, mib, 1);
      setenv("SLURM_CPUS_ON_NODE", "2", 1);
      // NOLINTEND(concurrency-mt-unsafe)
      return error_of([] { const alone here(large_job()); });
    });
  };
  CHECK_THAT(under("SLURM_MEM_PER_NODE", "10"),
             contains("Slurm's limit of 10.0 MiB (SLURM_MEM_PER_NODE)"));
  CHECK_THAT(under("SLURM_MEM_PER_CPU", "4"),
             contains("Slurm's limit of 8.0 MiB (SLURM_MEM_PER_CPU)"));
  CHECK(under("SLURM_MEM_PER_NODE", "0") == no_error);
  CHECK(under("SLURM_MEM_PER_NODE", "100000") == no_error);
}

}  // namespace
}  // namespace test
