#pragma once

// The fused optimizer step, on one tensor or on a list.

#include <concepts>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/rules/sparse_adam.hpp>
#include <shardstep/steps/buffer_checks.hpp>
#include <shardstep/steps/device.hpp>
#include <shardstep/steps/state_arguments.hpp>
#include <shardstep/steps/step_context.hpp>
#include <shardstep/steps/tensor_list.hpp>
#include <shardstep/steps/tensor_view.hpp>
#include <shardstep/steps/trust_ratio.hpp>
#include <shardstep/storage/precision.hpp>

namespace shardstep {
namespace detail {

template <class Device, class Rule, class Weights, class Gradient, class... States>
concept step_arguments = compute_device<Device> && update_rule<Rule> && weights_argument<Weights> &&
                         readable_span<Gradient> &&
                         states_in<Rule, typename state_storage_of<States...>::type, States...>;

template <class T>
inline constexpr bool is_tensor_list = false;
template <class Rule, class Precision>
inline constexpr bool is_tensor_list<tensor_list<Rule, Precision>> = true;

/// It marks a call to the overloads in <shardstep/muon/step.hpp>.
template <class T>
inline constexpr bool is_muon_scratch = false;

template <class Rule, class Precision>
void check_list_step(const Rule& rule, const step_context& context,
                     const tensor_list<Rule, Precision>& tensors) {
  check_rule(rule, table_of(tensors).largest_factors);
  check_context(context);
  check_moment_blocks<Precision>(rule, context.first_index);
}

}  // namespace detail

/// Updates one tensor in one pass over memory: scales the gradient, applies the rule, and writes
/// the weights and states. Buffers have any length and alignment; the gradient is never written.
/// Throws `usage_error`, with nothing changed, on bad arguments.
template <class Device, class Rule, class Weights, class Gradient, class... States>
  requires detail::step_arguments<Device, Rule, Weights, Gradient, States...>
void step(const Device& device, const Rule& rule, const step_context& context, Weights weights,
          Gradient gradient, States... states) {
  using storage = typename detail::storage_of<Weights>::type;
  using policy = precision::policy<storage, detail::stored_t<typename Gradient::value_type>,
                                   typename detail::state_storage_of<States...>::type>;

  detail::check_rule(rule);
  detail::check_context(context);
  detail::check_moment_blocks<policy>(rule, context.first_index);
  const detail::checked_buffers<storage, Rule::state_count> checked(detail::stored_weights(weights),
                                                                    gradient, states...);
  const detail::tensor_view<policy, Rule::state_count> view{
      detail::weight_access<storage>::of(detail::stored_weights(weights)),
      detail::as_stored(gradient).data(),
      {{detail::as_stored(states).data()...}}};
  if constexpr (detail::has_trust_ratio<Rule>) {
    detail::tensor_table<policy, Rule::state_count> alone;
    alone.add({view, {}}, gradient.size());
    alone = detail::with_trust_ratios(device, rule, context, alone);
    detail::backend<Device>::update(device, detail::with_factors(rule, alone.entries[0].factors),
                                    context, view, gradient.size());
  } else {
    detail::backend<Device>::update(device, rule, context, view, gradient.size());
  }
}

/// Updates every tensor of a list, dividing their elements evenly among the device's threads.
template <compute_device Device, update_rule Rule, precision_policy Precision>
void step(const Device& device, const Rule& rule, const step_context& context,
          const tensor_list<Rule, Precision>& tensors) {
  detail::check_list_step(rule, context, tensors);
  if constexpr (detail::has_trust_ratio<Rule>) {
    detail::for_each_batch(table_of(tensors), [&](const auto& batch) {
      detail::backend<Device>::update(device, rule, context,
                                      detail::with_trust_ratios(device, rule, context, batch));
    });
  } else {
    detail::backend<Device>::update(device, rule, context, table_of(tensors));
  }
}

/// Updates one part of a list on the calling thread, for callers with their own thread pool.
template <compute_device Device, update_rule Rule, precision_policy Precision>
void step(const Device& device, const Rule& rule, const step_context& context,
          const tensor_list<Rule, Precision>& tensors, part share) {
  static_assert(!detail::has_trust_ratio<Rule>,
                "shardstep: lamb needs the norms of whole tensors, so step the whole list");
  detail::check_list_step(rule, context, tensors);
  detail::backend<Device>::update(device, rule, context, table_as_added(tensors), share);
}

/// Chosen only for wrong arguments, to report the first mistake in one line.
template <class Device, class Rule, class Weights, class Gradient, class... States>
  requires(!detail::step_arguments<Device, Rule, Weights, Gradient, States...> &&
           !detail::is_tensor_list<Weights> && !(detail::is_muon_scratch<States> || ...))
void step(const Device& /*device*/, const Rule& /*rule*/, const step_context& /*context*/,
          const Weights& /*weights*/, const Gradient& /*gradient*/, const States&... /*states*/) {
  if constexpr (!compute_device<Device>) {
    static_assert(compute_device<Device>, "shardstep: pass a device first, such as cpu<>{}");
  } else if constexpr (detail::is_matrix_rule<Rule>) {
    static_assert(!detail::is_matrix_rule<Rule>,
                  "shardstep: muon needs <shardstep/muon.hpp>, a muon_scratch and a shape");
  } else if constexpr (std::same_as<Rule, sparse_adam>) {
    static_assert(!std::same_as<Rule, sparse_adam>,
                  "shardstep: sparse_adam takes a sparse_gradient; for a dense one use adam");
  } else if constexpr (!update_rule<Rule>) {
    static_assert(update_rule<Rule>, "shardstep: pass a rule second, such as adamw{}");
  } else if constexpr (!detail::weights_argument<Weights>) {
    static_assert(detail::weights_argument<Weights>,
                  "shardstep: pass weights as a writable std::span of float, bf16 or fp16, or as "
                  "master_weights or split_weights");
  } else if constexpr (!detail::readable_span<Gradient>) {
    static_assert(detail::readable_span<Gradient>,
                  "shardstep: pass the gradient as a std::span of float, bf16 or fp16");
  } else {
    detail::explain_states<Rule, typename detail::state_storage_of<States...>::type, States...>();
  }
}

template <class Device, class Rule, class Other, class Precision, class... Part>
  requires(!std::same_as<Rule, Other>)
void step(const Device& /*device*/, const Rule& /*rule*/, const step_context& /*context*/,
          const tensor_list<Other, Precision>& /*tensors*/, Part... /*share*/) {
  static_assert(std::same_as<Rule, Other>, "shardstep: pass the rule that the list was built for");
}

}  // namespace shardstep
