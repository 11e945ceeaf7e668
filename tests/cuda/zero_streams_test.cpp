// What ZeRO asks of streams, memory and the bus. Overlap is proved by stopping one stream at a gate
// and seeing the others finish. Stand-in only.

#include <cstddef>
#include <future>
#include <memory>
#include <set>
#include <string>

#include "cuda/gate.hpp"
#include "cuda/on_stand_in.hpp"
#include "cuda/probe.hpp"
#include "cuda/trainer.hpp"
#include "io/calls.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace test::gpu {
namespace {

TEST_CASE("a gather runs beside the kernels of the unit before") {
  for (const offload what : {offload::none, offload::weights}) {
    check_with(job_at(3, 2, what), [](trainer& self) {
      self.forward();
      handle current = self->gather(ss::unit_id{0});
      const gate computing(self.queue());
      current.reset();
      const handle next = self->gather(ss::unit_id{1});
      return finishes(stream_named("weights", self.queue()));
    });
  }
}

TEST_CASE("a reduction runs beside the backward pass of the next unit") {
  for (const int stage : all_stages) {
    check_with(job_at(stage, 2), [](trainer& self) {
      cudaStream_t side = stream_named("gradients", self.queue());
      const gate reducing(side);
      self->reduce(self->gradients(ss::unit_id{4}));
      handle next = self->gradients(ss::unit_id{3});
      const bool main_goes_on = finishes(self.queue());

      const gate computing(self.queue());
      reducing.open();
      const bool side_goes_on = finishes(side);
      next.reset();
      self->discard_gradients();
      return main_goes_on && side_goes_on;
    });
  }
}

TEST_CASE("the host queues whole passes without waiting for its stream") {
  for (const int stage : all_stages) {
    check_with(job_at(stage, 2, stage == 3 ? offload::weights : offload::none), [](trainer& self) {
      const gate busy(self.queue());
      self.forward();
      self.backward();
      self->discard_gradients();
      return cudaStreamQuery(self.queue()) == cudaErrorNotReady;
    });
  }
}

TEST_CASE("an optimizer stays on its GPU, whichever thread steps, saves or destroys it") {
  const scratch_folder folder;
  const job run = job_at(3, 1, GENERATE(offload::none, offload::weights));
  const outcome expected = train(run);
  on_gpu([&] {
    // A new thread starts on GPU 0, and must be left there.
    const auto on_new_thread = [](const std::function<void()>& work) {
      CHECK(std::async(std::launch::async, [&] {
              work();
              int gpu = -1;
              require(cudaGetDevice(&gpu));
              return gpu;
            }).get() == 0);
    };
    require(cudaSetDevice(3));
    ss::single_rank alone;
    auto self = std::make_unique<trainer>(run, alone);
    self->forward();
    self->backward();
    on_new_thread([&] {
      self->step();
      load(*self->operator->(), save(*self->operator->(), folder.path()));
      (*self)->gather(ss::unit_id{1});
      (*self)->reduce((*self)->gradients(ss::unit_id{1}));
      (*self)->discard_gradients();
    });
    CHECK(difference(self->finish(), expected) == none);
    on_new_thread([&] { self.reset(); });
    require(cudaSetDevice(0));
  });
}

TEST_CASE("a stream of another GPU than the current one is refused, with the cure") {
  on_gpu([] {
    const stream queue;
    ss::single_rank alone;
    require(cudaSetDevice(1));
    CHECK_THAT(error_of([&] {
                 make_optimizer(job_at(0, 1).how, alone, queue)
                     ->gradients(ss::unit_id{0})
                     ->add(ss::tensor_id{0}, {}, nullptr, 1);
               }),
               contains("cudaSetDevice"));
    require(cudaSetDevice(0));
  });
}

TEST_CASE("a CUDA failure on one rank is an error, and frees nothing in flight") {
  job run = job_at(3, 2, offload::states);
  run.micro_batches = {1};
  std::set<std::string> failed;
  for (std::size_t successes = 0;; successes += 1 + successes / 12) {
    CAPTURE(successes);
    std::string swallowed;
    std::string error;
    on_stand_in({.timing = stand_in::pace::lazy}, [&] {
      error = error_of([&] {
        on_threads(2, [&](ss::communicator_ref ranks) {
          trainer self(run, ranks);
          if (ranks.rank() == 0) {
            stand_in::fail_call_after(successes);
          }
          self.iterate();
          if (ranks.rank() == 0) {
            swallowed = stand_in::take_failed_call();
          }
        });
      });
    });
    const std::string thrown = stand_in::take_failed_call();
    if (thrown.empty()) {
      CHECK(swallowed.empty());
      break;
    }
    CHECK_THAT(error, contains("shardstep: "));
    failed.insert(thrown);
  }
  CHECK(failed.size() >= 6);
}

}  // namespace
}  // namespace test::gpu
