#pragma once

// The weights of a ZeRO optimizer as a container of their own, for a trainer that writes its own
// step.

#include <concepts>
#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>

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
      : engine_(std::make_unique<detail::engine>(detail::stores::weights, split, ranks,
                                                 detail::storage_formats::of<Precision>(0), options,
                                                 detail::zero_backend<Device>::ops(device))) {}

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

}  // namespace shardstep
