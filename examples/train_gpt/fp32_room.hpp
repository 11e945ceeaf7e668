// The model computes in fp32, whatever precision the optimizer stores and sends.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <shardstep/shardstep.hpp>

#include "model/architecture.hpp"

namespace train_gpt {

namespace ss = shardstep;

/// Lends the model a unit in fp32: the optimizer's own memory if that is fp32, and otherwise copies
/// in one room, in which all units take turns. What it lends is valid until `clear`.
class fp32_room {
  using optimizer = ss::any_optimizer<>;

 public:
  fp32_room(const gpt_config& config, const ss::cpu<>& device)
      : capacity_(
            std::max(room_for(describe_outer(config)),  // Never weights and gradients at once.
                     2 * room_for(describe_block(config, 0)))),
        device_(device) {}

  /// What `optimizer.gather` returned, which must outlive the result.
  unit_spans<const float> weights(const optimizer::weights_view& gathered) {
    return lend<const float>(
        gathered, [&](auto stored, std::span<float> copy) { ss::convert(device_, stored, copy); });
  }

  /// Zeros to add to, for what `optimizer.gradients` returned.
  unit_spans<float> gradients(const optimizer::gradients_view& opened) {
    unit_spans<float> grads = lend<float>(opened, [](auto /*stored*/, auto /*copy*/) {});
    for (const std::span<float> tensor : grads) {
      std::ranges::fill(tensor, 0.0F);
    }
    return grads;
  }

  /// Rounds `grads` into the view that they were lent for.
  void store(const unit_spans<float>& grads, const optimizer::gradients_view& opened) const {
    for (std::size_t i = 0; i < grads.size(); ++i) {
      const auto round = [&]<class T>(std::span<T> stored) {
        if constexpr (!std::is_same_v<T, float>) {
          ss::convert(device_, grads[i], stored);
        }
      };
      std::visit(round, opened[i]);
    }
  }

  void clear() { used_ = 0; }

 private:
  /// Copies start on such boundaries as the optimizer's tensors do.
  static constexpr std::size_t alignment = 64;

  static std::size_t padded(std::size_t size) {
    constexpr std::size_t line = alignment / sizeof(float);
    return (size + line - 1) / line * line;
  }

  static std::size_t room_for(const unit_description& unit) {
    std::size_t total = 0;
    for (const tensor_description& tensor : unit.tensors) {
      total += padded(tensor.size());
    }
    return total;
  }

  template <class Float, class View, class Fill>
  unit_spans<Float> lend(const View& view, Fill fill) {
    unit_spans<Float> tensors;
    const auto add = [&]<class T>(std::span<T> stored) {
      if constexpr (std::is_same_v<T, Float>) {
        tensors.push_back(stored);
      } else {
        const std::span<float> copy = take(stored.size());
        fill(stored, copy);
        tensors.push_back(copy);
      }
    };
    for (std::size_t i = 0; i < view.size(); ++i) {
      std::visit(add, view[i]);
    }
    return tensors;
  }

  /// Allocates at the first call, which a run in fp32 never makes.
  std::span<float> take(std::size_t size) {
    memory_.resize(capacity_ + padded(1));
    void* start = memory_.data();
    std::size_t bytes = memory_.size() * sizeof(float);
    std::align(alignment, capacity_ * sizeof(float), start, bytes);
    const std::span room{static_cast<float*>(start), capacity_};
    return room.subspan(std::exchange(used_, used_ + padded(size)), size);
  }

  std::size_t capacity_;
  std::size_t used_ = 0;
  std::vector<float> memory_;
  ss::cpu<> device_;
};

}  // namespace train_gpt
