// One MPI rank of a libtorch GPT under ZeRO, for compare_module.py. Rank 0 ends by printing one
// JSON object, with the median iteration, the last loss, and the ranks' memory beside their plans.

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <iostream>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include <shardstep/mpi.hpp>

#include "../process_memory.hpp"
#include "../timing.hpp"
#include "transformer.hpp"

namespace {

namespace ss = shardstep;

struct trial {
  ss::zero_stage stage;
  bool in_place;
  bench::gpt_shape shape;
  int iterations;
};

struct figures {
  double ms = 0;
  double loss = 0;
  double planned_mib = 0;
  double peak_mib = 0;
};

double sum_over(ss::communicator_ref ranks, double own) {
  const std::vector<double> all = ss::gather_values(ranks, own);
  return std::reduce(all.begin(), all.end());
}

/// The first third of the iterations warm up. Each takes as long as it does on the slowest rank.
figures measure(const trial& asked, ss::communicator_ref ranks) {
  const auto model = std::make_shared<bench::gpt>(asked.shape);
  ss::sharded_module<ss::sharded_optimizer<ss::adamw, ss::precision::fp32, ss::zero_stage>>
      optimizer(model, bench::gpt::division(), ss::adamw{.lr = 1e-4}, asked.stage, ranks,
                ss::zero_options{.max_grad_norm = 1.0, .share_memory = asked.in_place},
                ss::cpu<>{.threads = 1});
  torch::manual_seed(static_cast<std::uint64_t>(ranks.rank()));
  const torch::Tensor text =
      torch::randint(asked.shape.vocabulary, {asked.shape.sequences, asked.shape.length + 1});

  double last_loss = 0;
  std::vector<double> times;
  for (int i = 0; i < asked.iterations; ++i) {
    sum_over(ranks, 0);
    const double seconds = bench::seconds_for([&] {
      const torch::Tensor loss = ss::forward(model, text);
      optimizer.backward(loss);
      optimizer.step();
      last_loss = loss.item<double>();
    });
    if (i >= asked.iterations / 3) {
      times.push_back(std::ranges::max(ss::gather_values(ranks, seconds)));
    }
  }
  return {1e3 * bench::median_of(times), last_loss,
          sum_over(ranks, static_cast<double>(optimizer->memory().host.total()) / 0x1p20),
          sum_over(ranks, bench::own_peak_mib())};
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() != 8) {
    std::cerr << "usage: libtorch_zero_benchmark STAGE in-place|copying LAYERS WIDTH VOCABULARY "
                 "SEQUENCES LENGTH ITERATIONS\n";
    return 2;
  }
  ss::run_mpi([&](ss::mpi_communicator& ranks) {
    at::set_num_threads(1);
    const auto number = [&](std::size_t i) { return std::stoi(words[i]); };
    const trial asked{ss::zero_stage{number(0)},
                      words[1] == "in-place",
                      {number(2), number(3), number(4), number(5), number(6)},
                      number(7)};
    // A tiny model first, so that the code of libtorch and MPI is resident before the baseline.
    measure({asked.stage, asked.in_place, {1, 64, 64, 1, 8}, 1}, ranks);
    const double baseline = sum_over(ranks, bench::own_peak_mib());
    const figures found = measure(asked, ranks);
    if (ranks.rank() == 0) {
      std::cout << std::setprecision(9) << R"({"ms": )" << found.ms << R"(, "loss": )" << found.loss
                << R"(, "planned_mib": )" << found.planned_mib << R"(, "peak_mib": )"
                << found.peak_mib - baseline << "}\n";
    }
  });
}
