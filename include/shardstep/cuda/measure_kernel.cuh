#pragma once

// The first of LAMB's two passes on a GPU, which is the norm's kernel over computed values.

#include <cstddef>
#include <type_traits>

#include <shardstep/cuda/norm_kernel.cuh>
#include <shardstep/cuda/update_kernel.cuh>
#include <shardstep/storage/precision.hpp>

namespace shardstep::detail {

/// A tensor's full-precision weights, or the direction in which a step would move them.
template <class Rule, class Precision>
struct measured_values {
  tensor_view<Precision, Rule::state_count> view;
  tensor_step<update_of<Rule>> step;
  bool is_aligned;
  bool of_direction;

  [[nodiscard]] SHARDSTEP_INLINE bool aligned() const { return is_aligned; }
  template <class Lane>
  [[nodiscard]] SHARDSTEP_INLINE Lane load(std::size_t i) const {
    const Lane weight = view.weights.template load<Lane>(i);
    return of_direction ? view.direction(step, i, weight) : weight;
  }
};

/// Stands for the narrowest array that is read, which decides how many elements a thread takes.
template <class Precision>
using narrowest_measured =
    std::conditional_t<std::is_same_v<Precision, precision::fp32>, float, bf16>;

/// Adds the squares of an entry's weights to `totals[0]`, and those of its direction to
/// `totals[1]`.
template <class Precision, class Rule, class Entry>
void launch_measure(cudaStream_t stream, const Rule& rule, const step_context& context,
                    const Entry& entry, std::size_t size, exact_sum* totals) {
  using values = measured_values<Rule, Precision>;
  const tensor_step<update_of<Rule>> step{
      with_factors(rule, entry.factors).at_step(context.step - entry.missed_steps),
      static_cast<float>(context.grad_scale), key_of(context)};
  for (const bool of_direction : {false, true}) {
    const values source{entry.view, step, is_vector_aligned(entry.view), of_direction};
    launch_norm<narrowest_measured<Precision>>(stream, one_tensor<values>::of(source, size),
                                               totals++);
  }
}

}  // namespace shardstep::detail
