#pragma once

// The order in which a rank updates its slices, and sends them on. This is arithmetic only.

#include <algorithm>
#include <cstddef>
#include <vector>

#include <shardstep/zero/detail/geometry/array_table.hpp>

namespace shardstep::detail {

/// An update goes in parts. These are the waves, or the chunks if the states are offloaded. Their
/// turns count from 0, whichever way the update goes.
class update_order {
 public:
  /// A wave may be sent once so many parts have been updated.
  struct release {
    std::size_t wave;
    std::size_t parts;
  };

  explicit update_order(const array_table& table)
      : by_chunk(is_offloaded(table.job.options.offload.states, table.job.on_gpu)),
        is_backwards(table.updates_backwards),
        parts(by_chunk ? divide_up(table.owned_elements, table.update_chunk) : table.waves.size()),
        places_(table.places),
        chunk_(table.update_chunk) {
    for (std::size_t turn = 0; turn < table.waves.size(); ++turn) {
      const std::size_t wave = is_backwards ? table.waves.size() - 1 - turn : turn;
      releases.push_back({wave, by_chunk ? turns_of(table.waves[wave]).end : turn + 1});
    }
  }

  /// The turns of the chunks that hold any of this rank's slices of some buckets.
  [[nodiscard]] index_range turns_of(index_range buckets) const {
    const std::size_t begin = places_.slice(segment::trained, buckets.begin).begin;
    const std::size_t end = places_.slice(segment::trained, buckets.end - 1).end;
    if (begin == end) {
      return {};
    }
    const index_range chunks{begin / chunk_, divide_up(end, chunk_)};
    return is_backwards ? index_range{parts - chunks.end, parts - chunks.begin} : chunks;
  }

  bool by_chunk;
  bool is_backwards;
  std::size_t parts;
  /// Every wave, in the order in which all ranks send them.
  std::vector<release> releases;

 private:
  const placement& places_;
  std::size_t chunk_;
};

}  // namespace shardstep::detail
