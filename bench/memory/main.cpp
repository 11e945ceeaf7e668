// Compares the memory that is used with the plan, and file offload with plain transfers of the same
// bytes. Each run prints one row of a table, whose heading bench/run prints.
//
//   memory_benchmark plan STAGE                2,000 steps on 2 thread ranks
//   memory_benchmark disk FOLDER uring|plain   a model whose state is many times its memory budget

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <exception>
#include <iomanip>
#include <iostream>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/detail/file/scratch_file.hpp>
#include <shardstep/shardstep.hpp>

#include "../equal_units.hpp"
#include "../process_memory.hpp"
#include "../timing.hpp"

namespace {

namespace ss = shardstep;
using bench::equal_units;
using bench::seconds_for;
using bench::status_mib;
using optimizer = ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero_stage>;

constexpr std::size_t mebi = std::size_t{1} << 20U;

double in_mib(std::size_t bytes) { return static_cast<double>(bytes) / mebi; }

void fill(ss::tensor_id /*tensor*/, std::size_t /*first*/, std::span<float> values) {
  std::fill(values.begin(), values.end(), 0.5F);
}

void backward(optimizer& model) {
  for (const ss::unit_id unit : model.layout().units()) {
    const auto weights = model.gather(unit);
    auto gradients = model.gradients(unit, ss::gradient_start::unset);
    std::memset(static_cast<void*>(gradients[0].data()), 0x3a, gradients[0].size_bytes());
    model.reduce(std::move(gradients));
  }
}

void follow_the_plan(ss::zero_stage stage) {
  constexpr int steps = 2000;
  constexpr int settled = 10;
  const ss::layout layout = equal_units(8, mebi / 2);
  const ss::job_shape job{.stage = stage, .ranks = 2, .one_host = true};
  const double planned = 2 * in_mib(ss::plan_memory(layout, job).host.total());
  const double baseline = status_mib("VmRSS:");
  double early = 0;
  double late = 0;
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    optimizer model(layout, {}, stage, ranks, {.max_grad_norm = 1.0});
    model.initialize(fill);
    for (int step = 1; step <= steps; ++step) {
      backward(model);
      model.step();
      if (ranks.rank() == 0 && (step == settled || step == steps)) {
        (step == settled ? early : late) = status_mib("VmRSS:");
      }
      static_cast<void>(ss::gather_values(ranks, 0));
    }
  });
  const double peak = status_mib("VmHWM:") - baseline;
  std::cout << "| " << stage.number() << " | " << planned << " | " << peak << " | "
            << 100 * (peak / planned - 1) << "% | " << late - early << " |\n";
}

void outgrow_the_budget(const std::string& folder, ss::zero_stage stage, bool uring) {
  constexpr std::size_t budget = 192 * mebi;
  ss::zero_options options{.max_grad_norm = 1.0,
                           .offload = ss::offload_options::to(ss::tier::disk, stage, folder),
                           .budget = {.host = budget}};
  options.offload.io_uring = uring;
  ss::single_rank alone;
  optimizer model(equal_units(64, 2 * mebi), {}, stage, alone, options);
  model.initialize(fill);
  backward(model);
  model.step();
  const double peak = status_mib("VmHWM:");

  // The step reads gradients twice, once for their norm, and writes weights without reading them.
  const ss::memory_use files = model.memory().disk;
  const std::size_t written = files.states + files.weights;
  const std::size_t read = files.states + 2 * files.gradients;
  const ss::detail::io_buffer buffer(8 * mebi, ss::default_memory(ss::cpu<>{}));
  const ss::detail::scratch_file plain(folder, read, true, buffer.span());
  const auto rewrite = [&](bool reads) {
    for (std::size_t offset = 0; offset < read; offset += buffer.span().size()) {
      if (reads) {
        plain.transfer({ss::detail::io_direction::read, offset, buffer.span()});
      }
      if (!reads || offset < written) {
        plain.transfer({ss::detail::io_direction::write, offset, buffer.span()});
      }
    }
  };
  std::memset(buffer.span().data(), 0x3a, buffer.span().size());
  rewrite(false);

  std::vector<double> steps;
  std::vector<double> rewrites;
  std::vector<double> ratios;
  for (int round = 0; round < 7; ++round) {
    backward(model);
    steps.push_back(seconds_for([&] { model.step(); }));
    rewrites.push_back(seconds_for([&] { rewrite(true); }));
    ratios.push_back(rewrites.back() / steps.back());
  }
  std::cout << "| " << model.file_io() << " | " << in_mib(files.total()) << " | " << in_mib(budget)
            << " | " << peak << " | " << bench::median_of(steps) << " | "
            << bench::median_of(rewrites) << " | " << 100 * bench::median_of(ratios) << "% |\n";
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  std::cout << std::fixed << std::setprecision(2);
  if (words.size() == 3 && words[1] == "plan") {
    follow_the_plan(ss::zero_stage{std::stoi(words[2])});
  } else if (words.size() == 4 && words[1] == "disk") {
    outgrow_the_budget(words[2], ss::zero<3>{}, words[3] == "uring");
  } else {
    std::cerr << "usage: memory_benchmark plan STAGE | disk FOLDER uring|plain\n";
    return 2;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
