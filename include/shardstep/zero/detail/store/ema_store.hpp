#pragma once

// The exponential moving average of a rank's weights, and its turn in their place. The updater
// advances it.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <shardstep/zero/detail/store/weight_store.hpp>

namespace shardstep::detail {

/// It is sharded and offloaded as the states are. A swap changes only the working weights, which
/// are then made again from their master, or else come back from a stash.
class ema_store {
 public:
  ema_store(const array_table& table, const engine_setup& setup, weight_store& weights)
      : array(table, array_role::ema, format::fp32, weights.queue),
        decay(setup.options.ema_decay.value_or(0.0)),
        places_(table.places),
        weights_(weights),
        exchange_(make_exchange(table, setup, weights.queue)),
        owned_(table.split.owned_pieces()) {
    if (table.find(array_role::stashed_weights) != nullptr) {
      stash_.emplace(table, array_role::stashed_weights, setup.formats.working, weights.queue);
    }
  }

  /// Counts an update, and returns how far it moves the average towards the weights.
  [[nodiscard]] float next_rate() {
    return updates++ == 0 ? 1.0F : static_cast<float>(1.0 - decay);
  }

  /// Collective. Gives the model the average, rounded to the working type, or its own weights back.
  void swap(bool in) {
    std::vector<float> values;
    weights_.replace_working([&] {
      for (const piece& mine : owned_) {
        for_each_chunk(mine.range, values_per_copy, [&](index_range range) {
          values.resize(range.size());
          swap_part(in, {mine.tensor, range}, values);
        });
      }
    });
    is_swapped_in = in;
  }

  /// Collective. Gives the average of a trained piece to the `readers`.
  void read(piece source, std::span<float> values, audience readers) const {
    exchange_->read(array, source, values, readers,
                    [&](piece part, std::span<float> some) { array.read(part, some); });
  }

  /// Collective. After each rank has written its slices, sends them to the ranks that keep copies.
  void replicate() const {
    exchange_->replicate(array, {0, places_.buckets()});
    weights_.queue.await();
  }

  shard_array array;
  double decay;
  std::int64_t updates = 0;
  bool is_swapped_in = false;

 private:
  /// Working weights that no master can restore wait in the stash.
  void swap_part(bool in, piece part, std::span<float> room) const {
    const weight_arrays& weights = weights_.arrays;
    if (stash_) {
      const auto bytes = as_writable_bytes(room).first(stash_->width().bytes_for(room.size()));
      (in ? weights.trained : *stash_).get(part, bytes);
      (in ? *stash_ : weights.trained).put(part, bytes);
    }
    if (in || !stash_) {
      (in ? array : weights.authoritative(part.tensor)).read(part, room);
      weights.trained.write(part, room);
    }
  }

  const placement& places_;
  weight_store& weights_;
  std::unique_ptr<exchange> exchange_;
  std::vector<piece> owned_;
  std::optional<shard_array> stash_;
};

}  // namespace shardstep::detail
