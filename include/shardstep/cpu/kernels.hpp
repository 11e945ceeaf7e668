#pragma once

// Every function here is either always inlined or has the ISA in its name, at any optimisation
// level. That rules out even std::min and std::span, which the linker would share between ISAs.

#include <cstddef>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/lanes.hpp>
#include <shardstep/core/scalar_ops.hpp>
#include <shardstep/core/squared_norm.hpp>
#include <shardstep/cpu/cache.hpp>
#include <shardstep/cpu/isa.hpp>
#include <shardstep/cpu/kernel_declarations.hpp>
#include <shardstep/storage/precision.hpp>

#if !defined(__CUDACC__)
#include <shardstep/cpu/avx2.hpp>
#include <shardstep/cpu/avx512.hpp>
#include <shardstep/cpu/neon.hpp>
#endif

namespace shardstep::detail {

struct avx2_ops;
struct avx512_ops;
struct neon_ops;

scalar_ops<isa::scalar> ops_of(isa::scalar);
avx2_ops ops_of(isa::avx2);
avx512_ops ops_of(isa::avx512);
neon_ops ops_of(isa::neon);

template <class Isa>
using vector_lane = lanes<decltype(ops_of(Isa{}))>;

/// Calls `body.operator()<Lane>(i)` over the range: by vectors, then by single elements.
template <class Isa, class Body>
SHARDSTEP_DETAIL_CPU_INLINE void for_each_lane(std::size_t begin, std::size_t end, Body body) {
  using ops = decltype(ops_of(Isa{}));
  using lane = lanes<ops>;
  std::size_t i = begin;
  for (; i + lane::width <= end; i += lane::width) {
    body.template operator()<lane>(i);
  }
  if constexpr (requires { typename ops::remainder_ops; }) {
    using narrower = lanes<typename ops::remainder_ops>;
    if (i + narrower::width <= end) {
      body.template operator()<narrower>(i);
      i += narrower::width;
    }
  }
  if constexpr (lane::width > 1) {
    for (; i < end; ++i) {
      body.template operator()<scalar_lane<Isa>>(i);
    }
  }
}

template <class Lane, class Task>
SHARDSTEP_INLINE void update_line(const Task& task, std::size_t i, bool deferring) {
  SHARDSTEP_DETAIL_UNROLL
  for (std::size_t offset = 0; offset < floats_per_line; offset += Lane::width) {
    task.tensor.template apply<Lane>(task.step, i + offset, deferring);
  }
}

/// Updates whole cache lines of floats from `i`, and returns the index of the first element left
/// over. Near the end it prefetches the next tensor, whose address the hardware cannot foresee.
template <class Lane, class Prefetch, class Task>
SHARDSTEP_INLINE std::size_t update_lines(const Task& task, std::size_t i) {
  const std::size_t end = task.range.end;
  const std::size_t distance = end - i < Prefetch::distance ? end - i : Prefetch::distance;
  for (; i + floats_per_line <= end; i += floats_per_line) {
    if (const std::size_t ahead = i + distance; ahead < end) {
      task.tensor.for_each_array(ahead, Prefetch{});
    } else if (ahead - end < task.next_size) {
      task.next->for_each_array(ahead - end, Prefetch{});
    }
    update_line<Lane>(task, i, false);
  }
  return i;
}

template <class Lane, class Task>
SHARDSTEP_INLINE void stream_line(const Task& task, std::size_t i) {
  SHARDSTEP_DETAIL_UNROLL
  for (std::size_t offset = 0; offset < floats_per_line; offset += Lane::width) {
    task.tensor.weights.template stream_deferred<Lane>(i + offset);
  }
}

/// Updates all but the end of a long stretch from `i`, and returns where that begins.
///
/// A step never reads the working copy of master weights, so it is written with streaming stores,
/// which do not load the old values. Those stores run a few cache lines behind the update, so that
/// rounding does not lengthen the update's chain of dependent operations.
template <class Isa, class Task>
SHARDSTEP_INLINE std::size_t update_long_stretch(const Task& task, std::size_t i) {
  using lane = vector_lane<Isa>;
  constexpr bool streaming = lane::can_stream && requires { task.tensor.weights.write_only(); };
  constexpr std::size_t lag = 8 * floats_per_line;
  if constexpr (streaming) {
    for (; i < task.range.end && !starts_cache_line(task.tensor.weights.write_only() + i); ++i) {
      task.tensor.template apply<scalar_lane<Isa>>(task.step, i);
    }
  }
  [[maybe_unused]] std::size_t streamed = i;  // NOLINT(misc-const-correctness): if streaming
  for (; i + near_prefetch::distance < task.range.end; i += floats_per_line) {
    task.tensor.for_each_array(i + near_prefetch::distance, near_prefetch{}, streaming);
    update_line<lane>(task, i, streaming);
    if constexpr (streaming) {
      if (streamed + lag == i) {
        stream_line<lane>(task, streamed);
        streamed += floats_per_line;
      }
    }
  }
  if constexpr (streaming) {
    for (; streamed < i; streamed += floats_per_line) {
      stream_line<lane>(task, streamed);
    }
    lane::fence();
  }
  return i;
}

/// Updates storages of plain floats. Memory limits their speed, so the loop is chosen by whether
/// the call fits in cache and by the length of the stretch.
template <class Isa, class Task>
SHARDSTEP_INLINE void update_floats(const Task& task) {
  std::size_t begin = task.range.begin;
  if (task.beyond_cache) {
    begin = task.range.end - begin >= long_stretch
                ? update_long_stretch<Isa>(task, begin)
                : update_lines<vector_lane<Isa>, far_prefetch>(task, begin);
  }
  for_each_lane<Isa>(begin, task.range.end, [&]<class Lane>(std::size_t i) {
    task.tensor.template apply<Lane>(task.step, i);
  });
}

/// Updates storages that split or round floats, and any storage in scalar code. Arithmetic counts
/// as much as memory there, so one loop is enough, and it compiles faster than several.
template <class Isa, class Task>
SHARDSTEP_INLINE void update_elements(const Task& task) {
  std::size_t i = task.range.begin;
  if constexpr (vector_lane<Isa>::width > 1) {
    i = update_lines<vector_lane<Isa>, narrow_prefetch>(task, i);
  }
  for (; i < task.range.end; ++i) {
    task.tensor.template apply<scalar_lane<Isa>>(task.step, i);
  }
}

/// Updates a tensor whose states are `moment_block`s.
template <class Isa, class Task>
SHARDSTEP_INLINE void update_blocks(const Task& task) {
  constexpr std::size_t batch = 8 * moment_block::size;
  const std::size_t end = task.range.end;
  const std::size_t whole = end - (end - task.range.begin) % moment_block::size;
  for (std::size_t i = task.range.begin; i < whole; i += batch) {
    if (const std::size_t ahead = i + narrow_prefetch::distance; ahead + batch <= end) {
      for (std::size_t offset = 0; offset < batch; offset += floats_per_line) {
        task.tensor.for_each_array(ahead + offset, narrow_prefetch{});
      }
    }
    task.tensor.template apply_to_blocks<vector_lane<Isa>, batch>(
        task.step, i, whole - i < batch ? whole - i : batch);
  }
  task.tensor.template apply_to_blocks<scalar_lane<Isa>, moment_block::size>(task.step, whole,
                                                                             end - whole);
}

inline namespace list_this_rule_and_precision_in_shardstep_add_kernels {

template <class Isa, class Rule, class Precision>
void update_kernel(const update_task<Rule, Precision>& task) {
  // A copy cannot alias the buffers, so its coefficients and pointers stay in registers.
  const update_task<Rule, Precision> local = task;
  if constexpr (decltype(local.tensor)::in_blocks) {
    update_blocks<Isa>(local);
  } else if constexpr (keeps_floats<Precision> && vector_lane<Isa>::width > 1) {
    update_floats<Isa>(local);
  } else {
    update_elements<Isa>(local);
  }
}

}  // namespace list_this_rule_and_precision_in_shardstep_add_kernels

template <class Isa, class T>
void norm_kernel(const T* elements, std::size_t size, exact_sum& total) {
  using lane = vector_lane<Isa>;
  std::size_t i = 0;
  for (; i + block_size <= size; i += block_size) {
    if (const std::size_t ahead = i + page_prefetch<T>::distance; ahead + block_size <= size) {
      SHARDSTEP_DETAIL_UNROLL
      for (std::size_t offset = 0; offset < block_size; offset += cache_line_bytes / sizeof(T)) {
        page_prefetch<T>{}(elements + ahead + offset);
      }
    }
    total.add(sum_block<lane>(elements + i));
  }
  if (i < size) {
    total.add(sum_short_block<lane>(elements + i, size - i));
  }
}

template <class Isa, class From, class To>
void transfer_kernels<Isa, From, To>::convert(const From* from, To* to, index_range range) {
  for_each_lane<Isa>(range.begin, range.end,
                     [=]<class Lane>(std::size_t i) { Lane::load(from + i).store(to + i); });
}

template <class Isa, class From, class To>
void transfer_kernels<Isa, From, To>::average(const stacked_arrays<From>& from, To* to,
                                              bool accumulate, index_range range) {
  for_each_lane<Isa>(range.begin, range.end, [=]<class Lane>(std::size_t i) {
    average_lanes<Lane>(from, to, accumulate, i);
  });
}

}  // namespace shardstep::detail
