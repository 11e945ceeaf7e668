// The shard containers without an optimizer around them.

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/catch.hpp"
#include "zero/trainer.hpp"

namespace test {
namespace {

using mixed = ss::precision::mixed_bf16;
using parameters = ss::parameter_shard<mixed>;
using gradient_store = ss::gradient_shard<mixed>;
using states = ss::state_shard<mixed>;

void backward(const job& run, const ss::partition& split, gradient_store& sums, site at) {
  for (const ss::unit_id unit : run.how.layout.units()) {
    gradient_store::view open = sums.open(unit, ss::gradient_start::unset);
    for (const ss::tensor_id id : run.how.layout.unit(unit).tensors) {
      const std::span<ss::bf16> room =
          run.how.layout.tensor(id).frozen ? std::span<ss::bf16>{} : open[id];
      for (std::size_t i = 0; i < room.size(); ++i) {
        room[i] = ss::bf16(run.gradient_at({at.iteration, at.micro_batch, split.rank(), id, i}));
      }
    }
    sums.reduce(std::move(open));
  }
}

/// The weights and second moments after `run`.
outcome train_by_hand(const job& run, ss::communicator_ref ranks) {
  const ss::layout& model = run.how.layout;
  const ss::partition split(model, ss::zero_stage{run.how.stage}, ranks.rank(), ranks.size(),
                            run.how.options.buckets);
  parameters weights(split, ranks);
  gradient_store sums(split, ranks, run.how.options);
  states moments(split, ranks, ss::adamw::state_count);
  weights.initialize(fill_initial);

  int iteration = 0;
  for (const int micro_batches : run.micro_batches) {
    for (int batch = 0; batch < micro_batches; ++batch) {
      backward(run, split, sums, {iteration, batch});
    }
    const ss::step_context context{
        .step = ++iteration,
        .grad_scale = ss::clip_factor(sums.finish().norm, run.how.options.max_grad_norm)};
    for (const ss::piece& mine : split.owned_pieces()) {
      auto rule = std::get<ss::adamw>(run.how.rule);
      rule.lr *= model.tensor(mine.tensor).lr_factor;
      rule.weight_decay *= model.tensor(mine.tensor).decay_factor;
      const auto apply = [&](auto gradient) {
        ss::step(ss::cpu<>{}, rule, context, weights.owned(mine), gradient, moments.owned(0, mine),
                 moments.owned(1, mine));
      };
      sums.accumulates() ? apply(sums.accumulated(mine)) : apply(sums.owned(mine));
    }
    sums.clear();
    weights.publish();
  }

  outcome seen;
  seen.states.resize(1);
  for (const ss::tensor_id id : model.tensors()) {
    const ss::tensor_spec& spec = model.tensor(id);
    weights.read(id, 0, seen.weights.emplace_back(spec.size()));
    const parameters::view unit = weights.gather(model.unit_of(id));
    seen.working.emplace_back(unit[id].begin(), unit[id].end());
    auto& moment = seen.states[0].emplace_back(spec.frozen ? 0 : spec.size());
    if (!spec.frozen) {
      moments.read(1, id, 0, moment);
    }
  }
  return seen;
}

}  // namespace

TEST_CASE("the containers and the step function give the bits of sharded_optimizer") {
  job run = job_at(GENERATE(0, 1, 2, 3), 3, ss::precision_id::mixed_bf16);
  run.how.options.max_grad_norm = 5;
  run.how.options.max_micro_batches = GENERATE(1, 2);
  run.how.options.buckets.largest_resident_unit = GENERATE(0U, 1536U);
  run.micro_batches = {1, run.how.options.max_micro_batches, 1};
  CAPTURE(name_of(run));
  const outcome whole = train(run);
  const outcome expected{whole.weights, whole.working, {whole.states[1]}, {}};
  const auto differences = on_ranks(3, [&](ss::communicator_ref ranks) {
    return difference(train_by_hand(run, ranks), expected);
  });
  CHECK(differences == std::vector<std::string>(3, std::string{none}));
}

TEST_CASE("a view finds a tensor by id, position or name, and follows a move") {
  ss::single_rank alone;
  const ss::layout model = small_model();
  parameters weights({model, ss::zero<3>{}, 0, 1}, alone, {.max_gathered_units = 1});
  weights.initialize(fill_initial);
  parameters::view block = weights.gather(model.find_unit("block"));
  const std::span<const ss::bf16> bias = block[model.find_tensor("b")];
  CHECK(block.size() == 4);
  CHECK(bias.size() == 30);
  CHECK(block[1].data() == bias.data());
  CHECK(block["b"].data() == bias.data());
  CHECK_THAT(error_of([&] { (void)block[4]; }), contains("'block' has 4 tensors"));
  CHECK_THAT(error_of([&] { (void)block["bias"]; }), contains("'bias'"));

  parameters::view moved = std::move(block);
  CHECK(moved["b"].data() == bias.data());
  CHECK_THAT(error_of([&] { weights.publish(); }), contains("usage_error") && contains("'block'"));
  moved.release();
  CHECK_THAT(error_of([&] { (void)moved["b"]; }), contains("released"));
  CHECK(weights.gather(model.find_unit("head")).size() == 2);
}

TEST_CASE("gradient_shard sums up a step, and takes no more until it is cleared") {
  ss::single_rank alone;
  const ss::layout model = small_model();
  const ss::unit_id head = model.find_unit("head");
  const ss::piece gain{model.find_tensor("gain"), {0, 1}};
  gradient_store sums({model, ss::zero<2>{}, 0, 1}, alone, {.max_micro_batches = 3});
  const auto reduce = [&](float value) {
    gradient_store::view open = sums.open(head);
    open["gain"][0] = ss::bf16(value);
    sums.reduce(std::move(open));
  };
  reduce(-1);
  reduce(-2);
  CHECK(sums.finish().norm == 3);
  CHECK_THAT(error_of([&] { reduce(4); }), contains("'head'") && contains("clear"));
  CHECK_FALSE(sums.finish().non_finite_tensor.has_value());
  CHECK(sums.accumulated(gain)[0] == -3);
  CHECK_THAT(error_of([&] { (void)sums.owned(gain); }), contains("accumulated()"));

  sums.clear();
  reduce(3e38F);
  reduce(3e38F);
  CHECK(sums.finish().non_finite_tensor == gain.tensor);
}

TEST_CASE("what another unit has left in a buffer's padding reaches no norm") {
  ss::layout model;
  const ss::unit_id wide = model.add_unit("wide", {{.name = "w", .shape = {1024}}});
  const ss::unit_id ragged =
      model.add_unit("ragged", {{.name = "a", .shape = {7}}, {.name = "b", .shape = {9}}});
  const auto norms = on_ranks(2, [&](ss::communicator_ref ranks) {
    gradient_store sums({model, ss::zero<2>{}, ranks.rank(), 2, {.largest_resident_unit = 0}},
                        ranks, {.overlap = false});
    const auto reduce = [&](ss::unit_id unit, float value) {
      gradient_store::view open = sums.open(unit, ss::gradient_start::unset);
      for (std::size_t tensor = 0; tensor < open.size(); ++tensor) {
        std::ranges::fill(open[tensor], ss::bf16(value));
      }
      sums.reduce(std::move(open));
    };
    reduce(wide, 1000.0F);
    sums.clear();
    reduce(ragged, 2.0F);
    return std::to_string(sums.finish().norm);
  });
  CHECK(norms == std::vector<std::string>(2, std::to_string(8.0)));  // 16 elements of 2
}

TEST_CASE("a container refuses a piece that is not its own") {
  const ss::layout model = small_model();
  const auto errors = on_ranks(2, [&](ss::communicator_ref ranks) {
    const ss::partition split(model, ss::zero<1>{}, ranks.rank(), 2, {.largest_resident_unit = 0});
    const ss::tensor_id wte = model.find_tensor("wte");
    parameters weights(split, ranks);
    states moments(split, ranks, 1);
    return error_of([&] { (void)weights.owned({wte, split.slice_of(wte, 1 - ranks.rank())}); }) +
           error_of([&] { (void)moments.owned(0, {model.find_tensor("base"), {0, 1}}); });
  });
  CHECK_THAT(errors[1], contains("rank 1 does not own elements [0, 768) of tensor 'wte'") &&
                            contains("'base'"));

  ss::single_rank alone;
  CHECK_THAT(error_of([&] { const states moments({model, ss::zero<1>{}, 1, 2}, alone, 1); }),
             contains("rank 1 of 2") && contains("rank 0 of 1"));
}

}  // namespace test
