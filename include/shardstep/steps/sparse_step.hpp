#pragma once

// The fused step on some rows of a matrix, such as the rows of an embedding that a batch used.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <shardstep/core/element.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/core/float_environment.hpp>
#include <shardstep/rules/adagrad.hpp>
#include <shardstep/rules/sgd.hpp>
#include <shardstep/rules/sparse_adam.hpp>
#include <shardstep/steps/buffer_checks.hpp>
#include <shardstep/steps/row_listing.hpp>
#include <shardstep/steps/step.hpp>

namespace shardstep {

/// The gradient of a row-major matrix whose rows have `width` elements: `values` has one row for
/// each entry of `rows`. They may come in any order. A row that is listed several times gets the
/// sum of its values, which are added in fp32 from first to last.
template <detail::row_index Index, class Value>
  requires element_type<detail::stored_t<Value>>
struct sparse_gradient {
  std::span<const Index> rows;
  std::span<const Value> values;
  std::size_t width = 0;
};

template <class Index, std::size_t Rows, class Value, std::size_t Values, std::integral Width>
sparse_gradient(std::span<Index, Rows>, std::span<Value, Values>, Width)
    -> sparse_gradient<std::remove_const_t<Index>, std::remove_const_t<Value>>;

namespace detail {

/// The others move a weight whose gradient is zero, so they would have to visit every row.
template <class Rule>
concept sparse_rule =
    std::same_as<Rule, sparse_adam> || std::same_as<Rule, adagrad> || std::same_as<Rule, sgd>;

/// Checks a sparse rule, and returns the dense one that does its work on a listed row.
template <sparse_rule Rule>
auto checked_row_rule(const Rule& rule, [[maybe_unused]] std::int64_t step) {
  if constexpr (std::same_as<Rule, sparse_adam>) {
    rule.validate();
    const default_float_environment mode;
    return rule.as_adam(step);
  } else {
    check_rule(rule);
    if (rule.weight_decay != 0.0) {
      fail(Rule::name, " has weight_decay = ", rule.weight_decay,
           ", which would have to change every row; set it to 0, or pass a dense gradient");
    }
    return rule;
  }
}

template <class Rule>
using row_rule_of = std::conditional_t<std::same_as<Rule, sparse_adam>, adam, Rule>;

/// Checks that `size` weights and `value_count` values are whole rows.
template <class State>
void check_row_lengths(std::size_t size, std::size_t listed, std::size_t value_count,
                       std::size_t width) {
  if (width == 0 || size % width != 0) {
    fail("the gradient's width is ", width, ", but there are ", size,
         " weights; give the number of elements in one row");
  }
  if (value_count % width != 0 || value_count / width != listed) {
    fail("lengths differ: the gradient lists ", listed, " rows of ", width, " but has ",
         value_count, " values; pass one row of values for each listed row");
  }
  if (std::same_as<State, moment_block> && width % moment_block::size != 0) {
    fail("rows of ", width, " would share moment blocks; use a width that is a multiple of ",
         moment_block::size, ", or float or bf16 states");
  }
}

template <class Device, class Rule, class Weights, class Index, class Value, class... States>
void step_rows(const Device& device, const Rule& rule, const step_context& context, Weights weights,
               const sparse_gradient<Index, Value>& gradient, States... states) {
  using storage = typename storage_of<Weights>::type;
  using state = typename state_storage_of<States...>::type;
  using policy = precision::policy<storage, stored_t<Value>, state>;

  check_context(context);
  const auto row_rule = checked_row_rule(rule, context.step);
  check_moment_blocks<policy>(rule, context.first_index);
  const checked_buffers<storage, Rule::state_count> checked(
      stored_weights(weights), named_buffer::of("the gradient", gradient.values), states...);
  for (const named_buffer& buffer : checked.written()) {
    check_disjoint(buffer, named_buffer::of("the list of rows", gradient.rows));
  }
  const std::size_t size = checked.written().front().size;
  check_row_lengths<state>(size, gradient.rows.size(), gradient.values.size(), gradient.width);
  if (gradient.rows.empty()) {
    return;
  }
  const row_listing listing(std::span<const Index>{backend<Device>::on_host(device, gradient.rows)},
                            size / gradient.width);
  const sparse_view<policy, Rule::state_count> view{
      weight_access<storage>::of(stored_weights(weights)),
      as_stored(gradient.values).data(),
      {{as_stored(states).data()...}},
      gradient.width};
  backend<Device>::update_rows(device, row_rule, context, view, listing);
}

}  // namespace detail

/// Updates the listed rows of the weights and states, and no others, in time and scratch memory
/// proportional to the list. The rule is `sparse_adam`, or `adagrad` or `sgd` without weight decay.
/// Throws `usage_error`, with nothing changed, on bad arguments.
template <class Device, class Rule, class Weights, class Index, class Value, class... States>
void step(const Device& device, const Rule& rule, const step_context& context,
          const Weights& weights, const sparse_gradient<Index, Value>& gradient,
          const States&... states) {
  using row_rule = detail::row_rule_of<Rule>;
  if constexpr (!detail::sparse_rule<Rule>) {
    static_assert(detail::sparse_rule<Rule>,
                  "shardstep: step a sparse_gradient with sparse_adam, adagrad or sgd");
  } else if constexpr (!detail::step_arguments<Device, row_rule, Weights, std::span<const Value>,
                                               States...>) {
    // The dense step names the mistake.
    shardstep::step(device, row_rule{}, context, weights, gradient.values, states...);
  } else {
    detail::step_rows(device, rule, context, weights, gradient, states...);
  }
}

}  // namespace shardstep
