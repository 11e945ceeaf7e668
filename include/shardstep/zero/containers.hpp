#pragma once

// The weights, gradients and states of a ZeRO optimizer as containers of their own, for a trainer
// that writes its own step.

#include <concepts>
#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

#include <shardstep/cpu/backend.hpp>
#include <shardstep/zero/detail/engine/engine.hpp>

namespace shardstep {

/// One rank's weights: the working copy, sharded at stage 3, and any master copy or remainders,
/// sharded from stage 1. Members that `sharded_optimizer` has too mean what they do there.
template <precision_policy Precision, compute_device Device = cpu<>>
class parameter_shard {
  using access = detail::weight_access<typename Precision::weights>;
  using extra = typename access::extra_type;

 public:
  using element = typename Precision::working;
  using view = unit_view<const element>;

  /// Collective. Allocates the weights, which have no values yet.
  parameter_shard(const partition& split, communicator_ref ranks, const zero_options& options = {},
                  const Device& device = {})
      : engine_(std::make_unique<detail::engine>(
            detail::stores::weights, split, detail::setup_of<Precision>(ranks, options, device))) {}

  /// Collective. Sets every weight, through `fill(tensor, first, values)`.
  template <detail::weight_filler Fill>
  void initialize(Fill fill) {
    engine_->initialize(fill);
  }

  /// Collective. The whole weights of a unit, until the handle is released or destroyed.
  view gather(unit_id unit) { return view(engine_->gather(unit)); }

  /// The weights of an owned piece, as `step` takes them. Call `publish` after changing them.
  [[nodiscard]] typename access::argument owned(piece mine) {
    const auto updated =
        detail::bytes_as<element>(engine_->owned(detail::owned_array::updated, mine));
    if constexpr (std::is_void_v<extra>) {
      return updated;
    } else {
      return {updated, detail::bytes_as<extra>(engine_->owned(detail::owned_array::master, mine))};
    }
  }

  /// The two copies of an owned piece. In fp32 they are one array.
  [[nodiscard]] std::span<element> working(piece mine) {
    return detail::bytes_as<element>(engine_->owned(detail::owned_array::working, mine));
  }
  [[nodiscard]] std::span<float> full_precision(piece mine)
    requires std::same_as<typename Precision::weights, float> || std::same_as<extra, float>
  {
    if constexpr (std::is_void_v<extra>) {
      return owned(mine);
    } else {
      return owned(mine).master;
    }
  }

  /// Collective. Ends a step: sends each rank's updated pieces to the ranks that keep copies of
  /// them.
  void publish() { engine_->publish(); }

  /// Throws `usage_error` unless the weights may be updated now: they have values, and no handle is
  /// held.
  void require_updatable() const { engine_->require_updatable(); }

  /// Collective. These get and set a tensor's full-precision values from index `first` on.
  void read(tensor_id tensor, std::size_t first, std::span<float> values) {
    engine_->read(tensor, first, values);
  }
  void write(tensor_id tensor, std::size_t first, std::span<const float> values) {
    engine_->write(tensor, first, values);
  }

  /// What this container holds, and what it has sent.
  [[nodiscard]] memory_plan memory() const { return engine_->memory(); }
  [[nodiscard]] const traffic_counters& traffic() const { return engine_->traffic(); }

 private:
  std::unique_ptr<detail::engine> engine_;
};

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
      : engine_(std::make_unique<detail::engine>(
            detail::stores::gradients, split, detail::setup_of<Precision>(ranks, options, device))),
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

/// One rank's optimizer states, which start at zero; sharded from stage 1.
template <precision_policy Precision, compute_device Device = cpu<>>
class state_shard {
 public:
  /// The type of a state that has an array of its own.
  using element = detail::storage_for_states<typename Precision::state, 1>;

  /// Collective. `state_count` is the rule's: 2 for Adam, 1 for Lion and Adagrad.
  state_shard(const partition& split, communicator_ref ranks, std::size_t state_count,
              const zero_options& options = {}, const Device& device = {})
      : engine_(std::make_unique<detail::engine>(
            detail::stores::states, split,
            detail::setup_of<Precision>(ranks, options, device, state_count))) {}

  /// One state of an owned piece. States count from 0.
  [[nodiscard]] std::span<element> owned(std::size_t state, piece mine) {
    if (in_blocks()) {
      detail::fail("these two states are stored together; use owned_moments");
    }
    return detail::bytes_as<element>(engine_->owned(detail::owned_array::state, mine, state));
  }

  /// Both states of an owned piece, which starts at a multiple of `moment_block::size`.
  [[nodiscard]] std::span<moment_block> owned_moments(piece mine)
    requires std::same_as<typename Precision::state, moment_block>
  {
    if (!in_blocks() || mine.range.begin % moment_block::size != 0) {
      detail::fail("owned_moments needs two states, and a piece that starts at a multiple of ",
                   moment_block::size, "; use owned for a rule with any other number of states");
    }
    return detail::bytes_as<moment_block>(engine_->owned(detail::owned_array::state, mine));
  }

  /// Collective. Gives every rank one state of a tensor from index `first` on.
  void read(std::size_t state, tensor_id tensor, std::size_t first, std::span<float> values) {
    engine_->read_state(state, tensor, first, values);
  }

  /// What this container holds.
  [[nodiscard]] memory_plan memory() const { return engine_->memory(); }

 private:
  [[nodiscard]] bool in_blocks() const {
    return detail::has_moment_blocks(engine_->formats().bytes);
  }

  std::unique_ptr<detail::engine> engine_;
};

}  // namespace shardstep
