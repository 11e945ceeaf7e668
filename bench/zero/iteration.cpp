// Times whole ZeRO iterations on 2 ranks of one thread, with forward and backward passes that are
// nearly free. Rank 0 prints one JSON object. compare_zero.py starts it, and makes the tables.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <exception>
#include <iostream>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <shardstep/mpi.hpp>

#include "../equal_units.hpp"
#include "../process_memory.hpp"
#include "../tensor.hpp"
#include "../timing.hpp"

namespace {

namespace ss = shardstep;
using seconds = std::chrono::duration<double>;

constexpr int thread_ranks = 2;
constexpr const char* usage =
    "usage: zero_benchmark threads|mpi in-place|copying SCENARIO STAGE\n"
    "SCENARIO is iteration, bare-step, no-overlap, small-units, checks, idle-passes,\n"
    "two-groups, lent-blocks, lent-odd-sizes or lent-list\n";

struct workload {
  std::size_t units = 32;
  std::size_t tensor_size = std::size_t{2048} * 2048;
  ss::zero_options options{.max_grad_norm = 1.0};
  /// How long the thread idles for each unit and pass, as it would while a device computes.
  seconds idle{0};
  std::size_t tensors_in_unit = 1;
  std::size_t groups = 1;

  [[nodiscard]] ss::layout layout() const {
    return bench::equal_units(units, tensor_size, tensors_in_unit, groups);
  }
};

template <class Rule>
using optimizer_of = ss::sharded_optimizer<Rule, ss::precision::mixed_bf16, ss::zero_stage>;

/// Stands for a backward pass. memset writes both bytes of a gradient, and 0x3a3a is 7e-4.
void fill_gradients(std::span<ss::bf16> values, float activation) {
  std::memset(static_cast<void*>(values.data()), activation > 0 ? 0x3a : 0xba, values.size_bytes());
}

void step_or_throw(auto& optimizer) {
  if (optimizer.step().skipped) {
    throw std::logic_error("a step was skipped, so its time means nothing");
  }
}

/// Seconds on the slowest rank.
template <class Work>
double time_on_all(ss::communicator_ref ranks, Work work) {
  static_cast<void>(ss::gather_values(ranks, 0));
  return std::ranges::max(ss::gather_values(ranks, bench::seconds_for(work)));
}

/// The norm and the update of the same parameters without ZeRO. Each rank takes an equal part, as a
/// thread of one step would, and the ranks never wait for each other.
class bare_step {
 public:
  bare_step(const workload& work, ss::communicator_ref ranks)
      : size_(work.layout().parameters() / static_cast<std::size_t>(ranks.size())),
        tensors_(bench::tensor<ss::adamw, ss::precision::mixed_bf16>::make(
            device_, 1, size_, ss::default_memory(device_))) {}

  void iterate() {
    tensors_[0].with_spans(0, size_, [&](auto weights, auto gradient, auto... states) {
      const double factor = ss::clip_factor(ss::grad_norm(device_, gradient), 1.0);
      ss::step(device_, ss::adamw{}, {.step = 1000, .grad_scale = factor}, weights, gradient,
               states...);
    });
  }

 private:
  ss::cpu<> device_{.threads = 1};
  std::size_t size_;
  std::vector<bench::tensor<ss::adamw, ss::precision::mixed_bf16>> tensors_;
};

template <class Rule = ss::adamw>
class job {
 public:
  job(const workload& work, int stage, ss::communicator_ref ranks)
      : idle_(work.idle),
        optimizer_(work.layout(), Rule{}, ss::zero_stage{stage}, ranks, work.options,
                   {.threads = 1}) {
    optimizer_.initialize([](ss::tensor_id, std::size_t, std::span<float> values) {
      std::fill(values.begin(), values.end(), 0.5F);
    });
    if (work.options.share_memory && optimizer_.exchange() != "in place") {
      throw std::runtime_error("the exchange is " + optimizer_.exchange());
    }
    iterate();
    iterate();
  }

  [[nodiscard]] double parameters() const {
    return static_cast<double>(optimizer_.layout().parameters());
  }
  [[nodiscard]] ss::traffic_counters traffic() const { return optimizer_.traffic(); }

  /// The forward pass reads one weight of each unit, and the backward pass writes every gradient.
  void iterate() {
    const std::vector<ss::unit_id>& units = optimizer_.layout().units();
    float activation = 0;
    for (const ss::unit_id unit : units) {
      const auto weights = optimizer_.gather(unit);
      activation += static_cast<float>(weights[0][0]);
      std::this_thread::sleep_for(idle_);
    }
    for (std::size_t left = units.size(); left > 0; --left) {
      const ss::unit_id unit = units[left - 1];
      const auto weights = optimizer_.gather(unit);
      auto gradients = optimizer_.gradients(unit, ss::gradient_start::unset);
      for (std::size_t i = 0; i < gradients.size(); ++i) {
        fill_gradients(gradients[i], activation);
      }
      std::this_thread::sleep_for(idle_);
      optimizer_.reduce(std::move(gradients));
    }
    step_or_throw(optimizer_);
  }

 private:
  seconds idle_;
  optimizer_of<Rule> optimizer_;
};

/// The same iteration on the trainer's own two arrays, which it lends whole or as a list.
class lending_job {
 public:
  lending_job(const workload& work, bool as_list, int stage, ss::communicator_ref ranks)
      : weights_(device_, work.layout().parameters()),
        gradients_(device_, weights_.size()),
        optimizer_(work.layout(), {}, ss::zero_stage{stage}, ranks, lending(work, as_list),
                   device_) {
    std::ranges::fill(weights_.span(), ss::bf16(0.5F));
    iterate();
    iterate();
  }

  void iterate() {
    const std::vector<ss::unit_id>& units = optimizer_.layout().units();
    const std::size_t unit_size = gradients_.size() / units.size();
    for (std::size_t left = units.size(); left > 0; --left) {
      const std::size_t first = (left - 1) * unit_size;
      fill_gradients(gradients_.span().subspan(first, unit_size),
                     static_cast<float>(weights_.span()[first]));
      optimizer_.reduce(units[left - 1]);
    }
    step_or_throw(optimizer_);
  }

 private:
  ss::zero_options lending(const workload& work, bool as_list) {
    ss::caller_buffers list;
    for (std::size_t first = 0; first < weights_.size(); first += work.tensor_size) {
      list.add(weights_.span().subspan(first, work.tensor_size),
               gradients_.span().subspan(first, work.tensor_size));
    }
    ss::zero_options options = work.options;
    options.buffers = as_list ? list : ss::caller_buffers(weights_.span(), gradients_.span());
    return options;
  }

  ss::cpu<> device_{.threads = 1};
  ss::buffer<ss::bf16> weights_;
  ss::buffer<ss::bf16> gradients_;
  optimizer_of<ss::adamw> optimizer_;
};

std::string time_alone(const workload& work, int stage, ss::communicator_ref ranks) {
  constexpr std::size_t rounds = 15;
  const double at_start =
      ss::gather_values(ranks, bench::own_peak_mib())[static_cast<std::size_t>(ranks.rank())];
  job timed(work, stage, ranks);
  const ss::traffic_counters before = timed.traffic();
  std::vector<double> times(rounds);
  std::ranges::generate(times, [&] { return time_on_all(ranks, [&] { timed.iterate(); }); });
  const ss::traffic_counters used = timed.traffic() - before;
  const std::vector<double> peaks = ss::gather_values(ranks, bench::own_peak_mib() - at_start);
  const double host_mib =
      std::accumulate(peaks.begin(), peaks.end(), 0.0) / ranks.ranks_in_process();
  const double all_rounds = rounds * timed.parameters();
  return ss::detail::concat(
      R"({"ns": )", 1e9 * bench::median_of(times) / timed.parameters(), R"(, "peak_bytes": )",
      0x1p20 * host_mib / timed.parameters(), R"(, "sent_bytes": )",
      static_cast<double>(used.weight_bytes + used.gradient_bytes) / all_rounds, "}");
}

/// The two take turns. The ratio is the median of the rounds' ratios.
template <class Timed, class Reference>
std::string time_against(Timed timed, Reference reference, std::size_t rounds,
                         ss::communicator_ref ranks) {
  std::vector<double> times;
  std::vector<double> reference_times;
  std::vector<double> ratios;
  for (std::size_t round = 0; round < rounds; ++round) {
    times.push_back(time_on_all(ranks, [&] { timed.iterate(); }));
    reference_times.push_back(time_on_all(ranks, [&] { reference.iterate(); }));
    ratios.push_back(times.back() / reference_times.back());
  }
  return ss::detail::concat(R"({"ms": )", 1e3 * bench::median_of(times), R"(, "reference_ms": )",
                            1e3 * bench::median_of(reference_times), R"(, "ratio": )",
                            bench::median_of(ratios), "}");
}

std::string run(bool in_place, const std::string& scenario, int stage, ss::communicator_ref ranks) {
  workload usual;
  usual.options.share_memory = in_place;
  workload other = usual;
  const auto at_stage = [&](const workload& work) { return job(work, stage, ranks); };
  if (scenario == "iteration") {
    return time_alone(usual, stage, ranks);
  }
  if (scenario == "bare-step") {
    return time_against(at_stage(usual), bare_step(usual, ranks), 21, ranks);
  }
  if (scenario == "small-units") {
    return time_against(at_stage({1000, 1024, usual.options}),
                        at_stage({1, std::size_t{1000} * 1024, usual.options}), 201, ranks);
  }
  if (scenario == "two-groups") {
    other.groups = 2;
    other.options.skip_unused = true;
    return time_against(job<ss::rule_groups<ss::adamw, ss::adamw>>(other, stage, ranks),
                        at_stage(usual), 21, ranks);
  }
  if (scenario == "checks") {
    // The same calls, checks and messages with next to no data: an upper bound on the checks.
    other.tensor_size = 1;
    other.options.buckets = {.largest_resident_unit = 0, .update_wave = 1};
    return time_against(at_stage(other), at_stage(usual), 15, ranks);
  }
  if (scenario == "no-overlap" || scenario == "idle-passes") {
    other.options.overlap = false;
    usual.idle = other.idle = std::chrono::milliseconds{scenario == "idle-passes" ? 3 : 0};
    return time_against(at_stage(usual), at_stage(other), 9, ranks);
  }
  if (scenario == "lent-blocks" || scenario == "lent-odd-sizes" || scenario == "lent-list") {
    // Flat tensors of whole blocks lie as the library's own do. In the other two cases they do not.
    usual.tensors_in_unit = 8;
    usual.tensor_size = (usual.tensor_size / 8) - (scenario == "lent-odd-sizes" ? 1 : 0);
    return time_against(lending_job(usual, scenario == "lent-list", stage, ranks), at_stage(usual),
                        9, ranks);
  }
  throw std::invalid_argument(usage);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  if (words.size() != 5) {
    std::cerr << usage;
    return 2;
  }
  const auto as_rank = [&](ss::communicator_ref ranks) {
    const std::string result = run(words[2] == "in-place", words[3], std::stoi(words[4]), ranks);
    if (ranks.rank() == 0) {
      std::cout << result << '\n';
    }
  };
  words[1] == "mpi" ? ss::run_mpi(as_rank) : ss::run_ranks(thread_ranks, as_rank);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
