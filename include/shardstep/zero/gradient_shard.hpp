#pragma once

// The gradients of a ZeRO optimizer as a container of their own, for a trainer that writes its own
// step.

#include <memory>
#include <span>
#include <utility>

#include <shardstep/cpu/backend.hpp>
#include <shardstep/zero/detail/engine/engine.hpp>

namespace shardstep {

/// One rank's gradients, averaged over ranks and summed over micro-batches; sharded from stage 2.
/// A step goes: `open` and `reduce` for each unit and micro-batch, `finish`, the update, `clear`.
template <precision_policy Precision, compute_device Device = cpu<>>
class gradient_shard {
 public:
  using element = typename Precision::gradient;
  using view = unit_view<element>;

  /// Collective. Allocates the gradients and their buffers.
  gradient_shard(const partition& split, communicator_ref ranks, const zero_options& options = {},
                 const Device& device = {})
      : engine_(std::make_unique<detail::engine>(detail::stores::gradients, split, ranks,
                                                 detail::storage_formats::of<Precision>(0), options,
                                                 detail::zero_backend<Device>::ops(device))),
        accumulates_(options.max_micro_batches > 1) {}

  /// Memory for one micro-batch's gradients of a unit. Keep it open across all uses of a tied
  /// tensor. Throws, and never waits, if too many are open already.
  view open(unit_id unit, gradient_start start = gradient_start::zero) {
    return view(engine_->open_gradients(unit, start));
  }

  /// Collective. Hands in what `open` gave. If it is refused, the handle stays valid.
  void reduce(view&& gradients) {
    engine_->reduce(lease_of(gradients));
    view(std::move(gradients)).release();
  }

  /// Collective. Ends the step's micro-batches, however few. A unit never reduced counts as zero.
  gradient_summary finish() { return engine_->finish_gradients(); }

  /// Whether gradients are summed in fp32, to be read with `accumulated` rather than `owned`.
  [[nodiscard]] bool accumulates() const { return accumulates_; }

  /// The memory of an owned piece's gradient, which holds its value between `finish` and `clear`.
  [[nodiscard]] std::span<const element> owned(piece mine) {
    return detail::bytes_as<element>(engine_->owned(detail::owned_array::gradient, mine));
  }
  [[nodiscard]] std::span<const float> accumulated(piece mine) {
    return detail::bytes_as<float>(engine_->owned(detail::owned_array::accumulated, mine));
  }

  /// Forgets this step's gradients. Every rank must call it at the same point.
  void clear() { engine_->clear_gradients(); }

  /// These throw `usage_error` unless `finish`, or `clear`, may be called now.
  void require_finishable() const { engine_->require_finishable(); }
  void require_none_open() const { engine_->require_none_open(); }

  /// What this container holds, and what it has sent.
  [[nodiscard]] memory_plan memory() const { return engine_->memory(); }
  [[nodiscard]] const traffic_counters& traffic() const { return engine_->traffic(); }

 private:
  std::unique_ptr<detail::engine> engine_;
  bool accumulates_;
};

}  // namespace shardstep
