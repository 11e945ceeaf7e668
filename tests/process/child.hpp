#pragma once

#include <array>
#include <cstddef>
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>

#include <sys/wait.h>
#include <unistd.h>

#include "io/alone.hpp"

namespace test {

/// What `work` returns or throws in a forked child, or the signal that ended it. A child that hangs
/// is ended by SIGALRM.
inline std::string in_child(const std::function<std::string()>& work) {
  std::array<int, 2> ends{};
  const pid_t child = pipe(ends.data()) == 0 ? fork() : -1;
  if (child < 0) {
    throw std::runtime_error("cannot fork");
  }
  if (child == 0) {
    alarm(120);
    std::string result;
    try {
      result = work();
    } catch (const std::exception& thrown) {
      result = thrown.what();
    }
    _exit(write(ends[1], result.data(), result.size()) < 0 ? 1 : 0);
  }
  close(ends[1]);
  std::string result;
  for (char letter = 0; read(ends[0], &letter, 1) == 1;) {
    result += letter;
  }
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  return status == 0 ? result : "the child ended with status " + std::to_string(status);
}

/// One rank at stage 3, with arrays that take several chunks and more than one thread.
inline job large_job() {
  job run = job_with({{.name = "w", .shape = {1'200'003}}});
  run.micro_batches = {1, 1};
  return run;
}

inline job in_files(job run, const std::string& folder) {
  run.how.options.offload = ss::offload_options::to(ss::tier::disk, ss::zero<3>{}, folder);
  return run;
}

}  // namespace test
