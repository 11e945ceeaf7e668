// The snippets of docs/deepspeed.md, docs/schedules.md and docs/interop.md.

#include <cstddef>
#include <cstdint>
#include <iostream>
#include <span>
#include <string>

#include <shardstep/deepspeed.hpp>

#include "../examples/own_rule/clamped_adam.hpp"

namespace ss = shardstep;

namespace docs {

void fill(ss::tensor_id tensor, std::size_t first, std::span<float> values);
void forward_and_backward(ss::any_optimizer<>& optimizer, int micro_batch_size);

void configured(const std::string& path, const ss::layout& layout, ss::communicator_ref ranks,
                std::int64_t steps) {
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
}

double scheduled(std::int64_t t) {
  const ss::warmup_schedule schedule{
      .peak_lr = 3e-4,
      .warmup_steps = 2000,
      .decay = ss::decay_shape::cosine,
      .total_steps = 100'000,
      .final_lr = 3e-5,
  };
  return schedule(t);
}

void own_rule(const ss::layout& model, const clamped_adam& rule, int stage,
              ss::communicator_ref ranks, const ss::cpu<>& device) {
  ss::sharded_optimizer<clamped_adam, ss::precision::fp32, ss::zero_stage> trained(
      model, rule, ss::zero_stage{stage}, ranks, {}, device);
  trained.step();
}

}  // namespace docs
