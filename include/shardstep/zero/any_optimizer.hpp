#pragma once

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

/// A `unit_view` whose element type is chosen at run time. Its tensors are variants of spans.
template <class... Elements>
class [[nodiscard]] any_unit_view {
 public:
  using any_span = std::variant<std::span<Elements>...>;

  template <class T>
  explicit any_unit_view(unit_view<T> view) : view_(std::move(view)) {}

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

  friend auto& variant_of(any_unit_view& view) { return view.view_; }

 private:
  template <class Key>
  [[nodiscard]] any_span at(Key key) const {
    return std::visit([&](const auto& view) { return any_span{view[key]}; }, view_);
  }

  std::variant<unit_view<Elements>...> view_;
};

/// A `sharded_optimizer` whose rule, precision and stage come from flags or a config. Its members
/// mean what they do there. It needs the kernels of every built-in rule and precision.
template <compute_device Device = cpu<>>
class any_optimizer {
 public:
  using weights_view = any_unit_view<const float, const bf16, const fp16>;
  using gradients_view = any_unit_view<float, bf16, fp16>;

  any_optimizer(shardstep::layout model, const any_rule& rule, precision_id precision,
                zero_stage stage, communicator_ref ranks, const zero_options& options = {},
                const Device& device = {}) {
    const auto build = [&]<class Precision, class Rule>(Precision /*policy*/, const Rule& chosen) {
      using built = sharded_optimizer<Rule, Precision, zero_stage, Device>;
      core_ = core<Precision>(new built(std::move(model), chosen, stage, ranks, options, device));
      set_rule_ = [](any_optimizer& self, const any_rule& next) {
        if (!std::holds_alternative<Rule>(next)) {
          detail::fail("this optimizer's rule is ", Rule::name, "; build another to change it");
        }
        static_cast<built&>(*std::get<core<Precision>>(self.core_)).set_rule(std::get<Rule>(next));
      };
    };
    std::visit(build, detail::policy_of(precision), rule);
  }

  template <detail::weight_filler Fill>
  void initialize(Fill fill) {
    visit([&](auto& self) { self.initialize(std::move(fill)); });
  }
  weights_view gather(unit_id unit) {
    return visit([&](auto& self) { return weights_view(self.gather(unit)); });
  }
  gradients_view gradients(unit_id unit, gradient_start start = gradient_start::zero) {
    return visit([&](auto& self) { return gradients_view(self.gradients(unit, start)); });
  }
  void reduce(gradients_view&& gradients) {
    visit([&]<class Core>(Core& self) {
      auto* typed = std::get_if<typename Core::gradients_view>(&variant_of(gradients));
      if (typed == nullptr) {
        detail::fail(
            "these gradients belong to an optimizer of another precision; reduce them there");
      }
      self.reduce(std::move(*typed));
    });
  }
  step_report step(step_options options = {}) {
    return visit([&](auto& self) { return self.step(options); });
  }
  void discard_gradients() {
    visit([](auto& self) { self.discard_gradients(); });
  }

  void read(tensor_id tensor, std::size_t first, std::span<float> values) {
    visit([&](auto& self) { self.read(tensor, first, values); });
  }
  void write(tensor_id tensor, std::size_t first, std::span<const float> values) {
    visit([&](auto& self) { self.write(tensor, first, values); });
  }
  void read_state(std::size_t state, tensor_id tensor, std::size_t first, std::span<float> values) {
    visit([&](auto& self) { self.read_state(state, tensor, first, values); });
  }

  void set_rule(const any_rule& rule) { set_rule_(*this, rule); }
  void set_lr(double lr) {
    visit([&](auto& self) { self.set_lr(lr); });
  }
  [[nodiscard]] double lr() const {
    return visit([](auto& self) { return self.lr(); });
  }
  [[nodiscard]] double loss_scale() const {
    return visit([](auto& self) { return self.loss_scale(); });
  }
  [[nodiscard]] std::int64_t step_count() const {
    return visit([](auto& self) { return self.step_count(); });
  }
  [[nodiscard]] memory_plan memory() const {
    return visit([](auto& self) { return self.memory(); });
  }
  [[nodiscard]] std::string file_io() const {
    return visit([](auto& self) { return self.file_io(); });
  }
  [[nodiscard]] const traffic_counters& traffic() const {
    return *visit([](auto& self) { return &self.traffic(); });
  }
  [[nodiscard]] const shardstep::partition& partition() const {
    return *visit([](auto& self) { return &self.partition(); });
  }
  [[nodiscard]] const shardstep::layout& layout() const { return partition().layout(); }
  [[nodiscard]] const Device& device() const {
    return *visit([](auto& self) { return &self.device(); });
  }

  template <class Action>
  friend auto with_core_of(any_optimizer& optimizer, Action action) {
    return optimizer.visit(action);
  }

 private:
  template <class Precision>
  using core = std::unique_ptr<detail::core_for<Precision, Device>>;

  template <class Action>
  auto visit(Action action) const {  // NOLINT(modernize-use-nodiscard): some actions give nothing
    return std::visit([&](const auto& self) { return action(*self); }, core_);
  }

  // The other precisions have the same core as mixed bf16.
  std::variant<core<precision::fp32>, core<precision::mixed_bf16>, core<precision::mixed_fp16>>
      core_;
  void (*set_rule_)(any_optimizer&, const any_rule&) = nullptr;
};

}  // namespace shardstep
