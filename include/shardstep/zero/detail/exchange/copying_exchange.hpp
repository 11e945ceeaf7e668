#pragma once

// What the exchanges that copy have in common: a bounded buffer, and the mean over replicas.

#include <cstddef>
#include <span>

#include <shardstep/zero/detail/exchange/exchange.hpp>

namespace shardstep::detail {

class copying_exchange : public exchange {
 public:
  /// Only a store that reduces needs the buffer.
  copying_exchange(const placement& places, const engine_setup& setup, const checked_queue& queue,
                   std::size_t buffer_bytes)
      : exchange(places, setup, queue), buffer_(queue->allocate(tier::device, buffer_bytes)) {}

  void reduce_scatter(const reduction& task, squared_norm* /*norm*/) final {
    if (ranks_.shards == 1) {
      queue_->submit(
          [=, this] { queue_->average(stream::transfer, task.whole, task.mine, {task.add}); });
      return;
    }
    queue_.transfer(traffic_kind::gradients,
                    bytes_sent(ranks_.replica(), task.whole.width(), task.mine.size()),
                    [=, this] { reduce_among(ranks_.replica(), task, buffer_.span()); });
  }

  /// An all-reduce: a reduce-scatter and an all-gather. The replicas may not divide the slice, so
  /// each round is staged, with padding, in half of the buffer.
  void average_replicas(any_span mine) final {
    const team across = ranks_.across_replicas();
    const std::size_t gathered = mine.bytes.size() / across.size * (across.size - 1);
    queue_.transfer(
        traffic_kind::gradients,
        bytes_sent(across, mine.width(), mine.size() / across.size) + gathered, [=, this] {
          const std::size_t half = buffer_.span().size() / 2;
          const any_span staged{mine.type, buffer_.span().first(half)};
          const std::size_t round = across.size * round_size(divide_up(mine.size(), across.size),
                                                             staged.size() / across.size);
          for_each_chunk({0, mine.size()}, round, [&](index_range part) {
            const std::size_t share = round_up(divide_up(part.size(), across.size), granule);
            const any_span whole = staged.subspan(0, across.size * share);
            const any_span own = whole.subspan(across.index() * share, share);
            const std::span<std::byte> sums = mine.subspan(part.begin, part.size()).bytes;
            queue_->copy(sums, whole.bytes.first(sums.size()));
            reduce_among(across, {.whole = whole, .mine = own}, buffer_.span().subspan(half));
            queue_->run({collective::all_gather, across, own.bytes.data(), whole.bytes.data(),
                         own.bytes.size()});
            queue_->copy(whole.bytes.first(sums.size()), sums);
          });
        });
  }

  [[nodiscard]] bool takes_norms() const final { return false; }
  void await_writers() const final {}

 protected:
  /// Rounds are multiples of this many elements, so that every array in the buffer is aligned.
  static constexpr std::size_t granule = 32;

  /// The elements in each of the fewest equal rounds of at most `most` that cover `total`.
  static std::size_t round_size(std::size_t total, std::size_t most) {
    return round_up(divide_up(total, divide_up(total, most / granule * granule)), granule);
  }

  /// On the transfer stream. Gives each member the mean of its slice of the task's `whole`.
  virtual void reduce_among(team among, const reduction& task, std::span<std::byte> buffer) = 0;
  /// For slices of so many elements, of this width.
  [[nodiscard]] virtual std::size_t bytes_sent(team among, std::size_t width,
                                               std::size_t slice) const = 0;

 private:
  allocation<std::byte> buffer_;
};

}  // namespace shardstep::detail
