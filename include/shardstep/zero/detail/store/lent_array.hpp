#pragma once

// The caller's tensors as collectives need them. See "The caller's buffers" in
// docs/design-notes.md.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <shardstep/zero/detail/geometry/placement.hpp>
#include <shardstep/zero/detail/lockstep/checked_queue.hpp>

namespace shardstep::detail {

/// The same stretch of every rank's slice of a bucket. Rank r's is `r * stride` elements after the
/// start of `whole`.
struct bucket_window {
  any_span whole;
  any_span mine;
  std::size_t stride = mine.size();
};

/// Whose stretches of a window some work reads, or writes.
enum class stretches : std::uint8_t { own, others, all };

/// A collective moves equal slices of a padded bucket, which the caller's tensors are not. So a
/// bucket goes a window at a time. A window that lies in the caller's memory as it would in a
/// padded array is used where it is, and any other is packed into a buffer.
class lent_array {
 public:
  /// `starts` has each tensor's address. `is_flat` says that tensors which follow each other there
  /// do so on every rank. Unless the transport `takes_strides`, every window is packed.
  lent_array(const placement& places, segment kind, const std::vector<std::byte*>& starts,
             bool is_flat, bool takes_strides, any_span buffer, const checked_queue& queue)
      : places_(places),
        kind_(kind),
        takes_strides_(takes_strides),
        buffer_(buffer),
        queue_(queue),
        runs_(places.buckets()) {
    const layout& model = places.model;
    for (const tensor_id tensor : model.tensors()) {
      const std::size_t size = model.tensor(tensor).size();
      if (places.segment_of(tensor) != kind || size == 0) {
        continue;
      }
      // Whether the gradients leave frozen tensors out may differ between ranks, so one ends a run.
      const bool follows =
          index_of(tensor) > 0 && places.segment_of(tensor_id{index_of(tensor) - 1}) == kind &&
          model.tensor(tensor_id{index_of(tensor) - 1}).size() > 0 &&
          places.bucket_of(tensor_id{index_of(tensor) - 1}) == places.bucket_of(tensor);
      std::vector<run>& runs = runs_[places.bucket_of(tensor)];
      const std::size_t first = places.offset_in_bucket(tensor);
      if (is_flat && follows && runs.back().positions.end == first) {
        runs.back().positions.end += size;
      } else {
        runs.push_back({{first, first + size}, starts[index_of(tensor)]});
      }
    }
  }

  /// Calls `queue_work(window)` for each window of a bucket, between the copies that the work
  /// needs. All ranks get the same windows.
  void for_each_window(std::size_t bucket, stretches read, stretches written,
                       function_ref<void(const bucket_window&)> queue_work) const {
    const std::size_t slice = places_.slice(kind_, bucket).size();
    const std::size_t longest = buffer_.size() / places_.world_size;
    for (std::size_t first = 0; first < slice;) {
      const index_range direct = direct_from(bucket, first);
      if (direct.size() >= std::min(longest, slice - first)) {
        const any_span whole = in_caller(*run_at(bucket, first),
                                         {first, direct.end + ((places_.world_size - 1) * slice)});
        queue_work({whole, whole.subspan(places_.rank * slice, direct.size()), slice});
        first = direct.end;
        continue;
      }
      const index_range part{first, std::min(first + longest, slice)};
      const any_span whole = buffer_.subspan(0, places_.world_size * part.size());
      queue_->submit([=, this] { copy(bucket, part, read, /*packs=*/true); });
      queue_work({whole, whole.subspan(places_.rank * part.size(), part.size())});
      queue_->submit([=, this] { copy(bucket, part, written, /*packs=*/false); });
      first = part.end;
    }
  }

 private:
  /// Tensors that lie end to end both in a bucket and in the caller's memory.
  struct run {
    index_range positions;
    std::byte* start;
  };

  /// The first run of a bucket that ends after a position, or else the end of its runs.
  [[nodiscard]] const run* run_at(std::size_t bucket, std::size_t position) const {
    const std::vector<run>& runs = runs_[bucket];
    return std::partition_point(runs.data(), runs.data() + runs.size(),
                                [&](const run& each) { return each.positions.end <= position; });
  }

  [[nodiscard]] any_span in_caller(const run& its, index_range positions) const {
    return any_span{buffer_.type, {its.start, its.positions.size() * buffer_.width()}}.subspan(
        positions.begin - its.positions.begin, positions.size());
  }

  /// The longest stretch of whole blocks from `first` for which one run has every rank's elements.
  [[nodiscard]] index_range direct_from(std::size_t bucket, std::size_t first) const {
    const std::size_t slice = places_.slice(kind_, bucket).size();
    const std::size_t to_last_rank = (places_.world_size - 1) * slice;
    const run* its = run_at(bucket, first);
    if (!takes_strides_ || its == runs_[bucket].data() + runs_[bucket].size() ||
        its->positions.begin > first || its->positions.end < first + to_last_rank) {
      return {first, first};
    }
    return {first, std::min(slice, (its->positions.end - to_last_rank) / block_size * block_size)};
  }

  /// On the transfer stream. The padding in the buffer keeps whatever it held.
  void copy(std::size_t bucket, index_range part, stretches whose, bool packs) const {
    const std::size_t slice = places_.slice(kind_, bucket).size();
    const run* const end = runs_[bucket].data() + runs_[bucket].size();
    for (std::size_t rank = 0; rank < places_.world_size; ++rank) {
      if (whose != stretches::all && (whose == stretches::own) != (rank == places_.rank)) {
        continue;
      }
      const index_range wanted{(rank * slice) + part.begin, (rank * slice) + part.end};
      for (const run* its = run_at(bucket, wanted.begin);
           its != end && its->positions.begin < wanted.end; ++its) {
        const index_range both = its->positions.clipped_to(wanted);
        const std::span<std::byte> lent = in_caller(*its, both).bytes;
        const std::span<std::byte> packed =
            buffer_.subspan((rank * part.size()) + both.begin - wanted.begin, both.size()).bytes;
        packs ? queue_->copy(lent, packed) : queue_->copy(packed, lent);
      }
    }
  }

  const placement& places_;
  segment kind_;
  bool takes_strides_;
  any_span buffer_;
  const checked_queue& queue_;
  /// Those of each bucket, in order.
  std::vector<std::vector<run>> runs_;
};

}  // namespace shardstep::detail
