#pragma once

// What a layout says about one tensor.

#include <cstddef>
#include <cstdint>
#include <string>

#include <shardstep/core/matrix_form.hpp>
#include <shardstep/core/tensor_shape.hpp>

namespace shardstep {

/// One tensor of a model.
struct tensor_spec {
  /// Unique in the layout, and UTF-8.
  std::string name{};
  tensor_shape shape{};
  /// These multiply the rule's `lr` and `weight_decay`.
  double lr_factor = 1.0;
  double decay_factor = 1.0;
  /// A frozen tensor is gathered like any other, but has no gradient, master copy or state.
  bool frozen = false;
  /// Which of the optimizer's rules updates it, counting from 0.
  std::size_t group = 0;
  /// How Muon reads it. Other rules have no use for this.
  matrix_form matrix{};
  /// Keeps a frozen tensor in fp32 whatever the precision, in memory and in files. It is for values
  /// that 16 bits would spoil, such as rotary frequencies. Read it with `unit_view::fp32`.
  bool keep_fp32 = false;

  [[nodiscard]] std::size_t size() const { return shape.size(); }

  /// Its `step_context::tensor_id` in ZeRO's steps: FNV-1a of its name, so that its place in the
  /// layout has no say in how it is rounded.
  [[nodiscard]] std::uint64_t rounding_id() const {
    std::uint64_t hash = 0xcbf2'9ce4'8422'2325U;
    for (const char letter : name) {
      hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100'0000'01b3U;
    }
    return hash;
  }
};

}  // namespace shardstep
