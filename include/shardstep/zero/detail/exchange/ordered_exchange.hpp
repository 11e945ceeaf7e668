#pragma once

// The exchange that copies, and adds in a fixed order. It needs a transport only to move bytes.

#include <algorithm>
#include <cstddef>
#include <span>

#include <shardstep/zero/detail/exchange/copying_exchange.hpp>

namespace shardstep::detail {

class ordered_exchange final : public copying_exchange {
 public:
  using copying_exchange::copying_exchange;

 protected:
  /// Both ways add in the same order.
  void reduce_among(team among, const reduction& task, std::span<std::byte> buffer) override {
    goes_by_group(among) ? reduce_by_group(task, buffer) : reduce_at_owners(among, task, buffer);
  }

  [[nodiscard]] std::size_t bytes_sent(team among, std::size_t width,
                                       std::size_t slice) const override {
    const std::size_t size = goes_by_group(among) ? ranks_.built_group : among.size;
    const std::size_t partial_sums = slice * ((among.size / size) - 1);
    return (slice * width * (among.size / size) * (size - 1)) + (partial_sums * sizeof(float));
  }

 private:
  [[nodiscard]] bool goes_by_group(team among) const {
    return among == ranks_.replica() && ranks_.sends_by_group &&
           ranks_.sum_group == ranks_.built_group;
  }

  /// Each rank sends every slice straight to its owner, who adds them.
  void reduce_at_owners(team among, const reduction& task, std::span<std::byte> buffer) {
    const any_span received{task.whole.type, buffer};
    const std::size_t width = received.width();
    const std::size_t stride = task.stride * width;
    const sum_order order{among == ranks_.replica() ? ranks_.sum_group : among.size};
    for_each_chunk(
        {0, task.mine.size()}, round_size(task.mine.size(), received.size() / among.size),
        [&](index_range part) {
          const std::size_t skipped = part.begin * width;
          transfer round{collective::all_to_all, among, nullptr, buffer.data(),
                         part.size() * width,    stride};
          round.scattered = {task.scattered.starts, skipped};
          round.from = round.scattered.empty() ? &task.whole.bytes[skipped] : nullptr;
          queue_->run(round.in_round_from(part.begin));
          const std::byte* const own = round.scattered.empty()
                                           ? round.from + (among.index() * stride)
                                           : round.scattered[among.index()];
          queue_->average(stream::transfer, received.subspan(0, among.size * part.size()),
                          task.mine.subspan(part.begin, part.size()),
                          {task.add, order, among.index(), own});
        });
  }

  /// The rank at place j of each group first adds, over its group, the slices of all ranks at place
  /// j. It then sends each of those partial sums to the slice's owner, who adds them over the
  /// groups.
  ///
  /// The partial sums of a few rounds are under way at once, each in a lane of the buffer, so that
  /// the network stays busy while the next round is added.
  void reduce_by_group(const reduction& task, std::span<std::byte> buffer) {
    const team group = ranks_.group();
    const team across = ranks_.across_groups();
    const std::size_t width = task.whole.width();
    const std::size_t slice = task.mine.size();
    // A long message waits for a handshake, and it takes about eight in flight to hide those.
    const std::size_t wanted = std::max<std::size_t>(8 / (across.size - 1), 2);
    const std::size_t lane_width = 2 * across.size * sizeof(float);
    const std::size_t lanes =
        std::min({wanted, queue_->lanes(),
                  ((buffer.size() / granule) - (ranks_.shards * width)) / lane_width});
    const std::size_t round =
        round_size(slice, buffer.size() / ((ranks_.shards * width) + (lanes * lane_width)));
    const any_span received{task.whole.type, buffer};
    const any_span floats{format::fp32, buffer.subspan(round * ranks_.shards * width)};
    const auto part_of = [&](std::size_t n) {
      return index_range{n * round, std::min((n + 1) * round, slice)};
    };
    // A round's partial sums: those that this rank sends, or those that it receives.
    const auto partials = [&](std::size_t n, bool sent) {
      return floats.subspan(((2 * (n % lanes)) + (sent ? 0 : 1)) * across.size * round,
                            across.size * part_of(n).size());
    };

    const std::size_t rounds = divide_up(slice, round);
    for (std::size_t next = 0; next < rounds + lanes - 1; ++next) {
      if (next < rounds) {
        const index_range part = part_of(next);
        queue_->run(transfer{collective::all_to_all, group, &task.whole.bytes[part.begin * width],
                             buffer.data(), part.size() * width, task.stride * width, across.size,
                             group.size * task.stride * width}
                        .in_round_from(part.begin));
        queue_->average(stream::transfer, received.subspan(0, ranks_.shards * part.size()),
                        partials(next, true), {.order = {.divisor = 1}});
        queue_->start(transfer{collective::all_to_all, across, partials(next, true).bytes.data(),
                               partials(next, false).bytes.data(), part.size() * sizeof(float)}
                          .in_round_from(part.begin),
                      next % lanes);
      }
      if (next + 1 >= lanes) {
        const std::size_t oldest = next + 1 - lanes;
        const index_range part = part_of(oldest);
        const any_span own =
            partials(oldest, true).subspan(across.index() * part.size(), part.size());
        queue_->finish(oldest % lanes);
        queue_->average(stream::transfer, partials(oldest, false),
                        task.mine.subspan(part.begin, part.size()),
                        {task.add, {.divisor = ranks_.shards}, across.index(), own.bytes.data()});
      }
    }
  }
};

}  // namespace shardstep::detail
