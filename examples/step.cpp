// Fits bf16 weights to a target with AdamW, an fp32 master copy and gradient clipping.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <span>
#include <vector>

#include <shardstep/steps.hpp>

namespace ss = shardstep;

int main() {
  constexpr std::size_t n = 100'000;
  constexpr float target = 0.5F;
  std::vector<ss::bf16> weights(n);
  std::vector<ss::bf16> gradient(n);
  std::vector<float> master(n);
  std::vector<float> m(n);
  std::vector<float> v(n);

  const ss::cpu<> device;  // the best ISA, and this process's share of the cores
  const ss::adamw rule{.lr = 1e-2, .weight_decay = 0.0};

  std::int64_t t = 0;
  for (int batch = 0; batch < 300; ++batch) {
    for (std::size_t i = 0; i < n; ++i) {  // your backward pass
      gradient[i] = ss::bf16(static_cast<float>(weights[i]) - target);
    }
    const double norm = ss::grad_norm(device, std::span{gradient});
    if (!std::isfinite(norm)) {
      continue;  // or the NaN would reach the weights
    }
    ss::step(device, rule, {.step = ++t, .grad_scale = ss::clip_factor(norm, 1.0)},
             ss::master_weights{std::span{weights}, std::span{master}}, std::span{gradient},
             std::span{m}, std::span{v});
  }
  std::cout << "reached " << static_cast<float>(weights[0]) << " on "
            << ss::name_of(device.active_isa()) << '\n';
}
