// What concerns MPI alone. The cases that it shares with thread ranks are linked in too.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <span>
#include <string>
#include <vector>

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "groups/group_job.hpp"
#include "hangs/on_mpi.hpp"
#include "hangs/ranks.hpp"
#include "support/catch.hpp"
#include "support/refusal.hpp"
#include "zero/trainer.hpp"

namespace test {

static_assert(ss::communicator<ss::mpi_communicator>);

TEST_CASE("MPI keeps the contract") { check_data_contract({launch_ranks}, GENERATE(1, 2, 3)); }

TEST_CASE("MPI keeps the contract when a transfer goes in pieces") {
  const auto launch = [](int size, std::chrono::duration<double> timeout, const rank_work& work) {
    return launch_mpi(size, {.timeout = timeout, .largest_message = 4096}, work);
  };
  check_data_contract({launch}, 3);
}

TEST_CASE("MPI names a rank that fails") { check_failure_contract({launch_ranks}, GENERATE(2, 3)); }

TEST_CASE("MPI gives the bits of thread ranks") {
  const int stage = GENERATE(0, 1, 2, 3);
  const int choice = GENERATE(0, 1, 2);
  job run = job_at(stage, choice == 0 ? 2 : 3,
                   all_precisions.at(static_cast<std::size_t>((stage + choice) % 3)));
  // Past the size that MPI sends without waiting for the receiver.
  run.how.layout.add_unit("large", {{.name = "large", .shape = {120'001}}});
  run.how.options.max_grad_norm = 1;
  run.how.options.max_micro_batches = choice == 1 ? 2 : 1;
  run.how.options.overlap = choice != 2;
  run.how.options.share_memory = GENERATE(true, false);
  run.how.options.buckets = {.largest_resident_unit = 1536, .update_wave = 1};
  run.micro_batches = {run.how.options.max_micro_batches, 1, 1};
  CAPTURE(name_of(run));
  const outcome expected = train(run);
  const auto differences = launch_mpi(run.ranks, {}, [&](ss::communicator_ref ranks, const auto&) {
    trainer self(run, ranks);
    const bool as_asked = (self->exchange() == "in place") == run.how.options.share_memory;
    return as_asked ? difference(self.finish(), expected) : self->exchange();
  });
  CHECK(differences == std::vector(differences.size(), std::string{none}));
}

TEST_CASE("so do groups with LAMB and Muon, and the caller's buffers") {
  groups::group_job run = groups::at({.iterations = 2}, GENERATE(0, 1, 3), 2);
  if (run.stage == 1) {
    run = groups::at(GENERATE(true, false) ? groups::with_long_tensors() : run, 1, 2);
    run.lends = GENERATE(groups::lending::flat, groups::lending::list);
  } else {
    run.options.share_memory = GENERATE(true, false);
  }
  const groups::results expected = groups::on_cpu(run);
  const auto differences = launch_mpi(run.ranks, {}, [&](ss::communicator_ref ranks, const auto&) {
    return groups::difference(groups::run_rank(run, ranks), expected);
  });
  CHECK(differences == std::vector(differences.size(), std::string{none}));
}

TEST_CASE("the shared memory is what the plans say, and is all reserved at construction") {
  job run = job_at(GENERATE(0, 1, 2, 3), 3);
  run.how.layout.add_unit("large", {{.name = "large", .shape = {1'000'001}}});
  const auto planned =
      static_cast<double>(3 * ss::plan_memory(run.how.layout, shape_of(run)).shared);
  const auto taken = launch_mpi(3, {}, [&](ss::communicator_ref ranks, const auto&) {
    const auto made = make_optimizer(run.how, ranks);
    std::ifstream maps("/proc/self/maps");
    std::string line;
    while (std::getline(maps, line) && line.find("/dev/shm/#") == std::string::npos) {
    }
    struct stat file{};
    const std::string path = "/proc/self/map_files/" + line.substr(0, line.find(' '));
    return stat(path.c_str(), &file) == 0 ? std::to_string(file.st_blocks * 512) : std::string{};
  });
  if (taken[0].empty()) {
    WARN("skipped: the size of the shared memory, which only root may look up");
  } else {
    CHECK(std::stod(taken[0]) >= planned);
    CHECK(std::stod(taken[0]) <= planned + 32'768);
  }
}

TEST_CASE("processes copy if one of them may not have a file of the size that sharing takes") {
  const job run = job_at(3, 3);
  const outcome expected = train(run);
  const int limited = GENERATE(0, 2);
  const auto results = launch_mpi(3, {}, [&](ss::communicator_ref ranks, const auto&) {
    rlimit usual{};
    getrlimit(RLIMIT_FSIZE, &usual);
    const rlimit low{ranks.rank() == limited ? 8192 : usual.rlim_cur, usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &low);
    trainer self(run, ranks);
    setrlimit(RLIMIT_FSIZE, &usual);
    return self->exchange() + "; " + difference(self.finish(), expected);
  });
  for (const std::string& result : results) {
    CHECK_THAT(result, contains("copying, because") && contains("(ulimit -f); none"));
  }
}

TEST_CASE("processes copy if one of them has the address space only for that") {
  job run = job_at(1, 3);
  run.how.layout.add_unit("large", {{.name = "large", .shape = {1U << 23U}}});
  run.how.options.overlap = false;  // A second thread would take address space of its own.
  // Copying maps 85 MiB, and sharing 149 MiB.
  const auto results = launch_mpi(3, {}, [&](ss::communicator_ref ranks, const auto&) {
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    rlimit usual{};
    getrlimit(RLIMIT_AS, &usual);
    const rlimit low{(pages * static_cast<rlim_t>(sysconf(_SC_PAGESIZE))) + (140U << 20U),
                     usual.rlim_max};
    setrlimit(RLIMIT_AS, ranks.rank() == 1 ? &low : &usual);
    std::string exchange;
    const std::string error =
        error_of([&] { exchange = make_optimizer(run.how, ranks)->exchange(); });
    setrlimit(RLIMIT_AS, &usual);
    return exchange + error;
  });
  for (const std::string& result : results) {
    CHECK_THAT(result, contains("copying, because") && contains("ulimit -v"));
  }
}

TEST_CASE("the caller's own messages never meet the communicator's") {
  start_mpi();
  ss::mpi_communicator ranks(MPI_COMM_WORLD);
  int received = -1;
  MPI_Request pending = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &pending);
  CHECK(ss::gather_values(ranks, 10 * ranks.rank()).at(1) == 10);
  const int own = 77;
  MPI_Send(&own, 1, MPI_INT, ranks.rank(), 0, MPI_COMM_WORLD);
  MPI_Wait(&pending, MPI_STATUS_IGNORE);
  CHECK(received == own);
}

TEST_CASE("an mpi_communicator refuses bad arguments") {
  start_mpi();
  const auto create = [](MPI_Comm comm, ss::mpi_options options) {
    return refusal([&] { const ss::mpi_communicator ranks(comm, options); });
  };
  CHECK_THAT(create(MPI_COMM_NULL, {}), contains("null"));
  CHECK_THAT(create(MPI_COMM_SELF, {.timeout = {}}), contains("timeout is 0"));
  CHECK_THAT(create(MPI_COMM_SELF, {.largest_message = 0}), contains("largest_message is 0"));
  CHECK_THAT(create(MPI_COMM_SELF, {.largest_message = 1ULL << 31U}), contains("2147483648"));
  CHECK_THAT(refusal([] { ss::run_mpi([](auto&) {}); }), contains("has been started"));
}

TEST_CASE("MPI moves messages past 2^31 bytes, in 8 GiB of memory", "[.][large]") {
  constexpr std::size_t words = (std::size_t{1} << 28U) + 17;
  const auto results = launch_mpi(2, {}, [&](ss::communicator_ref ranks, const auto&) {
    std::vector<std::uint64_t> all(2 * words);
    const auto count_wrong = [&] {
      std::uint64_t expected = 0;
      return std::count_if(all.begin(), all.end(), [&](auto word) { return word != ++expected; });
    };
    const std::size_t first = static_cast<std::size_t>(ranks.rank()) * words;
    for (std::size_t i = first; i < first + words; ++i) {
      all[i] = i + 1;
    }
    ranks.all_gather(as_bytes(std::span{all}.subspan(first, words)),
                     as_writable_bytes(std::span{all}));
    auto wrong = count_wrong();
    std::fill(all.begin(), ranks.rank() == 0 ? all.end() : all.begin(), 0);
    ranks.broadcast(as_writable_bytes(std::span{all}), 1);
    wrong += count_wrong();
    return std::to_string(wrong);
  });
  CHECK(results == std::vector<std::string>{"0", "0"});
}

}  // namespace test
