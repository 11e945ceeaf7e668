#pragma once

// The rows that a sparse gradient lists, in the order in which every device takes them.

#include <array>
#include <concepts>
#include <cstddef>
#include <numeric>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/core/error.hpp>
#include <shardstep/steps/tensor_view.hpp>

namespace shardstep::detail {

/// An integer type that numbers rows.
template <class T>
concept row_index =
    std::integral<T> && !std::same_as<std::remove_const_t<T>, bool> && sizeof(T) <= 8;

/// The gradient's row number `place` belongs to the weights' row number `row`.
struct listed_row {
  std::size_t row;
  std::size_t place;
};

/// A checked list of rows, sorted by row and then by place. So the listings of one row form a run,
/// and are summed in the caller's order.
class row_listing {
 public:
  /// Throws unless each of `rows` is one of the `row_count` rows of the weights.
  template <row_index Index>
  row_listing(std::span<const Index> rows, std::size_t row_count) : sorted_(rows.size()) {
    for (std::size_t place = 0; place < rows.size(); ++place) {
      const auto row = +rows[place];
      if (std::cmp_less(row, 0) || std::cmp_greater_equal(row, row_count)) {
        fail("the gradient lists row ", row, " at place ", place, ", but the weights have ",
             row_count, " rows, which count from 0; leave out padding and ignored indices");
      }
      sorted_[place] = {static_cast<std::size_t>(row), place};
    }
    sort_rows_below(row_count);
  }

  [[nodiscard]] std::span<const listed_row> sorted() const { return sorted_; }

  /// Calls `visit(run)` for each run, a range of `sorted()`, that starts in `starts`.
  template <class Visit>
  void for_each_run(index_range starts, Visit visit) const {
    const auto end_of_run = [&](std::size_t k) {
      while (k > 0 && k < sorted_.size() && sorted_[k].row == sorted_[k - 1].row) {
        ++k;
      }
      return k;
    };
    for (std::size_t begin = end_of_run(starts.begin); begin < starts.end;) {
      const index_range run{begin, end_of_run(begin + 1)};
      visit(run);
      begin = run.end;
    }
  }

 private:
  /// A radix sort, which is stable and linear. A comparison sort would take longer than the step.
  void sort_rows_below(std::size_t limit) {
    constexpr unsigned digit_bits = 10;
    constexpr std::size_t radix = std::size_t{1} << digit_bits;
    std::vector<listed_row> moved(sorted_.size());
    for (std::size_t shift = 0, left = limit - 1; left != 0; shift += digit_bits, left /= radix) {
      const auto digit = [shift](listed_row listed) { return (listed.row >> shift) % radix; };
      std::array<std::size_t, radix> next{};
      for (const listed_row listed : sorted_) {
        ++next[digit(listed)];
      }
      std::exclusive_scan(next.begin(), next.end(), next.begin(), std::size_t{0});
      for (const listed_row listed : sorted_) {
        moved[next[digit(listed)]++] = listed;
      }
      sorted_.swap(moved);
    }
  }

  std::vector<listed_row> sorted_;
};

/// A sparse step's buffers. Devices sum each row's gradient in fp32, and give it to the dense
/// kernel as a tensor of its own.
template <class Precision, std::size_t StateCount>
struct sparse_view {
  using row_precision = typename Precision::template with_gradient<float>;

  weight_access<typename Precision::weights> weights;
  const typename Precision::gradient* values;
  state_access<typename Precision::state, StateCount> states;
  std::size_t width;

  /// The weights and states from element `first` on, beside a summed gradient.
  [[nodiscard]] tensor_view<row_precision, StateCount> from(std::size_t first,
                                                            const float* gradient) const {
    tensor_view<row_precision, StateCount> view{weights, gradient, states};
    if constexpr (element_type<typename Precision::weights>) {
      view.weights.values += first;
    } else {
      const auto [working, extra] = weights;
      view.weights = {working + first, extra + first};
    }
    if constexpr (std::same_as<typename Precision::state, moment_block>) {
      view.states.arrays[0] += first / moment_block::size;
    } else {
      for (std::size_t k = 0; k != StateCount; ++k) {
        view.states.arrays[k] += first;
      }
    }
    return view;
  }
};

}  // namespace shardstep::detail
