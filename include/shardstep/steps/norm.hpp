#pragma once

// The L2 norm and the sum of squares of gradients.

#include <span>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/core/squared_norm.hpp>
#include <shardstep/steps/device.hpp>
#include <shardstep/steps/tensor_list.hpp>

namespace shardstep {

/// The sum of the squares of a gradient. Sums over pieces that were cut at multiples of
/// `block_size` add up to exactly the sum over the whole.
template <compute_device Device, detail::readable_span Gradient>
[[nodiscard]] squared_norm sum_squares(const Device& device, Gradient gradient) {
  return detail::backend<Device>::sum_squares(
      device, detail::as_stored(std::span<const typename Gradient::value_type>{gradient}));
}

/// The sum of the squares of every gradient in a list.
template <compute_device Device, update_rule Rule, precision_policy Precision>
[[nodiscard]] squared_norm sum_squares(const Device& device,
                                       const tensor_list<Rule, Precision>& tensors) {
  return detail::backend<Device>::sum_squares(device, table_of(tensors).gradients);
}

/// The same for one part of a list, on the calling thread.
template <compute_device Device, update_rule Rule, precision_policy Precision>
[[nodiscard]] squared_norm sum_squares(const Device& device,
                                       const tensor_list<Rule, Precision>& tensors, part share) {
  return detail::backend<Device>::sum_squares(device, table_as_added(tensors).gradients, share);
}

/// The L2 norm of a gradient or of a list's gradients. It is finite whenever every element is,
/// however large or small; otherwise it is NaN if an element is NaN, else infinity.
template <compute_device Device, class Gradients>
[[nodiscard]] double grad_norm(const Device& device, const Gradients& gradients) {
  if constexpr (requires { sum_squares(device, gradients); }) {
    return sum_squares(device, gradients).norm();
  } else {
    static_assert(detail::readable_span<Gradients>,
                  "shardstep: pass a std::span of float, bf16 or fp16, or a tensor_list");
    return 0.0;
  }
}

}  // namespace shardstep
