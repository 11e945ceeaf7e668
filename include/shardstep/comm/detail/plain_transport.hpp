#pragma once

// The transport over a communicator of the caller's own, which has only collectives of all ranks.

#include <cstddef>
#include <span>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/comm/single.hpp>
#include <shardstep/core/blocks.hpp>

namespace shardstep::detail {

/// Its transfers have one run, and an `all_gather`'s slots lie end to end.
class plain_transport final : public transport {
 public:
  plain_transport(communicator_ref ranks, bool has_smaller_teams)
      : ranks_(ranks), staged_(has_smaller_teams ? 2 * size() * staged_bytes : 0) {}

  void run(const transfer& what, void* /*stream*/) override {
    const std::span<std::byte> to{what.to, what.among.size * what.bytes};
    if (what.among.size < size()) {
      for_each_chunk({0, what.bytes}, staged_bytes, [&](index_range part) { stage(what, part); });
    } else if (what.kind == collective::all_gather) {
      ranks_.all_gather({what.from, what.bytes}, to);
    } else {
      ranks_.all_to_all({what.from, what.source(size() - 1, 0) + what.bytes}, what.stride, to);
    }
  }

 private:
  static constexpr std::size_t staged_bytes = std::size_t{1} << 14U;

  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(ranks_.size()); }

  /// A smaller team's transfer is an all-to-all of all ranks, of which only its own slots matter.
  void stage(const transfer& what, index_range part) {
    const std::span<std::byte> sent = std::span{staged_}.first(size() * part.size());
    const std::span<std::byte> received = std::span{staged_}.last(sent.size());
    const auto slot = [&](std::span<std::byte> all, std::size_t place) {
      return all.subspan(what.among.member(place) * part.size(), part.size());
    };
    for (std::size_t place = 0; place < what.among.size; ++place) {
      copy_bytes(what.from + what.source(place, 0) + part.begin, slot(sent, place));
    }
    ranks_.all_to_all(sent, part.size(), received);
    for (std::size_t place = 0; place < what.among.size; ++place) {
      copy_bytes(slot(place == what.among.index() ? sent : received, place).data(),
                 {what.target(place, 0) + part.begin, part.size()});
    }
  }

  communicator_ref ranks_;
  std::vector<std::byte> staged_;
};

}  // namespace shardstep::detail
