// What ZeRO asks of streams, memory and the bus. Overlap is proved by stopping one stream at a gate
// and seeing the others finish. Stand-in only.

#include <cstddef>
#include <future>
#include <set>
#include <string>

#include "cuda/gate.hpp"
#include "cuda/on_stand_in.hpp"
#include "cuda/trainer.hpp"
#include "support/catch.hpp"

namespace test::gpu {
namespace {

/// Runs `probe` on each rank after one iteration, and checks the bits of the whole run.
void check_with(const job& run, const std::function<bool(trainer&)>& probe) {
  CAPTURE(name_of(run));
  const auto script = [&](trainer& self) {
    self.iterate();
    require(cudaStreamSynchronize(self.queue()));
    if (!probe(self)) {
      throw std::runtime_error("the probe failed");
    }
    return self.finish();
  };
  on_gpu([&] { CHECK(difference_in_training(run, train(run), script) == none); });
}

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

/// One rank and whole chunks, so that bytes can be counted exactly.
constexpr std::size_t chunk = 512;
constexpr std::size_t parameters = 10 * chunk;
constexpr std::size_t norm_bytes = sizeof(ss::squared_norm);

job counted_job(int stage, offload what) {
  job run = job_at(stage, 1, what);
  run.how.layout = {};
  run.how.layout.add_unit("a", {{.name = "a", .shape = {7 * chunk}}});
  run.how.layout.add_unit("b", {{.name = "b", .shape = {3 * chunk}}});
  run.how.options.offload.chunk_size = chunk;
  return run;
}

TEST_CASE("offload downloads, updates and uploads different chunks at once") {
  // While one direction stands still, the rest of the pipeline fills up, three chunks deep.
  const auto fills = [](const char* stopped, std::size_t down, std::size_t up) {
    check_with(counted_job(2, offload::states), [&](trainer& self) {
      self.forward();
      self.backward();
      stand_in::reset();
      const gate stop(stream_named(stopped, self.queue()));
      auto watcher = std::async(std::launch::async, [&] {
        const bool filled = eventually([&] {
          const stand_in::counters now = stand_in::count();
          return now.bytes_to_host == norm_bytes + 2 * chunk * down &&
                 now.bytes_to_device == 2 * chunk * up;
        });
        stop.open();
        return filled;
      });
      self.step();
      return watcher.get();
    });
  };
  fills("downloads", 3, 0);
  fills("uploads", 6, 3);
}

TEST_CASE("an iteration allocates nothing, and moves 4 bytes a parameter if offloaded") {
  struct traffic {
    offload what;
    std::size_t down;
    std::size_t up;
  };
  // Offloaded weights go up when they are gathered. These few units each have a buffer of their
  // own, and so stay between the passes.
  for (const traffic& expected : {traffic{offload::none, 0, 0},
                                  {offload::states, 2 * parameters, 2 * parameters},
                                  {offload::weights, 2 * parameters, 2 * parameters}}) {
    CAPTURE(expected.what);
    check_with(counted_job(3, expected.what), [&](trainer& self) {
      stand_in::reset();
      self.forward();
      self.backward();
      CHECK(stand_in::count().host_waits + stand_in::count().host_polls == 0);
      self.step();
      const stand_in::counters used = stand_in::count();
      CHECK(used.allocations == 0);
      CHECK(used.pageable_copies == 1);
      CHECK(used.bytes_to_host == norm_bytes + expected.down);
      CHECK(used.bytes_to_device == expected.up);
      return true;
    });
  }
}

TEST_CASE("offload pins exactly what it needs, and takes that off the GPU") {
  constexpr std::size_t ring = 3 * chunk * 2;
  for (const auto& [what, pinned] : {std::pair<offload, std::size_t>{offload::none, 0},
                                     {offload::states, 12 * parameters + 2 * ring},
                                     {offload::weights, 14 * parameters + ring}}) {
    CAPTURE(what);
    const job run = counted_job(3, what);
    on_gpu([&, expected = pinned] {
      const stream queue;
      ss::single_rank alone;
      const stand_in::counters before = stand_in::count();
      const auto held = make_optimizer(run.how, alone, queue);
      const stand_in::counters after = stand_in::count();
      CHECK(after.pinned_bytes - before.pinned_bytes == expected);
      CHECK(held->memory().pinned.total() == expected);
      // Beyond the report, there are only a table of tensors and a partial norm for each stream.
      const std::size_t reported = held->memory().device.total();
      CHECK(after.device_bytes - before.device_bytes >= reported);
      CHECK(after.device_bytes - before.device_bytes <= reported + 2048);
    });
  }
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
