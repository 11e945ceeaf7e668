#pragma once

// The GPU kernel for the fused update.

#include <cstddef>

#include <shardstep/core/attributes.hpp>
#include <shardstep/cuda/block_walk.cuh>
#include <shardstep/cuda/moment_walk.cuh>
#include <shardstep/rules/rule.hpp>
#include <shardstep/steps/step_context.hpp>
#include <shardstep/steps/tensor_view.hpp>

namespace shardstep::detail {

/// Where a tensor's arrays start; the entries left over are null.
template <std::size_t StateCount>
struct array_starts {
  const void* at[StateCount + 3];
};

template <class Precision, std::size_t StateCount>
SHARDSTEP_INLINE array_starts<StateCount> arrays_of(
    const tensor_view<Precision, StateCount>& view) {
  array_starts<StateCount> starts{};
  std::size_t count = 0;
  view.for_each_array(0, [&](const void* array) { starts.at[count++] = array; });
  return starts;
}

template <class Precision, std::size_t StateCount>
SHARDSTEP_INLINE bool is_vector_aligned(const tensor_view<Precision, StateCount>& view) {
  bool aligned = true;
  for (const void* array : arrays_of(view).at) {
    aligned = aligned && is_vector_aligned(array);
  }
  return aligned;
}

/// A step's parameters, known on the host at launch.
struct host_schedule {
  step_context given;

  [[nodiscard]] SHARDSTEP_INLINE static bool skipped() { return false; }
  [[nodiscard]] SHARDSTEP_INLINE step_context context() const { return given; }
  [[nodiscard]] SHARDSTEP_INLINE static double lr_factor() { return 1.0; }
};

/// The fused step over `Tensors`, whose entries are those of a `tensor_table`.
template <class Rule, class Precision, class Tensors, class Schedule>
struct update_body {
  /// One warp prepares a tile, a thread for each block. Finding the tensor and working out its
  /// coefficients in double precision would cost more than the update if every warp did it.
  static constexpr unsigned blocks_per_tile = threads_per_warp;

  using lane = gpu_vector_lane<typename Precision::working, typename Precision::gradient,
                               typename Precision::state>;

  /// A block that is ready to be updated.
  struct task {
    tensor_view<Precision, Rule::state_count> view;
    tensor_step<update_of<Rule>> step;
    std::size_t start;
    unsigned size;
    bool aligned;

    template <class Lane>
    SHARDSTEP_INLINE void operator()(std::size_t i) const {
      view.template apply<Lane>(step, i);
    }
  };

  struct shared {
    task tasks[blocks_per_tile];
  };

  Rule rule;
  Tensors tensors;
  Schedule schedule;

  [[nodiscard]] SHARDSTEP_INLINE std::size_t tiles() const {
    return divide_up(tensors.blocks, blocks_per_tile);
  }

  template <class Group>
  SHARDSTEP_INLINE void operator()(const Group& group, shared& memory) const {
    if (schedule.skipped()) {
      return;
    }
    for (std::size_t tile = group.index(); tile < tiles(); tile += group.count()) {
      const std::size_t first = tile * blocks_per_tile;
      group.each_thread([&](unsigned thread) {
        if (thread < blocks_per_tile && first + thread < tensors.blocks) {
          memory.tasks[thread] = prepare(first + thread);
        }
      });
      const std::size_t left = tensors.blocks - first;
      const auto blocks = static_cast<unsigned>(left < blocks_per_tile ? left : blocks_per_tile);
      group.each_warp([&](const auto& warp) {
        for (unsigned b = warp.index(); b < blocks; b += warps_per_group) {
          update_block(warp, memory.tasks[b]);
        }
      });
    }
  }

  /// The task is a copy, so the compiler knows that it cannot alias the buffers.
  template <class Warp>
  SHARDSTEP_INLINE static void update_block(const Warp& warp, const task mine) {
    if constexpr (tensor_view<Precision, Rule::state_count>::in_blocks) {
      walk_moment_blocks<lane>(warp, mine.view, mine.step, mine.start, mine.size, mine.aligned);
    } else {
      warp.each_thread([&](unsigned thread) {
        walk_block<lane>(thread, mine.start, mine.size, mine.aligned, mine);
      });
    }
  }

  [[nodiscard]] SHARDSTEP_INLINE task prepare(std::size_t block) const {
    const auto& found = tensors.find(block);
    const step_context context = schedule.context();
    const Rule now = with_factors(rule, {schedule.lr_factor(), 1.0});
    return {
        found.tensor.view,
        {with_factors(now, found.tensor.factors).at_step(context.step - found.tensor.missed_steps),
         static_cast<float>(context.grad_scale), key_of(context, found.tensor.origin)},
        found.start_of(block),
        found.tensor.is_idle ? 0 : found.size_of(block),
        is_vector_aligned(found.tensor.view)};
  }
};

template <class Precision, class Rule, class Tensors, class Schedule>
void launch_update(cudaStream_t stream, const Rule& rule, const Tensors& tensors,
                   const Schedule& schedule) {
  const update_body<Rule, Precision, Tensors, Schedule> body{rule, tensors, schedule};
  launch_tiles(stream, body.tiles(), body);
}

}  // namespace shardstep::detail
