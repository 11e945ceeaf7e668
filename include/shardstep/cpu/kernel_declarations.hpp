#pragma once

// The only code that depends on the ISA. cpu/kernels.hpp defines it: in the including file, or,
// after shardstep_add_kernels, in one generated file per ISA.

#include <concepts>
#include <cstddef>

#include <shardstep/core/average.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/core/squared_norm.hpp>
#include <shardstep/cpu/cache.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/steps/ema.hpp>
#include <shardstep/steps/tensor_view.hpp>

namespace shardstep::detail {

/// A stretch of one tensor to update, and how.
template <class Rule, class Precision>
struct update_task {
  tensor_step<update_of<Rule>> step;
  tensor_view<Precision, Rule::state_count> tensor;
  index_range range;
  /// Whether the whole call is too large for the cache.
  bool beyond_cache = false;
  prefetch ahead{};
  /// The tensor that this thread updates next, if any.
  const tensor_view<Precision, Rule::state_count>* next = nullptr;
  std::size_t next_size = 0;
};

/// The arrays of a reduction whose norm is taken in the same pass.
template <class From, class To>
struct average_task {
  listed_arrays<From> from;
  To* to;
  bool accumulate;
  /// Whether to write past the cache.
  bool streaming;
};

// The name is for the linker's message when a rule or precision was left out.
inline namespace list_this_rule_and_precision_in_shardstep_add_kernels {

template <class Isa, class Rule, class Precision>
[[gnu::flatten]] void update_kernel(const update_task<Rule, Precision>& task);

/// For a rule that `has_trust_ratio`. Adds the squares of the weights, and of the direction in
/// which the task would move them. The range starts a block.
template <class Isa, class Rule, class Precision>
[[gnu::flatten]] void measure_kernel(const update_task<Rule, Precision>& task, exact_sum& weights,
                                     exact_sum& direction);

}  // namespace list_this_rule_and_precision_in_shardstep_add_kernels

/// Adds the squares of `size` elements that start a block.
template <class Isa, class T>
[[gnu::flatten]] void norm_kernel(const T* elements, std::size_t size, prefetch ahead,
                                  exact_sum& total);

template <class Isa, class Weights>
[[gnu::flatten]] void ema_kernel(const ema_update<Weights>& update, index_range range);

template <class Isa, class From, class To>
struct transfer_kernels {
  [[gnu::flatten]] static void convert(const From* from, To* to, index_range range);
  [[gnu::flatten]] static void average(const stacked_arrays<From>& from, To* to, bool accumulate,
                                       index_range range);
  /// Also adds the squares of the results. `range` starts a block of a tensor.
  [[gnu::flatten]] static void average_with_norm(const average_task<From, To>& task,
                                                 index_range range, prefetch ahead,
                                                 exact_sum& total)
    requires std::same_as<To, From> || std::same_as<To, float>;
};

}  // namespace shardstep::detail
