// background_benchmark FOLDER: the time that a save adds to training on 2 thread ranks, blocking
// and in the background, and the memory that 200 saves in the background leave behind.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <exception>
#include <filesystem>
#include <functional>
#include <iomanip>
#include <iostream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <unistd.h>

#include <shardstep/detail/file/folders.hpp>
#include <shardstep/io.hpp>

#include "../equal_units.hpp"
#include "../process_memory.hpp"
#include "../timing.hpp"
#include "trained_model.hpp"

namespace {

namespace fs = std::filesystem;
namespace ss = shardstep;
using bench::median_of;
using bench::seconds_for;

constexpr std::size_t unit_size = std::size_t{4} << 20U;
constexpr std::size_t units = 30;
constexpr int rounds = 5;

/// Arithmetic that keeps a core busy, and stays in its registers.
void compute(std::uint64_t turns) {
  std::uint64_t state = 1;
  for (std::uint64_t turn = 0; turn < turns; ++turn) {
    state = (state * 0x9e37'79b9'7f4a'7c15U) + turn;
    asm volatile("" : "+r"(state));
  }
}

class stall_meter {
 public:
  stall_meter(ss::communicator_ref ranks, fs::path folder, bool with_snapshot)
      : ranks_(ranks),
        folder_(std::move(folder)),
        model_(bench::equal_units(units, unit_size), {}, ranks,
               {.snapshot_buffer = with_snapshot}) {
    bench::initialize_and_step(model_);
  }

  /// The seconds of one blocking save.
  double blocking() {
    const double seconds = timed([&] { ss::save_checkpoint(model_, folder_); });
    clear();
    return seconds;
  }

  /// The seconds that a save in the background adds to so many iterations and `finish_saving`.
  double stall(int iterations, const std::function<void()>& passes) {
    const auto train = [&] {
      for (int i = 0; i < iterations; ++i) {
        passes();
        bench::backward(model_);
        model_.step();
      }
    };
    const double without = timed(train);
    const double with = timed([&] {
      ss::save_checkpoint(model_, folder_, {.background = true});
      train();
      ss::finish_saving(model_);
    });
    clear();
    return with - without;
  }

 private:
  void meet() const { static_cast<void>(ss::gather_values(ranks_, 0)); }

  /// Rank 0's time, so that all ranks derive the same lengths of passes from it.
  double timed(const std::function<void()>& work) const {
    meet();
    const double seconds = seconds_for([&] {
      work();
      meet();
    });
    return ss::gather_values(ranks_, seconds)[0];
  }

  void clear() const {
    if (ranks_.rank() == 0) {
      fs::remove_all(folder_);
      ss::detail::sync_folder(folder_.parent_path());
    }
  }

  ss::communicator_ref ranks_;
  fs::path folder_;
  bench::saved_optimizer model_;
};

void measure_stalls(ss::communicator_ref ranks, const fs::path& folder, bool with_snapshot) {
  stall_meter meter(ranks, folder, with_snapshot);
  const std::chrono::duration<double> write{std::max(meter.blocking(), meter.blocking())};
  const auto row = [&](const char* what, int iterations, const std::function<void()>& passes) {
    std::vector<double> blocking;
    std::vector<double> stalls;
    for (int round = 0; round < rounds; ++round) {
      blocking.push_back(meter.blocking());
      stalls.push_back(meter.stall(iterations, passes));
    }
    if (ranks.rank() == 0) {
      std::cout << "| " << (with_snapshot ? "with a snapshot" : "no copy") << " | " << what << " | "
                << 1e3 * median_of(blocking) << " | " << 1e3 * median_of(stalls) << " | "
                << 100 * median_of(stalls) / median_of(blocking) << "% |\n";
    }
  };
  row("idle for twice the write", 1, [&] { std::this_thread::sleep_for(2 * write); });
  row("idle for a third of the write", 6, [&] { std::this_thread::sleep_for(write / 3); });
  if (!with_snapshot) {
    constexpr std::uint64_t trial = 100'000'000;
    const double turns = 2 * write.count() * trial / seconds_for([] { compute(trial); });
    row("busy for twice the write", 1, [&] { compute(static_cast<std::uint64_t>(turns)); });
    const std::clock_t before = std::clock();
    meter.blocking();
    if (ranks.rank() == 0) {
      std::cout << "(A save itself takes "
                << 1e3 * static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / ranks.size()
                << " ms of each rank's core.)\n";
    }
  }
}

void measure_growth(ss::communicator_ref ranks, const fs::path& folder) {
  bench::saved_optimizer model(bench::equal_units(2, unit_size), {}, ranks);
  bench::initialize_and_step(model);
  const auto resident_after = [&](int saves) {
    for (int i = 0; i < saves; ++i) {
      ss::save_checkpoint(model, folder, {.keep = 2, .background = true});
      bench::backward(model);
      model.step();
    }
    ss::finish_saving(model);
    return ss::gather_values(ranks, bench::status_mib("VmRSS:"))[0];
  };
  const double early = resident_after(10);
  const double late = resident_after(190);
  if (ranks.rank() == 0) {
    std::cout << "\nFrom the 10th save to the 200th, resident memory grew by "
              << 1024 * (late - early) << " KiB.\n";
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: background_benchmark FOLDER\n";
    return 2;
  }
  const fs::path folder = fs::path(argv[1]) / ("background-benchmark-" + std::to_string(getpid()));
  std::cout << std::fixed << std::setprecision(1)
            << "| Save of 1,440 MiB | the passes leave the cores | blocking, ms | stall, ms | of "
               "blocking |\n";
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    measure_stalls(ranks, folder, /*with_snapshot=*/false);
    measure_stalls(ranks, folder, /*with_snapshot=*/true);
    measure_growth(ranks, folder);
  });
  fs::remove_all(folder);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
