#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <shardstep/comm/communicator.hpp>
#include <shardstep/core/squared_norm.hpp>
#include <shardstep/cpu/backend.hpp>
#include <shardstep/memory/buffer.hpp>
#include <shardstep/storage/precision.hpp>
#include <shardstep/zero/array_sizes.hpp>
#include <shardstep/zero/gradient_sums.hpp>
#include <shardstep/zero/options.hpp>
#include <shardstep/zero/partition.hpp>
#include <shardstep/zero/slot_pool.hpp>
#include <shardstep/zero/team.hpp>
#include <shardstep/zero/unit_view.hpp>

namespace shardstep {

/// What a unit's gradients hold when they are opened. `unset` saves a pass over them, for a
/// backward pass that writes every element before it reads it.
enum class gradient_start : std::uint8_t { zero, unset };

/// What `gradient_shard::finish` found. It is the same on every rank.
struct gradient_summary {
  /// The global L2 norm of the gradients as they are stored, loss scale included.
  double norm = 0.0;
  /// The first tensor with a NaN or an infinity, if there is one.
  std::optional<tensor_id> non_finite_tensor{};
};

/// One rank's gradients, averaged over ranks and summed over micro-batches; sharded from stage 2.
/// A step goes: `open` and `reduce` for each unit and micro-batch, `finish`, the update, `clear`.
/// The constructor, `reduce` and `finish` are collective.
template <precision_policy Precision, compute_device Device = cpu<>>
class gradient_shard {
 public:
  using element = typename Precision::gradient;
  using view = unit_view<element>;

  gradient_shard(const partition& split, communicator_ref ranks, const zero_options& options = {},
                 const Device& device = {})
      : gradient_shard(detail::team(split, ranks, describe_settings(options)), options, device) {}

  /// Room for one micro-batch's gradients of a unit. Keep it open across all uses of a tied
  /// tensor. Throws, and never waits, if too many are open already.
  view open(unit_id unit, gradient_start start = gradient_start::zero) {
    const unit_spec& spec = team_.model().unit(unit);
    unit_progress& progress = progress_[index_of(unit)];
    if (finished_ || progress.reductions == max_micro_batches_) {
      detail::fail("cannot open the gradients of '", spec.name, "' again before the step: ",
                   finished_ ? "they were finished; clear them first"
                             : detail::concat("max_micro_batches is ", max_micro_batches_,
                                              "; raise it, or keep one handle across tied uses"));
    }
    if (slots_.find(unit)) {
      detail::fail("the gradients of '", spec.name, "' are already open; use that handle");
    }
    auto slot = slots_.take(unit);
    if (!slot) {
      detail::fail("cannot open the gradients of '", spec.name, "' beside those of ",
                   slots_.occupants(), "; reduce one, or raise max_open_gradients from ",
                   slots_.limit());
    }
    const std::span<element> room = room_of(*slot);
    if (!opens_in_place(unit)) {
      team_.wait([&] { queue_.join_mark(slot->index); });
    }
    if (start == gradient_start::zero) {
      detail::backend<Device>::zero(queue_.main(), room);
    } else if (!opens_in_place(unit)) {
      zero_padding(spec, room);
    }
    progress.awaits_reduce = true;
    return {std::move(slot), room.data(), nullptr};
  }

  /// Hands in what `open` gave. If it is refused, the handle stays valid.
  void reduce(view&& gradients) {
    const detail::slot_pool::slot& slot = slot_of(gradients);
    if (slots_.find(slot.unit).get() != &slot) {
      detail::fail("the gradients of '", slot.split.layout().unit(slot.unit).name,
                   "' belong to another optimizer; reduce them there");
    }
    unit_progress& progress = progress_[index_of(slot.unit)];
    team_.note({detail::operation::reduce, index_of(slot.unit), progress.reductions});
    std::visit(
        [&](auto& store) {
          if (store.add(queue_, slot.unit, room_of(slot), progress.reductions == 0)) {
            queue_.mark_side(slot.index);
          }
          if (++progress.reductions == max_micro_batches_ &&
              !team_.places().is_resident(slot.unit)) {
            store.complete(queue_, team_.places().bucket_of(slot.unit));
          }
        },
        store_);
    progress.awaits_reduce = false;
    view(std::move(gradients)).release();
  }

  /// Throws `usage_error` unless `finish` may be called now.
  void require_finishable() const {
    for (const unit_id unit : team_.model().units()) {
      if (progress_[index_of(unit)].awaits_reduce) {
        detail::fail(
            "the gradients of '", team_.model().unit(unit).name,
            "' were opened but not reduced; reduce them, or discard this step's gradients");
      }
    }
    if (std::all_of(progress_.begin(), progress_.end(),
                    [](const unit_progress& unit) { return unit.reductions == 0; })) {
      detail::fail("no gradients were reduced since the last step; run a backward pass first");
    }
  }

  /// Ends the step's micro-batches, however few. A unit that was never reduced counts as zero.
  gradient_summary finish() {
    require_finishable();
    team_.agree({detail::operation::finish});
    return std::visit(
        [&](auto& store) {
          if (!finished_) {
            complete_units(store);
            finished_ = true;
          }
          return summarize(store);
        },
        store_);
  }

  /// Whether gradients are summed in fp32, to be read with `accumulated` rather than `owned`.
  [[nodiscard]] bool accumulates() const { return max_micro_batches_ > 1; }

  /// The memory of an owned piece's gradient, which holds its value between `finish` and `clear`.
  [[nodiscard]] std::span<const element> owned(piece mine) { return sums_of<element>().at(mine); }
  [[nodiscard]] std::span<const float> accumulated(piece mine) { return sums_of<float>().at(mine); }

  /// Throws `usage_error` unless `clear` may be called now.
  void require_none_open() const {
    if (!slots_.idle()) {
      detail::fail("the gradients of ", slots_.occupants(),
                   " are still open; reduce or release them first");
    }
  }

  /// Forgets this step's gradients. Every rank must call it at the same point.
  void clear() {
    require_none_open();
    if (!finished_) {
      // Reductions may still be reading what the next backward pass overwrites.
      team_.wait([&] { queue_.join_main(); });
    }
    std::fill(progress_.begin(), progress_.end(), unit_progress{});
    finished_ = false;
  }

  [[nodiscard]] memory_plan memory() const {
    return std::visit(
        [&](const auto& store) {
          return store.sums.memory(&memory_use::gradients) +
                 detail::buffers_in(tier::device, detail::side_queue<Device>::has_host_tier,
                                    open_.bytes() + store.buffer_bytes());
        },
        store_);
  }

  [[nodiscard]] const traffic_counters& traffic() const { return team_.traffic(); }

 private:
  template <element_type, element_type, compute_device>
  friend class detail::optimizer_core;
  template <class>
  friend class detail::state_of_core;

  struct unit_progress {
    std::size_t reductions = 0;
    bool awaits_reduce = false;
  };

  using any_store = std::variant<detail::gradient_sums<element, element, Device>,
                                 detail::gradient_sums<element, float, Device>>;

  static std::string describe_settings(const zero_options& options) {
    return detail::concat(detail::element_name<element>,
                          " gradients\nmax_micro_batches = ", options.max_micro_batches,
                          "\nmax_open_gradients = ", options.max_open_gradients,
                          "\nreduce_buffer_bytes = ", options.reduce_buffer_bytes, "\n",
                          detail::describe_files(options.offload));
  }

  gradient_shard(detail::team members, const zero_options& options, const Device& device)
      : team_(std::move(members)),
        max_micro_batches_(detail::checked_count("max_micro_batches", options.max_micro_batches)),
        sums_take_backward_pass_(detail::sums_take_backward_pass(options)),
        rooms_(detail::size_gradient_rooms(team_.places(), team_.split().stage(), options)),
        slots_(team_.split(), static_cast<std::size_t>(options.max_open_gradients), rooms_.count,
               options.overlap),
        queue_(device, team_.ranks(), detail::checked_offload(options, team_.split().stage()),
               rooms_.count),
        store_(accumulates() ? any_store(std::in_place_index<1>, team_, queue_, options)
                             : any_store(std::in_place_index<0>, team_, queue_, options)),
        open_(queue_.main(), rooms_.elements(), queue_.memory()),
        progress_(team_.model().units().size()),
        norms_(team_.size()),
        culprits_(team_.size()) {}

  [[nodiscard]] bool opens_in_place(unit_id unit) const {
    return detail::opens_in_place(team_.places(), team_.split().stage(), sums_take_backward_pass_,
                                  unit);
  }

  [[nodiscard]] std::span<element> room_of(const detail::slot_pool::slot& slot) {
    if (opens_in_place(slot.unit)) {
      return std::get<0>(store_).sums.of(slot.unit);
    }
    return open_.span().subspan(slot.index * rooms_.largest_unit,
                                team_.places().extent(detail::segment::trained, slot.unit).size());
  }

  /// A room that another unit has used holds that one's gradients where this one has padding.
  void zero_padding(const unit_spec& unit, std::span<element> room) const {
    std::size_t end = 0;
    for (const tensor_id tensor : unit.tensors) {
      if (const tensor_spec& spec = team_.model().tensor(tensor); !spec.frozen) {
        const std::size_t offset = team_.places().offset_in_unit(tensor);
        detail::backend<Device>::zero(queue_.main(), room.subspan(end, offset - end));
        end = offset + spec.size();
      }
    }
    detail::backend<Device>::zero(queue_.main(), room.subspan(end));
  }

  template <class Store>
  void complete_units(Store& store) {
    for (const unit_id unit : team_.model().units()) {
      const std::size_t reductions = progress_[index_of(unit)].reductions;
      if (reductions == 0) {
        store.zero(queue_, unit);
      } else if (reductions < max_micro_batches_ && !team_.places().is_resident(unit)) {
        store.complete(queue_, team_.places().bucket_of(unit));
      }
    }
    store.complete(queue_, detail::resident_bucket);
  }

  template <class Store>
  gradient_summary summarize(Store& store) {
    team_.wait([&] { team_.finish_background(); });
    const squared_norm mine = store.sum_squares(queue_);
    team_.communicate([&] { detail::gather_into(team_.ranks(), mine, norms_); });
    squared_norm total;
    for (const squared_norm& norm : norms_) {
      total += norm;
    }
    if (total.finite()) {
      return {total.norm()};
    }
    const tensor_id culprit = first_non_finite(store);
    if (store.sums.on_disk()) {
      team_.require_sound_files();
    }
    team_.communicate([&] { detail::gather_into(team_.ranks(), culprit, culprits_); });
    return {total.norm(), *std::min_element(culprits_.begin(), culprits_.end())};
  }

  /// One past the last tensor if this rank's slices are finite.
  template <class Store>
  tensor_id first_non_finite(Store& store) const {
    for (const tensor_id tensor : team_.model().tensors()) {
      const piece mine{tensor, team_.split().slice_of(tensor, team_.split().rank())};
      if (!team_.model().tensor(tensor).frozen && !store.is_finite(queue_, mine)) {
        return tensor;
      }
    }
    return tensor_id{team_.model().tensors().size()};
  }

  detail::shard_array& sums() {
    return std::visit([](auto& store) -> detail::shard_array& { return store.sums; }, store_);
  }

  template <class Wanted>
  detail::shard_buffer<Wanted>& sums_of() {
    return std::visit(
        [&](auto& store) -> detail::shard_buffer<Wanted>& {
          if constexpr (std::same_as<decltype(store.sums), detail::shard_buffer<Wanted>>) {
            return store.sums;
          } else {
            detail::fail("with max_micro_batches = ", max_micro_batches_, ", read gradients with ",
                         accumulates() ? "accumulated()" : "owned()");
          }
        },
        store_);
  }

  detail::team team_;
  std::size_t max_micro_batches_;
  bool sums_take_backward_pass_;
  detail::gradient_room_sizes rooms_;
  detail::slot_pool slots_;
  detail::side_queue<Device> queue_;
  any_store store_;
  buffer<element> open_;
  std::vector<unit_progress> progress_;
  std::vector<squared_norm> norms_;
  std::vector<tensor_id> culprits_;
  bool finished_ = false;
};

}  // namespace shardstep
