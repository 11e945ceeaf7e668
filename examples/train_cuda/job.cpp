#include "job.hpp"

#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

namespace train_cuda {
namespace {

namespace fs = std::filesystem;

struct launcher_variables {
  const char* rank;
  const char* ranks;
  const char* local_rank;
};

// Slurm is last, because the others can run inside its steps.
constexpr std::array<launcher_variables, 4> launchers{{
    {"RANK", "WORLD_SIZE", "LOCAL_RANK"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
}};

std::optional<int> number_in(const char* variable) {
  const char* const value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): no threads yet
  if (value == nullptr) {
    return std::nullopt;
  }
  const char* const last = value + std::string_view(value).size();
  int number = 0;
  const auto [end, error] = std::from_chars(value, last, number);
  if (error != std::errc{} || end != last || number < 0) {
    throw std::invalid_argument(std::string(variable) + " is '" + value +
                                "'; give a whole number from 0, or unset it");
  }
  return number;
}

/// The whole life of a forked process, which must not return or throw into its parent's code.
[[noreturn]] void be_worker(const std::function<int(const seat&)>& work,
                            const seat& mine) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const int status = work(mine);
  std::cout.flush();
  std::_Exit(status);
}

/// Waits for every worker, and tells whether all went well.
bool supervise(std::set<pid_t> workers, bool well) {
  while (!workers.empty()) {
    if (!well) {
      for (const pid_t worker : workers) {
        kill(worker, SIGKILL);
      }
    }
    int status = 0;
    const pid_t ended = wait(&status);
    if (ended < 0 && errno != EINTR) {
      return false;
    }
    if (workers.erase(ended) == 1 && status != 0) {
      if (well && WIFSIGNALED(status)) {
        std::cerr << "train_cuda: a rank died of signal " << WTERMSIG(status) << '\n';
      }
      well = false;
    }
  }
  return well;
}

}  // namespace

std::optional<seat> seat_from_launcher(const fs::path& id_file) {
  for (const launcher_variables& names : launchers) {
    const std::optional<int> rank = number_in(names.rank);
    const std::optional<int> ranks = number_in(names.ranks);
    if (!rank || !ranks) {
      continue;
    }
    if (*rank >= *ranks) {
      throw std::invalid_argument(std::string(names.rank) + " is " + std::to_string(*rank) +
                                  "; it must be below " + names.ranks + ", which is " +
                                  std::to_string(*ranks));
    }
    if (*ranks > 1 && id_file.empty()) {
      throw std::invalid_argument("under a launcher, give --id-file: a new path that all " +
                                  std::to_string(*ranks) + " ranks can read");
    }
    return seat{*rank, *ranks, number_in(names.local_rank).value_or(*rank), id_file};
  }
  return std::nullopt;
}

int run_workers(int ranks, const std::function<int(const seat&)>& work) {
  std::string folder = fs::temp_directory_path() / "train_cuda.XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot make " + folder);
  }
  std::cout.flush();
  std::set<pid_t> workers;
  bool started = true;
  for (int rank = 0; rank < ranks && started; ++rank) {
    const pid_t worker = fork();
    if (worker == 0) {
      be_worker(work, {rank, ranks, rank, fs::path(folder) / "id"});
    }
    started = worker > 0;
    if (started) {
      workers.insert(worker);
    } else {
      std::cerr << "train_cuda: cannot start a process for rank " << rank << '\n';
    }
  }
  const bool well = supervise(workers, started);
  fs::remove_all(folder);
  return well ? 0 : 1;
}

void write_id(const fs::path& file, std::span<const std::byte> id) {
  if (fs::exists(file)) {
    throw std::invalid_argument(file.string() + " exists; remove it, or give another --id-file");
  }
  const fs::path partial = file.string() + ".partial";
  std::ofstream out(partial, std::ios::binary);
  out.write(reinterpret_cast<const char*>(id.data()), std::ssize(id));
  out.close();
  if (!out) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + file.string());
  }
  fs::rename(partial, file);
}

void wait_for_id(const fs::path& file, std::span<std::byte> id,
                 std::chrono::duration<double> timeout) {
  // Counting the naps leaves out any time for which the job is suspended.
  constexpr std::chrono::milliseconds nap{20};
  for (int naps = 0; !std::ifstream(file, std::ios::binary)
                          .read(reinterpret_cast<char*>(id.data()), std::ssize(id));
       ++naps) {
    if (naps * nap > timeout) {
      throw std::runtime_error("rank 0 left no id in " + file.string() +
                               " in time; check that all ranks see that path, or raise --timeout");
    }
    std::this_thread::sleep_for(nap);
  }
}

}  // namespace train_cuda
