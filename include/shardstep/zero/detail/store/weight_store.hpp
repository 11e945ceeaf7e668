#pragma once

// A rank's weights: how they are set, gathered for the caller, and published after an update.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <shardstep/zero/detail/exchange/make_exchange.hpp>
#include <shardstep/zero/detail/store/prefetcher.hpp>
#include <shardstep/zero/detail/store/weight_arrays.hpp>

namespace shardstep::detail {

class weight_store {
 public:
  /// The queue has an event for each gather buffer.
  weight_store(const array_table& table, const engine_setup& setup, lockstep& ranks)
      : queue(ranks, setup, table.gather_buffers.count()),
        arrays(table, setup, queue),
        places_(table.places),
        waves_(table.waves),
        poisons_(setup.options.poison_released),
        exchange_(make_exchange(table, setup, queue)),
        leases_(table.split, setup.options.max_gathered_units),
        prefetcher_(table),
        gather_buffers_(queue->allocate(tier::device, table.bytes(array_role::gathered_units))) {
    order_uploads();
    for (const unit_id unit : places_.model.units()) {
      if (arrays.trained.offloaded() && places_.is_resident(unit) &&
          places_.gathered_size(unit) > 0) {
        fail("offloaded weights cannot be resident, as those of '", places_.model.unit(unit).name,
             "' are; build the partition with largest_resident_unit = 0");
      }
    }
  }

  [[nodiscard]] bool is_initialized() const { return initialized_; }

  // These throw `usage_error`, which names the `action`, and are not collective.

  void require_initialized(const char* action) const {
    if (!initialized_) {
      fail("cannot ", action, " before the weights have values; call initialize first");
    }
  }
  void require_none_gathered(const char* action) const {
    if (!leases_.idle()) {
      fail("cannot ", action, " while holding the weights of ", leases_.holders(),
           "; release them first");
    }
  }

  /// A lease on a unit, and whether a handle had it already. Throws if too many are held.
  [[nodiscard]] std::pair<lease_ptr, bool> take_lease(unit_id unit) {
    const unit_spec& spec = places_.model.unit(unit);
    require_initialized("gather");
    // Whatever reads a released buffer has been queued by now. A later fetch into it waits for this
    // point only, and so can run beside the work that the caller queues in between.
    prefetcher_.collect(leases_,
                        [&](std::size_t buffer) { queue->record(stream::compute, buffer); });
    if (lease_ptr held = leases_.find(unit)) {
      return {std::move(held), true};
    }
    lease_ptr taken = leases_.take(unit);
    if (!taken) {
      fail("cannot gather '", spec.name, "' while holding ", leases_.holders(),
           "; release one, or raise max_gathered_units from ", leases_.limit());
    }
    return {std::move(taken), false};
  }

  /// Collective. Points a new lease at its unit's whole tensors, gathering them if need be.
  void gather(lease& taken) {
    // An empty unit has nothing to fetch, and so no buffer.
    const bool is_empty = places_.gathered_size(taken.unit) == 0;
    const bool in_reach =
        is_empty || (!poisons_ && arrays.trained.is_in_reach(places_.bucket_of(taken.unit)));
    std::size_t buffer = 0;
    if (!in_reach) {
      buffer = prefetcher_.claim(taken, [&](unit_id unit, std::size_t into) { fetch(unit, into); });
      queue.await(buffer);
    }
    if (!is_empty && places_.stage.shards_weights() && places_.world_size > 1 &&
        !places_.is_resident(taken.unit) &&
        arrays.trained.is_in_reach(places_.bucket_of(taken.unit))) {
      queue.check_calls();  // So that a rank that strays is found as it is with copying.
    }
    auto start = taken.tensors.begin();
    for (const tensor_id tensor : places_.model.unit(taken.unit).tensors) {
      const segment kind = places_.segment_of(tensor);
      const shard_array& array = arrays.of(kind);
      *start++ = in_reach ? array.start_of(tensor)
                          : in_buffer(buffer, taken.unit, kind).data() +
                                array.width().bytes_for(places_.offset_in_unit(tensor));
    }
  }

  /// Fills the buffer of a lease whose last handle is going with NaN.
  void poison(const lease& released) const {
    if (const std::optional<std::size_t> buffer = prefetcher_.held_by(released)) {
      for (const segment kind : all_segments) {
        queue->poison(in_buffer(*buffer, released.unit, kind));
      }
    }
  }

  /// Ends a step's passes. A fetch that was made in vain may still be reading the weights, so this
  /// waits for it before they are updated.
  void end_passes() {
    queue.await();
    order_uploads();
    prefetcher_.next_step();
  }

  /// Collective. Starts to send a wave's new weights to the ranks that keep copies of them, once
  /// the compute stream has written them.
  void publish(std::size_t wave) {
    queue->wait(stream::transfer);
    if (places_.stage.shards_states()) {
      exchange_->replicate(arrays.trained, waves_[wave]);
    }
  }
  void publish_all() {
    for (std::size_t wave = 0; wave < waves_.size(); ++wave) {
      publish(wave);
    }
  }

  /// Collective. Makes the next passes wait for all waves.
  void await_published() const {
    queue.await();
    exchange_->await_writers();
  }

  /// Collective. Gives the full-precision values of a piece to the `readers`.
  void read(piece source, std::span<float> values, audience readers = audience::all_ranks) const {
    exchange_->read(arrays.authoritative(source.tensor), source, values, readers,
                    [&](piece part, std::span<float> some) { arrays.read(part, some); });
  }

  /// Collective. Sets a piece to values that every rank has.
  void write(piece target, std::span<const float> values) {
    prepare_to_write();
    frozen_digests.erase(target.tensor);
    arrays.write(target, values);
    finish_writing();
  }

  /// Collective. Sets all weights: `write_own_slices` sets this rank's, which are then sent to the
  /// ranks that keep copies of them. If it throws, the weights have no values.
  void overwrite(function_ref<void()> write_own_slices) {
    initialized_ = false;
    frozen_digests.clear();
    is_from_weight_file = false;
    prepare_to_write();
    write_own_slices();
    const index_range buckets{0, places_.buckets()};
    arrays.for_each_copy([&](const shard_array& array) { exchange_->replicate(array, buckets); });
    exchange_->replicate(arrays.frozen, buckets);
    exchange_->replicate(arrays.frozen_fp32, buckets);
    queue.await();
    finish_writing();
  }

  /// Collective. Gives every replica the working weights that the first one's ranks own.
  void copy_first_replica() {
    prepare_to_write();
    for (const tensor_id tensor : places_.model.tensors()) {
      exchange_->replicate(arrays.of(tensor), tensor);
    }
  }

  /// Collective. Changes the working weights alone: `write_updated` sets those that this rank
  /// updates, which are then published.
  void replace_working(function_ref<void()> write_updated) {
    prepare_to_write();
    write_updated();
    publish_all();
    await_published();
  }

  /// Of the full-precision values of this rank's slice of a tensor.
  [[nodiscard]] squared_norm own_norm(tensor_id tensor) const {
    const piece mine = places_.piece_of(tensor, places_.rank);
    const shard_array& precise = arrays.authoritative(tensor);
    queue->wait(stream::transfer);
    if (!precise.offloaded() && !weight_arrays::is_remainder(precise)) {
      return queue->sum_squares_of({precise.type(), precise.bytes_at(mine)});
    }
    squared_norm sum;
    std::vector<float> values;
    for_each_chunk(mine.range, values_per_copy, [&](index_range part) {
      values.resize(part.size());
      arrays.read({tensor, part}, values);
      sum += queue->sum_squares_on_host(values);
    });
    return sum;
  }

  /// Asks `fill` for this rank's slices, a bounded range at a time.
  void fill_own_slices(function_ref<void(tensor_id, std::size_t, std::span<float>)> fill) const {
    constexpr std::size_t values_per_fill = std::size_t{1} << 16U;
    std::vector<float> values;
    for (const tensor_id tensor : places_.model.tensors()) {
      for_each_chunk(places_.piece_of(tensor, places_.rank).range, values_per_fill,
                     [&](index_range chunk) {
                       values.assign(chunk.size(), 0.0F);
                       fill(tensor, chunk.begin, values);
                       arrays.write({tensor, chunk}, values);
                     });
    }
  }

  /// Collective. The first trained weight on any rank whose working copy is not finite, with its
  /// full-precision value. It reads every weight, so it is only for a run that is stuck.
  [[nodiscard]] std::optional<std::pair<tensor_id, float>> first_non_finite() const {
    struct finding {
      std::size_t tensor = SIZE_MAX;
      double value = 0;
    } mine;
    std::array<float, 4096> buffer{};
    queue->wait(stream::transfer);
    for (const tensor_id tensor : places_.model.tensors()) {
      for_each_chunk(
          places_.piece_of(tensor, places_.rank).range, buffer.size(), [&](index_range part) {
            if (mine.tensor == SIZE_MAX && !places_.model.tensor(tensor).frozen) {
              const std::span<float> values = std::span{buffer}.first(part.size());
              arrays.read({tensor, part}, values);
              const auto bad =
                  std::ranges::find_if(values, [](float x) { return !is_finite_float(x); });
              if (const float* found =
                      bad != values.end() ? &*bad : arrays.first_too_large(tensor, values)) {
                mine = {index_of(tensor), *found};
              }
            }
          });
    }
    std::vector<finding> all;
    exchange_->gather_values(mine, all);
    const finding first = std::ranges::min(all, {}, &finding::tensor);
    if (first.tensor == SIZE_MAX) {
      return std::nullopt;
    }
    return std::pair{tensor_id{first.tensor}, static_cast<float>(first.value)};
  }

  /// Forgets the order of gathers, since ranks may have broken off a step at different points.
  void restart() { prefetcher_.restart(); }

  checked_queue queue;
  weight_arrays arrays;
  /// What saves have worked out from this rank's slices of frozen tensors. A write removes its own.
  std::map<tensor_id, std::uint64_t> frozen_digests;
  /// Whether `load_weights` was the last to overwrite them.
  bool is_from_weight_file = false;

 private:
  /// An upload waits for nothing but its buffer's event. This puts all later ones after the compute
  /// stream's work so far, which may be clearing the buffers, or writing the offloaded weights.
  void order_uploads() const {
    for (std::size_t buffer = 0; arrays.trained.offloaded() && buffer < prefetcher_.buffers();
         ++buffer) {
      queue->record(stream::compute, buffer);
    }
  }

  void prepare_to_write() {
    prefetcher_.forget();
    queue->wait(stream::transfer);
  }

  void finish_writing() {
    // A step syncs the files that it writes. It never writes frozen weights, so sync those here.
    arrays.frozen.sync();
    arrays.frozen_fp32.sync();
    exchange_->await_writers();
    initialized_ = true;
    arrays.is_provisional = false;
  }

  /// A gather buffer holds a unit's segments one after another.
  [[nodiscard]] std::span<std::byte> in_buffer(std::size_t buffer, unit_id unit,
                                               segment kind) const {
    const std::size_t skipped = prefetcher_.offset(buffer) + places_.gathered_before(kind, unit);
    return gather_buffers_.span().subspan(
        arrays.trained.width().bytes_for(skipped),
        arrays.of(kind).width().bytes_for(places_.extent(kind, unit).size()));
  }

  void fetch(unit_id unit, std::size_t buffer) const {
    const std::size_t bucket = places_.bucket_of(unit);
    queue->wait(stream::transfer, buffer);
    if (arrays.trained.is_in_reach(bucket)) {
      copy_from_arrays(unit, buffer);
      return;
    }
    for (const segment kind : all_segments) {
      const std::span<std::byte> whole = in_buffer(buffer, unit, kind);
      if (arrays.of(kind).offloaded() && !whole.empty()) {
        arrays.of(kind).load_slice(bucket, whole, buffer);
      }
      exchange_->all_gather(arrays.of(kind), bucket, whole);
    }
    queue->record(stream::transfer, buffer);
  }

  /// With `poison_released`, even a unit that could be read where it is gets a buffer.
  void copy_from_arrays(unit_id unit, std::size_t buffer) const {
    for (const tensor_id tensor : places_.model.unit(unit).tensors) {
      const shard_array& array = arrays.of(tensor);
      const std::size_t size = places_.model.tensor(tensor).size();
      const any_span to =
          any_span{array.type(), in_buffer(buffer, unit, places_.segment_of(tensor))}.subspan(
              places_.offset_in_unit(tensor), size);
      if (size > 0) {
        queue->average(stream::compute, {to.type, {array.start_of(tensor), to.bytes.size()}}, to,
                       {});
      }
    }
  }

  const placement& places_;
  std::vector<index_range> waves_;
  bool poisons_;
  std::unique_ptr<exchange> exchange_;
  lease_table leases_;
  prefetcher prefetcher_;
  allocation<std::byte> gather_buffers_;
  bool initialized_ = false;
};

}  // namespace shardstep::detail
