#pragma once

// The exchange of ranks that map the same memory. Gradients are summed from where the backward pass
// wrote them, and the communicator carries only a few bytes to say when. So a rank that strays,
// fails or stalls gives the same errors as with copying.

#include <cstddef>
#include <span>
#include <vector>

#include <shardstep/zero/detail/exchange/exchange.hpp>

namespace shardstep::detail {

class in_place_exchange final : public exchange {
 public:
  in_place_exchange(const array_table& table, const engine_setup& setup, const checked_queue& queue)
      : exchange(table.places, setup, queue),
        shared_(setup.shared),
        shares_weights_(table.shares_weights),
        arrivals_(places_.world_size),
        sources_(places_.world_size),
        pieces_(places_.buckets()) {
    for (const tensor_id tensor : places_.model.tensors()) {
      const index_range mine = places_.piece_of(tensor, places_.rank).range;
      if (!places_.model.tensor(tensor).frozen && !mine.empty()) {
        pieces_[places_.bucket_of(tensor)].push_back(mine.size());
      }
    }
  }

  /// The ranks tell each other where their gradients are, which also says that those are written.
  /// Each sums its slice of them, and they meet again so that none overwrites what another reads.
  void reduce_scatter(const reduction& task, squared_norm* norm) override {
    const std::size_t slice_bytes = task.mine.size() * task.whole.width();
    queue_->leave_to_caller();
    const auto sum = [=, this](communicator_ref ranks, std::span<const call_digest> digests) {
      fence();
      for (std::size_t rank = 0; rank < sources_.size(); ++rank) {
        sources_[rank] = shared_ + digests[rank].news + (places_.rank * slice_bytes);
      }
      // Streaming saves reading the old sums, unless they have to be read anyway.
      const bool streaming =
          is_large_ && !task.add && task.mine.bytes.data() != sources_[places_.rank];
      *norm = queue_->average_with_norm({task.whole.type,
                                         sources_,
                                         task.mine,
                                         task.add,
                                         pieces_[task.bucket],
                                         streaming,
                                         {ranks_.sum_group}});
      meet(ranks);
    };
    fence();
    queue_.transfer_in_place(task.whole.bytes.size() - slice_bytes,
                             task.whole.bytes.data() - shared_, sum);
  }

  [[nodiscard]] bool takes_norms() const override { return true; }

  /// There is only one.
  void average_replicas(any_span /*mine*/) override {}

  void await_writers() const override {
    if (shares_weights_) {
      queue_.communicate([&](communicator_ref ranks) { meet(ranks); });
    }
  }

 private:
  /// What a rank did to the shared memory before a message must happen before what another does
  /// after it. MPI promises that only of its own buffers.
  static void fence() { __sync_synchronize(); }

  void meet(communicator_ref ranks) const {
    fence();
    gather_into(ranks, std::byte{}, arrivals_);
    fence();
  }

  /// The start of the memory that all ranks map, each at an address of its own.
  const std::byte* shared_;
  bool shares_weights_;
  /// Whether the sums will have left the cache by the time that the update reads them.
  bool is_large_ = places_.held_before(segment::trained, residency::own_slices,
                                       places_.buckets()) >= elements_beyond_cache;
  mutable std::vector<std::byte> arrivals_;
  std::vector<const void*> sources_;
  /// This rank's pieces in its slice of each bucket. They start on consecutive block boundaries.
  std::vector<block_sequence> pieces_;
};

}  // namespace shardstep::detail
