#pragma once

// A list of tensors that one call updates.

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/steps/buffer_checks.hpp>
#include <shardstep/steps/state_arguments.hpp>
#include <shardstep/steps/step_context.hpp>
#include <shardstep/steps/tensor_view.hpp>
#include <shardstep/storage/precision.hpp>

namespace shardstep {
namespace detail {

/// The memory that a list's tensors use, so that a tensor added twice is not updated twice.
class address_claims {
 public:
  /// Throws if `buffer`, of the list's `tensor`-th entry, overlaps a claim.
  void check_free(const named_buffer& buffer, std::size_t tensor) const {
    // Claims are disjoint and keyed by their ends: only the first to end later can overlap.
    const auto next = claims_.upper_bound(buffer.addresses.begin);
    if (next != claims_.end() && !buffer.addresses.empty() &&
        next->second.begin < buffer.addresses.end) {
      fail(buffer.name, " of tensor ", tensor, " and ", next->second.name, " of tensor ",
           next->second.tensor, " overlap; add a tied tensor once, with its gradients summed");
    }
  }

  void add(const named_buffer& buffer, std::size_t tensor) {
    if (!buffer.addresses.empty()) {
      claims_.emplace(buffer.addresses.end, claim{buffer.addresses.begin, buffer.name, tensor});
    }
  }

 private:
  struct claim {
    std::size_t begin;
    std::string_view name;
    std::size_t tensor;
  };
  std::map<std::size_t, claim> claims_;
};

template <class Span, class Stored>
concept foreign_span_of = readable_span<Span> && !std::same_as<typename Span::value_type, Stored> &&
                          std::same_as<stored_t<typename Span::value_type>, Stored>;

template <class Gradient, class Precision>
concept gradient_for =
    std::convertible_to<const Gradient&, std::span<const typename Precision::gradient>> ||
    foreign_span_of<Gradient, typename Precision::gradient>;

template <class Rule, class Precision, class Weights, class Gradient, class... States>
concept list_arguments =
    weights_in<Weights, typename Precision::weights> && gradient_for<Gradient, Precision> &&
    states_in<Rule, typename Precision::state, States...>;

/// Converts an argument, which may be a span of another library's type that is stored as ours.
template <class Ours, class Span>
Ours as_ours(Span&& argument) {
  if constexpr (std::convertible_to<Span, Ours>) {
    return std::forward<Span>(argument);
  } else {
    return as_stored(argument);
  }
}

/// What kernels read of a `tensor_list`.
template <class Precision, std::size_t StateCount>
struct tensor_table {
  struct entry {
    tensor_view<Precision, StateCount> view;
    tensor_factors factors;
    rounding_origin origin{};
    /// The steps that left it alone, which its own count lacks, and whether this step does too.
    std::int64_t missed_steps = 0;
    bool is_idle = false;
  };

  std::vector<entry> entries;
  span_list<const typename Precision::gradient> gradients;
  tensor_factors largest_factors{0.0, 0.0};

  /// Adds a tensor of `size` elements. The caller must have checked its buffers.
  void add(const entry& tensor, std::size_t size) {
    entries.push_back(tensor);
    gradients.push_back({tensor.view.gradient, size});
    largest_factors = larger_of(largest_factors, tensor.factors);
  }

  /// Small tensors are stepped fastest in the order in which they lie in memory, where neighbours
  /// share pages. No result depends on the order.
  void sort_by_address() {
    std::vector<std::size_t> order(entries.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::size_t index) { return entries[index].view.gradient; });
    tensor_table sorted;
    for (const std::size_t index : order) {
      sorted.add(entries[index], gradients.blocks.spans()[index].size());
    }
    *this = std::move(sorted);
  }
};

template <class Rule, class Precision>
using table_for =
    tensor_table<precision_for_states<Precision, Rule::state_count>, Rule::state_count>;

}  // namespace detail

/// Borrowed tensors that one call updates. Build it once: `add` does all checking and allocation.
/// For random rounding, the tensors' ids count up from the step's `tensor_id`.
template <update_rule Rule, precision_policy Precision = precision::fp32>
class tensor_list {
  using weight_access = detail::weight_access<typename Precision::weights>;
  using stored = detail::precision_for_states<Precision, Rule::state_count>;

 public:
  using weights_type = typename weight_access::argument;
  using gradient_type = std::span<const typename Precision::gradient>;

  /// Adds a tensor, with the buffers that a single step takes. No two buffers may overlap.
  template <class Weights = weights_type, class Gradient = gradient_type, class... States>
  void add(tensor_factors factors, Weights&& weights, const Gradient& gradient, States... states) {
    if constexpr (detail::list_arguments<Rule, stored, Weights, Gradient, States...>) {
      add_checked(factors, detail::as_ours<weights_type>(std::forward<Weights>(weights)),
                  detail::as_ours<gradient_type>(gradient), states...);
    } else if constexpr (!detail::weights_in<Weights, typename Precision::weights> ||
                         !detail::gradient_for<Gradient, Precision>) {
      static_assert(sizeof(Gradient) == 0,
                    "shardstep: pass weights and a gradient of the list's precision");
    } else {
      detail::explain_states<Rule, typename stored::state, States...>();
    }
  }

  /// Adds a tensor with the rule's own rate and decay.
  template <class Weights = weights_type, class Gradient = gradient_type, class... States>
    requires(!std::convertible_to<Weights, tensor_factors>)
  void add(Weights&& weights, const Gradient& gradient, States... states) {
    add(tensor_factors{}, std::forward<Weights>(weights), gradient, states...);
  }

  /// The number of tensors.
  [[nodiscard]] std::size_t size() const { return table_.entries.size(); }

  friend const auto& table_of(const tensor_list& list) { return list.table_; }
  /// What a `part` divides. Its order does not depend on addresses, so it is the same in any
  /// process.
  friend const auto& table_as_added(const tensor_list& list) { return list.as_added_; }

 private:
  template <class... States>
  void add_checked(tensor_factors factors, weights_type weights, gradient_type gradient,
                   States... states) {
    const std::size_t index = size();
    detail::check_factors(detail::concat("tensor ", index), factors);
    const detail::checked_buffers<typename Precision::weights, Rule::state_count> buffers(
        weights, gradient, states...);
    claim(buffers.written(), buffers.gradient(), index);
    for (auto* table : {&table_, &as_added_}) {
      table->add(
          {{weight_access::of(weights), gradient.data(), {{detail::as_stored(states).data()...}}},
           factors,
           {.tensor_id = index}},
          gradient.size());
    }
    // Sorting each time the list has grown by a sixteenth keeps the cost of all `add`s at n log n.
    if (size() >= next_sort_) {
      table_.sort_by_address();
      next_sort_ = size() + (size() / 16);
    }
  }

  void claim(std::span<const detail::named_buffer> written, const detail::named_buffer& gradient,
             std::size_t index) {
    claims_.check_free(gradient, index);
    for (const auto& buffer : written) {
      claims_.check_free(buffer, index);
    }
    claims_.add(gradient, index);
    for (const auto& buffer : written) {
      claims_.add(buffer, index);
    }
  }

  detail::table_for<Rule, Precision> table_;
  detail::table_for<Rule, Precision> as_added_;
  detail::address_claims claims_;
  std::size_t next_sort_ = 16;
};

}  // namespace shardstep
