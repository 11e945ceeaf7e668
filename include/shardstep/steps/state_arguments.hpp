#pragma once

// Which spans a rule takes as its states, and what to say of others.

#include <concepts>
#include <span>

#include <shardstep/core/element.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/storage/states.hpp>

namespace shardstep::detail {

template <class Span, class Storage>
concept state_span_of =
    state_argument<Span> && std::same_as<stored_t<typename Span::value_type>, Storage>;

/// Whether `Rule` can keep its states in `Storage`, which `storage_for_states` has given.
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

/// Fails to compile, saying why these are not `states_in`.
template <class Rule, class Storage, class... States>
void explain_states() {
  if constexpr (!storage_suits<Storage, Rule>) {
    require_suitable_storage<Rule, Storage>();
  } else if constexpr (sizeof...(States) != state_arrays<Storage, Rule::state_count>) {
    static_assert(sizeof...(States) == state_arrays<Storage, Rule::state_count>,
                  "shardstep: wrong number of states: Adam takes two, Lion and Adagrad one, and a "
                  "span of moment_block holds both of Adam's");
  } else if constexpr (!(state_argument<States> && ...)) {
    static_assert((state_argument<States> && ...),
                  "shardstep: pass each state as a writable std::span of float or bf16");
  } else {
    static_assert((state_span_of<States, Storage> && ...),
                  "shardstep: pass all states in one storage, and to a list in its precision's");
  }
}

}  // namespace shardstep::detail
