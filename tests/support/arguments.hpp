#pragma once

#include <concepts>
#include <type_traits>

#include <shardstep/core/blocks.hpp>
#include <shardstep/storage/precision.hpp>

#include "support/tensor.hpp"

namespace test {

/// The built-in precision whose working weights and gradients are `Element`s.
template <class Element>
using precision_of = std::conditional_t<
    std::same_as<Element, float>, shardstep::precision::fp32,
    std::conditional_t<std::same_as<Element, shardstep::bf16>, shardstep::precision::mixed_bf16,
                       shardstep::precision::mixed_fp16>>;

/// Calls `call(weights, gradient, states...)` with a range of `target`, typed as a step takes it.
template <class Rule, class Working, class Gradient, class Call>
void with_arguments(tensor& target, shardstep::index_range range, Call call) {
  const auto cut = [&](auto span) { return span.subspan(range.begin, range.size()); };
  const auto weights = [&] {
    if constexpr (shardstep::detail::half_type<Working>) {
      return shardstep::master_weights{cut(target.working.as<Working>()),
                                       cut(target.weights.as<float>())};
    } else {
      return cut(target.weights.as<float>());
    }
  }();
  const auto gradient = cut(target.gradient.as<Gradient>());
  if constexpr (Rule::state_count == 2) {
    call(weights, gradient, cut(target.m.as<float>()), cut(target.v.as<float>()));
  } else {
    call(weights, gradient, cut(target.m.as<float>()));
  }
}

}  // namespace test
