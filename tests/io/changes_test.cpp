// States and step counts that come from elsewhere: from the caller, or from a checkpoint of a model
// that has changed since.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <shardstep/io.hpp>

#include "io/alone.hpp"

namespace test {
namespace {

TEST_CASE("weights, states and counts that are written give the bits of an unbroken run") {
  const scratch_folder folder;
  const int stage = GENERATE(0, 1, 2, 3);
  job run = job_at(stage, 3, stage == 2 ? ss::precision_id::split : ss::precision_id::mixed_bf16);
  if (stage == 3) {
    run.how.options.offload = ss::offload_options::to(ss::tier::disk, ss::zero<3>{}, folder.path());
  }
  job start = run;
  start.micro_batches = {1, 1};
  const outcome so_far = train(start);
  const outcome resumed = train(run, [&](trainer& self) {
    for (const ss::tensor_id tensor : run.how.layout.tensors()) {
      self->write(tensor, 0, so_far.weights[ss::index_of(tensor)]);
      for (std::size_t k = 0; k < 2 && !run.how.layout.tensor(tensor).frozen; ++k) {
        const std::span<const float> state = so_far.states[k][ss::index_of(tensor)];
        const std::size_t cut = state.size() / 3;
        self->write_state(k, tensor, cut, state.subspan(cut));
        self->write_state(k, tensor, 0, state.first(cut));
      }
    }
    self->set_step_count(2);
    self.go_to(2);
    return self.finish();
  });
  CHECK(state_difference(resumed, train(run)) == none);
}

TEST_CASE("a tensor's own count sets its bias correction, and bad counts and states are refused") {
  const job run = job_at(3, 1);
  alone one(run);
  const ss::tensor_id out = one.self.tensor("out");
  one.self->set_step_count(1000);
  one.self->set_steps_of(out, 0);
  one.self.iterate();
  CHECK(one.self->steps_of(out) == 1);
  CHECK(one.self->steps_of(one.self.tensor("w")) == 1001);
  alone fresh(run);
  fresh.self.iterate();
  CHECK(one.self.snapshot().weights.back() == fresh.self.snapshot().weights.back());
  CHECK(one.self.snapshot().weights.front() != fresh.self.snapshot().weights.front());

  const ss::tensor_id base = one.self.tensor("base");
  const std::vector<float> values(4);
  CHECK_THAT(refusal([&] { one.self->set_step_count(-1); }), contains("step count to -1"));
  CHECK_THAT(refusal([&] { one.self->set_steps_of(out, 1002); }),
             contains("first call set_step_count"));
  CHECK_THAT(refusal([&] { one.self->set_steps_of(base, 1); }), contains("'base' is frozen"));
  CHECK_THAT(refusal([&] { one.self->write_state(0, base, 0, values); }),
             contains("'base' is frozen"));
  CHECK_THAT(refusal([&] { one.self->write_state(2, out, 0, values); }), contains("no state 2"));
  CHECK_THAT(refusal([&] { one.self->write_state(0, out, 1277, values); }), contains("do not fit"));
  CHECK_THAT(on_ranks(2,
                      [&](ss::communicator_ref ranks) {
                        const trainer self(job_at(3, 2), ranks);
                        return error_of([&] { self->set_step_count(ranks.rank()); });
                      })[0],
             contains("setting its step count with different counts"));
}

TEST_CASE("moment blocks refuse a momentum that they would lose") {
  const alone one(job_at(3, 1, ss::precision_id::compact));
  const ss::tensor_id out = one.self.tensor("out");
  const std::vector<float> momenta(1279, 0.25F);
  CHECK_THAT(refusal([&] { one.self->write_state(0, out, 0, momenta); }),
             contains("write state 1 before state 0"));
  one.self->write_state(1, out, 0, std::vector<float>(1279, 4.0F));
  one.self->write_state(0, out, 0, momenta);
  const outcome seen = one.self.snapshot();
  CHECK(std::ranges::all_of(seen.states[0].back(),
                            [](float m) { return std::abs(m - 0.25F) < 0.002F; }));

  // Half of a block starts again, which leaves the other half as it was.
  one.self->write_state(1, out, 16, std::vector<float>(16));
  CHECK_THAT(refusal([&] { one.self->write_state(0, out, 16, std::vector{1.0F}); }),
             contains("still zero"));
  one.self->write_state(0, out, 16, std::vector<float>(16));
  std::vector<float> expected = seen.states[0].back();
  std::fill_n(expected.begin() + 16, 16, 0.0F);
  CHECK(one.self.snapshot().states[0].back() == expected);
}

/// The first two tensors are the same in both.
job before_changes() {
  return job_with({{"kept", {700}},
                   {"table", {30, 20}},
                   {"freezes", {300}},
                   {.name = "thaws", .shape = {500}, .frozen = true},
                   {"gone", {100}}},
                  2);
}
job after_changes() {
  return job_with({{"kept", {700}},
                   {"table", {45, 20}},
                   {"new", {400}},
                   {"thaws", {500}},
                   {.name = "freezes", .shape = {300}, .frozen = true}},
                  3);
}

TEST_CASE("a changed model keeps all state that applies, and the rest starts afresh") {
  const scratch_folder folder;
  job before = before_changes();
  job after = after_changes();
  after.how.stage = GENERATE(0, 3);
  before.how.options.ema_decay = after.how.options.ema_decay = 0.5;
  tensors average(5);
  const auto read_average = [&](trainer& self) {
    self.held->engine().swap_ema(true);
    const outcome seen = self.snapshot();
    self.held->engine().swap_ema(false);
    if (self.rank() == 0) {
      average = seen.weights;
    }
  };
  const bool frozen_once = GENERATE(false, true);
  const outcome saved = train(before, [&](trainer& self) {
    outcome seen = self.finish();
    read_average(self);
    ss::save_checkpoint(*self.held, folder.path(), {.frozen_once = frozen_once});
    return seen;
  });
  const tensors saved_average = average;

  std::vector<std::string> warnings;
  std::vector<std::int64_t> steps;
  outcome own;
  const outcome resumed = train(after, [&](trainer& self) {
    self.iterate();  // So that no state is zero by chance.
    const outcome seen = self.snapshot();
    const auto report =
        ss::load_latest_checkpoint(*self.held, folder.path(), {.allow_changes = true});
    read_average(self);
    if (self.rank() == 0) {
      own = seen;
      warnings = report.value().warnings;  // NOLINT(bugprone-unchecked-optional-access)
      for (const ss::tensor_id tensor : after.how.layout.tensors()) {
        steps.push_back(self->steps_of(tensor));
      }
    }
    return self.snapshot();
  });

  const auto over = [](std::vector<float> rest, const std::vector<float>& start) {
    std::ranges::copy(start, rest.begin());
    return rest;
  };
  const tensors weights{saved.weights[0], over(own.weights[1], saved.weights[1]), own.weights[2],
                        saved.weights[3], saved.weights[2]};
  CHECK(difference(resumed.weights, weights) == none);
  CHECK(difference(resumed.working, weights) == none);
  CHECK(difference(average, {saved_average[0], over(weights[1], saved_average[1]), weights[2],
                             weights[3], weights[4]}) == none);
  for (std::size_t k = 0; k < 2; ++k) {
    CHECK(difference(resumed.states[k], {saved.states[k][0],
                                         over(std::vector<float>(900), saved.states[k][1]),
                                         std::vector<float>(400),
                                         std::vector<float>(500),
                                         {}}) == none);
  }
  CHECK(steps == std::vector<std::int64_t>{3, 3, 0, 0, 0});
  REQUIRE(warnings.size() == 5);
  CHECK_THAT(warnings[0], contains("are new, keep their values and start with no state: 'new'"));
  CHECK_THAT(warnings[1], contains("were left out: 'gone'"));
  CHECK_THAT(warnings[4], contains("have gained rows") && contains("'table'"));
  CHECK_THAT(warnings[2], contains("are now frozen, and lose their state: 'freezes'"));
  CHECK_THAT(warnings[3], contains("are now trained, and start with no state: 'thaws'"));
}

TEST_CASE("changes need the option, new tensors need values, and other shapes are refused") {
  job before = before_changes();
  before.ranks = 1;
  const alone saver(before);
  const std::string path = save(*saver, saver.folder);
  const ss::load_options changed{.allow_changes = true};

  alone one(after_changes());
  CHECK_THAT(refusal([&] { ss::load_checkpoint(*one, path); }), contains("set allow_changes"));
  one.self.held = make_optimizer(after_changes().how, one.rank);
  CHECK_THAT(refusal([&] { ss::load_checkpoint(*one, path, changed); }),
             contains("call initialize first"));
  const alone stranger(job_with({{"module.kept", {700}}}));
  CHECK_THAT(refusal([&] { ss::load_checkpoint(*stranger, path, changed); }),
             contains("no tensor in common"));
  for (const ss::tensor_shape& shape : {ss::tensor_shape{29, 20}, {30, 21}, {900}}) {
    const alone other(job_with({{"table", shape}}));
    CHECK_THAT(refusal([&] { ss::load_checkpoint(*other, path, changed); }),
               contains("'table' is [30, 20] there"));
  }
}

TEST_CASE("states and rates follow their tensors to another group, unless its rule is another") {
  alone saver(job_with({{"a", {300}}, {"b", {300}}}));
  saver.self.iterate();
  saver.self->set_lr(0.125);
  const std::string path = save(*saver, saver.folder);
  const outcome saved = saver.self.snapshot();

  ss::layout model;
  model.add_unit("all", {{.name = "a", .shape = {300}, .group = 1}, {"b", {300}}});
  ss::any_optimizer<> optimizer(model, std::vector{busy_rules[2], busy_rules[0]},
                                ss::precision_id::fp32, ss::zero<3>{}, saver.rank);
  const auto report = ss::load_checkpoint(optimizer, path, {.allow_changes = true});
  REQUIRE(report.warnings.size() == 2);
  CHECK_THAT(report.warnings[0], contains("are in another group") && contains("'a'"));
  CHECK_THAT(report.warnings[1], contains("have another rule, and start with no state: 'b'"));
  CHECK(optimizer.group_lr(0) == 0.01);
  CHECK(optimizer.group_lr(1) == 0.125);
  std::vector<float> values(300);
  optimizer.read_state(1, model.find_tensor("a"), 0, values);
  CHECK(values == saved.states[1][0]);
  optimizer.read_state(0, model.find_tensor("b"), 0, values);
  CHECK(values == std::vector<float>(300));
  optimizer.read(model.find_tensor("b"), 0, values);
  CHECK(values == saved.weights[1]);
}

TEST_CASE("a group keeps its own rate when a tensor joins it") {
  const scratch_folder folder;
  ss::single_rank rank;
  const auto with_q_in = [&](std::size_t group) {
    ss::layout model;
    model.add_unit("all", {{"p", {4}},
                           {.name = "q", .shape = {4}, .group = group},
                           {.name = "r", .shape = {4}, .group = 1}});
    ss::any_optimizer<> made(
        model, std::vector<ss::any_rule>{ss::adamw{.lr = 0.5}, ss::adamw{.lr = 0.125}},
        ss::precision_id::fp32, ss::zero<3>{}, rank);
    made.initialize(fill_initial);
    return made;
  };
  ss::any_optimizer<> before = with_q_in(0);
  before.set_lr(0.25);
  ss::any_optimizer<> after = with_q_in(1);
  const auto report = ss::load_checkpoint(after, ss::save_checkpoint(before, folder.path()),
                                          {.allow_changes = true});
  CHECK(report.warnings.size() == 1);
  CHECK(after.group_lr(1) == 0.0625);
}

}  // namespace
}  // namespace test
