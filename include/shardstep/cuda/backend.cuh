#pragma once

// The GPU's backend, which launches the kernels of steps, norms and conversions.

#include <cstddef>
#include <memory_resource>
#include <span>
#include <vector>

#include <shardstep/core/average.hpp>
#include <shardstep/core/squared_norm.hpp>
#include <shardstep/cuda/check.cuh>
#include <shardstep/cuda/device.cuh>
#include <shardstep/cuda/device_table.cuh>
#include <shardstep/cuda/measure_kernel.cuh>
#include <shardstep/cuda/memory.cuh>
#include <shardstep/cuda/norm_kernel.cuh>
#include <shardstep/cuda/row_kernel.cuh>
#include <shardstep/cuda/transfer_kernels.cuh>
#include <shardstep/cuda/update_kernel.cuh>
#include <shardstep/steps/device.hpp>
#include <shardstep/steps/row_listing.hpp>
#include <shardstep/steps/step_context.hpp>
#include <shardstep/steps/tensor_list.hpp>
#include <shardstep/steps/trust_ratio.hpp>

namespace shardstep::detail {

/// Calls `launch(totals)` with as many zeroed sums in scratch memory as `results` has, and waits
/// for them.
template <class Launch>
void wait_for_sums(cudaStream_t stream, std::span<exact_sum> results, Launch launch) {
  const auto totals = scratch_array<exact_sum>(stream, results.size());
  check_cuda(cudaMemsetAsync(totals.get(), 0, results.size_bytes(), stream), "cudaMemsetAsync");
  launch(totals.get());
  copy_now(stream, totals.get(), results.data(), results.size());
}

template <element_type T, class Tensors>
squared_norm wait_for_sum_squares(cudaStream_t stream, const Tensors& tensors) {
  exact_sum sum;
  wait_for_sums(stream, {&sum, 1},
                [&](exact_sum* total) { launch_norm<T>(stream, tensors, total); });
  return squared_norm(sum);
}

/// Whatever gives no norm, writes no table and lists no rows only queues work.
template <>
struct backend<cuda> {
  using device_type = cuda;

  template <class Precision, std::size_t StateCount>
  using placed_table = device_table<Precision, StateCount>;
  template <class Precision, std::size_t StateCount>
  static placed_table<Precision, StateCount> place(const cuda& device,
                                                   const tensor_table<Precision, StateCount>& table,
                                                   std::pmr::memory_resource* memory) {
    return {device, table, memory};
  }
  template <class Precision, std::size_t StateCount>
  static void rewrite(const cuda& device, const placed_table<Precision, StateCount>& placed,
                      const tensor_table<Precision, StateCount>& table) {
    placed.rewrite(device, table);
  }

  template <class Rule, class Precision>
  static void update(const cuda& device, const Rule& rule, const step_context& context,
                     const device_table<Precision, Rule::state_count>& table) {
    launch_update<Precision>(device.stream, rule, table.tensors(), host_schedule{context});
  }

  template <class Rule, class Precision>
  static void update(const cuda& device, const Rule& rule, const step_context& context,
                     const tensor_view<Precision, Rule::state_count>& tensor, std::size_t size) {
    using entry = typename tensor_table<Precision, Rule::state_count>::entry;
    if (size > 0) {
      check_reachable(tensor);
    }
    launch_update<Precision>(device.stream, rule, one_tensor<entry>::of({tensor, {}}, size),
                             host_schedule{context});
  }

  template <class Rule, class Precision, std::size_t StateCount, class... Part>
  static void update(const cuda& /*device*/, const Rule& /*rule*/, const step_context& /*context*/,
                     const tensor_table<Precision, StateCount>& /*table*/, Part... /*share*/) {
    static_assert(!update_rule<Rule>, "shardstep: put the list in a cuda_tensor_list first");
  }

  /// A copy of elements that are in any kind of memory. It waits for the stream.
  template <class T>
  static std::vector<T> on_host(const cuda& device, std::span<const T> elements) {
    std::vector<T> copy(elements.size());
    copy_now(device.stream, elements.data(), copy.data(), copy.size());
    return copy;
  }

  template <class Rule, class Precision>
  static void update_rows(const cuda& device, const Rule& rule, const step_context& context,
                          const sparse_view<Precision, Rule::state_count>& tensor,
                          const row_listing& listing) {
    check_reachable(tensor.from(0, nullptr));
    check_reachable(tensor.values);
    launch_row_update(device.stream, rule, context, tensor, listing);
  }

  template <class Rule, class Precision>
  static void measure(const cuda& device, const Rule& rule, const step_context& context,
                      const tensor_table<Precision, Rule::state_count>& table,
                      std::span<trust_norms> norms) {
    if (norms.empty()) {
      return;
    }
    std::vector<exact_sum> sums(2 * norms.size());
    wait_for_sums(device.stream, sums, [&](exact_sum* totals) {
      for (std::size_t i = 0; i < norms.size(); ++i) {
        const std::size_t size = table.gradients.blocks.spans()[i].size();
        if (const auto& entry = table.entries[i]; size > 0 && !entry.is_idle) {
          check_reachable(entry.view);
          launch_measure<Precision>(device.stream, rule, context, entry, size, totals + (2 * i));
        }
      }
    });
    for (std::size_t i = 0; i < norms.size(); ++i) {
      norms[i].weights += squared_norm(sums[2 * i]);
      norms[i].direction += squared_norm(sums[(2 * i) + 1]);
    }
  }

  template <class Weights>
  static void update_ema(const cuda& device, const ema_update<Weights>& update, std::size_t size) {
    launch_elementwise(device.stream, ema_elements<Weights>{update}, size);
  }

  template <class T>
  static squared_norm sum_squares(const cuda& device, std::span<const T> elements) {
    if (!elements.empty()) {
      check_reachable(elements.data());
    }
    return wait_for_sum_squares<T>(device.stream,
                                   one_tensor<const T*>::of(elements.data(), elements.size()));
  }

  template <class T, class... Part>
  static squared_norm sum_squares(const cuda& /*device*/, const span_list<T>& /*arrays*/,
                                  Part... /*share*/) {
    static_assert(sizeof(T) == 0, "shardstep: put the list in a cuda_tensor_list first");
    return {};
  }

  template <class From, class To>
  static void convert(const cuda& device, const From* from, To* to, std::size_t size) {
    if (size > 0) {
      check_reachable(from);
      check_reachable(to);
    }
    launch_elementwise(device.stream, convert_elements<From, To>{from, to}, size);
  }

  template <class From, class To>
  static void average(const cuda& device, const stacked_arrays<From>& from, std::span<To> to,
                      bool accumulate) {
    launch_elementwise(device.stream, average_elements<From, To>{from, to.data(), accumulate},
                       to.size());
  }

  template <class T>
  static void zero(const cuda& device, std::span<T> elements) {
    if (!elements.empty()) {
      check_cuda(cudaMemsetAsync(elements.data(), 0, elements.size_bytes(), device.stream),
                 "cudaMemsetAsync");
    }
  }
};

}  // namespace shardstep::detail
