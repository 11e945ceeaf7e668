// The two runs that dropped_waits.sh makes: one lists the waits between streams, and the other has
// the stand-in ignore one of them. A wait's name is "call.waiter.awaited".

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <string>

#include <pthread.h>

#include "cuda/gate.hpp"
#include "cuda/on_stand_in.hpp"
#include "cuda/trainer.hpp"
#include "support/catch.hpp"

namespace test::gpu {
namespace {

/// Whether to drop the wait of this name. Calls come one at a time.
using wait_visitor = std::function<bool(const std::string& name)>;

/// The name of each stream's thread in a job, such as "1.weights" on rank 1. TSan prints it.
struct stream_threads {
  std::mutex mutex;
  std::map<cudaStream_t, std::string> names{{nullptr, "host"}};
};

void name_this_thread(void* name) {
  pthread_setname_np(pthread_self(), static_cast<const char*>(name));
}

/// Names one rank's waits for as long as it lives, and drops those that `visit` picks.
class named_waits {
 public:
  named_waits(const trainer& self, stream_threads& threads, const wait_visitor& visit) {
    for (cudaStream_t each : stand_in::streams_of_this_thread()) {
      const std::string_view name = stream_names.at(own_.size());
      own_[each] = name;
      std::unique_lock lock(threads.mutex);
      const auto earlier_ranks = std::ranges::count_if(
          threads.names, [&](const auto& other) { return other.second.ends_with(name); });
      std::string& thread = threads.names[each] = std::to_string(earlier_ranks) + "." + own_[each];
      lock.unlock();
      require(cudaLaunchHostFunc(each, name_this_thread, thread.data()));
    }
    own_[nullptr] = "host";
    stand_in::drop_waits([&, this](cudaStream_t waiting, cudaStream_t awaited) {
      const std::scoped_lock lock(threads.mutex);
      // A stream is always in order with itself.
      if (waiting == awaited || !visit(name_of_wait(self, waiting, awaited))) {
        return false;
      }
      static_cast<void>(std::fprintf(stderr, "dropped the wait of %s for %s\n",
                                     threads.names.at(waiting).c_str(),
                                     threads.names.at(awaited).c_str()));
      return true;
    });
  }
  named_waits(const named_waits&) = delete;
  named_waits& operator=(const named_waits&) = delete;
  ~named_waits() { stand_in::drop_waits(nullptr); }

 private:
  std::string name_of_wait(const trainer& self, cudaStream_t waiting, cudaStream_t awaited) {
    if (own_.contains(awaited)) {
      return std::string(self.phase) + "." + own_.at(waiting) + "." + own_.at(awaited);
    }
    // Any collective of two thread ranks waits for the peer to have written, then to have read.
    return ++peer_waits_ % 2 == 1 ? "collective.rank.writer" : "collective.rank.reader";
  }

  std::map<cudaStream_t, std::string> own_;
  int peer_waits_ = 0;
};

std::array<job, 4> jobs_with_waits() {
  return {job_at(3, 2), job_at(1, 2), job_at(2, 1, offload::states), job_at(0, 1)};
}

/// How the job's outcome differs from the CPU's, or `none`.
std::string difference_with(const job& run, std::uint32_t seed, const wait_visitor& visit) {
  const outcome expected = train(run);
  // Late work shows a missing wait in the bits. But TSan remembers only a word's last four
  // accesses, so it misses some races unless the work is prompt.
  stand_in::reset(
      {.timing = seed % 2 == 1 ? stand_in::pace::lazy : stand_in::pace::random, .seed = seed});
  stream_threads threads;
  std::string found = difference_in_training(run, expected, [&](trainer& self) {
    const named_waits waits(self, threads, visit);
    return interrupted(self);
  });
  stand_in::reset();  // Finishes the work that still points into `threads`.
  return found;
}

TEST_CASE("with every wait in place, jobs with detours give the CPU's bits", "[list_waits]") {
  std::map<std::string, std::set<std::size_t>> jobs_of_wait;
  const auto jobs = jobs_with_waits();
  for (std::size_t index = 0; index < jobs.size(); ++index) {
    CAPTURE(name_of(jobs[index]));
    CHECK(difference_with(jobs[index], 1, [&](const std::string& name) {
            jobs_of_wait[name].insert(index);
            return false;
          }) == none);
  }
  for (const auto& [name, indices] : jobs_of_wait) {
    std::string line = "wait " + name;
    for (const std::size_t index : indices) {
      line += " " + std::to_string(index);
    }
    std::puts(line.c_str());
  }
}

TEST_CASE("one job runs without one wait", "[.][dropped_wait]") {
  const char* choice = std::getenv("SHARDSTEP_TEST_DROP_WAIT");  // NOLINT(concurrency-mt-unsafe)
  REQUIRE(choice != nullptr);
  std::string dropped;
  std::size_t index = 0;
  std::uint32_t seed = 0;
  std::istringstream(choice) >> dropped >> index >> seed;
  if (difference_with(jobs_with_waits().at(index), seed,
                      [&](const std::string& name) { return name == dropped; }) != none) {
    static_cast<void>(std::fputs("the bits are wrong\n", stderr));
  }
}

}  // namespace
}  // namespace test::gpu
