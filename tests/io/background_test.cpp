// Saves in the background. A stalled disk shows what goes on meanwhile, without timing anything.

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <sys/wait.h>
#include <unistd.h>

#include <shardstep/io.hpp>

#include "io/alone.hpp"
#include "offload/faulty_disk.hpp"
#include "support/standard_error.hpp"

namespace test {
namespace {

outcome after_steps(job run, std::size_t steps) {
  run.micro_batches.assign(steps, 1);
  return train(run);
}

outcome as_loaded(const job& run, const std::string& folder) {
  return train(run, [&](trainer& self) {
    load(*self.held, latest_in(folder));
    return self.snapshot();
  });
}

/// Ends a stall once `work` has had time to go wrong, were it not to wait.
void outlast(std::optional<stalled_disk>& stall, const std::function<void()>& work) {
  const std::jthread later([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds{50});
    stall.reset();
  });
  work();
}

TEST_CASE(
    "with a snapshot, steps go on while the disk stalls, and the checkpoint is of its own step") {
  const scratch_folder folder;
  const int number = GENERATE(range(0, 6));
  const auto index = static_cast<std::size_t>(number);
  job run = job_at(number % 4, 2, (index < 3 ? all_precisions : lean_precisions).at(index % 3));
  run.how.options.snapshot_buffer = true;
  run.how.options.ema_decay = 0.5;
  if (number % 2 == 1) {
    run.how.options.offload =
        ss::offload_options::to(ss::tier::disk, ss::zero_stage{run.how.stage}, folder.path());
  }
  CAPTURE(name_of(run));
  std::optional<stalled_disk> stall(std::in_place);
  std::size_t listed_meanwhile = 1;
  const outcome trained = train(run, [&](trainer& self) {
    self.iterate();
    ss::save_checkpoint(*self.held, folder.path(), {.background = true});
    outcome seen = self.finish();
    if (self.rank() == 0) {
      listed_meanwhile = checkpoints_in(folder.path()).size();
      stall.reset();
    }
    ss::finish_saving(*self.held);
    return seen;
  });
  CHECK(listed_meanwhile == 0);
  CHECK(difference(trained, train(run)) == none);
  CHECK(state_difference(as_loaded(run, folder.path()), after_steps(run, 1)) == none);

  const std::string blocking = folder.path() + "/blocking";
  train(run, [&](trainer& self) {
    self.iterate();
    save(*self.held, blocking);
    return outcome{};
  });
  CHECK(manifest_apart_from_its_run(latest_in(folder.path())) ==
        manifest_apart_from_its_run(latest_in(blocking)));
  CHECK(tree_of(latest_in(folder.path())) == tree_of(latest_in(blocking)));
}

TEST_CASE("the snapshot is in the plan, and is a rank's share of the trained state") {
  job run =
      job_with({{"trained", {1 << 16}}, {.name = "base", .shape = {1 << 18}, .frozen = true}}, 2);
  run.how.stage = GENERATE(0, 3);
  run.how.precision = ss::precision_id::mixed_bf16;
  const std::size_t without = ss::plan_memory(run.how.layout, shape_of(run)).host.total();
  run.how.options.snapshot_buffer = true;
  CHECK(ss::plan_memory(run.how.layout, shape_of(run)).host.total() - without ==
        12 * (1 << 16) / 2);
}

TEST_CASE("without one, the passes go on, and whatever changes an array waits") {
  const job run = job_at(3, 1);
  alone one(run);
  one.self.iterate();
  const std::string first = save(*one, one.at("first"));
  one.self.iterate();

  std::optional<stalled_disk> stall(std::in_place);
  const std::string path = ss::save_checkpoint(*one, one.at("run"), {.background = true});
  one.self.backward();
  CHECK_FALSE(std::filesystem::exists(path));
  const std::vector<float> ones(30, 1.0F);
  const std::vector<std::function<void()>> changes{
      [&] { one.self.step(); },
      [&] { one.self->write(one.self.tensor("base"), 0, ones); },
      [&] { one.self->write_state(1, one.self.tensor("w"), 0, ones); },
      [&] { one.self->initialize([](auto, auto, auto) {}); },
      [&] { load(*one, first); },
      [&] { load_weights(*one, first); }};
  outlast(stall, changes.at(GENERATE(range(0U, 6U))));
  ss::finish_saving(*one);
  CHECK(path == latest_in(one.at("run")));
  CHECK(state_difference(as_loaded(run, one.at("run")), after_steps(run, 2)) == none);
}

TEST_CASE("one rank's failure is thrown on all by finish_saving or the next save, and only once") {
  const scratch_folder folder;
  job run = job_at(3, 4);
  run.how.options.replicas = 2;
  const bool by_saving = GENERATE(false, true);
  std::vector<std::string> errors;
  const faulty_disk disk;
  const std::string printed = standard_error_of([&] {
    errors = on_ranks(run.ranks, [&](ss::communicator_ref ranks) {
      trainer self(run, ranks);
      save(*self.held, folder.path());
      if (ranks.rank() == 0) {
        faulty_disk::set({.failing_transfer = 2});
      }
      save_in_background(*self.held, folder.path());
      self.iterate();
      std::string error = error_of([&] {
        by_saving ? static_cast<void>(save(*self.held, folder.path()))
                  : ss::finish_saving(*self.held);
      });
      ss::finish_saving(*self.held);
      self.iterate();
      return error;
    });
  });
  CHECK_THAT(errors[0], contains("cannot write") && contains("Input/output error"));
  CHECK(errors == std::vector<std::string>(4, errors[0]));
  CHECK_THAT(printed, contains("has failed in the background on rank"));
  CHECK(checkpoints_in(folder.path()).size() == 1);
  CHECK(tree_of(folder.path()).size() ==
        8);  // One folder, a manifest, and two parts of three arrays.
}

TEST_CASE("a save in the background keeps its folder when the working directory changes") {
  const alone one;
  const std::filesystem::path before = std::filesystem::current_path();
  std::filesystem::current_path(one.folder);
  {
    const stalled_disk stall;
    CHECK(ss::save_checkpoint(*one, "run", {.background = true}) == "run/checkpoint-000001-step-0");
    std::filesystem::current_path(before);
  }
  ss::finish_saving(*one);
  CHECK(checkpoints_in(one.at("run")).size() == 1);
}

TEST_CASE("a forked child neither waits for its parent's save nor harms it") {
  alone one(job_at(3, 1));
  {
    const stalled_disk stall;
    save_in_background(*one, one.at("run"));
    const pid_t child = fork();
    if (child == 0) {
      ss::finish_saving(*one);
      one.self.held.reset();
      _exit(0);
    }
    int status = 1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
  }
  ss::finish_saving(*one);
  CHECK(load(*one, latest_in(one.at("run"))).step == 0);
}

}  // namespace
}  // namespace test
