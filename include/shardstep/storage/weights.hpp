#pragma once

// The ways to store weights, and how kernels load and store each.

#include <concepts>
#include <cstddef>
#include <span>
#include <type_traits>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/element.hpp>
#include <shardstep/storage/rounding.hpp>

namespace shardstep {

/// 16-bit weights with an fp32 master copy. A step updates `master` and overwrites `working`, which
/// it never reads, with the rounded result.
template <class Half>
  requires(detail::half_type<detail::stored_t<Half>> && !std::is_const_v<Half>)
struct master_weights {
  std::span<Half> working;
  std::span<float> master;

  template <std::same_as<detail::stored_t<Half>> Stored>
  operator master_weights<Stored>() const {  // NOLINT(google-explicit-constructor): the same bits
    return {detail::as_stored(working), master};
  }
};

template <class Half, std::size_t WorkingExtent, std::size_t MasterExtent>
master_weights(std::span<Half, WorkingExtent>, std::span<float, MasterExtent>)
    -> master_weights<Half>;

namespace detail {

/// How a kernel loads one tensor's weights to fp32 lanes and stores them back. Each storage also
/// names its `argument` to a step, the `working_type` that the model computes with, and the
/// `extra_type` of the array that has the rest of a weight's bits, if any.
template <class Storage>
struct weight_access;

/// Just the working weights. If they have 16 bits, steps round them at random.
template <element_type T>
struct weight_access<T> {
  using argument = std::span<T>;
  using working_type = T;
  using extra_type = void;

  T* values;

  static weight_access of(argument weights) { return {weights.data()}; }

  /// Calls `visit(name, span)` for each buffer in the argument.
  template <class Visit>
  static void for_each_buffer(argument weights, Visit visit) {
    visit("the weights", weights);
  }

  template <class Lane>
  [[nodiscard]] SHARDSTEP_INLINE Lane load(std::size_t i) const {
    return Lane::load(values + i);
  }
  template <class Lane, class Key>
  SHARDSTEP_INLINE void store(std::size_t i, Lane weight, const Key& key,
                              bool /*deferring*/) const {
    store_rounded<weights_buffer>(values, i, weight, key);
  }

  /// Calls `visit(pointer)` for each array, at element `i`; or only for those that `load` reads.
  template <class Visit>
  SHARDSTEP_INLINE void for_each_array(std::size_t i, Visit visit, bool /*inputs_only*/) const {
    visit(values + i);
  }
};

template <half_type Half>
struct weight_access<master_weights<Half>> {
  using argument = master_weights<Half>;
  using working_type = Half;
  using extra_type = float;

  Half* working;
  float* master;

  static weight_access of(argument weights) {
    return {weights.working.data(), weights.master.data()};
  }

  template <class Visit>
  static void for_each_buffer(argument weights, Visit visit) {
    visit("the 16-bit weights", weights.working);
    visit("the master weights", weights.master);
  }

  template <class Lane>
  [[nodiscard]] SHARDSTEP_INLINE Lane load(std::size_t i) const {
    return Lane::load(master + i);
  }
  template <class Lane, class Key>
  SHARDSTEP_INLINE void store(std::size_t i, Lane weight, const Key& /*key*/,
                              bool deferring) const {
    weight.store(master + i);
    if (!deferring) {
      weight.store(working + i);
    }
  }

  /// Writes the working weights that a deferring `store` left out, with stores that bypass the
  /// cache.
  template <class Lane>
  SHARDSTEP_INLINE void stream_deferred(std::size_t i) const {
    Lane::load(master + i).stream(working + i);
  }

  /// The array that a step never reads, which can therefore be written without being loaded.
  [[nodiscard]] SHARDSTEP_INLINE Half* write_only() const { return working; }

  template <class Visit>
  SHARDSTEP_INLINE void for_each_array(std::size_t i, Visit visit, bool inputs_only) const {
    visit(master + i);
    if (!inputs_only) {
      visit(working + i);
    }
  }
};

/// The storage that a step's weights argument stands for.
template <class Argument>
struct storage_of {
  using type = Argument;
};
template <class Half>
struct storage_of<master_weights<Half>> {
  using type = master_weights<stored_t<Half>>;
};
template <writable_span Span>
struct storage_of<Span> {
  using type = stored_t<typename Span::value_type>;
};

/// A weights argument, with another library's 16-bit type in a bare span replaced by ours.
template <class Argument>
auto stored_weights(const Argument& weights) {
  if constexpr (writable_span<Argument>) {
    return as_stored(weights);
  } else {
    return weights;
  }
}

template <class Argument, class Storage>
concept weights_in =
    std::convertible_to<Argument, typename weight_access<Storage>::argument> ||
    (writable_span<std::remove_cvref_t<Argument>> &&
     std::same_as<typename storage_of<std::remove_cvref_t<Argument>>::type, Storage>);

/// A way to keep weights: `float`, `bf16` or `fp16` alone; `master_weights`; or `split_weights`.
template <class Storage>
concept weight_storage = requires { typename weight_access<Storage>::argument; };

/// The weights that a step takes: a writable std::span, `master_weights` or `split_weights`.
template <class Argument>
concept weights_argument = weight_storage<typename storage_of<Argument>::type> &&
                           weights_in<Argument, typename storage_of<Argument>::type>;

}  // namespace detail
}  // namespace shardstep
