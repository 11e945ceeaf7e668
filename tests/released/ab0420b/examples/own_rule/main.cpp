// Pulls weights towards -2, 0.25 and 2 with a rule of its own, which holds them within 0.5.

#include <array>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <span>

#include <shardstep/steps.hpp>

#include "clamped_adam.hpp"

namespace ss = shardstep;

int main() {
  constexpr std::array target{-2.0F, 0.25F, 2.0F};
  std::array<float, 3> w{};
  std::array<float, 3> g{};
  std::array<float, 3> m{};
  std::array<float, 3> v{};

  const ss::cpu<> device;
  const clamped_adam rule{.lr = 0.02, .limit = 0.5};
  for (std::int64_t t = 1; t <= 300; ++t) {
    for (std::size_t i = 0; i < w.size(); ++i) {
      g[i] = w[i] - target[i];
    }
    ss::step(device, rule, {.step = t}, std::span{w}, std::span{g}, std::span{m}, std::span{v});
  }
  std::cout << "reached " << w[0] << ", " << w[1] << " and " << w[2] << " on "
            << ss::name_of(device.active_isa()) << '\n';
}
