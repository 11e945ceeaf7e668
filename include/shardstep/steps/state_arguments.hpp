#pragma once

// Which spans a rule takes as its states, and the error messages for any others.

#include <concepts>
#include <cstdint>
#include <span>

#include <shardstep/core/element.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/storage/states.hpp>

namespace shardstep::detail {

template <class Span, class Storage>
concept state_span_of =
    state_argument<Span> && std::same_as<stored_t<typename Span::value_type>, Storage>;

/// Whether `Rule` can keep its states in `Storage`, which is a result of `storage_for_states`.
template <class Storage, class Rule>
concept storage_suits = !std::same_as<Storage, moment_block> || keeps_moments<Rule>;

template <class Rule, class Storage, class... States>
concept states_in = storage_suits<Storage, Rule> && (state_span_of<States, Storage> && ...) &&
                    sizeof...(States) == state_arrays<Storage, Rule::state_count>;

/// The storage that a step's first state argument stands for.
template <class... States>
struct state_storage_of {
  using type = float;
};
template <state_argument First, class... Others>
struct state_storage_of<First, Others...> {
  using type = stored_t<typename First::value_type>;
};

template <class Rule, class Storage>
constexpr void require_suitable_storage() {
  static_assert(storage_suits<Storage, Rule>,
                "shardstep: moment_block is for Adam, and rules that declare keeps_moments; give "
                "this rule float or bf16 states");
}

/// Refuses a step that moment blocks cannot store. With beta1^2 above beta2, momentum decays more
/// slowly than the root of the variance. Their quotient, which is what a block stores, then grows
/// without bound once a gradient stops, and the block's other momenta round to zero beside it.
template <class Precision, class Rule>
void check_moment_blocks([[maybe_unused]] const Rule& rule,
                         [[maybe_unused]] std::uint64_t first_index = 0) {
  if constexpr (std::same_as<storage_for_states<typename Precision::state, Rule::state_count>,
                             moment_block>) {
    if constexpr (requires { rule.beta1* rule.beta2; }) {
      if (rule.beta1 * rule.beta1 > rule.beta2) {
        fail(Rule::name, " has beta1 = ", rule.beta1, " and beta2 = ", rule.beta2,
             ", but 8-bit moments need beta2 to be at least beta1 squared; use bf16 or float "
             "states");
      }
    }
    if (first_index % moment_block::size != 0) {
      fail("first_index is ", first_index, "; cut a tensor with moment blocks at multiples of ",
           moment_block::size);
    }
  }
}

/// Fails to compile, saying why these are not `states_in`.
template <class Rule, class Storage, class... States>
void explain_states() {
  if constexpr (!storage_suits<Storage, Rule>) {
    require_suitable_storage<Rule, Storage>();
  } else if constexpr (sizeof...(States) != state_arrays<Storage, Rule::state_count>) {
    static_assert(
        sizeof...(States) == state_arrays<Storage, Rule::state_count>,
        "shardstep: wrong number of states: Adam and LAMB take two, plain SGD none, and the "
        "others one; a span of moment_block holds two");
  } else if constexpr (!(state_argument<States> && ...)) {
    static_assert((state_argument<States> && ...),
                  "shardstep: pass each state as a writable std::span of float or bf16");
  } else {
    static_assert((state_span_of<States, Storage> && ...),
                  "shardstep: pass all states in one storage, and to a list in its precision's");
  }
}

}  // namespace shardstep::detail
