// Trains with AdamW on 4 thread ranks at ZeRO stage 3. Each rank pulls the weights towards its own
// number, so they settle at the mean, 1.5.

#include <algorithm>
#include <cstdio>

#include <shardstep/shardstep.hpp>

namespace ss = shardstep;

int main() {
  ss::layout model;
  const ss::unit_id layer = model.add_unit("layer", {{.name = "w", .shape = {200, 200}}});

  ss::run_ranks(4, [&](ss::thread_communicator& ranks) {
    ss::sharded_optimizer<ss::adamw, ss::precision::fp32, ss::zero<3>> optimizer(
        model, {.lr = 0.1, .weight_decay = 0}, ranks);
    optimizer.initialize([](auto, auto, auto values) { std::ranges::fill(values, 0.0F); });

    const auto backward = [&](float w) { return w - static_cast<float>(ranks.rank()); };
    for (int t = 0; t < 120; ++t) {
      auto weights = optimizer.gather(layer);  // all-gathers the unit from the ranks' slices
      auto gradients = optimizer.gradients(layer);
      std::ranges::transform(weights["w"], gradients["w"].begin(), backward);
      weights.release();
      optimizer.reduce(std::move(gradients));  // averages over the ranks
      optimizer.step();                        // each rank updates its own slice
    }
    const auto trained = optimizer.gather(layer);
    std::printf("rank %d reached %.2f\n", ranks.rank(), trained["w"][0]);
  });
}
