// Builds ZeRO-2 from the shard containers and the step function, and checks that it gives the same
// bits as sharded_optimizer.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <span>
#include <utility>
#include <vector>

#include <shardstep/shardstep.hpp>

namespace ss = shardstep;

namespace {

using precision = ss::precision::mixed_bf16;
constexpr ss::adamw rule{.lr = 1e-2};
constexpr double max_grad_norm = 1.0;
constexpr std::int64_t steps = 20;

void fill(ss::tensor_id tensor, std::size_t first, std::span<float> values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = std::sin(static_cast<float>(ss::index_of(tensor) + first + i));
  }
}

/// Each rank pulls the weights towards its own number.
void backward(int rank, const ss::unit_view<const ss::bf16>& weights,
              const ss::unit_view<ss::bf16>& gradients) {
  for (std::size_t t = 0; t < weights.size(); ++t) {
    const std::span<const ss::bf16> w = weights[t];
    const std::span<ss::bf16> g = gradients[t];
    for (std::size_t i = 0; i < w.size(); ++i) {
      g[i] = ss::bf16(static_cast<float>(w[i]) - static_cast<float>(rank));
    }
  }
}

std::vector<float> read_all(auto& weights, const ss::layout& layout) {
  std::vector<float> all(layout.parameters());
  std::span<float> rest{all};
  for (const ss::tensor_id tensor : layout.tensors()) {
    weights.read(tensor, 0, rest.first(layout.tensor(tensor).size()));
    rest = rest.subspan(layout.tensor(tensor).size());
  }
  return all;
}

std::vector<float> train_by_hand(const ss::layout& layout, ss::thread_communicator& ranks) {
  const ss::partition split(layout, ss::zero<2>{}, ranks.rank(), ranks.size());
  ss::parameter_shard<precision> parameters(split, ranks);
  ss::gradient_shard<precision> gradients(split, ranks);
  ss::state_shard<precision> states(split, ranks, ss::adamw::state_count);
  const auto device = ss::cpu<>{}.shared_by(ranks.size());

  parameters.initialize(fill);
  std::int64_t t = 0;
  for (std::int64_t batch = 0; batch < steps; ++batch) {
    for (const ss::unit_id unit : layout.units()) {
      auto open = gradients.open(unit);
      backward(ranks.rank(), parameters.gather(unit), open);
      gradients.reduce(std::move(open));
    }
    const ss::gradient_summary summary = gradients.finish();
    if (summary.non_finite_tensor) {  // Every rank sees it, and skips the step.
      gradients.clear();
      continue;
    }
    ++t;
    const double scale = ss::clip_factor(summary.norm, max_grad_norm);
    for (const ss::piece& mine : split.owned_pieces()) {
      ss::step(device, rule, {.step = t, .grad_scale = scale}, parameters.owned(mine),
               gradients.owned(mine), states.owned(0, mine), states.owned(1, mine));
    }
    gradients.clear();
    parameters.publish();
  }
  return read_all(parameters, layout);
}

std::vector<float> train_with_optimizer(const ss::layout& layout, ss::thread_communicator& ranks) {
  ss::sharded_optimizer<ss::adamw, precision, ss::zero<2>> optimizer(
      layout, rule, ranks, {.max_grad_norm = max_grad_norm});

  optimizer.initialize(fill);
  for (std::int64_t t = 1; t <= steps; ++t) {
    for (const ss::unit_id unit : layout.units()) {
      auto open = optimizer.gradients(unit);
      backward(ranks.rank(), optimizer.gather(unit), open);
      optimizer.reduce(std::move(open));
    }
    optimizer.step();
  }
  return read_all(optimizer, layout);
}

}  // namespace

int main() {
  ss::layout layout;
  layout.add_unit("hidden", {{.name = "w1", .shape = {64, 100}}, {.name = "b1", .shape = {100}}});
  layout.add_unit("output", {{.name = "w2", .shape = {100, 10}}, {.name = "b2", .shape = {10}}});

  bool same = false;
  ss::run_ranks(3, [&](ss::thread_communicator& ranks) {
    const std::vector<float> a = train_by_hand(layout, ranks);
    const std::vector<float> b = train_with_optimizer(layout, ranks);
    if (ranks.rank() == 0) {
      same = std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
    }
  });
  std::cout << layout.parameters() << " weights: " << (same ? "the same bits\n" : "DIFFERENT\n");
  return same ? 0 : 1;
}
