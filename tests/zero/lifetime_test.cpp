// Initializing, moving and destroying optimizers, and using two at once.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "memory/counting_resource.hpp"
#include "support/catch.hpp"
#include "zero/trainer.hpp"

namespace test {

TEST_CASE("initialize asks for each element on one rank only, in bounded ranges") {
  constexpr std::size_t size = 400'000;
  setup how{.stage = GENERATE(0, 3)};
  how.layout.add_unit(
      "only", {{.name = "w", .shape = {size}}, {.name = "ice", .shape = {1000}, .frozen = true}});
  std::vector<std::atomic<int>> asked(size + 1000);
  const auto longest = on_ranks(2, [&](ss::communicator_ref ranks) {
    std::size_t most = 0;
    make_optimizer(how, ranks)->initialize([&](auto tensor, auto first, auto values) {
      most = std::max(most, values.size());
      for (auto& count :
           std::span{asked}.subspan((ss::index_of(tensor) * size) + first, values.size())) {
        ++count;
      }
    });
    return std::to_string(most);
  });
  CHECK(std::ranges::all_of(asked, [](const std::atomic<int>& count) { return count == 1; }));
  CHECK(std::stoul(longest[0]) < size / 4);
}

TEST_CASE("after its fill throws, initialize can be called again") {
  const job run = job_at(GENERATE(0, 1, 2, 3), 2, ss::precision_id::mixed_bf16);
  CAPTURE(name_of(run));
  const outcome expected = train(run);
  const auto retry_if_thrown_on = [&](int last_failing_rank) {
    return [=](trainer& self) {
      const auto failing = [&](auto... /*range*/) {
        if (self.rank() <= last_failing_rank) {
          throw std::runtime_error("the file is missing");
        }
      };
      if (error_of([&] { self->initialize(failing); }) != no_error) {
        self->initialize(fill_initial);
      }
      return self.finish();
    };
  };
  SECTION("on every rank") {
    CHECK(difference(train(run, retry_if_thrown_on(1)), expected) == none);
  }
  SECTION("on one rank") { CHECK(difference(train(run, retry_if_thrown_on(0)), expected) == none); }
}

TEST_CASE("writes can stand in for initialize") {
  const job run = job_at(GENERATE(0, 1, 2, 3), 3, ss::precision_id::mixed_bf16);
  CAPTURE(name_of(run));
  const outcome expected = train(run);
  const auto differences = on_ranks(3, [&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    const tensors initial = self.snapshot().weights;
    self.held = make_optimizer(run.how, ranks);
    for (const ss::tensor_id id : run.how.layout.tensors()) {
      self->write(id, 0, initial[ss::index_of(id)]);
    }
    return difference(self.finish(), expected);
  });
  CHECK(differences == std::vector<std::string>(3, std::string{none}));
}

TEST_CASE("two optimizers interleave on one communicator without disturbing each other") {
  const job generator = job_at(3, 2, ss::precision_id::mixed_fp16);
  job critic = job_at(GENERATE(0, 3), 2);
  critic.how.rule = busy_rules[2];
  const outcome generator_alone = train(generator);
  const outcome critic_alone = train(critic);
  const auto differences = on_ranks(2, [&](ss::communicator_ref ranks) {
    trainer first(generator, ranks);
    trainer second(critic, ranks);
    for (int iteration = 0; iteration < 3; ++iteration) {
      first.backward();
      second.backward();
      first.step();
      second.step();
    }
    const std::string found = difference(first.snapshot(), generator_alone);
    return found + ", " + difference(second.snapshot(), critic_alone);
  });
  CHECK(differences == std::vector<std::string>(2, "none, none"));
}

TEST_CASE("an optimizer can be moved in the middle of a step, with handles open") {
  job run = job_at(GENERATE(0, 1, 2, 3), 2, ss::precision_id::mixed_bf16);
  run.how.type = GENERATE(spelling::any, spelling::static_stage);
  CAPTURE(name_of(run), run.how.type);
  job one_step = run;
  one_step.micro_batches = {1};
  const tensors after_one_step = train(one_step).working;

  // Trains with "block" gathered and its gradients open while `interrupt` runs in the second step.
  const auto train_around = [&](trainer& self, const std::function<void()>& interrupt) {
    self.iterate();
    self.backward(self.unit("head"));
    const handle weights = self->gather(self.unit("block"));
    const handle gradients = self->gradients(self.unit("block"));
    interrupt();
    self.fill(gradients);
    self->reduce(gradients);
    if (const ss::tensor_id w = self.tensor("w");
        weights->values(w) != after_one_step[ss::index_of(w)]) {
      throw std::runtime_error("the open handle has other weights");
    }
    weights->release();
    self.backward(self.unit("embedding"));
    self.step();
    return self.finish();
  };
  const outcome expected = train(run, [&](trainer& self) { return train_around(self, [] {}); });
  CHECK(difference(expected.weights, train(run).weights) == none);

  const auto differences = on_ranks(2, [&](ss::communicator_ref ranks) {
    trainer self(run, ranks);
    const auto move_it = [&] {
      self.held = self->move_out();
      if (run.how.type == spelling::any) {
        auto other = make_optimizer(run.how, ranks);
        other->move_from(*self.held);
        self.held = std::move(other);
      }
    };
    return difference(train_around(self, move_it), expected);
  });
  CHECK(differences == std::vector<std::string>(2, std::string{none}));
}

TEST_CASE("a handle that outlives its optimizer throws instead of giving out freed memory") {
  counting_resource memory;
  job run = job_at(3, 1);
  run.how.options.memory = &memory;
  ss::single_rank alone;
  trainer self(run, alone);
  const handle weights = self->gather(self.unit("embedding"));
  const handle gradients = self->gradients(self.unit("embedding"));
  self.held.reset();

  for (unit_handle* orphan : {weights.get(), gradients.get()}) {
    CHECK_THAT(error_of([&] { static_cast<void>(orphan->address(self.tensor("wte"))); }),
               contains("usage_error: shardstep: this handle has outlived its optimizer"));
  }
  CHECK_THAT(error_of([&] { trainer(job_at(3, 1), alone)->reduce(gradients); }),
             contains("usage_error"));
  weights->release();
  gradients->release();
  CHECK(memory.in_use() == 0);
}

}  // namespace test
