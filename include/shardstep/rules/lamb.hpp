#pragma once

// The LAMB update rule: You et al., "Large Batch Optimization for Deep Learning", arXiv 1904.00962.

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/core/lanes.hpp>
#include <shardstep/rules/rule.hpp>

namespace shardstep {

/// Where LAMB corrects for moments that started at zero.
enum class bias_correction : std::uint8_t {
  /// In m and v, as the paper does.
  moments,
  /// In the rate, which is multiplied by sqrt(1 - beta2^t) / (1 - beta1^t), as DeepSpeed does.
  rate,
  none
};

/// Adam's direction, scaled for each tensor to the size of its weights. The defaults are those of
/// optax.lamb. States: m, v. At step t, with norms over the whole tensor:
///
///   m = beta1 m + (1 - beta1) g
///   v = beta2 v + (1 - beta2) g^2
///   u = m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay w
///   w = w - lr |w| / |u| u
///
/// The trust ratio |w| / |u| is 1 if either norm is 0. A step reads each tensor twice: once for
/// the norms, and once to update it.
struct lamb {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-6;
  double weight_decay = 0.0;
  /// The remaining fields give DeepSpeed's FusedLamb, which clamps the ratio to [0.01, 10].
  double min_trust = 0.0;
  double max_trust = std::numeric_limits<float>::max();
  bias_correction correction = bias_correction::moments;
  bool eps_inside_sqrt = false;

  static constexpr std::string_view name = "lamb";
  static constexpr std::size_t state_count = 2;
  static constexpr bool keeps_moments = true;
  static constexpr std::array field_names{"lr",        "beta1",        "beta2",
                                          "eps",       "weight_decay", "min_trust",
                                          "max_trust", "correction",   "eps_inside_sqrt"};

  /// The trust ratio reaches it as a factor of the rate.
  struct update {
    float beta1, one_minus_beta1, beta2, one_minus_beta2;
    float m_correction, v_correction, inner_eps, outer_eps, decay, step_size;

    /// Advances the moments, and returns u.
    template <lane_type L>
    SHARDSTEP_INLINE L direction(L w, L g, L& m, L& v) const {
      m = beta1 * m + one_minus_beta1 * g;
      v = beta2 * v + one_minus_beta2 * g * g;
      return m * m_correction / (sqrt(v * v_correction + inner_eps) + outer_eps) + decay * w;
    }

    template <lane_type L>
    SHARDSTEP_INLINE void operator()(L& w, L g, L& m, L& v) const {
      w -= step_size * direction(w, g, m, v);
    }
  };

  [[nodiscard]] SHARDSTEP_HOST_DEVICE update at_step(std::int64_t step) const {
    const double m_share = 1.0 - integer_power(beta1, step);
    const double v_share = 1.0 - integer_power(beta2, step);
    const bool in_moments = correction == bias_correction::moments;
    const double rate_share = m_share / __builtin_sqrt(v_share);
    return {.beta1 = static_cast<float>(beta1),
            .one_minus_beta1 = static_cast<float>(1.0 - beta1),
            .beta2 = static_cast<float>(beta2),
            .one_minus_beta2 = static_cast<float>(1.0 - beta2),
            .m_correction = in_moments ? static_cast<float>(1.0 / m_share) : 1.0F,
            .v_correction = in_moments ? static_cast<float>(1.0 / v_share) : 1.0F,
            .inner_eps = eps_inside_sqrt ? static_cast<float>(eps) : 0.0F,
            .outer_eps = eps_inside_sqrt ? 0.0F : static_cast<float>(eps),
            .decay = static_cast<float>(weight_decay),
            .step_size =
                static_cast<float>(correction == bias_correction::rate ? lr / rate_share : lr)};
  }

  [[nodiscard]] double trust_ratio(double weight_norm, double direction_norm) const {
    if (weight_norm == 0.0 || direction_norm == 0.0) {
      return 1.0;
    }
    return std::clamp(weight_norm / direction_norm, min_trust, max_trust);
  }

  void validate() const {
    detail::check_non_negative(name, "min_trust", min_trust);
    detail::check_non_negative(name, "max_trust", max_trust);
    if (min_trust > max_trust) {
      detail::fail(name, " has min_trust = ", min_trust, " above max_trust = ", max_trust,
                   "; swap them");
    }
  }
};

namespace detail {
template <std::derived_from<lamb> Rule>
inline constexpr bool has_trust_ratio<Rule> = true;
}  // namespace detail

}  // namespace shardstep
