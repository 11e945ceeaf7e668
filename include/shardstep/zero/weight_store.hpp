#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/memory/buffer.hpp>
#include <shardstep/storage/parameter_bytes.hpp>
#include <shardstep/zero/array_sizes.hpp>
#include <shardstep/zero/gather_rooms.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/partition.hpp>
#include <shardstep/zero/slot_pool.hpp>
#include <shardstep/zero/team.hpp>
#include <shardstep/zero/unit_view.hpp>
#include <shardstep/zero/weight_arrays.hpp>

namespace shardstep::detail {

/// `fill(tensor, first, values)` sets the elements of `tensor` from index `first` on.
template <class Fill>
concept weight_filler = std::invocable<Fill&, tensor_id, std::size_t, std::span<float>>;

/// All of `parameter_shard` that depends only on the type of the working weights.
template <element_type Element, compute_device Device>
class weight_store {
  using queue = side_queue<Device>;

 public:
  using element = Element;
  using view = unit_view<const element>;

  /// Sets every weight. Each element is asked for on one rank only, a bounded range at a time, so
  /// no rank holds the model and replicas cannot differ. If `fill` throws on any rank, this
  /// throws on all of them, and the weights have no values until it is called again.
  template <weight_filler Fill>
  void initialize(Fill fill) {
    require_none_gathered("initialize");
    team_.agree({operation::initialize});
    begin_setting();
    team_.succeed_together("filling its weights", [&] { fill_own_slices(fill); });
    end_setting();
  }

  /// The whole weights of a unit. Throws, and never waits, if too many units are held already.
  view gather(unit_id unit) {
    const unit_spec& spec = team_.model().unit(unit);
    require_initialized("gather");
    // Whatever reads a released room has been queued by now. A later fetch into it waits for this
    // point only, and so can run beside the work that the caller queues in between.
    rooms_.collect(slots_, [&](std::size_t room) { queue_.mark_main(room); });
    auto slot = slots_.find(unit);
    const bool present = slot != nullptr;
    slot = present ? slot : slots_.take(unit);
    if (!slot) {
      fail("cannot gather '", spec.name, "' while holding ", slots_.occupants(),
           "; release one, or raise max_gathered_units from ", slots_.limit());
    }
    team_.note({operation::gather, index_of(unit), present ? 1U : 0U});
    if (arrays_.trained.is_whole(team_.places().bucket_of(unit)) && !arrays_.trained.offloaded()) {
      return {std::move(slot), arrays_.trained.of(unit).data(), arrays_.frozen.of(unit).data()};
    }
    const std::size_t room =
        rooms_.claim(*slot, [&](unit_id wanted, std::size_t into) { fetch(wanted, into); });
    if (!present) {
      team_.wait([&] { queue_.join_mark(room); });
    }
    return {std::move(slot), in_room(room, unit, segment::trained).data(),
            in_room(room, unit, segment::frozen).data()};
  }

  /// Ends a step: sends each rank's updated pieces to the ranks that keep copies of them.
  void publish() {
    require_none_gathered("publish");
    team_.agree({operation::publish});
    update_and_publish([](std::size_t /*wave*/) {});
  }

  /// Gives every rank the full-precision values of a tensor from index `first` on.
  void read(tensor_id tensor, std::size_t first, std::span<float> values) {
    const piece source = checked_piece(team_.model(), tensor, first, values.size());
    require_initialized("read");
    if (arrays_.trained.on_disk()) {
      queue_.join_main();  // A prefetch may be using the file's window.
    }
    team_.agree({operation::read, index_of(tensor), checksum(source.range)});
    arrays_.deciding(tensor).read(queue_, source, values, [&](piece part, std::span<float> some) {
      arrays_.download(queue_, part, some);
    });
  }

  /// Sets the weights from index `first` on, rounding to nearest. Every rank passes the same
  /// values. It may stand in for `initialize`: what is never written is then zero.
  void write(tensor_id tensor, std::size_t first, std::span<const float> values) {
    const piece target = checked_piece(team_.model(), tensor, first, values.size());
    require_none_gathered("write");
    team_.agree({operation::write, index_of(tensor),
                 team_.size() > 1 ? checksum(as_bytes(values), checksum(target.range)) : 0});
    drop_prefetched();
    queue_.follow_main();
    arrays_.write(queue_, target, values);
    require_sound_files();
    initialized_ = true;
  }

  [[nodiscard]] memory_plan memory() const {
    return arrays_.memory() + buffers_in(tier::device, queue::has_host_tier, gathered_.bytes());
  }

  [[nodiscard]] const traffic_counters& traffic() const { return team_.traffic(); }

  /// Throws `usage_error` unless the weights may be updated now. Not collective.
  void require_updatable() const {
    require_initialized("step");
    require_none_gathered("step");
  }

 protected:
  weight_store(team members, parameter_bytes bytes, const zero_options& options,
               const Device& device)
      : team_(std::move(members)),
        slots_(team_.split(), checked_count("max_gathered_units", options.max_gathered_units),
               std::min(static_cast<std::size_t>(options.max_gathered_units),
                        team_.model().units().size()),
               false),
        rooms_(plan_rooms(options)),
        queue_(device, team_.ranks(), checked_offload(options, stage()), rooms_.count()),
        arrays_(team_, queue_, bytes, options.offload),
        gathered_(queue_.main(), rooms_.elements(), queue_.memory()) {}

  static std::string describe_settings(parameter_bytes bytes, const zero_options& options) {
    return concat(element_name<element>, " weights\n", bytes.master, " more bytes for each weight",
                  "\nmax_gathered_units = ", options.max_gathered_units,
                  "\nmax_micro_batches = ", options.max_micro_batches, "\noverlap ",
                  options.overlap ? "on" : "off", "\nprefetch_bytes = ",
                  options.prefetch_bytes ? concat(*options.prefetch_bytes) : "unset", "\n",
                  describe_files(options.offload));
  }

  [[nodiscard]] weight_arrays<Element>& arrays() { return arrays_; }

 private:
  template <element_type, element_type, compute_device>
  friend class optimizer_core;
  template <class>
  friend class state_of_core;

  static constexpr std::size_t fill_size = std::size_t{1} << 16U;

  /// Between these two, each rank stores its own slices, and the weights count as having no values.
  void begin_setting() {
    initialized_ = false;
    drop_prefetched();
    queue_.follow_main();
  }
  void end_setting() {
    require_sound_files();
    arrays_.for_each(
        [&](shard_array& array) { array.synchronize(queue_, {0, team_.places().buckets()}); });
    team_.wait([&] { queue_.join_main(); });
    initialized_ = true;
  }

  void require_sound_files() {
    // No step confirms these, as it does the other files.
    if (const scratch_file* file = arrays_.frozen.file()) {
      team_.use_files([&] { file->confirm_writes(); });
    }
    bool any_on_disk = false;
    arrays_.for_each([&](const shard_array& array) { any_on_disk |= array.on_disk(); });
    if (any_on_disk) {
      team_.require_sound_files();
    }
  }

  /// Before the weights are set. Uploads wait for earlier fetches, but writes to a file do not.
  void drop_prefetched() {
    if (arrays_.trained.on_disk()) {
      queue_.join_main();
    }
    rooms_.forget();
  }

  [[nodiscard]] zero_stage stage() const { return team_.split().stage(); }

  [[nodiscard]] gather_rooms plan_rooms(const zero_options& options) const {
    const placement& places = team_.places();
    const bool offloaded = is_offloaded(options.offload.weights, queue::has_host_tier);
    for (const unit_id unit : team_.model().units()) {
      if (offloaded && places.is_resident(unit) && gathered_size(places, unit) > 0) {
        fail("offloaded weights cannot be resident, as those of '", team_.model().unit(unit).name,
             "' are; build the partition with largest_resident_unit = 0");
      }
    }
    // Enough for forward, recomputation and backward, and a unit or two more often.
    const std::size_t gathers = 4 * team_.model().units().size() *
                                checked_count("max_micro_batches", options.max_micro_batches);
    return {size_gather_rooms(places, stage(), options, offloaded, sizeof(element)),
            std::min(gathers, std::size_t{1} << 16U), queue::main_lags};
  }

  [[nodiscard]] std::span<element> in_room(std::size_t room, unit_id unit, segment kind) {
    const std::size_t trained = team_.places().extent(segment::trained, unit).size();
    return gathered_.span().subspan(rooms_.offset(room) + (kind == segment::frozen ? trained : 0),
                                    team_.places().extent(kind, unit).size());
  }

  void fetch(unit_id unit, std::size_t room) {
    const std::size_t bucket = team_.places().bucket_of(unit);
    constexpr cargo weights = &traffic_counters::weight_bytes;
    queue_.follow_mark(room);
    arrays_.trained.gather(queue_, weights, bucket, in_room(room, unit, segment::trained));
    arrays_.frozen.gather(queue_, weights, bucket, in_room(room, unit, segment::frozen));
    queue_.mark_side(room);
  }

  /// Calls `update(wave)` for each wave, and sends its weights while the next is updated.
  template <class Update>
  void update_and_publish(Update update) {
    queue_.join_main();  // A fetch that was made in vain may still be reading the weights.
    rooms_.next_step();
    const std::vector<index_range>& waves = team_.places().waves();
    for (std::size_t wave = 0; wave < waves.size(); ++wave) {
      update(wave);
      queue_.follow_main();
      if (stage().shards_states()) {
        arrays_.trained.synchronize(queue_, waves[wave]);
      }
    }
    team_.wait([&] { queue_.join_main(); });
  }

  void skip_step() { rooms_.next_step(); }

  template <class Fill>
  void fill_own_slices(Fill& fill) {
    std::vector<float> values;
    for (const tensor_id tensor : team_.model().tensors()) {
      const index_range mine = team_.split().slice_of(tensor, team_.split().rank());
      for_each_chunk(mine, fill_size, [&](index_range chunk) {
        values.assign(chunk.size(), 0.0F);
        fill(tensor, chunk.begin, std::span{values});
        arrays_.write(queue_, {tensor, chunk}, values);
      });
    }
  }

  void require_initialized(const char* action) const {
    if (!initialized_) {
      fail("cannot ", action, " before the weights have values; call initialize first");
    }
  }

  void require_none_gathered(const char* action) const {
    if (!slots_.idle()) {
      fail("cannot ", action, " while holding the weights of ", slots_.occupants(),
           "; release them first");
    }
  }

  team team_;
  slot_pool slots_;
  gather_rooms rooms_;
  queue queue_;
  weight_arrays<Element> arrays_;
  buffer<element> gathered_;
  bool initialized_ = false;
};

}  // namespace shardstep::detail
