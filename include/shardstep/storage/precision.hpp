#pragma once

#include <type_traits>

#include <shardstep/core/element.hpp>
#include <shardstep/core/half.hpp>
#include <shardstep/storage/states.hpp>
#include <shardstep/storage/weights.hpp>

namespace shardstep {
namespace precision {

/// Names a storage for each of weights, gradients and states.
template <weight_storage Weights, element_type Gradient, state_storage State = float>
struct policy {
  using weights = Weights;
  using gradient = Gradient;
  using state = State;

  /// The type of the weights that the model computes with.
  using working = typename detail::weight_access<Weights>::working_type;

  /// The same weights and states, updated from another type of gradient.
  template <element_type Other>
  using with_gradient = policy<Weights, Other, State>;
};

using fp32 = policy<float, float>;
using mixed_bf16 = policy<master_weights<bf16>, bf16>;
using mixed_fp16 = policy<master_weights<fp16>, fp16>;

}  // namespace precision

/// A `precision::policy`.
template <class P>
concept precision_policy =
    std::is_same_v<P,
                   precision::policy<typename P::weights, typename P::gradient, typename P::state>>;

}  // namespace shardstep
