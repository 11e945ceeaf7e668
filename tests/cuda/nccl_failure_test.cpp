// Ranks over NCCL that disagree, stall or fail. Stand-in only.

#include <array>
#include <chrono>
#include <cstddef>
#include <functional>
#include <future>
#include <latch>
#include <set>
#include <string>
#include <vector>

#include "cuda/gate.hpp"
#include "cuda/nccl_ranks.hpp"
#include "cuda/on_stand_in.hpp"
#include "cuda/stand_in/nccl_faults.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

using namespace std::chrono_literals;
using communicator = ss::nccl_communicator;

/// Long enough for ranks that are well to meet on a busy machine.
constexpr auto deadline = 1s;
/// The same for ranks that first build an optimizer and train, which is slow under TSan.
constexpr auto training_deadline = 5s;

std::string gather_error(communicator& ranks) {
  return error_of([&] { static_cast<void>(ss::gather_values(ranks, 1.0)); });
}

auto says_aborted() { return contains("aborted its NCCL communicator"); }

TEST_CASE("mismatched calls are named on every rank, and never reach NCCL") {
  const auto check = [](const char* word, const std::function<void(communicator&)>& call) {
    on_gpu([&] {
      for (const std::string& error : on_nccl({.size = 3}, [&](communicator& ranks, ncclComm_t) {
             return ranks.rank() == 2 ? error_of([&] { call(ranks); }) : gather_error(ranks);
           })) {
        CHECK_THAT(error, contains("communication_error") && contains("rank 2") &&
                              contains("all_gather") && contains(word));
      }
    });
  };
  check("broadcast", [](communicator& ranks) { ranks.broadcast({}, 0); });
  check("4 bytes", [](communicator& ranks) { static_cast<void>(ss::gather_values(ranks, 1.0F)); });
}

TEST_CASE("bad arguments are refused, and leave the communicator alive") {
  on_gpu([] {
    const auto errors = on_bare_nccl({.size = 1}, [](ncclComm_t comm, int /*rank*/) {
      std::string all = error_of([] { const communicator ranks(nullptr); });
      all += error_of([&] { const communicator ranks(comm, {.timeout = 0s}); });
      require(cudaSetDevice(1));
      all += error_of([&] { const communicator ranks(comm); });
      ncclCommDestroy(comm);
      return all;
    });
    CHECK_THAT(errors[0],
               contains("is null") && contains("timeout") && contains("cudaSetDevice(0)"));
  });
}

TEST_CASE("at the deadline the communicator is aborted, and every later call says so") {
  on_gpu([] {
    std::latch told(1);
    const auto errors = on_nccl({.timeout = deadline}, [&](communicator& ranks, ncclComm_t comm) {
      if (ranks.rank() == 1) {
        told.wait();
        return std::string{};
      }
      const std::string first = gather_error(ranks);
      told.count_down();
      const bool aborted = ranks.aborted() && stand_in::was_aborted(comm);
      return aborted && gather_error(ranks) == first ? first : "not aborted, or forgotten";
    });
    CHECK_THAT(errors[0], says_aborted() && contains("communication_error") &&
                              contains("rank 1 did not join the others within 1 s") &&
                              contains("timeout"));
  });
}

TEST_CASE("a rank that has left is named at once") {
  const int leaver = GENERATE(0, 1);
  on_gpu([&] {
    const auto errors = on_nccl({.timeout = 1h}, [&](communicator& ranks, ncclComm_t) {
      return ranks.rank() == leaver ? std::string{} : gather_error(ranks);
    });
    CHECK_THAT(errors[0] + errors[1],
               contains("rank " + std::to_string(leaver) + " has already finished"));
  });
}

/// Runs three iterations on three ranks, so that they agree on the order, and then `script`.
std::vector<std::string> after_agreeing(std::chrono::seconds timeout,
                                        const std::function<void(gpu::trainer&, int)>& script) {
  job run = gpu::job_at(3, 3);
  run.micro_batches.assign(4, 1);
  return on_nccl({.size = 3, .timeout = timeout}, [&](communicator& ranks, ncclComm_t) {
    gpu::trainer self(run, ranks);
    for (int iteration = 0; iteration < 3; ++iteration) {
      self.iterate();
    }
    const std::string error = error_of([&] { script(self, ranks.rank()); });
    return error + " after " + std::to_string(self->step_count());
  });
}

TEST_CASE("in the agreed order a host queues whole passes without hearing from any other") {
  on_gpu([] {
    std::latch first_has_queued(1);
    CHECK(after_agreeing(60s, [&](gpu::trainer& self, int rank) {
            if (rank != 0) {
              first_has_queued.wait();
            }
            // A first rank that waited for the others fails at the deadline, and still frees them.
            static_cast<void>(error_of([&] {
              self.forward();
              self.backward();
            }));
            if (rank == 0) {
              first_has_queued.count_down();
            }
            self.step();
          }) == std::vector(3, std::string{no_error} + " after 4"));
  });
}

TEST_CASE("a rank that leaves the agreed order is named, and none of its calls reaches NCCL") {
  on_gpu([] {
    for (const std::string& error : after_agreeing(1h, [](gpu::trainer& self, int rank) {
           if (rank == 2) {
             self->gather(ss::unit_id{3});
           }
           self.iterate();
         })) {
      CHECK_THAT(error, contains("rank 2 is gathering") && contains("while rank 0 is gathering") &&
                            contains("after 3"));
    }
  });
}

TEST_CASE(
    "a rank that strays is named long before the deadline, though the others are blocked in CUDA") {
  on_gpu([] {
    std::latch queued(2);
    const auto errors = after_agreeing(1h, [&](gpu::trainer& self, int rank) {
      if (rank == 1) {
        queued.wait();
        self->gather(ss::unit_id{3});
      } else {
        self.forward();
        queued.count_down();
        require(cudaStreamSynchronize(self.queue()));
        self.backward();
      }
      self.step();
    });
    for (const std::string& error : errors) {
      CHECK_THAT(error, contains("rank 1 made another call") && contains("after 3"));
    }
    CHECK_THAT(errors[1], contains("rank 1 was gathering"));
  });
}

TEST_CASE("after an abort even a local gather throws, since the weights may be half sent") {
  on_gpu([] {
    for (const std::string& error : on_nccl({}, [](communicator& ranks, ncclComm_t) {
           gpu::trainer self(gpu::job_at(1, 2), ranks);
           self.iterate();
           require(cudaStreamSynchronize(self.queue()));
           (void)ss::gather_values(ranks, 0);
           ranks.abort("as a watchdog does");
           return error_of([&] { self->gather(ss::unit_id{0}); });
         })) {
      CHECK_THAT(error, says_aborted());
    }
  });
}

TEST_CASE("the watchdog frees a host that is blocked in CUDA, and names the rank that stalled") {
  const int stalled = GENERATE(0, 2);
  on_gpu([&] {
    std::latch freed(2);
    for (const std::string& error :
         after_agreeing(training_deadline, [&](gpu::trainer& self, int rank) {
           if (rank == stalled) {
             freed.wait();
           } else {
             self.forward();
             require(cudaStreamSynchronize(self.queue()));
             freed.count_down();
           }
           self.backward();
           self.step();
         })) {
      CHECK_THAT(error, says_aborted() &&
                            contains("rank " + std::to_string(stalled) + " did not join") &&
                            contains("after 3"));
    }
  });
}

TEST_CASE("a host queues only so many collectives ahead of its GPU, and waits under the deadline") {
  on_gpu([] {
    const auto results =
        on_nccl({.size = 1, .timeout = deadline}, [](communicator& ranks, ncclComm_t) {
          const stream queue;
          const gate stuck(queue);
          const device_bytes byte = allocate_on_device(1);
          int queued = 0;
          const std::string error = error_of([&] {
            for (; queued < 1000; ++queued) {
              ranks.run({ss::detail::collective::all_gather, {0, 1, 1}, byte.get(), byte.get(), 1},
                        static_cast<cudaStream_t>(queue));
            }
          });
          stuck.open();
          require(cudaStreamSynchronize(queue));
          return std::to_string(queued) + " " + error;
        });
    CHECK_THAT(results[0],
               Catch::Matchers::StartsWith("64 ") && contains("a GPU or the network is stuck"));
  });
}

TEST_CASE("an asynchronous error ends a wait, for the host's message or for a step") {
  const job run = gpu::job_at(3, 2);
  for (const bool in_step : {false, true}) {
    on_gpu([&] {
      std::latch queued(2);
      for (const std::string& error : on_nccl({}, [&](communicator& ranks, ncclComm_t comm) {
             gpu::trainer self(run, ranks);
             self.forward();
             const gate late(self.queue());
             self.backward();
             queued.arrive_and_wait();
             stand_in::break_network(comm, ncclRemoteError);
             late.open();
             return in_step ? error_of([&] { self.step(); }) : gather_error(ranks);
           })) {
        CHECK_THAT(error, says_aborted() && contains("ncclRemoteError") && contains("network"));
      }
    });
  }
}

TEST_CASE("a peer's stuck GPU ends a step at the deadline, and buffers outlast aborted kernels") {
  const job run = gpu::job_at(2, 2);
  on_gpu([&] {
    stand_in::keep_aborted_kernels(true);
    const auto errors =
        on_nccl({.timeout = training_deadline}, [&](communicator& ranks, ncclComm_t) {
          std::future<void> release;
          gpu::trainer self(run, ranks);
          self.iterate();
          self.forward();
          const gate stuck(self.queue());
          if (ranks.rank() == 0) {
            stuck.open();
          }
          self.backward();
          const std::string error = error_of([&] { self.step(); });
          // Late enough that a destructor which did not wait would have freed something.
          release = std::async(std::launch::async, [] {
            std::this_thread::sleep_for(100ms);
            stand_in::keep_aborted_kernels(false);
          });
          return self->step_count() == 1 ? error : "the step was counted";
        });
    for (const std::string& error : errors) {
      CHECK_THAT(error, says_aborted() && contains("timeout"));
    }
  });
}

TEST_CASE("buffers under a kernel that never exits are left allocated") {
  stand_in::reset();
  const std::size_t before = stand_in::count().device_bytes;
  stand_in::keep_aborted_kernels(true);
  const auto errors = on_bare_nccl({.size = 1}, [](ncclComm_t comm, int /*rank*/) {
    stand_in::break_network(comm, ncclSystemError);
    return error_of([&] { const communicator ranks(comm); });
  });
  const stand_in::counters after = stand_in::count();
  stand_in::keep_aborted_kernels(false);
  stand_in::reset();
  CHECK_THAT(errors[0], says_aborted());
  CHECK(after.frees_in_flight == 0);
  CHECK(after.device_bytes > before);
}

TEST_CASE(
    "a failure of any CUDA or NCCL call is an error, after which the communicator is aborted") {
  std::set<std::string> failed;
  for (std::size_t successes = 0;; ++successes) {
    std::string call;
    std::string error;
    bool aborted = false;
    on_stand_in({.timing = stand_in::pace::eager}, [&] {
      error = on_bare_nccl({.size = 1}, [&](ncclComm_t comm, int /*rank*/) {
        stand_in::fail_call_after(successes);
        std::string thrown = error_of([&] {
          communicator ranks(comm);
          std::array<std::byte, 2> bytes{};
          ranks.all_to_all(std::span{bytes}.first(1), 1, std::span{bytes}.last(1));
          ranks.broadcast(bytes, 0);
        });
        call = stand_in::take_failed_call();
        aborted = stand_in::was_aborted(comm);
        if (!aborted) {
          ncclCommDestroy(comm);
        }
        return thrown;
      })[0];
    });
    CAPTURE(successes, call, error);
    CHECK(aborted == !call.empty());
    CHECK((error == no_error) == call.empty());
    if (call.empty()) {
      break;
    }
    failed.insert(call);
  }
  for (const char* call :
       {"ncclAllGather", "ncclRecv", "ncclGroupEnd", "cudaHostAlloc", "cudaStreamQuery"}) {
    CHECK(failed.contains(call));
  }
}

}  // namespace
}  // namespace test
