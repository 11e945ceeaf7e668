#pragma once

// The weights and gradients that a trainer already has, lent to a ZeRO optimizer.

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include <shardstep/core/element.hpp>
#include <shardstep/zero/detail/geometry/formats.hpp>

namespace shardstep {
namespace detail {

struct lent_pair {
  any_span weights;
  any_span gradients;
};

template <writable_span Span>
any_span erased(Span elements) {
  return {format_of<stored_t<typename Span::value_type>>, as_writable_bytes(as_stored(elements))};
}

}  // namespace detail

/// Borrowed arrays in the device's memory, of the precision's working and gradient types, at any
/// alignment. They must outlive the optimizer, which keeps no copy of either. After a
/// `communication_error` MPI may still hold them, so call MPI_Abort before you free them.
class caller_buffers {
 public:
  /// An empty list, to which `add` appends. As it is, it serves for a plan.
  caller_buffers() = default;

  /// Two flat arrays, each with all tensors end to end in the layout's order. The gradients may
  /// leave out the frozen tensors.
  template <detail::writable_span Weights, detail::writable_span Gradients>
  caller_buffers(Weights weights, Gradients gradients)
      : caller_buffers({{detail::erased(weights), detail::erased(gradients)}}, true) {}

  /// For the library's own interfaces, which know the types only at run time.
  caller_buffers(std::vector<detail::lent_pair> arrays, bool is_flat)
      : arrays_(std::move(arrays)), is_flat_(is_flat) {}

  /// Appends the layout's next tensor. A frozen one needs no gradient.
  template <detail::writable_span Weights, detail::writable_span Gradient = std::span<float>>
  void add(Weights weights, Gradient gradient = {}) {
    arrays_.push_back({detail::erased(weights), detail::erased(gradient)});
  }

  friend const std::vector<detail::lent_pair>& arrays_of(const caller_buffers& lent) {
    return lent.arrays_;
  }
  friend bool is_flat(const caller_buffers& lent) { return lent.is_flat_; }

 private:
  std::vector<detail::lent_pair> arrays_;
  bool is_flat_ = false;
};

}  // namespace shardstep
