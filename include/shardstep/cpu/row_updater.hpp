#pragma once

// One thread's share of a sparse step, which runs the dense kernels on one row at a time.

#include <concepts>
#include <cstddef>
#include <span>

#include <shardstep/core/average.hpp>
#include <shardstep/core/blocks.hpp>
#include <shardstep/cpu/cache.hpp>
#include <shardstep/cpu/kernel_declarations.hpp>
#include <shardstep/steps/row_listing.hpp>
#include <shardstep/steps/step_context.hpp>

namespace shardstep::detail {

template <class Rule, class Precision>
struct row_updater {
  using gradient = typename Precision::gradient;
  using task = update_task<Rule, typename Precision::template with_gradient<float>>;

  /// A wider row is taken in pieces, whose sums stay in the first-level cache.
  static constexpr std::size_t piece_size = 4 * block_size;
  /// The hardware cannot foresee the rows, so the start of each is fetched so many rows early.
  static constexpr std::size_t rows_ahead = 8;
  static constexpr std::size_t elements_ahead = 8 * floats_per_line;

  void (*update)(const task&);
  void (*average)(const stacked_arrays<gradient>&, float*, bool, index_range);
  sparse_view<Precision, Rule::state_count> tensor;
  const row_listing& listing;

  /// Updates the rows whose runs start in `starts`.
  void run(const Rule& rule, const step_context& context, index_range starts) const {
    const std::span<const listed_row> sorted = listing.sorted();
    const update_of<Rule> coefficients = rule.at_step(context.step);
    alignas(cache_line_bytes) float sums[piece_size];
    listing.for_each_run(starts, [&](index_range run) {
      if (run.end + rows_ahead < sorted.size()) {
        prefetch_row(sorted[run.end + rows_ahead]);
      }
      for_each_chunk({0, tensor.width}, piece_size, [&](index_range columns) {
        const std::size_t first = (sorted[run.begin].row * tensor.width) + columns.begin;
        update({{coefficients, static_cast<float>(context.grad_scale),
                 key_of(context, {.first_index = first})},
                tensor.from(first, summed(sorted.subspan(run.begin, run.size()), columns, sums)),
                {0, columns.size()}});
      });
    });
  }

 private:
  [[nodiscard]] const gradient* values_of(listed_row listed) const {
    return tensor.values + (listed.place * tensor.width);
  }

  /// The sum of some columns of a run's rows, which is in `sums` unless it exists already.
  const float* summed(std::span<const listed_row> run, index_range columns, float* sums) const {
    if constexpr (std::same_as<gradient, float>) {
      if (run.size() == 1) {
        return values_of(run[0]) + columns.begin;
      }
    }
    for (std::size_t k = 0; k < run.size(); ++k) {
      // The mean of one array is that array.
      average({values_of(run[k]) + columns.begin, 0, 1}, sums, k > 0, {0, columns.size()});
    }
    return sums;
  }

  [[gnu::always_inline]] void prefetch_row(listed_row listed) const {
    constexpr prefetch fetch{.level = 1};
    const auto row = tensor.from(listed.row * tensor.width, nullptr);
    for (std::size_t i = 0; i < tensor.width && i < elements_ahead; i += floats_per_line) {
      row.weights.for_each_array(i, fetch, false);
      row.states.for_each_array(i, fetch);
      fetch(values_of(listed) + i);
    }
  }
};

}  // namespace shardstep::detail
