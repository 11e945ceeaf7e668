// Offload is a pipeline. Overlap is proved by stopping one stream at a gate and seeing the others
// go on. Stand-in only.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include <shardstep/zero/detail/update/updater.hpp>

#include "cuda/gate.hpp"
#include "cuda/probe.hpp"
#include "support/scratch_folder.hpp"

namespace test::gpu {
namespace {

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
    job run = counted_job(2, offload::states);
    run.how.options.offload.download_early = false;
    check_with(run, [&](trainer& self) {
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
  const bool is_early = GENERATE(true, false);
  const std::size_t gradients = is_early ? 2 * parameters : ring;
  for (const auto& [what, pinned] : {std::pair<offload, std::size_t>{offload::none, 0},
                                     {offload::states, 12 * parameters + gradients + ring},
                                     {offload::weights, 14 * parameters + gradients}}) {
    CAPTURE(what, is_early);
    job run = counted_job(3, what);
    run.how.options.offload.download_early = is_early;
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

TEST_CASE("gradients go down during the backward pass, a chunk as soon as it is complete") {
  for (const int stage : {1, 2, 3}) {
    check_with(counted_job(stage, offload::states), [](trainer& self) {
      stand_in::reset();
      self->reduce(self->gradients(ss::unit_id{1}));
      const bool has_left = stand_in::count().bytes_to_host == chunk * 3 * 2;
      const bool arrives = finishes(stream_named("downloads", self.queue()));
      self->discard_gradients();
      return has_left && arrives;
    });
  }
}

TEST_CASE("new weights are gathered while earlier chunks have yet to be updated") {
  static std::atomic<std::size_t> copies_between_gpus;
  const auto count = [](stand_in::route way, std::size_t /*bytes*/) {
    copies_between_gpus += way == stand_in::route::between_gpus ? 1 : 0;
  };
  for (const int stage : {1, 2}) {
    job run = counted_job(stage, offload::states);
    run.ranks = 2;
    run.how.options.offload.chunk_size = chunk / 2;  // So that no chunk has a part of both units.
    run.how.options.buckets = {.largest_resident_unit = 0, .update_wave = 1};
    check_with(
        run,
        [](trainer& self) {
          // The first unit's gradients never arrive until the second's weights have been sent.
          std::optional<gate> stop;
          self.forward();
          self.backward(0, [&](ss::unit_id next) {
            if (next == ss::unit_id{0}) {
              stop.emplace(stream_named("downloads", self.queue()));
            }
          });
          const bool is_reduced = finishes(stream_named("gradients", self.queue()));
          auto watcher = std::async(std::launch::async, [&, before = copies_between_gpus.load()] {
            const bool is_sent = eventually([&] { return copies_between_gpus > before; });
            stop.reset();
            return is_sent;
          });
          self.step();
          return watcher.get() && is_reduced;
        },
        {.on_copy = count});
  }
}

/// How far after the main stream the trained weights' bus and disk streams are created.
constexpr std::ptrdiff_t bus_stream = 2;
constexpr std::ptrdiff_t disk_stream = 3;

TEST_CASE("offloaded weights go up while the gather before them is still running") {
  check_with(job_at(3, 2, offload::weights), [](trainer& self) {
    const gate gathering(stream_named("weights", self.queue()));
    const handle first = self->gather(ss::unit_id{0});
    return finishes(stream_after(self.queue(), bus_stream));
  });
}

job in_files(job run, const scratch_folder& folder) {
  run.how.options.offload = ss::offload_options::to(ss::tier::disk, ss::zero<3>{}, folder.path());
  return run;
}

TEST_CASE("the passes never wait for the disk, and reads run ahead of the bus") {
  const scratch_folder folder;
  const job run = in_files(counted_job(3, offload::none), folder);
  check_with(run, [](trainer& self) {
    stand_in::reset();
    const gate stalled(stream_after(self.queue(), disk_stream));
    self.forward();
    self.backward();
    const stand_in::counters used = stand_in::count();
    const bool waits_for_disk = cudaStreamQuery(self.queue()) == cudaErrorNotReady;
    self->discard_gradients();
    return used.host_waits + used.host_polls == 0 && waits_for_disk;
  });
  check_with(run, [](trainer& self) {
    const gate stalled(stream_after(self.queue(), bus_stream));
    const handle first = self->gather(ss::unit_id{0});
    return finishes(stream_after(self.queue(), disk_stream));
  });
}

TEST_CASE("files give the same bits through pageable memory") {
  const scratch_folder folder;
  const job run = in_files(job_at(3, 1), folder);
  on_stand_in({.timing = stand_in::pace::lazy, .pinned_limit = 0},
              [&] { CHECK(difference_in_training(run, train(run)) == none); });
}

TEST_CASE("a read that fails behind the caller's back gives NaNs, then an error and no update") {
  const scratch_folder folder;
  const job run =
      in_files(job_at(3, GENERATE(1, 2), offload::none, ss::precision_id::fp32), folder);
  const outcome expected = train(run);
  const auto script = [&](trainer& self) {
    self.iterate();
    const gate late(stream_after(self.queue(), disk_stream));
    const device_bytes seen = allocate_on_device(self.model().tensor({}).size() * sizeof(float));
    self->gather(ss::unit_id{0})->widen({}, reinterpret_cast<float*>(seen.get()));
    self.backward();
    // The files have no names, and a rank's are among the process's open ones.
    for (const auto& open : std::filesystem::directory_iterator("/proc/self/fd")) {
      if (std::error_code closed; read_symlink(open, closed).string().starts_with(folder.path())) {
        resize_file(open, 0);
      }
    }
    late.open();
    float weight = 0;
    copy_now(self.queue(), &weight, seen.get(), sizeof weight);
    const std::string error = error_of([&] { self->step({}); });
    if (!std::isnan(weight) || error.find("ends too soon") == std::string::npos ||
        self->step_count() != 1) {
      throw std::runtime_error("it went on: " + error);
    }
    return outcome{expected};
  };
  on_gpu([&] { CHECK(difference_in_training(run, expected, script) == none); });
}

TEST_CASE("ranks that no launcher has counted still share their host's cores") {
  const std::vector<std::uint64_t> hosts{7, 7, 7, 7, 9};
  const ss::detail::topology ranks(1, hosts, {}, true);
  constexpr ss::thread_limits host{.affinity = 32, .shared_cpus = 32};
  CHECK(ss::detail::offload_threads({}, ranks, host, 1) == 8);
  CHECK(ss::detail::offload_threads({}, ranks, host, 4) == 8);
  CHECK(ss::detail::offload_threads({.threads = 3}, ranks, host, 1) == 3);
}

}  // namespace
}  // namespace test::gpu
