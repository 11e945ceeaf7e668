#pragma once

#include <concepts>
#include <span>
#include <type_traits>

#include <shardstep/cpu/backend.hpp>
#include <shardstep/storage/parameter_bytes.hpp>
#include <shardstep/zero/weight_store.hpp>

namespace shardstep {

/// One rank's weights: the working copy, sharded at stage 3, and any master copy or remainders,
/// sharded from stage 1. The constructor and every function that moves weights are collective. Its
/// other members are those of `detail::weight_store`.
template <precision_policy Precision, compute_device Device = cpu<>>
class parameter_shard : public detail::weight_store<typename Precision::working, Device> {
  using store = detail::weight_store<typename Precision::working, Device>;
  using access = detail::weight_access<typename Precision::weights>;
  using extra = typename access::extra_type;

  static constexpr parameter_bytes bytes = parameter_bytes::of<Precision>(0);

 public:
  parameter_shard(const partition& split, communicator_ref ranks, const zero_options& options = {},
                  const Device& device = {})
      : store(detail::team(split, ranks, store::describe_settings(bytes, options)), bytes, options,
              device) {}

  /// The weights of an owned piece, as `step` takes them. Call `publish` after changing them.
  [[nodiscard]] typename access::argument owned(piece mine) {
    auto& arrays = this->arrays();
    if constexpr (std::is_void_v<extra>) {
      return arrays.updated().at(mine);
    } else {
      return {arrays.updated().at(mine),
              detail::bytes_as<extra>(arrays.deciding(mine.tensor).bytes_at(mine))};
    }
  }

  /// The two copies of an owned piece. In fp32 they are one array.
  [[nodiscard]] std::span<typename Precision::working> working(piece mine) {
    return this->arrays().trained.at(mine);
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
};

}  // namespace shardstep
