#pragma once

// A step's number, its gradient scale and the seed of its random rounding.

#include <cstdint>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/core/float_math.hpp>
#include <shardstep/storage/rounding.hpp>

namespace shardstep {

/// What changes from one step to the next, apart from the rule.
struct step_context {
  /// The number of this update, from 1.
  std::int64_t step = 0;
  /// Multiplies each gradient: the clip factor over the loss scale, say.
  double grad_scale = 1.0;

  /// These three and `step` seed random rounding. Give each tensor its own id. To step part of a
  /// tensor, set `first_index` to the index in the tensor at which the buffers start.
  std::uint64_t seed = 0;
  std::uint64_t tensor_id = 0;
  std::uint64_t first_index = 0;
};

namespace detail {

/// Where buffers lie in the model, counted from a context's `tensor_id` and `first_index`.
struct rounding_origin {
  std::uint64_t tensor_id = 0;
  std::uint64_t first_index = 0;
};

SHARDSTEP_INLINE rounding_key key_of(const step_context& context, rounding_origin origin = {}) {
  return {context.seed, context.step, context.tensor_id + origin.tensor_id,
          context.first_index + origin.first_index};
}

inline void check_grad_scale(double grad_scale) {
  if (!is_finite_float(grad_scale)) {
    fail("grad_scale is ", grad_scale,
         "; it must be finite as a float (skip the step if the gradient norm is not finite)");
  }
}

inline void check_context(const step_context& context) {
  if (context.step < 1) {
    fail("step is ", context.step, "; steps count from 1");
  }
  check_grad_scale(context.grad_scale);
}

}  // namespace detail
}  // namespace shardstep
