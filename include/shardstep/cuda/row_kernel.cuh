#pragma once

// A sparse step on a GPU. One kernel sums each row's gradient, and the dense kernel then updates
// the rows as a list of small tensors.

#include <cstddef>
#include <span>
#include <vector>

#include <shardstep/core/attributes.hpp>
#include <shardstep/cuda/memory.cuh>
#include <shardstep/cuda/transfer_kernels.cuh>
#include <shardstep/cuda/update_kernel.cuh>
#include <shardstep/steps/row_listing.hpp>
#include <shardstep/steps/tensor_list.hpp>

namespace shardstep::detail {

/// Row r of `sums` becomes the sum of the rows of `values` that `runs[r]` of `sorted` names.
template <class Gradient>
struct sum_row_elements {
  using lane = gpu_vector_lane<Gradient>;

  const Gradient* values;
  const listed_row* sorted;
  const index_range* runs;
  std::size_t width;
  float* sums;

  [[nodiscard]] bool aligned() const {
    return is_vector_aligned(values) && width % lane::width == 0;
  }

  template <class Lane>
  SHARDSTEP_INLINE void operator()(std::size_t i) const {
    const index_range run = runs[i / width];
    const Gradient* const column = values + (i % width);
    Lane sum = Lane::load(column + (sorted[run.begin].place * width));
    for (std::size_t k = run.begin + 1; k < run.end; ++k) {
      sum += Lane::load(column + (sorted[k].place * width));
    }
    sum.store(sums + i);
  }
};

/// A copy in scratch memory. It waits for the stream, so `elements` need not outlive the call.
template <class T>
auto scratch_copy(cudaStream_t stream, std::span<const T> elements) {
  auto copy = scratch_array<T>(stream, elements.size());
  copy_now(stream, elements.data(), copy.get(), elements.size());
  return copy;
}

template <class Rule, class Precision>
void launch_row_update(cudaStream_t stream, const Rule& rule, const step_context& context,
                       const sparse_view<Precision, Rule::state_count>& tensor,
                       const row_listing& listing) {
  using row_precision = typename Precision::template with_gradient<float>;
  using entry = typename tensor_table<row_precision, Rule::state_count>::entry;
  const std::size_t width = tensor.width;
  const std::size_t blocks_per_row = divide_up(width, block_size);

  std::vector<index_range> runs;
  listing.for_each_run({0, listing.sorted().size()}, [&](index_range run) { runs.push_back(run); });
  const auto sums = scratch_array<float>(stream, runs.size() * width);
  std::vector<placed<entry>> rows(runs.size());
  for (std::size_t r = 0; r < runs.size(); ++r) {
    const std::size_t first = listing.sorted()[runs[r].begin].row * width;
    rows[r] = {{tensor.from(first, sums.get() + (r * width)), {}, {.first_index = first}},
               width,
               r * blocks_per_row};
  }

  const auto placed_listing = scratch_copy(stream, listing.sorted());
  const auto placed_runs = scratch_copy<index_range>(stream, runs);
  const auto table = scratch_copy<placed<entry>>(stream, rows);
  launch_elementwise(stream,
                     sum_row_elements<typename Precision::gradient>{
                         tensor.values, placed_listing.get(), placed_runs.get(), width, sums.get()},
                     runs.size() * width);
  launch_update<row_precision>(
      stream, rule, many_tensors<entry>{table.get(), rows.size(), rows.size() * blocks_per_row},
      host_schedule{context});
}

}  // namespace shardstep::detail
