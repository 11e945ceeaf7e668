#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <memory_resource>
#include <random>
#include <span>
#include <tuple>
#include <vector>

#include <shardstep/memory/buffer.hpp>
#include <shardstep/steps.hpp>

#include "floor_loops.hpp"

namespace bench {

namespace ss = shardstep;

/// Fills `values` from a normal distribution, repeating after more than a branch predictor holds.
template <class T>
void fill_at_random(std::span<T> values, float deviation) {
  thread_local std::mt19937 engine;  // NOLINT(cert-msc51-cpp): the same values on each run
  std::normal_distribution<float> normal(0.0F, deviation);
  const std::span<T> period = values.first(std::min<std::size_t>(values.size(), 1U << 18U));
  std::ranges::generate(period, [&] { return T(normal(engine)); });
  for (std::size_t i = period.size(); i < values.size(); i += period.size()) {
    std::copy_n(period.data(), std::min(period.size(), values.size() - i), &values[i]);
  }
}

/// Owns the buffers of one tensor.
template <class Rule, class Precision>
struct tensor {
  using gradient_type = typename Precision::gradient;
  static constexpr bool mixed = !std::same_as<gradient_type, float>;

  ss::buffer<float> weights;
  ss::buffer<gradient_type> working;
  ss::buffer<gradient_type> gradient;
  std::array<ss::buffer<float>, Rule::state_count> states;

  /// Allocates as a trainer does: every tensor's weights, then every gradient, then the states.
  static std::vector<tensor> make(const ss::cpu<>& device, std::size_t count, std::size_t size,
                                  std::pmr::memory_resource* memory) {
    std::vector<tensor> tensors(count);
    for (tensor& each : tensors) {
      each.working = {device, mixed ? size : 0, memory};
    }
    for (tensor& each : tensors) {
      each.weights = {device, size, memory};
      fill_at_random(each.weights.span(), 0.02F);
    }
    for (tensor& each : tensors) {
      each.gradient = {device, size, memory};
      fill_at_random(each.gradient.span(), 0.01F);
    }
    for (tensor& each : tensors) {
      std::ranges::generate(each.states, [&] { return ss::buffer<float>(device, size, memory); });
    }
    return tensors;
  }

  /// Calls `use(weights, gradient, states...)` on `count` elements from `first`.
  template <class Use>
  void with_spans(std::size_t first, std::size_t count, Use use) {
    const auto cut = [&](auto& buffer) { return buffer.span().subspan(first, count); };
    const auto use_with = [&](auto&... state) {
      if constexpr (mixed) {
        use(ss::master_weights{cut(working), cut(weights)}, cut(gradient), cut(state)...);
      } else {
        use(cut(weights), cut(gradient), cut(state)...);
      }
    };
    std::apply(use_with, states);
  }

  raw_arrays raw() {
    const auto bytes = [](auto& buffer) { return std::as_writable_bytes(buffer.span()).data(); };
    raw_arrays arrays{bytes(gradient), bytes(working), {bytes(weights)}};
    std::ranges::transform(states, &arrays.updated[1], bytes);
    return arrays;
  }
};

}  // namespace bench
