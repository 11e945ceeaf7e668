#pragma once

// All of an optimizer that outlasts a step, behind one interface: what reads and writes files is
// then no template over precision, rule or device.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <shardstep/training/loss_scaler.hpp>
#include <shardstep/zero/optimizer_core.hpp>
#include <shardstep/zero/rule_summary.hpp>
#include <shardstep/zero/team.hpp>

namespace shardstep {
namespace detail {

/// A tensor's arrays are numbered: its full-precision weights, then each of the rule's states.
inline constexpr std::size_t weights_array = 0;

struct training_progress {
  std::int64_t steps = 0;
  std::uint64_t rounding_seed = 0;
  /// Empty if the loss scale is fixed.
  std::optional<loss_scaler_state> scaler{};
};

class optimizer_state {
 public:
  optimizer_state() = default;
  optimizer_state(const optimizer_state&) = delete;
  optimizer_state(optimizer_state&&) = delete;
  optimizer_state& operator=(const optimizer_state&) = delete;
  optimizer_state& operator=(optimizer_state&&) = delete;
  virtual ~optimizer_state() = default;

  [[nodiscard]] virtual const team& members() const = 0;
  [[nodiscard]] virtual rule_summary rule() const = 0;
  [[nodiscard]] virtual training_progress progress() const = 0;
  /// The `element_name` of the working weights, which are all that a frozen tensor has.
  [[nodiscard]] virtual std::string_view working_type() const = 0;
  [[nodiscard]] virtual parameter_bytes bytes() const = 0;

  /// These throw `usage_error`, which names the `action`, and are not collective.
  virtual void require_weights(const char* action) const = 0;
  virtual void require_no_gradients(const char* action) const = 0;
  virtual void require_no_handles(const char* action) const = 0;

  /// Orders what follows after all earlier work, on every thread and stream. Call it first.
  virtual void settle() = 0;

  /// Part of this rank's slice of a tensor.
  virtual void read_own(std::size_t array, piece source, std::span<float> values) = 0;
  /// The same for both states at once, if it `has_moment_blocks`. The part starts a block.
  [[nodiscard]] virtual std::vector<moment_block> read_own_moments(piece source) = 0;
  /// Collective. Any part of a tensor's weights.
  virtual void read_weights(piece source, std::span<float> values) = 0;

  /// Between the first and the last of these, each rank writes its own slices, and the weights
  /// count as having no values. The last is collective. An element's states are written from the
  /// last to the first, or at once as blocks, whatever their storage.
  virtual void begin_writing() = 0;
  virtual void write_own(std::size_t array, piece target, std::span<const float> values) = 0;
  virtual void write_own_moments(piece target, std::span<const moment_block> blocks) = 0;
  virtual void end_writing() = 0;

  virtual void set_lr(double lr) = 0;
  /// Collective. After the states have been written too; forgets any step that was under way.
  virtual void resume(const training_progress& from) = 0;
};

/// The name of the narrowest type that holds the trained weights exactly.
inline std::string_view exact_weights_type(const optimizer_state& state) {
  const std::size_t more_bytes = state.bytes().master;
  if (more_bytes == 0) {
    return state.working_type();
  }
  return more_bytes == 1 ? "fp24" : element_name<float>;
}

template <class Core>
class state_of_core final : public optimizer_state {
 public:
  explicit state_of_core(Core& core)
      : core_(&core),
        parameters_(&core.parameters_),
        gradients_(&core.gradients_),
        states_(&core.states_) {}

  [[nodiscard]] const team& members() const override { return core_->team_; }
  [[nodiscard]] rule_summary rule() const override { return core_->summarize_rule(); }
  [[nodiscard]] training_progress progress() const override {
    const loss_scaler& scaler = core_->control_.scaler;
    return {core_->step_count(), core_->rounding_seed_,
            scaler.settings().dynamic ? std::optional{scaler.state()} : std::nullopt};
  }
  [[nodiscard]] std::string_view working_type() const override {
    return element_name<typename Core::weights_type::element>;
  }
  [[nodiscard]] parameter_bytes bytes() const override { return core_->bytes_; }

  void require_weights(const char* action) const override {
    parameters_->require_initialized(action);
  }
  void require_no_gradients(const char* action) const override {
    if (std::any_of(gradients_->progress_.begin(), gradients_->progress_.end(),
                    [](const auto& unit) { return unit.reductions > 0 || unit.awaits_reduce; })) {
      fail("cannot ", action,
           " in the middle of a step, whose gradients would be lost; call step or "
           "discard_gradients first");
    }
  }
  void require_no_handles(const char* action) const override {
    parameters_->require_none_gathered(action);
    gradients_->require_none_open();
  }

  void settle() override {
    parameters_->queue_.join_main();
    gradients_->queue_.join_main();
    parameters_->queue_.follow_main();
    states_->queue_.follow_main();
  }

  void read_own(std::size_t array, piece source, std::span<float> values) override {
    if (array == weights_array) {
      parameters_->arrays().download(parameters_->queue_, source, values);
    } else {
      states_->download(array - 1, source, values);
    }
  }
  [[nodiscard]] std::vector<moment_block> read_own_moments(piece source) override {
    return states_->blocks_around(source);
  }
  void read_weights(piece source, std::span<float> values) override {
    core_->read(source.tensor, source.range.begin, values);
  }

  void begin_writing() override { parameters_->begin_setting(); }
  void write_own(std::size_t array, piece target, std::span<const float> values) override {
    if (array == weights_array) {
      parameters_->arrays().write(parameters_->queue_, target, values);
    } else {
      states_->write(array - 1, target, values);
    }
  }
  void write_own_moments(piece target, std::span<const moment_block> blocks) override {
    states_->write_blocks(target, blocks);
  }
  void end_writing() override {
    parameters_->arrays().for_each([&](const shard_array& array) { confirm_writes(array); });
    for (const shard_array& state : states_->arrays_) {
      confirm_writes(state);
    }
    members().require_sound_files();
    parameters_->end_setting();
  }

  void set_lr(double lr) override { core_->set_lr(lr); }
  void resume(const training_progress& from) override {
    for (shard_array& state : states_->arrays_) {
      state.synchronize(states_->queue_, {0, members().places().buckets()});
    }
    members().wait([&] { states_->queue_.join_main(); });
    gradients_->clear();
    parameters_->rooms_.restart();

    step_control& control = core_->control_;
    control.steps = from.steps;
    control.scaler = loss_scaler(control.scaler.settings());
    if (from.scaler) {
      control.scaler.restore(*from.scaler);
    }
    core_->rounding_seed_ = from.rounding_seed;
  }

 private:
  void confirm_writes(const shard_array& array) const {
    if (const scratch_file* file = array.file()) {
      members().use_files([&] { file->confirm_writes(); });
    }
  }

  Core* core_;
  decltype(Core::parameters_)* parameters_;
  decltype(Core::gradients_)* gradients_;
  decltype(Core::states_)* states_;
};

struct make_state {
  template <class Core>
  std::unique_ptr<optimizer_state> operator()(Core& core) const {
    return std::make_unique<state_of_core<Core>>(core);
  }
};

}  // namespace detail

/// A `sharded_optimizer` or an `any_optimizer`.
template <class Optimizer>
concept zero_optimizer =
    requires(Optimizer& optimizer) { with_core_of(optimizer, detail::make_state{}); };

namespace detail {

template <zero_optimizer Optimizer>
std::unique_ptr<optimizer_state> state_of(Optimizer& optimizer) {
  return with_core_of(optimizer, make_state{});
}

}  // namespace detail
}  // namespace shardstep
