// What cannot fit this machine is refused on every rank, before anything is allocated.

#include <algorithm>
#include <array>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include <sys/resource.h>
#include <unistd.h>

#include <shardstep/zero/detail/engine/admission.hpp>

#include "memory/counting_resource.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"
#include "zero/trainer.hpp"

namespace test {
namespace {

/// Two ranks at stage 1, of which each needs about `bytes`.
job job_needing(std::size_t bytes) {
  job run = copying(job_at(1, 2, ss::precision_id::mixed_bf16));
  run.how.layout = {};
  for (const std::string name : {"a", "b", "c", "d", "e", "f", "g", "h", "i", "j"}) {
    run.how.layout.add_unit(name, {{.name = name, .shape = {bytes / 100}}});
  }
  return run;
}

/// The error that both ranks get. The allocator has no room, so a check that wrongly passes is
/// safe.
std::string refusal_of(const job& run) {
  std::array<counting_resource, 2> memory{counting_resource{0}, counting_resource{0}};
  const auto errors = on_ranks(2, [&](ss::communicator_ref ranks) {
    setup how = run.how;
    how.options.memory = &memory.at(static_cast<std::size_t>(ranks.rank()));
    return error_of([&] { make_optimizer(how, ranks); });
  });
  if (memory[0].requests() + memory[1].requests() > 0) {
    return "it began to allocate";
  }
  return errors[0] == errors[1] ? errors[0] : "the errors differ";
}

ss::memory_limit tightest_limit() {
  return std::ranges::min(ss::current_memory_limits(), {}, &ss::memory_limit::available);
}

}  // namespace

TEST_CASE("two local ranks that each fit the host, but not together, are refused") {
  const ss::memory_limit limit = tightest_limit();
  job run = job_needing(limit.available / 10 * 7);
  const std::size_t each = ss::plan_memory(run.how.layout, shape_of(run)).host.total();
  REQUIRE(each < limit.available);
  CHECK_THAT(refusal_of(run), contains("resource_error") && contains(std::to_string(2 * each)) &&
                                  contains("for 2 ranks") && contains("are available under the ") &&
                                  contains("would fit at ZeRO stage"));

  run.how.options.budget.check_machine = false;
  CHECK(refusal_of(run) == "it began to allocate");
}

TEST_CASE("the user's budget covers all ranks on the host, and their reserves") {
  job run = job_needing(1'000'000);
  ss::memory_budget& budget = run.how.options.budget;
  budget.check_machine = GENERATE(true, false);
  budget.host = 2 * ss::plan_memory(run.how.layout, shape_of(run)).host.total();
  CHECK(refusal_of(run) == "it began to allocate");
  budget.host_reserve = 1;
  CHECK_THAT(refusal_of(run), contains("under the memory budget"));
}

TEST_CASE("a limit that only one rank has is the same error on all") {
  const auto errors = on_ranks(3, [&](ss::communicator_ref ranks) {
    setup how = job_needing(1'000'000).how;
    how.options.budget.host = ranks.rank() == 2 ? 1000 : 1'000'000'000;
    return error_of([&] { make_optimizer(how, ranks); });
  });
  CHECK_THAT(errors[0], contains("(1000 bytes) are available"));
  CHECK(errors == std::vector(3, errors[0]));
}

TEST_CASE("the address-space limit counts what the process has mapped already") {
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  rlimit usual{};
  getrlimit(RLIMIT_AS, &usual);
  const rlimit tight{pages * static_cast<std::size_t>(sysconf(_SC_PAGESIZE)) + (1U << 29U),
                     usual.rlim_max};
  setrlimit(RLIMIT_AS, &tight);
  const std::string error = refusal_of(job_needing(270'000'000));
  setrlimit(RLIMIT_AS, &usual);
  CHECK_THAT(error, contains("for 2 ranks") && contains("ulimit -v"));
}

TEST_CASE("files that do not fit their folder are refused with its name and size") {
  const scratch_folder folder;
  job run = copying(job_at(3, 2, ss::precision_id::mixed_bf16));
  run.how.layout = {};
  for (std::size_t unit = 0; unit < 20'000; ++unit) {
    const std::size_t size = std::filesystem::space(folder.path()).capacity / 100'000;
    run.how.layout.add_unit(std::to_string(unit),
                            {{.name = std::to_string(unit), .shape = {size}}});
  }
  run.how.options.offload = ss::offload_options::to(ss::tier::disk, ss::zero<3>{}, folder.path());
  CHECK_THAT(refusal_of(run), contains("for 2 ranks") && contains(folder.path()));
}

TEST_CASE("a shared-memory folder works, and its files count against the budget") {
  if (!ss::current_folder_limits("/dev/shm").in_memory || access("/dev/shm", W_OK) != 0) {
    WARN("skipped: a shared-memory folder, since /dev/shm is none that can be written");
    return;
  }
  const scratch_folder folder("/dev/shm");
  job run = copying(job_at(2, 2));
  const outcome expected = train(run);
  run.how.options.offload = ss::offload_options::to(ss::tier::disk, ss::zero<2>{}, folder.path());
  CHECK(difference(train(run), expected) == none);

  run.how.options.budget.host = 2 * ss::plan_memory(run.how.layout, shape_of(run)).host.total();
  CHECK_THAT(refusal_of(run), contains(folder.path() + "', which is in memory"));
}

TEST_CASE("ranks share a limit only within one host and scope") {
  const auto counts = on_ranks(4, [](ss::communicator_ref ranks) {
    std::vector<ss::memory_limit> limits{{.scope = "host"}, {.scope = "host"}};
    if (ranks.rank() != 1) {
      limits.push_back({.scope = "cgroup"});
    }
    ss::detail::count_sharers(ranks, ranks.rank() == 3 ? "far" : "near", limits);
    return std::to_string(limits.front().ranks) + std::to_string(limits.back().ranks);
  });
  CHECK(counts == std::vector<std::string>{"32", "33", "32", "11"});
}

}  // namespace test
