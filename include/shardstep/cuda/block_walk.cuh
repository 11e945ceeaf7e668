#pragma once

// How kernels find their elements. Tensors are laid end to end in blocks of `block_size`, a group
// (a CUDA thread block) takes a tile of consecutive blocks, and a warp takes one block at a time.

#include <cstddef>

#include <shardstep/core/attributes.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/cuda/launch.cuh>
#include <shardstep/cuda/thread_ops.cuh>

namespace shardstep::detail {

/// A kernel's arguments for one tensor, and where its blocks lie among those of all tensors.
template <class Tensor>
struct placed {
  Tensor tensor;
  std::size_t size;
  std::size_t first_block;

  /// The index in the tensor at which `block` starts. `size_of` gives its number of elements.
  [[nodiscard]] SHARDSTEP_INLINE std::size_t start_of(std::size_t block) const {
    return (block - first_block) * block_size;
  }
  [[nodiscard]] SHARDSTEP_INLINE unsigned size_of(std::size_t block) const {
    const std::size_t left = size - start_of(block);
    return static_cast<unsigned>(left < block_size ? left : block_size);
  }
};

/// One tensor, passed to the kernel by value.
template <class Tensor>
struct one_tensor {
  using tensor_type = Tensor;

  placed<Tensor> only;
  std::size_t blocks;

  static one_tensor of(const Tensor& tensor, std::size_t size) {
    return {{tensor, size, 0}, divide_up(size, block_size)};
  }
  [[nodiscard]] SHARDSTEP_INLINE const placed<Tensor>& find(std::size_t /*block*/) const {
    return only;
  }
};

/// Any number of tensors, none of them empty, in a table in device memory.
template <class Tensor>
struct many_tensors {
  using tensor_type = Tensor;

  const placed<Tensor>* table;
  std::size_t count;
  std::size_t blocks;

  [[nodiscard]] SHARDSTEP_INLINE const placed<Tensor>& find(std::size_t block) const {
    std::size_t low = 0;
    for (std::size_t high = count; high - low > 1;) {
      const std::size_t middle = low + (high - low) / 2;
      if (table[middle].first_block <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return table[low];
  }
};

/// One thread's share of a block that starts at index `start`, as `body.operator()<Lane>(i)`. A
/// warp covers one contiguous range either way: a vector for each thread if `aligned`, else one
/// element. Beside 16-bit arrays, a thread takes its vector of floats in two accesses.
template <class VectorLane, class Body>
SHARDSTEP_INLINE void walk_block(unsigned thread, std::size_t start, unsigned size, bool aligned,
                                 const Body& body) {
  constexpr auto width = static_cast<unsigned>(VectorLane::width);
  const unsigned in_warp = thread % threads_per_warp;
  const unsigned in_vectors = aligned ? size - size % width : 0;
  for (unsigned i = in_warp * width; i < in_vectors; i += threads_per_warp * width) {
    body.template operator()<VectorLane>(start + i);
  }
  for (unsigned i = in_vectors + in_warp; i < size; i += threads_per_warp) {
    body.template operator()<gpu_scalar_lane>(start + i);
  }
}

inline constexpr unsigned warps_per_group = threads_per_group / threads_per_warp;

}  // namespace shardstep::detail
