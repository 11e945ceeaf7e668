#pragma once

// A trainer's own weights and gradients, at odd addresses.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "zero/optimizer.hpp"

namespace test::groups {

enum class lending : std::uint8_t { none, flat, flat_without_frozen, list };

/// Gives memory of the optimizer's device. Each array has an allocation to itself, and ends where
/// that does, so that a sanitizer sees any access beyond it.
using device_allocator = std::function<std::shared_ptr<std::byte>(std::size_t bytes)>;

class caller_memory {
 public:
  caller_memory(const ss::layout& model, lending how, ss::detail::format type,
                const device_allocator& allocate) {
    const auto array_of = [&](std::size_t size) {
      const std::size_t width = ss::detail::any_span{type, {}}.width();
      memory_.push_back(allocate((size + 1) * width));
      return ss::detail::any_span{type, {memory_.back().get() + width, size * width}};
    };
    const bool omits_frozen = how != lending::flat;
    const ss::detail::lent_pair flat{
        array_of(model.parameters()),
        array_of(omits_frozen ? model.trainable_parameters() : model.parameters())};
    std::size_t weight = 0;
    std::size_t gradient = 0;
    for (const ss::tensor_id tensor : model.tensors()) {
      const std::size_t size = model.tensor(tensor).size();
      const std::size_t trained = model.tensor(tensor).frozen && omits_frozen ? 0 : size;
      tensors.push_back(
          how == lending::list
              ? ss::detail::lent_pair{array_of(size), array_of(trained)}
              : ss::detail::lent_pair{
                    flat.weights.subspan(std::exchange(weight, weight + size), size),
                    flat.gradients.subspan(std::exchange(gradient, gradient + trained), trained)});
    }
    buffers = how == lending::list ? ss::caller_buffers(tensors, false)
                                   : ss::caller_buffers({flat}, true);
  }

  std::vector<ss::detail::lent_pair> tensors;
  ss::caller_buffers buffers;

 private:
  std::vector<std::shared_ptr<std::byte>> memory_;
};

}  // namespace test::groups
