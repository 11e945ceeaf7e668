#pragma once

#include <shardstep/rules/adam.hpp>

/// Adam, after which each weight is clamped to [-limit, limit].
struct clamped_adam {
  double lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, limit = 1.0;
  static constexpr std::string_view name = "clamped_adam";
  static constexpr std::size_t state_count = 2;
  static constexpr bool keeps_moments = true;  // As Adam's, so `compact` can store them.
  struct update {
    shardstep::adam::update adam;
    float limit;
    template <shardstep::lane_type L>
    SHARDSTEP_INLINE void operator()(L& w, L g, L& m, L& v) const {
      adam(w, g, m, v);
      w = min(max(w, -limit), limit);
    }
  };

  [[nodiscard]] SHARDSTEP_HOST_DEVICE update at_step(std::int64_t step) const {
    return {shardstep::adam{lr, beta1, beta2, eps}.at_step(step), static_cast<float>(limit)};
  }
};
