#pragma once

// The ZeRO optimizer, with its rule, precision and stage chosen at run time.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <shardstep/rules/any_rule.hpp>
#include <shardstep/storage/precision_id.hpp>
#include <shardstep/zero/sharded_optimizer.hpp>

namespace shardstep {
namespace detail {

/// `Variant` is a `std::variant` of rules.
template <class Variant, class Device>
std::unique_ptr<engine> make_any_engine(layout&& model, std::span<const Variant> groups,
                                        precision_id precision, zero_stage stage,
                                        communicator_ref ranks, const zero_options& options,
                                        const Device& device) {
  if (groups.empty()) {
    fail("the list of rules is empty; give one for each group");
  }
  rule_set rules;
  for (const Variant& group : groups) {
    const auto add = [&]<class Precision>(Precision /*policy*/, const auto& rule) {
      add_rule<Precision>(rules, rule, model, device);
    };
    std::visit(add, policy_of(precision), group);
  }
  const auto setup = [&]<class Precision>(Precision /*policy*/) {
    return setup_of<Precision>(ranks, options, device, rules[0].bytes.state_count);
  };
  return engine::create(std::move(rules), std::move(model), stage,
                        std::visit(setup, policy_of(precision)));
}

#if defined(SHARDSTEP_DETAIL_COMPILED_ANY_RULE)
extern template std::unique_ptr<engine> make_any_engine(layout&&, std::span<const any_rule>,
                                                        precision_id, zero_stage, communicator_ref,
                                                        const zero_options&, const cpu<>&);
#endif

}  // namespace detail

/// A `unit_view` whose element type is chosen at run time. Its tensors are variants of spans.
template <class... Elements>
class [[nodiscard]] any_unit_view {
 public:
  using any_span = std::variant<std::span<Elements>...>;

  template <class T>
  explicit any_unit_view(unit_view<T> view) : view_(std::move(view)) {}

  /// These mean what they do in `unit_view`. A tensor that has `keep_fp32` is a span of floats.
  [[nodiscard]] unit_id unit() const {
    return std::visit([](const auto& view) { return view.unit(); }, view_);
  }
  [[nodiscard]] std::size_t size() const {
    return std::visit([](const auto& view) { return view.size(); }, view_);
  }
  [[nodiscard]] any_span operator[](tensor_id id) const& { return at(id); }
  [[nodiscard]] any_span operator[](std::size_t position) const& { return at(position); }
  [[nodiscard]] any_span operator[](std::string_view name) const& { return at(name); }
  template <class Key>
  void operator[](Key) const&& = delete;  // Keep the handle in a variable.
  template <detail::tensor_key Key>
    requires(!(std::is_const_v<Elements> || ...))
  void mark_unused(const Key& tensor) {
    std::visit([&](auto& view) { view.mark_unused(tensor); }, view_);
  }
  void release() {
    std::visit([](auto& view) { view.release(); }, view_);
  }

  friend const detail::lease& lease_of(const any_unit_view& any) {
    return *std::visit([](const auto& view) { return &lease_of(view); }, any.view_);
  }

 private:
  template <class Key>
  [[nodiscard]] any_span at(Key key) const {
    const auto span_in = [&](const auto& view) {
      if constexpr ((std::is_const_v<Elements> && ...)) {
        if (view.spec_of(key).keep_fp32) {
          return any_span{view.fp32(key)};
        }
      }
      return any_span{view[key]};
    };
    return std::visit(span_in, view_);
  }

  std::variant<unit_view<Elements>...> view_;
};

/// A `sharded_optimizer` whose rule, precision and stage come from flags or a config. That class
/// has the full contract of each member. This one needs the kernels of every precision, for
/// every rule of the variant that it is built from.
template <compute_device Device = cpu<>>
class any_optimizer {
 public:
  using weights_view = any_unit_view<const float, const bf16, const fp16>;
  using gradients_view = any_unit_view<float, bf16, fp16>;

  /// Collective. Allocates all that the optimizer will use, or throws on every rank.
  any_optimizer(shardstep::layout model, const any_rule& rule, precision_id precision,
                zero_stage stage, communicator_ref ranks, const zero_options& options = {},
                const Device& device = {})
      : any_optimizer(std::move(model), std::vector{rule}, precision, stage, ranks, options,
                      device) {}

  /// The same with a rule for each group. The variant may be `builtin_rule`, or have any rules.
  template <optimizer_rule... Rules>
  any_optimizer(shardstep::layout model, const std::vector<std::variant<Rules...>>& groups,
                precision_id precision, zero_stage stage, communicator_ref ranks,
                const zero_options& options = {}, const Device& device = {})
      : engine_(detail::make_any_engine(std::move(model), std::span{groups}, precision, stage,
                                        ranks, options, device)),
        device_(device.shared_by(ranks.ranks_in_process())) {}

  /// Collective. Sets every weight, through `fill(tensor, first, values)`.
  template <detail::weight_filler Fill>
  void initialize(Fill fill) {
    engine_->initialize(fill);
  }

  /// Collective from stage 2. The whole weights of a unit, in the precision's working type.
  weights_view gather(unit_id unit) {
    return detail::with_element(engine_->formats().working, [&]<class T>(T /*element*/) {
      return weights_view(unit_view<const T>(engine_->gather(unit)));
    });
  }

  /// Memory for one micro-batch's gradients of a unit, in the precision's gradient type.
  gradients_view gradients(unit_id unit, gradient_start start = gradient_start::zero) {
    return detail::with_element(engine_->formats().gradient, [&]<class T>(T /*element*/) {
      return gradients_view(unit_view<T>(engine_->open_gradients(unit, start)));
    });
  }

  /// Collective, unless at stage 0 or 1 it only accumulates. Averages the gradients over the ranks,
  /// adds them to this step's, and releases them.
  void reduce(gradients_view&& gradients) {
    engine_->reduce(lease_of(gradients));
    gradients_view(std::move(gradients)).release();
  }

  /// These three are for `options.buffers`. The first and the last are collective.
  void reduce(unit_id unit) { engine_->reduce(unit); }
  void mark_unused(tensor_id tensor) { engine_->mark_unused(tensor); }
  void adopt_weights() { engine_->adopt_weights(); }

  /// Collective. Unscales, clips and applies the gradients, or skips them if any is not finite.
  step_report step(step_options options = {}) { return engine_->step(options); }

  /// Collective. Forgets the gradients since the last step.
  void discard_gradients() { engine_->discard_gradients(); }

  /// Collective. These put the moving average in the weights' place, and take it out again.
  void swap_in_ema() { engine_->swap_ema(true); }
  void swap_out_ema() { engine_->swap_ema(false); }

  /// Collective. These get and set a tensor's weights, and one of its states, from `first` on.
  void read(tensor_id tensor, std::size_t first, std::span<float> values) {
    engine_->read(tensor, first, values);
  }
  void write(tensor_id tensor, std::size_t first, std::span<const float> values) {
    engine_->write(tensor, first, values);
  }
  void read_state(std::size_t state, tensor_id tensor, std::size_t first, std::span<float> values) {
    engine_->read_state(state, tensor, first, values);
  }
  void write_state(std::size_t state, tensor_id tensor, std::size_t first,
                   std::span<const float> values) {
    engine_->write_state(state, tensor, first, values);
  }

  /// Collective. These set the updates made so far, to all tensors and to one.
  void set_step_count(std::int64_t steps) { engine_->set_step_count(steps); }
  void set_steps_of(tensor_id tensor, std::int64_t steps) {
    engine_->set_step_count(tensor, steps);
  }

  /// Sets the hyperparameters of the steps to come. Throws unless `rule` is of this optimizer's
  /// kind, or if there are several groups.
  void set_rule(const any_rule& rule) {
    if (engine_->rules().size() > 1) {
      detail::fail("this optimizer has ", engine_->rules().size(), " groups; use set_group_rule");
    }
    set_group_rule(0, rule);
  }

  /// The same for one group, from a rule or a variant of rules.
  template <optimizer_rule Rule>
  void set_group_rule(std::size_t group, const Rule& rule) {
    detail::rule_ops& held = engine_->rules()[group];
    if (held.name != Rule::name) {
      detail::fail(engine_->rules().size() > 1 ? "that group's" : "this optimizer's", " rule is ",
                   held.name, "; build another to change it");
    }
    if (held.type_size != sizeof(Rule)) {
      detail::fail("the rule in use is another type named ", held.name, "; pass one of that type");
    }
    static_cast<detail::typed_rule<Rule, Device>&>(held).set(rule);
  }
  template <optimizer_rule... Rules>
  void set_group_rule(std::size_t group, const std::variant<Rules...>& rule) {
    std::visit([&](const auto& chosen) { set_group_rule(group, chosen); }, rule);
  }

  /// The learning rate of the steps to come. Every rank sets the same one. These two get and set
  /// the first group's, and any others keep the ratios to it that they were built with.
  [[nodiscard]] double lr() const { return group_lr(0); }
  void set_lr(double lr) { engine_->rules().set_lr(lr); }
  [[nodiscard]] double group_lr(std::size_t group) const { return engine_->rules()[group].lr(); }
  void set_group_lr(std::size_t group, double lr) { engine_->rules()[group].set_lr(lr); }

  /// What the backward pass must multiply the loss by.
  [[nodiscard]] double loss_scale() const { return engine_->control().scaler.scale(); }

  /// The updates made so far, in all and to one tensor. Skipped steps do not count.
  [[nodiscard]] std::int64_t step_count() const { return engine_->control().steps; }
  [[nodiscard]] std::int64_t steps_of(tensor_id tensor) const {
    return engine_->step_count(tensor);
  }

  /// What this rank holds, how it reaches its files and the other ranks, and what it has sent.
  [[nodiscard]] memory_plan memory() const { return engine_->memory(); }
  [[nodiscard]] std::string file_io() const { return engine_->file_io(); }
  [[nodiscard]] std::string exchange() const { return engine_->exchange_in_use(); }
  [[nodiscard]] const traffic_counters& traffic() const { return engine_->traffic(); }

  /// The model, and which rank owns which of its elements.
  [[nodiscard]] const shardstep::layout& layout() const { return partition().layout(); }
  [[nodiscard]] const shardstep::partition& partition() const { return engine_->split(); }

  /// The device as this rank uses it, with its share of the threads.
  [[nodiscard]] const Device& device() const { return device_; }

  friend detail::engine& engine_of(any_optimizer& optimizer) { return *optimizer.engine_; }

 private:
  std::unique_ptr<detail::engine> engine_;
  Device device_;
};

}  // namespace shardstep
