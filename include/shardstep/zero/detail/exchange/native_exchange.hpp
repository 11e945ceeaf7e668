#pragma once

// The exchange that leaves the sum to MPI or NCCL, and with it the order and the bits.

#include <algorithm>
#include <cstddef>
#include <span>

#include <shardstep/zero/detail/exchange/copying_exchange.hpp>

namespace shardstep::detail {

class native_exchange final : public copying_exchange {
 public:
  using copying_exchange::copying_exchange;

 protected:
  void reduce_among(team among, const reduction& task, std::span<std::byte> buffer) override {
    on_gpu_ ? reduce_whole(among, task) : reduce_in_fp32(among, task, buffer);
  }

  [[nodiscard]] std::size_t bytes_sent(team among, std::size_t width,
                                       std::size_t slice) const override {
    return slice * (among.size - 1) * (on_gpu_ ? width : sizeof(float));
  }

 private:
  /// NCCL adds every type, and works in place.
  void reduce_whole(team among, const reduction& task) {
    const any_span mean = task.whole.subspan(among.index() * task.mine.size(), task.mine.size());
    queue_->run({.kind = collective::reduce_scatter,
                 .among = among,
                 .from = task.whole.bytes.data(),
                 .to = mean.bytes.data(),
                 .bytes = mean.bytes.size(),
                 .type = static_cast<summand>(mean.type)});
    if (task.mine.bytes.data() != mean.bytes.data()) {
      queue_->average(stream::transfer, mean, task.mine, {task.add});
    }
  }

  /// MPI has no 16-bit floats, and a network cannot run an operation of ours. Rounds also bound the
  /// copies that MPI allocates, which the plan cannot know.
  void reduce_in_fp32(team among, const reduction& task, std::span<std::byte> buffer) {
    constexpr std::size_t most_for_an_int = std::size_t{1} << 30U;
    const any_span room{format::fp32, buffer};
    const std::size_t slice = task.mine.size();
    for_each_chunk(
        {0, slice}, round_size(slice, std::min(room.size(), most_for_an_int) / (among.size + 1)),
        [&](index_range part) {
          const std::size_t size = part.size();
          for (std::size_t place = 0; place < among.size; ++place) {
            queue_->average(stream::transfer,
                            task.whole.subspan((place * slice) + part.begin, size),
                            room.subspan(place * size, size), {});
          }
          const any_span mean = room.subspan(among.size * size, size);
          queue_->run(transfer{collective::reduce_scatter, among, buffer.data(), mean.bytes.data(),
                               mean.bytes.size()}
                          .in_round_from(part.begin));
          queue_->average(stream::transfer, mean, task.mine.subspan(part.begin, size), {task.add});
        });
  }
};

}  // namespace shardstep::detail
