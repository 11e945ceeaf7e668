#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <shardstep/core/average.hpp>
#include <shardstep/zero/array_sizes.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/reducer.hpp>
#include <shardstep/zero/shard_buffer.hpp>
#include <shardstep/zero/team.hpp>

namespace shardstep::detail {

/// How gradients of type `T` travel from the backward pass to their sums. In a bucket that is held
/// whole, micro-batches add up locally, and ranks exchange them once per step. In any other, each
/// micro-batch is exchanged at once, and only this rank's slice is kept. Sums in a file
/// pass through one staging buffer, in the queue's order.
template <class T, class Sum, class Device>
class gradient_sums {
  using queue_type = side_queue<Device>;

 public:
  gradient_sums(const team& members, const queue_type& queue, const zero_options& options)
      : sums(members, segment::trained, holding_of_gradients(members.split().stage()), queue,
             options.offload.gradients, options.offload),
        team_(members),
        reducer_(queue,
                 arrival_bytes(members.places(), members.split().stage(), options, sizeof(T))),
        staged_(queue.main(), staged_gradients(members.places(), options), queue.memory()) {
    for (std::size_t bucket = 0; bucket < members.places().buckets(); ++bucket) {
      if (sums.on_disk()) {
        staged_slices_.emplace_back().push_back(staged(slice_of(bucket)));
      } else {
        own_slices_.push_back(sums.slice(bucket));
      }
    }
  }

  /// Takes one micro-batch's gradients of a unit. Returns whether the queue will still read them.
  bool add(const queue_type& queue, unit_id unit, std::span<const T> gradients, bool first) {
    const std::size_t bucket = team_.places().bucket_of(unit);
    if (sums.on_disk()) {
      add_to_file(queue, slice_of(bucket), gradients, first);
      return true;
    }
    if (!sums.is_whole(bucket)) {
      queue.follow_main();
      reducer_.reduce_scatter(team_, queue, gradients, sums.slice(bucket), !first);
      return true;
    }
    const std::span<Sum> sum = sums.of(unit);
    if (static_cast<const void*>(gradients.data()) != sum.data()) {
      backend<Device>::average(queue.main(), stacked_arrays<T>{gradients.data(), 0, 1}, sum,
                               !first);
    }
    return false;
  }

  /// Runs once, after the last micro-batch of a bucket's units.
  void complete(const queue_type& queue, std::size_t bucket) {
    if (sums.on_disk() || !sums.is_whole(bucket) || sums.held(bucket).empty()) {
      return;
    }
    queue.follow_main();
    if (team_.size() > 1) {
      reducer_.reduce_scatter(team_, queue, std::span<const Sum>{sums.held(bucket)},
                              sums.slice(bucket), false);
      if (!team_.split().stage().shards_states()) {
        sums.gather(queue, &traffic_counters::gradient_bytes, bucket, sums.held(bucket));
      }
    }
  }

  /// For a unit that had no micro-batch.
  void zero(const queue_type& queue, unit_id unit) {
    if (sums.on_disk()) {
      if (const index_range slice = slice_of(team_.places().bucket_of(unit)); !slice.empty()) {
        queue.submit(
            [side = queue.side(), room = staged(slice)] { backend<Device>::zero(side, room); });
        sums.store(queue, slice, staged(slice));
      }
    } else if (const std::span<Sum> sum = sums.of(unit); !sum.empty()) {
      backend<Device>::zero(queue.main(), sum);
      queue.follow_main();
    }
  }

  /// Of this rank's slices, even where it holds more. Collective.
  [[nodiscard]] squared_norm sum_squares(const queue_type& queue) {
    if (!sums.on_disk()) {
      return queue.sum_squares(own_slices_);
    }
    squared_norm total;
    for (std::size_t bucket = 0; bucket < staged_slices_.size(); ++bucket) {
      sums.load(queue, slice_of(bucket), staged(slice_of(bucket)));
      total += queue.sum_squares(staged_slices_[bucket]);
    }
    team_.require_sound_files();
    return total;
  }

  [[nodiscard]] bool is_finite(const queue_type& queue, piece mine) {
    span_list<Sum> elements;
    elements.push_back(sums.on_disk() ? staged(mine.range) : sums.at(mine));
    if (sums.on_disk()) {
      sums.load(queue, sums.position(mine), staged(mine.range));
    }
    return queue.sum_squares(elements).finite();
  }

  [[nodiscard]] std::size_t buffer_bytes() const { return reducer_.bytes() + staged_.bytes(); }

  shard_buffer<Sum> sums;

 private:
  [[nodiscard]] index_range slice_of(std::size_t bucket) const {
    return team_.places().slice(segment::trained, bucket);
  }
  [[nodiscard]] std::span<Sum> staged(index_range range) {
    return staged_.span().first(range.size());
  }

  void add_to_file(const queue_type& queue, index_range slice, std::span<const T> gradients,
                   bool first) {
    const std::span<Sum> sum = staged(slice);
    queue.follow_main();
    if (!first) {
      sums.load(queue, slice, sum);
    }
    if (team_.size() > 1) {
      reducer_.reduce_scatter(team_, queue, gradients, sum, !first);
    } else {
      queue.submit([=, side = queue.side()] {
        backend<Device>::average(side, stacked_arrays<T>{gradients.data(), 0, 1}, sum, !first);
      });
    }
    sums.store(queue, slice, sum);
  }

  team team_;
  reducer<Device> reducer_;
  span_list<Sum> own_slices_;
  buffer<Sum> staged_;
  std::vector<span_list<Sum>> staged_slices_;
};

}  // namespace shardstep::detail
