#pragma once

// The GPU kernel for a sum of squares.

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/squared_norm.hpp>
#include <shardstep/cuda/block_walk.cuh>

namespace shardstep::detail {

// A norm reads a source of values, which has `load<Lane>(i)` and `aligned()`.

template <element_type T>
struct stored_values {
  const T* elements;

  [[nodiscard]] SHARDSTEP_INLINE bool aligned() const { return is_vector_aligned(elements); }
  template <class Lane>
  [[nodiscard]] SHARDSTEP_INLINE Lane load(std::size_t i) const {
    return Lane::load(elements + i);
  }
};

/// An array stands for its elements, and an entry of a `tensor_table` for its gradient.
template <class Tensor>
SHARDSTEP_INLINE decltype(auto) source_of(const Tensor& tensor) {
  if constexpr (std::is_pointer_v<Tensor>) {
    return stored_values<std::remove_cvref_t<decltype(*tensor)>>{tensor};
  } else if constexpr (requires { tensor.origin; }) {
    return source_of(tensor.view.gradient);
  } else {
    return tensor;
  }
}

/// Adds the squares of the values of `Tensors` to `*total`, in the order of `sum_block`, so with
/// the same bits as on a CPU. Integer atomics are exact, so the order of groups does not matter.
/// `T` is the narrowest type that it reads.
template <element_type T, class Tensors>
struct norm_body {
  using lane = gpu_vector_lane<T>;
  static constexpr unsigned columns = 32;
  static constexpr auto width = static_cast<unsigned>(lane::width);
  static constexpr unsigned threads_per_block = columns / width;
  static constexpr unsigned blocks_per_tile = threads_per_group / threads_per_block;

  struct shared {
    alignas(access_bytes) float column_sums[blocks_per_tile][columns];
    /// Whether a thread's columns held anything but zeros. Their sums cannot tell, since the square
    /// of a tiny value is zero too.
    bool has_values[blocks_per_tile][threads_per_block];
    exact_sum totals[blocks_per_tile];
  };

  Tensors tensors;
  exact_sum* total;

  [[nodiscard]] SHARDSTEP_INLINE std::size_t tiles() const {
    return divide_up(tensors.blocks, blocks_per_tile);
  }

  template <class Group>
  SHARDSTEP_INLINE void operator()(const Group& group, shared& memory) const {
    group.each_thread([&](unsigned thread) {
      if (thread < blocks_per_tile) {
        memory.totals[thread] = exact_sum{};
      }
    });
    for (std::size_t tile = group.index(); tile < tiles(); tile += group.count()) {
      const std::size_t first = tile * blocks_per_tile;
      group.each_thread([&](unsigned thread) {
        if (const unsigned b = thread / threads_per_block; first + b < tensors.blocks) {
          const unsigned column = thread % threads_per_block * width;
          memory.has_values[b][thread % threads_per_block] =
              sum_columns(block_at(first + b), column, &memory.column_sums[b][column]);
        }
      });
      group.each_thread([&](unsigned thread) {
        if (thread < blocks_per_tile && first + thread < tensors.blocks &&
            any_of(memory.has_values[thread])) {
          memory.totals[thread].add(fold(memory.column_sums[thread], first + thread));
        }
      });
    }
    group.each_thread([&](unsigned thread) {
      if (thread < counters) {
        std::uint64_t sum = 0;
        for (exact_sum& partial : memory.totals) {
          sum += counter(partial, thread);
        }
        if (sum != 0) {
          group.atomic_add(&counter(*total, thread), sum);
        }
      }
    });
  }

 private:
  struct block {
    decltype(source_of(std::declval<const typename Tensors::tensor_type&>())) source;
    std::size_t start;
    unsigned size;
  };

  static constexpr unsigned counters = exact_sum::digit_count + 2;

  SHARDSTEP_INLINE static std::uint64_t& counter(exact_sum& sum, unsigned index) {
    if (index < exact_sum::digit_count) {
      return sum.digits[index];
    }
    return index == exact_sum::digit_count ? sum.infinite_blocks : sum.nan_blocks;
  }

  [[nodiscard]] SHARDSTEP_INLINE block block_at(std::size_t index) const {
    const auto& found = tensors.find(index);
    return {source_of(found.tensor), found.start_of(index), found.size_of(index)};
  }

  SHARDSTEP_INLINE static bool any_of(const bool (&flags)[threads_per_block]) {
    bool any = false;
    for (const bool flag : flags) {
      any |= flag;
    }
    return any;
  }

  /// Stores the sums of the `width` columns from `column`. Returns false if they are all zeros.
  SHARDSTEP_INLINE static bool sum_columns(block from, unsigned column, float* sums) {
    if (from.size == block_size && from.source.aligned()) {
      return sum_rows<lane>(from, column, block_size / columns, 1.0F, sums);
    }
    bool has_values = false;
    for (unsigned k = 0; k < width; ++k) {
      has_values |= sum_column(from, column + k, 1.0F, sums + k);
    }
    return has_values;
  }

  SHARDSTEP_INLINE static bool sum_column(block from, unsigned column, float scale, float* sum) {
    const unsigned rows = (from.size + columns - 1 - column) / columns;
    return sum_rows<gpu_scalar_lane>(from, column, rows, scale, sum);
  }

  template <class Lane>
  SHARDSTEP_INLINE static bool sum_rows(block from, unsigned column, unsigned rows, float scale,
                                        float* sums) {
    Lane sum = 0.0F;
    typename Lane::bits_type seen = 0U;
    for (unsigned row = 0; row < rows; ++row) {
      Lane x = from.source.template load<Lane>(from.start + column + row * columns);
      seen = seen | x.bits();
      if (scale != 1.0F) {
        x *= scale;
      }
      sum += x * x;
    }
    sum.store(sums);
    return (seen & float_magnitude_mask).largest() != 0;
  }

  /// A block's sum from its columns' sums, which are worked out again if they left float's range.
  SHARDSTEP_INLINE block_sum fold(float* sums, std::size_t index) const {
    const float sum = sum_by_halves(sums);
    const int shift = rescue_shift(sum);
    if (shift == 0) {
      return {sum, 0};
    }
    const block from = block_at(index);
    for (unsigned column = 0; column < columns; ++column) {
      sum_column(from, column, power_of_two(shift), &sums[column]);
    }
    return {sum_by_halves(sums), shift};
  }

  SHARDSTEP_INLINE static float sum_by_halves(const float* sums) {
    using half_row = lanes<gpu_vector_ops<columns / 2>>;
    return (half_row::load(sums) + half_row::load(sums + columns / 2)).sum_by_halves();
  }
};

template <element_type T, class Tensors>
void launch_norm(cudaStream_t stream, const Tensors& tensors, exact_sum* total) {
  // Enough groups to fill any GPU, and few enough that their atomics cost nothing.
  constexpr std::size_t groups = 4096;
  const norm_body<T, Tensors> body{tensors, total};
  launch_tiles(stream, body.tiles(), body, groups);
}

}  // namespace shardstep::detail
