// From a file to updated weights. docs/deepspeed.md quotes `train`.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <functional>
#include <iostream>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include <shardstep/deepspeed.hpp>

#include "config/reading.hpp"
#include "support/scratch_folder.hpp"

namespace {

constexpr ss::tensor_id only_tensor{};

ss::layout one_tensor() {
  ss::layout layout;
  layout.add_unit("unit", {{.name = "w", .shape = {600}}});
  return layout;
}

void fill_with_one(ss::tensor_id /*tensor*/, std::size_t /*first*/, std::span<float> values) {
  std::ranges::fill(values, 1.0F);
}

/// Gives every weight the gradient `value`.
void backward(ss::any_optimizer<>& optimizer, float value) {
  auto gradients = optimizer.gradients(ss::unit_id{});
  const auto scaled = static_cast<float>(value * optimizer.loss_scale());
  std::visit([&]<class T>(std::span<T> span) { std::ranges::fill(span, T(scaled)); },
             gradients[only_tensor]);
  optimizer.reduce(std::move(gradients));
}

using micro_batch_pass = std::function<void(ss::any_optimizer<>&, int samples)>;

/// Trains as the config at `path` says, and returns the tensor's last weight.
float train(const std::string& path, ss::communicator_ref ranks, std::int64_t steps,
            const micro_batch_pass& forward_and_backward) {
  const ss::layout layout = one_tensor();
  const auto fill = fill_with_one;

  namespace ds = shardstep::deepspeed;
  const ds::config config = ds::read_config(path, {.ranks = ranks.size(), .total_steps = steps});
  if (ranks.rank() == 0) {
    for (const std::string& note : config.notes) {
      std::cerr << note << '\n';
    }
  }
  ss::any_optimizer<> optimizer = ds::make_optimizer(layout, config, ranks);
  optimizer.initialize(fill);

  while (optimizer.step_count() < steps) {
    for (int i = 0; i < config.accumulation_steps; ++i) {
      forward_and_backward(optimizer, config.micro_batch_size);
    }
    config.apply_schedule(optimizer);
    optimizer.step({.grad_scale = 1.0 / config.accumulation_steps});
  }

  float weight = 0;
  optimizer.read(only_tensor, 599, std::span{&weight, 1});
  return weight;
}

constexpr std::string_view cycle_config =
    "scheduler: {type: OneCycle, params: {cycle_min_lr: 1, cycle_max_lr: 3, cycle_min_mom: 0.5, "
    "cycle_max_mom: 0.75, cycle_first_step_size: 2}}";

struct optimizer_with_only_a_rate {
  double rate = 0;
  [[nodiscard]] static std::int64_t step_count() { return 2; }
  void set_lr(double lr) { rate = lr; }
};

}  // namespace

TEST_CASE("a config trains as it says, and a skipped step does not advance its schedule") {
  const test::scratch_folder folder;
  const std::string path = folder.path() + "/ds_config.json";
  std::ofstream(path) << R"({
    "train_batch_size": 24, "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "Lion", "params": {"lr": 0.25, "weight_decay": 0.5}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_type": "linear",
      "warmup_num_steps": 2, "warmup_max_lr": "auto", "total_num_steps": "auto"}},
    "fp16": {"enabled": true, "initial_scale_power": 4, "hysteresis": 1},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": ")"
                      << folder.path() << R"("}}})";

  std::vector<std::string> seen(2);
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    int samples = 0;
    std::string last;
    const float weight = train(path, ranks, 6, [&](ss::any_optimizer<>& optimizer, int more) {
      samples += more;
      backward(optimizer, samples == 40 ? std::numeric_limits<float>::infinity() : 1.0F);
      last = ss::detail::concat("stage ", optimizer.partition().stage().number(), ", scale ",
                                optimizer.loss_scale(),
                                optimizer.memory().disk.states > 0 ? ", on disk" : "");
    });
    seen[static_cast<std::size_t>(ranks.rank())] =
        ss::detail::concat(last, ", samples ", samples, ", weight ", weight);
  });

  // Lion's sign is 1 throughout, and each of these is exact in a float.
  float weight = 1;
  for (const float lr : {0.0F, 0.0F, 0.125F, 0.25F, 0.1875F, 0.125F}) {
    weight = (1 - lr * 0.5F) * weight - lr;
  }
  const std::string expected =
      ss::detail::concat("stage 3, scale 8, on disk, samples 84, weight ", weight);
  CHECK(seen == std::vector{expected, expected});
}

TEST_CASE("a config that was read for other ranks builds no optimizer") {
  ss::single_rank alone;
  CHECK_THAT(
      test::refusal([&] {
        static_cast<void>(ds::make_optimizer(one_tensor(), test::read("{}", {.ranks = 2}), alone));
      }),
      test::contains("worked out for 2 ranks, but there are 1"));
}

TEST_CASE("an any_optimizer follows OneCycle's momentum") {
  const ds::config config = test::read(cycle_config);
  ss::single_rank alone;
  ss::any_optimizer<> optimizer = ds::make_optimizer(one_tensor(), config, alone);
  optimizer.initialize(fill_with_one);
  float expected = 0;
  for (const float beta1 : {0.5F, 0.625F, 0.5F}) {
    backward(optimizer, 0x1p-8F);
    config.apply_schedule(optimizer);
    optimizer.step();
    float mean = 0;
    optimizer.read_state(0, only_tensor, 0, std::span{&mean, 1});
    expected = beta1 * expected + (1 - beta1) * 0x1p-8F;
    CHECK(mean == expected);
  }
  CHECK_THAT(test::refusal([&] { optimizer.set_rule(ss::lion{}); }), test::contains("is adamw"));
}

TEST_CASE("OneCycle's momentum is applied, or refused by an optimizer that cannot take it") {
  ds::config config = test::read(cycle_config);
  ss::single_rank alone;
  ss::sharded_optimizer<ss::adamw, ss::precision::fp32, ss::zero_stage> optimizer(
      one_tensor(), {}, config.stage, alone, config.options);
  optimizer.initialize(fill_with_one);
  for (const std::string start : {"1 beta1=0.5", "2 beta1=0.625", "3 beta1=0.5", "2 beta1=0.625"}) {
    config.apply_schedule(optimizer);
    CHECK(test::text_of(optimizer.rule()) ==
          "adamw lr=" + start + " beta2=0.99 eps=1e-08 weight_decay=0");
    optimizer.reduce(optimizer.gradients(ss::unit_id{}));
    optimizer.step();
  }

  optimizer_with_only_a_rate simple;
  CHECK_THAT(test::refusal([&] { config.apply_schedule(simple); }),
             test::contains(R"(set "cycle_momentum": false)"));
  CHECK(simple.rate == 0);
  config.rule = ss::adagrad{};
  config.apply_schedule(simple);
  CHECK(simple.rate == 3);
}
