// faulty_job threads|mpi|own-mpi FAULT [copying]: a job whose last rank goes wrong. jobs.sh checks
// its end.

#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <sys/wait.h>
#include <unistd.h>

#include "zero/trainer.hpp"
#ifdef SHARDSTEP_TEST_MPI
#include <shardstep/comm/mpi.hpp>
#endif

namespace {

namespace ss = shardstep;
using namespace std::chrono_literals;

void stall() { std::this_thread::sleep_for(1h); }

/// Nearly all the time goes into moving data, so that is where the signal lands.
void stop_during_transfers(ss::communicator_ref ranks, bool guilty) {
  constexpr std::size_t slot = 32U << 20U;
  static std::vector<std::byte> all(slot * static_cast<std::size_t>(ranks.size()));
  if (guilty) {
    std::thread([] {
      std::this_thread::sleep_for(300ms);
      kill(getpid(), SIGSTOP);
    }).detach();
  }
  while (true) {
    ranks.all_gather(std::span{all}.subspan(slot * static_cast<std::size_t>(ranks.rank()), slot),
                     all);
  }
}

/// Every process is stopped for longer than the timeout, while the others wait for the last rank.
void be_suspended(ss::communicator_ref ranks) {
  (void)ss::gather_values(ranks, 0);
  std::jthread scheduler;
  if (ranks.rank() % ranks.ranks_in_process() == 0) {
    scheduler = std::jthread([] {
      std::this_thread::sleep_for(200ms);
      const std::string id = std::to_string(getpid());
      const std::string command = "kill -STOP " + id + "; sleep 2.5; kill -CONT " + id;
      // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread runs a command
      [[maybe_unused]] const int status = std::system(command.c_str());
    });
  }
  for (int naps = 0; ranks.rank() == ranks.size() - 1 && naps < 8; ++naps) {
    std::this_thread::sleep_for(100ms);
  }
  (void)ss::gather_values(ranks, 0);
}

/// In the parent, it throws unless the child ends with `expected`.
bool forks(int expected) {
  const pid_t child = fork();
  int status = 0;
  if (child != 0 &&
      (waitpid(child, &status, 0) < 0 || !WIFEXITED(status) || WEXITSTATUS(status) != expected)) {
    throw std::runtime_error("the child ended with status " + std::to_string(status));
  }
  return child == 0;
}

void work(const std::string& fault, ss::communicator_ref ranks, bool in_place = true) {
  const auto is_mine = [&](const char* name) {
    return fault == name && ranks.rank() == ranks.size() - 1;
  };
  if (fault == "stops-in-transfer") {
    stop_during_transfers(ranks, is_mine("stops-in-transfer"));
  }
  test::job run = test::job_at(3, ranks.size());
  run.how.options.overlap = fault != "no-overlap" && fault != "aborts-from-a-thread";
  run.how.options.share_memory = in_place;
  if (fault == "needs-much") {
    run.how.layout.add_unit("large", {{.name = "large", .shape = {1U << 21U}}});
  }
  test::trainer self(run, ranks);
  if (ranks.rank() == 0) {
    std::cerr << "exchange: " + self->exchange() + "\n";
  }
  self.iterate();
  self.backward(self.unit("head"));
  if (fault == "suspended") {
    be_suspended(ranks);
  }
  // One child goes on training, and is refused. The other destroys all that its parent has built.
  if (is_mine("forks") && !forks(1) && forks(0)) {
    return;
  }
  if (is_mine("aborts-from-a-thread")) {
    std::thread([&] { abort_if_possible(ranks, "a watchdog gave up"); }).join();
    return;
  }
  if (is_mine("throws")) {
    throw std::runtime_error("a bad batch");
  }
  if (is_mine("returns")) {
    return;
  }
  if (is_mine("stalls") || is_mine("stalls-and-others-return")) {
    stall();
  }
  if (fault == "stalls-and-others-return") {
    test::error_of([&] { self.step(); });
    return;
  }
  if (is_mine("stops") || is_mine("is-killed")) {
    kill(getpid(), fault == "stops" ? SIGSTOP : SIGKILL);
  }
  self.backward(self.unit(is_mine("strays") ? "embedding" : "block"));
  self.step();
  if (is_mine("stalls-at-the-end")) {
    stall();
  }
}

#ifdef SHARDSTEP_TEST_MPI
/// As a trainer that starts MPI itself, without threads, and finalizes it whatever happens.
int with_own_mpi(const std::string& fault, std::chrono::seconds timeout) {
  MPI_Init(nullptr, nullptr);
  ss::mpi_communicator ranks(MPI_COMM_WORLD, {.timeout = timeout});
  const std::string error = test::error_of([&] { work(fault, ranks); });
  std::cerr << error << '\n';
  MPI_Finalize();
  return error == test::no_error ? 0 : 1;
}
#endif

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  const std::string& fault = words.at(2);
  const bool waits = fault == "suspended" || (fault.starts_with("st") && fault != "strays");
  const std::chrono::seconds timeout = waits ? 2s : 1h;
  const auto as_rank = [&](ss::communicator_ref ranks) {
    work(fault, ranks, words.back() != "copying");
  };
#ifdef SHARDSTEP_TEST_MPI
  if (words[1] == "own-mpi") {
    return with_own_mpi(fault, timeout);
  }
  if (words[1] == "mpi") {
    ss::run_mpi(as_rank, {.timeout = timeout});
    return 0;
  }
#endif
  ss::run_ranks(3, as_rank, {.timeout = timeout});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
