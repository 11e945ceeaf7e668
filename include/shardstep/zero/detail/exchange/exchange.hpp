#pragma once

// Everything that crosses ranks. Sums are taken in rank order and rounded once, so every exchange
// and every communicator gives the same bits. See "The two exchanges" in docs/design-notes.md.

#include <cstddef>
#include <span>
#include <vector>

#include <shardstep/zero/detail/store/shard_array.hpp>

namespace shardstep::detail {

/// Each store has one, which works on that store's queue. All members but `takes_norms` are
/// collective. Those that are not virtual copy through the communicator, whatever the exchange.
class exchange {
 public:
  exchange(const placement& places, const checked_queue& queue) : places_(places), queue_(queue) {}
  exchange(const exchange&) = delete;
  exchange& operator=(const exchange&) = delete;
  virtual ~exchange() = default;

  /// One micro-batch's or one step's gradients of a bucket, and where their mean goes.
  struct reduction {
    std::size_t bucket;
    any_span whole;
    /// This rank's slice of the sums. It is not empty, and may be that slice of `whole` itself.
    any_span mine;
    /// Whether the mean is added to `mine`, or replaces it.
    bool add;
  };

  /// Queues the reduction. Once it has run, no rank is reading `whole` any more. If the exchange
  /// `takes_norms`, it also sets `norm` to that of `mine`, padding aside.
  virtual void reduce_scatter(const reduction& task, squared_norm* norm) = 0;
  [[nodiscard]] virtual bool takes_norms() const = 0;

  /// Each rank has written its own slices of the weights. Returns once all have, if the ranks are
  /// going to read each other's in place.
  virtual void await_writers() const = 0;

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

 protected:
  const placement& places_;
  const checked_queue& queue_;
};

}  // namespace shardstep::detail
