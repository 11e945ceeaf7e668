#pragma once

// Where each tensor lies, and which rank owns which of its elements. This is arithmetic only.
// See "Placement" in docs/design-notes.md.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/zero/layout.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/stage.hpp>

namespace shardstep::detail {

/// A unit is three flat segments, so that frozen tensors take no space in gradients or states, and
/// so that each segment has one element type.
enum class segment : std::uint8_t { trained, frozen, frozen_fp32 };
inline constexpr std::array all_segments{segment::trained, segment::frozen, segment::frozen_fp32};

/// A bucket is what is sliced among the ranks and sent at once. Bucket 0 is the resident units, end
/// to end, and each other unit is one by itself.
inline constexpr std::size_t resident_bucket = 0;

/// How much of an array over the model a rank holds.
enum class residency : std::uint8_t { own_slices, own_slices_and_resident, everything };

/// Each tensor starts on a block boundary. Each segment of a bucket is padded to the same number of
/// blocks for every rank, and a rank's share of it is its slice.
class placement {
 public:
  placement(layout described, zero_stage chosen_stage, std::size_t own_rank, std::size_t ranks,
            const bucket_options& chosen)
      : model(std::move(described)),
        stage(chosen_stage),
        rank(own_rank),
        world_size(ranks),
        options(chosen) {
    place_units();
  }

  [[nodiscard]] std::size_t buckets() const { return slice_starts_[0].size() - 1; }
  [[nodiscard]] std::size_t bucket_of(unit_id unit) const { return units_[index_of(unit)].bucket; }
  [[nodiscard]] std::size_t bucket_of(tensor_id tensor) const {
    return bucket_of(model.unit_of(tensor));
  }
  [[nodiscard]] bool is_resident(unit_id unit) const { return bucket_of(unit) == resident_bucket; }

  /// Where a bucket's slice lies among one rank's slices of all buckets.
  [[nodiscard]] index_range slice(segment kind, std::size_t bucket) const {
    return {starts(kind)[bucket], starts(kind)[bucket + 1]};
  }

  /// Where a unit lies in its bucket. A unit that has a bucket to itself includes the padding.
  [[nodiscard]] index_range extent(segment kind, unit_id unit) const {
    return units_[index_of(unit)].extents[static_cast<std::size_t>(kind)];
  }

  /// The room for all segments of a unit, in elements of the working type. One in fp32 may take
  /// two.
  [[nodiscard]] std::size_t gathered_size(unit_id unit) const {
    return gathered_before(segment::frozen_fp32, unit) +
           (2 * extent(segment::frozen_fp32, unit).size());
  }
  /// How much of that room comes before a segment.
  [[nodiscard]] std::size_t gathered_before(segment kind, unit_id unit) const {
    return (kind > segment::trained ? extent(segment::trained, unit).size() : 0) +
           (kind > segment::frozen ? extent(segment::frozen, unit).size() : 0);
  }

  [[nodiscard]] segment segment_of(tensor_id tensor) const {
    const tensor_spec& spec = model.tensor(tensor);
    if (spec.keep_fp32) {
      return segment::frozen_fp32;
    }
    return spec.frozen ? segment::frozen : segment::trained;
  }
  [[nodiscard]] std::size_t offset_in_unit(tensor_id tensor) const {
    return tensor_offsets_[index_of(tensor)];
  }
  [[nodiscard]] std::size_t offset_in_bucket(tensor_id tensor) const {
    return extent(segment_of(tensor), model.unit_of(tensor)).begin + offset_in_unit(tensor);
  }

  /// The part of a tensor that lies in the slice of `owner`. It may be empty.
  [[nodiscard]] piece piece_of(tensor_id tensor, std::size_t owner) const {
    const std::size_t size = slice(segment_of(tensor), bucket_of(tensor)).size();
    const std::size_t offset = offset_in_bucket(tensor);
    const auto within_tensor = [&](std::size_t position) {
      return std::clamp(position, offset, offset + model.tensor(tensor).size()) - offset;
    };
    return {tensor, {within_tensor(owner * size), within_tensor((owner + 1) * size)}};
  }

  /// Whether a rank holds all of a bucket, as a lone rank does at any stage.
  [[nodiscard]] bool holds_whole(residency held, std::size_t bucket) const {
    return world_size == 1 || held == residency::everything ||
           (held == residency::own_slices_and_resident && bucket == resident_bucket);
  }

  /// All that this rank holds of a tensor.
  [[nodiscard]] piece held_piece(residency held, tensor_id tensor) const {
    return holds_whole(held, bucket_of(tensor)) ? piece{tensor, {0, model.tensor(tensor).size()}}
                                                : piece_of(tensor, rank);
  }

  /// How many elements a rank holds of the buckets before `end`.
  [[nodiscard]] std::size_t held_before(segment kind, residency held, std::size_t end) const {
    if (held == residency::everything) {
      return starts(kind)[end] * world_size;
    }
    const bool resident = held == residency::own_slices_and_resident && end > resident_bucket;
    return starts(kind)[end] +
           (resident ? slice(kind, resident_bucket).size() * (world_size - 1) : 0);
  }

  /// Where a piece that this rank holds lies among all that it holds.
  [[nodiscard]] index_range position_in(residency held, piece wanted) const {
    const segment kind = segment_of(wanted.tensor);
    const std::size_t bucket = bucket_of(wanted.tensor);
    const std::size_t skipped = holds_whole(held, bucket) ? 0 : rank * slice(kind, bucket).size();
    const std::size_t begin = held_before(kind, held, bucket) + offset_in_bucket(wanted.tensor) +
                              wanted.range.begin - skipped;
    return {begin, begin + wanted.range.size()};
  }

  layout model;
  zero_stage stage;
  std::size_t rank;
  std::size_t world_size;
  bucket_options options;

 private:
  using segment_sizes = std::array<std::size_t, all_segments.size()>;

  struct placed_unit {
    std::size_t bucket;
    std::array<index_range, all_segments.size()> extents;
  };

  [[nodiscard]] const std::vector<std::size_t>& starts(segment kind) const {
    return slice_starts_[static_cast<std::size_t>(kind)];
  }

  [[nodiscard]] std::size_t slice_size(std::size_t elements) const {
    return round_up(divide_up(elements, world_size), block_size);
  }

  segment_sizes place_tensors(unit_id unit) {
    segment_sizes sizes{};
    for (const tensor_id tensor : model.unit(unit).tensors) {
      std::size_t& size = sizes[static_cast<std::size_t>(segment_of(tensor))];
      tensor_offsets_.push_back(size);
      size += round_up(model.tensor(tensor).size(), block_size);
    }
    return sizes;
  }

  void place_units() {
    const std::size_t largest_resident = world_size > 1 ? options.largest_resident_unit : 0;
    std::vector<segment_sizes> bucket_sizes(1);
    for (const unit_id unit : model.units()) {
      const segment_sizes sizes = place_tensors(unit);
      const segment_sizes used = bucket_sizes[resident_bucket];
      const auto total = [](const segment_sizes& each) { return each[0] + each[1] + each[2]; };
      const bool resident =
          total(sizes) <= largest_resident && total(used) + total(sizes) <= options.resident_total;
      const auto extent_of = [&](std::size_t s) {
        return resident ? index_range{used[s], used[s] + sizes[s]}
                        : index_range{0, slice_size(sizes[s]) * world_size};
      };
      units_.push_back({resident ? resident_bucket : bucket_sizes.size(),
                        {extent_of(0), extent_of(1), extent_of(2)}});
      if (resident) {
        bucket_sizes[resident_bucket] = {used[0] + sizes[0], used[1] + sizes[1],
                                         used[2] + sizes[2]};
      } else {
        bucket_sizes.push_back(sizes);
      }
    }
    for (const segment_sizes& sizes : bucket_sizes) {
      for (std::size_t s = 0; s < sizes.size(); ++s) {
        slice_starts_[s].push_back(slice_starts_[s].back() + slice_size(sizes[s]));
      }
    }
  }

  std::vector<std::size_t> tensor_offsets_;
  std::vector<placed_unit> units_;
  std::array<std::vector<std::size_t>, all_segments.size()> slice_starts_{{{0}, {0}, {0}}};
};

}  // namespace shardstep::detail
