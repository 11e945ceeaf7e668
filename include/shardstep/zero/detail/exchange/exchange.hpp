#pragma once

// Everything that crosses ranks. See "The exchanges" in docs/design-notes.md.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <shardstep/zero/detail/geometry/topology.hpp>
#include <shardstep/zero/detail/store/shard_array.hpp>

namespace shardstep::detail {

enum class audience : std::uint8_t { all_ranks, first_rank };

/// Each store has one, which works on that store's queue. All members but `takes_norms` are
/// collective. Those that are not virtual copy through the communicator, whatever the exchange.
class exchange {
 public:
  exchange(const placement& places, const engine_setup& setup, const checked_queue& queue)
      : places_(places), ranks_(*setup.topology), on_gpu_(setup.on_gpu()), queue_(queue) {}
  exchange(const exchange&) = delete;
  exchange& operator=(const exchange&) = delete;
  virtual ~exchange() = default;

  /// One micro-batch's or one step's gradients of a bucket, and where their mean goes.
  struct reduction {
    std::size_t bucket = 0;
    any_span whole;
    /// This rank's slice of the sums. It is not empty, and may be that slice of `whole` itself.
    any_span mine;
    /// Whether the mean is added to `mine`, or replaces it.
    bool add = false;
    /// The elements from one rank's slice of `whole` to the next. Only an ordered exchange that
    /// copies can have gaps between them.
    std::size_t stride = mine.size();
    /// If there are any, the ranks' slices are at these addresses, and not in `whole`. They too
    /// need that exchange, and one that does not send by group.
    scattered_slots scattered{};
  };

  /// Queues the reduction within this replica. Once it has run, no rank is reading `whole` any
  /// more. If the exchange `takes_norms`, it also sets `norm` to that of `mine`, padding aside.
  virtual void reduce_scatter(const reduction& task, squared_norm* norm) = 0;
  [[nodiscard]] virtual bool takes_norms() const = 0;

  /// Queues work that replaces this rank's slice of some sums with its mean over the replicas.
  virtual void average_replicas(any_span mine) = 0;

  /// Each rank has written its own slices of the weights. Returns once all have, if the ranks are
  /// going to read each other's in place.
  virtual void await_writers() const = 0;

  /// Queues work that fills `whole` with every rank's slice of a bucket. If the array is offloaded,
  /// this rank's slice must have been loaded into it.
  void all_gather(const shard_array& array, std::size_t bucket, std::span<std::byte> whole) const {
    if (!whole.empty()) {
      const std::span<std::byte> mine =
          array.offloaded() ? array.slice_in(whole, bucket) : array.slice(bucket);
      all_gather({{array.type(), whole}, {array.type(), mine}}, traffic_kind::weights);
    }
  }

  /// The same for a window.
  void all_gather(const bucket_window& window, traffic_kind kind) const {
    const std::span<std::byte> mine = window.mine.bytes;
    if (!window.scattered.empty()) {
      queue_.transfer(kind, (places_.world_size - 1) * mine.size(),
                      [=, this, slots = window.scattered] {
                        queue_->run({.kind = collective::all_gather,
                                     .among = ranks_.replica(),
                                     .from = mine.data(),
                                     .to = nullptr,
                                     .bytes = mine.size(),
                                     .scattered = slots});
                      });
    } else if (places_.world_size > 1) {
      queue_.transfer(kind, (places_.world_size - 1) * mine.size(),
                      [=, this, whole = window.whole.bytes.data(),
                       gaps = (window.stride - window.mine.size()) * window.mine.width()] {
                        gather_slices(mine, whole, mine.size() + gaps);
                      });
    }
  }

  /// In those of `buckets` that are held whole, queues work that replaces the other ranks' slices
  /// with their owners' values.
  void replicate(const shard_array& array, index_range buckets) const {
    for (std::size_t bucket = buckets.begin; bucket < buckets.end && places_.world_size > 1;
         ++bucket) {
      if (array.is_whole(bucket) && !array.offloaded()) {
        array.for_each_window(bucket, stretches::own, stretches::others, [&](const auto& window) {
          all_gather(window, traffic_kind::weights);
        });
      }
    }
  }

  /// The same at once and for one tensor, through host memory, for an array whose slices differ in
  /// length.
  void replicate(const shard_array& array, tensor_id tensor) const {
    if (!array.is_whole(places_.bucket_of(tensor))) {
      return;
    }
    std::vector<std::byte> bytes;
    queue_.communicate([&](communicator_ref ranks) {
      for (std::size_t owner = 0; owner < places_.world_size; ++owner) {
        for_each_chunk(places_.piece_of(tensor, owner).range, values_per_copy,
                       [&](index_range part) {
                         bytes.resize(array.width().bytes_for(part.size()));
                         array.get({tensor, part}, bytes);
                         ranks.broadcast(bytes, static_cast<int>(owner));
                         array.put({tensor, part}, bytes);
                       });
      }
    });
  }

  /// Gives the values of `source` to the `readers`. Each comes from a rank that holds it in
  /// `array`, and that fetches it with `read_held`.
  void read(const shard_array& array, piece source, std::span<float> values, audience readers,
            function_ref<void(piece, std::span<float>)> read_held) const {
    queue_->wait(stream::transfer);
    if (array.is_whole(places_.bucket_of(source.tensor))) {
      if (readers == audience::all_ranks || ranks_.rank == 0) {
        read_held(source, values);
      }
      return;
    }
    queue_.communicate([&](communicator_ref ranks) {
      for (std::size_t owner = 0; owner < places_.world_size; ++owner) {
        const index_range range =
            source.range.clipped_to(places_.piece_of(source.tensor, owner).range);
        if (!range.empty()) {
          const std::span<float> to =
              values.subspan(range.begin - source.range.begin, range.size());
          if (owner == ranks_.rank) {
            read_held({source.tensor, range}, to);
          }
          readers == audience::all_ranks
              ? ranks.broadcast(as_writable_bytes(to), static_cast<int>(owner))
              : send_to_first(ranks, as_writable_bytes(to), owner);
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
  const topology& ranks_;
  bool on_gpu_;
  const checked_queue& queue_;

 private:
  /// By group, each slice reaches a host once, and is passed on there. NCCL does that by itself.
  void gather_slices(std::span<const std::byte> mine, std::byte* whole, std::size_t stride) const {
    const std::size_t bytes = mine.size();
    if (!ranks_.sends_by_group || on_gpu_) {
      queue_->run({collective::all_gather, ranks_.replica(), mine.data(), whole, bytes, stride});
      return;
    }
    const team group = ranks_.group();
    const team across = ranks_.across_groups();
    std::byte* const column = whole + (group.index() * stride);
    queue_->run({collective::all_gather, across, mine.data(), column, bytes, group.size * stride});
    queue_->run({collective::all_gather, group, column, whole, bytes, stride, across.size,
                 group.size * stride});
  }
};

}  // namespace shardstep::detail
