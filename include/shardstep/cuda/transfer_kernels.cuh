#pragma once

// The GPU kernels that convert arrays, average them, and keep a moving average.

#include <cstddef>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/average.hpp>
#include <shardstep/cuda/block_walk.cuh>
#include <shardstep/steps/ema.hpp>

namespace shardstep::detail {

template <class From, class To>
struct convert_elements {
  using lane = gpu_vector_lane<From, To>;

  const From* from;
  To* to;

  [[nodiscard]] bool aligned() const { return is_vector_aligned(from) && is_vector_aligned(to); }

  template <class Lane>
  SHARDSTEP_INLINE void operator()(std::size_t i) const {
    Lane::load(from + i).store(to + i);
  }
};

template <class From, class To>
struct average_elements {
  using lane = gpu_vector_lane<From, To>;

  stacked_arrays<From> from;
  To* to;
  bool accumulate;

  [[nodiscard]] bool aligned() const {
    return is_vector_aligned(from.first) && from.stride * sizeof(From) % access_bytes == 0 &&
           is_vector_aligned(from.own) && is_vector_aligned(to);
  }

  template <class Lane>
  SHARDSTEP_INLINE void operator()(std::size_t i) const {
    average_lanes<Lane>(from, to, accumulate, i);
  }
};

template <class Weights>
struct ema_elements : ema_update<Weights> {
  using lane = gpu_vector_lane<typename weight_access<Weights>::working_type>;

  [[nodiscard]] SHARDSTEP_INLINE bool aligned() const {
    bool all = is_vector_aligned(this->ema);
    this->weights.for_each_array(
        0, [&](const void* array) { all = all && is_vector_aligned(array); }, true);
    return all;
  }
};

/// Runs `Elements` over one array, a block for each warp.
template <class Elements>
struct elementwise_body {
  struct shared {};

  one_tensor<Elements> array;
  bool aligned;

  template <class Group>
  SHARDSTEP_INLINE void operator()(const Group& group, shared& /*memory*/) const {
    group.each_thread([&](unsigned thread) {
      for (std::size_t block = group.index() * warps_per_group + thread / threads_per_warp;
           block < array.blocks; block += group.count() * warps_per_group) {
        walk_block<typename Elements::lane>(thread, array.only.start_of(block),
                                            array.only.size_of(block), aligned, array.only.tensor);
      }
    });
  }
};

template <class Elements>
void launch_elementwise(cudaStream_t stream, const Elements& elements, std::size_t size) {
  const elementwise_body<Elements> body{one_tensor<Elements>::of(elements, size),
                                        elements.aligned()};
  launch_tiles(stream, divide_up(body.array.blocks, warps_per_group), body);
}

}  // namespace shardstep::detail
