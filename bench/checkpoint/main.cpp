// checkpoint_benchmark FOLDER: saving and loading on 2 thread ranks, against plain transfers of the
// same bytes on 2 threads, at two sizes.

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <exception>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iomanip>
#include <iostream>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include <fcntl.h>
#include <unistd.h>

#include <shardstep/detail/file/folders.hpp>
#include <shardstep/detail/file/io_buffer.hpp>
#include <shardstep/io.hpp>
#include <shardstep/shardstep.hpp>
#include <shardstep/system/descriptor.hpp>

#include "../equal_units.hpp"
#include "../process_memory.hpp"
#include "../timing.hpp"
#include "trained_model.hpp"

namespace {

namespace fs = std::filesystem;
namespace ss = shardstep;
using bench::seconds_for;
using bench::status_mib;

constexpr std::size_t mebi = std::size_t{1} << 20U;
constexpr std::size_t unit_size = 4 * mebi;
constexpr std::size_t bytes_per_parameter = 12;
constexpr int rank_count = 2;
constexpr int rounds = 7;

void check(bool succeeded, const fs::path& path) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category(), path);
  }
}

/// A file that is written or read from one buffer, with direct I/O or through the page cache. It is
/// never cached when a transfer starts.
struct plain_file {
  fs::path path;
  std::size_t bytes;
  int flags;
  std::span<std::byte> buffer;

  void write() const {
    const ss::detail::owned_descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | flags, 0600));
    for (std::size_t done = 0; done < bytes; done += buffer.size()) {
      check(::write(file.get(), buffer.data(), buffer.size()) == std::ssize(buffer), path);
    }
    check(fsync(file.get()) == 0, path);
  }
  void read() const {
    const ss::detail::owned_descriptor file(open(path.c_str(), O_RDONLY | flags, 0));
    for (std::size_t done = 0; done < bytes; done += buffer.size()) {
      check(::read(file.get(), buffer.data(), buffer.size()) == std::ssize(buffer), path);
    }
  }
  void evict() const {
    const ss::detail::owned_descriptor file(open(path.c_str(), O_RDONLY, 0));
    posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  }
};

/// The seconds of each round. The pairs are for plain I/O: through the page cache, then direct.
struct timings {
  std::vector<double> save, load;
  std::array<std::vector<double>, 2> write, read_twice;
  double extra_mib = 0;
};

timings measure_rank(ss::communicator_ref ranks, const fs::path& folder, std::size_t units) {
  const ss::layout layout = bench::equal_units(units, unit_size);
  bench::saved_optimizer model(layout, {}, ranks);
  bench::initialize_and_step(model);

  const ss::detail::io_buffer buffer(4 * mebi, ss::default_memory(ss::cpu<>{}));
  std::memset(buffer.span().data(), 0x3a, buffer.span().size());
  const auto meet = [&] { static_cast<void>(ss::gather_values(ranks, 0)); };
  const auto timed = [&](const std::function<void()>& work) {
    meet();
    return seconds_for([&] {
      work();
      meet();
    });
  };
  const auto remove_untimed = [&](const fs::path& path) {
    fs::remove_all(path);
    ss::detail::sync_folder(folder);
  };

  meet();
  std::ofstream("/proc/self/clear_refs") << "5";  // This resets the peak of resident memory.
  const double resident = status_mib("VmRSS:");
  timings taken;
  for (int round = 0; round < rounds; ++round) {
    fs::path saved;
    taken.save.push_back(timed([&] { saved = ss::save_checkpoint(model, folder); }));
    taken.load.push_back(timed([&] { ss::load_checkpoint(model, saved); }));
    if (ranks.rank() == 0) {
      remove_untimed(saved);
    }
    for (std::size_t way = 0; way < 2; ++way) {
      const plain_file plain{folder / std::to_string(ranks.rank()),
                             units * unit_size * bytes_per_parameter / rank_count,
                             way == 0 ? 0 : O_DIRECT, buffer.span()};
      taken.write.at(way).push_back(timed([&] { plain.write(); }));
      double seconds = 0;
      for (int pass = 0; pass < 2; ++pass) {
        plain.evict();
        seconds += timed([&] { plain.read(); });
      }
      taken.read_twice.at(way).push_back(seconds);
      remove_untimed(plain.path);
    }
  }
  taken.extra_mib = status_mib("VmHWM:") - resident;
  return taken;
}

/// Our speed as a percentage of plain I/O's, as the median over the rounds.
double speed_against(const std::vector<double>& ours, std::vector<double> plain) {
  std::ranges::transform(plain, ours, plain.begin(), std::divides{});
  return 100 * bench::median_of(plain);
}

void print_row(const char* what, std::size_t units, const std::vector<double>& ours,
               const std::array<std::vector<double>, 2>& plain) {
  const double cached = speed_against(ours, plain[0]);
  const double direct = speed_against(ours, plain[1]);
  std::cout << "| " << what << " | " << units * unit_size * bytes_per_parameter / mebi << " | "
            << bench::median_of(ours) << " | " << cached << "% | " << direct << "% |\n";
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: checkpoint_benchmark FOLDER\n";
    return 2;
  }
  const fs::path folder = fs::path(argv[1]) / ("checkpoint-benchmark-" + std::to_string(getpid()));
  fs::create_directories(folder);
  std::cout << std::fixed << std::setprecision(2)
            << "| | MiB | seconds | speed of plain | of plain, direct |\n";
  std::vector<timings> sizes;
  for (const std::size_t units : {std::size_t{6}, std::size_t{60}}) {
    ss::run_ranks(rank_count, [&](ss::thread_communicator& ranks) {
      const timings taken = measure_rank(ranks, folder, units);
      if (ranks.rank() == 0) {
        sizes.push_back(taken);
      }
    });
    print_row("save", units, sizes.back().save, sizes.back().write);
    print_row("load", units, sizes.back().load, sizes.back().read_twice);
  }
  fs::remove(folder);
  std::cout << "\nTen times the size: "
            << bench::median_of(sizes[1].save) / bench::median_of(sizes[0].save)
            << " times as long to save, "
            << bench::median_of(sizes[1].load) / bench::median_of(sizes[0].load) << " to load.\n"
            << "Memory beyond the optimizers, for both ranks: " << sizes[0].extra_mib << " and "
            << sizes[1].extra_mib << " MiB.\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
