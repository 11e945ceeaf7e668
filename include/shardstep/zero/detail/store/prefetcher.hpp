#pragma once

// Decides which unit is gathered into which buffer, and when. It holds no memory of the model's.
//
// It predicts that a step gathers the units that the last one did, in the same order. After one
// wrong guess it predicts nothing until the next step, which bounds what is fetched in vain. What
// it fetches depends only on the order of the calls, and never on which handles a rank still holds,
// so ranks that agree on their calls prefetch alike.
//
// A model with nothing to train has no steps. There it predicts that each unit is followed by the
// one that followed it last time.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <shardstep/core/function_ref.hpp>
#include <shardstep/zero/detail/geometry/array_table.hpp>
#include <shardstep/zero/detail/store/leases.hpp>

namespace shardstep::detail {

class prefetcher {
 public:
  /// Starts to gather a unit into a buffer.
  using fetcher = function_ref<void(unit_id, std::size_t buffer)>;

  explicit prefetcher(const array_table& table)
      : places_(table.places),
        plan_(table.gather_buffers),
        depth_(table.prefetch_depth),
        largest_ahead_(table.largest_prefetched),
        keeps_released_(!table.job.options.poison_released),
        take_turns_(table.job.on_gpu || !keeps_released_),
        buffers_(plan_.count()),
        successors_(places_.model.trainable_parameters() == 0 ? places_.model.units().size() : 0) {
    // Enough for forward, recomputation and backward, and for a unit or two more often.
    const std::size_t gathers =
        4 * places_.model.units().size() *
        checked_count("max_micro_batches", table.job.options.max_micro_batches);
    remembered_ = depth_ > 0 ? std::min(gathers, std::size_t{1} << 16U) : 0;
    ahead_.reserve(depth_ + 1);
    expected_.reserve(remembered_);
    seen_.reserve(remembered_);
  }

  [[nodiscard]] std::size_t buffers() const { return buffers_.size(); }

  /// Where a buffer starts among all of them, in elements.
  [[nodiscard]] std::size_t offset(std::size_t buffer) const { return plan_.extent(buffer).begin; }

  /// Calls `on_free(buffer)` for each buffer whose handles have gone since the last call.
  void collect(const lease_table& leases, function_ref<void(std::size_t)> on_free) {
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      if (std::optional<std::size_t>& holder = buffers_[i].holder;
          holder && leases.is_free(*holder)) {
        holder.reset();
        on_free(i);
      }
    }
  }

  /// The buffer that a lease has claimed, if it has one.
  [[nodiscard]] std::optional<std::size_t> held_by(const lease& held) const {
    const auto found = std::ranges::find(buffers_, held.index, &gather_buffer::holder);
    return found == buffers_.end()
               ? std::nullopt
               : std::optional{static_cast<std::size_t>(found - buffers_.begin())};
  }

  /// Returns the buffer of the leased unit. It fetches that unit unless it is there or on its way,
  /// and then the units that are expected next.
  std::size_t claim(const lease& held, fetcher fetch) {
    if (const std::optional<std::size_t> claimed = held_by(held)) {
      return *claimed;
    }
    // The last unit of a forward pass is the first of the backward pass.
    if (keeps_released_ && latest_ && buffers_[*latest_].unit == held.unit) {
      buffers_[*latest_].holder = held.index;
      return *latest_;
    }
    if (ahead_.empty() || buffers_[ahead_.front()].unit != held.unit) {
      ahead_.clear();
      start(held.unit, fetch);
    }
    const std::size_t claimed = ahead_.front();
    ahead_.erase(ahead_.begin());
    buffers_[claimed].holder = held.index;
    latest_ = claimed;

    on_track_ = upcoming(0) == held.unit;
    if (seen_.size() < remembered_) {
      seen_.push_back(held.unit);
    }
    if (previous_ && !successors_.empty()) {
      successors_[index_of(*previous_)] = held.unit;
    }
    previous_ = held.unit;
    while (ahead_.size() < depth_) {
      const std::optional<unit_id> next = upcoming(ahead_.size());
      if (!next || places_.gathered_size(*next) > largest_ahead_) {
        break;
      }
      start(*next, fetch);
    }
    return claimed;
  }

  /// Drops what the buffers hold, because the weights are about to change.
  void forget() {
    ahead_.clear();
    latest_.reset();
    for (gather_buffer& buffer : buffers_) {
      buffer.unit.reset();
    }
  }

  /// Makes this step's order the prediction for the next.
  void next_step() {
    forget();
    expected_.swap(seen_);
    seen_.clear();
    on_track_ = true;
  }

  /// Predicts nothing, for ranks that may have broken off a step at different points.
  void restart() {
    seen_.clear();
    next_step();
  }

 private:
  struct gather_buffer {
    /// The unit that it holds or is being filled with.
    std::optional<unit_id> unit{};
    /// The index of the lease whose handles are reading it.
    std::optional<std::size_t> holder{};
    std::uint64_t filled_at = 0;
  };

  /// The gather that follows the next `distance`, if that is known.
  [[nodiscard]] std::optional<unit_id> upcoming(std::size_t distance) const {
    if (!successors_.empty()) {
      std::optional<unit_id> unit = previous_;
      for (std::size_t i = 0; unit && i <= distance; ++i) {
        unit = successors_[index_of(*unit)];
      }
      return unit;
    }
    const std::size_t position = seen_.size() + distance;
    return on_track_ && position < expected_.size() ? std::optional{expected_[position]}
                                                    : std::nullopt;
  }

  /// A dedicated buffer stays good until the weights change, so its unit is fetched once a step.
  void start(unit_id unit, fetcher fetch) {
    const std::optional<std::size_t> dedicated = plan_.dedicated_to(unit);
    const std::size_t buffer = dedicated ? *dedicated : from_pool(unit);
    if (!dedicated || !buffers_[buffer].unit) {
      buffers_.at(buffer).unit = unit;
      buffers_[buffer].filled_at = ++fetches_;
      fetch(unit, buffer);
    }
    ahead_.push_back(buffer);
  }

  /// A buffer is always free. Handles are limited, and so are the units that are fetched ahead,
  /// which fit any buffer and are dropped before a fetch out of order. The buffers that may be too
  /// small for other units come last, and are taken first.
  [[nodiscard]] std::size_t from_pool(unit_id unit) const {
    std::size_t best = buffers_.size();
    for (std::size_t i = buffers_.size(); i-- > plan_.first_pooled();) {
      const bool usable = !buffers_[i].holder &&
                          plan_.extent(i).size() >= places_.gathered_size(unit) &&
                          std::ranges::find(ahead_, i) == ahead_.end();
      if (usable && (best == buffers_.size() ||
                     (take_turns_ && buffers_[i].filled_at < buffers_[best].filled_at))) {
        best = i;
      }
    }
    return best;
  }

  const placement& places_;
  unit_buffers plan_;
  std::size_t depth_;
  std::size_t largest_ahead_;
  bool keeps_released_;
  /// A GPU may still be reading a released buffer, so there a fetch takes the one idle longest.
  /// That also leaves poison in place for as long as can be.
  bool take_turns_;
  std::vector<gather_buffer> buffers_;
  /// Without steps: what came after each unit, and the unit that was claimed last.
  std::vector<std::optional<unit_id>> successors_;
  std::optional<unit_id> previous_;
  /// How many of a step's gathers are remembered.
  std::size_t remembered_ = 0;
  /// The buffers that were fetched ahead, in the order in which they will be claimed.
  std::vector<std::size_t> ahead_;
  std::optional<std::size_t> latest_;
  std::uint64_t fetches_ = 0;
  /// The gathers of the last step and of this one, and whether they have matched so far.
  std::vector<unit_id> expected_;
  std::vector<unit_id> seen_;
  bool on_track_ = true;
};

}  // namespace shardstep::detail
