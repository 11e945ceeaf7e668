#pragma once

// Adam for sparse gradients, also called lazy Adam.

#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardstep/core/float_math.hpp>
#include <shardstep/rules/adam.hpp>
#include <shardstep/rules/rule.hpp>

namespace shardstep {

/// torch.optim.SparseAdam, which takes only a `sparse_gradient`. States: m, v. At step t, in the
/// listed rows alone, so that the moments of the others do not decay:
///
///   m = beta1 m + (1 - beta1) g
///   v = beta2 v + (1 - beta2) g^2
///   w = w - lr sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + eps)
struct sparse_adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;

  static constexpr std::string_view name = "sparse_adam";
  static constexpr std::size_t state_count = 2;

  /// What it does to a listed row. Adam adds eps to the corrected root, and this rule to the raw
  /// one, so they differ only by that correction of eps.
  [[nodiscard]] adam as_adam(std::int64_t step) const {
    return {lr, beta1, beta2, eps / __builtin_sqrt(1.0 - integer_power(beta2, step))};
  }

  void validate() const {
    detail::check_non_negative(name, "lr", lr);
    detail::check_beta(name, "beta1", beta1);
    detail::check_beta(name, "beta2", beta2);
    detail::check_non_negative(name, "eps", eps);
  }
};

}  // namespace shardstep
