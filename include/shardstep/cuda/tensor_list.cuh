#pragma once

// Steps and norms over a list of tensors in device memory.

#include <memory_resource>

#include <shardstep/cuda/backend.cuh>
#include <shardstep/cuda/hooks.cuh>
#include <shardstep/steps/step.hpp>
#include <shardstep/steps/tensor_list.hpp>

namespace shardstep {

/// A `tensor_list` of device buffers whose table has been copied to the GPU, so that one launch
/// updates it, however long it is. It stays on that GPU, whichever thread uses it, and must outlive
/// the work that is queued on it.
template <update_rule Rule, precision_policy Precision>
class cuda_tensor_list {
 public:
  /// Allocates the table, from `memory` if that is not null, and waits for it to be copied.
  cuda_tensor_list(const cuda& device, const tensor_list<Rule, Precision>& tensors,
                   std::pmr::memory_resource* memory = nullptr)
      : on_host_(table_of(tensors)), table_(device, on_host_, memory) {}

  friend const auto& table_of(const cuda_tensor_list& list) { return list.table_; }
  friend detail::gpu_scope on_gpu_of(const cuda_tensor_list& list) {
    return {detail::cuda_hooks, list.gpu_};
  }
  friend const auto& host_table_of(const cuda_tensor_list& list) { return list.on_host_; }

 private:
  int gpu_ = detail::current_gpu();
  detail::table_for<Rule, Precision> on_host_;
  detail::device_table<detail::precision_for_states<Precision, Rule::state_count>,
                       Rule::state_count>
      table_;
};

/// Queues one launch that updates every tensor. LAMB first waits for their norms.
template <update_rule Rule, precision_policy Precision>
void step(const cuda& device, const Rule& rule, const step_context& context,
          const cuda_tensor_list<Rule, Precision>& tensors) {
  detail::check_rule(rule, host_table_of(tensors).largest_factors);
  detail::check_context(context);
  detail::check_moment_blocks<Precision>(rule, context.first_index);
  const detail::gpu_scope here = on_gpu_of(tensors);
  if constexpr (detail::has_trust_ratio<Rule>) {
    table_of(tensors).rewrite(
        device, detail::with_trust_ratios(device, rule, context, host_table_of(tensors)));
  }
  detail::backend<cuda>::update(device, rule, context, table_of(tensors));
}

/// Waits for the stream. To clip without waiting, use a `cuda_step_state`.
template <update_rule Rule, precision_policy Precision>
[[nodiscard]] squared_norm sum_squares(const cuda& device,
                                       const cuda_tensor_list<Rule, Precision>& tensors) {
  const detail::gpu_scope here = on_gpu_of(tensors);
  return detail::wait_for_sum_squares<typename Precision::gradient>(device.stream,
                                                                    table_of(tensors).tensors());
}

}  // namespace shardstep
