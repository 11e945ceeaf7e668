#pragma once

// What the benchmarks of checkpoints save.

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>

#include <shardstep/shardstep.hpp>

namespace bench {

using saved_optimizer =
    shardstep::sharded_optimizer<shardstep::adamw, shardstep::precision::mixed_bf16,
                                 shardstep::zero<3>>;

/// Gives each unit, which has one tensor, its weights as its gradient.
inline void backward(saved_optimizer& model) {
  for (const shardstep::unit_id unit : model.layout().units()) {
    const auto weights = model.gather(unit);
    auto gradients = model.gradients(unit, shardstep::gradient_start::unset);
    std::ranges::copy(weights[0], gradients[0].begin());
    model.reduce(std::move(gradients));
  }
}

/// States of zeros might be cheap to store, so this makes a step.
inline void initialize_and_step(saved_optimizer& model) {
  model.initialize([](shardstep::tensor_id /*tensor*/, std::size_t first, std::span<float> values) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = 1.0F / static_cast<float>(first + i + 1);
    }
  });
  backward(model);
  model.step();
}

}  // namespace bench
