#pragma once

// The Lion update rule.

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/lanes.hpp>

namespace shardstep {

/// Lion (Chen et al., arXiv 2302.06675), with sign(0) = 0. State: m.
///
///   w = (1 - lr weight_decay) w - lr sign(beta1 m + (1 - beta1) g)
///   m = beta2 m + (1 - beta2) g
struct lion {
  double lr = 1e-4;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double weight_decay = 0.0;

  static constexpr std::string_view name = "lion";
  static constexpr std::size_t state_count = 1;

  struct update {
    float lr, shrink, beta1, one_minus_beta1, beta2, one_minus_beta2;

    template <lane_type L>
    SHARDSTEP_INLINE void operator()(L& w, L g, L& m) const {
      w = shrink * w - lr * sign(beta1 * m + one_minus_beta1 * g);
      m = beta2 * m + one_minus_beta2 * g;
    }
  };

  [[nodiscard]] SHARDSTEP_HOST_DEVICE update at_step(std::int64_t /*step*/) const {
    return {.lr = static_cast<float>(lr),
            .shrink = static_cast<float>(1.0 - unfused_product(lr, weight_decay)),
            .beta1 = static_cast<float>(beta1),
            .one_minus_beta1 = static_cast<float>(1.0 - beta1),
            .beta2 = static_cast<float>(beta2),
            .one_minus_beta2 = static_cast<float>(1.0 - beta2)};
  }
};

}  // namespace shardstep
