#pragma once

// What checkpoints and weight files need of an engine, beyond its public members.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <shardstep/zero/detail/engine/engine.hpp>
#include <shardstep/zero/detail/store/ema_store.hpp>
#include <shardstep/zero/detail/store/gradient_store.hpp>
#include <shardstep/zero/detail/store/state_store.hpp>
#include <shardstep/zero/detail/store/weight_store.hpp>
#include <shardstep/zero/detail/update/tensor_turns.hpp>

namespace shardstep::detail {

/// A tensor's arrays are numbered: its full-precision weights, then each of its rule's states. Two
/// numbers beyond those stand for both states in moment blocks, and for the moving average.
inline constexpr std::size_t weights_array = 0;
inline constexpr std::size_t moments_array = SIZE_MAX - 1;
inline constexpr std::size_t ema_array = SIZE_MAX;

struct training_progress {
  std::int64_t steps = 0;
  std::uint64_t rounding_seed = 0;
  /// Empty if the loss scale is fixed.
  std::optional<loss_scaler_state> scaler{};
  /// The updates that the moving average has had. With none there is no average to save.
  std::int64_t ema_updates = 0;
};

inline void require_a_path(const std::string& path, const char* action) {
  if (path.empty()) {
    fail("cannot ", action, ": the path is empty; give one, such as \".\"");
  }
}

class checkpoint_access {
 public:
  /// Orders what follows after all earlier work, on every thread and stream.
  explicit checkpoint_access(engine& borrowed)
      : on_its_gpu(borrowed.enter()),
        optimizer(borrowed),
        ranks(*borrowed.lockstep_),
        weights(*borrowed.weights_),
        gradients(*borrowed.gradients_),
        states(*borrowed.states_),
        ema(borrowed.ema_.get()),
        turns(*borrowed.turns_) {
    // A file that is going to fail must do so before a load starts to mend the state.
    for (const segment kind : all_segments) {
      weights.arrays.of(kind).await_disk();
    }
    gradients.sums.array.await_disk();
    weights.queue->wait(stream::compute);
    gradients.queue->wait(stream::compute);
    weights.queue->wait(stream::transfer);
    states.queue->wait(stream::transfer);
  }

  [[nodiscard]] const partition& split() const { return optimizer.split(); }
  [[nodiscard]] const layout& model() const { return split().layout(); }
  [[nodiscard]] const placement& places() const { return placement_of(split()); }
  [[nodiscard]] detail::topology& topology() const { return *optimizer.topology_; }
  /// The rank in the whole job. That of the partition counts within a replica.
  [[nodiscard]] std::size_t rank() const { return topology().rank; }
  [[nodiscard]] bool is_first_rank() const { return rank() == 0; }

  /// Collective. As `lockstep::all_or_none`, but only rank 0 works.
  void on_first_rank(function_ref<void()> work) const {
    ranks.all_or_none([&] { is_first_rank() ? work() : void(); });
  }

  /// Collective. The same, and every rank gets the text that `work` returns.
  [[nodiscard]] std::string from_first_rank(function_ref<std::string()> work) const {
    std::string text;
    on_first_rank([&] { text = work(); });
    ranks.communicate([&] { text = broadcast_first_nonempty(ranks.ranks(), text); });
    return text;
  }

  /// Rank 0 prints the warning.
  void tell_user(const std::string& warning) const {
    if (is_first_rank()) {
      print_line(warning);
    }
  }

  [[nodiscard]] profiler_range mark_saving() const { return {optimizer.hooks_, "shardstep save"}; }

  [[nodiscard]] run_history& history() const { return optimizer.history_; }

  /// The save that is in the background, or null, and the memory for its snapshot, if there is any.
  [[nodiscard]] std::unique_ptr<background_save>& saving() const { return optimizer.saving_; }
  [[nodiscard]] std::span<std::byte> snapshot_buffer() const {
    return optimizer.snapshot_ ? optimizer.snapshot_->span() : std::span<std::byte>{};
  }

  /// Returns once this rank has written its part of that save. Any failure is kept for later.
  void await_saving() const {
    if (saving()) {
      saving()->await_end();
    }
  }

  [[nodiscard]] training_progress progress() const {
    const loss_scaler& scaler = optimizer.control_.scaler;
    return {optimizer.control_.steps, optimizer.rounding_seed_,
            scaler.settings().dynamic ? std::optional{scaler.state()} : std::nullopt,
            ema != nullptr ? ema->updates : 0};
  }

  /// The name of the narrowest type that holds the trained weights exactly.
  [[nodiscard]] std::string_view exact_weights_type() const {
    const storage_formats& formats = optimizer.formats();
    if (formats.master == format::none) {
      return format_name(formats.working);
    }
    return formats.master == format::remainder8 ? "fp24" : format_name(format::fp32);
  }

  /// Throws `usage_error`, which names the `action`, for a `frozen_model`.
  void require_an_optimizer(const char* action) const {
    if (optimizer.rules().size() == 0) {
      fail("cannot ", action, " with a frozen model, which has only weights; use load_weights and ",
           "export_weights");
    }
  }

  /// Throws `usage_error`, which names the `action`, while the caller holds any handle.
  void require_no_handles(const char* action) const {
    weights.require_none_gathered(action);
    gradients.require_none_open();
  }

  /// The same while the EMA is swapped in.
  void require_own_weights(const char* action) const { optimizer.require_own_weights(action); }

  /// Collective. Gives rank 0 what `read` would.
  void read_for_export(piece source, std::span<float> values) const {
    optimizer.read_weights(source, values, audience::first_rank);
  }

  /// Sets part of this rank's slice of one of a tensor's arrays. An element's states must be
  /// written from the last to the first.
  void write_own(std::size_t array, piece target, std::span<const float> values) const {
    if (array == weights_array) {
      weights.arrays.write(target, values);
    } else {
      array == ema_array ? ema->array.write(target, values)
                         : states.write_held(array - 1, target, values);
    }
  }

  /// Collective. Runs `write_own_slices` on every rank or none, and makes what it wrote durable. If
  /// this throws, the weights have no values.
  void overwrite(function_ref<void()> write_own_slices) const {
    weights.overwrite([&] {
      ranks.all_or_none(write_own_slices);
      weights.arrays.for_each_copy([](const shard_array& array) { array.sync(); });
      for (const shard_array& array : states.arrays) {
        array.sync();
      }
      if (ema != nullptr) {
        ema->array.sync();
      }
    });
  }

  /// Collective. Goes on from loaded weights and states, and forgets any step that was under way.
  void resume(const training_progress& from) const {
    states.replicate();
    if (ema != nullptr) {
      ema->replicate();
      ema->updates = from.ema_updates;
      ema->is_swapped_in = false;
    }
    optimizer.forget_gradients();
    weights.restart();
    step_control& control = optimizer.control_;
    control.steps = from.steps;
    control.scaler = loss_scaler(control.scaler.settings());
    if (from.scaler) {
      control.scaler.restore(*from.scaler);
    }
    optimizer.rounding_seed_ = from.rounding_seed;
  }

  gpu_scope on_its_gpu;
  engine& optimizer;
  lockstep& ranks;
  weight_store& weights;
  gradient_store& gradients;
  state_store& states;
  /// Null if the optimizer keeps none.
  ema_store* ema;
  tensor_turns& turns;
};

}  // namespace shardstep::detail
