// What a checkpoint holds, and what a load does with it.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <random>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "io/alone.hpp"
#include "io/process_usage.hpp"
#include "offload/faulty_disk.hpp"
#include "support/floats.hpp"

namespace test {
namespace {

/// It made tests/fixtures/checkpoint_v1, which is never to be made again.
job fixture_job(int ranks) {
  job run = job_with({{.name = "h.0/weight", .shape = {20, 30}},
                      {.name = "基", .shape = {7}, .frozen = true},
                      {.name = "scalar"},
                      {.name = "empty", .shape = {0, 4}}},
                     ranks);
  run.how.precision = ss::precision_id::mixed_fp16;
  run.how.options.loss_scale = ss::loss_scaling{.initial = 64, .window = 2};
  return run;
}

TEST_CASE("a checkpoint of format version 1 loads") {
  alone here(fixture_job(1));
  here.self->initialize([](auto&&...) {});
  here.self->set_lr(1.0);
  const loaded found = load(*here, FIXTURES "/checkpoint_v1");
  CHECK(found.step == 3);
  CHECK(found.metadata == metadata{{"epoch", "2"}});
  CHECK(found.warnings.empty());
  CHECK(here.self->lr() == 0.01);
  CHECK(here.self->loss_scale() == 128);
  CHECK(rounding_seed_of(*here) == 0xfedc'ba98'7654'3210U);
  CHECK(state_difference(here.self.snapshot(), train(fixture_job(2))) == none);
}

TEST_CASE("its release never skipped unused tensors, so a resume that does is told") {
  job run = fixture_job(1);
  run.how.options.skip_unused = true;
  const alone here(run);
  const loaded found = load(*here, FIXTURES "/checkpoint_v1");
  REQUIRE(found.warnings.size() == 1);
  CHECK_THAT(found.warnings[0], contains("skip_unused = false"));
}

TEST_CASE("nothing is stored twice, even by ranks that each hold everything") {
  const scratch_folder folder;
  job run = job_with(
      {{.name = "w", .shape = {100'000}}, {.name = "f", .shape = {50'000}, .frozen = true}}, 3);
  run.how.stage = 0;
  run.how.precision = ss::precision_id::mixed_bf16;
  train(run, [&](trainer& self) {
    save(*self.held, folder.path());
    return outcome{};
  });
  std::size_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(latest_in(folder.path()))) {
    bytes += file.file_size();
  }
  constexpr std::size_t values = 12 * 100'000 + 2 * 50'000;
  CHECK(bytes > values);
  CHECK(bytes < values + 4000);
}

TEST_CASE("another precision gets the same masters and states, and its own loss scale") {
  for (const ss::precision_id from : all_precisions) {
    alone saver(job_at(1, 1, from));
    const outcome saved = saver.self.finish();
    const std::string path = save(*saver, saver.folder);
    for (const ss::precision_id to : all_precisions) {
      CAPTURE(from, to);
      alone loader(job_at(2, 1, to));
      const double own_scale = loader.self->loss_scale();
      loader.self.finish();
      load(*loader, path);

      outcome expected = saved;
      expected.working = rounded(to, saved.weights);
      const std::size_t frozen = ss::index_of(loader.self.tensor("base"));
      expected.weights[frozen] = expected.working[frozen];
      expected.loss_scale = from == to ? saved.loss_scale : own_scale;
      CHECK(state_difference(loader.self.snapshot(), expected) == none);
    }
  }
}

TEST_CASE("any layout loads on any ranks, in any grouping and order") {
  std::mt19937 random(2026);
  const auto below = [&](unsigned limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 25; ++trial) {
    std::vector<ss::tensor_spec> specs{{.name = "first", .shape = {1 + below(600)}}};
    for (int t = below(7); t > 0; --t) {
      specs.push_back(
          {.name = std::to_string(t), .shape = {below(40), below(60)}, .frozen = below(4) == 0});
    }
    job saver = job_with(specs, 1 + below(6));
    job loader = job_at(below(4), 1 + below(6));
    saver.how.stage = below(4);
    loader.how.layout = {};
    loader.how.options.buckets.largest_resident_unit = static_cast<std::size_t>(below(1500));
    std::ranges::reverse(specs);
    for (const ss::tensor_spec& spec : specs) {
      loader.how.layout.add_unit(spec.name, {spec});
    }
    CAPTURE(trial, name_of(saver), name_of(loader));

    const scratch_folder folder;
    outcome expected = train(saver, [&](trainer& self) {
      self.iterate();
      save(*self.held, folder.path());
      return self.snapshot();
    });
    for (tensors* each : {&expected.weights, &expected.working, &expected.states.front(),
                          &expected.states.back()}) {
      std::reverse(each->begin(), each->end());
    }
    CHECK(state_difference(train(loader,
                                 [&](trainer& self) {
                                   load(*self.held, latest_in(folder.path()));
                                   return self.snapshot();
                                 }),
                           expected) == none);
  }
}

TEST_CASE("any name, in any script, comes back") {
  const names texts{
      "слой.вес", "層/重み[0:3]", "وزن",    "🙂", "a\"b\\c\n\t", std::string("nul\0l", 5),
      "../../up", "e\u0301",      "\u00e9", " ",  "tensors",     std::string(100'000, 'x')};
  std::vector<ss::tensor_spec> specs;
  metadata extra{{"", ""}};
  for (const std::string& text : texts) {
    specs.push_back({.name = text, .shape = {3}});
    extra[text] = text;
  }
  alone exporter(job_with(specs));
  const tensors weights = exporter.self.finish().weights;
  export_weights(*exporter, exporter.at("модель.safetensors"));
  exporter.self->initialize(fill_initial);
  load_weights(*exporter, exporter.at("модель.safetensors"));
  CHECK(difference(exporter.self.snapshot().weights, weights) == none);

  specs.push_back({.name = "__metadata__", .shape = {3}});
  alone saver(job_with(specs));
  const outcome saved = saver.self.finish();
  const alone loader(job_with(specs));
  CHECK(load(*loader, save(*saver, saver.at("保存 \n"), 0, extra)).metadata == extra);
  CHECK(state_difference(loader.self.snapshot(), saved) == none);

  for (const char* bad : {"\xe9", "\x80", "\xc0\xaf", "\xe2\x82", "\xed\xa0\x80",
                          "\xf4\x90\x80\x80", "\xf8\x88\x80\x80\x80", "\xff"}) {
    CHECK_THAT(refusal([&] { job_with({{.name = bad}}); }), contains("not UTF-8"));
  }
}

TEST_CASE("another model or rule is an error that lists the differences") {
  alone saver(job_with({{.name = "w", .shape = {2, 3}}, {.name = "b"}, {.name = "gone"}}));
  job other =
      job_with({{.name = "w", .shape = {3, 2}}, {.name = "b", .frozen = true}, {.name = "new"}});
  other.how.rule = ss::adam{};
  alone loader(other);
  const outcome before = loader.self.finish();
  CHECK_THAT(refusal([&] { load(*loader, save(*saver, saver.folder)); }),
             contains("the rule is adamw (states: 2) there and adam (states: 2) here") &&
                 contains("'w' is [2, 3] there and [3, 2] here") &&
                 contains("'b' is frozen only here") && contains("'new' is only here") &&
                 contains("'gone' is only there"));
  CHECK(difference(loader.self.snapshot(), before) == none);
}

TEST_CASE("a load keeps the caller's hyperparameters, and says which have changed") {
  const alone saver;
  job run = short_job(3, 1);
  std::get<ss::adamw>(run.how.rule).weight_decay = 0.5;
  run.how.options.loss_scale = ss::loss_scaling{.initial = 512, .minimum = 256};
  alone loader(run);
  const std::string path = save(*saver, saver.folder);
  {
    const handle held = loader.self->gather(ss::unit_id{0});
    CHECK_THAT(refusal([&] { load(*loader, path); }), contains("release them first"));
  }
  const names warnings = load(*loader, path).warnings;
  REQUIRE(warnings.size() == 2);
  CHECK_THAT(warnings[0], contains("weight_decay = 0.3; going on with 0.5"));
  CHECK_THAT(warnings[1], contains("minimum 256"));
  CHECK(loader.self->loss_scale() == 256);
}

TEST_CASE("a file system with short transfers, or no direct I/O, gives the same checkpoint") {
  alone here(job_with({{.name = "longer than both buffers", .shape = {2'500'001}}}));
  const tensors weights = here.self.snapshot().weights;
  const std::string usual = contents_of(save(*here, here.at("usual")) + "/manifest.json");
  const faulty_disk disk(GENERATE(disk_faults{.longest_transfer = 1'000'003},
                                  disk_faults{.refuses_direct_io = true, .has_fallocate = false}));
  const std::string path = save(*here, here.at("odd"));
  here.self->initialize([](auto&&...) {});
  load(*here, path);
  CHECK((is_in_memory(path) || cached_pages(path) == 0));
  CHECK(contents_of(path + "/manifest.json") == usual);
  CHECK(difference(here.self.snapshot().weights, weights) == none);
}

/// At stage 1 it is in fp32, and so has nothing but its states in files.
job offloaded_job(int stage, int ranks, const std::string& folder) {
  job run = short_job(stage, ranks);
  run.how.precision = stage == 1 ? ss::precision_id::fp32 : run.how.precision;
  run.how.options.offload = ss::offload_options::to(ss::tier::disk, ss::zero_stage{stage}, folder);
  run.how.options.offload.io_uring = false;
  return run;
}

/// Runs `work` while the `failing`-th transfer fails. Returns whether there were that many.
bool with_failure(ss::communicator_ref ranks, std::size_t failing,
                  const std::function<void()>& work) {
  const auto on_first_rank = [&](const disk_faults& faults) {
    static_cast<void>(ss::gather_values(ranks, 0));
    const std::size_t transfers = ranks.rank() == 0 ? faulty_disk::transfers() : 0;
    if (ranks.rank() == 0) {
      faulty_disk::set(faults);
    }
    return ss::gather_values(ranks, transfers)[0];
  };
  on_first_rank({.failing_transfer = failing});
  work();
  return on_first_rank({}) >= failing;
}

TEST_CASE("after any one transfer fails, in a step, a save or a load, a load puts all right") {
  const scratch_folder folder;
  const auto [stage, size] = GENERATE(std::pair{3, 1}, std::pair{3, 2}, std::pair{1, 2});
  const job run = offloaded_job(stage, size, folder.path());
  const outcome expected = train(run);
  const std::string saves = folder.path() + "/saves";
  std::atomic<int> refusals = 0;

  const names faults = on_ranks(run.ranks, [&](ss::communicator_ref ranks) -> std::string {
    trainer self(run, ranks);
    self.iterate();
    const std::string good = save(*self.held, saves);
    const outcome saved = self.snapshot();
    const std::vector<std::function<void()>> actions{[&] { self.iterate(); },
                                                     [&] { save(*self.held, saves + "/later"); },
                                                     [&] { load(*self.held, good); }};
    for (const auto& action : actions) {
      for (std::size_t failing = 1;; ++failing) {
        self.go_to(1);
        std::string error;
        if (!with_failure(ranks, failing, [&] { error = error_of(action); })) {
          load(*self.held, good);
          break;
        }
        // Either it has kept its state, or it refuses to go on, even after a load that fails.
        error_of([&] { load(*self.held, saves + "/absent"); });
        outcome now;
        const std::string next = error_of([&] { now = self.snapshot(); });
        refusals += next == no_error ? 0 : 1;
        if (error == no_error || !checkpoints_in(saves + "/later").empty() ||
            (next == no_error && state_difference(now, saved) != none)) {
          return "transfer " + std::to_string(failing) + " went wrong after " + error;
        }
        load(*self.held, good);
      }
      if (&action == &actions[1] && ranks.rank() == 0) {
        std::filesystem::remove_all(saves + "/later");
      }
    }
    self.go_to(1);
    return state_difference(self.finish(), expected);
  });
  CHECK(faults == names(faults.size(), std::string{none}));
  CHECK(refusals > 20);
}

}  // namespace
}  // namespace test
