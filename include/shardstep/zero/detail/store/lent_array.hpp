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
/// start of `whole`, unless they are `scattered`.
struct bucket_window {
  any_span whole;
  any_span mine;
  std::size_t stride = mine.size();
  scattered_slots scattered{};
};

/// How the ranks' stretches must lie for a transport to move them.
enum class transport_reach : std::uint8_t { adjacent, strided, scattered };

/// Whose stretches of a window some work reads, or writes.
enum class stretches : std::uint8_t { own, others, all };

/// A collective moves equal slices of a padded bucket, which the caller's tensors are not. So a
/// bucket goes a window at a time. A long window with no padding is used where it is, if the
/// transport can reach it there, and any other is packed into a buffer.
class lent_array {
 public:
  /// `starts` has each tensor's address. `is_flat` says that tensors which follow each other there
  /// do so on every rank.
  lent_array(const placement& places, segment kind, const std::vector<std::byte*>& starts,
             bool is_flat, transport_reach reach, any_span buffer, const checked_queue& queue)
      : places_(places),
        kind_(kind),
        reach_(reach),
        buffer_(buffer),
        queue_(queue),
        runs_(places.buckets()),
        windows_(places.buckets()) {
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
    for (std::size_t bucket = 0; bucket < places.buckets() && !buffer.bytes.empty(); ++bucket) {
      cut_windows(bucket);
    }
  }

  /// Calls `queue_work(window)` for each window of a bucket, between the copies that the work
  /// needs. All ranks get the same windows.
  void for_each_window(std::size_t bucket, stretches read, stretches written,
                       function_ref<void(const bucket_window&)> queue_work) const {
    for (const window& each : windows_[bucket]) {
      const index_range part = each.part;
      if (!each.starts.empty()) {
        queue_work(in_place(bucket, each));
        continue;
      }
      const any_span whole = buffer_.subspan(0, places_.world_size * part.size());
      queue_->submit([=, this] { copy(bucket, part, read, /*packs=*/true); });
      queue_work({whole, whole.subspan(places_.rank * part.size(), part.size())});
      queue_->submit([=, this] { copy(bucket, part, written, /*packs=*/false); });
    }
  }

 private:
  /// Tensors that lie end to end both in a bucket and in the caller's memory.
  struct run {
    index_range positions;
    std::byte* start;
  };

  struct window {
    /// Its positions in each slice.
    index_range part;
    /// Each rank's stretch in the caller's memory. There are none if the window is packed.
    std::vector<std::byte*> starts{};
    bool is_in_one_run = false;
  };

  /// A shorter stretch is copied sooner than it is sent in a message of its own.
  static constexpr std::size_t least_in_place = std::size_t{1} << 16U;

  void cut_windows(std::size_t bucket) {
    const std::size_t slice = places_.slice(kind_, bucket).size();
    const std::size_t longest_packed = buffer_.size() / places_.world_size;
    std::vector<window>& windows = windows_[bucket];
    for (std::size_t first = 0; first < slice; first = windows.back().part.end) {
      window next = in_place_from(bucket, first);
      if (next.part.size() >= std::min(least_in_place, slice - first)) {
        windows.push_back(std::move(next));
        continue;
      }
      if (windows.empty() || !windows.back().starts.empty() ||
          windows.back().part.size() == longest_packed) {
        windows.push_back({{first, first}});
      }
      index_range& packed = windows.back().part;
      packed.end =
          std::min(std::max(next.part.end, first + block_size), packed.begin + longest_packed);
    }
  }

  /// The longest window of whole blocks from `first` that the transport can reach where it is.
  [[nodiscard]] window in_place_from(std::size_t bucket, std::size_t first) const {
    const std::size_t slice = places_.slice(kind_, bucket).size();
    const run* const end = runs_[bucket].data() + runs_[bucket].size();
    const bool is_in_one_run =
        run_at(bucket, first) == run_at(bucket, first + ((places_.world_size - 1) * slice));
    if (reach_ < (is_in_one_run ? transport_reach::strided : transport_reach::scattered)) {
      return {{first, first}};
    }
    window found{{first, slice}, {}, is_in_one_run};
    for (std::size_t rank = 0; rank < places_.world_size; ++rank) {
      const std::size_t position = (rank * slice) + first;
      const run* its = run_at(bucket, position);
      if (its == end || its->positions.begin > position) {
        return {{first, first}};
      }
      const std::size_t whole_blocks = (its->positions.end - position) / block_size;
      found.part.end = std::min(found.part.end, first + (whole_blocks * block_size));
      found.starts.push_back(in_caller(*its, {position, position}).bytes.data());
    }
    return found;
  }

  [[nodiscard]] bucket_window in_place(std::size_t bucket, const window& found) const {
    const auto stretch = [&](std::size_t rank, std::size_t size) {
      return any_span{buffer_.type, {found.starts[rank], size * buffer_.width()}};
    };
    const any_span mine = stretch(places_.rank, found.part.size());
    if (!found.is_in_one_run) {
      return {.whole = {buffer_.type, {}}, .mine = mine, .scattered = {found.starts.data()}};
    }
    const std::size_t slice = places_.slice(kind_, bucket).size();
    return {stretch(0, ((places_.world_size - 1) * slice) + mine.size()), mine, slice};
  }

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
  transport_reach reach_;
  any_span buffer_;
  const checked_queue& queue_;
  /// Those of each bucket, in order.
  std::vector<std::vector<run>> runs_;
  std::vector<std::vector<window>> windows_;
};

}  // namespace shardstep::detail
