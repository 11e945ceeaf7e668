// Checkpoints of groups, each tensor's step count and the EMA.

#include <string>
#include <vector>

#include <shardstep/io.hpp>

#include "groups/group_job.hpp"
#include "support/catch.hpp"
#include "support/scratch_folder.hpp"

namespace test::groups {
namespace {

void save_after(int iterations, const group_job& run, const std::string& folder) {
  on_cpu(run, [&](rank_loop& loop) {
    loop.run_to(iterations);
    ss::save_checkpoint(loop, folder);
    return results{};
  });
}

/// The warnings of a load by a lone rank, or its error.
std::string complaints_of(const group_job& run, const std::string& folder) {
  std::string all;
  const std::string error = error_of([&] {
    on_cpu(run, [&](rank_loop& loop) {
      const ss::loaded_checkpoint loaded =
          ss::load_checkpoint(loop, ss::list_checkpoints(folder).at(0));
      for (const std::string& warning : loaded.warnings) {
        all += warning + "\n";
      }
      return results{};
    });
  });
  return error == no_error ? all : error;
}

TEST_CASE("a run with groups resumes bit for bit, on other ranks and at another stage") {
  for (const ss::precision_id precision :
       {ss::precision_id::mixed_fp16, ss::precision_id::compact}) {
    const scratch_folder folder;
    const scratch_folder files;
    const group_job base{.precision = precision};
    const results unbroken = on_cpu(base);
    save_after(3, at(base, 2, 4), folder.path());
    CHECK(complaints_of(base, folder.path()).empty());
    for (const group_job& run :
         {at(base, 0, 2), offloaded(at(base, 3, 2), ss::tier::disk, files.path())}) {
      CAPTURE(name_of(run));
      const results resumed = on_cpu(run, [&](rank_loop& loop) {
        loop.run_to(2);
        engine_of(loop).swap_ema(true);
        static_cast<void>(ss::load_latest_checkpoint(loop, folder.path()));
        return loop.finish();
      });
      results from_the_load = resumed;
      from_the_load.norms.erase(from_the_load.norms.begin(), from_the_load.norms.begin() + 2);
      CHECK(difference(from_the_load, unbroken) == none);
    }
  }
}

TEST_CASE("a load restores each group's rate") {
  const scratch_folder folder;
  on_cpu({}, [&](rank_loop& loop) {
    engine_of(loop).rules()[3].set_lr(0.625);
    ss::save_checkpoint(loop, folder.path());
    engine_of(loop).rules().set_lr(1);
    static_cast<void>(ss::load_latest_checkpoint(loop, folder.path()));
    CHECK(engine_of(loop).rules()[0].lr() == 0.02);
    CHECK(engine_of(loop).rules()[3].lr() == 0.625);
    return results{};
  });
}

ss::layout model_with(const std::string& name,
                      const std::function<void(ss::tensor_spec&)>& change) {
  const ss::layout usual = mixed_model();
  ss::layout changed;
  for (const ss::tensor_id tensor : usual.tensors()) {
    ss::tensor_spec spec = usual.tensor(tensor);
    if (spec.name == name) {
      change(spec);
    }
    changed.add_unit(spec.name, {spec});
  }
  return changed;
}

TEST_CASE("a resume names what has changed about groups, and refuses other rules") {
  const scratch_folder folder;
  save_after(2, {}, folder.path());
  group_job run{.model = model_with("qkv", [](ss::tensor_spec& spec) { spec.matrix = {}; })};
  std::get<ss::momentum_sgd>(run.rules[3]).momentum = 0.5;
  std::get<ss::adamw>(run.rules[1]).lr = 0.25;
  run.options.skip_unused = false;
  run.options.ema_decay.reset();
  CHECK_THAT(complaints_of(run, folder.path()),
             contains("momentum of group 3 = 0.9; going on with 0.5") &&
                 contains("lr of group 1 = 0.01") && contains("skip_unused = true") &&
                 contains("has an EMA; going on without it") &&
                 contains("split into [24, 12, 12] for tensor 'qkv'"));

  const scratch_folder without_ema;
  save_after(2, run, without_ema.path());
  CHECK_THAT(complaints_of({}, without_ema.path()), contains("has no EMA"));

  run.model = model_with("up", [](ss::tensor_spec& spec) { spec.group = 1; });
  run.rules[2] = ss::adamw{};
  CHECK_THAT(complaints_of(run, folder.path()),
             contains("'up' is in group 0 there and 1 here") &&
                 contains("adamw (states: 2), lamb (states: 2)"));
}

/// It made tests/fixtures/checkpoint_v3, which is never to be made again.
group_job fixture_job() {
  group_job run{.model = {}, .precision = ss::precision_id::compact, .iterations = 3};
  run.model.add_unit("all", {{.name = "rare", .shape = {40}, .group = 1},
                             {.name = "w", .shape = {9, 30}},
                             {.name = "frozen", .shape = {3}, .frozen = true}});
  run.rules = {ss::momentum_sgd{.lr = 0.02}, ss::lamb{.lr = 0.01}};
  return run;
}

TEST_CASE("a checkpoint of format version 3 loads") {
  const results loaded = on_cpu(fixture_job(), [](rank_loop& loop) {
    CHECK(ss::load_checkpoint(loop, FIXTURES "/checkpoint_v3").warnings.empty());
    return loop.snapshot();
  });
  CHECK(loaded.steps == std::vector<std::int64_t>{1, 3, 0});
  CHECK(difference(loaded, on_cpu(fixture_job())) == none);
}

}  // namespace
}  // namespace test::groups
