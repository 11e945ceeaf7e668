// How well offload overlaps its stages, on the stand-in for CUDA. Every stage is slowed to the same
// time for a chunk, by sleeping, and the model is so small that the real work takes next to none.
// So this shows the schedule, and nothing of any hardware's speed.

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <unistd.h>

#include <shardstep/cuda.cuh>

#include "../equal_units.hpp"
#include "../timing.hpp"

namespace {

namespace ss = shardstep;
using precision = ss::precision::mixed_bf16;

constexpr int ranks = 2;
constexpr std::size_t chunk = std::size_t{1} << 15U;
constexpr std::chrono::duration<double> time_for_a_chunk{0.02};

/// Something that each rank does to each chunk, and the time that all have spent on it.
struct stage {
  const char* name;
  /// What it moves for each element.
  std::size_t bytes;
  std::atomic<double> seconds = 0;

  void spend(std::size_t moved) {
    const double chunks = static_cast<double>(moved) / static_cast<double>(bytes * chunk);
    seconds += bench::seconds_for([&] { std::this_thread::sleep_for(chunks * time_for_a_chunk); });
  }
};

stage download{"download", 2};
stage disk{"disk", 24};
stage update{"update", 1};
stage upload{"upload", 2};
stage gather{"gather", 2};
constexpr std::array stages{&download, &disk, &update, &upload, &gather};

std::atomic<bool> is_timing = false;
/// Before the first update of a step, copies between GPUs are the reductions, which are left fast.
std::atomic<bool> is_updating = false;

void slow_copy(stand_in::route way, std::size_t bytes) {
  if (way == stand_in::route::between_gpus ? is_updating : is_timing) {
    constexpr std::array by_route{&download, &upload, &gather};
    by_route.at(static_cast<std::size_t>(way))->spend(bytes);
  }
}

/// AdamW, with each chunk's update slowed.
class slow_rule final : public ss::detail::rule_ops {
 public:
  slow_rule(const ss::layout& model, const ss::cuda& gpu) : real_({}, precision{}, model, 0, gpu) {
    name = real_.name;
    bytes = real_.bytes;
  }

  [[nodiscard]] ss::detail::rule_summary summary() const override { return real_.summary(); }
  [[nodiscard]] std::uint64_t checksum() const override { return real_.checksum(); }
  [[nodiscard]] double lr() const override { return real_.lr(); }
  void check_lr(double lr) const override { real_.check_lr(lr); }
  [[nodiscard]] double trust_ratio(double /*weights*/, double /*direction*/) const override {
    return 1.0;
  }
  [[nodiscard]] std::unique_ptr<ss::detail::matrix_ops> bind_matrices(
      const ss::detail::step_site& /*site*/) const override {
    return nullptr;
  }
  void set_lr(double lr) override { real_.set_lr(lr); }
  [[nodiscard]] std::unique_ptr<ss::detail::bound_step> bind(
      const ss::detail::piece_list& pieces, const ss::detail::step_site& site) const override {
    auto slowed = std::make_unique<slow_step>();
    slowed->real = real_.bind(pieces, site);
    return slowed;
  }

 private:
  struct slow_step final : ss::detail::bound_step {
    std::unique_ptr<bound_step> real;

    void measure(const ss::detail::step_inputs& /*inputs*/,
                 std::span<ss::detail::trust_norms> /*norms*/) override {}
    void run(const ss::detail::step_inputs& inputs) override {
      is_updating = true;
      update.spend(chunk);
      real->run(inputs);
    }
  };

  ss::detail::typed_rule<ss::adamw, ss::cuda> real_;
};

/// The backward pass is free, so none of the download hides behind it. The time runs from its start
/// until the GPU has all new weights.
void time_steps(ss::communicator_ref all, const char* label, std::size_t chunks,
                ss::offload_options offload) {
  offload.chunk_size = offload.file_chunk_size = chunk;
  offload.threads = 1;
  offload.io_uring = false;  // So that the disk's transfers are the calls that are slowed below.
  const ss::zero_options options{.buckets = {.update_wave = chunk}, .offload = offload};
  const ss::detail::owned_stream stream;
  const ss::cuda gpu{.stream = stream.get()};
  const ss::layout model = bench::equal_units(chunks, ranks * chunk);
  ss::detail::rule_set rules;
  rules.add(std::make_unique<slow_rule>(model, gpu));
  const auto engine =
      ss::detail::engine::create(std::move(rules), ss::layout{model}, ss::zero<2>{},
                                 ss::detail::setup_of<precision>(all, options, gpu, 2));
  engine->initialize(
      [](ss::tensor_id, std::size_t, std::span<float> values) { std::ranges::fill(values, 0.5F); });
  const auto meet = [&] { static_cast<void>(ss::gather_values(all, 0)); };
  constexpr int rounds = 5;
  std::vector<double> times;
  for (int round = 0; round < rounds; ++round) {
    meet();
    is_timing = true;
    times.push_back(bench::seconds_for([&] {
      for (std::size_t unit = chunks; unit-- > 0;) {
        engine->reduce(*engine->open_gradients(ss::unit_id{unit}, ss::gradient_start::zero));
      }
      engine->step({});
      ss::detail::check_cuda(cudaStreamSynchronize(gpu.stream), "cudaStreamSynchronize");
      meet();
    }));
    is_timing = is_updating = false;
  }
  meet();
  if (all.rank() == 0) {
    std::printf("| %s | %zu |", label, chunks);
    double slowest = 0;
    for (stage* each : stages) {
      const double seconds = each->seconds.exchange(0) / (ranks * rounds);
      slowest = std::max(slowest, seconds);
      std::printf(" %.0f |", 1e3 * seconds);
    }
    const double step = bench::median_of(times);
    std::printf(" %.0f | %.2f |\n", 1e3 * step, step / slowest);
  }
}

}  // namespace

// The linker sends the library's calls here.
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming,misc-use-internal-linkage)
extern "C" {
ssize_t __real_pread(int file, void* to, size_t bytes, off_t offset);
ssize_t __real_pwrite(int file, const void* from, size_t bytes, off_t offset);

ssize_t __wrap_pread(int file, void* to, size_t bytes, off_t offset) {
  disk.spend(is_timing ? bytes : 0);
  return __real_pread(file, to, bytes, offset);
}
ssize_t __wrap_pwrite(int file, const void* from, size_t bytes, off_t offset) {
  disk.spend(is_timing ? bytes : 0);
  return __real_pwrite(file, from, bytes, offset);
}
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming,misc-use-internal-linkage)

int main() try {
  stand_in::reset({.timing = stand_in::pace::eager, .on_copy = slow_copy});
  std::printf("| States | chunks |");
  for (const stage* each : stages) {
    std::printf(" %s |", each->name);
  }
  std::puts(" step, ms | over the slowest |");
  const std::vector<std::pair<const char*, ss::offload_options>> cases{
      {"in host memory", {.states = ss::tier::host}},
      {"the same, no early download", {.states = ss::tier::host, .download_early = false}},
      {"on disk", {.states = ss::tier::disk, .folder = "/dev/shm"}}};
  for (const auto& [label, offload] : cases) {
    // A file is never cut into fewer than 32 chunks.
    const std::size_t chunks = offload.states == ss::tier::disk ? 32 : 16;
    ss::run_ranks(ranks,
                  [&](ss::communicator_ref all) { time_steps(all, label, chunks, offload); });
  }
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "pipeline_benchmark: %s\n", failure.what()));
  return 1;
}
