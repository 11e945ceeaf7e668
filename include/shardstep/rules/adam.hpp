#pragma once

// The Adam and AdamW update rules.

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/lanes.hpp>

namespace shardstep {
namespace detail {

/// What Adam and AdamW share. At step t, with eps outside the bias-corrected root as in PyTorch:
///
///   m = beta1 m + (1 - beta1) g
///   v = beta2 v + (1 - beta2) g^2
///   w = w - lr / (1 - beta1^t) * m / (sqrt(v) / sqrt(1 - beta2^t) + eps)
struct adam_moments {
  float beta1, one_minus_beta1, beta2, one_minus_beta2, eps, step_size, root_correction;

  template <class Rule>
  SHARDSTEP_INLINE static adam_moments of(const Rule& rule, std::int64_t step) {
    return {static_cast<float>(rule.beta1),
            static_cast<float>(1.0 - rule.beta1),
            static_cast<float>(rule.beta2),
            static_cast<float>(1.0 - rule.beta2),
            static_cast<float>(rule.eps),
            static_cast<float>(rule.lr / (1.0 - integer_power(rule.beta1, step))),
            static_cast<float>(1.0 / __builtin_sqrt(1.0 - integer_power(rule.beta2, step)))};
  }

  template <lane_type L>
  SHARDSTEP_INLINE void operator()(L& w, L g, L& m, L& v) const {
    m = beta1 * m + one_minus_beta1 * g;
    v = beta2 * v + one_minus_beta2 * g * g;
    w -= step_size * (m / (sqrt(v) * root_correction + eps));
  }
};

}  // namespace detail

/// torch.optim.Adam: the decay joins the gradient, g = g + weight_decay w. States: m, v.
struct adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.0;

  static constexpr std::string_view name = "adam";
  static constexpr std::size_t state_count = 2;
  static constexpr bool keeps_moments = true;

  struct update {
    detail::adam_moments moments;
    float decay;

    template <lane_type L>
    SHARDSTEP_INLINE void operator()(L& w, L g, L& m, L& v) const {
      moments(w, g + decay * w, m, v);
    }
  };

  [[nodiscard]] SHARDSTEP_HOST_DEVICE update at_step(std::int64_t step) const {
    return {detail::adam_moments::of(*this, step), static_cast<float>(weight_decay)};
  }
};

/// torch.optim.AdamW: the weight shrinks first, w = (1 - lr weight_decay) w. States: m, v.
struct adamw {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;

  static constexpr std::string_view name = "adamw";
  static constexpr std::size_t state_count = 2;
  static constexpr bool keeps_moments = true;

  struct update {
    detail::adam_moments moments;
    float shrink;

    template <lane_type L>
    SHARDSTEP_INLINE void operator()(L& w, L g, L& m, L& v) const {
      w *= shrink;
      moments(w, g, m, v);
    }
  };

  [[nodiscard]] SHARDSTEP_HOST_DEVICE update at_step(std::int64_t step) const {
    return {detail::adam_moments::of(*this, step),
            static_cast<float>(1.0 - unfused_product(lr, weight_decay))};
  }
};

}  // namespace shardstep
