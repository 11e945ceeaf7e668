#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardstep/rules/rule.hpp>

/// A rule with no state, and a hyperparameter that the library does not know: w -= lr gain g.
struct descent {
  double lr = 0.5;
  double gain = 1;

  static constexpr std::string_view name = "descent";
  static constexpr std::size_t state_count = 0;

  struct update {
    float step_size;

    template <shardstep::lane_type L>
    SHARDSTEP_INLINE void operator()(L& w, L g) const {
      w -= step_size * g;
    }
  };

  [[nodiscard]] update at_step(std::int64_t /*step*/) const {
    return {static_cast<float>(lr * gain)};
  }
};
