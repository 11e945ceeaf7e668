#pragma once

// A rank's gradients through one step: each unit is opened and reduced for each micro-batch, then
// all are finished, used and cleared.

#include <algorithm>
#include <cstddef>
#include <vector>

#include <shardstep/zero/detail/store/gradient_sums.hpp>
#include <shardstep/zero/detail/store/leases.hpp>
#include <shardstep/zero/unit_view.hpp>

namespace shardstep::detail {

class gradient_store {
 public:
  /// The queue has an event for each buffer, and then one for the latest reduction.
  gradient_store(const array_table& table, const engine_setup& setup, lockstep& ranks)
      : queue(ranks, setup, table.gradient_buffers.count() + 1),
        sums(table, setup, queue),
        max_micro_batches(static_cast<std::size_t>(setup.options.max_micro_batches)),
        places_(table.places),
        type_(setup.formats.gradient),
        opens_sums_(table.opens_sums),
        reduces_promptly_(table.reduces_promptly),
        sums_locally_(!places_.stage.shards_gradients() && setup.ranks.size() > 1),
        waits_for_step_(sums_locally_ && setup.options.reduce_at_step),
        leases_(table.split, setup.options.max_open_gradients, table.spare_buffers,
                (setup.options.overlap && !reduces_promptly_) || setup.options.poison_released),
        buffers_(table.gradient_buffers),
        memory_(*table.find(array_role::open_gradients), places_, queue->memory(tier::device),
                setup.shared),
        progress_(places_.model.units().size()),
        lent_unused_(sums.array.is_lent() ? places_.model.tensors().size() : 0) {
    queue->commit(tier::device, memory_.span());
  }

  // These throw `usage_error`, and are not collective.

  void require_none_open() const {
    if (!leases_.idle()) {
      fail("the gradients of ", leases_.holders(), " are still open; reduce or release them first");
    }
  }
  void require_finishable() const {
    for (const unit_id unit : places_.model.units()) {
      if (progress_[index_of(unit)].awaits_reduce) {
        fail("the gradients of '", places_.model.unit(unit).name,
             "' were opened but not reduced; reduce them, or discard this step's gradients");
      }
    }
    if (!under_way() && !waits_for_step_) {
      fail(nothing_reduced,
           sums_locally_ ? ", or set reduce_at_step if only some ranks have one" : "");
    }
  }

  /// Whether any gradients have been opened since the last `clear`.
  [[nodiscard]] bool under_way() const {
    return std::ranges::any_of(
        progress_, [](unit_progress unit) { return unit.reductions > 0 || unit.awaits_reduce; });
  }

  /// A lease on memory for one micro-batch's gradients of a unit. Throws if too many are open.
  [[nodiscard]] lease_ptr open(unit_id unit, gradient_start start) {
    const unit_spec& spec = places_.model.unit(unit);
    lease_ptr taken = take_lease(unit, spec.name);
    const any_span memory = memory_of(*taken);
    if (reduces_promptly_) {
      queue.await(buffers_.count());
    } else if (!writes_sums(unit)) {
      queue.await(buffer_of(*taken));  // The buffer's last gradients may still be on their way.
    }
    if (start == gradient_start::zero) {
      writes_sums(unit) ? sums.zero_held(unit) : queue->zero(stream::compute, memory.bytes);
    }
    auto first = taken->tensors.begin();
    for (const tensor_id tensor : spec.tensors) {
      const std::size_t offset =
          places_.model.tensor(tensor).frozen ? 0 : places_.offset_in_unit(tensor);
      *first++ = (writes_sums(unit) ? sums.held(tensor) : memory.subspan(offset, 0).bytes).data();
    }
    progress_[index_of(unit)].awaits_reduce = true;
    return taken;
  }

  /// How many micro-batches of a leased unit have been reduced. Throws if the lease is not from
  /// here.
  [[nodiscard]] std::size_t reductions(const lease& open) const {
    if (leases_.find(open.unit).get() != &open) {
      fail("the gradients of '", open.split.layout().unit(open.unit).name,
           "' belong to another optimizer; reduce them there");
    }
    return progress_[index_of(open.unit)].reductions;
  }

  [[nodiscard]] bool is_reduced(unit_id unit) const {
    return progress_[index_of(unit)].reductions > 0;
  }

  /// As a handle's `mark_unused`, for the caller's buffers.
  void mark_unused(tensor_id tensor) {
    if (is_reduced(places_.model.unit_of(tensor))) {
      fail("cannot mark '", places_.model.tensor(tensor).name,
           "' as unused, since its unit was reduced; mark it before that");
    }
    lent_unused_[index_of(tensor)] = true;
  }

  /// Fills the buffer of gradients that have been reduced with NaN, once they have been sent.
  void poison(const lease& reduced) const {
    if (!writes_sums(reduced.unit)) {
      queue.await();
      queue->poison(memory_of(reduced).bytes);
    }
  }

  /// Whether `reduce` is collective for a unit's next micro-batch.
  [[nodiscard]] bool is_collective(unit_id unit) const {
    return !sums_locally_ || is_last_micro_batch(unit);
  }

  /// Whether a unit's sums are final once the transfer stream has done its work so far.
  [[nodiscard]] bool is_complete(unit_id unit) const {
    return progress_[index_of(unit)].is_complete;
  }

  /// Adds one micro-batch of a unit to its sums.
  void reduce(const lease& open) {
    note_uses(open);
    unit_progress& progress = progress_[index_of(open.unit)];
    if (sums.add(open.unit, memory_of(open), progress.reductions == 0)) {
      queue->record(stream::transfer, buffer_of(open));
    }
    if (is_last_micro_batch(open.unit)) {
      sums.complete(places_.bucket_of(open.unit));
      progress.is_complete = true;
    }
    ++progress.reductions;
    if (reduces_promptly_) {
      queue->record(stream::transfer, buffers_.count());
    }
    progress.awaits_reduce = false;
  }

  /// Collective. Ends the step's micro-batches, however few, and takes the norm.
  [[nodiscard]] gradient_summary finish() {
    if (!finished_) {
      complete_units();
      finished_ = true;
    }
    const squared_norm total = sums.global_norm();
    if (waits_for_step_ && total.norm() == 0 && !is_under_way_on_any_rank()) {
      clear();
      fail(nothing_reduced);
    }
    return total.finite() ? gradient_summary{total.norm()}
                          : gradient_summary{total.norm(), sums.first_non_finite()};
  }

  /// Forgets this step's gradients.
  void clear() {
    require_none_open();
    if (!finished_) {
      queue.await();  // Reductions may still be reading what the next backward pass overwrites.
    }
    std::ranges::fill(progress_, unit_progress{});
    sums.forget_marks();
    lent_unused_.assign(lent_unused_.size(), false);
    finished_ = false;
  }

  checked_queue queue;
  gradient_sums sums;
  std::size_t max_micro_batches;

 private:
  struct unit_progress {
    std::size_t reductions = 0;
    bool awaits_reduce = false;
    bool is_complete = false;
  };

  static constexpr const char* nothing_reduced =
      "no gradients were reduced since the last step; run a backward pass first";

  /// Whether a unit's sums can go to the other ranks after its next micro-batch.
  [[nodiscard]] bool is_last_micro_batch(unit_id unit) const {
    return progress_[index_of(unit)].reductions + 1 == max_micro_batches && !waits_for_step_ &&
           !places_.is_resident(unit) && !places_.extent(segment::trained, unit).empty();
  }

  /// Collective.
  [[nodiscard]] bool is_under_way_on_any_rank() const {
    std::vector<int> all;
    queue.communicate(
        [&](communicator_ref ranks) { all = gather_values(ranks, under_way() ? 1 : 0); });
    return std::ranges::max(all) != 0;
  }

  [[nodiscard]] lease_ptr take_lease(unit_id unit, const std::string& name) {
    if (sums.array.is_lent() && is_reduced(unit)) {
      fail("the gradients of '", name, "' were reduced already; reduce a unit only after its last ",
           "micro-batch");
    }
    if (finished_ || progress_[index_of(unit)].reductions == max_micro_batches) {
      fail("cannot open the gradients of '", name, "' again before the step: ",
           finished_ ? "they were finished; clear them first"
                     : concat("max_micro_batches is ", max_micro_batches,
                              "; raise it to accumulate, or reduce tied uses as one"));
    }
    if (leases_.find(unit)) {
      fail("the gradients of '", name, "' are already open; use that handle");
    }
    lease_ptr taken = leases_.take(unit);
    if (!taken) {
      fail("cannot open the gradients of '", name, "' beside those of ", leases_.holders(),
           "; reduce one, or raise max_open_gradients from ", leases_.limit());
    }
    return taken;
  }

  /// Other ranks may have used a tensor that this one has not, so it adds zeros for those.
  void note_uses(const lease& open) {
    const std::vector<tensor_id>& tensors = places_.model.unit(open.unit).tensors;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (const tensor_spec& spec = places_.model.tensor(tensors[i]);
          !open.unused[i] && (lent_unused_.empty() || !lent_unused_[index_of(tensors[i])])) {
        sums.mark_used(tensors[i]);
      } else if (!spec.frozen) {
        queue->zero(stream::compute, {open.tensors[i], spec.size() * any_span{type_, {}}.width()});
      }
    }
  }

  [[nodiscard]] bool writes_sums(unit_id unit) const {
    return opens_sums_ && sums.array.is_whole(places_.bucket_of(unit));
  }

  /// The pool has a buffer for each lease.
  [[nodiscard]] std::size_t buffer_of(const lease& open) const {
    return buffers_.dedicated_to(open.unit).value_or(buffers_.first_pooled() + open.index);
  }

  /// The padding between tensors may hold another unit's old gradients. It is sent and summed with
  /// the rest, but neither the norm nor the update reads it.
  [[nodiscard]] any_span memory_of(const lease& open) const {
    if (writes_sums(open.unit)) {
      return {type_, sums.array.is_lent() ? std::span<std::byte>{} : sums.array.held(open.unit)};
    }
    return any_span{type_, memory_.span()}.subspan(
        buffers_.extent(buffer_of(open)).begin, places_.extent(segment::trained, open.unit).size());
  }

  /// A unit that was never reduced counts as zero. The resident units are exchanged together, last.
  void complete_units() {
    for (const unit_id unit : places_.model.units()) {
      const unit_progress progress = progress_[index_of(unit)];
      if (progress.reductions == 0) {
        sums.zero(unit);
      }
      const bool is_zero_everywhere = progress.reductions == 0 && !sums_locally_;
      if (!progress.is_complete && !is_zero_everywhere && !places_.is_resident(unit)) {
        sums.complete(places_.bucket_of(unit));
      }
    }
    sums.complete(resident_bucket);
  }

  const placement& places_;
  format type_;
  bool opens_sums_;
  bool reduces_promptly_;
  /// Whether each rank may have its own micro-batches and units until a unit is complete, and
  /// whether none is complete before the step.
  bool sums_locally_;
  bool waits_for_step_;
  lease_table leases_;
  unit_buffers buffers_;
  row_memory memory_;
  std::vector<unit_progress> progress_;
  /// The tensors in the caller's buffers that it has marked since the last step.
  std::vector<bool> lent_unused_;
  bool finished_ = false;
};

}  // namespace shardstep::detail
