// What NCCL allocates, and how its communicators end. Stand-in only.

#include <chrono>
#include <cstddef>
#include <latch>
#include <string>
#include <vector>

#include "cuda/nccl_ranks.hpp"
#include "cuda/on_stand_in.hpp"
#include "support/catch.hpp"

namespace test {
namespace {

using namespace std::chrono_literals;
using communicator = ss::nccl_communicator;

TEST_CASE("NCCL has made all of its connections by the time that an optimizer is built") {
  job run = gpu::job_at(3, 4);
  run.how.options.replicas = GENERATE(1, 2);
  run.how.options.group_size = GENERATE(0, 2);
  run.how.options.reduction = GENERATE(ss::reduction_method::ordered, ss::reduction_method::native);
  on_stand_in({.connection_bytes = 1000}, [&] {
    const auto growth = on_nccl({.size = 4}, [&](communicator& ranks, ncclComm_t) {
      const auto taken_by_all = [&] {
        (void)ss::gather_values(ranks, 0);
        const std::size_t bytes = stand_in::count().device_bytes;
        (void)ss::gather_values(ranks, 0);
        return bytes;
      };
      gpu::trainer self(run, ranks);
      const std::size_t at_start = taken_by_all();
      self.finish();
      std::vector<std::byte> message(100'000);
      ranks.broadcast(message, 1);
      ss::detail::send_to_first(ranks, message, 1);
      return std::to_string(taken_by_all() - at_start);
    });
    CHECK(growth == std::vector<std::string>(4, "0"));
  });
}

TEST_CASE(
    "so a job that they leave no room for is refused, and not ended in its first backward pass") {
  // The stand-in's GPUs have 16 GiB between them, and two ranks make twelve connections.
  job run = gpu::job_at(2, 2);
  run.how.options.budget.gpu_reserve = std::size_t{8} << 30U;
  on_stand_in({.connection_bytes = std::size_t{1} << 30U}, [&] {
    for (const std::string& error : on_nccl({}, [&](communicator& ranks, ncclComm_t) {
           return error_of([&] { const gpu::trainer self(run, ranks); });
         })) {
      CHECK_THAT(error, contains("does not fit") && contains("free memory of GPU"));
    }
  });
}

TEST_CASE("a GPU that is too full even for NCCL's trials is refused, and the communicator lives") {
  job run = gpu::job_at(2, 2);
  run.how.layout.add_unit("large", {{.name = "large", .shape = {20'000'000}}});
  // The ranks' first collectives leave 64 MiB of the stand-in's 16 GiB.
  on_stand_in({.connection_bytes = (std::size_t{8} << 30U) - (std::size_t{32} << 20U)}, [&] {
    for (const std::string& error : on_nccl({}, [&](communicator& ranks, ncclComm_t) {
           const stream queue;
           const std::string refusal =
               error_of([&] { gpu::make_optimizer(run.how, ranks, queue); });
           return ranks.aborted() ? "aborted" : refusal;
         })) {
      CHECK_THAT(error, contains("does not fit"));
    }
  });
}

TEST_CASE("a rank that dies in mid-reduction does not leave the others blocked inside a launch") {
  job run = gpu::job_at(2, 2);
  run.how.layout.add_unit("many rounds", {{.name = "many rounds", .shape = {20'000}}});
  run.micro_batches.assign(4, 1);
  on_stand_in({.queue_depth = 8}, [&] {
    const auto errors = on_nccl({.timeout = 1h}, [&](communicator& ranks, ncclComm_t) {
      gpu::trainer self(run, ranks);
      for (int iteration = 0; iteration < 3; ++iteration) {
        self.iterate();
      }
      self.forward();
      // The reduction fails some rounds in. From then on the rank is as silent as a dead one.
      if (ranks.rank() == 1) {
        stand_in::fail_call_after(100);
      }
      const std::string error = error_of([&] { self.backward(); });
      return error + " in " + std::string(self.phase);
    });
    CHECK_THAT(errors[0], contains("rank 1") && contains("aborted") && contains("in reduce"));
    CHECK_THAT(errors[1], contains("in reduce"));
  });
}

TEST_CASE("an abort during a split also ends the communicator that the split still makes") {
  on_gpu([] {
    std::latch gave_up(1);
    const auto errors =
        on_nccl({.timeout = 1s, .blocking = false}, [&](communicator& ranks, ncclComm_t) {
          if (ranks.rank() == 1) {
            gave_up.wait();
            return std::string{};
          }
          const std::string error =
              error_of([&] { ranks.prepare({0, 2, 1}, ss::detail::collective::all_gather, 1); });
          gave_up.count_down();
          return error;
        });
    CHECK_THAT(errors[0], contains("aborted its NCCL communicator"));
  });
}

TEST_CASE(
    "a rank that leaves alone does not wait for ever to destroy the replicas' communicators") {
  job run = gpu::job_at(3, 4);
  run.how.options.replicas = 2;
  on_gpu([&] {
    std::latch has_left(1);
    const auto errors = on_bare_nccl({.size = 4}, [&](ncclComm_t comm, int rank) {
      {
        communicator ranks(comm, {.timeout = 5s});
        static_cast<void>(gpu::trainer(run, ranks));
        if (rank != 1) {
          has_left.wait();
        }
      }
      if (rank == 1) {
        has_left.count_down();
      }
      ncclCommDestroy(comm);
      return std::string{"left"};
    });
    CHECK(errors == std::vector<std::string>(4, "left"));
  });
}

}  // namespace
}  // namespace test
