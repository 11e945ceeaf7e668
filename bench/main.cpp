// Times each scenario, interleaved with its reference, and ends with a summary table.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

#include <benchmark/benchmark.h>

#include <shardstep/core/text.hpp>
#include <shardstep/system/memory_limits.hpp>

#include "scenario.hpp"
#include "summary.hpp"
#include "trial.hpp"

namespace bench {
namespace {

/// The bytes that this process can fill without swapping or being killed.
std::size_t available_memory() {
  std::size_t bytes = SIZE_MAX;
  for (const ss::memory_limit& limit : ss::current_memory_limits()) {
    bytes = std::min(bytes, limit.available);
  }
  return bytes / 10 * 9;
}

template <class State>
void skip(State& state, const std::string& reason) {
  if constexpr (requires { state.SkipWithMessage(reason); }) {
    state.SkipWithMessage(reason);
  } else {  // before Google Benchmark 1.8
    state.SkipWithError(("skipped: " + reason).c_str());
  }
}

/// Shorter samples are noisier, and cheaper to repeat.
int rounds_for(const scenario& what) {
  if (what.size < headline_size) {
    return 101;
  }
  return what.size > headline_size || what.isa == ss::isa_id::scalar ? 11 : 41;
}

measured measure(benchmark::State& state, const scenario& what) {
  trial timed(what);
  while (state.KeepRunning()) {
    state.SetIterationTime(timed.run_round());
  }
  const contender& reference = timed.best_reference();
  const measured times{timed.subject.median(), reference.median(),
                       timed.subject.time_relative_to(reference)};
  state.counters["ns/param"] = times.subject;
  state.counters["GB/s"] = static_cast<double>(what.bytes_moved()) / times.subject;
  state.counters["%reference"] = 100 / times.slowdown;
  state.SetLabel(reference.name);
  return times;
}

outcome measure_or_skip(benchmark::State& state, const scenario& what) {
  if (const std::size_t available = available_memory(); what.bytes_allocated() > available) {
    skip(state, ss::detail::concat("needs ", what.bytes_allocated() >> 20U, " MiB, and ",
                                   available >> 20U, " are available"));
    return {what, {}};
  }
  try {
    return {what, measure(state, what)};
  } catch (const ss::resource_error& error) {
    skip(state, error.what());
    return {what, {}};
  }
}

int run(std::vector<char*> arguments) {
  const bool full = std::erase(arguments, std::string_view("--full")) > 0;
  const bool machine_readable = std::ranges::any_of(arguments, [](std::string_view flag) {
    return flag.starts_with("--benchmark_format=") && !flag.ends_with("=console");
  });
  int count = static_cast<int>(arguments.size());
  benchmark::Initialize(&count, arguments.data());
  if (benchmark::ReportUnrecognizedArguments(count, arguments.data())) {
    return 2;
  }

  std::vector<outcome> outcomes;
  for (const scenario& what : scenarios(full)) {
    const auto body = [&outcomes, what](benchmark::State& state) {
      outcomes.push_back(measure_or_skip(state, what));
    };
    // A fixed number of rounds, because finding one would repeat the allocation and the race.
    // The registry owns the benchmark, and before 1.8 takes no std::string.
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks,readability-redundant-string-cstr)
    benchmark::RegisterBenchmark(what.name().c_str(), body)
        ->Iterations(rounds_for(what))
        ->UseManualTime()
        ->Unit(benchmark::kMicrosecond);
  }
  const std::size_t matched = benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  (machine_readable ? std::cerr : std::cout) << summary_table(outcomes);
  return matched > 0 ? 0 : 2;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  try {
    return bench::run({argv, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
