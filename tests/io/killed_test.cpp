// A save that is killed, at each point at which it changes the disk.

#include <array>
#include <cstdint>
#include <cstdlib>
#include <set>
#include <string>
#include <string_view>

#include "io/calls.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"
#include "zero/trainer.hpp"

namespace test {
namespace {

struct dying_job {
  dying_job(const std::string& start, int rank, int call) {
    const std::string command = "exec " + start + " '" + saves + "' " + std::to_string(rank) + " " +
                                std::to_string(call) + " >'" + folder.path() + "/calls' 2>&1";
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread runs.
    finished = std::system(command.c_str()) == 0;
    calls = contents_of(folder.path() + "/calls");
  }

  scratch_folder folder;
  std::string saves = folder.path() + "/saves";
  bool finished = false;
  std::string calls;
};

/// Returns the step of the latest checkpoint.
std::int64_t check_aftermath(const dying_job& killed) {
  static const std::array<outcome, 2> after_step{train(short_job(3, 2),
                                                       [](trainer& self) {
                                                         self.iterate();
                                                         return self.snapshot();
                                                       }),
                                                 train(short_job(3, 2))};
  CAPTURE(killed.calls);
  loaded found;
  const outcome seen = train(short_job(0, 1), [&](trainer& self) {
    for (const std::string& listed : checkpoints_in(killed.saves)) {
      load(*self.held, listed);
    }
    found = load_latest(*self.held, killed.saves).value_or(loaded{});
    save(*self.held, killed.saves, 1);
    return self.snapshot();
  });
  REQUIRE((found.step == 1 || found.step == 2));
  CHECK(found.warnings.empty());
  CHECK(state_difference(seen, after_step.at(static_cast<std::size_t>(found.step - 1))) == none);
  CHECK(tree_of(killed.saves).size() == 5);  // One folder, with a manifest and three arrays.
  return found.step;
}

TEST_CASE("thread ranks that are killed at any write leave a checkpoint, and leftovers go") {
  std::multiset<std::int64_t> steps;
  for (bool finished = false; !finished;) {
    REQUIRE(steps.size() < 100);
    const dying_job job(DYING_JOB " threads", 0, static_cast<int>(steps.size()) + 1);
    steps.insert(check_aftermath(job));
    finished = job.finished;
  }
  // A folder, seven files with a write and a sync each, its sync, and the renaming.
  CHECK(steps.count(1) == 17);
  CHECK(steps.count(2) == 11);
}

TEST_CASE("so do they in a save in the background, for which the end of the program waits") {
  std::int64_t step = 0;
  int call = 0;
  for (bool finished = false; !finished;) {
    REQUIRE(++call < 100);
    const dying_job job(DYING_JOB " background", 0, call);
    step = check_aftermath(job);
    finished = job.finished;
  }
  CHECK(call > 28);
  CHECK(step == 2);

  const dying_job exited(DYING_JOB " exit", 0, 0);
  CHECK(exited.finished);
  CHECK(check_aftermath(exited) == 2);
}

TEST_CASE("an MPI process that is killed in a save leaves a checkpoint, and leftovers go") {
  if (std::string_view{MPI_LOCAL}.empty()) {
    WARN("skipped: killing MPI processes, for want of mpirun");
    return;
  }
  // Each costs seconds, so this takes one call of each kind: the other rank's first write and last
  // sync; rank 0's manifest, its renaming, and its removal of the older checkpoint.
  const std::string start = "'" MPI_LOCAL "' shm 2 " DYING_JOB " mpi";
  for (const auto [rank, call, step] :
       {std::array{1, 1, 1}, {1, 6, 1}, {0, 8, 1}, {0, 11, 1}, {0, 15, 2}}) {
    CAPTURE(rank, call);
    const dying_job job(start, rank, call);
    CHECK_FALSE(job.finished);
    CHECK(check_aftermath(job) == step);
  }
}

TEST_CASE("all is on the disk before a checkpoint appears, and that before an older one goes") {
  const dying_job job(DYING_JOB " threads", 0, 0);
  REQUIRE(job.finished);
  const auto when = [&](const std::string& call) {
    CAPTURE(call, job.calls);
    REQUIRE(job.calls.find(call) != std::string::npos);
    return job.calls.rfind(call);
  };
  for (const std::string file : {"weights-00000", "weights-00001", "state0-00000", "state0-00001",
                                 "state1-00000", "state1-00001", "manifest"}) {
    CHECK(when("write " + file) < when("sync " + file));
    CHECK(when("sync " + file) < when("sync checkpoint-000002-step-2.partial"));
  }
  CHECK(when("sync checkpoint-000002-step-2.partial") < when("rename "));
  CHECK(when("rename ") < when("sync saves"));
  CHECK(when("sync saves") < job.calls.find("unlink "));
}

}  // namespace
}  // namespace test
