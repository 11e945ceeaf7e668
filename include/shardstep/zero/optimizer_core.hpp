#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/steps/step_context.hpp>
#include <shardstep/training/step_control.hpp>
#include <shardstep/zero/budget_check.hpp>
#include <shardstep/zero/gradient_shard.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/pieces.hpp>
#include <shardstep/zero/rule_summary.hpp>
#include <shardstep/zero/state_store.hpp>
#include <shardstep/zero/team.hpp>
#include <shardstep/zero/weight_store.hpp>

namespace shardstep::detail {

/// All of `sharded_optimizer` that does not depend on the rule, the stage's type, or any storage
/// that the caller does not see.
template <element_type Working, element_type Gradient, compute_device Device>
class optimizer_core {
  using weights_type = weight_store<Working, Device>;
  using gradients_type = gradient_shard<precision::policy<float, Gradient>, Device>;

 public:
  using weights_view = typename weights_type::view;
  using gradients_view = typename gradients_type::view;

  optimizer_core(const optimizer_core&) = delete;
  optimizer_core& operator=(const optimizer_core&) = delete;
  optimizer_core& operator=(optimizer_core&&) = delete;
  virtual ~optimizer_core() = default;

  /// Collective. See `weight_store::initialize`. States and the step count stay as they are.
  template <weight_filler Fill>
  void initialize(Fill fill) {
    parameters_.initialize(std::move(fill));
  }

  /// Collective. The whole weights of a unit, until the handle goes out of scope.
  weights_view gather(unit_id unit) { return parameters_.gather(unit); }

  /// Room for a unit's gradients of the loss times `loss_scale()`.
  gradients_view gradients(unit_id unit, gradient_start start = gradient_start::zero) {
    return gradients_.open(unit, start);
  }

  /// Collective. Averages the gradients over ranks and adds them to this step's.
  void reduce(gradients_view&& gradients) { gradients_.reduce(std::move(gradients)); }

  /// Collective. Unscales, clips and applies the gradients, or skips them if any is not finite.
  /// Either way they are used up. Throws `loss_scale_error` on overflow at the minimum scale.
  step_report step(step_options options = {}) {
    check_non_negative("the step", "grad_scale", options.grad_scale);
    check_grad_scale(options.grad_scale / loss_scale());
    parameters_.require_updatable();
    gradients_.require_finishable();
    team_.agree({operation::step, 0,
                 checksum(as_bytes(std::span{&options.grad_scale, 1}), rule_checksum())});

    const auto [norm, culprit] = gradients_.finish();
    const step_decision decision = control_.decide(norm, !culprit, options.grad_scale);
    step_report report = decision.report();
    if (culprit) {
      report.non_finite_tensor = layout().tensor(*culprit).name;
      parameters_.skip_step();
    } else {
      parameters_.update_and_publish([&](std::size_t wave) {
        team_.use_files([&] {
          update({.step = decision.step, .grad_scale = decision.grad_scale, .seed = rounding_seed_},
                 wave);
        });
        if (uses_files_ && wave == 0) {
          team_.require_sound_files();
        }
      });
    }
    gradients_.clear();
    if (decision.scale_exhausted) {
      fail_at_minimum_scale(concat("the gradient of '", report.non_finite_tensor, "'"), decision);
    }
    return report;
  }

  /// Collective. Forgets the gradients since the last step, as after a failed backward pass.
  void discard_gradients() {
    gradients_.require_none_open();
    team_.agree({operation::discard});
    gradients_.clear();
  }

  /// Collective. Every rank gets a tensor's full-precision values from index `first` on.
  void read(tensor_id tensor, std::size_t first, std::span<float> values) {
    parameters_.read(tensor, first, values);
  }

  /// Collective. Sets weights, rounding to nearest; every rank passes the same values.
  void write(tensor_id tensor, std::size_t first, std::span<const float> values) {
    parameters_.write(tensor, first, values);
  }

  /// Collective. As `read`, for the rule's `state`-th state, from 0.
  void read_state(std::size_t state, tensor_id tensor, std::size_t first, std::span<float> values) {
    states_.read(state, tensor, first, values);
  }

  /// The rate of the steps to come. Every rank sets the same one.
  [[nodiscard]] virtual double lr() const = 0;
  virtual void set_lr(double lr) = 0;

  /// What the backward pass must multiply the loss by.
  [[nodiscard]] double loss_scale() const { return control_.scaler.scale(); }

  /// Updates made so far; skipped steps do not count.
  [[nodiscard]] std::int64_t step_count() const { return control_.steps; }

  /// What this rank holds, which is what `plan_memory` says.
  [[nodiscard]] memory_plan memory() const {
    return parameters_.memory() + gradients_.memory() + states_.memory() + update_memory();
  }

  /// How the update reaches its files, such as "io_uring, direct I/O"; empty if it has none.
  [[nodiscard]] virtual std::string file_io() const = 0;

  [[nodiscard]] const traffic_counters& traffic() const { return team_.traffic(); }
  [[nodiscard]] const shardstep::partition& partition() const { return team_.split(); }
  [[nodiscard]] const shardstep::layout& layout() const { return team_.model(); }

  /// The device as this rank uses it, with its share of the threads.
  [[nodiscard]] const Device& device() const { return device_; }

  template <class Action>
  friend auto with_core_of(optimizer_core& optimizer, Action action) {
    return action(optimizer);
  }

 protected:
  /// Collective. The ranks, once they are known to have the same settings and room for them.
  static team admit(shardstep::layout model, const std::string& rule, parameter_bytes bytes,
                    zero_stage stage, communicator_ref ranks, const zero_options& options) {
    check_non_negative("the optimizer", "max_grad_norm", options.max_grad_norm);
    if (model.trainable_parameters() == 0) {
      fail("there is nothing to train: all ", model.tensors().size(),
           " tensors of the layout are frozen or empty");
    }
    team members(
        {std::move(model), stage, ranks.rank(), ranks.size(), buckets_for(options, on_gpu)}, ranks,
        rule + describe_settings(bytes, options));
    require_fit(members, {bytes, stage, ranks.size(), on_gpu, checked_offload(options, stage)},
                side_queue<Device>::free_memory);
    return members;
  }

  /// Allocates. Not collective.
  optimizer_core(team members, parameter_bytes bytes, const zero_options& options,
                 const Device& device)
      : device_(device.shared_by(members.ranks().ranks_in_process())),
        control_{options.max_grad_norm, scaler_for(options)},
        rounding_seed_(options.rounding_seed),
        bytes_(bytes),
        uses_files_(options.offload.states == tier::disk),
        team_(std::move(members)),
        parameters_(team_, bytes, options, device_),
        gradients_(team_, options, device_),
        states_(team_, bytes, options, device_) {}

  optimizer_core(optimizer_core&&) noexcept = default;

  [[nodiscard]] bool accumulates() const { return gradients_.accumulates(); }

  [[nodiscard]] owned_memory owned(const offload_options& offload) {
    auto& weights = parameters_.arrays();
    std::vector<shard_array*> arrays{&weights.trained, &gradients_.sums(),
                                     weights.extra ? &*weights.extra : nullptr,
                                     weights.host_copy ? &*weights.host_copy : nullptr};
    for (shard_array& state : states_.arrays_) {
      arrays.push_back(&state);
    }
    return owned_memory::of(partition(), arrays, bytes_, offload);
  }

 private:
  friend class state_of_core<optimizer_core>;

  static constexpr bool on_gpu = side_queue<Device>::has_host_tier;
  static constexpr loss_scaling default_scaling =
      std::same_as<Gradient, fp16> ? loss_scaling{} : loss_scaling::fixed(1.0);

  /// Applies the rule to this rank's pieces in one of the placement's waves.
  virtual void update(const step_context& context, std::size_t wave) = 0;
  [[nodiscard]] virtual memory_plan update_memory() const = 0;
  [[nodiscard]] virtual std::uint64_t rule_checksum() const = 0;
  [[nodiscard]] virtual rule_summary summarize_rule() const = 0;

  static loss_scaler scaler_for(const zero_options& options) {
    return loss_scaler(options.loss_scale.value_or(default_scaling));
  }

  static std::string describe_settings(parameter_bytes bytes, const zero_options& options) {
    const loss_scaling scaling = scaler_for(options).settings();
    return concat(
        "max_grad_norm = ", options.max_grad_norm, "\nrounding_seed = ", options.rounding_seed,
        "\n", scaling.dynamic ? "dynamic" : "fixed", " loss scale ", scaling.initial, " (window ",
        scaling.window, ", hysteresis ", scaling.hysteresis,
        scaling.consecutive_hysteresis ? " in a row" : "", ", minimum ", scaling.minimum, ")\n",
        weights_type::describe_settings(bytes, options), gradients_type::describe_settings(options),
        state_store<Device>::describe_settings(bytes, options));
  }

  Device device_;
  step_control control_;
  std::uint64_t rounding_seed_;
  parameter_bytes bytes_;
  bool uses_files_;
  team team_;
  weights_type parameters_;
  gradients_type gradients_;
  state_store<Device> states_;
};

template <precision_policy Precision, compute_device Device>
using core_for = optimizer_core<typename Precision::working, typename Precision::gradient, Device>;

}  // namespace shardstep::detail
