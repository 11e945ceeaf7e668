#pragma once

// Everything that crosses ranks. Communicators only move bytes, and sums are taken here in rank
// order, so every communicator gives the same bits. All members are collective.

#include <cstddef>
#include <span>
#include <vector>

#include <shardstep/zero/detail/store/shard_array.hpp>

namespace shardstep::detail {

class ordered_exchange {
 public:
  /// Only `reduce_scatter` needs the receive buffer.
  ordered_exchange(const placement& places, const checked_queue& queue,
                   std::size_t receive_bytes = 0)
      : places_(places),
        queue_(queue),
        receive_buffer_(queue->allocate(tier::device, receive_bytes)) {}

  /// Queues work that sets `mine`, or adds to it, the ranks' mean of this rank's slice of `whole`.
  /// `mine` is not empty, and may be that slice itself.
  ///
  /// Each rank sends slice r straight to rank r, in rounds that fill the receive buffer, and that
  /// rank averages them in fp32. This moves as many bytes as a ring does, but rounds only once.
  void reduce_scatter(any_span whole, any_span mine, bool add) const {
    if (places_.world_size == 1) {
      queue_->submit(
          [=, this] { queue_->average(stream::transfer, whole, SIZE_MAX, nullptr, mine, add); });
      return;
    }
    const std::size_t ranks = places_.world_size;
    const any_span received{whole.type, receive_buffer_.span()};
    const std::size_t round = received.size() / (ranks * block_size) * block_size;
    const std::size_t stride = mine.size() * whole.width();
    queue_.transfer(traffic_kind::gradients, stride, [=, this] {
      for_each_chunk({0, mine.size()}, round, [&](index_range part) {
        const any_span parts = received.subspan(0, ranks * part.size());
        const std::span<const std::byte> sent = whole.bytes.subspan(part.begin * whole.width());
        queue_->ranks().all_to_all(sent, stride, parts.bytes);
        queue_->average(stream::transfer, parts, places_.rank, &sent[places_.rank * stride],
                        mine.subspan(part.begin, part.size()), add);
      });
    });
  }

  /// Queues work that fills `whole` with every rank's slice of a bucket. It may be the array's own
  /// memory.
  void all_gather(const shard_array& array, std::size_t bucket, std::span<std::byte> whole,
                  traffic_kind kind) const {
    if (whole.empty()) {
      return;
    }
    const std::span<std::byte> mine =
        array.offloaded() ? array.slice_in(whole, bucket) : array.slice(bucket);
    if (array.offloaded()) {
      array.load_slice(bucket, mine);
    }
    if (places_.world_size > 1) {
      queue_.transfer(kind, mine.size(), [=, this] { queue_->ranks().all_gather(mine, whole); });
    }
  }

  /// In those of `buckets` that are held whole, queues work that replaces the other ranks' slices
  /// with their owners' values.
  void replicate(const shard_array& array, index_range buckets) const {
    for (std::size_t bucket = buckets.begin; bucket < buckets.end && places_.world_size > 1;
         ++bucket) {
      if (array.is_whole(bucket) && !array.offloaded()) {
        all_gather(array, bucket, array.held(bucket), traffic_kind::weights);
      }
    }
  }

  /// Gives every rank the values of `source`. Each comes from a rank that holds it in `array`, and
  /// that fetches it with `read_held`.
  void read(const shard_array& array, piece source, std::span<float> values,
            function_ref<void(piece, std::span<float>)> read_held) const {
    queue_->wait(stream::transfer);
    if (array.is_whole(places_.bucket_of(source.tensor))) {
      read_held(source, values);
      return;
    }
    queue_.communicate([&](communicator_ref ranks) {
      for (std::size_t owner = 0; owner < places_.world_size; ++owner) {
        const index_range range =
            source.range.clipped_to(places_.piece_of(source.tensor, owner).range);
        if (!range.empty()) {
          const std::span<float> to =
              values.subspan(range.begin - source.range.begin, range.size());
          if (owner == places_.rank) {
            read_held({source.tensor, range}, to);
          }
          ranks.broadcast(as_writable_bytes(to), static_cast<int>(owner));
        }
      }
    });
  }

  /// Fills `all` with each rank's value.
  template <class T>
  void gather_values(const T& mine, std::vector<T>& all) const {
    queue_.communicate([&](communicator_ref ranks) { gather_into(ranks, mine, all); });
  }

 private:
  const placement& places_;
  const checked_queue& queue_;
  allocation<std::byte> receive_buffer_;
};

}  // namespace shardstep::detail
