// Ranks that go different ways all get an error, and none of them waits or gets wrong data.

#include <array>
#include <chrono>
#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "hangs/ranks.hpp"
#include "support/catch.hpp"
#include "zero/trainer.hpp"

namespace test {
namespace {

using strings = std::vector<std::string>;

constexpr int odd_rank = 2;
constexpr ss::unit_id left{0};
constexpr ss::unit_id right{1};
constexpr ss::tensor_id first_tensor{0};

/// Two units of equal size, so that the transport alone cannot tell their messages apart.
ss::layout twins(const ss::tensor_spec& second = {.name = "r", .shape = {30, 40}}) {
  ss::layout model;
  model.add_unit("left", {{.name = "l", .shape = {30, 40}}});
  model.add_unit("right", {second});
  return model;
}

/// In each exchange in turn.
job twin_job(int stage) {
  job run = job_at(stage, 3, ss::precision_id::mixed_bf16);
  run.how.options.share_memory = GENERATE(true, false);
  run.how.layout = twins();
  return run;
}

strings on_three_ranks(const std::function<std::string(ss::communicator_ref)>& work) {
  return launch_ranks(3, std::chrono::seconds{60},
                      [&](ss::communicator_ref ranks, const auto&) { return work(ranks); });
}

void check_errors(const strings& errors, const strings& words) {
  for (const std::string& error : errors) {
    CHECK_THAT(error, contains("communication_error"));
    for (const std::string& word : words) {
      CHECK_THAT(error, contains(word));
    }
  }
}

struct quarrel {
  strings words;
  /// Called on every rank after a backward pass; `odd` is true on one of them.
  std::function<void(trainer&, bool odd)> make;
};

void step_at_another_rate(trainer& self, bool odd) {
  const double usual = self->lr();
  self->set_lr(odd ? 2 * usual : usual);
  try {
    self->step({});
  } catch (const ss::error&) {
    self->set_lr(usual);
    throw;
  }
}

void reduce_in_another_order(trainer& self, bool odd) {
  self->discard_gradients();
  self.backward(left);
  const std::array open{self->gradients(right), self->gradients(left)};
  self->reduce(open[odd ? 1 : 0]);
  self->reduce(open[odd ? 0 : 1]);
}

/// In calls that do not wait for the other ranks.
std::vector<quarrel> quarrels_in_passing() {
  return {{{"gathering left", "gathering right"},
           [](trainer& t, bool odd) { t->gather(odd ? right : left); }},
          {{"gathering left", "gathering right"},
           [](trainer& t, bool odd) {
             t->gather(left);
             t->gather(odd ? left : right);
           }},
          {{"gathering right", "stepping"},
           [](trainer& t, bool odd) {
             t->gather(right);
             odd ? (void)t->gather(right) : void();
           }},
          {{"rank 2 is reducing left while rank 0 is reducing right"}, reduce_in_another_order},
          {{"gathering left", "held"},
           [](trainer& t, bool odd) {
             handle first = t->gather(left);
             if (odd) {
               first.reset();
             }
             t->gather(left);
           }},
          {{"gathering left", "stepping"},
           [](trainer& t, bool odd) { odd ? (void)t->gather(left) : (void)t->step({}); }}};
}

/// In calls that do, and so have changed nothing when they are refused.
std::vector<quarrel> quarrels_while_waiting() {
  return {{{"reading l", "stepping"},
           [](trainer& t, bool odd) {
             std::array<float, 1> value{};
             odd ? t->read(first_tensor, 0, value) : (void)t->step({});
           }},
          {{"discarding", "stepping"},
           [](trainer& t, bool odd) { odd ? t->discard_gradients() : (void)t->step({}); }},
          {{"initializing", "stepping"},
           [](trainer& t, bool odd) { odd ? t->initialize(fill_initial) : (void)t->step({}); }},
          {{"stepping", "rate"}, step_at_another_rate},
          {{"stepping", "grad_scale"}, [](trainer& t, bool odd) { t->step({odd ? 0.5 : 1.0}); }},
          {{"writing l", "values"},
           [](trainer& t, bool odd) {
             t->write(first_tensor, 0, std::array{1.0F, odd ? 2.0F : 3.0F});
           }},
          {{"writing l", "ranges"},
           [](trainer& t, bool odd) { t->write(first_tensor, odd ? 1 : 0, std::array{1.0F}); }},
          {{"reading l", "ranges"},
           [](trainer& t, bool odd) {
             std::array<float, 1> value{};
             t->read(first_tensor, odd ? 1 : 0, value);
           }},
          {{"reading a state of l"}, [](trainer& t, bool odd) {
             std::array<float, 1> value{};
             t->read_state(odd ? 1 : 0, first_tensor, 0, value);
           }}};
}

}  // namespace

TEST_CASE("ranks that wait in different calls are told so, and can go on once they agree") {
  const job run = twin_job(GENERATE(0, 1, 2, 3));
  const outcome expected = train(run);
  for (const quarrel& wrong : quarrels_while_waiting()) {
    CAPTURE(name_of(run), wrong.words);
    const strings errors = on_three_ranks([&](ss::communicator_ref ranks) {
      trainer self(run, ranks);
      self.backward();
      const std::string error = error_of([&] { wrong.make(self, self.rank() == odd_rank); });
      self.step();
      return error + ", then a difference of " + difference(self.finish(), expected);
    });
    check_errors(errors, wrong.words);
    check_errors(errors, {"rank 2", "a difference of none"});
  }
}

TEST_CASE("ranks that gather or reduce differently are told by the step, and never update") {
  job run = twin_job(GENERATE(2, 3));
  run.how.options.max_micro_batches = 2;
  run.how.options.overlap = GENERATE(false, true);
  run.how.options.buckets.largest_resident_unit = run.how.stage == 2 ? 2000 : 0;
  for (const quarrel& wrong : quarrels_in_passing()) {
    CAPTURE(name_of(run), run.how.options.overlap, wrong.words);
    const strings errors = on_three_ranks([&](ss::communicator_ref ranks) {
      trainer self(run, ranks);
      self.iterate();
      self.backward();
      const std::string error = error_of([&] {
        wrong.make(self, self.rank() == odd_rank);
        self.step();
      });
      const bool still_refuses = error_of([&] { self->discard_gradients(); }) != no_error;
      return error + " after " + std::to_string(self->step_count()) + (still_refuses ? "." : "?");
    });
    check_errors(errors, wrong.words);
    check_errors(errors, {"rank 2", "after 1."});
  }
}

TEST_CASE("at stages 0 and 1, ranks that send different units are told of reduce_at_step") {
  const job run = twin_job(GENERATE(0, 1));
  const strings errors = on_three_ranks([&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    return error_of([&] {
      self.backward(ranks.rank() == odd_rank ? left : right);
      self.step();
    });
  });
  check_errors(errors,
               {"rank 2 is reducing left while rank 0 is reducing right", "reduce_at_step"});
}

TEST_CASE("a rank that leaves the agreed order is named, though the others compare nothing") {
  job run = twin_job(3);
  run.micro_batches.assign(4, 1);
  const bool is_own_call = GENERATE(false, true);
  const strings errors = on_three_ranks([&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    const std::string error = error_of([&] {
      for (int iteration = 0; iteration < 4; ++iteration) {
        if (iteration == 3 && ranks.rank() == odd_rank) {
          is_own_call ? (void)ss::gather_values(ranks, 1.0) : (void)self->gather(left);
        }
        self.iterate();
      }
    });
    return error + " after " + std::to_string(self->step_count());
  });
  check_errors(errors, {is_own_call ? "rank 2 called all_gather(8 bytes)"
                                    : "rank 2 is gathering left while rank 0 is gathering right",
                        "after 3"});
}

TEST_CASE("a difference is found among thousands of calls that move nothing") {
  const job run = twin_job(2);
  const strings errors = on_three_ranks([&](ss::communicator_ref ranks) {
    const trainer self(run, ranks);
    return error_of([&] {
      for (int call = 0; call < 5000; ++call) {
        self->gather(call == 3000 && ranks.rank() == odd_rank ? right : left);
      }
    });
  });
  check_errors(errors, {"rank 2 is gathering right while rank 0 is gathering left"});
}

TEST_CASE("a collective of the caller's own that meets a gather is an error at once") {
  const job run = twin_job(3);
  const strings errors = on_three_ranks([&](ss::communicator_ref ranks) {
    const trainer self(run, ranks);
    return error_of([&] {
      ranks.rank() == odd_rank ? (void)ss::gather_values(ranks, std::array<double, 7>{})
                               : (void)self->gather(left);
    });
  });
  check_errors(errors, {"rank 2 called all_gather(56 bytes)"});
  CHECK_THAT(errors[0], contains("rank 0 was gathering left"));
}

TEST_CASE("ranks that gather from different optimizers of one layout are told so") {
  const job run = twin_job(3);
  const strings errors = on_three_ranks([&](ss::communicator_ref ranks) {
    const trainer student(run, ranks);
    const trainer teacher(run, ranks);
    return error_of([&] { (ranks.rank() == odd_rank ? teacher : student)->gather(left); });
  });
  check_errors(errors, {"rank 2 and rank 0 are gathering left in different optimizers"});
}

TEST_CASE("ranks built differently get an error at construction that names the difference") {
  using change = std::function<void(setup&)>;
  const auto second_tensor = [](const ss::tensor_spec& spec) -> change {
    return [spec](setup& how) { how.layout = twins(spec); };
  };
  const std::vector<std::pair<strings, change>> changes{
      {{"[40, 30]", "[30, 40]"}, second_tensor({.name = "r", .shape = {40, 30}})},
      {{"'s'", "'r'"}, second_tensor({.name = "s", .shape = {30, 40}})},
      {{"frozen"}, second_tensor({.name = "r", .shape = {30, 40}, .frozen = true})},
      {{"0.25"}, second_tensor({.name = "r", .shape = {30, 40}, .lr_factor = 0.25})},
      {{"0.75"}, second_tensor({.name = "r", .shape = {30, 40}, .decay_factor = 0.75})},
      {{"'extra'"}, [](setup& how) { how.layout.add_unit("extra", {}); }},
      {{"stage 2", "stage 3"}, [](setup& how) { how.stage = 2; }},
      {{"lion", "adamw"}, [](setup& how) { how.rule = ss::lion{}; }},
      {{"beta1 = 0.5"}, [](setup& how) { std::get<ss::adamw>(how.rule).beta1 = 0.5; }},
      {{"bf16"}, [](setup& how) { how.precision = ss::precision_id::fp32; }},
      {{"max_grad_norm = 2"}, [](setup& how) { how.options.max_grad_norm = 2; }},
      {{"max_micro_batches = 4"}, [](setup& how) { how.options.max_micro_batches = 4; }},
      {{"loss scale 8"}, [](setup& how) { how.options.loss_scale = ss::loss_scaling::fixed(8); }},
      {{"max_gathered_units = 1"}, [](setup& how) { how.options.max_gathered_units = 1; }},
      {{"max_open_gradients = 1"}, [](setup& how) { how.options.max_open_gradients = 1; }},
      {{"share_memory off"}, [](setup& how) { how.options.share_memory = false; }},
      {{"overlap off"}, [](setup& how) { how.options.overlap = false; }},
      {{"prefetch_bytes = 7"}, [](setup& how) { how.options.prefetch_bytes = 7; }},
      {{"resident_total = 5"}, [](setup& how) { how.options.buckets.resident_total = 5; }},
      {{"reduce_buffer_bytes = 9"}, [](setup& how) { how.options.reduce_buffer_bytes = 9; }}};
  for (const auto& entry : changes) {
    CAPTURE(entry.first);
    const strings errors = on_three_ranks([&](ss::communicator_ref ranks) {
      setup how = job_at(3, 3, ss::precision_id::mixed_bf16).how;
      how.layout = twins();
      if (ranks.rank() == odd_rank) {
        entry.second(how);
      }
      return error_of([&] { make_optimizer(how, ranks); });
    });
    check_errors(errors, entry.first);
    CHECK_THAT(errors[0], contains("rank 2"));
  }
}

TEST_CASE("ranks that run 11 steps are told about the one that left after 10") {
  job run = twin_job(GENERATE(0, 1, 2, 3));
  run.micro_batches.assign(11, 1);
  CAPTURE(name_of(run));
  const strings errors = on_three_ranks([&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    const std::string error = error_of([&] {
      while (self->step_count() < (ranks.rank() == odd_rank ? 10 : 11)) {
        self.iterate();
      }
    });
    return error + " after " + std::to_string(self->step_count());
  });
  check_errors({errors[0], errors[1]}, {"rank 2", "ing right", "after 10"});
}

TEST_CASE("a rank that throws with handles open is named") {
  const job run = twin_job(GENERATE(0, 1, 2, 3));
  CAPTURE(name_of(run));
  const strings errors = on_three_ranks([&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    self.backward(right);
    const handle weights = self->gather(left);
    const handle gradients = self->gradients(left);
    if (self.rank() == odd_rank) {
      throw std::runtime_error("a bad batch");
    }
    return error_of([&] {
      self->reduce(gradients);
      weights->release();
      self.step();
    });
  });
  CHECK(errors[odd_rank] == "a bad batch");
  check_errors({errors[0], errors[1]}, {"rank 2", "a bad batch", "reducing left"});
}

TEST_CASE(
    "an exception does not wait out the timeout for a transfer that a stalled rank holds up") {
  const job run = twin_job(2);
  const auto work = [&](ss::communicator_ref ranks, const std::function<void()>& stall) {
    trainer self(run, ranks);
    if (ranks.rank() == 1) {
      stall();
      return error_of([&] { self.iterate(); });
    }
    self.backward(right);
    throw std::runtime_error("a bad batch");
  };
  const strings errors = launch_ranks(2, std::chrono::hours{1}, work);
  CHECK(errors[0] == "a bad batch");
  check_errors({errors[1]}, {"rank 0 failed"});
}

TEST_CASE("a rank that stalls before the step is named, and nobody steps") {
  const job run = twin_job(3);
  const auto work = [&](ss::communicator_ref ranks, const std::function<void()>& stall) {
    trainer self(run, ranks);
    self.backward();
    if (ranks.rank() == odd_rank) {
      stall();
    }
    const std::string error = error_of([&] { self.step(); });
    return error + " after " + std::to_string(self->step_count());
  };
  const strings errors = launch_ranks(3, std::chrono::seconds{1}, work);
  check_errors(errors, {"rank 2 did not join", "after 0"});
  check_errors({errors[0], errors[1]}, {"was stepping"});
}

}  // namespace test
