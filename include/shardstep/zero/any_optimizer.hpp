#pragma once

// The ZeRO optimizer, with its rule, precision and stage chosen at run time.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include <shardstep/rules/any_rule.hpp>
#include <shardstep/storage/precision_id.hpp>
#include <shardstep/zero/sharded_optimizer.hpp>

namespace shardstep {
namespace detail {

template <class Device>
std::unique_ptr<engine> make_any_engine(layout&& model, const any_rule& rule,
                                        precision_id precision, zero_stage stage,
                                        communicator_ref ranks, const zero_options& options,
                                        const Device& device) {
  const auto make = [&]<class Precision>(Precision /*policy*/, const auto& chosen) {
    return make_engine<Precision>(std::move(model), chosen, stage, ranks, options, device);
  };
  return std::visit(make, policy_of(precision), rule);
}

#if defined(SHARDSTEP_DETAIL_COMPILED_ANY_RULE)
extern template std::unique_ptr<engine> make_any_engine(layout&&, const any_rule&, precision_id,
                                                        zero_stage, communicator_ref,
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

  /// These mean what they do in `unit_view`.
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
  void release() {
    std::visit([](auto& view) { view.release(); }, view_);
  }

  friend const detail::lease& lease_of(const any_unit_view& any) {
    return *std::visit([](const auto& view) { return &lease_of(view); }, any.view_);
  }

 private:
  template <class Key>
  [[nodiscard]] any_span at(Key key) const {
    return std::visit([&](const auto& view) { return any_span{view[key]}; }, view_);
  }

  std::variant<unit_view<Elements>...> view_;
};

/// A `sharded_optimizer` whose rule, precision and stage come from flags or a config. That class
/// has the full contract of each member. This one needs the kernels of every built-in rule and
/// precision.
template <compute_device Device = cpu<>>
class any_optimizer {
 public:
  using weights_view = any_unit_view<const float, const bf16, const fp16>;
  using gradients_view = any_unit_view<float, bf16, fp16>;

  /// Collective. Allocates all that the optimizer will use, or throws on every rank.
  any_optimizer(shardstep::layout model, const any_rule& rule, precision_id precision,
                zero_stage stage, communicator_ref ranks, const zero_options& options = {},
                const Device& device = {})
      : engine_(detail::make_any_engine(std::move(model), rule, precision, stage, ranks, options,
                                        device)),
        device_(device.shared_by(ranks.ranks_in_process())),
        rule_index_(rule.index()) {}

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

  /// Collective. Unscales, clips and applies the gradients, or skips them if any is not finite.
  step_report step(step_options options = {}) { return engine_->step(options); }

  /// Collective. Forgets the gradients since the last step.
  void discard_gradients() { engine_->discard_gradients(); }

  /// Collective. These get and set a tensor's weights, and get one of its states, from `first` on.
  void read(tensor_id tensor, std::size_t first, std::span<float> values) {
    engine_->read(tensor, first, values);
  }
  void write(tensor_id tensor, std::size_t first, std::span<const float> values) {
    engine_->write(tensor, first, values);
  }
  void read_state(std::size_t state, tensor_id tensor, std::size_t first, std::span<float> values) {
    engine_->read_state(state, tensor, first, values);
  }

  /// Sets the hyperparameters of the steps to come. Throws unless `rule` is of this optimizer's
  /// kind.
  void set_rule(const any_rule& rule) {
    if (rule.index() != rule_index_) {
      detail::fail("this optimizer's rule is ", engine_->rule().summary().name,
                   "; build another to change it");
    }
    std::visit(
        [&]<class Rule>(const Rule& next) {
          static_cast<detail::typed_rule<Rule, Device>&>(engine_->rule()).set(next);
        },
        rule);
  }

  /// The learning rate of the steps to come. Every rank sets the same one.
  [[nodiscard]] double lr() const { return engine_->rule().lr(); }
  void set_lr(double lr) { engine_->rule().set_lr(lr); }

  /// What the backward pass must multiply the loss by.
  [[nodiscard]] double loss_scale() const { return engine_->control().scaler.scale(); }

  /// The updates made so far. Skipped steps do not count.
  [[nodiscard]] std::int64_t step_count() const { return engine_->control().steps; }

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
  std::size_t rule_index_;
};

}  // namespace shardstep
