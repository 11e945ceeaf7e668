// A file that uses one step, for `bench/run --compile-time`.

#include <span>

#include <shardstep/steps.hpp>

namespace ss = shardstep;

// NOLINTNEXTLINE(misc-use-internal-linkage): an internal function would not be compiled
void one_step(std::span<float> w, std::span<const float> g, std::span<float> m,
              std::span<float> v) {
  ss::step(ss::cpu<>{}, ss::adamw{}, {.step = 1}, w, g, m, v);
}
