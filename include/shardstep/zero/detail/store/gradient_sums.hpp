#pragma once

// How gradients travel from the backward pass to their sums, and the norm of those sums.
//
// In a bucket that is held whole, micro-batches add up locally, and the ranks exchange the sum once
// a step. In any other, each micro-batch is exchanged at once, and only this rank's slice is kept.
// Sums in a file pass through one staging buffer, in the order of the transfer stream.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include <shardstep/zero/detail/exchange/make_exchange.hpp>

namespace shardstep::detail {

class gradient_sums {
 public:
  gradient_sums(const array_table& table, const engine_setup& setup, const checked_queue& queue)
      : array(table, array_role::gradients,
              setup.options.max_micro_batches > 1 ? format::fp32 : setup.formats.gradient, queue,
              setup),
        places_(table.places),
        ranks_(*setup.topology),
        queue_(queue),
        exchange_(make_exchange(table, setup, queue, table.bytes(array_role::received_gradients))),
        staging_(queue->allocate(tier::device, table.bytes(array_role::staged_gradients))),
        own_pieces_(array.on_disk() ? places_.buckets() : 1, empty_list()),
        bucket_norms_(places_.buckets()),
        message_(sizeof(squared_norm) +
                 (setup.options.skip_unused ? divide_up(places_.model.tensors().size(), 8) : 0)),
        messages_(ranks_.ranks * message_.size()),
        culprits_(ranks_.ranks) {
    for (const tensor_id tensor : places_.model.tensors()) {
      const piece mine = own_piece(tensor);
      if (!array.on_disk()) {
        append(own_pieces_.front(), array.bytes_at(mine));
      } else if (!mine.range.empty()) {
        const std::size_t bucket = places_.bucket_of(tensor);
        const std::size_t first = array.position(mine).begin - slice_of(bucket).begin;
        append(own_pieces_[bucket],
               staged(slice_of(bucket)).subspan(first, mine.range.size()).bytes);
      }
    }
  }

  /// What this rank holds of a tensor's sum, which must be in memory. A frozen tensor has none.
  [[nodiscard]] std::span<std::byte> held(tensor_id tensor) const {
    return array.bytes_at(
        {tensor, places_.model.tensor(tensor).frozen ? index_range{} : array.held_range(tensor)});
  }

  void zero_held(unit_id unit) const {
    for (const tensor_id tensor : places_.model.unit(unit).tensors) {
      queue_->zero(stream::compute, held(tensor));
    }
  }

  /// Takes one micro-batch's gradients of a unit. Returns whether the transfer stream reads them.
  [[nodiscard]] bool add(unit_id unit, any_span gradients, bool first) {
    const std::size_t bucket = places_.bucket_of(unit);
    if (gradients.bytes.empty()) {
      return false;
    }
    if (array.is_whole(bucket) && !array.on_disk()) {
      const bool is_there_already = gradients.bytes.data() == array.held(unit).data();
      for (const tensor_id tensor : places_.model.unit(unit).tensors) {
        if (const any_span sum = typed(held(tensor)); !is_there_already && sum.size() > 0) {
          const any_span part = gradients.subspan(places_.offset_in_unit(tensor), sum.size());
          queue_->average(stream::compute, part, sum, {!first});
        }
      }
      return false;
    }
    queue_->wait(stream::transfer);
    update_slice(bucket, !first, [&](any_span sum) {
      exchange_->reduce_scatter({bucket, gradients, sum, !first}, &bucket_norms_[bucket]);
    });
    return true;
  }

  /// Takes the place of `add` for a unit that had no micro-batch.
  void zero(unit_id unit) {
    bucket_norms_[places_.bucket_of(unit)] = {};
    const index_range slice = slice_of(places_.bucket_of(unit));
    if (array.on_disk() && !slice.empty()) {
      queue_->submit([=, this] { queue_->zero(stream::transfer, staged(slice).bytes); });
      array.store(slice, staged(slice).bytes);
    } else if (!array.on_disk() && !array.held(unit).empty()) {
      zero_held(unit);
      queue_->wait(stream::transfer);
    }
  }

  /// Collective. Runs once a step, after the last micro-batch of a bucket's units.
  void complete(std::size_t bucket) {
    if (slice_of(bucket).empty()) {
      return;
    }
    if (array.on_disk() || !array.is_whole(bucket)) {
      if (ranks_.replicas() > 1) {
        update_slice(bucket, true, [&](any_span sum) { exchange_->average_replicas(sum); });
      }
      return;
    }
    queue_->wait(stream::transfer);
    if (ranks_.ranks == 1) {
      return;
    }
    // At stage 0 every rank updates everything.
    const bool gathers = !places_.stage.shards_states();
    const auto reduce = [&](const bucket_window& window) {
      if (places_.world_size > 1) {
        exchange_->reduce_scatter(
            {bucket, window.whole, window.mine, false, window.stride, window.scattered},
            &bucket_norms_[bucket]);
      }
      if (ranks_.replicas() > 1) {
        exchange_->average_replicas(window.mine);
      }
      if (gathers) {
        exchange_->all_gather(window, traffic_kind::gradients);
      }
    };
    array.for_each_window(bucket, stretches::all, gathers ? stretches::all : stretches::own,
                          reduce);
  }

  /// Collective. Each rank of one replica counts its own slices, even where it holds more. The same
  /// message tells which tensors any rank has used.
  [[nodiscard]] squared_norm global_norm() {
    queue_.synchronize();
    squared_norm norm = exchange_->takes_norms() ? sum_of(bucket_norms_) : norm_of_own_pieces();
    std::memcpy(message_.data(), &norm, sizeof norm);
    queue_.communicate([&](communicator_ref all) { all.all_gather(message_, messages_); });
    squared_norm total;
    for (std::size_t rank = 0; rank < ranks_.ranks; ++rank) {
      const std::byte* its = &messages_[rank * message_.size()];
      std::memcpy(static_cast<void*>(&norm), its, sizeof norm);
      total += rank < ranks_.shards ? norm : squared_norm{};
      for (std::size_t i = sizeof norm; i < message_.size(); ++i) {
        message_[i] |= its[i];
      }
    }
    return total;
  }

  [[nodiscard]] bool tracks_uses() const { return message_.size() > sizeof(squared_norm); }

  /// Whether a tensor has a gradient: from this rank, or after `global_norm` from any. Without
  /// `skip_unused` every tensor counts as having one.
  [[nodiscard]] bool is_used(tensor_id tensor) const {
    const auto [byte, bit] = mark_of(tensor);
    return byte >= message_.size() || (message_[byte] & bit) == bit;
  }
  void mark_used(tensor_id tensor) {
    if (const auto [byte, bit] = mark_of(tensor); byte < message_.size()) {
      message_[byte] |= bit;
    }
  }
  void forget_marks() { std::ranges::fill(message_, std::byte{}); }

  /// Of this rank's slice of a tensor.
  [[nodiscard]] squared_norm own_norm(tensor_id tensor) const {
    const piece mine = own_piece(tensor);
    if (mine.range.empty()) {
      return {};
    }
    if (array.on_disk()) {
      array.load(array.position(mine), staged(mine.range).bytes);
    }
    return queue_->sum_squares_of(array.on_disk() ? staged(mine.range)
                                                  : typed(array.bytes_at(mine)));
  }

  /// Collective. The first tensor with a NaN or an infinity on any rank, which there must be.
  [[nodiscard]] tensor_id first_non_finite() {
    const std::vector<tensor_id>& tensors = places_.model.tensors();
    const auto mine =
        std::ranges::find_if(tensors, [&](tensor_id id) { return !own_norm(id).finite(); });
    exchange_->gather_values(mine == tensors.end() ? tensor_id{tensors.size()} : *mine, culprits_);
    return std::ranges::min(culprits_);
  }

  shard_array array;

 private:
  /// `queue_work` gets this rank's slice of a bucket in memory, with its values if it `reads` them.
  void update_slice(std::size_t bucket, bool reads, function_ref<void(any_span)> queue_work) const {
    const any_span sum = array.on_disk() ? staged(slice_of(bucket)) : typed(array.slice(bucket));
    if (array.on_disk() && reads) {
      array.load(slice_of(bucket), sum.bytes);
    }
    queue_work(sum);
    if (array.on_disk()) {
      array.store(slice_of(bucket), sum.bytes);
    }
  }

  static squared_norm sum_of(std::span<const squared_norm> norms) {
    squared_norm total;
    for (const squared_norm& norm : norms) {
      total += norm;
    }
    return total;
  }

  [[nodiscard]] squared_norm norm_of_own_pieces() const {
    squared_norm mine;
    for (std::size_t batch = 0; batch < own_pieces_.size(); ++batch) {
      if (array.on_disk() && !slice_of(batch).empty()) {
        array.load(slice_of(batch), staged(slice_of(batch)).bytes);
        queue_.synchronize();
      }
      mine += queue_->sum_squares(own_pieces_[batch]);
    }
    return mine;
  }

  [[nodiscard]] index_range slice_of(std::size_t bucket) const {
    return places_.slice(segment::trained, bucket);
  }
  [[nodiscard]] piece own_piece(tensor_id tensor) const {
    return places_.model.tensor(tensor).frozen ? piece{tensor, {}}
                                               : places_.piece_of(tensor, places_.rank);
  }
  [[nodiscard]] any_span typed(std::span<std::byte> bytes) const { return {array.type(), bytes}; }
  [[nodiscard]] any_span staged(index_range range) const {
    return typed(staging_.span()).subspan(0, range.size());
  }

  [[nodiscard]] any_span_list empty_list() const {
    return with_element(array.type(),
                        []<class T>(T /*element*/) { return any_span_list{span_list<T>{}}; });
  }

  static void append(any_span_list& list, std::span<std::byte> bytes) {
    std::visit([&]<class T>(span_list<T>& spans) { spans.extend(bytes_as<T>(bytes)); }, list);
  }

  static std::pair<std::size_t, std::byte> mark_of(tensor_id tensor) {
    return {sizeof(squared_norm) + (index_of(tensor) / 8), std::byte{1} << (index_of(tensor) % 8)};
  }

  const placement& places_;
  const topology& ranks_;
  const checked_queue& queue_;
  std::unique_ptr<exchange> exchange_;
  allocation<std::byte> staging_;
  /// What the norm reads, without the padding: one list, or for a file one for each bucket.
  std::vector<any_span_list> own_pieces_;
  /// Of this rank's slice of each bucket, if the exchange takes them.
  std::vector<squared_norm> bucket_norms_;
  /// What a rank tells the others in a step: the norm of its slices, and with `skip_unused` a bit
  /// for each tensor that it gave a gradient.
  std::vector<std::byte> message_;
  std::vector<std::byte> messages_;
  std::vector<tensor_id> culprits_;
};

}  // namespace shardstep::detail
