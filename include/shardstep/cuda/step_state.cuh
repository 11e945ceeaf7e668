#pragma once

// Whole steps that are decided on the GPU, so that they never wait for the host.

#include <cstdint>
#include <memory_resource>

#include <shardstep/cuda/backend.cuh>
#include <shardstep/cuda/tensor_list.cuh>
#include <shardstep/memory/allocation.hpp>
#include <shardstep/training/step_control.hpp>

namespace shardstep {
namespace detail {

/// What a `cuda_step_state` keeps in device memory.
struct resident_state {
  step_control control;
  float loss_scale;
  std::uint64_t rounding_seed;
  double lr_factor = 1.0;
  exact_sum squares{};
  step_decision decision{};
};

/// Turns the summed squares into a decision, and leaves the sum at zero for the next step.
struct decide_body {
  struct shared {};

  resident_state* state;
  double grad_scale;

  template <class Group>
  SHARDSTEP_INLINE void operator()(const Group& group, shared& /*memory*/) const {
    group.each_thread([&](unsigned thread) {
      if (thread == 0) {
        const squared_norm squares(state->squares);
        state->squares = exact_sum{};
        state->decision = state->control.decide(squares.norm(), squares.finite(), grad_scale);
        state->loss_scale = static_cast<float>(state->control.scaler.scale());
      }
    });
  }
};

/// A step's parameters, read on the device.
struct resident_schedule {
  const resident_state* state;

  [[nodiscard]] SHARDSTEP_INLINE bool skipped() const { return state->decision.skipped; }
  [[nodiscard]] SHARDSTEP_INLINE step_context context() const {
    return {state->decision.step, state->decision.grad_scale, state->rounding_seed};
  }
  [[nodiscard]] SHARDSTEP_INLINE double lr_factor() const { return state->lr_factor; }
};

}  // namespace detail

struct cuda_step_options {
  /// Gradients are clipped to this norm; 0 turns clipping off.
  double max_grad_norm = 0.0;
  loss_scaling loss_scale = loss_scaling::fixed(1.0);
  /// Updates made before this state existed, as when resuming.
  std::int64_t steps_taken = 0;
  /// The `step_context::seed` of every step.
  std::uint64_t rounding_seed = 0;
  /// Borrowed device memory for the state; null takes cudaMalloc.
  std::pmr::memory_resource* memory = nullptr;
};

/// The step count, rate, loss scale, norm and skip flag of one optimizer, in device memory. Steps
/// that use it never wait for the host, and can be captured in a CUDA graph and replayed. It must
/// outlive the work that is queued on it.
class cuda_step_state {
 public:
  explicit cuda_step_state(const cuda& device, const cuda_step_options& options = {}) {
    detail::check_non_negative("the step state", "max_grad_norm", options.max_grad_norm);
    if (options.steps_taken < 0) {
      detail::fail("steps_taken is ", options.steps_taken, "; give at least 0");
    }
    const loss_scaler scaler(options.loss_scale);
    const detail::resident_state initial{
        .control = {options.max_grad_norm, scaler, options.steps_taken},
        .loss_scale = static_cast<float>(scaler.scale()),
        .rounding_seed = options.rounding_seed,
        .decision = {.step = options.steps_taken, .loss_scale = scaler.scale()}};
    gpu_ = detail::current_gpu();
    state_ = {1, options.memory != nullptr ? options.memory : default_memory(device)};
    detail::copy_now(device.stream, &initial, state_.data(), 1);
  }

  /// In device memory: what the backward pass must multiply the loss by.
  [[nodiscard]] const float* loss_scale() const { return &state_.data()->loss_scale; }

  /// In device memory, for a schedule to write: multiplies the rule's rate. It starts at 1.
  [[nodiscard]] double* lr_factor() { return &state_.data()->lr_factor; }

  /// Waits for the device's stream, and tells what the last step did. Throws `loss_scale_error` if
  /// that step overflowed at the minimum scale; such steps are skipped whether or not anyone asks.
  [[nodiscard]] step_report report(const cuda& device) const {
    const detail::gpu_scope here(detail::cuda_hooks, gpu_);
    detail::step_decision decision;
    detail::copy_now(device.stream, &state_.data()->decision, &decision, 1);
    if (decision.scale_exhausted) {
      detail::fail_at_minimum_scale("a gradient", decision);
    }
    return decision.report();
  }

  friend detail::resident_state* resident(cuda_step_state& state) { return state.state_.data(); }

 private:
  int gpu_ = 0;
  detail::allocation<detail::resident_state> state_;
};

/// Queues a whole step in three launches: the norm; the clip factor, overflow check, loss scale
/// and step count; and the update, which does nothing if a gradient is not finite. Each call counts
/// as a step and is clipped alone, so a state serves one list.
template <update_rule Rule, precision_policy Precision>
void step(const cuda& device, const Rule& rule, cuda_step_state& state,
          const cuda_tensor_list<Rule, Precision>& tensors, step_options options = {}) {
  static_assert(!detail::has_trust_ratio<Rule>,
                "shardstep: lamb waits for its norms, so step it with a step_context");
  detail::check_rule(rule, host_table_of(tensors).largest_factors);
  detail::check_moment_blocks<Precision>(rule);
  detail::check_non_negative("the step", "grad_scale", options.grad_scale);
  if (options.report_norms) {
    detail::fail("only a ZeRO step has report_norms; here, call grad_norm for each tensor");
  }
  const detail::gpu_scope here = on_gpu_of(tensors);
  detail::resident_state* on_device = resident(state);
  detail::check_reachable(on_device);
  detail::launch_norm<typename Precision::gradient>(device.stream, table_of(tensors).tensors(),
                                                    &on_device->squares);
  detail::launch(device.stream, 1, detail::decide_body{on_device, options.grad_scale});
  detail::launch_update<detail::precision_for_states<Precision, Rule::state_count>>(
      device.stream, rule, table_of(tensors).tensors(), detail::resident_schedule{on_device});
}

}  // namespace shardstep
