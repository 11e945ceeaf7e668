#pragma once

// One tensor in any storages, behind floats, so that only one file instantiates their steps.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <shardstep/core/blocks.hpp>
#include <shardstep/cpu/device.hpp>
#include <shardstep/rules/any_rule.hpp>
#include <shardstep/steps/step_context.hpp>

namespace test {

/// The last two are in mixes.hpp, and only for AdamW.
enum class storages : std::uint8_t {
  fp32,
  split,
  pure_bf16,
  compact,
  fp16_alone,
  master_with_blocks
};

inline constexpr std::array lean_storages{storages::split, storages::pure_bf16, storages::compact,
                                          storages::fp16_alone, storages::master_with_blocks};

std::string name_of(storages kind);

using floats = std::vector<float>;

class stored {
 public:
  /// The weights are rounded to nearest, and the states are zero.
  stored(storages kind, const shardstep::any_rule& rule, const floats& weights);

  /// The same weights, states and gradient in fp32.
  [[nodiscard]] stored in_fp32() const;

  void set_gradient(const floats& values);
  /// A `range` is stepped as buffers of its own, and starts at a multiple of 32.
  void step(const shardstep::step_context& context, const shardstep::cpu<>& on = {.threads = 1},
            std::optional<shardstep::index_range> range = {});

  [[nodiscard]] floats weights() const;
  [[nodiscard]] floats working() const;
  [[nodiscard]] floats state(std::size_t number) const;
  [[nodiscard]] std::size_t state_count() const;
  [[nodiscard]] bool has_blocks() const;

  /// Whether every array has the same bytes.
  friend bool operator==(const stored& a, const stored& b) { return a.arrays_ == b.arrays_; }

  /// Steps AdamW tensors in pure bf16 as one list.
  static void step_list(std::span<stored> tensors, const shardstep::step_context& context);

 private:
  template <class Use>
  void with_buffers(shardstep::index_range range, Use use) const;

  storages kind_;
  shardstep::any_rule rule_;
  std::size_t size_;
  /// Working weights, the rest of the weights, the gradient and two states, each with room to
  /// spare.
  mutable std::array<std::vector<std::byte>, 5> arrays_;
};

}  // namespace test
