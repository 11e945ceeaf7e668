#pragma once

// The hyperparameters of Muon: Jordan et al., "Muon: An optimizer for hidden layers in neural
// networks", 2024. To step with it, include <shardstep/muon.hpp>, which has its matrix products.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/lanes.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/rules/sgd.hpp>

namespace shardstep {

/// The factor s of a matrix with R outputs and C inputs. These are PyTorch's `adjust_lr_fn`.
enum class muon_scaling : std::uint8_t {
  /// sqrt(max(1, R / C)).
  original,
  /// 0.2 sqrt(max(R, C)), with which AdamW's rate and decay carry over.
  match_rms_adamw,
  /// sqrt(R / C).
  spectral_unclamped
};

/// The arithmetic of Muon's matrix products.
enum class matrix_products : std::uint8_t {
  /// With bf16 on a CPU, or TF32 on a GPU, where the library and the processor have that.
  fastest,
  fp32
};

/// torch.optim.Muon, for matrices. State: the momentum m.
///
///   m = momentum m + (1 - momentum) g
///   u = (1 - momentum) g + momentum m  with `nesterov`, and otherwise  u = m
///   w = (1 - lr weight_decay) w - lr s orthogonalize(u / max(|u|, eps))
///
/// `orthogonalize` is `iterations` of X = a X + (b X X' + c (X X')^2) X, the Newton-Schulz
/// iteration, which takes every singular value near 1. Its products come from a library, so the
/// last bits of a step depend on that library and on the processor.
struct muon {
  double lr = 1e-3;
  double momentum = 0.95;
  double weight_decay = 0.1;
  bool nesterov = true;
  double eps = 1e-7;
  int iterations = 5;
  muon_scaling scaling = muon_scaling::original;
  matrix_products products = matrix_products::fastest;

  static constexpr std::string_view name = "muon";
  static constexpr std::size_t state_count = 1;
  static constexpr std::array field_names{"lr",  "momentum",   "weight_decay", "nesterov",
                                          "eps", "iterations", "scaling",      "products"};

  void validate() const {
    detail::check_fraction(name, "momentum", momentum);
    if (iterations < 1 || iterations >= 100) {
      detail::fail(name, " has iterations = ", iterations, "; give from 1 to 99");
    }
  }
};

namespace detail {

template <>
inline constexpr bool is_matrix_rule<muon> = true;

// A step of Muon is two element-wise passes with the orthogonalisation between them, so it has
// every storage, ISA and device that an element-wise rule has.

/// The first pass. It advances the momentum, and writes u where a rule has its weights, in fp32.
struct muon_direction {
  double lr = 0.0;
  double momentum = 0.0;
  bool nesterov = false;

  static constexpr std::string_view name = "muon";
  static constexpr std::size_t state_count = 1;

  struct update {
    float momentum, one_minus_momentum;
    bool nesterov;

    template <lane_type L>
    SHARDSTEP_INLINE void operator()(L& u, L g, L& m) const {
      m = momentum * m + one_minus_momentum * g;
      u = nesterov ? one_minus_momentum * g + momentum * m : m;
    }
  };

  [[nodiscard]] SHARDSTEP_HOST_DEVICE update at_step(std::int64_t /*step*/) const {
    return {static_cast<float>(momentum), static_cast<float>(1.0 - momentum), nesterov};
  }
};

inline muon_direction direction_pass(const muon& rule) {
  return {.momentum = rule.momentum, .nesterov = rule.nesterov};
}

/// The pass that moves the weights. For Muon it takes s orthogonalize(u) for its gradient.
inline sgd weight_pass(const muon& rule) { return {rule.lr, rule.weight_decay}; }
template <update_rule Rule>
Rule weight_pass(const Rule& rule) {
  return rule;
}

}  // namespace detail
}  // namespace shardstep
