#pragma once

// Stochastic gradient descent, with and without momentum.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/lanes.hpp>
#include <shardstep/rules/rule.hpp>

namespace shardstep {

/// torch.optim.SGD without momentum, w = w - lr (g + weight_decay w). It has no state.
struct sgd {
  double lr = 1e-3;
  double weight_decay = 0.0;

  static constexpr std::string_view name = "sgd";
  static constexpr std::size_t state_count = 0;

  struct update {
    float step_size, decay;

    template <lane_type L>
    SHARDSTEP_INLINE void operator()(L& w, L g) const {
      w -= step_size * (g + decay * w);
    }
  };

  [[nodiscard]] SHARDSTEP_HOST_DEVICE update at_step(std::int64_t /*step*/) const {
    return {static_cast<float>(lr), static_cast<float>(weight_decay)};
  }
};

/// torch.optim.SGD with momentum. State: the buffer b.
///
///   g = g + weight_decay w
///   b = momentum b + (1 - dampening) g
///   w = w - lr (g + momentum b)  with `nesterov`, and otherwise  w = w - lr b
///
/// As in PyTorch, nothing is damped in the first step, nor with a momentum of 0.
struct momentum_sgd {
  double lr = 1e-3;
  double momentum = 0.9;
  double dampening = 0.0;
  double weight_decay = 0.0;
  bool nesterov = false;

  static constexpr std::string_view name = "momentum_sgd";
  static constexpr std::size_t state_count = 1;
  static constexpr std::array field_names{"lr", "momentum", "dampening", "weight_decay",
                                          "nesterov"};

  struct update {
    float step_size, momentum, undamped, decay;
    bool nesterov;

    template <lane_type L>
    SHARDSTEP_INLINE void operator()(L& w, L g, L& b) const {
      g += decay * w;
      b = momentum * b + undamped * g;
      w -= step_size * (nesterov ? g + momentum * b : b);
    }
  };

  [[nodiscard]] SHARDSTEP_HOST_DEVICE update at_step(std::int64_t step) const {
    const bool is_damped = step > 1 && momentum != 0.0;
    return {static_cast<float>(lr), static_cast<float>(momentum),
            is_damped ? static_cast<float>(1.0 - dampening) : 1.0F,
            static_cast<float>(weight_decay), nesterov};
  }

  void validate() const {
    detail::check_non_negative(name, "momentum", momentum);
    detail::check_fraction(name, "dampening", dampening);
    if (nesterov && (momentum == 0.0 || dampening != 0.0)) {
      detail::fail(name, " has nesterov with momentum = ", momentum, " and dampening = ", dampening,
                   "; it needs a momentum above 0 and no dampening");
    }
  }
};

}  // namespace shardstep
