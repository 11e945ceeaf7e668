#pragma once

// The body of the fused step, which every ISA's and the GPU's kernels share.

#include <concepts>
#include <cstddef>
#include <utility>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/lanes.hpp>
#include <shardstep/storage/rounding.hpp>
#include <shardstep/storage/states.hpp>
#include <shardstep/storage/weights.hpp>

namespace shardstep::detail {

/// All that a step needs to know of one tensor, apart from its buffers.
template <class Update>
struct tensor_step {
  Update update;
  float grad_scale;
  rounding_key key;
};

/// One tensor's buffers as a kernel sees them.
template <class Precision, std::size_t StateCount>
struct tensor_view {
  /// Whether it is updated by `apply_to_blocks`, and not by `apply`.
  static constexpr bool in_blocks = std::same_as<typename Precision::state, moment_block>;

  weight_access<typename Precision::weights> weights;
  const typename Precision::gradient* gradient;
  state_access<typename Precision::state, StateCount> states;

  /// Calls `visit(pointer)` for each array, at element `i`; or only for those that are read.
  template <class Visit>
  SHARDSTEP_INLINE void for_each_array(std::size_t i, Visit visit, bool inputs_only = false) const {
    weights.for_each_array(i, visit, inputs_only);
    visit(gradient + i);
    states.for_each_array(i, visit);
  }

  /// The fused step on the `Lane::width` elements from `i`: load, scale, update, round, store.
  /// With `deferring`, the weights' write-only array is left to their `stream_deferred`.
  template <class Lane, class Step>
  SHARDSTEP_INLINE void apply(const Step& step, std::size_t i, bool deferring = false) const {
    apply<Lane>(step, i, deferring, std::make_index_sequence<StateCount>{});
  }

  /// The fused step on `size` elements, at most `Most`, whose states are moment blocks. They must
  /// start a block, and may end inside one only if `Lane` is a single float.
  template <class Lane, std::size_t Most, class Step>
  SHARDSTEP_INLINE void apply_to_blocks(const Step& step, std::size_t first,
                                        std::size_t size) const {
    const std::size_t count = size / Lane::width;
    const auto index = [first](std::size_t n) { return first + n * Lane::width; };
    Lane m[Most / Lane::width];
    Lane v[Most / Lane::width];
    Lane w[Most / Lane::width];
    saved_hashes<Lane, Most> key;
    key.key = step.key;
    key.first = first;
    // The loops are short, as the chain from a load to its store is too long for a CPU to overlap.
    for (std::size_t n = 0; n < count; ++n) {
      states.load(index(n), m[n], v[n]);
      key.hashes[n] = step.key.template hash<typename Lane::bits_type>(index(n));
      w[n] = updated<Lane>(step, index(n), m[n], v[n]);
    }
    store_weights(first, count, w, key);
    states.template store<Most>(first, size, m, v, key);
  }

  /// As `apply`, for states in moment blocks, which are left in `m` and `v` for the caller to
  /// store.
  template <class Lane, class Step>
  SHARDSTEP_INLINE void apply_to_weights(const Step& step, std::size_t i, Lane& m, Lane& v) const {
    states.load(i, m, v);
    weights.store(i, updated<Lane>(step, i, m, v), step.key, false);
  }

  /// What the step would move `weight` along, for a rule that `has_trust_ratio`. It stores nothing.
  template <class Lane, class Step>
  [[nodiscard]] SHARDSTEP_INLINE Lane direction(const Step& step, std::size_t i,
                                                Lane weight) const {
    Lane m;
    Lane v;
    if constexpr (in_blocks) {
      states.load(i, m, v);
    } else {
      m = states.template load<Lane, 0>(i);
      v = states.template load<Lane, 1>(i);
    }
    return step.update.direction(weight, Lane::load(gradient + i) * step.grad_scale, m, v);
  }

 private:
  template <class Lane, class Key>
  SHARDSTEP_INLINE void store_weights(std::size_t first, std::size_t count, const Lane* w,
                                      const Key& key) const {
    for (std::size_t n = 0; n < count; ++n) {
      if constexpr (Lane::is_paired) {
        if (far_from_overflow(w[n])) [[likely]] {
          weights.store(first + n * Lane::width, w[n], unguarded<Key>{key}, false);
          continue;
        }
      }
      weights.store(first + n * Lane::width, w[n], key, false);
    }
  }

  template <class Lane, class Step, std::size_t... K>
  SHARDSTEP_INLINE void apply(const Step& step, std::size_t i, bool deferring,
                              std::index_sequence<K...> /*states*/) const {
    // NOLINTNEXTLINE(misc-const-correctness): written unless the rule has no states
    [[maybe_unused]] Lane state[StateCount > 0 ? StateCount : 1] = {
        states.template load<Lane, K>(i)...};
    const Lane weight = updated<Lane>(step, i, state[K]...);
    if constexpr (Lane::is_paired) {
      if (far_from_overflow(weight, state[K]...)) [[likely]] {
        const unguarded<rounding_key> key{step.key};
        weights.store(i, weight, key, deferring);
        (states.template store<K>(i, state[K], key), ...);
        return;
      }
    }
    weights.store(i, weight, step.key, deferring);
    (states.template store<K>(i, state[K], step.key), ...);
  }

  template <class Lane, class Step, class... States>
  [[nodiscard]] SHARDSTEP_INLINE Lane updated(const Step& step, std::size_t i,
                                              States&... state) const {
    Lane weight = weights.template load<Lane>(i);
    step.update(weight, Lane::load(gradient + i) * step.grad_scale, state...);
    return weight;
  }
};

}  // namespace shardstep::detail
