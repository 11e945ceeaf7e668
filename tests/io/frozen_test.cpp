// Frozen weights: kept in fp32, saved once, and as a model of their own.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include <shardstep/io.hpp>

#include "io/alone.hpp"
#include "support/standard_error.hpp"

namespace test {
namespace {

namespace fs = std::filesystem;

/// It made tests/fixtures/frozen_once_v3 on two ranks, which is never to be made again.
job with_adapter(int stage, int ranks, ss::precision_id precision = ss::precision_id::mixed_bf16) {
  job run = job_at(stage, ranks, precision);
  run.how.layout = {};
  run.how.layout.add_unit("block",
                          {{.name = "rotary", .shape = {600}, .frozen = true, .keep_fp32 = true},
                           {"adapter", {4, 75}},
                           {.name = "base", .shape = {30, 50}, .frozen = true}});
  run.how.layout.add_unit("head", {{.name = "out", .shape = {700}, .frozen = true}});
  run.how.layout.add_unit("gate",
                          {{.name = "bias", .shape = {3}, .frozen = true, .keep_fp32 = true}});
  return run;
}

std::vector<float> first_values(const ss::layout& model, ss::tensor_id tensor) {
  std::vector<float> values(model.tensor(tensor).size());
  fill_initial(tensor, 0, values);
  return values;
}

std::string save_apart(savable& optimizer, const std::string& folder, std::size_t keep = 0) {
  return ss::save_checkpoint(optimizer, folder, {.keep = keep, .frozen_once = true});
}

names frozen_folders_in(const std::string& folder) {
  names found = tree_of(folder);
  std::erase_if(found, [](const std::string& name) {
    return !name.starts_with("frozen-") || name.find('/') != std::string::npos;
  });
  return found;
}

TEST_CASE("a tensor in fp32 keeps every bit in gathers, checkpoints and exports") {
  const scratch_folder folder;
  const int variant = GENERATE(range(0, 8));
  job run = with_adapter(std::min(variant, 3), 3,
                         all_precisions.at(static_cast<std::size_t>(variant + 1) % 3));
  ss::zero_options& options = run.how.options;
  options.share_memory = variant == 2 || variant == 3;
  options.poison_released = variant == 1 || variant == 5;
  options.buckets.largest_resident_unit = variant == 6 ? 1024 : 0;
  if (variant == 7) {
    options.offload = ss::offload_options::to(ss::tier::disk, ss::zero<3>{}, folder.path());
  }
  CAPTURE(variant);
  const outcome trained = train(run, [&](trainer& self) {
    outcome seen = self.finish();
    save(*self.held, folder.path());
    export_weights(*self.held, folder.path() + "/half", ss::precision_id::mixed_bf16);
    return seen;
  });
  const auto exact = [&](std::size_t i) { return first_values(run.how.layout, ss::tensor_id{i}); };
  CHECK(trained.working[0] == exact(0));
  CHECK(trained.working[4] == exact(4));
  CHECK(trained.working[1] == rounded(run.how.precision, {trained.weights[1]})[0]);
  CHECK(trained.working[2] == rounded(run.how.precision, {exact(2)})[0]);

  for (const std::string& path : {latest_in(folder.path()), folder.path() + "/half"}) {
    const job loader = with_adapter(3, 2);
    CHECK(train(loader, [&](trainer& self) {
            self->initialize([](auto, auto, auto) {});
            load_weights(*self.held, path);
            return self.snapshot();
          }).working[0] == exact(0));
  }
}

TEST_CASE("such a tensor must be frozen, is read by its own member, and may be the caller's") {
  CHECK_THAT(refusal([] { ss::layout{}.add_unit("u", {{.name = "w", .keep_fp32 = true}}); }),
             contains("only for frozen tensors"));

  ss::layout model;
  model.add_unit("u",
                 {{"w", {2}}, {.name = "wide", .shape = {1}, .frozen = true, .keep_fp32 = true}});
  std::vector<ss::fp16> weights(3);
  std::vector<ss::fp16> gradients(2);
  std::vector<float> wide{1e6F};
  ss::single_rank rank;
  using optimizer_type =
      ss::sharded_optimizer<ss::adamw, ss::precision::mixed_fp16, ss::zero_stage>;
  const auto build = [&](const ss::caller_buffers& buffers) {
    return optimizer_type(model, {}, ss::zero<1>{}, rank, {.buffers = buffers});
  };
  CHECK_THAT(refusal([&] { build({std::span{weights}, std::span{gradients}}); }),
             contains("give a list of buffers"));
  ss::caller_buffers list;
  list.add(std::span{weights}.first(2), std::span{gradients});
  list.add(std::span{wide});
  optimizer_type optimizer = build(list);
  const auto unit = optimizer.gather(ss::unit_id{0});
  CHECK(unit.fp32("wide").data() == wide.data());
  CHECK(wide[0] == 1e6F);
  CHECK_THAT(refusal([&] { return unit["wide"]; }), contains("read it with fp32()"));
  CHECK_THAT(refusal([&] { return unit.fp32("w"); }), contains("lacks keep_fp32"));
}

TEST_CASE("frozen weights are written once, whatever the ranks, and outlast `keep`") {
  const scratch_folder folder;
  const job run = with_adapter(3, 2);
  const auto train_and_save = [&](trainer& self) {
    const auto resumed = load_latest(*self.held, folder.path());
    self.go_to(resumed ? static_cast<int>(resumed->step) : 0);
    self.iterate();
    save_apart(*self.held, folder.path(), 1);
    return self.snapshot();
  };
  const outcome first = train(run, train_and_save);
  fs::rename(latest_in(folder.path()), folder.path() + "/best");
  const names frozen = frozen_folders_in(folder.path());
  REQUIRE(frozen.size() == 1);
  const std::string part = folder.path() + "/" + frozen[0] + "/weights-00001.safetensors";
  const auto written = fs::last_write_time(part);

  train(with_adapter(1, 3), train_and_save);
  const outcome last = train(with_adapter(0, 1), train_and_save);
  CHECK(frozen_folders_in(folder.path()) == frozen);
  CHECK(fs::last_write_time(part) == written);
  REQUIRE(checkpoints_in(folder.path()).size() == 1);
  CHECK(fs::file_size(latest_in(folder.path()) + "/weights-00000.safetensors") == 128 + (300 * 4));

  const scratch_folder elsewhere;
  fs::create_directory_symlink(folder.path() + "/best", elsewhere.path() + "/link");
  for (const auto& [path, expected] :
       {std::pair{elsewhere.path() + "/link", first}, {latest_in(folder.path()), last}}) {
    alone one(with_adapter(3, 1));
    one.self.held = make_optimizer(run.how, one.rank);
    CHECK(load(*one, path).warnings.empty());
    CHECK(state_difference(one.self.snapshot(), expected) == none);
    one.self.held = make_optimizer(run.how, one.rank);
    load_weights(*one, path);
    CHECK(one.self.snapshot().weights == expected.weights);
  }
}

TEST_CASE(
    "other frozen weights get another folder, which goes with the last checkpoint to need it") {
  alone one(with_adapter(3, 1));
  const auto change_and_save = [&](float value) {
    one.self->write(one.self.tensor("base"), 1499, std::vector{value});
    return save_apart(*one, one.folder, 1);
  };
  fs::rename(change_and_save(1), one.at("best"));
  change_and_save(1);
  change_and_save(2);
  CHECK(frozen_folders_in(one.folder).size() == 2);
  change_and_save(3);
  CHECK(frozen_folders_in(one.folder).size() == 2);
  load(*one, one.at("best"));
  CHECK(one.self.snapshot().weights[2].back() == 1);
}

TEST_CASE(
    "without its frozen weights a checkpoint loads only over the same ones, which a save "
    "restores") {
  const job run = with_adapter(3, 1);
  alone saver(run);
  saver.self.iterate();
  const std::string path = save_apart(*saver, saver.folder);
  const std::string frozen = saver.at(frozen_folders_in(saver.folder).at(0));
  const bool is_missing = GENERATE(false, true);
  if (is_missing) {
    fs::remove_all(frozen);
  } else {
    std::string bytes = contents_of(frozen + "/weights-00000.safetensors");
    bytes.back() ^= 1;
    write_file(frozen + "/weights-00000.safetensors", bytes);
  }

  const alone other(run);
  other.self->write(other.self.tensor("out"), 699, std::vector{7.0F});
  const outcome untouched = other.self.snapshot();
  CHECK_THAT(refusal<ss::damaged_file_error>([&] { load(*other, path); }),
             contains(is_missing ? "No such file" : "are not those that were saved") &&
                 contains("the optimizer has others"));
  CHECK(difference(other.self.snapshot(), untouched) == none);

  const alone same(run);
  const auto as_gate = [](const std::string& name) { return name == "twin" ? "bias" : name; };
  job twinned = run;
  twinned.how.layout.add_unit("twin", {{.name = "twin", .shape = {3}, .frozen = true}});
  CHECK_THROWS_AS(load_weights(*alone(twinned), path, as_gate), ss::damaged_file_error);
  if (GENERATE(false, true)) {
    CHECK_THAT(load(*same, path).warnings.at(0),
               contains("the optimizer's own, which are the same"));
    CHECK(state_difference(same.self.snapshot(), saver.self.snapshot()) == none);
  }
  save_apart(*same, saver.folder);
  CHECK(load(*other, path).warnings.empty());
  CHECK(state_difference(other.self.snapshot(), saver.self.snapshot()) == none);
}

TEST_CASE("a save mends a frozen folder that was altered during the run") {
  const alone one(with_adapter(3, 1));
  save_apart(*one, one.folder);
  const std::string part =
      one.at(frozen_folders_in(one.folder).at(0)) + "/weights-00000.safetensors";
  const std::string sound = contents_of(part);
  const auto written = fs::last_write_time(part);
  write_file(part, std::string(sound.size(), 'x'));
  fs::last_write_time(part, written + std::chrono::seconds{1});
  if (GENERATE(false, true)) {
    write_file(part + ".stray", "left by an interrupted copy");
  }
  save_apart(*one, one.folder);
  CHECK(contents_of(part) == sound);
}

TEST_CASE(
    "a resume tells of another base model, of a change of keep_fp32, and of a renamed checkpoint") {
  const alone one(with_adapter(3, 1));
  export_weights(*one, one.at("same"));
  const std::string path = save_apart(*one, one.at("run"));
  one.self->write(one.self.tensor("out"), 0, std::vector{7.0F});
  export_weights(*one, one.at("other"));
  load_weights(*one, one.at("same"));
  CHECK(load(*one, path).warnings.empty());
  load_weights(*one, one.at("other"));
  CHECK_THAT(load(*one, path).warnings.at(0),
             contains("other frozen weights than those that load_weights gave"));

  const alone narrow(job_with({{"w", {2}}, {.name = "f", .frozen = true}}));
  const alone wide(job_with({{"w", {2}}, {.name = "f", .frozen = true, .keep_fp32 = true}}));
  CHECK_THAT(load(*wide, save(*narrow, narrow.folder)).warnings.at(0),
             contains("have gained keep_fp32"));

  fs::rename(path, one.at("run/best"));
  CHECK_THAT(standard_error_of([&] { CHECK_FALSE(load_latest(*one, one.at("run"))); }),
             contains("not resuming from '" + one.at("run/best")));
}

TEST_CASE("the fixture with frozen weights apart loads, and its digest is that of today") {
  const scratch_folder folder;
  const outcome expected = train(with_adapter(3, 2));
  const outcome seen = train(with_adapter(1, 3), [&](trainer& self) {
    self->initialize([](auto, auto, auto) {});
    load(*self.held, latest_in(FIXTURES "/frozen_once_v3"));
    save_apart(*self.held, folder.path());
    return self.snapshot();
  });
  CHECK(state_difference(seen, expected) == none);
  CHECK(frozen_folders_in(folder.path()) == frozen_folders_in(FIXTURES "/frozen_once_v3"));
}

TEST_CASE("a frozen model is gathered in turn with a trained one, and changes nothing in it") {
  const scratch_folder folder;
  const int variant = GENERATE(range(0, 4));
  job run = job_at(variant == 0 ? 1 : 3, 3, ss::precision_id::mixed_bf16);
  run.how.options.share_memory = variant == 1;
  run.how.options.ema_decay = 0.5;
  if (variant == 3) {
    run.how.options.offload = ss::offload_options::to(ss::tier::disk, ss::zero<3>{}, folder.path());
  }
  const ss::layout& model = run.how.layout;
  tensors expected;
  for (const ss::tensor_id tensor : model.tensors()) {
    expected.push_back(first_values(model, tensor));
  }
  expected = rounded(run.how.precision, expected);
  const outcome unaccompanied = train(run);

  const names faults = on_ranks(run.ranks, [&](ss::communicator_ref ranks) -> std::string {
    trainer self(run, ranks);
    export_weights(*self.held, folder.path() + "/start");
    ss::frozen_model<ss::bf16> reference(model, ss::zero_stage{run.how.stage}, ranks,
                                         run.how.options);
    ss::load_weights(reference, folder.path() + "/start");
    for (int step = 0; step < 3; ++step) {
      tensors seen;
      for (const ss::unit_id unit : model.units()) {
        const auto weights = reference.gather(unit);
        self.backward(ss::unit_id{2 - ss::index_of(unit)});
        for (const ss::tensor_id tensor : model.unit(unit).tensors) {
          seen.emplace_back(weights[tensor].begin(), weights[tensor].end());
        }
      }
      self.step();
      if (difference(seen, expected) != none) {
        return difference(seen, expected);
      }
    }
    const ss::memory_use held = reference.memory().all();
    if (held.gradients + held.states > 0 || held.weights > self->memory().all().weights) {
      return "it holds " + std::to_string(held.weights) + " of " +
             std::to_string(self->memory().all().weights);
    }
    return difference(self.snapshot(), unaccompanied);
  });
  CHECK(faults == names(3, std::string{none}));
}

TEST_CASE("a frozen model fetches the unit that came next last time") {
  const names counts = on_ranks(2, [&](ss::communicator_ref ranks) {
    ss::layout model;
    for (const char* name : {"a", "b", "c", "d", "e", "f"}) {
      model.add_unit(name, {{name, {1000}}});
    }
    ss::frozen_model<float> teacher(model, ss::zero<3>{}, ranks, copying(job{}).how.options);
    teacher.initialize(fill_initial);
    std::string fetched;
    for (int pass = 0; pass < 3; ++pass) {
      for (const std::size_t unit : {0U, 2U, 1U, 3U}) {
        const auto before = teacher.traffic().transfers;
        teacher.gather(ss::unit_id{unit}).release();
        fetched += std::to_string(teacher.traffic().transfers - before);
      }
    }
    return fetched;
  });
  CHECK(counts == names(2, "111121111111"));  // From the second pass on, it is one unit ahead.
}

TEST_CASE("a frozen model keeps to the budget, and has no checkpoints") {
  alone one;
  CHECK_THAT(refusal<ss::resource_error>([&] {
               return ss::frozen_model<float>(small_model(), ss::zero<3>{}, one.rank,
                                              {.budget = {.host = 100}});
             }),
             contains("does not fit"));
  ss::frozen_model<ss::fp16> teacher(small_model(), ss::zero<3>{}, one.rank);
  CHECK_THAT(refusal([&] { teacher.gather(ss::unit_id{0}).release(); }),
             contains("call initialize first"));
  CHECK_THAT(refusal([&] { ss::save_checkpoint(teacher, one.folder); }),
             contains("with a frozen model"));
  CHECK_THAT(refusal([&] { ss::load_checkpoint(teacher, save(*one, one.folder)); }),
             contains("with a frozen model"));
  CHECK_THAT(refusal([&] { return alone(job_with({{.name = "w", .frozen = true}})).folder; }),
             contains("use frozen_model"));
}

}  // namespace
}  // namespace test
