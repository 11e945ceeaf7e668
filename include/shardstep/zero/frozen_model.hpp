#pragma once

// A sharded model with nothing to train, such as a reference policy or a teacher.

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include <shardstep/zero/detail/engine/engine.hpp>

namespace shardstep {

/// One rank's share of a model's weights, in `Element`. It may use the communicator of an
/// optimizer, and be gathered in turn with it, if every rank keeps to the same order.
/// `load_weights` and `export_weights` take it too.
///
/// Members that `sharded_optimizer` has too mean what they do there.
template <element_type Element, compute_device Device = cpu<>>
class frozen_model {
 public:
  using weights_view = unit_view<const Element>;

  /// Collective. Allocates the weights, which have no values yet, or throws on every rank. Every
  /// tensor counts as frozen, and options that concern training have no effect, so the layout and
  /// the options may be a trainer's, unless those lend buffers.
  frozen_model(const shardstep::layout& model, zero_stage stage, communicator_ref ranks,
               const zero_options& options = {}, const Device& device = {})
      : engine_(detail::engine::create_frozen(model, detail::format_of<Element>, stage, ranks,
                                              options, detail::zero_backend<Device>::ops(device))) {
  }

  /// Collective. Sets every weight, through `fill(tensor, first, values)`.
  template <detail::weight_filler Fill>
  void initialize(Fill fill) {
    engine_->initialize(fill);
  }

  /// Collective from stage 2. The whole weights of a unit, until the handle is released or
  /// destroyed.
  weights_view gather(unit_id unit) { return weights_view(engine_->gather(unit)); }

  /// Collective. These get and set a tensor's values from index `first` on.
  void read(tensor_id tensor, std::size_t first, std::span<float> values) {
    engine_->read(tensor, first, values);
  }
  void write(tensor_id tensor, std::size_t first, std::span<const float> values) {
    engine_->write(tensor, first, values);
  }

  /// What this rank holds, how it reaches the other ranks, and what it has sent.
  [[nodiscard]] memory_plan memory() const { return engine_->memory(); }
  [[nodiscard]] std::string exchange() const { return engine_->exchange_in_use(); }
  [[nodiscard]] const traffic_counters& traffic() const { return engine_->traffic(); }

  /// The model, with the ids of the layout that was given.
  [[nodiscard]] const shardstep::layout& layout() const { return engine_->split().layout(); }

  friend detail::engine& engine_of(frozen_model& model) { return *model.engine_; }

 private:
  std::unique_ptr<detail::engine> engine_;
};

}  // namespace shardstep
