#pragma once

// The exchange that copies. It needs nothing but a communicator that moves bytes.

#include <cstddef>
#include <span>

#include <shardstep/zero/detail/exchange/exchange.hpp>

namespace shardstep::detail {

class ordered_exchange final : public exchange {
 public:
  /// Only `reduce_scatter` needs the receive buffer.
  ordered_exchange(const placement& places, const checked_queue& queue, std::size_t receive_bytes)
      : exchange(places, queue), receive_buffer_(queue->allocate(tier::device, receive_bytes)) {}

  /// Each rank sends slice r straight to rank r, in rounds that fill the receive buffer, and that
  /// rank averages them in fp32. This moves as many bytes as a ring does, but rounds only once.
  void reduce_scatter(const reduction& task, squared_norm* /*norm*/) override {
    const any_span whole = task.whole;
    const any_span mine = task.mine;
    const bool add = task.add;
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

  [[nodiscard]] bool takes_norms() const override { return false; }
  void await_writers() const override {}

 private:
  allocation<std::byte> receive_buffer_;
};

}  // namespace shardstep::detail
