#pragma once

// The Adagrad update rule.

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/lanes.hpp>

namespace shardstep {

/// torch.optim.Adagrad. State: the sum of squares s. At step t:
///
///   g = g + weight_decay w
///   s = s + g^2
///   w = w - lr / (1 + (t - 1) lr_decay) * g / (sqrt(s) + eps)
struct adagrad {
  double lr = 1e-2;
  double eps = 1e-10;
  double weight_decay = 0.0;
  double lr_decay = 0.0;

  static constexpr std::string_view name = "adagrad";
  static constexpr std::size_t state_count = 1;

  struct update {
    float step_size, eps, decay;

    template <lane_type L>
    SHARDSTEP_INLINE void operator()(L& w, L g, L& s) const {
      g += decay * w;
      s += g * g;
      w -= step_size * (g / (sqrt(s) + eps));
    }
  };

  [[nodiscard]] SHARDSTEP_HOST_DEVICE update at_step(std::int64_t step) const {
    const double slowdown = 1.0 + unfused_product(static_cast<double>(step - 1), lr_decay);
    return {.step_size = static_cast<float>(lr / slowdown),
            .eps = static_cast<float>(eps),
            .decay = static_cast<float>(weight_decay)};
  }
};

}  // namespace shardstep
