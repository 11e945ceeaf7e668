#pragma once

// The ZeRO stage, as a value or as a policy type.

#include <concepts>

#include <shardstep/core/error.hpp>

namespace shardstep {

/// A ZeRO stage chosen at run time. Each stage shards what the one before does, and one thing more.
class zero_stage {
 public:
  constexpr explicit zero_stage(int number) : number_(number) {
    if (number < 0 || number > 3) {
      detail::fail("there is no ZeRO stage ", number, "; use 0, 1, 2 or 3");
    }
  }

  [[nodiscard]] constexpr int number() const { return number_; }

  /// What this stage divides among the ranks. Master weights count as states.
  [[nodiscard]] constexpr bool shards_states() const { return number_ >= 1; }
  [[nodiscard]] constexpr bool shards_gradients() const { return number_ >= 2; }
  [[nodiscard]] constexpr bool shards_weights() const { return number_ >= 3; }

 private:
  int number_;
};

/// A ZeRO stage chosen at compile time.
template <int Stage>
struct zero : zero_stage {
  static_assert(Stage >= 0 && Stage <= 3, "shardstep: ZeRO has stages 0, 1, 2 and 3");

  constexpr zero() : zero_stage(Stage) {}
};

namespace detail {

/// `zero<0>` to `zero<3>`, or `zero_stage`.
template <class Stage>
concept stage_policy = std::derived_from<Stage, zero_stage>;

}  // namespace detail
}  // namespace shardstep
