#pragma once

// How a warp updates elements whose states are moment blocks. Each thread takes one lane, so the
// accesses coalesce and the states stay in registers. The threads of a moment block agree on its
// scales through maxima of integers, which are exact, so the bits are those of a CPU.

#include <cstddef>
#include <cstdint>

#include <shardstep/core/attributes.hpp>
#include <shardstep/cuda/launch.cuh>
#include <shardstep/cuda/thread_ops.cuh>
#include <shardstep/storage/moment_block.hpp>

namespace shardstep::detail {

/// Updates `size` elements from `first`, which starts a moment block. They are whole lanes, and
/// any beyond one for each thread are left alone.
template <class Lane, class Warp, class View, class Step>
SHARDSTEP_INLINE void update_moment_lanes(const Warp& warp, const View& view, const Step& step,
                                          std::size_t first, unsigned size) {
  using codec = moment_codec<Lane>;
  constexpr auto width = static_cast<unsigned>(Lane::width);
  constexpr unsigned threads_per_block = moment_block::size / width;
  typename Warp::template per_thread<Lane> m;
  typename Warp::template per_thread<Lane> v;
  typename Warp::template per_thread<std::uint32_t> top;

  // `work` gets its thread, its block, and its place in that block and in the tensor.
  const auto on_lanes = [&](auto work) {
    warp.each_thread([&](unsigned thread) {
      if (const unsigned offset = thread * width; offset < size) {
        work(thread, view.states.arrays[0][(first + offset) / moment_block::size],
             offset % moment_block::size, first + offset);
      } else {
        top[thread] = 0;
      }
    });
  };

  on_lanes([&](unsigned thread, moment_block& /*block*/, std::size_t /*k*/, std::size_t i) {
    view.apply_to_weights(step, i, m[thread], v[thread]);
    top[thread] = codec::largest_variance(&m[thread], &v[thread], 1);
  });
  // This also means that every thread has read the old scales before one overwrites them.
  warp.template share_greatest<threads_per_block>(top);
  on_lanes([&](unsigned thread, moment_block& block, std::size_t k, std::size_t i) {
    const auto scale = codec::variance_scale(top[thread]);
    if (k == 0) {
      block.variance_scale = scale.value;
    }
    m[thread] = codec::store_variance(block, k, m[thread], v[thread], scale, step.key, i);
    top[thread] = codec::largest_momentum(&m[thread], 1);
  });
  warp.template share_greatest<threads_per_block>(top);
  on_lanes([&](unsigned thread, moment_block& block, std::size_t k, std::size_t i) {
    const auto scale = codec::momentum_scale(top[thread]);
    if (k == 0) {
      block.momentum_scale = scale.value;
    }
    codec::store_momentum(block, k, m[thread], scale, step.key, i);
  });
}

/// As `walk_block`. The warp takes all whole moment blocks at once if they are `aligned`, and any
/// others one at a time.
template <class VectorLane, class Warp, class View, class Step>
SHARDSTEP_INLINE void walk_moment_blocks(const Warp& warp, const View& view, const Step& step,
                                         std::size_t start, unsigned size, bool aligned) {
  static_assert(VectorLane::width * threads_per_warp == block_size &&
                moment_block::size == threads_per_warp);
  const unsigned in_vectors = aligned ? size - size % threads_per_warp : 0;
  if (in_vectors > 0) {
    update_moment_lanes<VectorLane>(warp, view, step, start, in_vectors);
  }
  for (unsigned i = in_vectors; i < size; i += threads_per_warp) {
    update_moment_lanes<gpu_scalar_lane>(warp, view, step, start + i, size - i);
  }
}

}  // namespace shardstep::detail
