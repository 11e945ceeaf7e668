// A trainer that steps, saves and loads, for `bench/run --compile-time`.

#include <algorithm>
#include <span>
#include <utility>

#include <shardstep/io.hpp>

namespace ss = shardstep;

int main() {
  ss::layout layout;
  const ss::unit_id unit = layout.add_unit("w", {{.name = "w", .shape = {1000, 1000}}});
  ss::run_ranks(2, [&](ss::thread_communicator& ranks) {
    ss::sharded_optimizer<ss::adamw, ss::precision::mixed_bf16, ss::zero<3>> optimizer(
        layout, {.lr = 1e-3}, ranks, {.max_grad_norm = 1.0});
    if (!ss::load_latest_checkpoint(optimizer, "run")) {
      optimizer.initialize(
          [](auto, auto, std::span<float> values) { std::ranges::fill(values, 1.0F); });
    }
    {
      const auto weights = optimizer.gather(unit);
      auto gradients = optimizer.gradients(unit);
      std::ranges::copy(weights[0], gradients[0].begin());
      optimizer.reduce(std::move(gradients));
    }
    optimizer.step();
    ss::save_checkpoint(optimizer, "run", {.keep = 1});
  });
}
