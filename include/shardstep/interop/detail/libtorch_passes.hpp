#pragma once

// A module's forward and backward passes, as gathers and reductions of its engine.
//
// The forward pass writes each call of a block on a tape, and puts a gate on the call's results. Of
// the nodes that are ready, autograd runs the one that was made last. So when it comes to a gate,
// it is done with all later calls, and has not begun this one. The gate then winds the tape back to
// its own call, through any that autograd left out, and the end of the pass winds back the rest.
// Collectives thus follow the tape alone, and never the graph, which may differ between ranks.
//
// Autograd adds gradients straight into the engine's buffers, of which two are open: that of the
// outer parameters, and that of the block that will be reduced next. Any other block, such as one
// with an earlier call still on the tape, keeps its gradients in `grad()` until its turn.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <c10/core/AutogradState.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <shardstep/interop/detail/libtorch_unit.hpp>
#include <shardstep/interop/detail/libtorch_values.hpp>

namespace shardstep::detail {

class module_passes : public std::enable_shared_from_this<module_passes> {
 public:
  /// A GPU's number is the engine's, and its work goes to `stream`.
  struct place {
    at::DeviceType type = at::kCPU;
    const void* stream = nullptr;

    template <class Device>
    static place of(const Device& device) {
      if constexpr (requires { device.stream; }) {
        return {at::kCUDA, device.stream};
      } else {
        return {};
      }
    }
  };

  /// Collective. Takes the module's weights, and then frees its own copies.
  module_passes(engine& borrowed, module_survey module, const module_options& options, place where)
      : engine_(borrowed),
        module_(std::move(module)),
        stream_(where.stream),
        working_(at::dtype(dtype_of(engine_.formats().working))
                     .device(where.type, static_cast<c10::DeviceIndex>(
                                             where.type == at::kCPU ? -1 : engine_.gpu()))),
        values_(engine_, module_, options, working_) {
    for (std::size_t unit = 0; unit < module_.modules.size(); ++unit) {
      units_.push_back({{module_, unit_id{unit}, working_, dtype_of(engine_.formats().gradient)}});
      if (engine_.keeps_weights_in_place()) {
        units_.back().parameters.lend_weights(*engine_.gather(unit_id{unit}));
      }
    }
    engine_.files = {[this] { values_.before_saving(); },
                     [this](std::span<const std::string> missing) {
                       values_.after_loading(missing);
                       note_new_weights();
                     },
                     module_.buffers_unit()};
  }

  module_passes(const module_passes&) = delete;
  module_passes& operator=(const module_passes&) = delete;
  ~module_passes() { engine_.files = {}; }

  [[nodiscard]] const module_survey& module() const { return module_; }
  [[nodiscard]] const module_values& values() const { return values_; }

  /// Starts a call, unless the unit is in one already. Returns whether it did.
  bool enter(unit_id unit) {
    if (state(unit).is_entered) {
      return false;
    }
    values_.require_all_set();
    require_own_stream();
    if (is_in_backward_) {
      fail("the block '", name(unit), "' was called during the backward pass; ",
           "to recompute its activations, do so inside its call");
    }
    if (block_) {
      fail("'", name(unit), "' was called inside the call of '", name(*block_),
           "'; make one block of a module that has both");
    }
    hold(unit);
    if (unit != outer_unit && at::GradMode::is_enabled() && is_trained()) {
      tape_.push_back(unit);
      ++state(unit).calls_on_tape;
      state(outer_unit).parameters.separate_later_uses();
    }
    return true;
  }

  void leave(unit_id unit) {
    unit_state& left = state(unit);
    if (left.weights) {
      left.parameters.withdraw_weights();
      left.weights.reset();
    }
    left.is_entered = false;
    if (block_ == unit) {
      block_.reset();
    }
  }

  /// A result of the latest call, behind a node that is newer than all of the call's own. It is no
  /// view, because a view loses its hooks if it is changed in place.
  [[nodiscard]] at::Tensor gate(const at::Tensor& result) {
    if (!at::GradMode::is_enabled() || !result.defined() || !result.requires_grad()) {
      return result;
    }
    if (!is_trained()) {
      fail(
          "a gradient cannot pass through a frozen_module; call it under NoGradGuard, or put it "
          "and the trained model in one sharded_module");
    }
    if (!block_) {
      return result;
    }
    at::Tensor gated = at::_unsafe_view(result, result.sizes());
    gated.unsafeGetTensorImpl()->set_version_counter(
        result.unsafeGetTensorImpl()->version_counter());
    gated.register_hook([owner = weak_from_this(), tape = tapes_, calls = tape_.size(),
                         unit = *block_](const at::Tensor& /*gradient*/) {
      if (const std::shared_ptr<module_passes> passes = owner.lock()) {
        passes->pass_gate(tape, calls, unit);
      }
    });
    return gated;
  }

  /// Collective.
  void backward(const at::Tensor& loss) {
    require_between_passes("backward");
    if (!loss.defined() || loss.numel() != 1) {
      fail("the loss must be a tensor of one element; reduce it with mean() or sum()");
    }
    if (!loss.requires_grad()) {
      fail("the loss has no gradient function; compute it from the model, outside NoGradGuard");
    }
    // For a GPU, autograd would run the gates, and so the collectives, on a thread of its own.
    c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
    const auto restore = c10::make_scope_exit([&, before = autograd] { autograd = before; });
    autograd.set_multithreading_enabled(false);
    autograd.set_grad_mode(true);
    const at::Tensor scaled = loss.to(at::kFloat) * engine_.control().scaler.scale();
    try {
      run_backward(scaled);
    } catch (...) {
      is_spoiled_ = std::ranges::any_of(
          units_, [](const unit_state& unit) { return unit.gradients || unit.is_reduced; });
      end_pass();
      throw;
    }
    end_pass();
  }

  /// Collective.
  step_report step(step_options options) {
    require_between_passes("step");
    step_report report = engine_.step(options);
    note_new_weights();
    return report;
  }

  /// Collective.
  void discard_gradients() {
    require_outside_calls("discard_gradients");
    engine_.discard_gradients();
    end_pass();
    is_spoiled_ = false;
  }

 private:
  struct unit_state {
    unit_parameters parameters;
    /// Null between calls, and always where the weights stay in place.
    lease_ptr weights{};
    /// Null unless they are open.
    lease_ptr gradients{};
    std::size_t calls_on_tape = 0;
    bool is_entered = false;
    /// In this backward pass.
    bool is_reduced = false;
  };

  [[nodiscard]] bool is_trained() const { return engine_.rules().size() > 0; }
  [[nodiscard]] unit_state& state(unit_id unit) { return units_[index_of(unit)]; }
  [[nodiscard]] const std::string& name(unit_id unit) const {
    return module_.model.unit(unit).name;
  }

  void hold(unit_id unit) {
    unit_state& held = state(unit);
    if (!engine_.keeps_weights_in_place()) {
      held.weights = engine_.gather(unit);
      held.parameters.lend_weights(*held.weights);
    }
    held.is_entered = true;
    if (unit != outer_unit) {
      block_ = unit;
    }
  }

  void run_backward(const at::Tensor& scaled_loss) {
    is_in_backward_ = true;
    collect_gradients(outer_unit);
    hold(outer_unit);
    reduce_finished_units();
    scaled_loss.backward();
    wind_back_to(0);
    leave(outer_unit);
    reduce_finished_units();
    for (const unit_state& unit : units_) {
      unit.parameters.require_no_gradients(
          "got a gradient from outside the calls of its block; "
          "use it only inside them, or list it in outer");
    }
  }

  /// Autograd has come to a result of the call that made the tape `calls` long.
  void pass_gate(std::uint64_t tape, std::size_t calls, unit_id unit) {
    if (!is_in_backward_) {
      for (const unit_state& each : units_) {
        each.parameters.drop_gradients();
      }
      fail("a backward pass of libtorch's own reached the block '", name(unit),
           "'; call backward(loss) on the sharded_module instead");
    }
    if (tape != tapes_) {
      fail("the loss depends on a call of '", name(unit), "' from before the last backward pass ",
           "or step; add such losses up for one backward pass, or detach the old result");
    }
    if (calls > tape_.size()) {
      fail("autograd came to a call of '", name(unit), "' after an earlier call; ",
           "run a forward pass on one thread and one device");
    }
    wind_back_to(calls);
    if (is_reduced_next(unit)) {
      collect_gradients(unit);
    }
  }

  void collect_gradients(unit_id unit) {
    if (unit_state& next = state(unit); !next.gradients && !next.parameters.is_frozen()) {
      next.gradients = engine_.open_gradients(unit, gradient_start::zero);
      next.parameters.collect_gradients_in(*next.gradients);
    }
  }

  /// Whether a block is reduced as soon as its current call is wound back.
  [[nodiscard]] bool is_reduced_next(unit_id block) {
    const auto later = std::span{units_}.subspan(index_of(block) + 1);
    return state(block).calls_on_tape == 1 &&
           (engine_.split().stage().shards_weights() ||
            std::ranges::all_of(later, [](const auto& unit) { return unit.calls_on_tape == 0; }));
  }

  /// Leaves so many calls on the tape, with the weights of the last of them gathered. It gathers
  /// for the calls that it passes over too, since another rank's autograd may stop at those.
  void wind_back_to(std::size_t calls) {
    while (!tape_.empty()) {
      const unit_id last = tape_.back();
      if (!block_) {
        hold(last);
      }
      if (tape_.size() == calls) {
        return;
      }
      leave(last);
      tape_.pop_back();
      --state(last).calls_on_tape;
      reduce_finished_units();
    }
  }

  /// Before stage 3, ranks may have called different blocks. So there the units go strictly from
  /// the last to the first, and none overtakes one that is not finished.
  void reduce_finished_units() {
    for (std::size_t unit = units_.size(); unit-- > 0;) {
      if (units_[unit].calls_on_tape > 0 || units_[unit].is_entered) {
        if (!engine_.split().stage().shards_weights()) {
          return;
        }
      } else if (!units_[unit].is_reduced) {
        reduce(unit_id{unit});
      }
    }
  }

  void reduce(unit_id unit) {
    unit_state& finished = state(unit);
    if (finished.parameters.is_frozen()) {
      return;
    }
    if (!finished.gradients) {
      finished.gradients = engine_.open_gradients(unit, gradient_start::unset);
    }
    finished.parameters.move_gradients_to(*finished.gradients);
    engine_.reduce(*finished.gradients);
    finished.gradients.reset();
    finished.is_reduced = true;
  }

  void end_pass() {
    for (std::size_t index = 0; index < units_.size(); ++index) {
      leave(unit_id{index});
      unit_state& unit = units_[index];
      unit.parameters.drop_gradients();
      unit.gradients.reset();
      unit.calls_on_tape = 0;
      unit.is_reduced = false;
    }
    tape_.clear();
    ++tapes_;
    is_in_backward_ = false;
  }

  void note_new_weights() {
    end_pass();
    for (unit_state& unit : units_) {
      unit.parameters.note_new_weights();
    }
  }

  void require_own_stream() const {
    if (const at::Device device = working_.device();
        !device.is_cpu() &&
        c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle() != stream_) {
      fail("libtorch's current stream on ", device.str(),
           " is not the optimizer's; build the optimizer with the stream that the model runs on");
    }
  }

  void require_outside_calls(const char* action) const {
    if (std::ranges::any_of(units_, &unit_state::is_entered)) {
      fail(action, " was called inside a call of the model; call it after that has returned");
    }
  }

  void require_between_passes(const char* action) {
    require_outside_calls(action);
    values_.require_all_set();
    require_own_stream();
    if (is_spoiled_) {
      fail("a backward pass failed part of the way; call discard_gradients before ", action);
    }
    for (unit_state& unit : units_) {
      unit.parameters.require_no_gradients(
          "has a gradient from a backward pass of libtorch's own; call zero_grad on the model, "
          "and use backward(loss) on the sharded_module");
      unit.parameters.require_untouched();
    }
  }

  engine& engine_;
  module_survey module_;
  const void* stream_;
  at::TensorOptions working_;
  module_values values_;
  std::vector<unit_state> units_;
  /// The calls of blocks that the next backward pass may come to, and how many tapes came before.
  std::vector<unit_id> tape_;
  std::uint64_t tapes_ = 0;
  /// The block that is in a call, forwards or backwards.
  std::optional<unit_id> block_;
  bool is_in_backward_ = false;
  /// Whether the engine has only some of a micro-batch's gradients.
  bool is_spoiled_ = false;
};

}  // namespace shardstep::detail
