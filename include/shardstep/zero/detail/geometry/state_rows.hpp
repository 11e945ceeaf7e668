#pragma once

// Which arrays hold the states of which groups. This is arithmetic only. See "Groups of tensors" in
// docs/design-notes.md.

#include <algorithm>
#include <cstddef>
#include <tuple>
#include <vector>

#include <shardstep/core/coverage.hpp>
#include <shardstep/zero/detail/geometry/formats.hpp>
#include <shardstep/zero/detail/geometry/option_checks.hpp>
#include <shardstep/zero/detail/geometry/placement.hpp>

namespace shardstep::detail {

/// Groups share arrays: one has the first state of every rule that stores it in some width, the
/// next the second state, and so on. A group's arrays are thus consecutive. An array has room only
/// for the tensors of the groups that use it.
class state_rows {
 public:
  state_rows(const placement& places, const job_shape& job) : places_(places) {
    for (const parameter_bytes& bytes : groups_of(job)) {
      for (std::size_t state = 0; state < state_array_count(bytes); ++state) {
        if (find(bytes, state) == size()) {
          rows_.push_back({bytes, state});
        }
      }
    }
    std::ranges::sort(rows_, {}, &entry::key);
    for (const parameter_bytes& bytes : groups_of(job)) {
      groups_.push_back({find(bytes, 0), find(bytes, 0) + state_array_count(bytes)});
    }
    for (const tensor_id tensor : places.model.tensors()) {
      group_of_.push_back(group_of(job, places.model.tensor(tensor)));
    }
  }

  [[nodiscard]] std::size_t size() const { return rows_.size(); }
  [[nodiscard]] array_width width(std::size_t row) const { return state_width(rows_[row].bytes); }
  [[nodiscard]] format type(std::size_t row) const { return state_format(rows_[row].bytes); }

  [[nodiscard]] std::size_t group(tensor_id tensor) const { return group_of_[index_of(tensor)]; }
  [[nodiscard]] index_range of_group(std::size_t group) const { return groups_[group]; }
  [[nodiscard]] bool has(std::size_t row, tensor_id tensor) const {
    const index_range rows = of_group(group(tensor));
    return rows.begin <= row && row < rows.end && !places_.model.tensor(tensor).frozen;
  }

  /// Whether some group has no use for a row.
  [[nodiscard]] bool is_partial(std::size_t row) const {
    return std::ranges::any_of(
        groups_, [&](index_range rows) { return row < rows.begin || row >= rows.end; });
  }

  /// Which of this rank's positions a partial row has, in whole granules.
  [[nodiscard]] coverage covered(std::size_t row, residency held, std::size_t granule) const {
    std::vector<index_range> ranges;
    for (const tensor_id tensor : places_.model.tensors()) {
      const piece mine = places_.held_piece(held, tensor);
      if (has(row, tensor) && !mine.range.empty()) {
        ranges.push_back(places_.position_in(held, mine));
      }
    }
    std::ranges::sort(ranges, {}, &index_range::begin);
    return {ranges, granule};
  }

  /// Enough elements for that on any rank, so that all ranks have one plan. No rank has more of a
  /// bucket than its slice, nor than the bucket's tensors that use the row.
  [[nodiscard]] std::size_t most_covered(std::size_t row, residency held,
                                         std::size_t granule) const {
    std::vector<std::size_t> used(places_.buckets());
    std::size_t runs = 0;
    for (const unit_id unit : places_.model.units()) {
      bool is_in_run = false;
      for (const tensor_id tensor : places_.model.unit(unit).tensors) {
        runs += has(row, tensor) && !is_in_run ? 1U : 0U;
        is_in_run = has(row, tensor);
        used[places_.bucket_of(unit)] +=
            is_in_run ? round_up(places_.model.tensor(tensor).size(), block_size) : 0;
      }
    }
    std::size_t total = 2 * runs * (granule - block_size);
    for (std::size_t bucket = 0; bucket < used.size(); ++bucket) {
      total += places_.holds_whole(held, bucket)
                   ? used[bucket]
                   : std::min(used[bucket], places_.slice(segment::trained, bucket).size());
    }
    const std::size_t all = places_.held_before(segment::trained, held, places_.buckets());
    return round_up(std::min(total, all), granule);
  }

 private:
  struct entry {
    parameter_bytes bytes;
    std::size_t state;

    [[nodiscard]] std::tuple<std::size_t, std::size_t> key() const {
      return {state_width(bytes).bytes, state};
    }
  };

  [[nodiscard]] std::size_t find(const parameter_bytes& bytes, std::size_t state) const {
    const auto found = std::ranges::find(rows_, entry{bytes, state}.key(), &entry::key);
    return static_cast<std::size_t>(found - rows_.begin());
  }

  const placement& places_;
  std::vector<entry> rows_;
  /// The rows of each group, and the group of each tensor.
  std::vector<index_range> groups_;
  std::vector<std::size_t> group_of_;
};

}  // namespace shardstep::detail
