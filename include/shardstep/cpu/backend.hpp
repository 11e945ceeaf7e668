#pragma once

// The CPU's backend, which picks the active ISA's kernel and divides the work among threads.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory_resource>
#include <mutex>
#include <span>
#include <type_traits>

#include <shardstep/core/average.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/core/float_environment.hpp>
#include <shardstep/core/squared_norm.hpp>
#include <shardstep/cpu/cache.hpp>
#include <shardstep/cpu/device.hpp>
#include <shardstep/cpu/kernel_declarations.hpp>
#include <shardstep/cpu/parallel.hpp>
#include <shardstep/cpu/prefetch_tuner.hpp>
#include <shardstep/cpu/row_updater.hpp>
#include <shardstep/rules/rule.hpp>
#include <shardstep/steps/device.hpp>
#include <shardstep/steps/row_listing.hpp>
#include <shardstep/steps/step_context.hpp>
#include <shardstep/steps/tensor_list.hpp>
#include <shardstep/steps/trust_ratio.hpp>

#if !defined(SHARDSTEP_DISPATCH)
#include <shardstep/cpu/kernels.hpp>
#endif

namespace shardstep::detail {

/// Runs kernels on the CPU. Each call picks the active ISA's kernel before it divides the work
/// among threads, because picking may throw and the threads must not.
template <class Isa>
struct backend<cpu<Isa>> {
  using device_type = cpu<Isa>;

  /// A table where the device's kernels can read it.
  template <class Precision, std::size_t StateCount>
  using placed_table = tensor_table<Precision, StateCount>;
  template <class Table>
  static Table place(const device_type& /*device*/, Table table,
                     std::pmr::memory_resource* /*memory*/) {
    return table;
  }
  /// Gives a placed table the entries of one with the same tensors.
  template <class Table>
  static void rewrite(const device_type& /*device*/, Table& placed, const Table& table) {
    placed.entries = table.entries;
  }

  template <class Rule, class Precision>
  static void update(const device_type& device, const Rule& rule, const step_context& context,
                     const tensor_view<Precision, Rule::state_count>& tensor, std::size_t size) {
    const auto kernel = update_kernel_for<Rule, Precision>(device);
    in_parallel(device, size, [&](part share) {
      with_tuned_prefetch(address_of(kernel), size, 1, size < elements_beyond_cache, share,
                          [&](index_range range, prefetch ahead) {
                            kernel({{rule.at_step(context.step),
                                     static_cast<float>(context.grad_scale), key_of(context)},
                                    tensor,
                                    range,
                                    size >= elements_beyond_cache,
                                    ahead});
                          });
    });
  }

  template <class Rule, class Precision>
  static void update(const device_type& device, const Rule& rule, const step_context& context,
                     const tensor_table<Precision, Rule::state_count>& table) {
    const auto kernel = update_kernel_for<Rule, Precision>(device);
    in_parallel(device, table.gradients.blocks.padded_size(),
                [&](part share) { update_part(kernel, rule, context, table, share); });
  }

  template <class Rule, class Precision>
  static void update(const device_type& device, const Rule& rule, const step_context& context,
                     const tensor_table<Precision, Rule::state_count>& table, part share) {
    const default_float_environment mode;
    update_part(update_kernel_for<Rule, Precision>(device), rule, context, table, share);
  }

  /// The elements, where the host can read them.
  template <class T>
  static std::span<const T> on_host(const device_type& /*device*/, std::span<const T> elements) {
    return elements;
  }

  template <class Rule, class Precision>
  static void update_rows(const device_type& device, const Rule& rule, const step_context& context,
                          const sparse_view<Precision, Rule::state_count>& tensor,
                          const row_listing& listing) {
    const row_updater<Rule, Precision> updater{
        update_kernel_for<Rule, typename Precision::template with_gradient<float>>(device),
        average_kernel_for<typename Precision::gradient, float>(device), tensor, listing};
    const std::size_t size = listing.sorted().size() * tensor.width;
    in_parallel(device, size, [&](part share) {
      const index_range mine = share.of(size);
      updater.run(rule, context, {mine.begin / tensor.width, mine.end / tensor.width});
    });
  }

  /// Adds the norms of each of the table's entries to its place in `norms`.
  template <class Rule, class Precision>
  static void measure(const device_type& device, const Rule& rule, const step_context& context,
                      const tensor_table<Precision, Rule::state_count>& table,
                      std::span<trust_norms> norms) {
    const auto kernel =
        pick(device, []<class I>(I /*isa*/) { return &measure_kernel<I, Rule, Precision>; });
    std::mutex adding;
    const auto add_norms = [&](std::size_t index, const update_task<Rule, Precision>& task) {
      // NOLINTBEGIN(misc-const-correctness): the kernel adds to them
      exact_sum weights;
      exact_sum direction;
      // NOLINTEND(misc-const-correctness)
      kernel(task, weights, direction);
      const std::scoped_lock lock(adding);
      norms[index].weights += squared_norm(weights);
      norms[index].direction += squared_norm(direction);
    };
    // Each thread takes the stretches of its share from the last to the first, so that the cache
    // holds those with which its update begins.
    constexpr std::size_t stretches = 8;
    in_parallel(device, table.gradients.blocks.padded_size(), [&](part share) {
      for (std::size_t left = stretches; left > 0; --left) {
        const part stretch{(share.index * stretches) + left - 1, share.count * stretches};
        for_each_task(address_of(kernel), rule, context, table, stretch, add_norms);
      }
    });
  }

  template <class Weights>
  static void update_ema(const device_type& device, const ema_update<Weights>& update,
                         std::size_t size) {
    const auto kernel = pick(device, []<class I>(I /*isa*/) { return &ema_kernel<I, Weights>; });
    in_parallel(device, size, [&](part share) { kernel(update, share.of(size)); });
  }

  template <class T>
  static squared_norm sum_squares(const device_type& device, std::span<const T> elements) {
    const auto kernel = norm_kernel_for<T>(device);
    return sum_in_parallel(device, elements.size(), [&](part share) {
      exact_sum sum;
      with_tuned_prefetch(address_of(kernel), elements.size(), 1,
                          elements.size() < elements_beyond_cache, share,
                          [&](index_range range, prefetch ahead) {
                            kernel(elements.data() + range.begin, range.size(), ahead, sum);
                          });
      return squared_norm(sum);
    });
  }

  template <class T>
  static squared_norm sum_squares(const device_type& device, const span_list<T>& arrays) {
    const auto kernel = norm_kernel_for<std::remove_const_t<T>>(device);
    return sum_in_parallel(device, arrays.blocks.padded_size(),
                           [&](part share) { return sum_part(kernel, arrays, share); });
  }

  template <class T>
  static squared_norm sum_squares(const device_type& device, const span_list<T>& arrays,
                                  part share) {
    const default_float_environment mode;
    return sum_part(norm_kernel_for<std::remove_const_t<T>>(device), arrays, share);
  }

  template <class From, class To>
  static void convert(const device_type& device, const From* from, To* to, std::size_t size) {
    const auto kernel =
        pick(device, []<class I>(I /*isa*/) { return &transfer_kernels<I, From, To>::convert; });
    in_parallel(device, size, [&](part share) { kernel(from, to, share.of(size)); });
  }

  /// Stores the mean of the arrays in `to`, or with `accumulate` adds it to what is there.
  template <class From, class To>
  static void average(const device_type& device, const stacked_arrays<From>& from, std::span<To> to,
                      bool accumulate) {
    const auto kernel = average_kernel_for<From, To>(device);
    in_parallel(device, to.size(),
                [&](part share) { kernel(from, to.data(), accumulate, share.of(to.size())); });
  }

  /// Averages the `pieces` of the task's arrays, and returns the norm of the results.
  template <class From, class To>
  static squared_norm average_with_norm(const device_type& device,
                                        const average_task<From, To>& task,
                                        const block_sequence& pieces) {
    const auto kernel = pick(device, []<class I>(I /*isa*/) {
      return &transfer_kernels<I, From, To>::average_with_norm;
    });
    return sum_in_parallel(device, pieces.padded_size(), [&](part share) {
      exact_sum sum;
      // However little there is, other cores wrote most of it.
      for_each_tuned(address_of(kernel), pieces, false, share,
                     [&](std::size_t index, index_range range, prefetch ahead) {
                       const std::size_t first = pieces.spans()[index].begin;
                       kernel(task, {first + range.begin, first + range.end}, ahead, sum);
                     });
      return squared_norm(sum);
    });
  }

  template <class T>
  static void zero(const device_type& device, std::span<T> elements) {
    in_parallel(device, elements.size(), [&](part share) {
      const index_range range = share.of(elements.size());
      fill_with_zero(elements.subspan(range.begin, range.size()));
    });
  }

  template <class T>
  static void zero(const device_type& device, const span_list<T>& arrays) {
    in_parallel(device, arrays.blocks.padded_size(), [&](part share) {
      arrays.for_each_in(share, [](std::span<T> array) { fill_with_zero(array); });
    });
  }

 private:
  template <class T>
  static void fill_with_zero(std::span<T> array) {
    if (!array.empty()) {
      std::memset(static_cast<void*>(array.data()), 0, array.size_bytes());
    }
  }

  template <class Kernel>
  static std::uintptr_t address_of(Kernel* kernel) {
    return reinterpret_cast<std::uintptr_t>(kernel);
  }

  /// Calls `visit(array, range within it, prefetch)` for each stretch that belongs to `share`.
  template <class Visit>
  static void for_each_tuned(std::uintptr_t kernel, const block_sequence& arrays, bool in_cache,
                             part share, Visit visit) {
    with_tuned_prefetch(kernel, arrays.padded_size(), arrays.spans().size(), in_cache, share,
                        [&](index_range stretch, prefetch ahead) {
                          arrays.for_each_in(stretch, [&](std::size_t index, index_range range) {
                            visit(index, range, ahead);
                          });
                        });
  }

  /// `kernel_of(isa)` for the device's active ISA.
  template <class KernelOf>
  static auto pick(const device_type& device, KernelOf kernel_of) {
    return [&, active = device.active_isa()]<class... Isas>(isa_list<Isas...> /*built*/) {
      decltype(kernel_of(isa::scalar{})) kernel = nullptr;
      ((kernel = Isas::id == active ? kernel_of(Isas{}) : kernel), ...);
      return kernel;
    }(typename Isa::candidates{});
  }

  template <class Rule, class Precision>
  static auto update_kernel_for(const device_type& device) {
    return pick(device, []<class I>(I /*isa*/) { return &update_kernel<I, Rule, Precision>; });
  }

  template <class From, class To>
  static auto average_kernel_for(const device_type& device) {
    return pick(device, []<class I>(I /*isa*/) { return &transfer_kernels<I, From, To>::average; });
  }

  template <class T>
  static auto norm_kernel_for(const device_type& device) {
    return pick(device, []<class I>(I /*isa*/) { return &norm_kernel<I, T>; });
  }

  template <class Kernel, class Rule, class Table>
  static void update_part(Kernel kernel, const Rule& rule, const step_context& context,
                          const Table& table, part share) {
    for_each_task(address_of(kernel), rule, context, table, share,
                  [&](std::size_t /*index*/, const auto& task) { kernel(task); });
  }

  /// Calls `visit(entry's index, task)` for each stretch of a table that belongs to `share`.
  template <class Rule, class Precision, class Visit>
  static void for_each_task(std::uintptr_t kernel, const Rule& rule, const step_context& context,
                            const tensor_table<Precision, Rule::state_count>& table, part share,
                            Visit visit) {
    // Neighbours usually share their factors and their step, and with them the coefficients.
    tensor_factors factors;
    std::int64_t missed_steps = 0;
    update_of<Rule> update = rule.at_step(context.step);
    const block_sequence& blocks = table.gradients.blocks;
    const bool beyond_cache = blocks.padded_size() >= elements_beyond_cache;
    for_each_tuned(
        kernel, blocks, !beyond_cache, share,
        [&](std::size_t index, index_range range, prefetch ahead) {
          const auto& entry = table.entries[index];
          if (entry.is_idle) {
            return;
          }
          if (entry.factors != factors || entry.missed_steps != missed_steps) {
            factors = entry.factors;
            missed_steps = entry.missed_steps;
            update = with_factors(rule, factors).at_step(context.step - missed_steps);
          }
          const bool last = index + 1 == table.entries.size();
          visit(index, update_task<Rule, Precision>{{update, static_cast<float>(context.grad_scale),
                                                     key_of(context, entry.origin)},
                                                    entry.view,
                                                    range,
                                                    beyond_cache,
                                                    ahead,
                                                    last ? nullptr : &table.entries[index + 1].view,
                                                    last ? 0 : blocks.spans()[index + 1].size()});
        });
  }

  /// Starts loading array `index`, if there is one, up to where the kernel's own prefetch begins.
  /// In a list of small tensors the hardware cannot foresee where the next one starts.
  template <class T>
  [[gnu::always_inline]] static void prefetch_start(const span_list<T>& arrays, std::size_t index,
                                                    prefetch ahead) {
    if (index < arrays.starts.size()) {
      const std::size_t size =
          std::min(arrays.blocks.spans()[index].size(), ahead.bytes / sizeof(T));
      for (std::size_t i = 0; i < size; i += cache_line_bytes / sizeof(T)) {
        ahead(arrays.starts[index] + i);
      }
    }
  }

  template <class Kernel, class T>
  static squared_norm sum_part(Kernel kernel, const span_list<T>& arrays, part share) {
    exact_sum sum;
    for_each_tuned(address_of(kernel), arrays.blocks,
                   arrays.blocks.padded_size() < elements_beyond_cache, share,
                   [&](std::size_t index, index_range range, prefetch ahead) {
                     prefetch_start(arrays, index + 2, ahead);
                     kernel(arrays.starts[index] + range.begin, range.size(), ahead, sum);
                   });
    return squared_norm(sum);
  }

  template <class SumPart>
  static squared_norm sum_in_parallel(const device_type& device, std::size_t size,
                                      const SumPart& sum_of) {
    squared_norm total;
    std::mutex adding;
    in_parallel(device, size, [&](part share) {
      const squared_norm sum = sum_of(share);
      const std::scoped_lock lock(adding);
      total += sum;  // Exact, so the order of arrival does not matter.
    });
    return total;
  }
};

}  // namespace shardstep::detail
