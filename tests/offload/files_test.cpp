// Offload to files gives the bits of memory, or an error with the path and the cause.

#include <array>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <future>
#include <iterator>
#include <string>
#include <vector>

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "offload/faulty_disk.hpp"
#include "support/catch.hpp"
#include "support/floats.hpp"
#include "support/scratch_folder.hpp"
#include "zero/trainer.hpp"

namespace test {
namespace {

/// With a tensor of 1 MiB + 12 bytes, which takes more chunks than the ring holds.
job odd_sized_job(int stage, int ranks, ss::precision_id precision = ss::precision_id::mixed_bf16) {
  job run = job_at(stage, ranks, precision);
  run.how.layout.add_unit("odd", {{.name = "odd", .shape = {(1 << 18) + 3}}});
  run.how.options.max_grad_norm = 1;
  run.micro_batches = {1, 1};
  return run;
}

job on_disk(job run, const scratch_folder& folder) {
  run.how.options.offload =
      ss::offload_options::to(ss::tier::disk, ss::zero_stage{run.how.stage}, folder.path());
  return run;
}

job with_plain_io(job run) {
  run.how.options.offload.io_uring = false;
  return run;
}

std::string file_io_of(const job& run) {
  ss::single_rank alone;
  return make_optimizer(run.how, alone)->file_io();
}

}  // namespace

TEST_CASE("every stage, rule and precision gives the bits of memory") {
  const auto choice = GENERATE(range<std::size_t>(0, 15));
  const int stage = std::array{1, 2, 3, 3, 3}[choice % 5];
  job run = odd_sized_job(stage, 1 + static_cast<int>(choice / 5), all_precisions[choice % 3]);
  run.how.rule = busy_rules[choice % 4];
  run.how.options.overlap = choice % 4 != 1;
  run.how.options.max_micro_batches = choice % 2 == 0 ? 1 : 2;
  run.micro_batches = {run.how.options.max_micro_batches, 1, 1};
  run.how.options.buckets.largest_resident_unit = stage < 3 ? 1536 : 0;
  // An overflow, and a unit that is left out.
  run.gradient = [plain = run](const site& at) {
    return at.iteration == 1 && at.index == 200'000 ? infinity : plain.gradient_at(at);
  };
  run.omits = [](int iteration, int, ss::unit_id id) {
    return iteration == 2 && id == ss::unit_id{1};
  };
  const outcome expected = train(run);
  REQUIRE(expected.reports[1].non_finite_tensor == "odd");

  const scratch_folder folder;
  run = on_disk(run, folder);
  ss::offload_options& offload = run.how.options.offload;
  offload.io_uring = choice % 4 != 2;
  offload.direct_io = choice % 4 != 3;
  // At stage 3: the states, then the weights too, then everything.
  offload.weights = choice % 5 > 2 ? offload.weights : ss::tier::device;
  offload.gradients = choice % 5 > 3 ? offload.gradients : ss::tier::device;
  CAPTURE(name_of(run), choice);
  CHECK(difference(train(run), expected) == none);
}

TEST_CASE("writes and reads at any place in a file leave their neighbours alone") {
  const job run = odd_sized_job(3, GENERATE(1, 2));
  const auto script = [](trainer& self) {
    for (const std::size_t first : {0U, 1U, 16'383U, 16'384U, 131'000U, 222'147U}) {
      for (const std::size_t size : {40'000U, 16'384U, 1U, 0U}) {
        self->write(self.tensor("odd"), first, std::vector(size, static_cast<float>(first + size)));
      }
      self->write(self.tensor("base"), first % 590, std::array{1.0F, 2.0F});
    }
    return self.finish();
  };
  const scratch_folder folder;
  CHECK(difference(train(on_disk(run, folder), script), train(run, script)) == none);
}

TEST_CASE("short transfers and a file system that lacks features change no bit") {
  const job run = odd_sized_job(3, 2);
  const outcome expected = train(run);
  const scratch_folder folder;
  const std::array<disk_faults, 5> cases{{{.longest_transfer = 12'288},
                                          {.longest_transfer = 10'001, .refuses_direct_io = true},
                                          {.has_fallocate = false},
                                          {.has_fallocate = false, .fallocate_error = EINVAL},
                                          {.has_nameless_files = false}}};
  for (const disk_faults& faults : cases) {
    const faulty_disk disk(faults);
    CHECK(difference(train(with_plain_io(on_disk(run, folder))), expected) == none);
    CHECK(faulty_disk::transfers() > 0);
    CHECK(std::filesystem::is_empty(folder.path()));
  }
}

TEST_CASE("every transfer suits a machine with 64 KiB pages") {
  const scratch_folder folder;
  const faulty_disk disk;
  train(with_plain_io(on_disk(odd_sized_job(3, 3), folder)));
  CHECK(faulty_disk::transfers() > 100);
  CHECK(faulty_disk::misaligned_transfers() == 0);
}

TEST_CASE("the optimizer says how it reaches its files") {
  const scratch_folder folder;
  const job run = on_disk(job_at(1, 1), folder);
  CHECK(file_io_of(job_at(1, 1)).empty());
  CHECK_THAT(file_io_of(with_plain_io(run)),
             contains("plain reads and writes (io_uring is switched off)"));
  if (const std::string usual = file_io_of(run); usual != "io_uring, direct I/O") {
    WARN("skipped: io_uring with direct I/O, since here it is " << usual);
  }
  const faulty_disk disk({.refuses_direct_io = true});
  CHECK_THAT(file_io_of(run), contains("through the page cache"));
}

TEST_CASE("files are reserved at construction, and have no name and no mapping") {
  const scratch_folder parent;
  job run = on_disk(odd_sized_job(3, 1), parent);
  const std::string folder = run.how.options.offload.folder += "/made/on/demand";
  {
    ss::single_rank alone;
    const auto made = make_optimizer(run.how, alone);
    std::size_t reserved = 0;
    for (const int descriptor : descriptors_in(folder)) {
      struct stat status{};
      fstat(descriptor, &status);
      reserved += std::min<std::size_t>(static_cast<std::size_t>(status.st_size),
                                        512 * static_cast<std::size_t>(status.st_blocks));
    }
    CHECK(reserved == made->memory().disk.total());
    CHECK(std::filesystem::is_empty(folder));
    std::ifstream maps("/proc/self/maps");
    CHECK_THAT(std::string(std::istreambuf_iterator<char>(maps), {}), !contains(folder));
  }
  CHECK(descriptors_in(folder).empty());
}

TEST_CASE("two jobs in one folder do not disturb each other") {
  const scratch_folder folder;
  const job first = odd_sized_job(3, 2);
  job second = first;
  second.how.rule = busy_rules[1];
  auto other = std::async(std::launch::async, [&] { return train(on_disk(second, folder)); });
  CHECK(difference(train(on_disk(first, folder)), train(first)) == none);
  CHECK(difference(other.get(), train(second)) == none);
}

TEST_CASE("a disk that fills up is an error at construction, with the path and the cause") {
  const scratch_folder folder;
  const job run = on_disk(odd_sized_job(3, 2), folder);
  const faulty_disk disk({.has_fallocate = GENERATE(true, false), .space = 3 << 20});
  const auto errors = on_ranks(2, [&](ss::communicator_ref ranks) {
    return error_of([&] { make_optimizer(run.how, ranks); });
  });
  for (const std::string& error : errors) {
    CHECK_THAT(error, contains("resource_error") && contains(folder.path()) &&
                          contains("No space left on device"));
  }
  CHECK(descriptors_in(folder.path()).empty());
}

TEST_CASE("a file-size limit is an error, and not SIGXFSZ") {
  const scratch_folder folder;
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{1 << 20, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string error = error_of([&] { train(on_disk(odd_sized_job(3, 1), folder)); });
  setrlimit(RLIMIT_FSIZE, &usual);
  CHECK_THAT(error, contains("ulimit -f") && contains(folder.path()));
}

TEST_CASE("offload settings that cannot work are refused") {
  const scratch_folder folder;
  std::ofstream(folder.path() + "/file") << "in the way";
  const auto refused = [&](int stage, const ss::offload_options& offload) {
    job run = job_at(stage, 2);
    run.how.options.offload = offload;
    return error_of([&] { train(run); });
  };
  constexpr ss::tier disk = ss::tier::disk;
  CHECK_THAT(refused(0, {.states = disk, .folder = "."}), contains("stage 0"));
  CHECK_THAT(refused(3, {.states = disk}), contains("offload.folder"));
  CHECK_THAT(refused(3, {.weights = disk}), contains("offload.states to tier::disk"));
  CHECK_THAT(refused(3, {.states = disk, .gradients = disk}), contains("with the weights"));
  CHECK_THAT(refused(3, {.states = disk, .file_chunk_size = 0}), contains("file_chunk_size is 0"));
  CHECK_THAT(refused(1, {.states = disk, .folder = folder.path() + "/file/below"}),
             contains("/file/below") && contains("Not a directory"));
}

TEST_CASE("any one transfer that fails is the same error on every rank, now and from then on") {
  const scratch_folder folder;
  job run = with_plain_io(on_disk(job_at(3, GENERATE(1, 2), ss::precision_id::mixed_bf16), folder));
  run.how.options.overlap = GENERATE(false, true);
  const faulty_disk disk;
  std::size_t failing = 1;
  for (;; ++failing) {
    CAPTURE(name_of(run), run.how.options.overlap, failing);
    const auto errors = on_ranks(run.ranks, [&](ss::communicator_ref ranks) {
      trainer self(run, ranks);
      self.iterate();
      (void)ss::gather_values(ranks, 0);
      if (ranks.rank() == 0) {
        faulty_disk::set({.failing_transfer = failing});
      }
      (void)ss::gather_values(ranks, 0);
      const std::string error = error_of([&] { self.iterate(); });
      (void)ss::gather_values(ranks, 0);  // The communicator is still of use.
      const auto again = [&] { self->gather(ss::unit_id{0}); };
      return error == no_error || error_of(again) == error ? error : "it went on after " + error;
    });
    const bool reached = faulty_disk::transfers() >= failing;
    faulty_disk::set({});
    if (!reached) {
      break;
    }
    CHECK_THAT(errors[0], contains(folder.path()) && contains("Input/output error") &&
                              contains("cannot go on") && !contains("it went on"));
    CHECK(errors.back() == errors[0]);
  }
  CHECK(failing > 20);
}

TEST_CASE("a write that fails in the page cache, after it has returned, is reported") {
  const scratch_folder folder;
  job run = on_disk(job_at(GENERATE(1, 3), 2), folder);
  run.how.options.offload.direct_io = false;
  const faulty_disk disk({.loses_writes = true});
  CHECK_THAT(error_of([&] { train(run); }), contains("cannot write") && contains("cannot go on"));
}

TEST_CASE("a file that fails in mid-update stops every rank, with or without io_uring") {
  const scratch_folder folder;
  job run = on_disk(odd_sized_job(2, 2), folder);
  run.how.options.offload.io_uring = GENERATE(true, false);
  const bool shrinks = GENERATE(true, false);
  const auto errors = on_ranks(2, [&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    self.iterate();
    if (ranks.rank() == 0) {
      const int victim = descriptors_in(folder.path()).back();
      const int read_only = open("/dev/zero", O_RDONLY | O_CLOEXEC);
      static_cast<void>(shrinks ? ftruncate(victim, 3 << 16) : dup2(read_only, victim));
      close(read_only);
    }
    (void)ss::gather_values(ranks, 0);
    const std::string error = error_of([&] { self.iterate(); });
    std::array<float, 1> value{};
    return error_of([&] { self->read(ss::tensor_id{0}, 0, value); }) == error ? error : "went on";
  });
  CHECK_THAT(errors[0], contains(folder.path()) &&
                            contains(shrinks ? "ends too soon" : "Bad file descriptor"));
  CHECK(errors[1] == errors[0]);
}

}  // namespace test
