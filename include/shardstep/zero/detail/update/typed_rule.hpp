#pragma once

// The one place in ZeRO where arrays get their types back, and so all that is compiled again for
// each pair of a rule and a precision.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include <shardstep/core/checksum.hpp>
#include <shardstep/cpu/backend.hpp>
#include <shardstep/rules/detail/own_fields.hpp>
#include <shardstep/steps/tensor_list.hpp>
#include <shardstep/zero/detail/update/rule_ops.hpp>
#include <shardstep/zero/layout.hpp>

namespace shardstep::detail {

template <class Precision, std::size_t StateCount>
tensor_table<Precision, StateCount> table_of_pieces(const piece_list& pieces) {
  using extra = typename weight_access<typename Precision::weights>::extra_type;
  using state = typename Precision::state;

  tensor_table<Precision, StateCount> table;
  for (const piece_memory& piece : pieces) {
    tensor_view<Precision, StateCount> view{};
    auto* working =
        reinterpret_cast<typename Precision::working*>(piece.starts[step_array::working]);
    if constexpr (std::is_void_v<extra>) {
      view.weights = {working};
    } else {
      view.weights = {working, reinterpret_cast<extra*>(piece.starts[step_array::master])};
    }
    view.gradient =
        reinterpret_cast<const typename Precision::gradient*>(piece.starts[step_array::gradient]);
    for (std::size_t k = 0; k != state_arrays<state, StateCount>; ++k) {
      view.states.arrays[k] = reinterpret_cast<state*>(piece.starts[step_array::first_state + k]);
    }
    table.add({view, piece.factors, piece.origin}, piece.position.size());
  }
  return table;
}

template <class Device>
concept cpu_device = requires(Device device) { device.active_isa(); };

template <class Rule, class Precision, class Device>
class typed_step final : public bound_step {
 public:
  typed_step(const Rule& rule, const Device& device, const piece_list& pieces,
             const step_site& site)
      : rule_(rule),
        device_(device.shared_by(site.ranks_in_process)),
        table_(backend<Device>::place(device, table_of_pieces<Precision, Rule::state_count>(pieces),
                                      site.memory)) {
    if constexpr (cpu_device<Device>) {
      // An ISA that cannot run is refused now, and not after the first backward pass.
      static_cast<void>(device.active_isa());
    }
  }

  void run(const step_context& context) const override {
    backend<Device>::update(device_, rule_, context, table_);
  }

 private:
  const Rule& rule_;
  Device device_;
  typename backend<Device>::template placed_table<Precision, Rule::state_count> table_;
};

/// It returns a plain pointer because a `unique_ptr` would be compiled for each of dozens of types.
template <class Rule, class Precision, class Device>
bound_step* new_step(const Rule& rule, const Device& device, const piece_list& pieces,
                     const step_site& site) {
  using accumulated = typename Precision::template with_gradient<float>;
  if constexpr (!std::is_same_v<Precision, accumulated>) {
    if (site.accumulated) {
      return new_step<Rule, accumulated>(rule, device, pieces, site);
    }
  }
  if constexpr (!cpu_device<Device>) {
    if (site.host_threads) {
      return new_step<Rule, Precision>(rule, cpu<>{*site.host_threads}, pieces, site);
    }
  }
  return new typed_step<Rule, Precision, Device>(rule, device, pieces, site);
}

/// It reaches the precision through two function pointers, so that it is compiled once for a rule.
template <update_rule Rule, compute_device Device>
class typed_rule final : public rule_ops {
 public:
  template <precision_policy Precision>
  typed_rule(const Rule& rule, Precision /*policy*/, const layout& model, const Device& device)
      : rule_(rule),
        device_(device),
        check_storage_([](const Rule& next) { check_moment_blocks<Precision>(next); }),
        new_step_(new_step<Rule, precision_for_states<Precision, Rule::state_count>, Device>) {
    require_suitable_storage<Rule,
                             storage_for_states<typename Precision::state, Rule::state_count>>();
    for (const tensor_id tensor : model.tensors()) {
      const tensor_spec& spec = model.tensor(tensor);
      largest_factors_ = larger_of(largest_factors_, {spec.lr_factor, spec.decay_factor});
    }
    set(rule);
  }

  [[nodiscard]] const Rule& get() const { return rule_; }
  void set(const Rule& rule) {
    check_rule(rule, largest_factors_);
    check_storage_(rule);
    rule_ = rule;
  }

  [[nodiscard]] double lr() const override { return rule_.lr; }
  void set_lr(double lr) override {
    Rule changed = rule_;
    changed.lr = lr;
    set(changed);
  }

  [[nodiscard]] rule_summary summary() const override {
    rule_summary summary{std::string{Rule::name}, Rule::state_count};
    for_each_hyperparameter(rule_, [&](std::string_view name, double value) {
      summary.hyperparameters.push_back({std::string{name}, value});
    });
    summary.own_fields = own_fields(rule_);
    return summary;
  }

  /// It covers the standard hyperparameters, and all other fields too if the rule has no pointers
  /// and `Rule{}` is a constant expression.
  [[nodiscard]] std::uint64_t checksum() const override {
    const auto fields = value_bytes(rule_);
    std::uint64_t sum = detail::checksum(as_bytes(std::span{fields}));
    for_each_hyperparameter(rule_, [&](std::string_view /*name*/, double value) {
      sum = detail::checksum(std::bit_cast<std::uint64_t>(value), sum);
    });
    return sum;
  }

  [[nodiscard]] std::unique_ptr<bound_step> bind(const piece_list& pieces,
                                                 const step_site& site) const override {
    return std::unique_ptr<bound_step>(new_step_(rule_, device_, pieces, site));
  }

 private:
  Rule rule_;
  Device device_;
  tensor_factors largest_factors_{0.0, 0.0};
  void (*check_storage_)(const Rule&);
  bound_step* (*new_step_)(const Rule&, const Device&, const piece_list&, const step_site&);
};

}  // namespace shardstep::detail
