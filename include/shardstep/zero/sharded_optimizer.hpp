#pragma once

// The ZeRO optimizer, with its rule, precision, stage and device chosen at compile time.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <utility>

#include <shardstep/memory/buffer.hpp>
#include <shardstep/rules/rule_groups.hpp>
#include <shardstep/steps/convert.hpp>
#include <shardstep/zero/containers.hpp>
#include <shardstep/zero/detail/engine/engine.hpp>
#include <shardstep/zero/detail/update/typed_rule.hpp>
#include <shardstep/zero/fit.hpp>

namespace shardstep {
namespace detail {

template <class Precision, class... Rules, class Device>
std::unique_ptr<engine> make_engine(layout&& model, const std::tuple<Rules...>& groups,
                                    zero_stage stage, communicator_ref ranks,
                                    const zero_options& options, const Device& device) {
  rule_set rules;
  std::apply([&](const Rules&... each) { (add_rule<Precision>(rules, each, model, device), ...); },
             groups);
  const std::size_t states = rules[0].bytes.state_count;
  return engine::create(std::move(rules), std::move(model), stage,
                        setup_of<Precision>(ranks, options, device, states));
}

/// The typed rule of each group.
template <class Device, class... Rules>
std::tuple<typed_rule<Rules, Device>&...> typed_rules(const engine& built,
                                                      const std::tuple<Rules...>* /*types*/) {
  std::size_t group = 0;
  return {static_cast<typed_rule<Rules, Device>&>(built.rules()[group++])...};
}

}  // namespace detail

/// One rank of a ZeRO optimizer: its share of the weights, gradients and states, with clipping and
/// loss scaling. The loop is the same at every stage:
///
///   for each unit, forwards:   gather
///   for each unit, backwards:  gather, gradients, reduce
///   step
///
/// Every rank must call the members marked "Collective" in the same order, with the same arguments.
/// Ranks that do not get a `communication_error`, before any update. A call that is refused with
/// `usage_error` changes nothing.
///
/// `Rule` is one rule, or `rule_groups`. The norm, clipping, loss scale and skipped steps are
/// always those of all tensors together.
///
/// It borrows the communicator, and belongs to one thread at a time. Handles stay valid if it
/// moves.
template <rule_policy Rule, precision_policy Precision, detail::stage_policy Stage,
          compute_device Device = cpu<>>
class sharded_optimizer final {
 public:
  using weights_view = unit_view<const typename Precision::working>;
  using gradients_view = unit_view<typename Precision::gradient>;

  /// Collective. Allocates all that the optimizer will use, or throws `resource_error` on every
  /// rank, before any has allocated, if that does not fit. The weights have no values yet,
  /// unless they are the caller's own.
  sharded_optimizer(shardstep::layout model, const Rule& rule, communicator_ref ranks,
                    const zero_options& options = {}, const Device& device = {})
    requires std::default_initializable<Stage>
      : sharded_optimizer(std::move(model), rule, Stage{}, ranks, options, device) {}

  /// The same, with the stage as a value.
  sharded_optimizer(shardstep::layout model, const Rule& rule, Stage stage, communicator_ref ranks,
                    const zero_options& options = {}, const Device& device = {})
      : engine_(detail::make_engine<Precision>(std::move(model), detail::as_groups(rule), stage,
                                               ranks, options, device)),
        device_(device.shared_by(ranks.ranks_in_process())) {}

  /// Collective. Sets every weight: `fill(tensor, first, values)` must set the elements of `tensor`
  /// from index `first` on. Each element is asked for on one rank only, a bounded range at a time,
  /// so no rank ever holds the whole model. If `fill` throws on any rank, this throws on all, and
  /// the weights have no values until it is called again. So it is too if a finite value is too
  /// large for the working type, which is a `usage_error`. States and the step count stay as they
  /// are.
  template <detail::weight_filler Fill>
  void initialize(Fill fill) {
    engine_->initialize(fill);
  }

  /// Collective from stage 2. The whole weights of a unit, until the handle is released or
  /// destroyed. Throws, and never waits, if `max_gathered_units` are held already.
  weights_view gather(unit_id unit) { return weights_view(engine_->gather(unit)); }

  /// Memory for one micro-batch's gradients of a unit, which are of the loss times `loss_scale()`.
  /// Keep the handle across all uses of a tied tensor. Throws if `max_open_gradients` are open.
  gradients_view gradients(unit_id unit, gradient_start start = gradient_start::zero) {
    return gradients_view(engine_->open_gradients(unit, start));
  }

  /// Collective, unless at stage 0 or 1 it only accumulates. Averages the gradients over the ranks
  /// and adds them to this step's. It releases the handle, unless the call is refused.
  void reduce(gradients_view&& gradients) {
    engine_->reduce(lease_of(gradients));
    gradients_view(std::move(gradients)).release();
  }

  /// Collective, with `options.buffers`. Starts to average a unit's gradients over the ranks, which
  /// `step` would otherwise do. They are final, and the caller leaves them alone until the step.
  void reduce(unit_id unit) { engine_->reduce(unit); }

  /// With `options.buffers`, says that this rank has no gradient for a tensor in this step.
  void mark_unused(tensor_id tensor) { engine_->mark_unused(tensor); }

  /// Collective, with `options.buffers`. Takes the weights that the caller has put in them, as
  /// construction and the first step do. Each element comes from the rank that owns it.
  void adopt_weights() { engine_->adopt_weights(); }

  /// Collective. Unscales, clips and applies the gradients, or skips them if any is not finite.
  /// Either way they are used up. No handle may be held. Throws `loss_scale_error` on overflow at
  /// the minimum scale, or at a fixed scale once an infinite fp16 weight keeps steps being skipped.
  step_report step(step_options options = {}) { return engine_->step(options); }

  /// Collective. Forgets the gradients since the last step, as after a failed backward pass.
  void discard_gradients() { engine_->discard_gradients(); }

  /// Collective. With `ema_decay`, these put the moving average in the weights' place, and take it
  /// out again, which restores every bit. In between, `gather`, `read` and `export_weights` give
  /// the average, and what would change or save the weights is refused. No handle may be held.
  void swap_in_ema() { engine_->swap_ema(true); }
  void swap_out_ema() { engine_->swap_ema(false); }

  /// Collective. Gives every rank a tensor's full-precision values from index `first` on.
  void read(tensor_id tensor, std::size_t first, std::span<float> values) {
    engine_->read(tensor, first, values);
  }

  /// Collective. Sets weights from index `first` on, rounding to nearest. Every rank passes the
  /// same values. It may stand in for `initialize`: what is never written is then zero. A finite
  /// value that is too large for the working type is refused.
  void write(tensor_id tensor, std::size_t first, std::span<const float> values) {
    engine_->write(tensor, first, values);
  }

  /// Collective. As `read`, for one of the states of the tensor's rule, which count from 0.
  void read_state(std::size_t state, tensor_id tensor, std::size_t first, std::span<float> values) {
    engine_->read_state(state, tensor, first, values);
  }

  /// Collective. As `write`, for one of those states. Where the two are stored in moment blocks,
  /// write the variance first.
  void write_state(std::size_t state, tensor_id tensor, std::size_t first,
                   std::span<const float> values) {
    engine_->write_state(state, tensor, first, values);
  }

  /// Collective. The first sets `step_count()` and every tensor's `steps_of`, as for states that
  /// come from another optimizer. The second then gives one tensor fewer.
  void set_step_count(std::int64_t steps) { engine_->set_step_count(steps); }
  void set_steps_of(tensor_id tensor, std::int64_t steps) {
    engine_->set_step_count(tensor, steps);
  }

  /// The hyperparameters of the steps to come. Every rank sets the same ones before it steps.
  /// Groups are returned by value.
  [[nodiscard]] decltype(auto) rule() const {
    if constexpr (detail::is_rule_groups<Rule>) {
      return std::apply([](const auto&... typed) { return Rule{typed.get()...}; }, typed_rules());
    } else {
      return std::get<0>(typed_rules()).get();
    }
  }
  void set_rule(const Rule& rule) {
    std::apply(
        [&](auto&... typed) {
          std::apply([&](const auto&... each) { (typed.check(each), ...), (typed.set(each), ...); },
                     detail::as_groups(rule));
        },
        typed_rules());
  }

  /// The same for a group's learning rate alone.
  [[nodiscard]] double group_lr(std::size_t group) const { return engine_->rules()[group].lr(); }
  void set_group_lr(std::size_t group, double lr) { engine_->rules()[group].set_lr(lr); }

  /// The same for the first group. Any others keep the ratios to its rate that they were built
  /// with, so one schedule drives all.
  [[nodiscard]] double lr() const { return group_lr(0); }
  void set_lr(double lr) { engine_->rules().set_lr(lr); }

  /// What the backward pass must multiply the loss by.
  [[nodiscard]] double loss_scale() const { return engine_->control().scaler.scale(); }

  /// The updates made so far. Skipped steps do not count.
  [[nodiscard]] std::int64_t step_count() const { return engine_->control().steps; }

  /// Those that one tensor has had, which with `skip_unused` may be fewer.
  [[nodiscard]] std::int64_t steps_of(tensor_id tensor) const {
    return engine_->step_count(tensor);
  }

  /// What this rank holds, which is what `plan_memory` says.
  [[nodiscard]] memory_plan memory() const { return engine_->memory(); }

  /// How the update reaches its files, such as "io_uring, direct I/O"; empty if it has none.
  [[nodiscard]] std::string file_io() const { return engine_->file_io(); }

  /// How weights and gradients pass between the ranks: "in place", or "copying, because" and the
  /// reason, and then any groups or native sums. It is empty for a lone rank.
  [[nodiscard]] std::string exchange() const { return engine_->exchange_in_use(); }

  /// What this rank has sent, and how long it has waited.
  [[nodiscard]] const traffic_counters& traffic() const { return engine_->traffic(); }

  /// The model, and which rank owns which of its elements.
  [[nodiscard]] const shardstep::layout& layout() const { return partition().layout(); }
  [[nodiscard]] const shardstep::partition& partition() const { return engine_->split(); }

  /// The device as this rank uses it, with its share of the threads.
  [[nodiscard]] const Device& device() const { return device_; }

  friend detail::engine& engine_of(sharded_optimizer& optimizer) { return *optimizer.engine_; }

 private:
  [[nodiscard]] auto typed_rules() const {
    using groups = decltype(detail::as_groups(std::declval<const Rule&>()));
    return detail::typed_rules<Device>(*engine_, static_cast<const groups*>(nullptr));
  }

  std::unique_ptr<detail::engine> engine_;
  Device device_;
};

/// A `sharded_optimizer` or an `any_optimizer`. A `frozen_model` counts too, for its weights.
template <class Optimizer>
concept zero_optimizer = requires(Optimizer& optimizer) {
  { engine_of(optimizer) } -> std::same_as<detail::engine&>;
};

}  // namespace shardstep
