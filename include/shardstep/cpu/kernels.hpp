#pragma once

// Every function here is either always inlined or has the ISA in its name, at any optimisation
// level. That rules out even std::min and std::span, which the linker would share between ISAs.

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/lanes.hpp>
#include <shardstep/core/scalar_ops.hpp>
#include <shardstep/core/squared_norm.hpp>
#include <shardstep/cpu/cache.hpp>
#include <shardstep/cpu/isa.hpp>
#include <shardstep/cpu/kernel_declarations.hpp>
#include <shardstep/cpu/paired_ops.hpp>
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

/// Whether all that a step writes is bf16 or narrow integers.
template <class Precision, std::size_t StateCount>
concept packs_in_pairs =
    std::same_as<typename Precision::working, bf16> &&
    !std::same_as<typename weight_access<typename Precision::weights>::extra_type, float> &&
    (StateCount == 0 || !std::same_as<typename Precision::state, float>);

template <class Isa, bool Paired>
struct lane_choice {
  using type = vector_lane<Isa>;
};
template <class Isa>
  requires(!std::same_as<Isa, isa::scalar>)
struct lane_choice<Isa, true> {
  using type = lanes<paired_ops<typename decltype(ops_of(Isa{}))::one>>;
};

/// The ISA's lane, in pairs if that is asked for and the ISA has vectors.
template <class Isa, bool Paired>
using lane_for = typename lane_choice<Isa, Paired>::type;

/// The ISA's lane in one register, for arithmetic whose coefficients take most of the others.
template <class Isa>
using single_lane = lanes<typename decltype(ops_of(Isa{}))::one>;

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

/// Updates `Line` elements, which fill a cache line of the widest array.
template <class Lane, std::size_t Line = floats_per_line, class Task>
SHARDSTEP_INLINE void update_line(const Task& task, std::size_t i, bool deferring) {
  SHARDSTEP_DETAIL_UNROLL
  for (std::size_t offset = 0; offset < Line; offset += Lane::width) {
    task.tensor.template apply<Lane>(task.step, i + offset, deferring);
  }
}

/// Updates whole lines from `i`, and returns the index of the first element left over. Near the end
/// it prefetches the next tensor, whose address the hardware cannot foresee.
template <class Lane, std::size_t Line, class Task>
SHARDSTEP_INLINE std::size_t update_lines(const Task& task, std::size_t i) {
  const std::size_t end = task.range.end;
  const std::size_t wanted = task.ahead.bytes / cache_line_bytes * Line;
  const std::size_t distance = end - i < wanted ? end - i : wanted;
  for (; i + Line <= end; i += Line) {
    if (const std::size_t ahead = i + distance; task.ahead.level != 0) {
      if (ahead < end) {
        task.tensor.for_each_array(ahead, task.ahead);
      } else if (ahead - end < task.next_size) {
        task.next->for_each_array(ahead - end, task.ahead);
      }
    }
    update_line<Lane, Line>(task, i, false);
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

/// How many elements the streaming stores run behind the update. A load waits for an earlier store
/// to the same offset in any page, and a streaming store takes so long that the step is then three
/// times as slow on an Ice Lake. So the stores keep clear of the gradient's next loads.
template <class Half, class Gradient>
SHARDSTEP_INLINE std::size_t streaming_lag(const Half* stored, const Gradient* loaded) {
  constexpr std::size_t usual = 8 * floats_per_line;
  constexpr std::size_t page = 4096;
  constexpr std::size_t near = 1024;
  const std::size_t ahead = (reinterpret_cast<std::uintptr_t>(stored) - (usual * sizeof(Half)) -
                             reinterpret_cast<std::uintptr_t>(loaded) + (2 * cache_line_bytes)) %
                            page;
  return ahead < near ? usual + (near / sizeof(Half)) : usual;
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
  [[maybe_unused]] std::size_t lag = 0;  // NOLINT(misc-const-correctness): if streaming
  if constexpr (streaming) {
    lag = streaming_lag(task.tensor.weights.write_only(), task.tensor.gradient);
    for (; i < task.range.end && !starts_cache_line(task.tensor.weights.write_only() + i); ++i) {
      task.tensor.template apply<scalar_lane<Isa>>(task.step, i);
    }
  }
  [[maybe_unused]] std::size_t streamed = i;  // NOLINT(misc-const-correctness): if streaming
  const std::size_t distance = task.ahead.bytes / sizeof(float);
  for (; i + floats_per_line <= task.range.end; i += floats_per_line) {
    if (task.ahead.level != 0 && i + distance < task.range.end) {
      task.tensor.for_each_array(i + distance, task.ahead, streaming);
    }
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
/// the call fits in cache, where prefetching would only cost time, and by the length of the
/// stretch.
template <class Isa, class Task>
SHARDSTEP_INLINE void update_floats(const Task& task) {
  std::size_t begin = task.range.begin;
  if (task.beyond_cache) {
    begin = task.range.end - begin >= long_stretch
                ? update_long_stretch<Isa>(task, begin)
                : update_lines<vector_lane<Isa>, floats_per_line>(task, begin);
  }
  for_each_lane<Isa>(begin, task.range.end, [&]<class Lane>(std::size_t i) {
    task.tensor.template apply<Lane>(task.step, i);
  });
}

/// Updates storages that split or round floats, and any storage in scalar code. Arithmetic counts
/// as much as memory there, so one loop is enough, and it compiles faster than several.
template <class Isa, class Lane, class Task>
SHARDSTEP_INLINE void update_elements(const Task& task) {
  for (std::size_t i = task.range.begin; i < task.range.end; ++i) {
    // Pairs start at an even index of the tensor. The vector loop runs once, and leaves a tail.
    if constexpr (Lane::width > 1) {
      if (i <= task.range.begin + 1 && (!Lane::is_paired || task.step.key.starts_pair(i))) {
        i = update_lines<Lane, (Lane::is_paired ? 2 : 1) * floats_per_line>(task, i);
      }
    }
    if (i < task.range.end) {
      task.tensor.template apply<scalar_lane<Isa>>(task.step, i);
    }
  }
}

/// Updates a tensor whose states are `moment_block`s.
template <class Isa, class Lane, class Task>
SHARDSTEP_INLINE void update_blocks(const Task& task) {
  constexpr std::size_t batch = 8 * moment_block::size;
  constexpr std::size_t line = (Lane::is_paired ? 2 : 1) * floats_per_line;
  const std::size_t end = task.range.end;
  const std::size_t whole = end - (end - task.range.begin) % moment_block::size;
  for (std::size_t i = task.range.begin; i < whole; i += batch) {
    if (const std::size_t ahead = i + task.ahead.bytes / 2;
        task.ahead.level != 0 && ahead + batch <= end) {
      for (std::size_t offset = 0; offset < batch; offset += line) {
        task.tensor.for_each_array(ahead + offset, task.ahead);
      }
    }
    task.tensor.template apply_to_blocks<Lane, batch>(task.step, i,
                                                      whole - i < batch ? whole - i : batch);
  }
  task.tensor.template apply_to_blocks<scalar_lane<Isa>, moment_block::size>(task.step, whole,
                                                                             end - whole);
}

/// It is out of line because it is long, and would be compiled again for every caller.
template <class Isa, class T>
[[gnu::noinline, gnu::flatten]] void add_block(const T* block, exact_sum& total) {
  total.add(sum_block<vector_lane<Isa>>(block));
}

/// For the `size` < block_size elements that end a tensor.
template <class Isa, class T>
SHARDSTEP_DETAIL_CPU_INLINE void add_short_block(const T* elements, std::size_t size,
                                                 exact_sum& total) {
  T block[block_size] = {};
  __builtin_memcpy(block, elements, size * sizeof(T));
  add_block<Isa>(block, total);
}

/// Only a vector loop is short enough to gain by saving the call.
template <class Isa, class T>
SHARDSTEP_DETAIL_CPU_INLINE void add_block_in_loop(const T* block, exact_sum& total) {
  if constexpr (vector_lane<Isa>::width > 1) {
    total.add(sum_block<vector_lane<Isa>>(block));
  } else {
    add_block<Isa>(block, total);
  }
}

inline namespace list_this_rule_and_precision_in_shardstep_add_kernels {

template <class Isa, class Rule, class Precision>
void update_kernel(const update_task<Rule, Precision>& task) {
  // A copy cannot alias the buffers, so its coefficients and pointers stay in registers.
  const update_task<Rule, Precision> local = task;
  using lane = lane_for<Isa, packs_in_pairs<Precision, Rule::state_count>>;
  if constexpr (decltype(local.tensor)::in_blocks) {
    update_blocks<Isa, lane>(local);
  } else if constexpr (keeps_floats<Precision> && vector_lane<Isa>::width > 1) {
    update_floats<Isa>(local);
  } else {
    update_elements<Isa, lane>(local);
  }
}

/// Each block's values are made in the first-level cache, and summed there.
template <class Isa, class Rule, class Precision>
void measure_kernel(const update_task<Rule, Precision>& task, exact_sum& weights,
                    exact_sum& direction) {
  using lane = single_lane<Isa>;
  const update_task<Rule, Precision> local = task;
  const std::size_t end = local.range.end;
  const std::size_t distance = local.ahead.bytes / sizeof(float);
  alignas(cache_line_bytes) float w[block_size];
  alignas(cache_line_bytes) float u[block_size];
  for (std::size_t first = local.range.begin; first < end; first += block_size) {
    const auto measure = [&]<class Lane>(std::size_t k) {
      const Lane weight = local.tensor.weights.template load<Lane>(first + k);
      weight.store(w + k);
      local.tensor.direction(local.step, first + k, weight).store(u + k);
    };
    const std::size_t size = end - first < block_size ? end - first : block_size;
    std::size_t k = 0;
    for (; k + lane::width <= size; k += lane::width) {
      if (local.ahead.level != 0 && k % floats_per_line == 0 && first + k + distance < end) {
        local.tensor.for_each_array(first + k + distance, local.ahead, true);
      }
      measure.template operator()<lane>(k);
    }
    for (; k < size; ++k) {
      measure.template operator()<scalar_lane<Isa>>(k);
    }
    for (; k < block_size; ++k) {
      w[k] = u[k] = 0.0F;
    }
    add_block<Isa>(w, weights);
    add_block<Isa>(u, direction);
  }
}

}  // namespace list_this_rule_and_precision_in_shardstep_add_kernels

/// Prefetches the block that lies `ahead` of the one at `i`, if that is before `end`.
template <class T>
SHARDSTEP_INLINE void prefetch_block(const T* elements, std::size_t i, std::size_t end,
                                     prefetch ahead) {
  if (const std::size_t first = i + ahead.bytes / sizeof(T);
      ahead.level != 0 && first + block_size <= end) {
    SHARDSTEP_DETAIL_UNROLL
    for (std::size_t offset = 0; offset < block_size; offset += cache_line_bytes / sizeof(T)) {
      ahead(elements + first + offset);
    }
  }
}

/// Calls `body(i)` at the start of each block in [begin, end), which is whole blocks. One stream
/// keeps too few loads under way, so a long range is walked as several, side by side.
template <std::size_t Streams, class Body>
SHARDSTEP_DETAIL_CPU_INLINE void for_each_block(std::size_t begin, std::size_t end, Body body) {
  const std::size_t size = end - begin;
  const std::size_t length = size >= long_stretch ? round_up(size / Streams, block_size) : size;
  for (std::size_t first = begin; first < begin + length; first += block_size) {
    for (std::size_t i = first; i < end; i += length) {
      body(i);
    }
  }
}

template <class Isa, class T>
void norm_kernel(const T* elements, std::size_t size, prefetch ahead, exact_sum& total) {
  const std::size_t whole = size - size % block_size;
  for_each_block<4>(0, whole, [&](std::size_t i) {
    prefetch_block(elements, i, size, ahead);
    add_block_in_loop<Isa>(elements + i, total);
  });
  if (whole < size) {
    add_short_block<Isa>(elements + whole, size - whole, total);
  }
}

template <class Isa, class Weights>
void ema_kernel(const ema_update<Weights>& update, index_range range) {
  for_each_lane<Isa>(range.begin, range.end, update);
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

/// The norm is of the rounded results. When streaming, each block is made in the first-level cache,
/// and is summed there before it goes out.
template <class Isa, class From, class To>
void transfer_kernels<Isa, From, To>::average_with_norm(const average_task<From, To>& task,
                                                        index_range range, prefetch ahead,
                                                        exact_sum& total)
  requires std::same_as<To, From> || std::same_as<To, float>
{
  using lane = vector_lane<Isa>;
  using summed = lane_for<Isa, std::same_as<To, bf16>>;
  constexpr std::size_t at_once = lane::width > 1 ? 4 : 1;
  const average_task<From, To> local = task;
  const bool streaming =
      lane::can_stream && local.streaming && starts_cache_line(local.to + range.begin);
  alignas(cache_line_bytes) To staged[block_size];
  const std::size_t whole = range.end - (range.end - range.begin) % block_size;
  for_each_block<2>(range.begin, whole, [&](std::size_t i) {
    for (std::size_t array = 0; array < local.from.count; ++array) {
      prefetch_block(local.from.array(array), i, range.end, ahead);
    }
    To* const block = streaming ? staged : local.to + i;
    for (std::size_t k = 0; k < block_size; k += at_once * summed::width) {
      average_into<summed, at_once>(block + k, local.from, i + k,
                                    local.accumulate ? local.to : nullptr);
    }
    add_block_in_loop<Isa>(block, total);
    if constexpr (lane::can_stream) {
      if (streaming) {
        lane::stream_bytes(local.to + i, staged, sizeof staged);
      }
    }
  });
  if constexpr (lane::can_stream) {
    streaming ? lane::fence() : void();
  }
  if (whole < range.end) {
    for (std::size_t k = whole; k < range.end; ++k) {
      average_lanes<scalar_lane<Isa>>(local.from, local.to, local.accumulate, k);
    }
    add_short_block<Isa>(local.to + whole, range.end - whole, total);
  }
}

}  // namespace shardstep::detail
