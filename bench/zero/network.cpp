// Gathers, reductions and exports between hosts: their time against MPI's own calls and the link,
// and the bytes that leave the hosts. `bench/run --network` starts it through scripts/mpi-hosts.

#include <algorithm>
#include <cstddef>
#include <cstdio>

#include <functional>
#include <numeric>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include <shardstep/io.hpp>
#include <shardstep/mpi.hpp>

#include "../equal_units.hpp"
#include "../timing.hpp"

namespace {

namespace ss = shardstep;

constexpr double link_bytes_per_second = 1e9 / 8;

/// What all hosts have sent so far, headers included.
double bytes_on_links(ss::communicator_ref ranks, int ranks_per_host) {
  const std::string table = ss::detail::read_text("/proc/net/dev");
  std::istringstream counters(table.substr(table.find("eth0:") + 5));
  double sent = 0;
  for (int column = 0; column < 9; ++column) {
    counters >> sent;
  }
  const std::vector<double> all = ss::gather_values(ranks, sent);
  return std::accumulate(all.begin(), all.end(), 0.0) / ranks_per_host;
}

/// Runs one call on all ranks, and keeps its time on the slowest and its bytes on the links.
class meter {
 public:
  meter(ss::communicator_ref ranks, int ranks_per_host)
      : ranks_(ranks), ranks_per_host_(ranks_per_host) {}

  void measure(const std::function<void()>& call) {
    static_cast<void>(ss::gather_values(ranks_, 0));
    const double before = bytes_on_links(ranks_, ranks_per_host_);
    seconds_.push_back(
        std::ranges::max(ss::gather_values(ranks_, bench::seconds_for(std::cref(call)))));
    bytes_.push_back(bytes_on_links(ranks_, ranks_per_host_) - before);
  }

  [[nodiscard]] double seconds() const { return bench::median_of(seconds_); }
  [[nodiscard]] double megabytes() const { return bench::median_of(bytes_) / 1e6; }

 private:
  ss::communicator_ref ranks_;
  int ranks_per_host_;
  std::vector<double> seconds_;
  std::vector<double> bytes_;
};

/// One unit at stage 3. Without overlap, each call returns when its data has arrived.
class job {
 public:
  job(std::size_t bytes, ss::precision_id precision, const ss::zero_options& options,
      const meter& blank, ss::communicator_ref ranks)
      : gathers(blank),
        reductions(blank),
        exports(blank),
        optimizer_(bench::equal_units(1, bytes / ss::parameter_bytes::of(precision, 0).weight),
                   ss::adamw{}, precision, ss::zero<3>{}, ranks, without_overlap(options),
                   {.threads = 1}) {
    optimizer_.initialize(
        [](auto, auto, std::span<float> values) { std::ranges::fill(values, 0.5F); });
  }

  void iterate() {
    gathers.measure([&] { optimizer_.gather(ss::unit_id{0}).release(); });
    auto gradients = optimizer_.gradients(ss::unit_id{0});
    reductions.measure([&] { optimizer_.reduce(std::move(gradients)); });
    optimizer_.step();
  }

  void export_to(const std::string& file) {
    exports.measure([&] { ss::export_weights<float>(optimizer_, file); });
  }

  meter gathers;
  meter reductions;
  meter exports;

 private:
  static ss::zero_options without_overlap(ss::zero_options options) {
    options.overlap = false;
    return options;
  }

  ss::any_optimizer<> optimizer_;
};

template <class... Values>
void print(ss::communicator_ref ranks, const char* format, Values... values) {
  if (ranks.rank() == 0) {
    std::printf(format, values...);
  }
}

void compare_times(ss::communicator_ref ranks, const meter& blank) {
  constexpr std::size_t bytes = std::size_t{64'000'000} / 4096 * 4096;
  job halves(bytes, ss::precision_id::mixed_bf16, {}, blank, ranks);
  job floats(bytes, ss::precision_id::fp32, {}, blank, ranks);
  job native(bytes, ss::precision_id::fp32, {.reduction = ss::reduction_method::native}, blank,
             ranks);
  std::vector<float> whole(bytes / sizeof(float));
  std::vector<float> mine(whole.size() / static_cast<std::size_t>(ranks.size()));
  const auto count = static_cast<int>(mine.size());
  MPI_Request request = MPI_REQUEST_NULL;
  std::vector<meter> direct(4, blank);
  for (int round = 0; round < 7; ++round) {
    for (job* each : {&halves, &floats, &native}) {
      each->iterate();
    }
    direct[0].measure([&] {
      MPI_Allgather(mine.data(), count, MPI_FLOAT, whole.data(), count, MPI_FLOAT, MPI_COMM_WORLD);
    });
    direct[1].measure([&] {
      MPI_Iallgather(mine.data(), count, MPI_FLOAT, whole.data(), count, MPI_FLOAT, MPI_COMM_WORLD,
                     &request);
      MPI_Wait(&request, MPI_STATUS_IGNORE);
    });
    direct[2].measure([&] {
      MPI_Reduce_scatter_block(whole.data(), mine.data(), count, MPI_FLOAT, MPI_SUM,
                               MPI_COMM_WORLD);
    });
    direct[3].measure([&] {
      MPI_Ireduce_scatter_block(whole.data(), mine.data(), count, MPI_FLOAT, MPI_SUM,
                                MPI_COMM_WORLD, &request);
      MPI_Wait(&request, MPI_STATUS_IGNORE);
    });
  }
  const auto row = [&](const char* what, const meter& ours, const char* reference, double seconds) {
    print(ranks, "| %s | %.3f | %s | %.3f | %.2f |\n", what, ours.seconds(), reference, seconds,
          ours.seconds() / seconds);
  };
  print(ranks, "%s", "| A unit of 64 MB | s | Reference | s | Ratio |\n|---|---|---|---|---|\n");
  row("gather", halves.gathers, "the faster of MPI_Allgather and MPI_Iallgather",
      std::min(direct[0].seconds(), direct[1].seconds()));
  row("native reduction, fp32", native.reductions, "the faster of MPI's two reduce-scatters",
      std::min(direct[2].seconds(), direct[3].seconds()));
  // Each host sends the partial sums of the other's half, in fp32.
  row("ordered reduction, bf16", halves.reductions, "its payload on the link",
      bytes / link_bytes_per_second);
  row("ordered reduction, fp32", floats.reductions, "its payload on the link",
      bytes / link_bytes_per_second / 2);
}

void compare_bytes(ss::communicator_ref ranks, const meter& blank) {
  print(ranks, "%s",
        "\n| MB on the links, for a unit of 16 MB in bf16 | Gather | Reduction |\n|---|---|---|\n");
  const auto row = [&](const char* what, const ss::zero_options& options) {
    job run(16'000'000, ss::precision_id::mixed_bf16, options, blank, ranks);
    for (int round = 0; round < 5; ++round) {
      run.iterate();
    }
    print(ranks, "| %s | %.2f | %.2f |\n", what, run.gathers.megabytes(),
          run.reductions.megabytes());
  };
  row("one group", {.group_size = ranks.size()});
  row("a group on each host", {});
  row("a replica on each host", {.replicas = 2});
}

void measure_export(ss::communicator_ref ranks, const meter& blank, const std::string& file) {
  job run(16'000'000, ss::precision_id::fp32, {}, blank, ranks);
  run.export_to(file);
  print(ranks, "\nAn export of 16 MB from %d hosts puts %.1f MB on the links.\n", ranks.size(),
        run.exports.megabytes());
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  if (words.size() < 3) {
    ss::detail::print_line("usage: network_benchmark RANKS_PER_HOST times|bytes|FILE_TO_EXPORT");
    return 2;
  }
  ss::run_mpi([&](ss::mpi_communicator& ranks) {
    const meter blank(ranks, std::stoi(words[1]));
    if (words[2] == "times") {
      compare_times(ranks, blank);
    } else if (words[2] == "bytes") {
      compare_bytes(ranks, blank);
    } else {
      measure_export(ranks, blank, words[2]);
    }
  });
}
